// Building the page. Text only ever becomes text nodes: the content policy forbids parsing it as HTML.

import { say } from "./words.js";

export const $ = (id) => document.getElementById(id);

/** As in h("p.note", { title }, "text", child). Children that are false or empty are left out. */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter(Boolean));
  return element;
}

/** `word` names its text, and lets it keep the focus when it is drawn again. */
export function button(word, onclick, classes = "", ...values) {
  return h(`button${classes}`, { type: "button", onclick, "data-action": word }, say(word, ...values));
}

export function keepingFocus(container, draw) {
  const action = container.contains(document.activeElement) && document.activeElement.dataset.action;
  draw();
  if (!action || container.contains(document.activeElement)) return;
  (container.querySelector(`[data-action="${CSS.escape(action)}"]:enabled`) ?? $("message")).focus();
}

export function copyButton(text) {
  return button("copy", async ({ target }) => {
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else copyOverPlainHttp(text());
    target.textContent = say("copied");
    setTimeout(() => (target.textContent = say("copy")), 1500);
  });
}

function copyOverPlainHttp(text) {
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", put, { once: true });
  document.execCommand("copy");
}

export function codeBlock(title, text, copied = text) {
  const bar = h("figcaption", null, h("span", null, title), copyButton(() => copied));
  return h("figure.code", null, bar, h("pre", { tabIndex: 0 }, h("code", null, text)));
}

export const thumbnail = (src) => h("img.thumbnail", { src, alt: say("image") });

export function download(name, rows) {
  const lines = rows.map((row) => `${JSON.stringify(row)}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/x-ndjson" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Enter, unless it makes a new line or picks an input method's candidate. Safari tells that only by the key code. */
export function isSendKey(event) {
  return event.key === "Enter" && !event.shiftKey && !event.altKey && !event.isComposing && event.keyCode !== 229;
}

export function fitHeight(box) {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
}
