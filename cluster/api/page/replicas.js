// The table of replicas, with a row also for each one that is starting or missing.

import { showAdaptersOn } from "./adapters.js";
import { $, h, render } from "./dom.js";
import { counted, number } from "./format.js";
import { readyCount } from "./health.js";
import { onChange, state } from "./state.js";
import { badge, bar, link, table } from "./widgets.js";

const COLUMNS = {
  Replica: "name",
  State: "",
  Ranks: "number",
  Running: "number",
  Waiting: "number",
  "Arena in use": "",
  Loaded: "",
};

function liveRow({ id, state: phase, ranks, running, waiting, pages, adapters, fallbacks }) {
  const used = pages.kv + pages.adapters;
  // A replica's state is not known while the server does not answer.
  const status = state.problem ? badge("plain", "unknown") : badge(phase === "ready" ? "good" : "warn", phase);
  return {
    key: id,
    cells: [
      [id, fallbacks.length > 0 && h("small", { class: "warn" }, `Failed the self-test: ${fallbacks.join(", ")}`)],
      status,
      ranks.length,
      number(running),
      number(waiting),
      [bar(used, pages.all), ` ${Math.round((100 * used) / (pages.all || 1))}%`],
      adapters.length ? link(counted(adapters.length, "adapter"), () => showAdaptersOn(id)) : "No adapters",
    ],
  };
}

function absentRows(count, name, tone, phase) {
  const cells = [h("span", { class: "note" }, name), badge(tone, phase), "", "", "", "", ""];
  return Array.from({ length: Math.max(count, 0) }, (_, index) => ({ key: `${phase} ${index}`, kind: "absent", cells }));
}

function rows(cluster) {
  const missing = cluster.wanted_replicas - readyCount(cluster) - cluster.starting_replicas;
  return [
    ...cluster.replicas.map(liveRow),
    ...absentRows(cluster.starting_replicas, "New replica", "warn", "starting"),
    ...absentRows(missing, "Wanted replica", "bad", "missing"),
  ];
}

onChange(() => render($("replicas"), state.cluster && table(COLUMNS, rows(state.cluster))));
