// Moving between pages.

import { go, pageLink, pageNumber } from "./address.js";
import { element, fill, notice } from "./dom.js";
import { numberText } from "./text.js";

export function step(rel, href) {
  const label = rel === "next" ? "Next" : "Previous";
  const title = `${label} (${rel[0]})`;
  const attributes = href ? { href, rel, title } : { role: "link", "aria-disabled": "true" };
  return element(`a.step.${rel}`, { ...attributes, "aria-label": label });
}

/**
 * `update(pages)` may come again, as a search finds more or the URL's other values change. It
 * disturbs neither the field nor a click that is under way.
 */
export function pager() {
  const number = pageNumber();
  const field = element("input", { type: "number", min: 1, value: number, required: true });
  const total = element("span");
  const form = element("form", {}, element("label", {}, "Page", field), total);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    go(pageLink(field.valueAsNumber));
  });
  const next = element("span", {}, step("next"));
  const previous = step("prev", number > 1 && pageLink(number - 1));
  const node = element("nav.pager", { "aria-label": "Paging" }, previous, form, next);
  node.number = number;
  node.update = (pages = Number(field.max)) => {
    node.hidden = pages < 2 && number === 1;
    field.max = Math.max(pages, 1);
    field.style.setProperty("--digits", field.max.length);
    fill(total, `of ${numberText(Math.max(pages, 1))}`);
    const [link, href] = [next.querySelector("[rel]"), number < pages && pageLink(number + 1)];
    if (link && href) link.setAttribute("href", href);
    else fill(next, step("next", href));
    if (number > 1) previous.setAttribute("href", pageLink(number - 1));
    return node;
  };
  return node;
}

export function pastTheEnd() {
  return notice("There is no such page", element("a", { href: pageLink(1) }, "Go to the first"));
}
