// Whether the tab that was receiving an answer is still there. Each tab holds a lock for as long as it lives.

import { newId } from "./records.js";
import { redraw } from "./redraw.js";

/** @import { Answer } from "./records.js" */

/** A reload gives the tab a new id. */
export const THIS_TAB = `llmctl.tab.${newId()}`;

/**
 * Browsers offer no locks to a page that came over plain HTTP from another machine.
 * @type {LockManager | undefined}
 */
const locks = navigator.locks;

/** @type {Map<string, boolean>} */
const isAliveByTab = new Map([[THIS_TAB, true]]);

locks?.request(THIS_TAB, () => new Promise(() => {})).catch(console.warn);

/**
 * Tells whether an answer is still arriving, in this tab or in another.
 * @param {Answer} answer
 */
export function isArriving({ writer }) {
  if (!writer) return false;
  if (!isAliveByTab.has(writer)) watch(writer);
  return Boolean(isAliveByTab.get(writer));
}

/** @param {string} tab */
function watch(tab) {
  const markGone = () => {
    isAliveByTab.set(tab, false);
    redraw();
  };
  isAliveByTab.set(tab, Boolean(locks));
  locks?.request(tab, { mode: "shared" }, () => {}).then(markGone, markGone);
}
