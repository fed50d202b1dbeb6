// What the fine-tune changed: each token of an answer, by how much likelier the adapter made it than the base.

import { call, faultOf } from "./api.js";
import { fill, h } from "./dom.js";
import { BASE, messageOf } from "./records.js";
import { bodyOf } from "./request.js";
import { learnModels, standingOf } from "./served.js";
import { answersOf } from "./tree.js";
import { explain, say } from "./words.js";

/** @import { Answer, Try } from "./records.js" */
/** @import { Body } from "./request.js" */

/** @typedef {{ tokens: string[], token_logprobs: number[], top_logprobs: Record<string, number>[] }} Scores */

/**
 * @typedef {object} Token
 * @property {number[]} bytes
 * @property {number} ours Its log-probability with the adapter.
 * @property {number} base Its log-probability in the base.
 * @property {[string, number]} best The base's own choice, with its log-probability.
 */

const FULL_COLOUR = 5; // In nats: about 150 times.
/** @type {Record<string, number>} */
const STEPS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1, Home: -Infinity, End: Infinity };

/**
 * Returns an answer's coloured tokens, or a line that says why there are none.
 * @param {Try} attempt
 * @param {number} place
 */
export async function tokenView(attempt, place) {
  try {
    await learnModels();
    const standing = standingOf(attempt.models[place]);
    if (standing === "replaced") return h("p.notice", { role: "alert" }, say("cannotScore"));
    const body = await bodyOf(attempt, place, { options: attempt.options });
    const view = drawTokens(await score(body, answersOf(attempt)[place]));
    if (standing === "unknown") view.prepend(h("p.notice", null, say("scoredByTodays")));
    return view;
  } catch (error) {
    return h("p.problem", { role: "alert" }, explain(faultOf(error)));
  }
}

/**
 * @param {Body} body
 * @param {Answer} answer
 */
async function score(body, answer) {
  const hasImages = body.messages.some((message) => "content" in message && Array.isArray(message.content));
  const { start, end, ours, base } = await (hasImages ? scoreAsReference : scoreEcho)(body, answer);
  /** @type {Token[]} */
  const tokens = ours.tokens.slice(0, end).map((token, index) => {
    const [best] = Object.entries(base.top_logprobs[index] ?? {}).sort((a, b) => b[1] - a[1]);
    return { bytes: bytesOf(token), ours: ours.token_logprobs[index], base: base.token_logprobs[index], best };
  });
  return wholeCharacters(start < 0 ? [] : tokens.slice(start));
}

/**
 * Has both models score the very same tokens, after the adapter's own prompt.
 * @param {Body} body
 * @param {Answer} answer
 */
async function scoreEcho({ model, messages, tools, enable_thinking }, answer) {
  /** @type {(all: object[]) => Promise<number[]>} */
  const idsOf = async (all) => (await call("tokenize", { model, messages: all, tools, enable_thinking })).tokens;
  const begun = { ...messageOf({ ...answer, calls: [] }), prefix: true };
  const [before, prompt] = await Promise.all([idsOf(messages), idsOf([...messages, begun])]);
  const fields = { prompt, echo: true, logprobs: 1, max_tokens: 0 };
  const { ours, base } = await scoresOfBoth("v1/completions", model, fields);
  return { start: prompt.findIndex((id, index) => id !== before[index]), end: undefined, ours, base };
}

/**
 * Has each model read the chat in its own format, since ids say nothing of an image.
 * @param {Body} body
 * @param {Answer} answer
 */
async function scoreAsReference({ model, messages, tools, enable_thinking }, answer) {
  const fields = { messages, tools, enable_thinking, reference: answer.content, logprobs: true, top_logprobs: 1 };
  const { ours, base } = await scoresOfBoth("score", model, fields);
  // A reference is scored with its end of turn, which is left out here.
  return { start: 0, end: ours.tokens.findIndex((token, index) => token !== base.tokens[index]), ours, base };
}

/**
 * @param {string} route
 * @param {string} adapter
 * @param {object} fields
 * @returns {Promise<{ ours: Scores, base: Scores }>}
 */
async function scoresOfBoth(route, adapter, fields) {
  const replies = await Promise.all([adapter, BASE].map((model) => call(route, { ...fields, model })));
  const [ours, base] = replies.map((reply) => reply.choices[0].logprobs);
  return { ours, base };
}

/** @param {string} token As the server writes it. */
function bytesOf(token) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(token)) return [...new TextEncoder().encode(token)];
  return token.split("\\x").slice(1).map((hex) => parseInt(hex, 16));
}

/**
 * Returns the text of some bytes, or null if they hold only a part of a character.
 * @param {number[]} bytes
 */
function textOf(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(new Uint8Array(bytes));
  } catch {
    return null;
  }
}

/** @param {number[]} bytes */
const hexOf = (bytes) => bytes.map((byte) => byte.toString(16).toUpperCase().padStart(2, "0")).join(" ");

/**
 * Joins the tokens that split a character.
 * @param {Token[]} tokens
 */
function wholeCharacters(tokens) {
  /** @type {Token[]} */
  const groups = [];
  for (const token of tokens) {
    const last = groups.at(-1);
    const isContinuationByte = (token.bytes[0] & 0xc0) === 0x80;
    if (last && isContinuationByte) {
      last.bytes = [...last.bytes, ...token.bytes];
      last.ours += token.ours;
      last.base += token.base;
    } else {
      groups.push({ ...token });
    }
  }
  return groups;
}

/** @param {number} logprob */
function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.01 ? "<0.01%" : `${Number(value.toPrecision(value < 10 ? 2 : 3))}%`;
}

/** @param {number[]} bytes */
function quoted(bytes) {
  const text = textOf(bytes);
  return text === null ? say("partOfCharacter", hexOf(bytes)) : h("code", null, JSON.stringify(text));
}

/** @param {Token} token */
function describe({ bytes, ours, base, best: [choice, logprob] }) {
  const chances = say("tokenChances", percent(ours), percent(base));
  return [quoted(bytes), ` ${chances} `, say("baseChoice"), quoted(bytesOf(choice)), ` ${percent(logprob)}`];
}

/** @param {Token[]} tokens */
function drawTokens(tokens) {
  const detail = h("p.token-detail", { "aria-live": "polite" });
  const spans = tokens.map((token, index) => {
    const gain = token.ours - token.base;
    const show = () => fill(detail, describe(token));
    const properties = { tabIndex: index ? -1 : 0, onfocus: show, onmouseenter: show };
    const span = h("span.token", properties, textOf(token.bytes) ?? `‹${hexOf(token.bytes)}›`);
    span.classList.add(gain < 0 ? "down" : "up");
    span.style.setProperty("--strength", Math.min(Math.abs(gain) / FULL_COLOUR, 1).toFixed(3));
    return span;
  });
  const move = (/** @type {KeyboardEvent} */ event) => {
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    const index = spans.findIndex((span) => span === event.target) + STEPS[event.key];
    spans[Math.min(Math.max(index, 0), spans.length - 1)].focus();
  };
  const legend = h(
    "p.legend",
    null,
    h("span.token.up", null, say("likelier")),
    h("span.token.down", null, say("lessLikely")),
    h("span.quiet", null, say("tokenHint")),
  );
  return h("div.tokens", null, h("p.plain", { onkeydown: move }, spans), h("div.token-key", null, legend, detail));
}
