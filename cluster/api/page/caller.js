// Who the page acts as: the form for the key, and the admin's choice of tenant.

import { $, h, render } from "./dom.js";
import { onChange, reset, state } from "./state.js";

// Services under different prefixes share an origin, and must not get each other's keys.
const STORED_AS = `polyrank-key:${location.pathname}`;

let isOpenedByUser = false;

/** The key is kept for this tab only. A browser may forbid storage; a reload then asks again. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function useKey(key) {
  withStorage((storage) => (key ? storage.setItem(STORED_AS, key) : storage.removeItem(STORED_AS)));
  $("key").value = "";
  isOpenedByUser = false;
  reset({ key, tenant: null, tenants: [] });
}

function refusal(key) {
  const odd = key.match(/[^\x21-\x7e]/u)?.[0];
  if (!odd) return "That key was refused.";
  const code = odd.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return `That key was refused. It holds an unusual character, U+${code}, which may have come with a paste.`;
}

function drawKeyForm() {
  const isLocked = state.problem?.status === 401;
  const isRefused = isLocked && state.key !== "";
  const wasHidden = $("lock").hidden;
  const hint = isLocked ? "This server needs a key." : "Changing adapters needs an admin key, if the server has one.";
  $("lock").hidden = !(isLocked || isOpenedByUser);
  $("change-key").ariaExpanded = String(!$("lock").hidden);
  $("forget-key").hidden = !state.key;
  $("key-note").className = isRefused ? "bad" : "note";
  render($("key-note"), isRefused ? refusal(state.key) : hint);
  if (wasHidden && !$("lock").hidden) $("key").focus();
}

function drawTenant() {
  const { cluster, tenant, tenants } = state;
  render($("identity"), cluster?.model, cluster?.tenant && !tenants.length && ` · tenant ${cluster.tenant}`);
  $("tenant").hidden = !tenants.length;
  const option = (value, text) => h("option", { key: value, value }, text);
  render($("tenant"), option("", "All tenants"), tenants.map((name) => option(name, name)));
  if ($("tenant").value !== (tenant ?? "")) $("tenant").value = tenant ?? "";
}

state.key = withStorage((storage) => storage.getItem(STORED_AS)) ?? "";

$("lock").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value.trim());
};
$("forget-key").onclick = () => useKey("");
$("change-key").onclick = () => {
  isOpenedByUser = $("lock").hidden;
  drawKeyForm();
};
$("tenant").onchange = () => reset({ tenant: $("tenant").value || null });
onChange(drawKeyForm);
onChange(drawTenant);
