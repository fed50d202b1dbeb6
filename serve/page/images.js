// Images, which messages name by id. They are kept in IndexedDB, since one photo would fill localStorage.

export const MOST_MIB = 20; // As on the server.
const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp"];
const urls = new Map();

const result = (request) => new Promise((resume, fail) => Object.assign(request, { onsuccess: () => resume(request.result), onerror: fail }));
const opening = indexedDB.open("llmctl", 1);
opening.onupgradeneeded = () => opening.result.createObjectStore("images");
const database = await result(opening).catch(() => null);
const store = (mode) => database.transaction("images", mode).objectStore("images");

/** Reads those that are `used`. With `sweep`, deletes the others. */
export async function loadImages(used, sweep = false) {
  for (const id of database ? await result(store().getAllKeys()) : []) {
    if (used.has(id) && !urls.has(id)) urls.set(id, await result(store().get(id)));
    else if (sweep && !used.has(id)) store("readwrite").delete(id);
  }
}

/** Gives its id, and whether it will outlast a reload. Throws the word for why a file will not do. */
export async function addImage(file) {
  if (!TYPES.includes(file.type)) throw "notAnImage";
  if (file.size > MOST_MIB * 2 ** 20) throw "imageTooLarge";
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) throw "notAnImage";
  bitmap.close();
  const reader = new FileReader();
  await new Promise((resume) => Object.assign(reader, { onloadend: resume }).readAsDataURL(file));
  if (!reader.result) throw "notAnImage";
  const id = `${Date.now()}-${Math.random().toString(36).slice(2)}`;
  urls.set(id, reader.result);
  const saving = database && store("readwrite").put(reader.result, id).transaction;
  const isKept = saving && (await new Promise((resume) => Object.assign(saving, { oncomplete: () => resume(true), onabort: () => resume(false) })));
  return { id, isKept };
}

export const urlOf = (id) => urls.get(id) ?? "data:;base64,"; // The server then says that it is no picture.

/** As OpenAI's API takes it. */
export function withParts({ images, ...message }) {
  if (!images?.length) return message;
  const parts = images.map((id) => ({ type: "image_url", image_url: { url: urlOf(id) } }));
  return { ...message, content: [...parts, ...(message.content ? [{ type: "text", text: message.content }] : [])] };
}

/** Messages with a tag for each image, under `name`, and the images beside them. */
export function withTags(name, messages) {
  const all = messages.flatMap((message) => message.images ?? []).map(urlOf);
  const tagged = messages.map(({ images = [], ...message }) => ({ ...message, content: "<image>".repeat(images.length) + message.content }));
  return { [name]: tagged, ...(all.length && { images: all }) };
}
