// What `captiondb stats` prints, as charts.

import { link, parameters } from "./address.js";
import { follow } from "./api.js";
import { bars, chart, histogram } from "./charts.js";
import { element, fill } from "./dom.js";
import { damaged, scan } from "./scans.js";
import { numberText, shareText } from "./text.js";

export function create({ count, remote }) {
  async function* show(outlet, signal) {
    const found = await scan("stats", {}, { title: "Counting", count }, outlet, signal);
    const damage = element("div", {}, damaged(found.damaged));
    const checking = element("p.checking");
    fill(outlet, damage, checking, totals(found), charts(found));
    // The figures need only the captions. Finding all damage takes every image too.
    if (remote && !parameters().check) {
      const check = element("a", { href: link("stats", { check: true }) }, "Check them");
      fill(checking, "Damaged images are not counted yet. ", check, ", which downloads them all.");
      return;
    }
    yield;
    for await (const answer of follow("damage", {}, signal)) {
      if (answer.done) fill(damage, damaged(answer));
      else fill(checking, `Checking the images for damage: ${shareText(answer.scanned, count)}`);
    }
    checking.remove();
  }
  return { title: "Statistics", show };
}

function charts(found) {
  const valid = found.count - found.damaged.count;
  const spread = (name, title, kind) => found[name] && chart(title, histogram(found[name]), kind);
  const short = [
    spread("captions_per_image", "Captions per image"),
    chart("Codecs", bars(Object.entries(found.codecs), valid), "of-images"),
  ];
  return element(
    "div.charts",
    {},
    valid > 0 && element("div.stack", {}, short),
    spread("caption_words", "Words per caption"),
    spread("caption_characters", "Characters per caption"),
    spread("width", "Width", "of-images"),
    spread("height", "Height", "of-images"),
    spread("aspect_ratio", "Width / height", "of-images"),
    mostRepeated(found.captions),
  );
}

function totals({ count, uncaptioned, captions }) {
  const total = (name, value, whole) =>
    element(
      "div.panel",
      {},
      element("dt.label", {}, name),
      element("dd", {}, numberText(value)),
      whole > 0 && value > 0 && element("dd.share", {}, shareText(value, whole)),
    );
  return element(
    "dl.totals",
    {},
    total("Records", count),
    total("Captions", captions.count),
    total("Records with no caption", uncaptioned, count),
    total("Empty captions", captions.empty, captions.count),
    total("Repeated captions", captions.repeated, captions.count),
    total("Repeats within an image", captions.repeated_within_image, captions.count),
  );
}

function mostRepeated({ most_repeated: items, count: total }) {
  const rows = items.map(({ caption, count }) => {
    const href = link("", { q: phrases(caption) });
    return [element("a", { href, dir: "auto", title: caption }, caption), count];
  });
  return rows.length > 0 && chart("Most repeated captions", bars(rows, total), "repeats");
}

/** A search for the caption. A quotation mark would end the phrase. */
function phrases(caption) {
  const start = caption.replace(/^(.{200}\S{0,100}).*/s, "$1");
  const parts = start.split(/["“”]/).filter((part) => part.trim());
  return parts.map((part) => `"${part.trim()}"`).join(" ");
}
