// The server's HTTP API, as any client sees it.

import { shared } from "./settings.js";
import { session } from "./web_storage.js";

/** @import { Fault } from "./records.js" */

const API_KEY = "llmctl.apiKey";
const SILENCE_MS = 60_000; // A stream has a keep-alive every 15 seconds.

class Failure extends Error {
  /**
   * @param {string} code The server's own, or "lost".
   * @param {string} [message]
   */
  constructor(code, message = "") {
    super(message);
    this.code = code;
  }
}

/**
 * Returns what was thrown as a value that can be stored.
 * @param {unknown} error
 * @returns {Fault}
 */
export function faultOf(error) {
  if (error instanceof Failure) return { code: error.code, message: error.message, language: shared.language };
  return { code: "page_failed", message: String(error) };
}

/** @type {string} */
let key = session.read(API_KEY) ?? "";

export const hasKey = () => Boolean(key);

/** @param {string} text */
export function setKey(text) {
  key = text;
  session.write(API_KEY, text);
}

/** @param {string} path */
export const address = (path) => new URL(path, document.baseURI).href;

/**
 * Writes a request's body. Half an emoji, which the server refuses, becomes a replacement character.
 * @param {object} body
 */
export function bodyText(body) {
  return JSON.stringify(body, (_, value) => (typeof value === "string" ? value.toWellFormed() : value));
}

/**
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
async function send(path, body, signal) {
  const headers = new Headers({ "Content-Type": "application/json", "Accept-Language": shared.language });
  if (key) headers.set("Authorization", `Bearer ${key.replace(/[^ -~]/g, "?")}`);
  const options = body ? { method: "POST", body: bodyText(body) } : {};
  const reply = await fetch(path, { headers, signal, ...options }).catch(lost);
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  throw error ? new Failure(error.code ?? "refused", error.message) : new Failure("lost");
}

/** @returns {never} */
function lost() {
  throw new Failure("lost");
}

/**
 * Returns a route's JSON. With a body it is a POST.
 * @param {string} path
 * @param {object} [body]
 */
export async function call(path, body) {
  const reply = await send(path, body);
  return reply.json().catch(lost);
}

/** @returns {Promise<string>} "ok", "loading", "error" or "lost". */
export function healthStatus() {
  return fetch("health").then((reply) => reply.json()).then(({ status }) => status, () => "lost");
}

/**
 * Starts a chat completion. Resolves to its chunks once the server has accepted it.
 * @param {object} body
 * @param {AbortSignal} stop
 */
export async function startCompletion(body, stop) {
  const silence = new AbortController();
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const reply = await send("v1/chat/completions", streamed, AbortSignal.any([stop, silence.signal]));
  return chunksOf(reply, silence);
}

/**
 * @param {Response} reply
 * @param {AbortController} silence Aborted if the server says nothing for too long.
 */
async function* chunksOf(reply, silence) {
  const reader = (reply.body ?? lost()).pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const timer = setTimeout(() => silence.abort(), SILENCE_MS);
    const { value, done } = await reader.read().catch(lost).finally(() => clearTimeout(timer));
    if (done) lost();
    const lines = (rest + value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Failure(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
}
