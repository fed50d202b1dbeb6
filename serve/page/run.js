// Receiving a try's answers from the server. They go on arriving when the user opens another chat.

import { faultOf, startCompletion } from "./api.js";
import { dismiss } from "./banner.js";
import { connect } from "./connection.js";
import { $ } from "./dom.js";
import { isEmpty } from "./records.js";
import { redraw } from "./redraw.js";
import { bodyOf, render } from "./request.js";
import { save, saveSoon } from "./store.js";
import { say } from "./words.js";

/** @import { Answer, Sent, ToolCall, Try } from "./records.js" */
/** @typedef {{ place: number, answer: Answer, request: Sent }} Job */

const CONNECTION_CODES = [
  "lost", "invalid_api_key", "model_loading", "model_unavailable", "model_not_found", "model_not_active",
];
const SHORTEST_TIMED_MS = 50;

/** @type {Map<string | null, AbortController>} By chat. */
const running = new Map();
let onGrowth = () => {};

/**
 * Tells whether this tab is receiving an answer in a chat.
 * @param {string | null} chat
 */
export const isBusy = (chat) => running.has(chat);

/** @param {string | null} chat */
export function stop(chat) {
  running.get(chat)?.abort();
}

export function stopAll() {
  for (const chat of running.keys()) stop(chat);
}

/**
 * Sets what is called for each piece of text that arrives.
 * @param {() => void} listener
 */
export function watchGrowth(listener) {
  onGrowth = listener;
}

/**
 * Sends each job's request, and fills its answer.
 * @param {Try} attempt
 * @param {Job[]} jobs
 */
export async function run(attempt, jobs) {
  const stopper = new AbortController();
  running.set(attempt.chat, stopper);
  await Promise.all(jobs.map((job) => receive(attempt, job, stopper.signal)));
  running.delete(attempt.chat);
  if (jobs.some(({ answer }) => CONNECTION_CODES.includes(answer.error?.code ?? ""))) connect();
  dismiss("busy");
  $("spoken").textContent = jobs.length > 1 ? say("answered") : jobs[0].answer.content;
  redraw();
}

/**
 * Fills one answer. A failure is kept in it, and not thrown.
 * @param {Try} attempt
 * @param {Job} job
 * @param {AbortSignal} signal
 */
async function receive(attempt, { place, answer, request }, signal) {
  const body = await bodyOf(attempt, place, request);
  try {
    const chunks = await startCompletion(body, signal);
    answer.requests.push(request);
    saveSoon(answer);
    recordPrompt(answer, request, body);
    await readChunks(answer, chunks);
  } catch (error) {
    const fault = faultOf(error);
    if (!signal.aborted && !answer.finish) answer.error = fault;
    const wasRefused = fault.code !== "lost" && !answer.requests.includes(request);
    if (wasRefused) answer.requests.push(request);
  }
  answer.writer = null;
  save(answer);
  redraw();
}

/**
 * Keeps the prompt as the model got it. A later server may have another template.
 * @param {Answer} answer
 * @param {Sent} request
 * @param {import("./request.js").Body} body
 */
async function recordPrompt(answer, request, body) {
  request.rendered = await render(body).catch(() => undefined);
  saveSoon(answer);
}

/**
 * @param {Answer} answer
 * @param {AsyncIterable<any>} chunks
 */
async function readChunks(answer, chunks) {
  // The server counts tokens only at the end, so a part that was stopped leaves the whole uncounted.
  const earlierTokens = isEmpty(answer) ? 0 : answer.tokens;
  answer.tokens = null;
  let firstTime = 0;
  let lastTime = 0;
  for await (const { choices, usage } of chunks) {
    const [choice] = choices;
    if (addDelta(answer, choice?.delta ?? {})) {
      lastTime = performance.now();
      firstTime ||= lastTime;
      onGrowth();
    }
    if (choice?.finish_reason) {
      answer.finish = choice.finish_reason;
      answer.warning = choice.warning;
      if (choice.probabilities) answer.probabilities = choice.probabilities;
    }
    if (usage) {
      const elapsed = lastTime - firstTime;
      answer.tokens = typeof earlierTokens === "number" ? earlierTokens + usage.completion_tokens : null;
      answer.total = usage.total_tokens;
      answer.speed = elapsed > SHORTEST_TIMED_MS ? (1000 * (usage.completion_tokens - 1)) / elapsed : null;
    }
    saveSoon(answer);
  }
}

/**
 * Adds a chunk's text to an answer, and tells whether it had any.
 * @param {Answer} answer
 * @param {{ content?: string, reasoning?: string, tool_calls?: ToolCall[] }} delta
 */
function addDelta(answer, { content = "", reasoning = "", tool_calls: calls = [] }) {
  answer.content += content;
  answer.reasoning += reasoning;
  answer.calls.push(...calls.map((call) => ({ id: call.id, type: call.type, function: call.function })));
  return Boolean(content || reasoning || calls.length);
}
