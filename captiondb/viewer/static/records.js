// The grid of records, and search.

import { go, link, pageNumber, parameters } from "./address.js";
import { follow } from "./api.js";
import { card, loadThumbnails } from "./cards.js";
import { element, fill, notice } from "./dom.js";
import { pager, pastTheEnd } from "./pager.js";
import { countText, numberText, shareText } from "./text.js";

export const PAGE = 60;
const TYPING_PAUSE = 200; // milliseconds

export function create(dataset) {
  const field = element("input", {
    value: parameters().q,
    type: "search",
    dir: "auto",
    maxlength: 1000,
    autocomplete: "off",
    spellcheck: "false",
    placeholder: "Search captions, or an id",
    "aria-label": "Search captions, or an id",
  });
  const form = searchForm(field);
  const status = element("p.status", { role: "status" });
  const paging = element("div.paging");
  const clear = element("a", { href: link(""), hidden: true }); // for Escape

  async function* show(outlet, signal) {
    const q = (parameters().q ?? "").trim();
    if (!form.isTyping() && field.value.trim() !== q) field.value = q;
    clear.rel = q ? "up" : "";
    const start = (pageNumber() - 1) * PAGE;
    const grid = element("div.grid.rows");
    const pagers = [pager(), pager()];
    // A search's later answers only add cards, so each request asks for those that are missing.
    const request = { q, start, stop: start + PAGE };
    for await (const found of follow("records", request, signal)) {
      if (!grid.isConnected) {
        fill(paging, pagers[0]);
        fill(outlet, grid, pagers[1]);
      }
      const cards = found.cards.map((record) => card({ ...record, q }));
      grid.append(...cards);
      request.start += found.cards.length;
      for (const each of pagers) each.update(Math.ceil(found.listed / PAGE));
      fill(status, q ? searchStatus(found, dataset) : span(start, request.start, dataset));
      if (found.done && request.start === start) fill(outlet, nothing(q, found));
      yield;
      await loadThumbnails(cards, signal);
    }
  }

  const controls = element("div.toolbar", {}, form, status, paging, clear);
  return { title: "Records", controls, show };
}

/** Searches as the reader types. One burst of typing is one step of the browser's history. */
function searchForm(field) {
  const form = element("form.search", { role: "search" }, field, element("kbd", {}, "/"));
  let timer, typedUrl;
  function search() {
    timer = clearTimeout(timer);
    const q = field.value.trim();
    if (!form.isConnected || q === (parameters().q ?? "")) return;
    go(link("", { q }), { replace: location.href === typedUrl });
    typedUrl = location.href;
  }
  field.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(search, TYPING_PAUSE);
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const hasFailed = document.querySelector(".failure") && !form.isTyping();
    if (hasFailed) go(location.href, { stay: true });
    else search();
    typedUrl = undefined;
  });
  form.isTyping = () => timer !== undefined;
  return form;
}

function span(start, stop, { count }) {
  return stop > start && `${numberText(start + 1)}–${numberText(stop)} of ${numberText(count)}`;
}

function searchStatus({ matches, listed, scanned, unreadable, done }, { count }) {
  return [
    element("strong", {}, countText(matches, "match", "matches")),
    done ? ` in ${countText(count, "record")}` : ` so far, in ${shareText(scanned, count)}`,
    listed < matches && ` · the first ${numberText(listed)} are listed`,
    unreadable > 0 &&
      element("span.warning", {}, ` · ${countText(unreadable, "damaged record")} not searched`),
    !done && element("progress", { value: scanned, max: count, "aria-label": "Searched" }),
  ];
}

function nothing(q, { matches }) {
  if (matches) return pastTheEnd();
  if (!q) return notice("This dataset is empty", "It holds no records.");
  return notice("Nothing matches", "All the words must be in one caption. Try fewer, or an id.");
}
