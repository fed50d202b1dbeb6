// Picks and blind votes, and what the votes add up to.

import { isSame, stored } from "./records.js";
import { redraw } from "./redraw.js";
import { chatIds, save, triesOf } from "./store.js";
import { answersOf, hasCountedVote, voteOf } from "./tree.js";

/** @import { Answer, Model, Try, Vote } from "./records.js" */

/**
 * @typedef {object} Round A vote between at least two finished answers. Each list holds places.
 * @property {Try} attempt
 * @property {number[]} winners The answer that was voted for, and then any that has the very same text.
 * @property {number[]} losers
 * @property {number[]} tied
 */

/**
 * Chooses the answer that the next message goes on from.
 * @param {Try} attempt
 * @param {number} place
 */
export function pick(attempt, place) {
  save({ ...stored(attempt.chat, `${attempt.id}/pick`), kind: "pick", place });
  redraw();
}

/**
 * Casts or changes a vote, which shows the names. What was sent after this turn stays as it was.
 * @param {Try} attempt
 * @param {Vote["outcome"]} outcome
 * @param {number} [place] The winner's.
 */
export function vote(attempt, outcome, place) {
  const round = voteOf(attempt)?.round ?? attempt.id;
  save({ ...stored(attempt.chat, `${attempt.id}/vote`), kind: "vote", outcome, place, round });
  if (place === undefined) redraw();
  else pick(attempt, place);
}

/**
 * Returns the places of the answers that a vote is between. One that failed or was stopped takes no part.
 * @param {Try} attempt
 */
export function contestantsOf(attempt) {
  const answers = answersOf(attempt);
  return [...answers.keys()].filter((place) => answers[place].finish && !answers[place].error);
}

/**
 * Returns what a model wrote, without the ids of its calls, which are random.
 * @param {Answer} answer
 */
export const writtenBy = (answer) => [answer.content, answer.reasoning, answer.calls.map((call) => call.function)];

export const hasVotes = () => chatIds().some((chat) => triesOf(chat).some(hasCountedVote));

/** Returns every vote that counts, oldest first. */
export function rounds() {
  const votes = chatIds().reverse().flatMap(triesOf).flatMap((attempt) => {
    const cast = voteOf(attempt);
    return cast ? [{ attempt, cast }] : [];
  });
  votes.sort((a, b) => a.cast.revision - b.cast.revision);
  const latest = new Map(votes.map((each) => [each.cast.round, each]));
  return [...latest.values()].map(({ attempt, cast }) => roundOf(attempt, cast)).filter((round) => round !== null);
}

/**
 * @param {Try} attempt
 * @param {Vote} cast
 * @returns {Round | null}
 */
function roundOf(attempt, { outcome, place: best = 0 }) {
  const places = contestantsOf(attempt);
  if (outcome === "none" || places.length < 2) return null;
  const answers = answersOf(attempt);
  const losers = places.filter((place) => !isSame(writtenBy(answers[place]), writtenBy(answers[best])));
  if (outcome === "tie" || !losers.length) return { attempt, winners: [], losers: [], tied: places };
  const sameAsBest = places.filter((place) => place !== best && !losers.includes(place));
  return { attempt, winners: [best, ...sameAsBest], losers, tied: [] };
}

/** Counts each model's wins, ties and losses, best first. Other weights under the same name are another model. */
export function tally() {
  /** @type {Map<string, { model: Model, wins: number, ties: number, losses: number }>} */
  const counts = new Map();
  for (const { attempt, winners, tied, losers } of rounds()) {
    for (const place of [...winners, ...tied, ...losers]) {
      const model = attempt.models[place];
      const key = JSON.stringify([model.name, model.fingerprint]);
      const count = counts.get(key) ?? { model, wins: 0, ties: 0, losses: 0 };
      counts.set(key, count);
      if (winners.includes(place)) count.wins += 1;
      else if (tied.includes(place)) count.ties += 1;
      else count.losses += 1;
    }
  }
  const withShares = [...counts.values()].map((count) => {
    return { ...count, share: count.wins / (count.wins + count.ties + count.losses) };
  });
  return withShares.sort((a, b) => b.share - a.share);
}
