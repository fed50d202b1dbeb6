// The message box, with its pictures and its Send button.

import { ask } from "./ask.js";
import { $, fitHeight, isSendKey } from "./dom.js";
import { NEXT_MESSAGE, changeDraft, draftOf } from "./drafts.js";
import { attach, attachPasted, drawAttached } from "./images.js";
import { openChatId } from "./open_chat.js";
import { userMessage } from "./records.js";
import { onRedraw, redraw } from "./redraw.js";
import { isBusy, stop } from "./run.js";
import { readsImages } from "./served.js";
import { say } from "./words.js";

const box = $("message");

export function startComposer() {
  box.value = draftOf(NEXT_MESSAGE).text;
  box.oninput = () => {
    changeDraft(NEXT_MESSAGE, { text: box.value });
    fitHeight(box);
  };
  box.onkeydown = (event) => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    send();
  };
  $("send").onclick = (event) => {
    if (event.detail > 1) return; // A double click on Send would stop the answer, and one on Stop would send.
    if (isBusy(openChatId())) stop(openChatId());
    else send();
    box.focus();
  };
  new ResizeObserver(() => requestAnimationFrame(() => fitHeight(box))).observe($("composer"));
  acceptPictures();
  onRedraw(draw);
}

function acceptPictures() {
  box.onpaste = (event) => attachPasted(NEXT_MESSAGE, event);
  $("attach").onclick = () => $("files").click();
  $("files").onchange = async () => {
    await attach(NEXT_MESSAGE, [...($("files").files ?? [])]);
    $("files").value = "";
    box.focus();
  };
  document.ondragover = (event) => {
    if (event.dataTransfer?.types.includes("Files")) event.preventDefault();
  };
  document.ondrop = (event) => {
    if (!event.dataTransfer?.files.length) return;
    event.preventDefault();
    attach(NEXT_MESSAGE, [...event.dataTransfer.files]);
    box.focus();
  };
}

/** Sends the draft. It stays in the box until it is in the chat, and so does what is typed meanwhile. */
async function send() {
  const sent = draftOf(NEXT_MESSAGE);
  if (!sent.text.trim() && !sent.images.length) return;
  if (!(await ask([userMessage(sent)]))) return;
  const { text, images } = draftOf(NEXT_MESSAGE);
  box.value = text.startsWith(sent.text) ? text.slice(sent.text.length) : text;
  changeDraft(NEXT_MESSAGE, { text: box.value, images: images.filter((id) => !sent.images.includes(id)) });
  fitHeight(box);
  redraw();
}

function draw() {
  const label = say(isBusy(openChatId()) ? "stop" : "send");
  if ($("send").textContent !== label) $("send").textContent = label;
  $("attach").hidden = !readsImages();
  drawAttached($("attached"), NEXT_MESSAGE);
}
