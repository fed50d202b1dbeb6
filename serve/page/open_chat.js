// Which chat this tab has open, and which version of it.

import { stored } from "./records.js";
import { redraw } from "./redraw.js";
import { change, settings } from "./settings.js";
import { hasChat, save } from "./store.js";
import { pathOf } from "./tree.js";

/** @import { Try } from "./records.js" */

/** Returns the open chat's id, or null for a new chat. */
export const openChatId = () => (settings.chat && hasChat(settings.chat) ? settings.chat : null);

/** Returns the try that is shown for each turn. */
export function shownPath() {
  const chat = openChatId();
  return chat ? pathOf(chat, settings.leaf) : [];
}

/** Holds on to the versions that are shown, so that one which another tab adds does not take their place. */
export function pinShownPath() {
  const last = shownPath().at(-1);
  if (last && last.id !== settings.leaf) change({ chat: last.chat, leaf: last.id });
}

/** @param {string | null} chat Null opens a new one. */
export function openChat(chat) {
  change({ chat, leaf: null });
  redraw();
}

/**
 * Shows a try, in its chat. That chat opens at this version from now on.
 * @param {Try} attempt
 */
export function showTry({ chat, id }) {
  change({ chat, leaf: id });
  save({ ...stored(chat, `${chat}/bookmark`), kind: "bookmark", leaf: id });
  redraw();
}
