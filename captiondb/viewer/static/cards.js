// A record or a sample in a grid.

import { link } from "./address.js";
import { ask, inBatches } from "./api.js";
import { element, fill } from "./dom.js";
import { sizeText } from "./text.js";

const SIDE = devicePixelRatio > 1.25 ? 512 : 320; // pixels
const KEPT_THUMBNAILS = 600;
const thumbnails = new Map(); // by the id of the card, the oldest first

/** `record.q` is the search that found it, and `record.other` says that it is of --against. */
export function card(record, detail = record.size && sizeText(record.size)) {
  const { position, id, caption, size = [3, 4], damaged, other, q = "" } = record;
  const ratio = size[1] / size[0];
  const node = element(
    "a.card",
    {
      id: `${other ? "other" : "record"}-${position}`,
      href: link("record", { position, q, other: other ?? "" }),
      "data-position": position,
      "data-other": other,
      style: { "--ratio": ratio },
    },
    element("div.frame"),
    caption ? captionOf(caption) : element("p.caption.absent", {}, "Its captions cannot be read"),
    element(
      "p.detail",
      {},
      id === undefined ? `position ${position}` : element("bdi.id", { title: id }, id),
      element("span", {}, detail),
    ),
  );
  if (record.picture || damaged !== undefined) paint(node, record);
  return node;
}

/** Every second part is a match. */
function captionOf(parts) {
  if (!parts.join("").trim()) return element("p.caption.absent", {}, "No caption");
  const marked = parts.map((part, i) => (i % 2 ? element("mark", {}, part) : part));
  return element("p.caption", { dir: "auto", title: parts.join("") }, marked);
}

export function damage(reason) {
  return element("div.damage", {}, element("strong", {}, "Damaged record"), reason);
}

function paint(node, { picture, damaged }) {
  node.classList.toggle("damaged", !picture);
  const content = picture ? element("img", { src: picture, alt: "" }) : damage(damaged);
  fill(node.querySelector(".frame"), content);
}

/** Gives these cards their pictures. */
export async function loadThumbnails(cards, signal) {
  const waiting = [];
  for (const node of cards) {
    if (node.matches(".damaged")) continue;
    const known = thumbnails.get(node.id);
    if (known) paint(node, known);
    else waiting.push(node);
  }
  const load = (which) => async (nodes) => {
    const positions = nodes.map((node) => node.dataset.position);
    const answer = await ask("thumbnails", { positions, side: SIDE, ...which }, signal);
    for (const [i, thumbnail] of answer.entries()) {
      paint(nodes[i], thumbnail);
      if (thumbnail.picture) thumbnails.set(nodes[i].id, thumbnail);
      if (thumbnails.size > KEPT_THUMBNAILS) thumbnails.delete(thumbnails.keys().next().value);
    }
  };
  const isOther = (node) => "other" in node.dataset;
  await inBatches(waiting.filter((node) => !isOther(node)), 10, load({}));
  await inBatches(waiting.filter(isOther), 10, load({ other: true }));
}
