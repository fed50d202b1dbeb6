// Adding a try to a chat: a new message, an edit, a retry, or the continuation of an answer.

import { announce, dismiss } from "./banner.js";
import { checkServer } from "./connection.js";
import { chosenModels, hasClassifier, isBlind, pickedModel } from "./model_picker.js";
import { openChatId, showTry, shownPath } from "./open_chat.js";
import { BASE, imagesIn, isEmpty, isSame, messageOf, newId, random, stored } from "./records.js";
import { isBusy, run } from "./run.js";
import { modelNamed, readsImages, served, standingOf } from "./served.js";
import { settings } from "./settings.js";
import { hasChat, imageUrl, save, saveImage } from "./store.js";
import { THIS_TAB, isArriving } from "./tabs.js";
import { answersOf, emptyAnswer, historyAt, pickOf, voteOf, wantedPlaceOf } from "./tree.js";
import { say } from "./words.js";

/** @import { Message, Options, Position, Try } from "./records.js" */

/** @type {Position} */
const FIRST_TURN = { parent: null, from: 0 };

let isStarting = false;

/**
 * Sends a message, or tools' results, at the end of the open chat. Resolves to whether it was sent.
 * @param {Message[]} input
 */
export async function ask(input) {
  const last = shownPath().at(-1);
  if (!last) return askAfresh(input);
  if (!(await mayStart(last.chat, input))) return false;
  if (answersOf(last).some(isArriving)) {
    // Another tab is receiving that answer, and half of it would make a false history.
    start(newTry(last.chat, last, input));
    announce("hint", () => say("branched"));
  } else {
    start(newTry(last.chat, { parent: last.id, from: pickOf(last) ?? last.preferred }, input));
  }
  return true;
}

/**
 * Sends a message as the first of a new chat. Resolves to whether it was sent.
 * @param {Message[]} input
 */
export async function askAfresh(input) {
  if (!(await mayStart(null, input))) return false;
  const chat = newId();
  save({ ...stored(chat, chat), kind: "chat" });
  start(newTry(chat, FIRST_TURN, input));
  return true;
}

/**
 * Adds another version of a turn, with today's settings. Resolves to whether it was sent.
 * @param {Try} earlier
 * @param {Message[]} [input] An edited message.
 */
export async function askAgain(earlier, input = earlier.input) {
  if (!(await mayStart(earlier.chat, input))) return false;
  const attempt = newTry(earlier.chat, earlier, input);
  const gotNothing = answersOf(earlier).every((answer) => isEmpty(answer) && !isArriving(answer));
  if (gotNothing && isSame(input, earlier.input)) attempt.replaces = earlier.id;
  start(attempt);
  return true;
}

/**
 * Has a model continue its answer. It does so in a copy of the try, so that only one tab ever writes an answer.
 * @param {Try} earlier
 * @param {number} place
 */
export async function continueAnswer(earlier, place) {
  if (!(await mayStart(earlier.chat, [])) || standingOf(earlier.models[place]) !== "same") return;
  const { chat } = earlier;
  const attempt = { ...earlier, id: `${chat}/${newId()}`, created: Date.now(), replaces: earlier.id };
  attempt.preferred = wantedPlaceOf(earlier);
  const answers = answersOf(earlier).map((answer, each) => {
    return { ...structuredClone(answer), id: emptyAnswer(attempt, each).id };
  });
  const answer = answers[place];
  Object.assign(answer, { writer: THIS_TAB, finish: null, error: null, warning: null });
  save(attempt, ...answers);
  const vote = voteOf(earlier);
  if (vote?.outcome === "none") save({ ...vote, id: `${attempt.id}/vote`, round: attempt.id });
  const options = { ...earlier.options, max_tokens: settings.sampling.max_tokens };
  run(attempt, [{ place, answer, request: { options, begun: messageOf(answer) } }]);
  showTry(attempt);
}

/**
 * Returns the tools that were typed, or null if they are not a JSON list.
 * @returns {object[] | null}
 */
export function typedTools() {
  try {
    const tools = JSON.parse(settings.tools.trim() || "[]");
    return Array.isArray(tools) ? tools : null;
  } catch {
    return null;
  }
}

/**
 * Tells whether this input can be sent now, and shows the reason if it cannot.
 * @param {string | null} chat
 * @param {Message[]} input
 */
async function mayStart(chat, input) {
  if (isStarting) return false;
  if (isBusy(openChatId())) {
    announce("busy", () => say("stillAnswering"));
    return false;
  }
  isStarting = true;
  const isReachable = await checkServer();
  isStarting = false;
  if (!isReachable || (chat && !hasChat(chat))) return false;
  if (imagesIn(input).length && !readsImages()) {
    announce("image", () => say("removeImages"));
    return false;
  }
  dismiss("hint");
  dismiss("image");
  return true;
}

/** @param {Try} attempt */
function start(attempt) {
  const jobs = attempt.models.map((_, place) => {
    const answer = { ...emptyAnswer(attempt, place), writer: THIS_TAB };
    return { place, answer, request: { options: attempt.options } };
  });
  save(attempt, ...jobs.map((job) => job.answer));
  // Another tab may have cleared away an image that lay long in this one's draft.
  for (const id of imagesIn(attempt.input)) imageUrl(id).then((url) => saveImage(id, url));
  run(attempt, jobs);
  showTry(attempt);
}

/**
 * Makes a try from the present settings.
 * @param {string} chat
 * @param {Position} position
 * @param {Message[]} input
 * @returns {Try}
 */
function newTry(chat, position, input) {
  const names = isBlind() ? shuffled(chosenModels()) : chosenModels();
  const system = settings.system || sharedSystem(names);
  const isSingle = settings.single || hasClassifier();
  const history = isSingle && input[0].role === "user" ? [] : historyAt(chat, position);
  return {
    ...stored(chat, `${chat}/${newId()}`),
    kind: "try",
    created: Date.now(),
    parent: position.parent,
    from: position.from,
    input,
    prompt: [...(system ? [{ role: "system", content: system }] : []), ...history, ...input],
    options: presentOptions(),
    models: names.map(modelNamed),
    preferred: isBlind() ? 0 : preferredPlace(names),
    isBlind: isBlind(),
  };
}

function presentOptions() {
  /** @type {Options} One seed for all the models, so that chance does not pass for a difference. */
  const options = { seed: random(), ...settings.sampling };
  const tools = typedTools();
  if (tools?.length) options.tools = tools;
  if (settings.think) options.enable_thinking = settings.think === "on";
  return options;
}

/**
 * Returns the place of the model that was picked last, or else of the first adapter.
 * @param {string[]} names
 */
function preferredPlace(names) {
  const picked = names.indexOf(pickedModel() ?? "");
  const firstAdapter = names.findIndex((name) => name !== BASE);
  return picked >= 0 ? picked : Math.max(firstAdapter, 0);
}

/**
 * Returns the system prompt that all the adapters were trained with. The base gets it too, as it does in `compare`.
 * @param {string[]} names
 */
function sharedSystem(names) {
  const systems = new Set(names.filter((name) => name !== BASE).map((name) => served.models[name].system));
  return names.length > 1 && systems.size === 1 ? [...systems][0] : null;
}

/** @param {string[]} names */
function shuffled(names) {
  const drawn = names.map((name) => ({ name, order: random() }));
  return drawn.sort((a, b) => a.order - b.order).map(({ name }) => name);
}
