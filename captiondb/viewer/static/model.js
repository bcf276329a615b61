// "As the model sees it": the samples of a reader and a dataset with the given arguments.

import { pageNumber } from "./address.js";
import { ask, inBatches } from "./api.js";
import { card } from "./cards.js";
import { element, fill, notice } from "./dom.js";
import { pager, pastTheEnd } from "./pager.js";
import { readSettings, settingsForm, unknownNames } from "./settings.js";
import { countText, numberText } from "./text.js";

const PAGE = 24;
const BATCH = 6;

export function create(dataset) {
  const form = settingsForm(dataset);
  const status = element("p.status", { role: "status" });
  const paging = element("div.paging");
  const code = element("code");

  async function* show(outlet, signal) {
    const settings = readSettings();
    // Pressing it leaves a field, whose change comes here before the click.
    const kept = paging.firstChild?.number === pageNumber() && paging.firstChild.update();
    form.show(settings);
    const epoch = await ask("epoch", settings, signal).catch((error) => {
      if (!signal.aborted) for (const node of [status, paging, code]) fill(node);
      if (!error.problems) throw error;
      return error;
    });
    form.explain(epoch.problems ?? {});
    if (epoch.problems) {
      const names = new Intl.ListFormat("en").format(Object.keys(epoch.problems));
      fill(outlet, notice(`Correct ${names} above`, "The samples show once every value is valid."));
      return;
    }
    const start = (pageNumber() - 1) * PAGE;
    const length = Math.max(Math.min(PAGE, epoch.count - start), 0);
    const slots = Array.from({ length }, (_, i) => [start + i, placeholder()]);
    const pages = Math.ceil(epoch.count / PAGE);
    const grid = element("div.grid.samples", {}, slots.map(([, node]) => node));
    fill(code, epoch.code);
    fill(status, members(epoch, dataset.count, settings), ignored(unknownNames()));
    if (kept) kept.update(pages);
    else fill(paging, pager().update(pages));
    if (length) fill(outlet, grid, pager().update(pages));
    else fill(outlet, epoch.count ? pastTheEnd() : notice("This dataset is empty", "No samples."));
    if (!history.state) yield; // Coming back, the reader's card has to be there first.
    await inBatches(slots, BATCH, async (batch) => {
      const range = { start: batch[0][0], stop: batch[0][0] + batch.length };
      const samples = await ask("samples", { ...settings, ...range }, signal);
      samples.forEach((sample, i) => batch[i][1].replaceWith(card(sample, detail(sample))));
    });
    yield;
  }

  const python = element("details.code", {}, element("summary", {}, "In Python"), code);
  const controls = [
    element("div.panel.settings", {}, form, python),
    element("div.toolbar", {}, status, paging),
  ];
  return { title: "As the model sees it", controls, show };
}

function ignored(names) {
  const text = ` · the address has no setting named ${names.join(" or ")}`;
  return names.length > 0 && element("span.warning", {}, text);
}

function placeholder() {
  const lines = [element("p.caption", {}, "\u00a0"), element("p.detail", {}, "\u00a0")];
  return element("div.card", {}, element("div.frame"), lines);
}

function members({ count, digest }, total, settings) {
  const share = settings.count ? ", of" : `: ${settings.percentage}% of`;
  return [
    element("strong", {}, countText(count, "sample")),
    ` in epoch ${settings.epoch}`,
    count < total && `${share} ${numberText(total)} records`,
    digest && `, with the digest ${digest}`,
  ];
}

function detail({ index, flipped }) {
  return [flipped && element("span.badge", {}, "flipped"), `dataset[${index}]`];
}
