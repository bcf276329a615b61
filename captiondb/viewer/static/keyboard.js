// Shortcuts: / to search, arrows among cards, n and p for the next and previous page, and Escape to
// leave a field, a record or a search.

import { go, lastLink } from "./address.js";
import { follow } from "./steps.js";

const ARROWS = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1 };
const RELATIONS = { n: "next", p: "prev", Escape: "up" };

export function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const { key, target } = event;
  const cards = [...document.querySelectorAll("a.card")];
  let action;
  if (target.matches("input:not([type=radio], [type=checkbox]), select")) {
    if (key === "ArrowDown" && target.type === "search") action = () => cards[0]?.focus();
    if (key === "Escape") action = () => target.closest("main").focus({ preventScroll: true });
  } else if (key === "/") {
    action = search;
  } else if (key in RELATIONS) {
    action = () => follow(RELATIONS[key], event.repeat);
  } else if (key in ARROWS && target.matches("a.card")) {
    action = () => neighbour(cards, target, key)?.focus();
  } else if (key === "ArrowRight" && cards.length && target.matches("body, main")) {
    action = () => cards[0].focus();
  }
  if (action) {
    event.preventDefault();
    action();
  }
}

/** From another page, it goes back to the records as they were left, or as they hold this one. */
function search() {
  const field = () => document.querySelector("[type=search]");
  if (!field()) go(document.querySelector("a[rel=up].to-records")?.href ?? lastLink(""));
  field().select();
}

/** Rows hold different numbers of cards, so up and down go by where those lie. */
function neighbour(cards, card, key) {
  const step = ARROWS[key];
  if (key === "ArrowLeft" || key === "ArrowRight") return cards[cards.indexOf(card) + step];
  const from = card.getBoundingClientRect();
  const distance = (other) => {
    const to = other.getBoundingClientRect();
    const rows = (to.top - from.top) * step;
    return rows < 1 ? Infinity : rows * 100 + Math.abs(to.left + to.right - from.left - from.right);
  };
  const nearest = cards.reduce((best, other) => (distance(other) < distance(best) ? other : best));
  return distance(nearest) < Infinity ? nearest : undefined;
}
