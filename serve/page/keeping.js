// Whether chats stay in the browser: the switch, deleting one, and the notice when there is no room.

import { announce, dismiss } from "./banner.js";
import { $ } from "./dom.js";
import { dropDraftsIn, storeDrafts } from "./drafts.js";
import { discardImages } from "./images.js";
import { deleteOldChat, deleteOldStorage } from "./migrate.js";
import { onRedraw, redraw } from "./redraw.js";
import { stop, stopAll } from "./run.js";
import { changeShared, settings, shared } from "./settings.js";
import { chatIds, deleteChat, imagesOf, isAnyRefused, saveEverything, saveRefused, stopKeeping } from "./store.js";
import { say } from "./words.js";

let wasRefused = false;

export function startKeeping() {
  $("keep").onchange = () => switchKeeping($("keep").checked);
  addEventListener("beforeunload", (event) => {
    if (isAnyRefused()) event.preventDefault(); // The browser then asks whether to leave.
    else stopAll(); // Otherwise Firefox ends them as it would for a lost connection.
  });
  onRedraw(draw);
}

/** @param {boolean} keepsChats */
async function switchKeeping(keepsChats) {
  if (keepsChats || !chatIds().length || confirm(say("sureNotToKeep"))) {
    changeShared({ keepsChats });
    if (!keepsChats) {
      await stopKeeping();
      await deleteOldStorage();
    }
    followKeeping();
  }
  redraw();
}

/** Does this tab's part after the switch was moved, here or in another tab. */
export function followKeeping() {
  storeDrafts();
  if (shared.keepsChats) saveEverything();
  else saveRefused().then(redraw);
}

/** @param {string} chat */
export function deleteChatForGood(chat) {
  const images = imagesOf(chat);
  deleteOldChat(chat);
  deleteChat(chat);
  clearUpAfter(chat, images);
  redraw();
}

/**
 * @param {string} chat
 * @param {string[]} images
 */
export function onDeletedElsewhere(chat, images) {
  clearUpAfter(chat, images);
  if (chat === settings.chat) announce("hint", () => say("deletedElsewhere"));
}

/**
 * Ends a deleted chat's answers, drops its drafts and pictures, and uses the room for what could not be stored.
 * @param {string} chat
 * @param {string[]} images
 */
async function clearUpAfter(chat, images) {
  stop(chat);
  dropDraftsIn(chat);
  await discardImages(images);
  await saveRefused();
  redraw();
}

function draw() {
  $("keep").checked = shared.keepsChats;
  $("not-kept").hidden = shared.keepsChats;
  if (isAnyRefused() === wasRefused) return;
  wasRefused = isAnyRefused();
  if (wasRefused) announce("storage", () => say("storageFull"));
  else dismiss("storage");
}
