// Reading a chat's records as a tree: its versions, the path through them that is shown, and the history of a prompt.

import { historyMessageOf, isEmpty, stored, whyUnfinished } from "./records.js";
import { find, triesOf } from "./store.js";

/** @import { Answer, Bookmark, Message, Pick, Position, Try, Vote } from "./records.js" */

const TITLE_CHARS = 80;

/**
 * @param {string} chat
 * @param {string | null | undefined} id
 */
export const tryOf = (chat, id) => /** @type {Try | undefined} */ (id ? find(chat, id) : undefined);

/** @param {Try} attempt */
export const voteOf = (attempt) => /** @type {Vote | undefined} */ (find(attempt.chat, `${attempt.id}/vote`));

/** @param {Try} attempt */
export const hasCountedVote = (attempt) => (voteOf(attempt)?.outcome ?? "none") !== "none";

/**
 * Tells whether the models' names are still hidden.
 * @param {Try} attempt
 */
export const isHidden = (attempt) => attempt.isBlind && !voteOf(attempt);

/**
 * Returns an answer with no text yet.
 * @param {Try} attempt
 * @param {number} place
 * @returns {Answer}
 */
export function emptyAnswer(attempt, place) {
  const identity = stored(attempt.chat, `${attempt.id}/${place}`);
  return { ...identity, kind: "answer", writer: null, requests: [], content: "", reasoning: "", calls: [] };
}

/**
 * Returns a try's answers, by place.
 * @param {Try} attempt
 */
export function answersOf(attempt) {
  return attempt.models.map((_, place) => {
    const answer = /** @type {Answer | undefined} */ (find(attempt.chat, `${attempt.id}/${place}`));
    return answer ?? emptyAnswer(attempt, place);
  });
}

/** @param {Try} attempt */
const usersPickOf = (attempt) => /** @type {Pick | undefined} */ (find(attempt.chat, `${attempt.id}/pick`))?.place;

/**
 * Returns the place of the answer that the chat is meant to go on from, whatever became of that answer.
 * @param {Try} attempt
 */
export const wantedPlaceOf = (attempt) => usersPickOf(attempt) ?? attempt.preferred;

/**
 * Returns the place of the answer that a next message would go on from, or null if no model wrote anything.
 * @param {Try} attempt
 */
export function pickOf(attempt) {
  const answers = answersOf(attempt);
  const picked = usersPickOf(attempt);
  if (picked !== undefined && !isEmpty(answers[picked])) return picked;
  const places = [attempt.preferred, ...answers.keys()].filter((place) => !isEmpty(answers[place]));
  return places.find((place) => whyUnfinished(answers[place]) !== "failed") ?? places[0] ?? null;
}

/**
 * Returns the tries of a chat that are shown. One that was replaced is left out, unless something depends on it.
 * @param {string} chat
 */
export function versionsIn(chat) {
  const tries = triesOf(chat);
  const replaced = new Set(tries.map((attempt) => attempt.replaces));
  const parents = new Set(tries.map((attempt) => attempt.parent));
  return tries.filter((attempt) => !replaced.has(attempt.id) || parents.has(attempt.id) || hasCountedVote(attempt));
}

/**
 * Returns a try and the tries before it, first turn first.
 * @param {Try | undefined} last
 */
function lineTo(last) {
  const line = [];
  for (let attempt = last; attempt; attempt = tryOf(attempt.chat, attempt.parent)) line.push(attempt);
  return line.reverse();
}

/**
 * Returns one try for each turn: those that lead to `leaf`, and after it the newest of each turn.
 * @param {string} chat
 * @param {string | null} leaf Null stands for the version that was last looked at, in any tab.
 */
export function pathOf(chat, leaf) {
  const versions = versionsIn(chat);
  let last = tryOf(chat, leaf) ?? bookmarked(chat);
  while (last && !versions.includes(last)) {
    const { id } = last;
    last = triesOf(chat).find((attempt) => attempt.replaces === id);
  }
  const path = lineTo(last);
  for (;;) {
    const parent = path.at(-1)?.id ?? null;
    const next = versions.findLast((attempt) => attempt.parent === parent);
    if (!next) return path;
    path.push(next);
  }
}

/** @param {string} chat */
function bookmarked(chat) {
  const bookmark = /** @type {Bookmark | undefined} */ (find(chat, `${chat}/bookmark`));
  return tryOf(chat, bookmark?.leaf);
}

/** @param {string} chat */
export function titleOf(chat) {
  const [first] = lineTo(bookmarked(chat) ?? triesOf(chat)[0]);
  return first?.input[0].content.trim().slice(0, TITLE_CHARS) || "…";
}

/**
 * Returns the messages before a position, with no system prompt.
 * Templates want the roles to alternate, so a message that got no answer stays out.
 * @param {string} chat
 * @param {Position} position
 * @returns {Message[]}
 */
export function historyAt(chat, position) {
  const parent = tryOf(chat, position.parent);
  if (!parent) return [];
  const answer = answersOf(parent)[position.from];
  if (isEmpty(answer)) return historyAt(chat, parent);
  return [...parent.prompt.filter((message) => message.role !== "system"), historyMessageOf(answer)];
}
