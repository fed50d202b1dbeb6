// Every chat's records, in memory. A change goes to the database, and then over a channel to the other tabs.
// The page reads only from memory, so a chat that cannot be stored can still be read and downloaded.

import * as database from "./database.js";
import { imagesIn } from "./records.js";
import { redraw } from "./redraw.js";
import { shared } from "./settings.js";
import { local } from "./web_storage.js";

/** @import { ChatRecord, Try } from "./records.js" */
/** @typedef {{ records?: ChatRecord[], image?: [string, string], deleted?: string }} News */

const STREAMING_SAVE_MS = 250;
const UNSAVED_PREFIX = "llmctl.unsaved."; // What a closing tab had no time, or no room, to put in the database.
const MISSING_IMAGE = "data:;base64,"; // The server then says that it is no picture.

const channel = new BroadcastChannel("llmctl.chats");
/** @type {Map<string, Map<string, ChatRecord>>} By chat, and then by id. */
const chats = new Map();
/** @type {Map<string, string>} The data URLs of the images that this tab has used, by id. */
const images = new Map();

/** @type {Set<ChatRecord>} Changed here, and not yet in the database. */
const unsaved = new Set();
/** @type {Set<ChatRecord>} Changed here, and not yet sent to the other tabs. */
const untold = new Set();
/** @type {Set<string>} The chats and images that the database refused. */
const refused = new Set();

let queue = Promise.resolve();
let saveTimer = 0;

// Reading

/** Returns the chats' ids, newest first. */
export const chatIds = () => [...chats.keys()].filter(hasChat).sort().reverse();

/** @param {string} chat */
export const hasChat = (chat) => Boolean(find(chat, chat));

/**
 * @param {string} chat
 * @param {string} id
 */
export const find = (chat, id) => chats.get(chat)?.get(id);

/** @param {string} chat */
const recordsOf = (chat) => [...(chats.get(chat)?.values() ?? [])];

/**
 * Returns all of a chat's tries, oldest first.
 * @param {string} chat
 * @returns {Try[]}
 */
export function triesOf(chat) {
  const tries = recordsOf(chat).filter((record) => record.kind === "try");
  return tries.sort((a, b) => a.created - b.created || a.id.localeCompare(b.id));
}

/** @param {string} chat */
export const imagesOf = (chat) => triesOf(chat).flatMap((attempt) => imagesIn(attempt.input));

/**
 * Returns an image's data URL.
 * @param {string} id
 */
export async function imageUrl(id) {
  const url = images.get(id) ?? (await database.readImage(id).catch(() => undefined));
  if (url) images.set(id, url);
  return url ?? MISSING_IMAGE;
}

/**
 * Tells whether the database refused a part of this chat.
 * @param {string} chat
 */
export function isRefused(chat) {
  return refused.size > 0 && (refused.has(chat) || imagesOf(chat).some((id) => refused.has(id)));
}

export const isAnyRefused = () => refused.size > 0;

// Writing

/**
 * Keeps new or changed records.
 * @param {...ChatRecord} records
 */
export function save(...records) {
  records.forEach(markChanged);
  enqueue(flush);
}

/**
 * Keeps a record that changes many times a second.
 * @param {ChatRecord} record
 */
export function saveSoon(record) {
  markChanged(record);
  saveTimer ||= setTimeout(() => {
    saveTimer = 0;
    enqueue(flush);
  }, STREAMING_SAVE_MS);
}

/**
 * Keeps records that were made earlier, unless later revisions are known. Resolves once they are written or refused.
 * @param {ChatRecord[]} records
 */
export function adopt(records) {
  for (const record of records.filter(merge)) {
    unsaved.add(record);
    untold.add(record);
  }
  return enqueue(flush);
}

/**
 * @param {string} id
 * @param {string} url
 */
export function saveImage(id, url) {
  images.set(id, url);
  return enqueue(async () => {
    const isWritten = shared.keepsChats && (await tryToWrite(id, database.writeImage(id, url)));
    if (!isWritten) tell({ image: [id, url] });
  });
}

/**
 * Deletes a chat in every tab.
 * @param {string} chat
 */
export function deleteChat(chat) {
  forget(chat);
  local.removeAll(UNSAVED_PREFIX + chat);
  return enqueue(async () => {
    await database.deleteRecords(chat).catch(console.warn);
    tell({ deleted: chat });
  });
}

/**
 * Deletes those of these images that no chat has.
 * @param {string[]} ids
 */
export function deleteUnusedImages(ids) {
  const used = new Set(chatIds().flatMap(imagesOf));
  return enqueue(async () => {
    for (const id of ids.filter((each) => !used.has(each))) {
      images.delete(id);
      refused.delete(id);
      await database.deleteImage(id).catch(console.warn);
    }
  });
}

/** Tries again to write what the database refused, since there may be room now. */
export function saveRefused() {
  for (const [id, url] of images) {
    if (refused.has(id)) saveImage(id, url);
  }
  return enqueue(flush);
}

