// Moves what earlier releases stored into today's records: a key in localStorage for each chat, one for the
// settings, and a database of images. Nothing is removed before its copy is stored.

import { resultOf } from "./database.js";
import { NEXT_MESSAGE, changeDraft, hasDraft } from "./drafts.js";
import { BASE, historyMessageOf, isEmpty, isSame, messageOf, stored } from "./records.js";
import { change, changeShared, shared } from "./settings.js";
import { adopt, isAnyRefused, saveImage } from "./store.js";
import { emptyAnswer } from "./tree.js";
import { local } from "./web_storage.js";

/** @import { Answer, ChatRecord, Message, Options, Try } from "./records.js" */

/**
 * @typedef {object} OldTry
 * @property {string} id
 * @property {Message[]} input
 * @property {string} system
 * @property {boolean} [single]
 * @property {boolean} blind
 * @property {Options} options
 * @property {(Answer & { model: string })[]} answers
 * @property {number} chosen
 * @property {"one" | "tie"} [vote]
 * @property {Message[]} [prompt] The prompt as it stood at the vote.
 */
/** @typedef {{ version: number, id: string, turns: { tries: OldTry[], at: number }[] }} OldChat */

const CHAT_PREFIX = "llmctl.chat.";
const SETTINGS_KEY = "llmctl.settings";
const IMAGE_DATABASE = "llmctl";

export async function migrate() {
  const chats = local.keys(CHAT_PREFIX).map(readChat).filter((chat) => chat !== null);
  const oldSettings = local.read(SETTINGS_KEY);
  if (!chats.length && !oldSettings) return;
  const hasCopiedImages = await copyImages().then(() => true, () => false);
  await adopt(chats.flatMap((chat) => chat.records));
  if (hasCopiedImages && !isAnyRefused()) {
    for (const { key } of chats) local.remove(key);
    await deleteOldImages();
  }
  local.remove(SETTINGS_KEY); // First, since localStorage may have no room for both copies.
  if (oldSettings) moveSettings(oldSettings);
}

/**
 * Removes a chat's old copy, which is still there if the database had no room for it.
 * @param {string} chat
 */
export function deleteOldChat(chat) {
  local.remove(CHAT_PREFIX + chat);
}

export function deleteOldStorage() {
  local.removeAll(CHAT_PREFIX);
  return deleteOldImages();
}

/**
 * Returns an old chat as records, or null if it cannot be read. It then stays where it is.
 * @param {string} key
 */
function readChat(key) {
  try {
    /** @type {OldChat} */
    const chat = local.read(key);
    return chat.version === 1 ? { key, records: recordsOf(chat) } : null;
  } catch {
    return null;
  }
}

function openOldImages() {
  const opening = indexedDB.open(IMAGE_DATABASE, 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("images");
  return resultOf(opening);
}

/** Only empties the database: deleting it would wait for any tab that has the older page, and hold up this one. */
async function deleteOldImages() {
  try {
    const database = await openOldImages();
    await resultOf(database.transaction("images", "readwrite").objectStore("images").clear());
    database.close();
  } catch (error) {
    console.warn(error);
  }
}

async function copyImages() {
  const database = await openOldImages();
  const images = () => database.transaction("images").objectStore("images");
  for (const id of await resultOf(images().getAllKeys())) {
    await saveImage(String(id), await resultOf(images().get(id)));
  }
  database.close();
}

/** @param {Record<string, any>} old */
function moveSettings(old) {
  const { models = [], system = "", tools = "", think = "", sampling = {}, chat = null } = old;
  const { compare = false, blind = false, single = false } = old;
  const model = models.find((/** @type {string} */ name) => name !== BASE) ?? models[0] ?? "";
  change({ chat, leaf: null, model, models, compare, blind, single, system, tools, think, sampling });
  changeShared({ language: old.language ?? shared.language, theme: old.theme ?? shared.theme });
  if (!hasDraft(NEXT_MESSAGE)) changeDraft(NEXT_MESSAGE, { text: old.draft ?? "", images: old.images ?? [] });
}

/**
 * Converts a chat. It was a list of turns, each of which went on from the try that was shown in the turn before.
 * The ids come from the old ones, so converting a chat twice gives the same records.
 * @param {OldChat} old
 * @returns {ChatRecord[]}
 */
function recordsOf(old) {
  const chat = old.id;
  /** @type {ChatRecord[]} */
  const records = [{ ...stored(chat, chat), kind: "chat" }];
  /** @type {Message[]} */
  let history = [];
  /** @type {string | null} */
  let parent = null;
  let from = 0;
  let created = parseInt(chat);
  for (const [index, turn] of old.turns.entries()) {
    for (const oldTry of turn.tries) {
      /** @type {Try} */
      const attempt = {
        ...stored(chat, `${chat}/${oldTry.id}`),
        kind: "try",
        created: created++,
        parent,
        from,
        input: oldTry.input,
        prompt: promptOf(oldTry, history),
        options: oldTry.options,
        models: oldTry.answers.map((answer) => ({ name: answer.model })),
        preferred: oldTry.chosen,
        isBlind: oldTry.blind,
        isRebuilt: true,
      };
      records.push(attempt, ...answersAndVote(oldTry, attempt));
    }
    const shown = turn.tries[turn.at];
    parent = `${chat}/${shown.id}`;
    from = placeGoneOnFrom(shown, old.turns[index + 1]?.tries ?? []);
    if (!isEmpty(shown.answers[from])) {
      history = [...historyOf(shown, history), ...shown.input, historyMessageOf(shown.answers[from])];
    }
  }
  if (parent) records.push({ ...stored(chat, `${chat}/bookmark`), kind: "bookmark", leaf: parent });
  return records;
}

/**
 * Returns as much of the history as a try was sent with.
 * @param {OldTry} oldTry
 * @param {Message[]} history
 */
const historyOf = (oldTry, history) => (oldTry.single && oldTry.input[0].role === "user" ? [] : history);

/**
 * @param {OldTry} oldTry
 * @param {Message[]} history
 */
function promptOf(oldTry, history) {
  const system = oldTry.system ? [{ role: "system", content: oldTry.system }] : [];
  return [...system, ...historyOf(oldTry, history), ...oldTry.input];
}

/**
 * Returns the place of the answer that the next turn was sent after.
 * A late vote moved `chosen`, so a prompt that the next turn has kept is the better witness.
 * @param {OldTry} oldTry
 * @param {OldTry[]} nextTries
 */
function placeGoneOnFrom(oldTry, nextTries) {
  const kept = nextTries.find((each) => each.prompt)?.prompt?.findLast((message) => message.role === "assistant");
  const places = [oldTry.chosen, ...oldTry.answers.keys()];
  return places.find((place) => isSame(messageOf(oldTry.answers[place]), kept)) ?? oldTry.chosen;
}

/**
 * @param {OldTry} oldTry
 * @param {Try} attempt
 * @returns {ChatRecord[]}
 */
function answersAndVote(oldTry, attempt) {
  const answers = oldTry.answers.map(({ model: _, ...answer }, place) => {
    return { ...emptyAnswer(attempt, place), ...answer, requests: [{ options: oldTry.options }] };
  });
  if (!oldTry.vote) return answers;
  const identity = stored(attempt.chat, `${attempt.id}/vote`);
  const outcome = oldTry.vote === "tie" ? "tie" : "winner";
  return [...answers, { ...identity, kind: "vote", outcome, place: oldTry.chosen, round: oldTry.id }];
}
