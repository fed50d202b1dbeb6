// The IndexedDB database of chats and images. Every function rejects if storage is full or forbidden.

/** @import { ChatRecord } from "./records.js" */

/**
 * Waits for a request's result.
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
export function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** @type {IDBDatabase | null} */
let connection = null;

async function connect() {
  if (connection) return connection;
  const opening = indexedDB.open("llmctl.chats", 1);
  opening.onupgradeneeded = () => {
    opening.result.createObjectStore("records", { keyPath: "id" });
    opening.result.createObjectStore("images");
  };
  const opened = await resultOf(opening);
  const disconnect = () => {
    opened.close();
    connection = null;
  };
  opened.onversionchange = disconnect;
  opened.onclose = disconnect;
  connection = opened;
  return opened;
}

/**
 * Does some work in one transaction, and returns its result once that is committed.
 * @template T
 * @param {"records" | "images"} name
 * @param {IDBTransactionMode} mode
 * @param {(store: IDBObjectStore) => Promise<T>} work
 */
async function inTransaction(name, mode, work) {
  const transaction = (await connect()).transaction(name, mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const [result] = await Promise.all([work(transaction.objectStore(name)), committed]);
  return result;
}

/** @returns {Promise<ChatRecord[]>} */
export const readRecords = () => inTransaction("records", "readonly", (store) => resultOf(store.getAll()));

/**
 * Writes records of one chat, all or none. A record that has a later revision stored is passed over.
 * Rejects if the chat itself is neither stored nor among them, so that a deleted chat does not come back.
 * @param {string} chat
 * @param {ChatRecord[]} records
 */
export function writeRecords(chat, records) {
  return inTransaction("records", "readwrite", async (store) => {
    const isNew = records.some((record) => record.id === chat);
    if (!isNew && !(await resultOf(store.count(chat)))) throw new Error("The chat is not stored.");
    const olds = await Promise.all(records.map((record) => resultOf(store.get(record.id))));
    for (const [index, record] of records.entries()) {
      if (!olds[index] || olds[index].revision <= record.revision) store.put(record);
    }
  });
}

/** @param {string} chat */
export function deleteRecords(chat) {
  return inTransaction("records", "readwrite", async (store) => {
    store.delete(chat);
    store.delete(IDBKeyRange.bound(`${chat}/`, `${chat}/\uffff`));
  });
}

export async function readImageIds() {
  const keys = await inTransaction("images", "readonly", (store) => resultOf(store.getAllKeys()));
  return keys.map(String);
}

/**
 * @param {string} id
 * @returns {Promise<string | undefined>}
 */
export const readImage = (id) => inTransaction("images", "readonly", (store) => resultOf(store.get(id)));

/**
 * Writes an image, unless it is stored already.
 * @param {string} id
 * @param {string} url
 */
export function writeImage(id, url) {
  return inTransaction("images", "readwrite", async (store) => {
    if (!(await resultOf(store.count(id)))) store.put(url, id);
  });
}

/** @param {string} id */
export const deleteImage = (id) => inTransaction("images", "readwrite", (store) => resultOf(store.delete(id)));

export async function deleteEverything() {
  await inTransaction("records", "readwrite", (store) => resultOf(store.clear()));
  await inTransaction("images", "readwrite", (store) => resultOf(store.clear()));
}
