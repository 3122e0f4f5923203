// Where each adapter is, and its traffic. These come from the last poll and not from the adapter's
// card, because cards are fetched only when the registry changes.

import { h } from "./dom.js";
import { state } from "./state.js";

const indexes = new WeakMap(); // an answer of `v1/cluster` -> its maps by adapter label

function index() {
  const { cluster } = state;
  if (!indexes.has(cluster)) {
    const loaded = new Map();
    for (const { id, adapters } of cluster.replicas) {
      for (const label of adapters) loaded.set(label, [...(loaded.get(label) ?? []), id]);
    }
    // Maps, because an adapter may have the name of an object's property, such as "constructor".
    const [routes, traffic] = [cluster.placement, cluster.traffic].map((object) => new Map(Object.entries(object)));
    indexes.set(cluster, { loaded, routes, traffic });
  }
  return indexes.get(cluster);
}

export const loadedOn = (label) => index().loaded.get(label) ?? [];
export const routedTo = (label) => index().routes.get(label) ?? [];
export const trafficOf = (label) => index().traffic.get(label) ?? 0;
export const placeOf = (label) => loadedOn(label).join(", ") || h("span", { class: "note" }, "Not loaded");
