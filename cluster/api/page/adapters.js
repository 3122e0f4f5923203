// The list of adapters: search, filter by place, order and pages.

import { showDetails } from "./details.js";
import { $, h, render } from "./dom.js";
import { query, rate, shortDigest, size, time } from "./format.js";
import { loadedOn, placeOf, trafficOf } from "./placement.js";
import { onChange, onReset, state } from "./state.js";
import { Pager, badge, link, message, note, table } from "./widgets.js";

const COLUMNS = { Adapter: "name", Digest: "short", Added: "short", Size: "number", "Requests/s": "number", "Loaded on": "" };
const ORDERS = {
  name: () => 0, // the cards come sorted by name, and sorting keeps the order of equals
  newest: (one, other) => other.created - one.created,
  busiest: (one, other) => trafficOf(other.label) - trafficOf(one.label),
  largest: (one, other) => other.bytes - one.bytes,
};
const PLACES = {
  "All adapters": () => true,
  Loaded: (card) => loadedOn(card.label).length > 0,
  "Not loaded": (card) => !loadedOn(card.label).length,
  Pinned: (card) => card.pinned,
};
const ON_REPLICA = "On "; // followed by a replica's id, for the other choices of place

const pager = new Pager(12, draw);

export function showAdaptersOn(replica) {
  $("search").value = "";
  $("place").value = ON_REPLICA + replica;
  $("place").focus();
  $("place").scrollIntoView({ block: "center" });
  pager.turnTo(0);
}

function drawPlaces() {
  const onReplicas = (state.cluster?.replicas ?? []).map(({ id }) => ON_REPLICA + id);
  render($("place"), [...Object.keys(PLACES), ...onReplicas].map((value) => h("option", { key: value, value }, value)));
}

function matching() {
  const wanted = query($("search"));
  const place = $("place").value;
  const isInPlace = PLACES[place] ?? ((card) => loadedOn(card.label).includes(place.slice(ON_REPLICA.length)));
  // One or two characters begin the digests of many adapters that the user does not mean.
  const hasDigest = (card) => wanted.length >= 6 && card.digest.startsWith(wanted);
  const found = state.cards.filter((card) => (card.label.toLowerCase().includes(wanted) || hasDigest(card)) && isInPlace(card));
  return found.sort(ORDERS[$("order").value]);
}

function row(card) {
  const marks = [
    card.pinned && badge("accent", "pinned"),
    !card.tenant && (state.cluster.tenant || state.tenants.length > 0) && badge("plain", "shared"),
    card.notices.length > 0 && badge("warn", "notices"),
  ];
  return {
    key: JSON.stringify([card.tenant, card.name]),
    cells: [
      [link(card.label, () => showDetails(card)), marks.filter(Boolean)],
      h("code", {}, shortDigest(card.digest)),
      time(card.created),
      size(card.bytes),
      rate(trafficOf(card.label)),
      placeOf(card.label),
    ],
  };
}

function list() {
  if (!state.cards) return note("Loading…");
  if (!state.cards.length) return note("There are no adapters yet.");
  const [shown, controls] = pager.cut(matching());
  return shown.length ? [table(COLUMNS, shown.map(row)), controls] : note("No adapter matches.");
}

function draw() {
  drawPlaces();
  const { cardsProblem } = state;
  render($("adapters"), cardsProblem && message("bad", "The list could not be updated. Retrying.", cardsProblem.message), list());
}

$("search").oninput = $("place").onchange = $("order").onchange = () => pager.turnTo(0);
onChange(draw);
onReset(() => (pager.page = 0));
