// Building elements. A string is only ever a text node, so data cannot become markup.

/** `element("a.card", {href}, ...children)`. Whatever is false, null or undefined is left out. */
export function element(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") {
      for (const entry of Object.entries(value)) node.style.setProperty(...entry);
    } else if (isGiven(value)) {
      node.setAttribute(name, value === true ? "" : value);
    }
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(isGiven));
  return node;
}

function isGiven(value) {
  return value !== false && value !== null && value !== undefined;
}

export function notice(title, text, kind = "plain") {
  return element(
    `div.notice.${kind}`,
    { role: kind === "failure" && "alert" },
    element("h2", {}, title),
    element("p", {}, text),
  );
}

/** Rows of `[name, value]`. */
export function fieldList(rows) {
  return element(
    "dl.fields",
    {},
    rows.filter(Boolean).map(([name, value]) => [
      element("dt", {}, element("bdi", {}, name)),
      element("dd", {}, element("bdi", {}, value)),
    ]),
  );
}
