// The adapters that are being asked for, busiest first.

import { showDetails } from "./details.js";
import { $, h, render } from "./dom.js";
import { rate } from "./format.js";
import { routedTo } from "./placement.js";
import { onChange, state } from "./state.js";
import { Pager, bar, link, note, table } from "./widgets.js";

const COLUMNS = { Adapter: "name", "Requests a second": "", "Routed to": "" };
const pager = new Pager(8, draw);

function draw() {
  const traffic = Object.entries(state.cluster?.traffic ?? {}).sort(([, one], [, other]) => other - one);
  if (!traffic.length) return render($("traffic"), note("No adapter has had a request lately."));
  const [shown, controls] = pager.cut(traffic);
  const rows = shown.map(([label, perSecond]) => {
    const card = state.cards?.find((own) => own.label === label);
    const name = card ? link(label, () => showDetails(card)) : label;
    const routes = routedTo(label).join(", ") || h("span", { class: "note" }, "No fixed replica");
    return { key: label, cells: [name, [bar(perSecond, traffic[0][1]), ` ${rate(perSecond)}`], routes] };
  });
  render($("traffic"), table(COLUMNS, rows), controls);
}

onChange(draw);
