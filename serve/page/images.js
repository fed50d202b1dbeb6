// Pictures: taking them from files into a draft, and showing them. Messages name them by id.

import { announce, dismiss } from "./banner.js";
import { readImageIds } from "./database.js";
import { h, iconButton } from "./dom.js";
import { changeDraft, draftImages, draftOf } from "./drafts.js";
import { newId } from "./records.js";
import { redraw } from "./redraw.js";
import { readsImages, served } from "./served.js";
import { deleteUnusedImages, imageUrl, saveImage } from "./store.js";
import { say } from "./words.js";

const MOST_MIB = 20; // As on the server.
const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp"];
const DRAFT_IMAGE_MS = 7 * 24 * 3600 * 1000; // How long an image that no chat has may be in another tab's draft.

/**
 * Adds pictures to a draft, and says why if a file is not taken. While the model is loading, any picture is.
 * @param {string} draft
 * @param {File[]} files
 */
export async function attach(draft, files) {
  if (served.names.length && !readsImages()) return announce("image", () => say("readsNoImages"));
  dismiss("image");
  for (const file of files) {
    if (file.size > MOST_MIB * 2 ** 20) {
      announce("image", () => say("imageTooLarge", file.name, MOST_MIB));
      continue;
    }
    const url = await readPicture(file).catch(() => null);
    if (!url) {
      announce("image", () => say("notAnImage", file.name));
      continue;
    }
    const id = newId();
    await saveImage(id, url);
    changeDraft(draft, { images: [...draftOf(draft).images, id] });
    redraw();
  }
}

/**
 * Adds the pictures that were pasted to a draft.
 * @param {string} draft
 * @param {ClipboardEvent} event
 */
export function attachPasted(draft, event) {
  const pasted = event.clipboardData;
  // Office programs copy a picture of the text beside the text itself.
  if (!pasted?.files.length || (pasted.types.includes("text/plain") && pasted.types.includes("text/html"))) return;
  event.preventDefault();
  attach(draft, [...pasted.files]);
}

/**
 * Returns a picture's data URL, or null for another kind of file. Rejects if the picture is damaged.
 * @param {File} file
 * @returns {Promise<string | null>}
 */
async function readPicture(file) {
  if (!TYPES.includes(file.type)) return null;
  (await createImageBitmap(file)).close();
  const reader = new FileReader();
  await new Promise((resolve) => {
    reader.onloadend = resolve;
    reader.readAsDataURL(file);
  });
  return typeof reader.result === "string" ? reader.result : null;
}

/** @param {string} id */
export function thumbnail(id) {
  const image = h("img.thumbnail", { alt: say("image") });
  imageUrl(id).then((url) => (image.src = url));
  return image;
}

/**
 * Shows a draft's pictures in a list, each with a button that removes it.
 * @param {HTMLElement} list
 * @param {string} draft
 */
export function drawAttached(list, draft) {
  const { images } = draftOf(draft);
  const state = JSON.stringify([images, say("removeImage")]);
  if (list.dataset.state === state) return;
  list.dataset.state = state;
  const items = images.map((id) => {
    const remove = () => {
      changeDraft(draft, { images: images.filter((other) => other !== id) });
      discardImages([id]);
      list.parentElement?.querySelector("textarea")?.focus();
      redraw();
    };
    return h("li", null, thumbnail(id), iconButton("removeImage", "✕", remove));
  });
  list.replaceChildren(...items);
}

/**
 * Deletes these pictures, except those that a chat or one of this tab's drafts has.
 * @param {string[]} ids
 */
export function discardImages(ids) {
  const drafted = draftImages();
  return deleteUnusedImages(ids.filter((id) => !drafted.includes(id)));
}

/** Deletes the pictures that were attached long ago and never sent. */
export async function discardForgottenImages() {
  const ids = await readImageIds().catch(() => []);
  await discardImages(ids.filter((id) => Date.now() - parseInt(id) > DRAFT_IMAGE_MS));
}
