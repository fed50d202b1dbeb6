// What is typed and not yet sent: the next message, an edit, or a tool's result. Drafts belong to their tab.

import { newId } from "./records.js";
import { change, isNewTab, settings, shared } from "./settings.js";
import { local, session } from "./web_storage.js";

/** @typedef {{ text: string, images: string[] }} Draft */

/** The name of the next message's draft. Every other draft's name begins with its chat's id. */
export const NEXT_MESSAGE = "message";

const DRAFTS_KEY = "llmctl.drafts";
const LEFT_PREFIX = "llmctl.left."; // The drafts of a closed tab, which the next new tab takes over.
const LEFT_AS_KEY = "llmctl.leftAs"; // Where this tab put its drafts, in case it was closing and not reloading.

/** @type {Map<string, Draft>} */
const drafts = new Map(session.read(DRAFTS_KEY) ?? []);

/** @param {string} name */
export const hasDraft = (name) => drafts.has(name);

/**
 * @param {string} name
 * @returns {Draft}
 */
export const draftOf = (name) => drafts.get(name) ?? { text: "", images: [] };

export const draftImages = () => [...drafts.values()].flatMap((draft) => draft.images);

/**
 * @param {string} name
 * @param {Partial<Draft>} changes
 */
export function changeDraft(name, changes) {
  drafts.set(name, { ...draftOf(name), ...changes });
  storeDrafts();
}

/** @param {string} name */
export function dropDraft(name) {
  drafts.delete(name);
  storeDrafts();
}

/** @param {string} chat */
export function dropDraftsIn(chat) {
  for (const name of drafts.keys()) {
    if (name.startsWith(chat)) dropDraft(name);
  }
}

/** Stores the drafts, or removes all stored ones if chats are not to be kept. */
export function storeDrafts() {
  if (shared.keepsChats) {
    session.write(DRAFTS_KEY, [...drafts]);
  } else {
    session.remove(DRAFTS_KEY);
    local.removeAll(LEFT_PREFIX);
  }
}

/** Takes over the drafts of a closed tab, and will leave this tab's for another in the same way. */
export function startDrafts() {
  if (isNewTab) takeOverLeftDrafts();
  takeBackLeftDrafts();
  addEventListener("pageshow", takeBackLeftDrafts);
  addEventListener("pagehide", leaveDrafts);
}

function takeOverLeftDrafts() {
  const key = local.keys(LEFT_PREFIX).at(-1);
  const left = key && local.read(key);
  if (!left) return;
  for (const [name, draft] of left.drafts) changeDraft(name, draft);
  change({ chat: left.chat, leaf: left.leaf });
  local.remove(key);
}

function takeBackLeftDrafts() {
  const key = session.read(LEFT_AS_KEY);
  if (key) local.remove(key);
}

function leaveDrafts() {
  const typed = [...drafts].filter(([, draft]) => draft.text || draft.images.length);
  if (!typed.length || !shared.keepsChats) return;
  const key = LEFT_PREFIX + newId();
  local.write(key, { drafts: typed, chat: settings.chat, leaf: settings.leaf });
  session.write(LEFT_AS_KEY, key);
}
