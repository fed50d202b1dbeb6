// One model's answer on the page, with how it ended and what can be done with it.

import { askAfresh, askAgain, continueAnswer } from "./ask.js";
import { button, copyButton, fill, h, update } from "./dom.js";
import { Markdown } from "./markdown.js";
import { BASE, isEmpty, whyUnfinished } from "./records.js";
import { redraw } from "./redraw.js";
import { showRequest } from "./request_dialog.js";
import { labelOf, standingOf } from "./served.js";
import { THIS_TAB, isArriving } from "./tabs.js";
import { tokenView } from "./tokens.js";
import { CallsView } from "./tool_calls.js";
import { answersOf, hasCountedVote, isHidden, voteOf } from "./tree.js";
import { contestantsOf, pick, vote } from "./votes.js";
import { explain, inOwnWords, say } from "./words.js";

/** @import { Fault, Try } from "./records.js" */
/** @import { TurnState } from "./turn.js" */

const OUTLINED = { className: "outlined" };
const LABELS_SHOWN = 5;

/**
 * Lists a classifier's likeliest labels with their probabilities.
 * @param {Record<string, number>} probabilities
 */
function likeliest(probabilities) {
  const first = Object.entries(probabilities).sort((one, other) => other[1] - one[1]);
  const texts = first.slice(0, LABELS_SHOWN).map(([label, share]) => `${label} ${(100 * share).toFixed(1)}%`);
  return texts.join(" · ");
}

export class AnswerView {
  element = h("section.answer");
  #heading = h("h2");
  #summary = h("summary");
  #thought = h("p.plain");
  #reasoning = h("details.reasoning", null, this.#summary, this.#thought);
  #markdown = new Markdown();
  #body = h("div.body", null, this.#markdown.element);
  #calls = new CallsView();
  #ending = h("div.ending");
  #figures = h("span.figures");
  #actions = h("div.row.actions");
  #showsTokens = false;
  #attempt;
  #place;

