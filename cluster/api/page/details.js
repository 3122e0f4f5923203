// The dialog for one adapter: its facts and versions, and rollback, pinning and removal.

import { ApiError, Latest, adapterPath, call, explain, read } from "./api.js";
import { $, h, render } from "./dom.js";
import { rate, shortDigest, size, time } from "./format.js";
import { placeOf, routedTo, trafficOf } from "./placement.js";
import { poll } from "./poll.js";
import { onChange, onReset, state, tenantFor } from "./state.js";
import { showUpload } from "./upload.js";
import { badge, message, note, table } from "./widgets.js";

const COLUMNS = { Digest: "short", Added: "short", Size: "number", Source: "", "": "action" };

const request = new Latest();
// The open adapter: `card` from the list, `answer` from its own route, and the `registry` then.
let shown = null;

export function showDetails(card) {
  shown = { card, answer: null, registry: null };
  render($("details-name"), card.label);
  render($("details-verdict"));
  $("details").showModal();
  follow();
}

function close() {
  request.abort();
  shown = null;
  $("details").close();
  for (const id of ["details-name", "details-body", "details-verdict"]) render($(id));
}

async function fetchAnswer(own) {
  const signal = request.start();
  own.registry = state.cluster.registry;
  try {
    own.answer = await read(adapterPath(own.card.name), { signal, tenant: tenantFor(own.card) });
  } catch (error) {
    if (signal.aborted) return;
    own.answer = error;
    if (error.status !== 404) own.registry = null; // so that the next poll tries again
  }
  if (!signal.aborted) draw();
}

/** Sends a change, and reports `outcome` or the refusal. */
async function change(method, json, outcome) {
  const own = shown;
  const report = (...words) => own === shown && render($("details-verdict"), message(...words));
  report("plain", "Working…");
  try {
    await call(adapterPath(own.card.name), { method, json, tenant: tenantFor(own.card) });
    report("good", outcome);
  } catch (error) {
    report("bad", error.status ? "That was refused." : "That got no answer.", explain(error));
  }
  poll();
}

function facts(card, label) {
  const fact = (name, value) => [h("dt", {}, name), h("dd", {}, value)];
  return h(
    "dl",
    { class: "facts" },
    fact("Digest", h("code", {}, card.digest)),
    fact("Size", size(card.bytes)),
    fact("Loaded on", placeOf(label)),
    fact("Routed to", routedTo(label).join(", ") || "No fixed replica"),
    fact("Traffic", `${rate(trafficOf(label))} requests a second`),
    fact("Pinned", card.pinned ? "Yes" : "No"),
  );
}

function versions(card, mayChange) {
  const rows = card.versions.map(({ digest, created, bytes, source }) => {
    const onclick = () => change("PATCH", { digest }, `${shortDigest(digest)} is now the current version.`);
    const action = digest === card.digest ? badge("good", "current") : mayChange && h("button", { onclick }, "Roll back to this");
    return { key: digest, cells: [h("code", {}, shortDigest(digest)), time(created), size(bytes), source, action] };
  });
  return table(COLUMNS, rows);
}

function actions(card, label) {
  const pin = () => change("PATCH", { pinned: !card.pinned }, card.pinned ? "Unpinned." : "Pinned.");
  const remove = () => confirm(`Remove ${label}? Requests for it will fail.`) && change("DELETE", undefined, "Removed.");
  const upload = () => {
    close();
    showUpload(card);
  };
  return h(
    "div",
    { class: "controls" },
    h("button", { onclick: upload }, "Upload a new version…"),
    h("button", { onclick: pin }, card.pinned ? "Unpin" : "Pin"),
    h("button", { onclick: remove, class: "bad" }, "Remove…"),
  );
}

function body({ card: { label }, answer }) {
  if (!answer) return note("Loading…");
  if (answer.status === 404) return note("This adapter is no longer there.");
  if (answer instanceof ApiError) return message("bad", "This adapter could not be read.", answer.message);
  const mayChange = Boolean(answer.tenant || !state.cluster.tenant || state.tenants.length);
  return [
    facts(answer, label),
    answer.notices.length > 0 && message("warn", "Notices", ...answer.notices),
    h("h3", {}, "Versions"),
    versions(answer, mayChange),
    mayChange ? actions(answer, label) : note("This adapter is shared, so only the server's admin key can change it."),
  ];
}

function draw() {
  // The dialog covers the page's banner, so it says too that its figures are old.
  render($("details-body"), state.problem && message("bad", "These figures are not current. Retrying."), body(shown));
}

function follow() {
  if (!shown) return;
  if (shown.registry !== state.cluster.registry && !state.problem) fetchAnswer(shown);
  draw();
}

// The event comes after a delay, by when the dialog may be open for another adapter.
$("details").onclose = () => $("details").open || close();
onChange(follow);
onReset(close);
