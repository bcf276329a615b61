// What `captiondb duplicates` finds, side by side.

import { link, pageNumber, parameters } from "./address.js";
import { card, loadThumbnails } from "./cards.js";
import { element, fill, notice } from "./dom.js";
import { pager, pastTheEnd } from "./pager.js";
import { leftOut, scan } from "./scans.js";
import { countText, numberText } from "./text.js";

const GROUPS = 12; // on a page
const FIRST_MEMBERS = 6; // of each of those
const MEMBERS = 60; // on a page of one group

export function create({ count }) {
  async function* show(outlet, signal) {
    const find = (request) =>
      scan("duplicates", request, { title: "Comparing pictures", count }, outlet, signal);
    const { group } = parameters();
    fill(outlet, await (group ? oneGroup(Number(group), find) : allGroups(find)));
    yield;
    await loadThumbnails(outlet.querySelectorAll(".card"), signal);
  }
  return { title: "Duplicates", show };
}

async function allGroups(find) {
  const start = (pageNumber() - 1) * GROUPS;
  const members = { member_start: 0, member_stop: FIRST_MEMBERS };
  const found = await find({ start, stop: start + GROUPS, ...members });
  if (!found.count) {
    const none = notice("No duplicates", "No two pictures are identical, or nearly so.");
    return [leftOut(found.damaged), none];
  }
  const status = [
    element("strong", {}, countText(found.count, "group")),
    " of identical or near-identical pictures · ",
    countText(found.surplus, "surplus copy", "surplus copies"),
  ];
  const groups = found.groups.map((group, i) => groupPanel(group, start + i + 1));
  const content = groups.length ? element("div.groups", {}, groups) : pastTheEnd();
  return [leftOut(found.damaged), paged(status, content, found.count / GROUPS)];
}

function groupPanel({ size, cards }, group) {
  const all = element("a", { href: link("duplicates", { group }) }, "Show all");
  const title = element("h2", {}, `Group ${numberText(group)}`);
  const [height, width] = cards[0].size ?? [1, 1];
  return element(
    "section.group",
    { style: { "--members": cards.length, "--ratio": width / height } },
    element("header", {}, title, countText(size, "picture"), size > cards.length && all),
    element("div.grid", {}, cards.map((record) => card(record))),
  );
}

async function oneGroup(number, find) {
  const missing = notice("There is no such group", element("a", { href: "duplicates" }, "See all"));
  if (!Number.isSafeInteger(number) || number < 1) return missing;
  const start = (pageNumber() - 1) * MEMBERS;
  const members = { member_start: start, member_stop: start + MEMBERS };
  const [group] = (await find({ start: number - 1, stop: number, ...members })).groups;
  if (!group) return missing;
  const title = element("strong", {}, `Group ${numberText(number)}`);
  const cards = group.cards.map((record) => card(record));
  const content = cards.length ? element("div.grid.rows", {}, cards) : pastTheEnd();
  return paged([title, ` has ${countText(group.size, "picture")}`], content, group.size / MEMBERS);
}

function paged(status, content, pages) {
  const [above, below] = [pager(), pager()].map((each) => each.update(Math.ceil(pages)));
  const toolbar = element("div.toolbar", {}, element("p.status", {}, status), above);
  return [toolbar, content, below];
}
