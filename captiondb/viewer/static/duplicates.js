// What `captiondb duplicates` finds, side by side, and what becomes of each record.

import { link, pageName, pageNumber, parameters } from "./address.js";
import { card, loadThumbnails } from "./cards.js";
import { choicesFor } from "./choices.js";
import { cleaning } from "./cleaning.js";
import { element, fill, notice } from "./dom.js";
import { pager, pastTheEnd } from "./pager.js";
import { damaged, scan } from "./scans.js";
import { countText, numberText } from "./text.js";

const GROUPS = 12; // on a page
const FIRST_MEMBERS = 6; // of each of those
const MEMBERS = 60; // on a page of one group

export function create(dataset) {
  const kind = pageName();
  const other = kind === "leaks" && dataset.other;
  const count = dataset.count + (dataset.other?.count ?? 0);
  const waiting = { title: "Comparing pictures", count };
  const choices = choicesFor(dataset);

  async function* show(outlet, signal) {
    const find = (range) =>
      scan("duplicates", { kind, ...choices.parameters(), ...range }, waiting, outlet, signal);
    const { group } = parameters();
    if (kind === "leaks" && !other) {
      fill(outlet, notice("There is no second dataset", leakHint()));
    } else {
      fill(outlet, await (group ? oneGroup(Number(group), find) : allGroups(find)));
    }
    yield;
    await loadThumbnails(outlet.querySelectorAll(".card"), signal);
  }

  async function allGroups(find) {
    const start = (pageNumber() - 1) * GROUPS;
    const members = { member_start: 0, member_stop: FIRST_MEMBERS };
    const found = await find({ start, stop: start + GROUPS, ...members });
    const unread = found.damaged.map((own, i) => damaged(own, i ? dataset.other : undefined));
    const hint = !dataset.other && element("p.hint", {}, leakHint());
    const advice = cleaning(found, dataset, choices);
    if (!found.count) {
      const none = other
        ? notice("No leaks", `No picture of this dataset is in ${other.name}.`)
        : notice("No duplicates", "No two pictures are identical, or nearly so.");
      return [unread, advice, none, hint];
    }
    const status = [
      element("strong", {}, countText(found.count, "group")),
      other
        ? [" of pictures that are also in ", element("bdi", {}, other.name)]
        : " of identical or near-identical pictures",
    ];
    const groups = found.groups.map((group, i) => groupPanel(group, start + i + 1, found));
    const content = groups.length ? element("div.groups", {}, groups) : pastTheEnd();
    return [unread, advice, paged(status, content, found.count / GROUPS), hint];
  }

  function groupPanel(group, number, found) {
    const { size, cards } = group;
    const all = element("a", { href: link(kind, { group: number }) }, "Show all");
    const title = element("h2", {}, `Group ${numberText(number)}`);
    const header = [title, countText(size, "picture"), size > cards.length && all];
    const [height, width] = cards[0].size ?? [1, 1];
    return element(
      "section.group",
      { style: { "--members": cards.length, "--ratio": width / height } },
      element("header", {}, header, keepAll(group, found)),
      element("div.grid", {}, cards.map((record) => copy(record, group, found))),
    );
  }

  async function oneGroup(number, find) {
    const page = number > GROUPS && Number.isSafeInteger(number) ? Math.ceil(number / GROUPS) : "";
    const back = element("a", { href: link(kind, { page }), rel: "up" }, "See all groups");
    const missing = notice("There is no such group", back);
    if (!Number.isSafeInteger(number) || number < 1) return missing;
    const start = (pageNumber() - 1) * MEMBERS;
    const members = { member_start: start, member_stop: start + MEMBERS };
    const found = await find({ start: number - 1, stop: number, ...members });
    const [group] = found.groups;
    if (!group) return missing;
    const title = element("strong", {}, `Group ${numberText(number)}`);
    const size = countText(group.size, "picture");
    const status = [title, ` has ${size} · `, back, " · ", keepAll(group, found)];
    const cards = group.cards.map((record) => copy(record, group, found));
    const content = cards.length ? element("div.grid.copies", {}, cards) : pastTheEnd();
    return [cleaning(found, dataset, choices), paged(status, content, group.size / MEMBERS)];
  }

  /** Choices would not carry over to a salvaged dataset, so none can be made before. */
  function input(attributes, { salvages }, onChange) {
    const node = element("input", { ...attributes, disabled: salvages.length > 0 });
    node.addEventListener("change", () => onChange(node.checked));
    return node;
  }

  function keepAll({ key }, found) {
    const checked = choices.get(kind, key) === "all";
    const choose = (all) => choices.set(kind, key, all ? "all" : undefined);
    const box = input({ type: "checkbox", id: `all-${key}`, checked }, found, choose);
    return element("label.choice", {}, box, other ? "Not a leak" : "Keep all");
  }

  /** A card, and under it what becomes of the record. `dropped` has the kinds that drop it. */
  function copy(record, { key }, found) {
    const { position, dropped, reason, captions, stored } = record;
    const choice = choices.get(kind, key);
    let fate = other ? "Dropped" : "Dropped. Keep it instead";
    if (record.other) fate = ["In ", element("bdi", {}, other.name)];
    else if (!dropped.length) fate = [element("strong", {}, "Kept"), choice ? "your choice" : reason];
    else if (!other && dropped.includes("leaks")) fate = "Dropped as a leak";
    else if (!dropped.includes(kind)) fate = "Dropped as a duplicate";
    const checked = !dropped.includes(kind) && choice !== "all";
    const radio = { type: "radio", id: `keep-${position}`, name: `group-${key}`, checked };
    // Only the usual copy comes with a reason.
    const choose = () => choices.set(kind, key, reason ? undefined : position);
    const label = element("label.choice", {}, !other && input(radio, found, choose), fate);
    const shown = card(record);
    const facts = stored && [countText(captions, "caption"), stored];
    if (facts) shown.append(element("p.detail", {}, facts.map((one) => element("span", {}, one))));
    const state = record.other ? "other" : dropped.length ? "dropped" : "stays";
    return element(`div.copy.${state}`, {}, shown, label);
  }

  return { title: kind === "leaks" ? "Leaks" : "Duplicates", show };
}

function leakHint() {
  const flag = element("code", {}, "--against OTHER");
  return ["To look for leaks from another dataset, start the viewer with ", flag, "."];
}

function paged(status, content, pages) {
  const [above, below] = [pager(), pager()].map((each) => each.update(Math.ceil(pages)));
  const toolbar = element("div.toolbar", {}, element("p.status", {}, status), above);
  return [toolbar, content, below];
}
