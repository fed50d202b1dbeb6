// What the fine-tune changed: each token of an answer, by how much likelier the adapter made it than the base.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { messageOf } from "./store.js";
import { say } from "./words.js";

const FULL_COLOUR = 5; // In nats: about 150 times.
const STEPS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1, Home: -Infinity, End: Infinity };

async function score(request, answer) {
  const hasImages = request.messages.some((message) => Array.isArray(message.content));
  const { start, replies } = await (hasImages ? scoreAsReference : scoreEcho)(request, answer);
  const [ours, base] = replies.map((reply) => reply.choices[0].logprobs);
  // A reference is scored with its end of turn, which is left out here.
  const end = hasImages ? ours.tokens.findIndex((token, n) => token !== base.tokens[n]) : undefined;
  const tokens = ours.tokens.slice(0, end).map((token, n) => {
    const [best] = Object.entries(base.top_logprobs[n] ?? {}).sort((a, b) => b[1] - a[1]);
    return { bytes: bytesOf(token), ours: ours.token_logprobs[n], base: base.token_logprobs[n], best };
  });
  return wholeCharacters(start < 0 ? [] : tokens.slice(start));
}

/** Both models score the very same tokens, after the adapter's own prompt. */
async function scoreEcho({ model, messages, tools, enable_thinking }, answer) {
  const ids = async (all) => (await call("tokenize", { model, messages: all, tools, enable_thinking })).tokens;
  const begun = { ...messageOf({ ...answer, calls: [] }), prefix: true };
  const [before, prompt] = await Promise.all([ids(messages), ids([...messages, begun])]);
  const echo = (name) => call("v1/completions", { model: name, prompt, echo: true, logprobs: 1, max_tokens: 0 });
  return { start: prompt.findIndex((id, n) => id !== before[n]), replies: await Promise.all([model, "base"].map(echo)) };
}

/** Ids say nothing of an image, so here each model reads the chat in its own format. */
async function scoreAsReference({ model, messages, tools, enable_thinking }, answer) {
  const body = { messages, tools, enable_thinking, reference: answer.content, logprobs: true, top_logprobs: 1 };
  return { start: 0, replies: await Promise.all([model, "base"].map((name) => call("score", { ...body, model: name }))) };
}

function bytesOf(token) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(token)) return [...new TextEncoder().encode(token)];
  return token.split("\\x").slice(1).map((hex) => parseInt(hex, 16));
}

const textOf = (bytes) => new TextDecoder().decode(new Uint8Array(bytes));

/** Tokens that split a character are shown as one. */
function wholeCharacters(tokens) {
  const groups = [];
  for (const token of tokens) {
    const last = groups.at(-1);
    if (!last || (token.bytes[0] & 0xc0) !== 0x80) groups.push({ ...token });
    else Object.assign(last, { bytes: [...last.bytes, ...token.bytes], ours: last.ours + token.ours, base: last.base + token.base });
  }
  return groups;
}

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.01 ? "<0.01%" : `${Number(value.toPrecision(value < 10 ? 2 : 3))}%`;
}

function describe({ bytes, ours, base, best }) {
  const quoted = (text) => h("code", null, JSON.stringify(text));
  const chances = say("tokenChances", percent(ours), percent(base));
  return [quoted(textOf(bytes)), ` ${chances} `, say("baseChoice"), quoted(textOf(bytesOf(best[0]))), ` ${percent(best[1])}`];
}

export async function tokenView(request, answer) {
  const tokens = await score(request, answer);
  const detail = h("p.token-detail", { "aria-live": "polite" }, say("tokenHint"));
  const spans = tokens.map((token, n) => {
    const gain = token.ours - token.base;
    const show = () => fill(detail, describe(token));
    const span = h(`span.token.${gain < 0 ? "down" : "up"}`, { tabIndex: n ? -1 : 0, onfocus: show, onmouseenter: show }, textOf(token.bytes));
    span.style.setProperty("--strength", Math.min(Math.abs(gain) / FULL_COLOUR, 1).toFixed(3));
    return span;
  });
  const move = (event) => {
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    spans[Math.min(Math.max(spans.indexOf(event.target) + STEPS[event.key], 0), spans.length - 1)].focus();
  };
  const legend = h("p.legend", null, h("span.token.up", null, say("likelier")), h("span.token.down", null, say("lessLikely")));
  return h("div.tokens", null, h("p.plain", { onkeydown: move }, spans), h("div.token-key", null, legend, detail));
}
