// Elements that several parts of the page share.

import { h } from "./dom.js";
import { number } from "./format.js";

export const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);
export const note = (text) => h("p", { class: "note" }, text);
export const link = (text, onclick) => h("button", { class: "link", onclick }, text);
export const bar = (value, max) => h("progress", { value, max: max || 1, "aria-hidden": "true" });

/** A boxed message. `tone` is "good", "warn", "bad" or "plain". */
export function message(tone, title, ...lines) {
  return h("div", { class: `message ${tone}` }, h("strong", {}, title), lines.map((line) => h("p", {}, line)));
}

/**
 * `columns` maps each heading to its class, and a row is `{key, cells}`. Each cell carries its
 * heading too, because on a narrow screen the cells are stacked and the heading row is hidden.
 */
export function table(columns, rows) {
  const headings = Object.entries(columns);
  const cell = (content, index) => h("td", { "data-label": headings[index][0], class: headings[index][1] }, content);
  return h(
    "table",
    { key: "table" },
    h("thead", {}, h("tr", {}, headings.map(([text, kind]) => h("th", { class: kind }, text)))),
    h("tbody", {}, rows.map(({ key, cells, kind }) => h("tr", { key, class: kind }, cells.map(cell)))),
  );
}

/** Shows a long list a page at a time. `redraw` is called when the user turns the page. */
export class Pager {
  page = 0;

  constructor(pageSize, redraw) {
    Object.assign(this, { pageSize, redraw });
  }

  /** The items of the current page, and the controls to draw below them. */
  cut(items) {
    const last = Math.max(Math.ceil(items.length / this.pageSize) - 1, 0);
    this.page = Math.min(this.page, last);
    const start = this.page * this.pageSize;
    const shown = items.slice(start, start + this.pageSize);
    const turn = (text, page) => {
      const exists = page >= 0 && page <= last;
      // A button that has `disabled` would lose the focus on the last page.
      return h("button", { "aria-disabled": String(!exists), onclick: () => exists && this.turnTo(page) }, text);
    };
    const range = note(`${number(start + 1)}–${number(start + shown.length)} of ${number(items.length)}`);
    const controls = [range, turn("Previous", this.page - 1), turn("Next", this.page + 1)];
    return [shown, last > 0 && h("div", { key: "pager", class: "pager" }, controls)];
  }

  turnTo(page) {
    this.page = page;
    this.redraw();
  }
}
