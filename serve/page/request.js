// A recorded request in the form that the server takes.

import { call } from "./api.js";
import { imageUrl } from "./store.js";

/** @import { Message, Sent, Try } from "./records.js" */

/**
 * Returns the body of a chat completion. Sending, Request and the token view all use this one.
 * @param {Try} attempt
 * @param {number} place
 * @param {Sent} request
 */
export async function bodyOf(attempt, place, request) {
  /** @type {object[]} */
  const messages = await Promise.all(attempt.prompt.map(asOpenAiMessage));
  if (request.begun) messages.push({ ...request.begun, prefix: true });
  return { model: attempt.models[place].name, messages, ...request.options };
}

/** @typedef {Awaited<ReturnType<typeof bodyOf>>} Body */

/**
 * Asks the server for the prompt that its model makes of a request.
 * @param {Body} body
 * @returns {Promise<NonNullable<Sent["rendered"]>>}
 */
export async function render(body) {
  const reply = await call("tokenize", { ...body, return_prompt: true });
  return { text: reply.prompt, tokens: reply.tokens.length };
}

/** @param {Message} message */
async function asOpenAiMessage({ images, unfinished: _, ...message }) {
  if (!images?.length) return message;
  const urls = await Promise.all(images.map(imageUrl));
  const pictures = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const texts = message.content ? [{ type: "text", text: message.content }] : [];
  return { ...message, content: [...pictures, ...texts] };
}
