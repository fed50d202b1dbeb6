// The JSONL rows that chats and votes download as. Every prompt in them is one that was sent.

import { historyMessageOf, imagesIn, isEmpty, isSame, messageOf, whyUnfinished } from "./records.js";
import { imageUrl } from "./store.js";
import { answersOf, isHidden, pickOf, tryOf, versionsIn } from "./tree.js";
import { rounds, writtenBy } from "./votes.js";

/** @import { Answer, Message, Try } from "./records.js" */

/**
 * Returns a chat as the rows that the terminal's /save writes: one for each version of it.
 * A turn that the next was not sent after, as with No history or a new system prompt, ends a row too.
 * @param {string} chat
 */
export function chatRows(chat) {
  const versions = versionsIn(chat);
  const carried = new Set(versions.map(carriedParent));
  return Promise.all(versions.filter((attempt) => !carried.has(attempt)).map(chatRow));
}

/**
 * Returns the try before this one, if this one's request holds all of it.
 * @param {Try} attempt
 */
function carriedParent(attempt) {
  const parent = tryOf(attempt.chat, attempt.parent);
  if (!parent || !isSame(parent.options.tools, attempt.options.tools)) return undefined;
  const whole = [...parent.prompt, historyMessageOf(answersOf(parent)[attempt.from]), ...attempt.input];
  return isSame(whole, attempt.prompt) ? parent : undefined;
}

/**
 * Returns the row that ends with a try. A trainer would learn to stop halfway from an unfinished answer, so the last
 * one stands beside the messages, and an earlier one has OpenAI's `weight` of 0.
 * @param {Try} attempt
 */
async function chatRow(attempt) {
  const place = pickOf(attempt) ?? attempt.preferred;
  const answer = answersOf(attempt)[place];
  const messages = attempt.prompt.map((message) => {
    return message.unfinished ? { ...withTags(message), weight: 0 } : withTags(message);
  });
  const others = otherAnswers(attempt, place);
  const reason = whyUnfinished(answer);
  return {
    messages: reason ? messages : [...messages, messageOf(answer)],
    ...(await imagesAndTools(attempt)),
    ...(reason && { unfinished_answer: { ...messageOf(answer), reason } }),
    ...(others.length > 0 && { other_answers: others }),
  };
}

/**
 * Returns the side-by-side answers of a row that it did not go on from. `index` is where each would stand.
 * @param {Try} attempt
 * @param {number} picked
 * @returns {object[]}
 */
function otherAnswers(attempt, picked) {
  const own = answersOf(attempt).flatMap((answer, place) => {
    if (place === picked || isEmpty(answer)) return [];
    const model = isHidden(attempt) ? null : attempt.models[place].name;
    return [{ ...messageOf(answer), index: attempt.prompt.length, model, reason: whyUnfinished(answer) ?? "finished" }];
  });
  const parent = carriedParent(attempt);
  return parent ? [...otherAnswers(parent, attempt.from), ...own] : own;
}

/** @typedef {{ attempt: Try, pairs: Map<string, { chosen: Message[], rejected: Message[] }> }} VotedPrompt */

/** Returns each prompt that has a winner, with its distinct pairs of answers. The latest vote's pairs come first. */
export function votedPrompts() {
  /** @type {Map<string, VotedPrompt>} */
  const prompts = new Map();
  for (const { attempt, winners, losers } of rounds().reverse()) {
    const answers = answersOf(attempt);
    for (const loser of losers) {
      const key = JSON.stringify([attempt.prompt, attempt.options.tools]);
      const voted = prompts.get(key) ?? { attempt, pairs: new Map() };
      prompts.set(key, voted);
      addPair(voted, answers[winners[0]], answers[loser]);
    }
  }
  return [...prompts.values()].reverse();
}

/**
 * Adds a pair unless a later vote has judged the same two texts.
 * @param {VotedPrompt} voted
 * @param {Answer} winner
 * @param {Answer} loser
 */
function addPair({ pairs }, winner, loser) {
  const key = [winner, loser].map((answer) => JSON.stringify(writtenBy(answer))).sort().join();
  if (!pairs.has(key)) pairs.set(key, { chosen: [messageOf(winner)], rejected: [messageOf(loser)] });
}

/**
 * Returns TRL's conversational preference rows. A prompt has one row, since whatever measures a model takes rows to
 * be independent. Its further pairs stand in `other_pairs`.
 */
export function preferenceRows() {
  const rows = votedPrompts().map(async ({ attempt, pairs }) => {
    const [first, ...others] = pairs.values();
    return {
      prompt: attempt.prompt.map(withTags),
      ...first,
      ...(await imagesAndTools(attempt)),
      ...(others.length > 0 && { other_pairs: others }),
    };
  });
  return Promise.all(rows);
}

/**
 * Returns a message with a tag for each of its images.
 * @param {Message} message
 */
function withTags({ images = [], unfinished: _, ...message }) {
  return { ...message, content: "<image>".repeat(images.length) + message.content };
}

/** @param {Try} attempt */
async function imagesAndTools({ prompt, options: { tools } }) {
  const images = await Promise.all(imagesIn(prompt).map(imageUrl));
  return { ...(images.length > 0 && { images }), ...(tools && { tools }) };
}
