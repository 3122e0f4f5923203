// Keeps `state` current: polls the cluster, and fetches the list of adapters when it has changed.

import { ApiError, Latest, read } from "./api.js";
import { byName } from "./format.js";
import { labelOf, onReset, reset, state, update } from "./state.js";

const POLL_MS = 1500;
// A poll that takes this long is reported, but goes on, so that a slow server is still read.
const LATE_MS = 4000;

const clusterRequest = new Latest();
const cardsRequest = new Latest();
let nextPoll;
let isFetchingCards = false;

/** Polls now, and from then on. */
export async function poll() {
  clearTimeout(nextPoll);
  const signal = clusterRequest.start();
  const late = setTimeout(() => update({ problem: new ApiError("No answer came in time.") }), LATE_MS);
  const answer = await read("v1/cluster", { signal }).catch((error) => error);
  clearTimeout(late);
  if (signal.aborted) return;
  nextPoll = setTimeout(poll, POLL_MS);
  if (!(answer instanceof ApiError)) accept(answer);
  else if (answer.status === 401 && state.cluster) reset({ problem: answer, tenant: null, tenants: [] });
  else update({ problem: answer });
}

function accept(cluster) {
  // An answer for one tenant does not name the others, so the last list of them stays.
  const tenants = state.tenant ? state.tenants : cluster.tenants;
  update({ cluster, tenants, seenAt: Date.now() / 1000, problem: null });
  if (cluster.registry !== state.registry && !isFetchingCards) fetchCards(cluster.registry);
}

async function fetchCards(registry) {
  const signal = cardsRequest.start();
  isFetchingCards = true;
  const answer = await read("v1/adapters", { signal }).catch((error) => error);
  if (signal.aborted) return;
  isFetchingCards = false;
  if (answer instanceof ApiError) return update({ cardsProblem: answer });
  const cards = answer.data.map((card) => ({ ...card, label: labelOf(card) }));
  update({ cards: cards.sort((one, other) => byName(one.label, other.label)), registry, cardsProblem: null });
}

onReset(() => {
  cardsRequest.abort();
  isFetchingCards = false;
  poll();
});

// A browser slows the timers of a hidden tab, so its figures may be old when it is shown again.
document.addEventListener("visibilitychange", () => document.hidden || poll());
