// The way to a dataset without its duplicates and leaks, which both of their pages show.

import { link } from "./address.js";
import { element } from "./dom.js";
import { countText, numberText } from "./text.js";

export function cleaning(found, dataset, choices) {
  if (found.salvages.length) return panel("Salvage it first", salvage(found, dataset));
  if (!found.has_groups) return null;
  const { surplus, leaked, list, command } = found;
  const href = link("api/dropped", choices.parameters());
  const undo = element("button", { type: "button" }, "Undo all");
  undo.addEventListener("click", choices.clear);
  const changed = choices.count();
  const parts = `: ${numberText(leaked)} leaked, and ${countText(surplus - leaked, "duplicate")}`;
  return panel([`${countText(surplus, "record")} to drop`, dataset.other && parts], [
    element(
      "p",
      {},
      dataset.other
        ? "One list holds your choices from both the Duplicates and the Leaks page. "
        : "Choose the copy to keep in any group. ",
      "When you are done, ",
      element("a", { href, download: list }, `save the list of ids as ${list}`),
      " in the folder where you started the viewer, and run this command there.",
    ),
    element("code.command", {}, command),
    changed > 0 && element("p", {}, `You changed ${countText(changed, "group")}. `, undo),
  ]);
}

function salvage({ salvages }, dataset) {
  return salvages.map(({ name, output, command }) => [
    element(
      "p",
      {},
      element("bdi", {}, name),
      " is damaged, so it cannot be cleaned as it is. This command copies its sound records, and ",
      "ends by reporting the damage. Then start the viewer again with ",
      element("code", {}, output),
      " in its place",
      name === dataset.name ? "." : [", and with ", element("code", {}, "--missing drop"), "."],
    ),
    element("code.command", {}, command),
  ]);
}

function panel(title, content) {
  return element("section.panel.cleaning", {}, element("h2", {}, title), content);
}
