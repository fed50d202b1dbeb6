// Settings: the system prompt, sampling, thinking and tools. Each takes effect as it is typed.

import { typedTools } from "./ask.js";
import { announce, dismiss } from "./banner.js";
import { openDialog } from "./dialog.js";
import { $, h } from "./dom.js";
import { chosenModels } from "./model_picker.js";
import { served } from "./served.js";
import { change, settings } from "./settings.js";
import { say } from "./words.js";

/** @import { Word } from "./words.js" */
/** @typedef {{ name: Word, lowest: number, highest: number, isWhole?: boolean }} Range */
/** @typedef {Map<string, () => string>} Refusals What to say, by setting, of a text that was not taken. */

/** @type {Range[]} */
const SAMPLING = [
  { name: "temperature", lowest: 0, highest: 100 },
  { name: "top_p", lowest: 0, highest: 1 },
  { name: "top_k", lowest: 0, highest: 1e9, isWhole: true },
  { name: "min_p", lowest: 0, highest: 1 },
  { name: "repetition_penalty", lowest: 0.01, highest: 100 },
  { name: "max_tokens", lowest: 1, highest: 1e9, isWhole: true },
  { name: "seed", lowest: 0, highest: Number.MAX_SAFE_INTEGER, isWhole: true },
];
const TOOLS_EXAMPLE = '[{"type": "function", "function": {"name": "…"}}]';

export function showSettings() {
  // Its defaults stand wherever a box is empty.
  const model = served.models[chosenModels().at(-1) ?? ""];
  /** @type {Refusals} */
  const refusals = new Map();
  const numbers = SAMPLING.map((range) => numberField(range, model?.defaults[range.name], refusals));
  dismiss("settings");
  openDialog("settings", systemField(model?.system), h("div.grid", null, numbers, thinkField()), toolsField());
  $("dialog").addEventListener("close", () => announceRefusals(refusals), { once: true });
}

/** @param {Refusals} refusals */
function announceRefusals(refusals) {
  if (!typedTools()) refusals.set("tools", () => say("badTools"));
  if (refusals.size) announce("settings", () => [...refusals.values()].map((text) => text()).join(" "));
}

/**
 * @param {Word} word
 * @param {HTMLElement} control
 * @param {HTMLElement} [problem]
 */
function field(word, control, problem) {
  return h("div.field", null, h("label", null, h("span", null, say(word)), control), problem);
}

/** @param {string | null | undefined} trained */
function systemField(trained) {
  const placeholder = trained || say("asTrained");
  const box = h("textarea", { rows: 3, value: settings.system, placeholder, autofocus: true });
  box.oninput = () => change({ system: box.value });
  return field("system", box);
}

function thinkField() {
  const options = /** @type {const} */ (["", "on", "off"]).map((value) => {
    return h("option", { value, selected: value === settings.think }, say(value || "asTrained"));
  });
  const select = h("select", { onchange: () => change({ think: select.value }) }, options);
  return field("think", select);
}

function toolsField() {
  const problem = h("p.problem", { hidden: Boolean(typedTools()) }, say("badTools"));
  const box = h("textarea.mono", { rows: 3, value: settings.tools, spellcheck: false, placeholder: TOOLS_EXAMPLE });
  box.oninput = () => {
    change({ tools: box.value });
    problem.hidden = Boolean(typedTools());
  };
  return field("tools", box, problem);
}

/**
 * Makes a box for a number. It is a text box, since browsers drop a decimal comma from a number box.
 * @param {Range} range
 * @param {number | undefined} serverDefault
 * @param {Refusals} refusals
 */
function numberField(range, serverDefault, refusals) {
  const { name, lowest, highest, isWhole } = range;
  /** @type {number | undefined} What a bad text falls back to. "1.5" must not leave the 1 that was typed on the way. */
  let settled = settings.sampling[name];
  const placeholder = serverDefault ?? say(name === "seed" ? "random" : "off");
  const inputMode = isWhole ? "numeric" : "decimal";
  const box = h("input", { value: settled ?? "", placeholder, inputMode, autocomplete: "off" });
  const problem = h("p.refusal", { role: "alert" });
  const refusal = () => {
    const rule = say(isWhole ? "mustBeWhole" : "mustBeNumber", say(name), lowest, highest.toLocaleString("en"));
    return `${rule} ${settled === undefined ? say("staysDefault") : say("staysAt", settled)}`;
  };
  box.oninput = () => {
    const value = box.value.trim() ? parseNumber(box.value, range) : undefined;
    const isBad = value === null;
    setSampling(name, isBad ? settled : value);
    box.ariaInvalid = String(isBad);
    problem.textContent = isBad ? refusal() : "";
    if (isBad) refusals.set(name, refusal);
    else refusals.delete(name);
  };
  box.onchange = () => {
    settled = settings.sampling[name];
  };
  return field(name, box, problem);
}

/**
 * Reads a number as people type it: with a decimal comma, groups of thousands, or an input method's wide digits.
 * Returns null if it is no number in the range.
 * @param {string} typed
 * @param {Range} range
 */
function parseNumber(typed, { lowest, highest, isWhole }) {
  const text = typed.normalize("NFKC").trim().replace("。", ".");
  const isGrouped = isWhole && /^[1-9]\d{0,2}([,. ]\d{3})+$/.test(text);
  const plain = isGrouped ? text.replace(/\D/g, "") : text.replace(",", ".");
  const value = /^(\d+\.?\d*|\.\d+)(e-?\d+)?$/i.test(plain) ? Number(plain) : NaN;
  const isAllowed = value >= lowest && value <= highest && (!isWhole || Number.isInteger(value));
  return isAllowed ? value : null;
}

/**
 * @param {string} name
 * @param {number | undefined} value Undefined leaves it to the server.
 */
function setSampling(name, value) {
  const { [name]: _, ...others } = settings.sampling;
  change({ sampling: value === undefined ? others : { ...others, [name]: value } });
}
