// The server's HTTP API, as any client sees it.

import { language } from "./words.js";

const KEY = "llmctl.key";
const SILENCE_MS = 60_000; // A stream has a keep-alive every 15 seconds.

/** `code` is the server's own, or "lost". */
export class Failure extends Error {
  constructor(code, message = "") {
    super(message);
    this.code = code;
  }
}

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (text) => sessionStorage.setItem(KEY, text),
};

export const address = (path) => new URL(path, document.baseURI).href;

async function send(path, body, signal) {
  const headers = { "Content-Type": "application/json", "Accept-Language": language() };
  if (key.get()) headers.Authorization = `Bearer ${key.get().replace(/[^ -~]/g, "?")}`;
  const options = body ? { method: "POST", body: JSON.stringify(body, wellFormed) } : {};
  const reply = await fetch(path, { headers, signal, ...options }).catch(lost);
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  throw error ? new Failure(error.code ?? "refused", error.message) : new Failure("lost");
}

const wellFormed = (_, value) => (typeof value === "string" ? (value.toWellFormed?.() ?? value) : value);

function lost() {
  throw new Failure("lost");
}

export async function call(path, body) {
  return (await send(path, body)).json().catch(lost);
}

export const isHealthy = () => fetch("health").then((reply) => reply.json()).then(({ status }) => status, () => "lost");

/** Yields the chunks of a chat completion. */
export async function* chunks(body, stop) {
  const own = new AbortController();
  const abort = () => own.abort();
  stop.addEventListener("abort", abort);
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const reply = await send("v1/chat/completions", streamed, own.signal);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const timer = setTimeout(abort, SILENCE_MS);
    const { value, done } = await reader.read().catch(lost).finally(() => clearTimeout(timer));
    if (done) lost();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Failure(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
}