  /**
   * @param {Try} attempt
   * @param {number} place
   */
  constructor(attempt, place) {
    this.#attempt = attempt;
    this.#place = place;
    const footer = h("div.row.quiet", null, this.#figures, this.#actions);
    fill(this.element, this.#heading, this.#reasoning, this.#body, this.#calls.element, this.#ending, footer);
  }

  get #answer() {
    return answersOf(this.#attempt)[this.#place];
  }

  get #model() {
    return this.#attempt.models[this.#place];
  }

  /** Shows the text that has arrived. It is cheap enough for every frame. */
  grow() {
    const { content, reasoning } = this.#answer;
    const isWaiting = isArriving(this.#answer) && !content;
    this.element.classList.toggle("waiting", isWaiting);
    this.#reasoning.hidden = !reasoning;
    update(this.#summary, say(isWaiting ? "thinking" : "reasoning"));
    update(this.#thought, reasoning);
    this.#markdown.show(content);
  }

  /** @param {TurnState} turn */
  draw(turn) {
    const answer = this.#answer;
    const hasEnded = !isArriving(answer);
    const isSecret = isHidden(this.#attempt);
    this.element.ariaBusy = String(!hasEnded);
    this.element.classList.toggle("base", this.#model.name === BASE && !isSecret);
    this.grow();
    update(this.#heading, this.#title(turn));
    this.#calls.draw(answer, turn.isLast && turn.isSettled && turn.goesOnFrom === this.#place);
    if (hasEnded) update(this.#ending, answer.error ? this.#failure(answer.error, turn) : this.#notice(turn));
    else update(this.#ending, answer.writer !== THIS_TAB && h("p.quiet", null, say("inAnotherTab")));
    update(this.#figures, hasEnded && !isSecret && this.#counts());
    update(this.#actions, hasEnded && this.#buttons(turn));
  }

  /** @param {TurnState} turn */
  #title(turn) {
    const attempt = this.#attempt;
    const isSecret = isHidden(attempt);
    const cast = voteOf(attempt);
    const isChoiceMade = attempt.models.length > 1 && (!turn.isLast || (turn.isSettled && !isSecret));
    const badges = [
      !isSecret && standingOf(this.#model) === "replaced" && say("notServed"),
      cast?.outcome === "winner" && cast.place === this.#place && say("yourVote"),
      isChoiceMade && turn.goesOnFrom === this.#place && say("continues"),
    ];
    const name = isSecret ? say("answerNamed", "ABCD"[this.#place]) : labelOf(this.#model);
    const badge = badges.filter(Boolean).join(" · ");
    return [h("span", null, name), badge && h("span.badge", null, badge)];
  }

  /**
   * @param {Fault} fault
   * @param {TurnState} turn
   */
  #failure(fault, turn) {
    const attempt = this.#attempt;
    // The server's own words may name the model.
    const text = isHidden(attempt) ? (inOwnWords(fault) ?? say("failedInSecret")) : explain(fault);
    const mayAct = turn.isLast && turn.isSettled;
    const isTooLong = fault.code === "context_length_exceeded";
    const hasHistory = attempt.prompt.some((message) => message.role === "assistant");
    const canAskAfresh = isTooLong && hasHistory && attempt.input[0].role === "user";
    const fixes = [
      !isTooLong && this.#continueButton(turn),
      mayAct && !isTooLong && button("tryAgain", () => askAgain(attempt), OUTLINED),
      mayAct && canAskAfresh && button("askAfresh", () => askAfresh(attempt.input), OUTLINED),
    ];
    return h("p.problem", { role: "alert" }, h("span", null, text), h("span.row", null, fixes));
  }

  /** @param {TurnState} turn */
  #notice(turn) {
    const answer = this.#answer;
    const reason = whyUnfinished(answer);
    const isContextFull = (answer.total ?? 0) >= (this.#model.context ?? Infinity);
    const warning = !isHidden(this.#attempt) && answer.warning;
    const sentences = [
      reason === "stopped" && say("stopped"),
      reason === "length" && say(isContextFull ? "cutByContext" : "cutOff"),
      !reason && isEmpty(answer) && !warning && say("emptyAnswer"),
      warning && say("serverSays", warning),
    ];
    const text = sentences.filter(Boolean).join(" ");
    return text && h("p.notice", null, h("span", null, text), reason && !isContextFull && this.#continueButton(turn));
  }

  /** @param {TurnState} turn */
  #continueButton(turn) {
    const answer = this.#answer;
    const isOpenEnded = !isEmpty(answer) && !answer.calls.length && !hasCountedVote(this.#attempt);
    const isOffered = turn.isLast && turn.isSettled && isOpenEnded && standingOf(this.#model) === "same";
    return isOffered && button("goOn", () => continueAnswer(this.#attempt, this.#place), OUTLINED);
  }

  #counts() {
    const { tokens, speed, probabilities } = this.#answer;
    if (probabilities) return likeliest(probabilities);
    if (!tokens) return "";
    const count = say("tokenCount", tokens);
    return speed ? `${count} · ${say("speed", speed.toFixed(speed < 10 ? 1 : 0))}` : count;
  }

  /** @param {TurnState} turn */
  #buttons(turn) {
    const attempt = this.#attempt;
    const place = this.#place;
    const answer = this.#answer;
    const isContestant = turn.canVote && contestantsOf(attempt).includes(place);
    const castVote = () => vote(attempt, "winner", place);
    if (isHidden(attempt)) return [isContestant && button("vote", castVote, { className: "primary" })];
    const cast = voteOf(attempt);
    const hasWon = cast?.outcome === "winner" && cast.place === place;
    const canScore = answer.content && this.#model.name !== BASE && !this.#model.setup?.head;
    const canPick = turn.isLast && turn.isSettled && turn.goesOnFrom !== place && !isEmpty(answer);
    return [
      answer.content && copyButton(() => this.#answer.content),
      canScore && button("tokens", () => this.#toggleTokens(), { ariaPressed: String(this.#showsTokens) }),
      answer.requests.length && button("request", () => showRequest(attempt, place)),
      isContestant && !hasWon && button("vote", castVote),
      canPick && button("choose", () => pick(attempt, place)),
    ];
  }

  async #toggleTokens() {
    this.#showsTokens = !this.#showsTokens;
    const waiting = h("p.quiet", { role: "status" }, say("scoring"));
    fill(this.#body, this.#markdown.element, this.#showsTokens && waiting);
    redraw();
    if (!this.#showsTokens) return;
    const view = await tokenView(this.#attempt, this.#place);
    if (!waiting.isConnected) return;
    /** @type {HTMLElement | null} */
    const firstToken = view.querySelector(".token[tabindex]");
    fill(this.#body, !firstToken && this.#markdown.element, view);
    // The arrow keys then work at once, unless the user has moved on while the tokens were scored.
    if (this.element.contains(document.activeElement)) firstToken?.focus({ preventScroll: true });
  }
}
