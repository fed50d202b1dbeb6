// Request: what was sent for an answer, as the model got it and as lines that send it again.

import { address, bodyText, hasKey } from "./api.js";
import { factList, later, openDialog } from "./dialog.js";
import { codeBlock, h } from "./dom.js";
import { bodyOf, render } from "./request.js";
import { labelOf, learnModels, standingOf } from "./served.js";
import { setupFacts } from "./setup.js";
import { answersOf } from "./tree.js";
import { say } from "./words.js";

/** @import { Model, Sent, Try } from "./records.js" */
/** @import { Body } from "./request.js" */

/**
 * @param {Try} attempt
 * @param {number} place
 */
export function showRequest(attempt, place) {
  const model = attempt.models[place];
  const { requests } = answersOf(attempt)[place];
  const system = attempt.prompt.find((message) => message.role === "system")?.content;
  const sections = requests.map(async (request, index) => {
    const body = await bodyOf(attempt, place, request);
    return h(
      "section.stack.sent",
      null,
      requests.length > 1 && h("h3", null, say(index ? "laterRequest" : "firstRequest", index + 1, requests.length)),
      later(exactPrompt(model, request, body)),
      snippet("curl", curl(body)),
      snippet("Python", python(body)),
    );
  });
  openDialog(
    "request",
    factList([[say("model"), labelOf(model)], ...setupFacts(model.setup, system)]),
    attempt.isRebuilt && h("p.notice", null, say("rebuilt")),
    standingOf(model) === "replaced" && h("p.notice", null, say("reachesAnother")),
    later(Promise.all(sections)),
  );
}

/**
 * Returns the prompt that was recorded. If none was, the server makes it again, unless its model is another by now.
 * @param {Model} model
 * @param {Sent} request
 * @param {Body} body
 */
async function exactPrompt(model, { rendered }, body) {
  if (rendered) return codeBlock(say("exactPrompt", rendered.tokens), rendered.text);
  await learnModels();
  const standing = standingOf(model);
  if (standing === "replaced") return h("p.quiet", null, say("promptNotRecorded"));
  const { text, tokens } = await render(body);
  return codeBlock(say(standing === "same" ? "exactPrompt" : "todaysPrompt", tokens), text);
}

/**
 * Returns a block of code in which an image's data is copied, and not shown.
 * @param {string} title
 * @param {string} text
 */
function snippet(title, text) {
  return codeBlock(title, text.replace(/(;base64,[\w+/]{16})[\w+/=]+/g, "$1…"), text);
}

/**
 * Returns a line for a POSIX shell. Like the Python lines, it reads the key from a variable, and never shows it.
 * @param {Body} body
 */
function curl(body) {
  const quoted = (/** @type {string} */ text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const authorization = hasKey() ? ' -H "Authorization: Bearer $LLMCTL_API_KEY"' : "";
  const start = `curl ${quoted(address("v1/chat/completions"))} -H 'Content-Type: application/json'${authorization}`;
  return `${start} \\\n  -d ${quoted(bodyText({ ...body, stream: false }))}`;
}

/** @param {Body} body */
function python(body) {
  const { model, messages, ...options } = JSON.parse(bodyText(body));
  const key = hasKey() ? 'os.environ["LLMCTL_API_KEY"]' : '"unused"';
  return [
    "# pip install openai",
    ...(hasKey() ? ["import os"] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(address("v1"))}, api_key=${key})`,
    "reply = client.chat.completions.create(",
    `    model=${literal(model)},`,
    `    messages=${literal(messages)},`,
    `    extra_body=${literal(options)},`,
    "    stream=False,",
    ")",
    "print(reply.choices[0].message.content)",
  ].join("\n");
}

/**
 * Writes a JSON value in Python.
 * @param {unknown} value
 * @returns {string}
 */
function literal(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).map(([name, inner]) => `${literal(name)}: ${literal(inner)}`);
  return `{${pairs.join(", ")}}`;
}
