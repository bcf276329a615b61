// The URL, which holds all of the page's state.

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

export function pageNumber() {
  const number = Number(parameters().page);
  return Number.isSafeInteger(number) && number > 0 ? number : 1;
}

export function pageLink(number) {
  return link(pageName(), { ...parameters(), page: number > 1 ? number : "" });
}

/**
 * Notes where the reader is, for when they come back. With `stay`, the new URL takes the place of
 * this one, and the reader keeps their place on the page.
 */
export function go(url, { stay = false, replace = stay } = {}) {
  const here = { scroll: scrollY, focus: document.activeElement.id };
  if (!replace) history.replaceState(here, "");
  history[replace ? "replaceState" : "pushState"](stay ? here : null, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
}
