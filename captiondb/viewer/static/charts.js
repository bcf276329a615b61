// Bar charts. They are tables, so that a screen reader gets the figures.

import { element } from "./dom.js";
import { numberText, shareText } from "./text.js";

/** `rows` are `[label, count]`, out of `total`. */
export function bars(rows, total) {
  const most = Math.max(...rows.map(([, count]) => count));
  const body = rows.map(([label, count]) =>
    element(
      "tr",
      {},
      element("th", { scope: "row" }, label),
      element("td.track", {}, count > 0 && element("div", { style: { "--part": count / most } })),
      element("td", {}, numberText(count)),
      element("td.share", {}, shareText(count, total)),
    ),
  );
  return element("table.bars", {}, element("tbody", {}, body));
}

export function histogram({ histogram: bins, ...summary }) {
  const total = bins.reduce((sum, { count }) => sum + count, 0);
  const rows = bins.map(({ low, high, count }) => [rangeText(low, high), count]);
  const figures = ["min", "median", "mean", "max"].map((name) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, numberText(summary[name]))),
  );
  return [element("dl.summary", {}, figures), bars(rows, total)];
}

/** In full: rounding would make neighbouring bins seem to overlap. */
function rangeText(low, high) {
  return low === high ? String(low) : `${low}–${high}`;
}

export function chart(title, content, kind = "plain") {
  return element(`section.panel.chart.${kind}`, {}, element("h2", {}, title), content);
}
