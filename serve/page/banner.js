// The notices above the chat. Each topic has at most one, and the user can close any.

import { $, iconButton, h, update } from "./dom.js";

/** @typedef {"connection" | "storage" | "image" | "settings" | "busy" | "hint"} Topic */

/** @type {Map<Topic, () => string>} Each text is a function, so that it follows the language. */
const notices = new Map();

/**
 * @param {Topic} topic
 * @param {() => string} text
 */
export function announce(topic, text) {
  notices.set(topic, text);
  drawBanner();
}

/** @param {Topic} topic */
export function dismiss(topic) {
  if (notices.delete(topic)) drawBanner();
}

export function drawBanner() {
  const lines = [...notices].map(([topic, text]) => {
    const close = iconButton("close", "✕", () => dismiss(topic));
    return h("p", { "data-topic": topic }, h("span", null, text()), close);
  });
  update($("banner"), lines);
}
