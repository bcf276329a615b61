// One record, in full.

import { lastList, link, parameters } from "./address.js";
import { ask, follow } from "./api.js";
import { damage } from "./cards.js";
import { element, fieldList, fill } from "./dom.js";
import { step } from "./pager.js";
import { PAGE } from "./records.js";
import { countText, numberText, sizeText } from "./text.js";

export function create(dataset) {
  async function* show(outlet, signal) {
    const { position = "", q, other } = parameters();
    const which = { position, ...(other && { other }) };
    const record = await ask("record", which, signal);
    const { name, count } = other ? dataset.other : dataset;
    const steps = element("nav.pager", { "aria-label": "Records" });
    const origin = element("p.origin", {}, other && ["In ", element("bdi", {}, name)]);
    const sections = [captions(record), image(record), extras(record), columns(record)];
    const side = element("div.about", {}, heading(record, origin, steps), sections);
    const article = element("article.record", {}, stage(record, which), side);
    const to = (at) =>
      at !== null && at >= 0 && at < count && link("record", { ...parameters(), position: at });
    const draw = ({ number, previous = null, next = null }) => {
      const card = `${other ? "other" : "record"}-${record.position}`;
      fill(steps, step("prev", to(previous)), step("next", to(next)), close(number, q, card));
      if (!article.isConnected) fill(outlet, article);
    };
    document.title = `${record.id ?? "Damaged record"} · ${name}`;
    const at = record.position;
    if (!q) return draw({ number: other ? 0 : at, previous: at - 1, next: at + 1 });
    for await (const found of follow("neighbours", { position, q }, signal)) {
      fill(origin, amongMatches(found, q));
      draw(found);
      yield;
    }
  }
  return { title: "Record", show };
}

/** The page of the grid that holds the record of this number. */
function gridLink(number, q = "") {
  return link("", { q, page: number >= PAGE ? Math.floor(number / PAGE) + 1 : "" });
}

/** It leads to the record's card: in the grid, unless the reader came from another page. */
function close(number, q, card) {
  const isOfGrid = q || lastList().startsWith(link(""));
  return element(isOfGrid ? "a.step.up.to-records" : "a.step.up", {
    href: isOfGrid ? gridLink(number, q) : lastList(),
    rel: "up",
    title: "Close (Escape)",
    "aria-label": "Close",
    "data-focus": card,
  });
}

function amongMatches({ number, done }, q) {
  const search = element("a", { href: gridLink(number, q), dir: "auto" }, q);
  if (!done) return ["Looking for the next match for ", search];
  return [number === null ? "Not a match for " : `Match ${numberText(number + 1)} for `, search];
}

function heading({ id, position }, origin, steps) {
  const title = element("bdi", {}, id ?? numberText(position));
  return element(
    "header",
    {},
    element(
      "div",
      {},
      element("p.label", {}, id === undefined ? "Position" : "Image id"),
      element(id?.length > 20 ? "h2.id.long" : "h2.id", {}, title),
      origin,
    ),
    steps,
  );
}

function stage({ picture, damaged, captions, position, size }, which) {
  if (!picture) {
    const cure = "Copy or pack the file again. captiondb verify lists every damaged record.";
    return element("figure.stage.damaged", {}, damage([damaged, element("p", {}, cure)]));
  }
  const style = { "--width": size[1], "--height": size[0] };
  const exact = { href: link("api/picture", which), download: `record-${position}.png` };
  return element(
    "figure.stage",
    {},
    element("img", { src: picture, alt: captions[0] ?? "", style }),
    element("figcaption", {}, element("a", exact, "Save the exact pixels as PNG")),
  );
}

function section(title, ...content) {
  return element("section", {}, element("h3.label", {}, title), content);
}

function text(words) {
  return element("p.text", { dir: "auto" }, words);
}

/** A rounded number has its exact value under the pointer. */
function values(fields) {
  const row = ([name, shown, exact]) => [
    name,
    shown === exact ? shown : element("span.rounded", { title: exact }, shown),
  ];
  return fields?.length > 0 && fieldList(fields.map(row));
}

function captions({ captions, notes, conversations }) {
  if (!captions) return null;
  if (conversations?.length) {
    const lists = conversations.map((turns) => element("ol.captions", {}, turns.map(turn)));
    return section(countText(conversations.length, "conversation"), lists);
  }
  const items = captions.map((caption, i) =>
    element(
      "li",
      {},
      caption.trim() ? text(caption) : element("p.absent", {}, "Empty caption"),
      values(notes?.[i]),
    ),
  );
  return section(countText(captions.length, "caption"), element("ol.captions", {}, items));
}

function turn({ role, parts, fields }) {
  return element(
    role === "assistant" ? "li" : "li.asking",
    {},
    element("p.label", {}, role),
    parts.map((part) => (part === null ? element("p.absent", {}, "The picture") : text(part))),
    values(fields),
  );
}

function image({ size, original_size, codec, tiled, orientation, stored_size, position }) {
  if (!size) return null;
  return section(
    "Image",
    fieldList([
      ["Size", `${sizeText(size)} (width × height)`],
      String(original_size) !== String(size) && ["Before resizing", sizeText(original_size)],
      ["Codec", tiled ? `${codec}, tiled` : codec],
      orientation !== 1 && ["EXIF orientation", `${orientation}, shown upright`],
      stored_size && ["Stored", stored_size],
      ["Position", numberText(position)],
    ]),
  );
}

function extras({ extra, picture, damaged }) {
  if (picture && damaged) return damage(damaged);
  return extra?.length > 0 && section("Extra fields", values(extra));
}

function columns({ columns }) {
  if (!columns?.length) return null;
  const pictures = columns
    .filter(({ picture }) => picture)
    .map(({ name, picture }) =>
      element(
        "figure.joined",
        {},
        element("img", { src: picture, alt: name }),
        element("figcaption", {}, name),
      ),
    );
  return section("Columns", fieldList(columns.map(({ name, text }) => [name, text])), pictures);
}
