// The copies that the reader has chosen to keep. The browser holds them for each dataset, so that
// they outlast Back, a reload and a restart of the viewer.

import { go, pageName } from "./address.js";

const KINDS = ["duplicates", "leaks"];

export function choicesFor({ fingerprint, version }) {
  // What is no leak from one dataset may be one from another, and `version` names both.
  const names = { duplicates: `duplicates ${fingerprint}`, leaks: `leaks ${version}` };
  const text = (kind) => localStorage.getItem(names[kind]) ?? "";
  const read = (kind) => new Map(text(kind).split(",").filter(Boolean).map((one) => one.split("-")));
  function write(kind, all) {
    localStorage.setItem(names[kind], [...all].map((pair) => pair.join("-")).join(","));
  }
  return {
    /** As the server takes them. */
    parameters: () => ({ ...Object.fromEntries(KINDS.map((kind) => [kind, text(kind)])), version }),
    count: () => KINDS.reduce((sum, kind) => sum + read(kind).size, 0),
    /** A position, "all", or undefined for the usual rule. */
    get: (kind, key) => read(kind).get(String(key)),
    set(kind, key, choice) {
      const all = read(kind);
      if (choice === undefined) all.delete(String(key));
      else all.set(String(key), choice);
      write(kind, all);
      redraw();
    },
    clear() {
      for (const kind of KINDS) write(kind, []);
      redraw();
    },
  };
}

function redraw() {
  if (KINDS.includes(pageName())) go(location.href, { stay: true });
}

addEventListener("storage", redraw); // Another tab has chosen.
