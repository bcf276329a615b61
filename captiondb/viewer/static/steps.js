// Following a page's next, previous and up links. A step that is asked for while the page is still
// on its way waits for that page's own link, so that none is lost.

import { go } from "./address.js";

let waiting = []; // relations
let from; // the URL at which the first of them is to be taken
let drawn = "nothing";

/** A key that is held down asks for no more steps than the pages can keep up with. */
export function follow(rel, isHeld = false) {
  if (from !== location.href) [waiting, from] = [[], location.href];
  if (!(isHeld && waiting.length)) waiting.push(rel);
  advance();
}

/** How much shows of the page that the URL names: "nothing", "part" or "all". */
export function setDrawn(state) {
  drawn = state;
  if (from !== location.href) waiting = [];
  advance();
}

function advance() {
  while (waiting.length && drawn !== "nothing") {
    const anchor = document.querySelector(`a[rel=${waiting[0]}]`);
    if (!anchor && drawn === "part") return;
    waiting.shift();
    if (anchor) go((from = anchor.href), { focus: anchor.dataset.focus });
  }
}
