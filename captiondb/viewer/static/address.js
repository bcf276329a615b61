// The URL, which holds all of the page's state.

let visited = {};
try {
  visited = sessionStorage;
} catch {
  // The browser blocks storage, so a reload will forget.
}

export function parameters() {
  return Object.fromEntries(new URLSearchParams(location.search));
}

/** A relative URL. Empty values are left out. */
export function link(page, values = {}) {
  const query = String(new URLSearchParams(Object.entries(values).filter(([, v]) => v !== "")));
  return (page || "./") + (query && `?${query}`);
}

export function pageName(url = location) {
  return url.pathname.split("/").pop();
}

/** Notes the URL, for as long as the browser's tab is open. */
export function remember() {
  const url = (visited[`link ${pageName()}`] = link(pageName(), parameters()));
  if (pageName() !== "record") visited.list = url;
}

/** The page as it was last seen. */
export function lastLink(page) {
  return visited[`link ${page}`] ?? link(page);
}

/** The last page that was not one record's. */
export function lastList() {
  return visited.list ?? link("");
}

export function pageNumber() {
  const number = Number(parameters().page);
  return Number.isSafeInteger(number) && number > 0 ? number : 1;
}

export function pageLink(number) {
  return link(pageName(), { ...parameters(), page: number > 1 ? number : "" });
}

/**
 * Notes where the reader is, for when they come back. With `stay`, the new URL takes the place of
 * this one, and the reader keeps their place on the page. `focus` is the id of an element to go to.
 */
export function go(url, { stay = false, replace = stay, focus } = {}) {
  const here = { scroll: scrollY, focus: document.activeElement.id };
  if (!replace) history.replaceState(here, "");
  history[replace ? "replaceState" : "pushState"](stay ? here : focus ? { focus } : null, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
}
