// Building the page. Text only ever becomes text nodes: the content policy forbids parsing it as HTML.

import { say } from "./words.js";

/** @import { Word } from "./words.js" */
/** @typedef {Node | string | false | null | undefined | 0} Part */
/** @typedef {Part | Part[]} Child */

/**
 * @typedef {{ message: HTMLTextAreaElement, dialog: HTMLDialogElement }
 *   & Record<"key" | "files" | "compare" | "blind" | "single" | "keep", HTMLInputElement>} Controls
 */

const COPIED_MS = 1500;
const TOUCH_SCREEN = matchMedia("(pointer: coarse)");

/**
 * Returns an element of index.html.
 * @template {string} Id
 * @param {Id} id
 * @returns {Id extends keyof Controls ? Controls[Id] : HTMLElement}
 */
export const $ = (id) => /** @type {any} */ (document.getElementById(id));

/**
 * @template {string} Selector
 * @typedef {Selector extends `${infer Tag}.${string}` ? Tag : Selector} TagOf
 */

/**
 * Makes an element, as in h("p.note", { title }, "text", child). Children that are false or empty are left out.
 * @template {string} Selector
 * @param {Selector} selector
 * @param {Record<string, unknown> | null} [properties] A name with a hyphen is an attribute's.
 * @param {...Child} children
 * @returns {TagOf<Selector> extends keyof HTMLElementTagNameMap ? HTMLElementTagNameMap[TagOf<Selector>] : HTMLElement}
 */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.includes("-")) element.setAttribute(name, String(value));
    else Object.assign(element, { [name]: value });
  }
  fill(element, ...children);
  return /** @type {any} */ (element);
}

/** @param {Child[]} children */
function nodesOf(children) {
  return children.flat().flatMap((part) => {
    if (!part) return [];
    return typeof part === "string" ? new Text(part) : part;
  });
}

/**
 * Replaces an element's children.
 * @param {Element} element
 * @param {...Child} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...nodesOf(children));
}

/**
 * Replaces only the children that would look different, so that a redraw does not take a click or the focus away.
 * @param {Element} element
 * @param {...Child} children
 */
export function update(element, ...children) {
  const wanted = nodesOf(children);
  const present = [...element.childNodes];
  keepingFocus(element, () => {
    for (const [index, node] of wanted.entries()) {
      if (!present[index]) element.append(node);
      else if (!present[index].isEqualNode(node)) present[index].replaceWith(node);
    }
    for (const extra of present.slice(wanted.length)) extra.remove();
  });
}

/**
 * Draws, and if that removes the focused control, moves the focus to its successor or else to the message box.
 * @param {Element} container
 * @param {() => void} draw
 */
export function keepingFocus(container, draw) {
  const focused = document.activeElement;
  const hadFocus = container.contains(focused);
  draw();
  if (!hadFocus || document.activeElement !== document.body) return;
  const action = CSS.escape(focused?.getAttribute("data-action") ?? "");
  const successor = container.querySelector(`[data-action="${action}"]`);
  if (successor instanceof HTMLElement) successor.focus({ preventScroll: true });
  else if (!TOUCH_SCREEN.matches) $("message").focus(); // There it would bring up the keyboard.
}

/**
 * Makes a button. The second click of a double click does nothing, since another button may have taken its place.
 * @param {Word} word Names its text, and lets it keep the focus when it is drawn again.
 * @param {() => unknown} action
 * @param {Record<string, unknown>} [properties]
 */
export function button(word, action, properties) {
  const onclick = (/** @type {MouseEvent} */ event) => {
    if (event.detail < 2) action();
  };
  return h("button", { type: "button", onclick, "data-action": word, ...properties }, say(word));
}

/**
 * Makes a button that shows a symbol, and has its word as its name.
 * @param {Word} word
 * @param {string} symbol
 * @param {() => unknown} onclick
 * @param {Record<string, unknown>} [properties]
 */
export function iconButton(word, symbol, onclick, properties) {
  const names = { ariaLabel: say(word), title: say(word), "data-action": word };
  return h("button.icon", { type: "button", onclick, ...names, ...properties }, symbol);
}

/** @param {() => string} text */
export function copyButton(text) {
  const element = button("copy", async () => {
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else copyOverPlainHttp(text());
    element.textContent = say("copied");
    await sleep(COPIED_MS);
    element.textContent = say("copy");
  });
  return element;
}

/** @param {string} text */
function copyOverPlainHttp(text) {
  const put = (/** @type {ClipboardEvent} */ event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", put, { once: true });
  document.execCommand("copy");
}

/**
 * @param {string} title
 * @param {string} text
 * @param {string} [copied] What the Copy button gives, if that is more than is shown.
 */
export function codeBlock(title, text, copied = text) {
  const bar = h("figcaption", null, h("span", null, title), copyButton(() => copied));
  return h("figure.code", null, bar, h("pre", { tabIndex: 0 }, h("code", null, text)));
}

/**
 * Saves rows as a JSONL file.
 * @param {string} name
 * @param {object[]} rows
 */
export function download(name, rows) {
  const lines = rows.map((row) => `${JSON.stringify(row)}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/x-ndjson" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * Tells whether a key sends: Enter, unless it makes a new line or picks an input method's candidate.
 * Safari tells the latter only by the key code.
 * @param {KeyboardEvent} event
 */
export function isSendKey(event) {
  return event.key === "Enter" && !event.shiftKey && !event.altKey && !event.isComposing && event.keyCode !== 229;
}

/** @param {HTMLTextAreaElement} box */
export function fitHeight(box) {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + 2}px`;
}

/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
