// What `captiondb duplicates` finds, side by side, and the way to a dataset without it.

import { link, pageName, pageNumber, parameters } from "./address.js";
import { card, loadThumbnails } from "./cards.js";
import { choices, choose, chosen } from "./choices.js";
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
  const waiting = { title: "Comparing pictures", count: dataset.count + (other?.count ?? 0) };

  async function* show(outlet, signal) {
    const find = (range) =>
      scan("duplicates", { kind, ...choices(), ...range }, waiting, outlet, signal);
    const { group, version = dataset.version } = parameters();
    const tab = document.querySelector(`.top nav a[href^=${kind}]`);
    tab.href = kind;
    if (kind === "leaks" && !other) {
      fill(outlet, notice("There is no second dataset", leakHint()));
    } else if (version !== dataset.version) {
      const again = element("a", { href: kind }, "Choose again");
      fill(outlet, notice("Those choices were made for another dataset", again));
    } else {
      fill(outlet, await (group ? oneGroup(Number(group), find) : allGroups(find)));
      tab.href = link(kind, choices()); // A look at another page does not lose them.
    }
    yield;
    await loadThumbnails(outlet.querySelectorAll(".card"), signal);
  }

  async function allGroups(find) {
    const start = (pageNumber() - 1) * GROUPS;
    const members = { member_start: 0, member_stop: FIRST_MEMBERS };
    const found = await find({ start, stop: start + GROUPS, ...members });
    const unread = found.damaged.map((own, i) => damaged(own, i ? other : undefined));
    const hint = !dataset.other && element("p.hint", {}, leakHint());
    if (!found.count) {
      const none = other
        ? notice("No leaks", `No picture of this dataset is in ${other.name}.`)
        : notice("No duplicates", "No two pictures are identical, or nearly so.");
      return [unread, none, hint];
    }
    const status = [
      element("strong", {}, countText(found.count, "group")),
      other
        ? [" of pictures that are also in ", element("bdi", {}, other.name)]
        : " of identical or near-identical pictures",
    ];
    const groups = found.groups.map((group, i) => groupPanel(group, start + i + 1));
    const content = groups.length ? element("div.groups", {}, groups) : pastTheEnd();
    return [unread, cleaning(found), paged(status, content, found.count / GROUPS), hint];
  }

  function groupPanel({ size, cards }, group) {
    const all = element("a", { href: link(kind, { group, ...choices() }) }, "Show all");
    const title = element("h2", {}, `Group ${numberText(group)}`);
    const count = countText(size, "picture");
    const [height, width] = cards[0].size ?? [1, 1];
    return element(
      "section.group",
      { style: { "--members": cards.length, "--ratio": width / height } },
      element("header", {}, title, count, size > cards.length && all, keepAll(group)),
      element("div.grid", {}, cards.map((record) => copy(record, group))),
    );
  }

  async function oneGroup(number, find) {
    const back = element("a", { href: link(kind, choices()) }, "See all groups");
    const missing = notice("There is no such group", back);
    if (!Number.isSafeInteger(number) || number < 1) return missing;
    const start = (pageNumber() - 1) * MEMBERS;
    const members = { member_start: start, member_stop: start + MEMBERS };
    const found = await find({ start: number - 1, stop: number, ...members });
    const [group] = found.groups;
    if (!group) return missing;
    const title = element("strong", {}, `Group ${numberText(number)}`);
    const count = countText(group.size, "picture");
    const status = [title, ` has ${count} · `, back, " · ", keepAll(number)];
    const cards = group.cards.map((record) => copy(record, number));
    const content = cards.length ? element("div.grid.copies", {}, cards) : pastTheEnd();
    return [cleaning(found), paged(status, content, group.size / MEMBERS)];
  }

  function keepAll(group) {
    const checked = chosen().get(String(group)) === "all";
    const box = element("input", { type: "checkbox", id: `all-${group}`, checked });
    box.addEventListener("change", () => choose(group, box.checked ? "all" : undefined, dataset));
    return element("label.choice", {}, box, other ? "Not a leak" : "Keep all");
  }

  /** A card, and under it what becomes of the record. */
  function copy(record, group) {
    const { position, stays, reason } = record;
    const choice = chosen().get(String(group));
    let fate = other ? "Dropped" : "Dropped. Keep it instead";
    if (record.other) fate = ["In ", element("bdi", {}, other.name)];
    else if (stays) fate = [element("strong", {}, "Kept"), choice ? "your choice" : reason];
    let button;
    if (!other) {
      button = element("input", {
        type: "radio",
        id: `keep-${position}`,
        name: `group-${group}`,
        checked: stays && choice !== "all",
      });
      const own = reason ? undefined : position; // Only the usual copy comes with a reason.
      button.addEventListener("change", () => choose(group, own, dataset));
    }
    const state = record.other ? "other" : stays ? "stays" : "dropped";
    const label = element("label.choice", {}, button, fate);
    return element(`div.copy.${state}`, {}, card(record), label);
  }

  function cleaning({ surplus, list, command, damaged: [own] }) {
    const href = link("api/dropped", { kind, ...choices(), version: dataset.version });
    const changed = chosen().size;
    const undo = element("a", { href: kind }, "Undo all");
    const salvage = " It stops at a damaged record: captiondb verify --salvage copies the others.";
    return element(
      "section.panel.cleaning",
      {},
      element("h2", {}, `${countText(surplus, "record")} to drop`),
      element(
        "p",
        {},
        other ? "Mark any group that is not a leak. " : "Choose the copy to keep in any group. ",
        "Then ",
        element("a", { href, download: list }, `save the list of ids as ${list}`),
        ", and run this command to write the cleaned dataset.",
        own.count > 0 && salvage,
      ),
      element("code.command", {}, command),
      changed > 0 && element("p", {}, `You changed ${countText(changed, "group")}. `, undo),
    );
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
