// The banner that says what is wrong, and the cluster's main figures.

import { $, h, render } from "./dom.js";
import { counted, number, rate, sum, time } from "./format.js";
import { onChange, state } from "./state.js";
import { message } from "./widgets.js";

export const readyCount = (cluster) => cluster.replicas.filter((replica) => replica.state === "ready").length;

function connectionMessage({ problem, seenAt }) {
  if (problem.status === 401) return null; // the key's form reports it
  const title = problem.status ? `The server answers with an error: ${problem.message}` : "The server is not answering.";
  const seen = seenAt ? ` Last seen at ${time(seenAt)}; the figures below are from then.` : "";
  return message("bad", title, `${problem.status ? "" : `${problem.message} `}Retrying.${seen}`);
}

function clusterMessage(cluster) {
  const ready = readyCount(cluster);
  const isShort = ready < cluster.wanted_replicas;
  const starting = cluster.starting_replicas ? `${counted(cluster.starting_replicas, "replica")} starting.` : "None is starting.";
  const controller = cluster.controller ? [] : ["The controller does not answer. Routes stay as they are, and new replicas get no requests."];
  if (!ready) return message("bad", "No replica is ready. Requests cannot be served.", starting, ...controller);
  if (isShort) return message("warn", `Only ${ready} of ${cluster.wanted_replicas} replicas ready.`, starting, ...controller);
  return controller.length > 0 && message("warn", ...controller);
}

function figures(cluster) {
  const figure = (name, value, tone) => h("div", { class: "panel" }, h("dt", {}, name), h("dd", { class: tone }, value));
  const total = (field) => number(sum(cluster.replicas.map((replica) => replica[field])));
  const ready = readyCount(cluster);
  const tone = !ready ? "bad" : ready < cluster.wanted_replicas ? "warn" : "good";
  return [
    // Autoscaling may run more replicas than the least that is wanted.
    figure("Replicas", `${ready} of ${Math.max(cluster.wanted_replicas, ready)} ready`, tone),
    figure("Adapters", number(cluster.adapter_count)),
    figure("Adapter requests/s", rate(sum(Object.values(cluster.traffic)))),
    figure("Running", total("running")),
    figure("Waiting", total("waiting")),
  ];
}

function draw() {
  const { cluster, problem } = state;
  document.body.classList.toggle("stale", problem !== null);
  document.querySelector("main").hidden = !cluster;
  render($("banner"), problem ? connectionMessage(state) : cluster ? clusterMessage(cluster) : message("plain", "Connecting…"));
  render($("summary"), cluster && figures(cluster));
}

onChange(draw);
draw();
