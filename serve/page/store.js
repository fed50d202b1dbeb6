// Settings and chats in the browser's storage, and the rows that they download as.
//
// A chat has turns, and a turn has tries, of which `at` is shown: retrying or editing adds one, and loses nothing.
// A try has the `input` messages, the settings that it was asked with, an answer from each model, and the `chosen` one.

import { withParts, withTags } from "./images.js";

const SETTINGS = "llmctl.settings";
const CHAT = "llmctl.chat."; // A key for each, so that two tabs do not overwrite each other's.
const VERSION = 1;

function read(name) {
  try {
    return JSON.parse(localStorage.getItem(name));
  } catch {
    return null;
  }
}

/** False if the browser's storage is full. */
function write(name, value) {
  try {
    localStorage.setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export const settings = { models: [], system: "", tools: "", sampling: {}, draft: "", images: [], ...read(SETTINGS) };

export function change(changes) {
  write(SETTINGS, Object.assign(settings, changes));
}

export function newChat(turns = []) {
  return { version: VERSION, id: `${Date.now()}-${Math.random().toString(36).slice(2)}`, turns };
}

export const save = (chat) => !chat.turns.length || write(CHAT + chat.id, chat);
export const isChatKey = (name) => name?.startsWith(CHAT);
export const remove = (chat) => localStorage.removeItem(CHAT + chat.id);

/** Newest first. */
export function savedChats() {
  const names = Object.keys(localStorage).filter(isChatKey);
  return names.sort().reverse().map(read).filter((chat) => chat?.version === VERSION);
}

/** The ids of those that are waiting to be sent, or are in a saved chat. */
export function usedImages() {
  const messages = savedChats().flatMap((chat) => chat.turns.flatMap((turn) => turn.tries.flatMap((each) => each.input)));
  return new Set([...settings.images, ...messages.flatMap((message) => message.images ?? [])]);
}

export const shown = (turn) => turn.tries[turn.at];
export const title = (chat) => shown(chat.turns[0]).input[0].content.slice(0, 80) || "…";
export const isEmpty = (answer) => !(answer.content || answer.reasoning || answer.calls.length);

export function messageOf({ content, reasoning, calls }) {
  const more = { ...(reasoning && { reasoning_content: reasoning }), ...(calls.length && { tool_calls: calls }) };
  return { role: "assistant", content, ...more };
}

/** What a try of the chat's `index`th turn sends. Templates want roles to alternate, so unanswered turns stay out. */
export function promptOf(chat, index, attempt = shown(chat.turns[index])) {
  const earlier = chat.turns.slice(0, index).map(shown).filter((each) => !isEmpty(each.answers[each.chosen]));
  const start = [...earlier, attempt].findLastIndex((each) => each.single && each.input[0].role === "user");
  const history = earlier.slice(Math.max(start, 0)).flatMap((each) => [...each.input, messageOf(each.answers[each.chosen])]);
  return [...(attempt.system ? [{ role: "system", content: attempt.system }] : []), ...history, ...attempt.input];
}

export function requestOf(chat, index, answer, attempt = shown(chat.turns[index])) {
  return { model: answer.model, messages: promptOf(chat, index, attempt).map(withParts), ...attempt.options };
}

const toolsOf = ({ options: { tools } }) => tools && { tools };

/** As the terminal's /save writes them. Messages that were sent one at a time are a row each. */
export function chatRows(chat) {
  const answered = [...chat.turns.map(shown).entries()].filter(([, each]) => !isEmpty(each.answers[each.chosen]));
  const startsRow = (each) => !each || (each.single && each.input[0].role === "user");
  return answered
    .filter((_, n) => startsRow(answered[n + 1]?.[1]))
    .map(([index, each]) => ({ ...withTags("messages", [...promptOf(chat, index), messageOf(each.answers[each.chosen])]), ...toolsOf(each) }));
}

function votes(chats) {
  const all = chats.flatMap((chat) => chat.turns.flatMap((turn) => turn.tries)).filter((each) => each.vote);
  return [...new Map(all.map((each) => [each.id, each])).values()]; // A fork has copies of the earlier ones.
}

/** By model: how many votes it was in, won and tied. */
export function tally(chats) {
  const counts = new Map();
  for (const attempt of votes(chats)) {
    for (const [n, { model }] of attempt.answers.entries()) {
      const count = counts.get(model) ?? { model, rounds: 0, wins: 0, ties: 0 };
      count.rounds += 1;
      if (attempt.vote === "tie") count.ties += 1;
      else if (n === attempt.chosen) count.wins += 1;
      counts.set(model, count);
    }
  }
  return [...counts.values()].sort((a, b) => b.wins / b.rounds - a.wins / a.rounds);
}

/** TRL's conversational preference rows: the winner against each answer that differs from it. */
export function preferenceRows(chats) {
  return votes(chats).flatMap((attempt) => {
    if (attempt.vote === "tie") return [];
    const written = (answer) => JSON.stringify({ ...messageOf(answer), tool_calls: answer.calls.map((call) => call.function) });
    const winner = attempt.answers[attempt.chosen];
    const others = new Map(attempt.answers.filter((each) => each.finish).map((each) => [written(each), each]));
    others.delete(written(winner));
    const row = (loser) => ({ ...withTags("prompt", attempt.prompt), chosen: [messageOf(winner)], rejected: [messageOf(loser)], ...toolsOf(attempt) });
    return [...others.values()].map(row);
  });
}
