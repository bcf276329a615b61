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

/** `update(pages)` may come again as a search finds more, without disturbing the field. */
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
  node.update = (pages) => {
    node.hidden = pages < 2 && number === 1;
    field.max = Math.max(pages, 1);
    field.style.setProperty("--digits", field.max.length);
    fill(total, `of ${numberText(Math.max(pages, 1))}`);
    if (number < pages && !next.querySelector("[rel]")) {
      fill(next, step("next", pageLink(number + 1)));
    }
    return node;
  };
  return node;
}

export function pastTheEnd() {
  return notice("There is no such page", element("a", { href: pageLink(1) }, "Go to the first"));
}
