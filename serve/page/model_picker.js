// Which models answer the next message: the chips in the header, and the switches under the message box.

import { announce, dismiss } from "./banner.js";
import { $, h, update } from "./dom.js";
import { shownPath } from "./open_chat.js";
import { BASE } from "./records.js";
import { onRedraw, redraw } from "./redraw.js";
import { labelOf, modelNamed, served } from "./served.js";
import { change, settings } from "./settings.js";
import { isHidden, wantedPlaceOf } from "./tree.js";
import { say } from "./words.js";

const MOST_ADAPTERS = 3;
const SWITCHES = /** @type {const} */ (["compare", "blind", "single"]);

const canCompare = () => served.names.length > 1;
const isComparing = () => settings.compare && canCompare();
export const isBlind = () => settings.blind && isComparing();

/** Returns the names of the models that answer: one, or at least two side by side, with the base first. */
export function chosenModels() {
  if (!isComparing()) return served.names.includes(settings.model) ? [settings.model] : served.names.slice(0, 1);
  const all = [BASE, ...served.adapters.map((adapter) => adapter.name)];
  const chosen = all.filter((name) => settings.models.includes(name));
  return chosen.length > 1 ? chosen : all.slice(0, 1 + MOST_ADAPTERS);
}

/** Returns the name of the model that was picked in the last turn, if there was a choice and it is no secret. */
export function pickedModel() {
  const last = shownPath().at(-1);
  if (!last || last.models.length < 2 || isHidden(last)) return null;
  return last.models[wantedPlaceOf(last)].name;
}

/** Returns whether one of the chosen models is a classifier, which earlier turns would mislead. */
export const hasClassifier = () =>
  chosenModels().some((name) => served.models[name].setup?.head || served.models[name].classifies);

export function startModelPicker() {
  $("compare").onchange = () => switchCompare($("compare").checked);
  $("blind").onchange = () => choose({ blind: $("blind").checked, compare: true });
  $("single").onchange = () => choose({ single: $("single").checked });
  onRedraw(draw);
}

/** @param {Partial<typeof settings>} changes */
function choose(changes) {
  change(changes);
  dismiss("hint");
  redraw();
}

/** @param {boolean} isOn */
function switchCompare(isOn) {
  if (isOn) choose({ compare: true });
  else choose({ compare: false, blind: false, model: pickedModel() ?? settings.model });
}

/** @param {string} name */
function toggle(name) {
  if (!isComparing()) return choose({ model: name });
  const chosen = chosenModels();
  const models = chosen.includes(name) ? chosen.filter((other) => other !== name) : [...chosen, name];
  if (models.length < 2) announce("hint", () => say("needsTwo"));
  else if (models.filter((each) => each !== BASE).length > MOST_ADAPTERS) announce("hint", () => say("atMostThree"));
  else choose({ models });
}

function draw() {
  const chosen = chosenModels();
  const chips = served.names.map((name) => {
    const properties = { ariaPressed: String(chosen.includes(name)), "data-action": name, onclick: () => toggle(name) };
    const label = labelOf(modelNamed(name));
    return h("button.chip", { ...properties, title: label }, label);
  });
  update($("models"), chips);
  for (const name of SWITCHES) $(name).checked = settings[name];
  $("single").disabled = hasClassifier();
  $("single").checked ||= hasClassifier();
  $("compare-switch").hidden = !canCompare();
  $("blind-switch").hidden = !canCompare();
}
