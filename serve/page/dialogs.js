// What is a click away: settings, the request, how the model was loaded, and the votes.

import { address, call, key } from "./api.js";
import { typedTools } from "./ask.js";
import { $, button, codeBlock, download, fill, h } from "./dom.js";
import { change, preferenceRows, settings, tally } from "./store.js";
import { explain, say } from "./words.js";

// The lowest and highest value, and whether it is whole.
const SAMPLING = {
  temperature: [0, 100], top_p: [0, 1], top_k: [0, 1e9, true], min_p: [0, 1], repetition_penalty: [0.01, 100],
  max_tokens: [1, 1e9, true], seed: [0, Number.MAX_SAFE_INTEGER, true],
};

function open(word, ...content) {
  const dialog = $("dialog");
  const close = h("button", { type: "button", ariaLabel: say("close"), onclick: () => dialog.close() }, "✕");
  fill(dialog, h("header", null, h("h2", { id: "dialog-title" }, say(word)), close), h("div.content", null, ...content));
  dialog.onmousedown = (event) => event.target === dialog && dialog.close();
  dialog.showModal();
}

/** An element that is filled once the server has answered. */
function later(promise) {
  const element = h("div", null, h("p.quiet", null, "…"));
  promise.then((content) => fill(element, content), (error) => fill(element, h("p.problem", null, explain(error))));
  return element;
}

const field = (label, control, ...more) => h("label.field", null, h("span", null, label), control, ...more);

/** `model` has the server's defaults, which stand wherever a box is empty. */
export function showSettings(model) {
  const number = ([name, [min, max, isWhole]]) => {
    const placeholder = model?.defaults[name] ?? say(name === "seed" ? "random" : "off");
    const oninput = ({ target }) => {
      const { [name]: _, ...others } = settings.sampling;
      change({ sampling: target.value && target.validity.valid ? { ...others, [name]: target.valueAsNumber } : others });
    };
    const onchange = ({ target }) => target.reportValidity();
    const limits = { min, max, step: isWhole ? 1 : "any" };
    return field(say(name), h("input", { type: "number", ...limits, value: settings.sampling[name] ?? "", placeholder, oninput, onchange }));
  };
  const choices = ["", "on", "off"].map((value) => h("option", { value, selected: value === settings.think }, say(value || "asTrained")));
  const think = h("select", { onchange: () => change({ think: think.value }) }, choices);
  const system = h("textarea", { rows: 3, value: settings.system, placeholder: model?.system ?? say("asTrained"), autofocus: true });
  system.oninput = () => change({ system: system.value });
  const badTools = h("span.problem", { hidden: Boolean(typedTools()) }, say("badTools"));
  const tools = h("textarea.mono", { rows: 3, value: settings.tools, spellcheck: false, placeholder: '[{"type": "function", "function": {"name": "…"}}]' });
  tools.oninput = () => {
    change({ tools: tools.value });
    badTools.hidden = Boolean(typedTools());
  };
  const grid = h("div.grid", null, Object.entries(SAMPLING).map(number), field(say("think"), think));
  open("settings", field(say("system"), system), grid, field(say("tools"), tools, badTools));
}

export function showRequest(request) {
  const prompt = call("tokenize", { ...request, return_prompt: true });
  const exact = prompt.then((reply) => codeBlock(say("exactPrompt", reply.tokens.length), reply.prompt));
  open("request", later(exact), snippet("curl", curl(request)), snippet("Python", python(request)));
}

/** An image's data is copied, and not shown. */
const snippet = (title, text) => codeBlock(title, text.replace(/(;base64,[\w+/]{16})[\w+/=]+/g, "$1…"), text);

/** The key itself is never shown: the lines read it from a variable. */
function curl(request) {
  const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const authorization = key.get() ? ' -H "Authorization: Bearer $LLMCTL_API_KEY"' : "";
  const start = `curl ${quoted(address("v1/chat/completions"))} -H 'Content-Type: application/json'${authorization}`;
  return `${start} \\\n  -d ${quoted(JSON.stringify({ ...request, stream: false }))}`;
}

function python({ model, messages, ...options }) {
  return [
    ...(key.get() ? ["import os"] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(address("v1"))}, api_key=${key.get() ? 'os.environ["LLMCTL_API_KEY"]' : '"unused"'})`,
    "reply = client.chat.completions.create(",
    `    model=${literal(model)},`,
    `    messages=${literal(messages)},`,
    `    extra_body=${literal(options)},`,
    "    stream=False,",
    ")",
    "print(reply.choices[0].message.content)",
  ].join("\n");
}

function literal(value) {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (value === null || typeof value === "boolean") return { null: "None", true: "True", false: "False" }[value];
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map((pair) => pair.map(literal).join(": ")).join(", ")}}`;
}

export function showLoad(adapters) {
  const describe = (load) => {
    const facts = [
      [say("base"), load.base_path],
      [say("parameters"), load.parameters?.toLocaleString()],
      [say("precision"), load.quant === "none" ? say("unquantised") : load.quant],
      [say("runner"), load.runner && `${load.runner} · ${load.device}`],
      [say("context"), load.context && say("tokenCount", load.context.toLocaleString())],
      ...adapters.map(({ name, path, peft_type, rank }) => [name, [path, peft_type, rank && say("rank", rank)].filter(Boolean).join(" · ")]),
    ];
    const list = h("dl", null, facts.filter(([, value]) => value).flatMap(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
    return [list, ...load.remarks.map(({ severity, message }) => h(severity === "warning" ? "p.plain.notice" : "p.plain.quiet", null, message))];
  };
  open("aboutTitle", later(call("v1/load").then(describe)));
}

export function showVotes(chats, nameOf) {
  const [counts, rows] = [tally(chats), preferenceRows(chats)];
  if (!counts.length) return open("votes", h("p.quiet", null, say("noVotes")));
  const line = ({ model, wins, ties, rounds }) => h(
    "tr", null, h("th", { scope: "row" }, nameOf(model)),
    [wins, ties, rounds].map((count) => h("td.right", null, String(count))),
    h("td", null, h("progress", { value: wins / rounds, ariaLabel: say("wins") })),
  );
  const head = h("tr", null, h("th", null, say("model")), ["wins", "ties", "rounds"].map((word) => h("th.right", null, say(word))), h("td"));
  const save = button("downloadVotes", () => download("preferences.jsonl", rows), ".primary", rows.length);
  save.disabled = !rows.length;
  open("votes", h("table.tally", null, h("thead", null, head), h("tbody", null, counts.map(line))), h("p.quiet", null, say("votesHelp")), save);
}
