// A model's template, system prompt and precision, with where each came from and which are guesses.

import { h } from "./dom.js";
import { say } from "./words.js";

/** @import { Child } from "./dom.js" */
/** @import { Setup } from "./records.js" */
/** @typedef {"template" | "system" | "precision"} SetupPart */

/** @type {SetupPart[]} */
const PARTS = ["template", "system", "precision"];

/**
 * Returns a name and a value for each part of a setup.
 * @param {Setup | null | undefined} setup A server that is not llmctl's has none.
 * @param {string} [sentSystem] The system prompt that a request brought, which takes the place of the model's own.
 * @returns {[string, Child][]}
 */
export function setupFacts(setup, sentSystem) {
  const isPlain = setup?.head && setup.template.value === "none";
  /** @type {[string, Child][]} */
  const facts = PARTS.filter((part) => !isPlain || part !== "system").map((part) => {
    if (part === "system" && sentSystem !== undefined) {
      return [say(part), [h("span.value", null, sentSystem), h("span.origin", null, say("sentWithRequest"))]];
    }
    if (!setup) return [say(part), h("span.quiet", null, say("notKnown"))];
    return [say(part), [h("span.value", null, valueOf(setup, part)), ...originOf(setup, part)]];
  });
  if (setup?.head) facts.push([say("head"), [h("span.value", null, setup.head.value), ...originOf(setup, "head")]]);
  if (setup?.strength) {
    const value = h("span.value", null, String(setup.strength.value));
    facts.push([say("strength"), [value, h("span.doubt", null, say("notAsTrained"))]]);
  }
  return facts;
}

/**
 * @param {Setup} setup
 * @param {SetupPart} part
 */
function valueOf(setup, part) {
  const { value } = setup[part];
  if (part === "system") return value || say(value === null ? "templatesSystem" : "emptySystem");
  if (part === "precision") return value === "none" ? say("unquantised") : value?.toUpperCase();
  if (value === "adapter") return say("adaptersTemplate");
  return value === "base" ? say("basesTemplate") : value;
}

/**
 * @param {Setup} setup
 * @param {SetupPart | "head"} part
 */
function originOf(setup, part) {
  const { status, source } = setup[part] ?? setup.template;
  return [
    status === "guessed" && h("span.doubt", null, say("aGuess")),
    setup.overruled.includes(part) && h("span.doubt", null, say("notAsTrained")),
    h("span.origin", null, say(status, source)),
  ];
}
