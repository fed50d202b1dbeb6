// The one dialog, which shows the settings, a request, the details of the load, or the votes.

import { faultOf } from "./api.js";
import { $, fill, h, iconButton } from "./dom.js";
import { explain, say } from "./words.js";

/** @import { Child } from "./dom.js" */

/**
 * @param {import("./words.js").Word} title
 * @param {...Child} content
 */
export function openDialog(title, ...content) {
  const dialog = $("dialog");
  const close = iconButton("close", "✕", () => dialog.close());
  const header = h("header", null, h("h2", { id: "dialog-title" }, say(title)), close);
  fill(dialog, header, h("div.content", null, ...content));
  dialog.onmousedown = (event) => {
    // A double click that opened the dialog ends on its backdrop.
    if (event.detail < 2 && isOnBackdrop(event)) dialog.close();
  };
  dialog.showModal();
}

/**
 * Tells whether a press is outside the dialog. One on its scroll bar has the same target.
 * @param {MouseEvent} event
 */
function isOnBackdrop({ target, clientX: x, clientY: y }) {
  const { left, right, top, bottom } = $("dialog").getBoundingClientRect();
  return target === $("dialog") && (x < left || x > right || y < top || y > bottom);
}

/**
 * Returns an element that is filled once the server has answered.
 * @param {Promise<Child>} promise
 */
export function later(promise) {
  const element = h("div.stack", null, h("p.quiet", null, "…"));
  promise.then(
    (content) => fill(element, content),
    (error) => fill(element, h("p.problem", null, explain(faultOf(error)))),
  );
  return element;
}

/**
 * Returns a list of names and values. A name whose value is empty is left out.
 * @param {[string, Child][]} facts
 */
export function factList(facts) {
  const known = facts.filter(([, value]) => value);
  return h("dl", null, known.flatMap(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
}
