// The model page's form. What was typed stays as it is, and the server says what is wrong with it.

import { go, link, parameters } from "./address.js";
import { element, fill } from "./dom.js";

// Every field is for text. One for numbers would drop a typing mistake in silence, round a seed of
// 64 bits, and change under the mouse wheel.
const PLAIN = { autocomplete: "off", spellcheck: "false" };
const WHOLE = { inputmode: "numeric" };
const FLAG = ["true", "false"];

// Named as in Python. An `optional` one shows only for a crop that has such an argument.
const RECIPE = {
  crop: { initial: "RandomResizedCrop" },
  size: { initial: "224", field: { title: "A number, or height x width, such as 224x320" } },
  scale: { optional: true, field: { placeholder: "0.08,1", title: "The least and most area" } },
  ratio: { optional: true, field: { placeholder: "0.75,1.33", title: "Width over height" } },
  resize: { optional: true, field: { ...WHOLE, placeholder: "to cover" } },
  fill: { optional: true, field: { placeholder: "0", title: "A level, or red,green,blue" } },
  step: { optional: true, field: { ...WHOLE, placeholder: "64" } },
  min_side: { optional: true, field: WHOLE },
  max_side: { optional: true, field: WHOLE },
  center: { optional: true, usual: "false", choices: FLAG },
  upscale: { optional: true, usual: "true", choices: FLAG },
  interpolation: { optional: true, usual: "bilinear" },
  flip: { initial: "0.5", field: { inputmode: "decimal" } },
  augment: { field: { placeholder: "Steps as in Python, with commas between" } },
};
const READER = {
  seed: { initial: "0", field: WHOLE },
  epoch: { initial: "0", field: WHOLE },
  percentage: { initial: "100", field: { inputmode: "decimal" } },
  count: { field: { ...WHOLE, title: "In place of the percentage" } },
  by: { field: { title: "An extra field whose groups stay whole, image_id or @position" } },
  stratify: { field: { title: "An extra field whose classes keep their shares" } },
  captions: { field: { ...WHOLE, placeholder: "all" } },
  subset_seed: { initial: "0", field: WHOLE },
  shuffle: { initial: "true", choices: FLAG },
};
const SETTINGS = { ...RECIPE, ...READER };

// The settings that change the number of pages.
const SIZING = ["percentage", "count", "by", "stratify"];
// Without arguments these would change nothing, or seldom.
const EXAMPLES = { ColorJitter: "0.4, 0.4, 0.4, 0.1, p=0.8", RandomGrayscale: "p=0.2" };

/** For the server, to which an empty value means the argument's own default. */
export function readSettings() {
  const given = parameters();
  const pair = ([name, { initial = "" }]) => [name, given[name] || initial];
  return Object.fromEntries(Object.entries(SETTINGS).map(pair));
}

/** The names in the URL that mean nothing here. */
export function unknownNames() {
  const known = ["page", ...Object.keys(SETTINGS)];
  return Object.keys(parameters()).filter((name) => !known.includes(name));
}

/** `form.show(settings)` fills it in, and `form.explain(problems)` marks the wrong fields. */
export function settingsForm({ crops, interpolations, steps }) {
  const offered = { crop: Object.keys(crops), interpolation: interpolations };
  const choicesOf = (name) => offered[name] ?? SETTINGS[name].choices;
  const row = (group) => Object.keys(group).map((name) => setting(name, choicesOf(name)));
  const prompt = "Add a step";
  const adder = element("select.adder", { "aria-label": prompt }, options([prompt, ...steps]));
  const form = element(
    "form",
    { "aria-label": "Arguments" },
    element("div.row", {}, row(RECIPE), adder),
    element("div.row", {}, row(READER)),
  );
  const control = (name) => form.elements[name];

  adder.addEventListener("change", () => {
    const before = control("augment").value.trim().replace(/^\[(.*)\]$|,$/s, "$1");
    const step = `${adder.value}(${EXAMPLES[adder.value] ?? ""})`;
    if (adder.selectedIndex) control("augment").value = before ? `${before}, ${step}` : step;
    adder.selectedIndex = 0;
  });
  form.addEventListener("change", () => {
    const values = Object.fromEntries(new FormData(form));
    const changed = Object.entries(values).filter(([name, value]) => {
      return value !== (SETTINGS[name].initial ?? SETTINGS[name].usual);
    });
    const before = readSettings();
    const resized = SIZING.some((name) => values[name] !== before[name]);
    const page = resized ? "" : (parameters().page ?? "");
    if (form.isConnected) go(link("model", { ...Object.fromEntries(changed), page }));
  });

  form.show = (settings) => {
    const takes = Object.hasOwn(crops, settings.crop) && crops[settings.crop];
    for (const [name, { optional, usual = "" }] of Object.entries(SETTINGS)) {
      const [value, choices] = [settings[name] || usual, choicesOf(name)];
      if (choices) fill(control(name), options(new Set([...choices, value])));
      control(name).value = value;
      const applies = takes ? takes.includes(name) : settings[name];
      control(name).closest(".setting").hidden = Boolean(optional && !applies);
    }
  };
  form.explain = (problems) => {
    for (const name of Object.keys(SETTINGS)) {
      control(name).ariaInvalid = name in problems ? "true" : null;
      fill(form.querySelector(`#${name}-problem`), problems[name]);
    }
  };
  return form;
}

function setting(name, choices) {
  const common = { name, "aria-describedby": `${name}-problem` };
  const control = choices
    ? element("select", common)
    : element("input", { ...common, ...PLAIN, ...SETTINGS[name].field });
  return element(
    `div.setting.of-${name}`,
    {},
    element("label", {}, element("span", {}, name), control),
    element("p.problem", { id: `${name}-problem`, "aria-live": "polite" }),
  );
}

function options(values) {
  return [...values].map((value) => element("option", { value }, value));
}
