// What the page knows of the server, shared by its parts.

const unknown = () => ({
  cluster: null, // the last answer of `v1/cluster`
  seenAt: null, // when that answer came, in Unix seconds
  problem: null, // the `ApiError` of the last poll, if it failed
  cards: null, // the adapters, sorted by `label`
  registry: null, // the value of `cluster.registry` for which `cards` was fetched
  cardsProblem: null,
});

export const state = {
  key: "",
  tenant: null, // the tenant for which the server's admin key acts
  tenants: [], // empty unless the key is the server's admin key
  ...unknown(),
};

const changeListeners = [];
const resetListeners = [];

export const onChange = (listener) => changeListeners.push(listener);

/** `listener` must drop all that it holds from the server, which the next caller may not see. */
export const onReset = (listener) => resetListeners.push(listener);

export function update(changes) {
  Object.assign(state, changes);
  for (const listener of changeListeners) listener();
}

/** Forgets all answers, for a change of key or tenant. */
export function reset(changes) {
  Object.assign(state, unknown(), changes);
  for (const listener of resetListeners) listener();
  update({});
}

/** Whether the page shows several tenants' adapters together. */
export const seesAllTenants = () => state.tenants.length > 0 && !state.tenant;

/** An adapter's name as `v1/cluster` writes it. */
export const labelOf = ({ tenant, name }) => (tenant && seesAllTenants() ? `${tenant}/${name}` : name);

/** The tenant header that reaches this adapter. Only the server's admin key may send one. */
export const tenantFor = (card) => (state.tenants.length ? card.tenant : null);
