// One record, in full.

import { link, parameters } from "./address.js";
import { ask } from "./api.js";
import { damage } from "./cards.js";
import { element, fieldList, fill } from "./dom.js";
import { step } from "./pager.js";
import { countText, numberText, sizeText } from "./text.js";

export function create(dataset) {
  async function* show(outlet, signal) {
    const record = await ask("record", { position: parameters().position ?? "" }, signal);
    const sections = [captions(record), image(record), extras(record)];
    const side = element("div.about", {}, heading(record, dataset), sections);
    fill(outlet, element("article.record", {}, stage(record), side));
    document.title = `${record.id ?? "Damaged record"} · ${dataset.name}`;
    yield;
  }
  return { title: "Record", show };
}

function heading({ id, position }, { count }) {
  const to = (other) => other >= 0 && other < count && link("record", { position: other });
  return element(
    "header",
    {},
    element(
      "div",
      {},
      element("p.label", {}, id === undefined ? "Position" : "Image id"),
      element(id?.length > 20 ? "h2.id.long" : "h2.id", {}, element("bdi", {}, id ?? numberText(position))),
    ),
    element(
      "nav.pager",
      { "aria-label": "Records" },
      step("prev", to(position - 1)),
      step("next", to(position + 1)),
    ),
  );
}

function stage({ picture, damaged, captions, position, size }) {
  if (!picture) {
    const cure = "Copy or pack the file again. captiondb verify lists every damaged record.";
    return element("figure.stage.damaged", {}, damage([damaged, element("p", {}, cure)]));
  }
  const style = { "--width": size[1], "--height": size[0] };
  const exact = { href: `api/picture?position=${position}`, download: `record-${position}.png` };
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

function captions({ captions, notes }) {
  if (!captions) return null;
  const items = captions.map((caption, i) =>
    element(
      "li",
      {},
      caption.trim()
        ? element("p.text", { dir: "auto" }, caption)
        : element("p.absent", {}, "Empty caption"),
      notes?.[i].length > 0 && fieldList(notes[i]),
    ),
  );
  return section(countText(captions.length, "caption"), element("ol.captions", {}, items));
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
  return extra?.length > 0 && section("Extra fields", fieldList(extra));
}
