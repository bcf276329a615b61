// "As the model sees it": the samples of a reader and a dataset with the given arguments.

import { go, link, pageNumber, parameters } from "./address.js";
import { ask, inBatches } from "./api.js";
import { card } from "./cards.js";
import { element, fill, notice } from "./dom.js";
import { pager, pastTheEnd } from "./pager.js";
import { countText, numberText } from "./text.js";

const PAGE = 24;
const BATCH = 6;
const SEED = { inputmode: "numeric" }; // A field for numbers would round one of 64 bits.

// Named as in Python. An `optional` one shows only for a crop that has such an argument.
const SETTINGS = {
  crop: { initial: "RandomResizedCrop" },
  size: { initial: "224", field: { title: "A number, or height x width, such as 224x320" } },
  scale: { initial: "0.08,1", optional: true, field: { title: "The least and most area" } },
  resize: { initial: "", optional: true, field: { ...SEED, placeholder: "to cover" } },
  flip: { initial: "0.5", field: { type: "number", min: 0, max: 1, step: "any" } },
  seed: { initial: "0", field: SEED },
  epoch: { initial: "0", field: { type: "number" } },
  percentage: { initial: "100", field: { type: "number", min: 0, max: 100, step: "any" } },
  count: { initial: "", field: { ...SEED, title: "In place of the percentage" } },
  by: { initial: "", field: { title: "image_id, or an extra field whose groups stay whole" } },
  stratify: { initial: "", field: { title: "An extra field whose classes keep their shares" } },
  captions: { initial: "", field: { ...SEED, placeholder: "all" } },
  subset_seed: { initial: "0", field: SEED },
  shuffle: { initial: "true", choices: ["true", "false"] },
};

// The settings that change the number of pages.
const SIZING = ["percentage", "count", "by", "stratify"];

export function create(dataset) {
  const crops = new Map(Object.entries(dataset.crops));
  const form = settingsForm(crops);
  const status = element("p.status", { role: "status" });
  const paging = element("div.paging");
  const code = element("code");

  async function* show(outlet, signal) {
    const settings = readSettings();
    // Pressing it leaves a field, whose change comes here before the click.
    const kept = paging.firstChild?.number === pageNumber() && paging.firstChild.update();
    for (const name of Object.keys(SETTINGS)) {
      form.elements[name].value = settings[name];
      form.elements[name].parentNode.hidden = !applies(name, crops.get(settings.crop));
    }
    const epoch = await ask("epoch", settings, signal).catch((error) => {
      if (!signal.aborted) for (const node of [status, paging, code]) fill(node);
      throw error;
    });
    const start = (pageNumber() - 1) * PAGE;
    const length = Math.max(Math.min(PAGE, epoch.count - start), 0);
    const slots = Array.from({ length }, (_, i) => [start + i, placeholder()]);
    const pages = Math.ceil(epoch.count / PAGE);
    const grid = element("div.grid.samples", {}, slots.map(([, node]) => node));
    fill(code, epoch.code);
    fill(status, members(epoch, dataset.count, settings));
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

function readSettings() {
  const given = parameters();
  const entries = Object.entries(SETTINGS);
  return Object.fromEntries(entries.map(([name, { initial }]) => [name, given[name] || initial]));
}

function applies(name, cropArguments = []) {
  return !SETTINGS[name].optional || cropArguments.includes(name);
}

function settingsForm(crops) {
  const labels = Object.entries(SETTINGS).map(([name, setting]) => {
    const { choices, field } = name === "crop" ? { choices: [...crops.keys()] } : setting;
    const control = choices
      ? element("select", { name }, choices.map((choice) => element("option", {}, choice)))
      : element("input", { name, autocomplete: "off", ...field });
    return element("label", {}, element("span", {}, name), control);
  });
  const form = element("form", { "aria-label": "Arguments" }, labels);
  form.addEventListener("change", () => {
    const values = Object.fromEntries(new FormData(form));
    const changed = Object.entries(values).filter(([name, value]) => {
      return value !== SETTINGS[name].initial && applies(name, crops.get(values.crop));
    });
    const before = readSettings();
    const resized = SIZING.some((name) => values[name] !== before[name]);
    const page = resized ? "" : (parameters().page ?? "");
    if (form.isConnected) go(link("model", { ...Object.fromEntries(changed), page }));
  });
  return form;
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
