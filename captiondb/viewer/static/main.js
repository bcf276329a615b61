// Shows the page that the URL names.

import { go, lastLink, link, pageName, remember } from "./address.js";
import { ask } from "./api.js";
import { element, fill, notice } from "./dom.js";
import { onKey } from "./keyboard.js";
import * as records from "./records.js";
import { follow, setDrawn } from "./steps.js";

const main = document.querySelector("main");
const outlet = element("div.outlet");
const [recordsTab, modelTab] = document.querySelectorAll(".top nav a");
const dataset = {}; // filled in by the first answer
let page, name, showing;

async function show(event) {
  showing?.abort();
  const { signal } = (showing = new AbortController());
  const { rel } = document.activeElement;
  main.setAttribute("aria-busy", "true");
  setDrawn("nothing");
  remember();
  // On the grid, its tab leads to the start.
  recordsTab.href = pageName() ? lastLink("") : link("");
  modelTab.href = lastLink("model");
  try {
    // The search field is there before any answer is, so that no key is lost.
    if (name !== pageName() && !pageName()) open(records);
    if (!dataset.name) introduce(Object.assign(dataset, await ask("dataset", {}, signal)));
    if (name !== pageName()) {
      const module = await import(`./${pageName()}.js`);
      signal.throwIfAborted();
      open(module);
    }
    document.title = `${page.title} · ${dataset.name}`;
    const drawing = page.show(outlet, signal);
    await drawing.next();
    signal.throwIfAborted();
    if (event || history.state) settle(history.state, rel);
    do {
      setDrawn("part"); // It may take a step that was waiting.
      signal.throwIfAborted();
    } while (!(await drawing.next()).done && !signal.aborted);
    signal.throwIfAborted();
  } catch (error) {
    if (signal.aborted) return;
    showing.abort();
    for (const node of main.querySelectorAll(".status, .paging")) fill(node);
    fill(outlet, notice("This cannot be shown", error.message, "failure"));
    if (name !== pageName()) {
      name = undefined;
      fill(main, outlet);
    }
  }
  main.setAttribute("aria-busy", "false");
  setDrawn("all");
}

function introduce({ name, facts, left_out, replaced_at, other }) {
  const time = replaced_at && new Date(replaced_at * 1000).toLocaleTimeString();
  const note = element("strong.warning", {}, ` · replaced, and opened again at ${time}`);
  fill(document.querySelector("#name"), element("bdi", {}, name)).title = name;
  fill(document.querySelector("#facts"), facts.join(" · "), time && note);
  main.before(...left_out.map((text) => element("p.left-out.everywhere", {}, text)));
  document.querySelector("a[href^=leaks]").hidden = !other;
}

/**
 * A page is the module of its name, whose `create(dataset)` gives `{title, controls, show}`.
 * The controls stay while only the query changes, and so keep the focus. `show(outlet, signal)`
 * yields whenever it has drawn.
 */
function open({ create }) {
  [name, page] = [pageName(), create(dataset)];
  fill(main, page.controls, fill(outlet));
  for (const tab of document.querySelectorAll(".top nav a")) {
    tab.ariaCurrent = pageName(tab) === (name === "record" ? "" : name) ? "page" : null;
  }
}

/** Back to where the reader left this URL, or else to the top, with the focus somewhere useful. */
function settle(left, rel) {
  const before = left?.focus && document.getElementById(left.focus);
  const step = rel && main.querySelector(`a[rel=${rel}]`);
  const lost = document.activeElement === document.body;
  if (before || lost) (before || step || main).focus({ preventScroll: true });
  if (before && left.scroll === undefined) before.scrollIntoView({ block: "center" });
  else scrollTo(0, left?.scroll ?? 0);
}

function onClick(event) {
  const anchor = event.target.closest("a[href]:not([download])");
  if (anchor && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    if (anchor.rel) follow(anchor.rel);
    else go(anchor.href);
  }
}

history.scrollRestoration = "manual";
addEventListener("popstate", show);
addEventListener("click", onClick);
addEventListener("keydown", onKey);
document.querySelector(".skip").addEventListener("click", () => main.focus());
show();
