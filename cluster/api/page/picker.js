// The choice of models to compare.

import { $, h, render } from "./dom.js";
import { number, query } from "./format.js";
import { onChange, onReset, seesAllTenants, state } from "./state.js";

const MOST_SHOWN = 24;
const TICKED_AT_FIRST = 4;

const ticked = new Set();
let names = [];
let namesFrom = null; // the cards from which `names` was made

export const tickedNames = () => names.filter((name) => ticked.has(name));

function matching() {
  const wanted = query($("filter"));
  return names.filter((name) => name.toLowerCase().includes(wanted));
}

function followCards() {
  if (!state.cards || state.cards === namesFrom) return;
  // One request acts for one tenant, so the view of all tenants offers only what they share.
  const cards = state.cards.filter((card) => !(seesAllTenants() && card.tenant));
  names = [state.cluster.model, ...cards.map((card) => card.name)];
  if (!namesFrom) for (const name of names.slice(0, TICKED_AT_FIRST)) ticked.add(name);
  for (const name of ticked) if (!names.includes(name)) ticked.delete(name);
  namesFrom = state.cards;
  draw();
}

function checkbox(name) {
  const onchange = ({ target }) => {
    ticked[target.checked ? "add" : "delete"](name);
    draw();
  };
  return h("label", { key: name }, h("input", { type: "checkbox", checked: ticked.has(name), onchange }), h("span", {}, name));
}

function draw(remark) {
  const found = matching();
  // Ticked names stay in view whatever the filter, because they are the ones that will be asked.
  render($("models"), [...new Set([...found.slice(0, MOST_SHOWN), ...tickedNames()])].map(checkbox));
  const remarks = [
    `${ticked.size} ticked.`,
    !found.length && "No model matches the filter.",
    found.length > MOST_SHOWN && `Showing the first ${MOST_SHOWN} of ${number(found.length)}; filter to find the others.`,
    seesAllTenants() && "To ask a tenant's adapters, choose that tenant at the top of the page.",
    remark,
  ];
  render($("models-note"), remarks.filter(Boolean).join(" "));
}

$("filter").oninput = () => draw();
$("filter").onkeydown = ({ key }) => {
  if (key === "Enter") draw("Nothing was sent: tick the models, then press Ask.");
};
$("tick-shown").onclick = () => {
  for (const name of matching().slice(0, MOST_SHOWN)) ticked.add(name);
  draw();
};
$("tick-none").onclick = () => {
  ticked.clear();
  draw();
};
onChange(followCards);
onReset(() => {
  ticked.clear();
  [names, namesFrom] = [[], null];
  draw();
});