/** Writes all that is in memory, when chats are to be kept again. */
export function saveEverything() {
  for (const [id, url] of images) saveImage(id, url);
  return adopt(chatIds().flatMap(recordsOf));
}

/** Empties the database. The open tabs still have the chats in memory. */
export function stopKeeping() {
  local.removeAll(UNSAVED_PREFIX);
  return enqueue(async () => {
    refused.clear();
    for (const id of await database.readImageIds().catch(() => [])) tell({ image: [id, await imageUrl(id)] });
    await database.deleteEverything().catch(console.warn);
  });
}

/**
 * Reads the stored chats, and follows the other tabs from then on.
 * @param {(chat: string, images: string[]) => void} onDeleted Called when another tab deletes a chat.
 */
export async function startStore(onDeleted) {
  // Listening begins before reading, and tabs tell only after writing, so no change falls between the two.
  channel.onmessage = (/** @type {MessageEvent<News>} */ { data }) => {
    data.records?.forEach(merge);
    if (data.image) images.set(...data.image);
    if (data.deleted) {
      const ownImages = imagesOf(data.deleted);
      forget(data.deleted);
      onDeleted(data.deleted, ownImages);
    }
    redraw();
  };
  addEventListener("pagehide", leaveUnsaved);
  // Another tab may have been writing just as the keeping of chats was switched off.
  if (!shared.keepsChats) await stopKeeping();
  const records = await database.readRecords().catch(() => []);
  records.forEach(merge);
  await adoptUnsaved();
}

/** @param {ChatRecord} record */
function markChanged(record) {
  if (record.kind !== "chat" && !hasChat(record.chat)) return; // It has been deleted.
  record.revision = Math.max(Date.now(), (find(record.chat, record.id)?.revision ?? 0) + 1);
  merge(record);
  unsaved.add(record);
  untold.add(record);
}

/**
 * Puts a record in memory unless a later revision is there, and tells whether it did.
 * @param {ChatRecord} record
 */
function merge(record) {
  const records = chats.get(record.chat) ?? new Map();
  chats.set(record.chat, records);
  const old = records.get(record.id);
  if (old && old.revision > record.revision) return false;
  records.set(record.id, record);
  if (old !== record && unsaved.delete(old)) unsaved.add(record);
  return true;
}

/** @param {string} chat */
function forget(chat) {
  for (const record of recordsOf(chat)) {
    unsaved.delete(record);
    untold.delete(record);
  }
  chats.delete(chat);
  refused.delete(chat);
}

/**
 * Runs a job after those before it, so that the database and the other tabs see changes in order.
 * @param {() => Promise<void>} job
 */
function enqueue(job) {
  queue = queue.then(job).catch(reportError);
  return queue;
}

/** @param {News} news */
function tell(news) {
  channel.postMessage(news);
}

async function flush() {
  const news = structuredClone([...untold]);
  untold.clear();
  if (!shared.keepsChats) {
    unsaved.clear();
    refused.clear();
  }
  for (const chat of new Set([...unsaved].map((record) => record.chat))) await writeChat(chat);
  const records = news.filter((record) => hasChat(record.chat));
  if (records.length) tell({ records });
}

/** @param {string} chat */
async function writeChat(chat) {
  const records = [...unsaved].filter((record) => record.chat === chat);
  const copies = structuredClone(records); // An answer may grow while it is being written.
  if (!records.length || !(await tryToWrite(chat, database.writeRecords(chat, copies)))) return;
  for (const [index, record] of records.entries()) {
    if (record.revision === copies[index].revision) unsaved.delete(record);
  }
}

/**
 * Waits for a write, notes whether the database took it, and returns that.
 * @param {string} id Of a chat or an image.
 * @param {Promise<unknown>} writing
 */
async function tryToWrite(id, writing) {
  const isWritten = await writing.then(() => true, () => false);
  const isRefusedNow = !isWritten && (hasChat(id) || images.has(id));
  if (isRefusedNow !== refused.has(id)) {
    if (isRefusedNow) refused.add(id);
    else refused.delete(id);
    redraw();
  }
  return isWritten;
}

/** A closing page cannot wait for the database, but can still write to localStorage. */
function leaveUnsaved() {
  if (!shared.keepsChats) return;
  for (const record of unsaved) local.write(UNSAVED_PREFIX + record.id, record);
}

async function adoptUnsaved() {
  /** @type {ChatRecord[]} */
  const left = local.keys(UNSAVED_PREFIX).map((key) => local.read(key)).filter(Boolean);
  const leftChats = new Set(left.filter((record) => record.kind === "chat").map((record) => record.id));
  await adopt(left.filter((record) => hasChat(record.chat) || leftChats.has(record.chat)));
  for (const record of left) {
    if (!refused.has(record.chat)) local.remove(UNSAVED_PREFIX + record.id);
  }
}
