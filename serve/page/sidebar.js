// The list of chats, which on a narrow screen is a drawer.

import { $, download, h, iconButton, update } from "./dom.js";
import { deleteChatForGood } from "./keeping.js";
import { openChat, openChatId } from "./open_chat.js";
import { onRedraw } from "./redraw.js";
import { chatRows } from "./rows.js";
import { chatIds, isRefused } from "./store.js";
import { titleOf } from "./tree.js";
import { say } from "./words.js";

const NARROW = matchMedia("(max-width: 50rem)"); // As in style.css.

export const isDrawerOpen = () => $("app").classList.contains("side-open");

export function startSidebar() {
  $("new").onclick = () => open(null);
  $("menu").onclick = openDrawer;
  $("shade").onclick = closeDrawer;
  $("close-side").onclick = closeDrawer;
  $("side").onkeydown = keepTabInDrawer;
  NARROW.onchange = closeDrawer;
  $("download-all").onclick = async () => {
    const rows = await Promise.all(chatIds().reverse().map(chatRows));
    download("chats.jsonl", rows.flat());
  };
  onRedraw(draw);
}

function openDrawer() {
  showDrawer(true);
  $("new").focus();
}

export function closeDrawer() {
  if (!isDrawerOpen()) return;
  showDrawer(false);
  $("menu").focus();
}

/** @param {boolean} isOpen */
function showDrawer(isOpen) {
  $("app").classList.toggle("side-open", isOpen);
  $("menu").ariaExpanded = String(isOpen);
  $("main").inert = isOpen;
}

/** @param {KeyboardEvent} event */
function keepTabInDrawer(event) {
  if (event.key !== "Tab" || !isDrawerOpen()) return;
  const [edge, otherEdge] = event.shiftKey ? ["close-side", "theme"] : ["theme", "close-side"];
  if (event.target !== $(edge)) return;
  event.preventDefault();
  $(otherEdge).focus();
}

/** @param {string | null} chat */
function open(chat) {
  if (chat !== openChatId()) openChat(chat);
  showDrawer(false);
  $("message").focus();
}

/** @param {string} chat */
function confirmAndDelete(chat) {
  if (!confirm(say("sureToDelete", titleOf(chat)))) return;
  deleteChatForGood(chat);
  $("new").focus();
}

function draw() {
  const chats = chatIds();
  update($("chats"), chats.map(item));
  $("download-all").hidden = !chats.length;
}

/** @param {string} chat */
function item(chat) {
  const title = titleOf(chat);
  /** @param {"download" | "delete"} word */
  const naming = (word) => ({ ariaLabel: `${say(word)}: ${title}`, "data-action": `${word} ${chat}` });
  return h(
    "li",
    { ariaCurrent: String(chat === openChatId()) },
    h("button.title", { onclick: () => open(chat), "data-action": chat }, title),
    isRefused(chat) && h("span.unsaved", null, say("notSaved")),
    iconButton("download", "↓", async () => download("chat.jsonl", await chatRows(chat)), naming("download")),
    iconButton("delete", "✕", () => confirmAndDelete(chat), naming("delete")),
  );
}
