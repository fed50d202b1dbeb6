// The images for the next message: chosen, pasted or dropped.

import { $, fill, h, thumbnail } from "./dom.js";
import { MOST_MIB, addImage, urlOf } from "./images.js";
import { change, settings } from "./store.js";
import { say } from "./words.js";

export function showAttached(images = settings.images) {
  change({ images });
  const remove = (id) => {
    showAttached(images.filter((other) => other !== id));
    $("message").focus();
  };
  const item = (id) => h("li", null, thumbnail(urlOf(id)), h("button", { type: "button", ariaLabel: say("removeImage"), onclick: () => remove(id) }, "✕"));
  fill($("attached"), images.map(item));
}

/** `announce` shows why a file was not taken. */
export function acceptImages(announce) {
  const attach = async (files) => {
    if ($("attach").hidden) return announce(say("readsNoImages"));
    announce("");
    for (const file of files) {
      try {
        const { id, isKept } = await addImage(file);
        showAttached([...settings.images, id]);
        if (!isKept) announce(say("storageFull"));
      } catch (word) {
        announce(say(word, file.name, MOST_MIB));
      }
    }
    $("message").focus();
  };
  const take = (event, { files }) => {
    if (!files.length) return;
    event.preventDefault();
    attach([...files]);
  };
  $("attach").onclick = () => $("files").click();
  $("files").onchange = ({ target }) => attach([...target.files]).then(() => (target.value = ""));
  // Office programs copy a picture of the text beside the text itself.
  $("message").onpaste = (event) => {
    if (!["text/plain", "text/html"].every((type) => event.clipboardData.types.includes(type))) take(event, event.clipboardData);
  };
  document.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
  document.ondrop = (event) => take(event, event.dataTransfer);
}
