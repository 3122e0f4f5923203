// Requests and tokens by model, and by tenant for the server's admin key.

import { ApiError, Latest, read } from "./api.js";
import { $, render } from "./dom.js";
import { counted, number, query, sum } from "./format.js";
import { onChange, onReset, seesAllTenants, state } from "./state.js";
import { Pager, message, note, table } from "./widgets.js";

const REFRESH_MS = 10_000; // the server reads usage from the state dir, which costs more than a poll
const HOUR_S = 3600;
const COUNTS = {
  Requests: "requests",
  "Prompt tokens": "prompt_tokens",
  "Of them cached": "cached_tokens",
  "Completion tokens": "completion_tokens",
};

const request = new Latest();
const pager = new Pager(10, draw);
let answer = null; // the rows, most tokens first, or an `ApiError`
let dueAt = 0;

const tokens = (row) => row.prompt_tokens + row.completion_tokens;

async function fetchUsage() {
  const signal = request.start();
  const hours = Number($("period").value);
  // Usage is counted by whole hours, and the current hour is the last of the period.
  const since = (Math.floor(Date.now() / 1000 / HOUR_S) - hours + 1) * HOUR_S;
  dueAt = Infinity;
  const result = await read(hours ? `v1/usage?since=${since}` : "v1/usage", { signal }).catch((error) => error);
  if (signal.aborted) return;
  dueAt = performance.now() + REFRESH_MS;
  answer = result instanceof ApiError ? result : result.data.sort((one, other) => tokens(other) - tokens(one));
  draw();
}

function usageTable(found) {
  const withTenant = seesAllTenants();
  const fields = Object.values(COUNTS);
  const cells = (name, tenant, count) => [name, ...(withTenant ? [tenant] : []), ...fields.map((field) => number(count(field)))];
  const [shown, controls] = pager.cut(found);
  const rows = shown.map((row) => ({
    key: JSON.stringify([row.tenant, row.model]),
    cells: cells(row.model, row.tenant ?? "–", (field) => row[field]),
  }));
  const total = cells(`Total of ${counted(found.length, "row")}`, "", (field) => sum(found.map((row) => row[field])));
  const numbers = Object.fromEntries(Object.keys(COUNTS).map((heading) => [heading, "number"]));
  const columns = { Model: "name", ...(withTenant && { Tenant: "" }), ...numbers };
  return [table(columns, [...rows, { key: "total", kind: "total", cells: total }]), controls];
}

function content() {
  if (!answer) return note("Loading…");
  if (answer instanceof ApiError) return message("bad", "Usage could not be read. Retrying.", answer.message);
  if (!answer.length) return note("No requests in this period.");
  const wanted = query($("usage-search"));
  const nameOf = (row) => (seesAllTenants() && row.tenant ? `${row.tenant}/${row.model}` : row.model);
  const found = answer.filter((row) => nameOf(row).toLowerCase().includes(wanted));
  return found.length ? usageTable(found) : note("Nothing in this period matches.");
}

function draw() {
  render($("usage"), content());
}

function clear() {
  request.abort();
  [answer, dueAt] = [null, 0];
  pager.turnTo(0);
}

$("usage-search").oninput = () => pager.turnTo(0);
$("period").onchange = () => {
  clear();
  fetchUsage();
};
onChange(() => state.cluster && !state.problem && performance.now() >= dueAt && fetchUsage());
onReset(clear);
