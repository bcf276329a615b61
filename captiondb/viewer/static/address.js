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

/** Notes where the reader is, for when they come back, and settles once the new URL shows. */
export function go(url, { replace = false } = {}) {
  const card = document.activeElement.dataset.position;
  if (!replace) history.replaceState({ scroll: scrollY, card }, "");
  history[replace ? "replaceState" : "pushState"](null, "", url);
  return new Promise((resolve) => {
    addEventListener("drawn", resolve, { once: true });
    dispatchEvent(new PopStateEvent("popstate"));
  });
}
