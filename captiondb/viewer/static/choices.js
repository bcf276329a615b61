// The copies that the reader has chosen to keep, which the URL holds as `keep=3-17,5-all`.

import { go, link, pageName, parameters } from "./address.js";

/** The URL's part of them. `version` ties their positions to one dataset. */
export function choices() {
  const { keep, version } = parameters();
  return keep ? { keep, ...(version && { version }) } : {};
}

/** A position or "all", by the number of the group. */
export function chosen() {
  return new Map((choices().keep ?? "").split(",").filter(Boolean).map((one) => one.split("-")));
}

/** Without a `choice`, the group goes back to the usual rule. */
export function choose(group, choice, { version }) {
  const all = chosen();
  if (choice === undefined) all.delete(String(group));
  else all.set(String(group), choice);
  const keep = [...all].map((pair) => pair.join("-")).join(",");
  go(link(pageName(), { ...parameters(), keep, version: keep && version }), { stay: true });
}
