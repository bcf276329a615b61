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
  // A field for numbers would change under the mouse wheel.
  const field = element("input", { inputmode: "numeric", value: number });
  let last = 1;
  const total = element("span");
  const form = element("form", {}, element("label", {}, "Page", field), total);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const typed = Number(field.value.replaceAll(",", ""));
    if (Number.isInteger(typed) && typed >= 1 && typed <= last) return go(pageLink(typed));
    field.setCustomValidity(`Give a page from 1 to ${numberText(last)}.`);
    field.reportValidity();
  });
  field.addEventListener("input", () => field.setCustomValidity(""));
  const next = element("span", {}, step("next"));
  const previous = step("prev", number > 1 && pageLink(number - 1));
  const node = element("nav.pager", { "aria-label": "Paging" }, previous, form, next);
  node.number = number;
  node.update = (pages = last) => {
    node.hidden = pages < 2 && number === 1;
    last = Math.max(pages, 1);
    field.style.setProperty("--digits", String(last).length);
    fill(total, `of ${numberText(last)}`);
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
