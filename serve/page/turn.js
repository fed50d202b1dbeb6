// One turn on the page: the message, each model's answer, and the way to the turn's other versions.

import { AnswerView } from "./answer.js";
import { askAgain } from "./ask.js";
import { button, h, iconButton, update } from "./dom.js";
import { showTry } from "./open_chat.js";
import { QuestionView } from "./question.js";
import { isEmpty } from "./records.js";
import { isArriving } from "./tabs.js";
import { answersOf, hasCountedVote, isHidden, pickOf, voteOf } from "./tree.js";
import { contestantsOf, vote } from "./votes.js";
import { say } from "./words.js";

/** @import { Try } from "./records.js" */

/**
 * @typedef {object} Surroundings
 * @property {Try[]} siblings Every version of this turn.
 * @property {Try | undefined} next The turn that is shown after it.
 * @property {boolean} isBusy Whether this tab is receiving an answer in this chat.
 */

/**
 * @typedef {object} TurnState What the answers of a turn need to know of it.
 * @property {boolean} isLast
 * @property {boolean} isSettled Whether nothing is arriving, so that the user may act on it.
 * @property {boolean} canVote
 * @property {number | null} goesOnFrom The place of the answer that the next turn follows, or would.
 */

export class TurnView {
  element = h("article.turn");
  #note = h("div.turn-note");
  #footer = h("div.row.quiet.turn-footer");
  #question;
  #answers;

  /** @param {Try} attempt */
  constructor(attempt) {
    this.attempt = attempt;
    this.#question = new QuestionView(attempt);
    this.#answers = attempt.models.map((_, place) => new AnswerView(attempt, place));
    const answers = h(`div.answers.of-${this.#answers.length}`, null, this.#answers.map((view) => view.element));
    this.element.classList.toggle("wide", this.#answers.length > 1);
    this.element.append(this.#question.element, answers, this.#note, this.#footer);
  }

  grow() {
    for (const view of this.#answers) view.grow();
  }

  /** @param {Surroundings} surroundings */
  draw({ siblings, next, isBusy }) {
    const { attempt } = this;
    const answers = answersOf(attempt);
    const hasEnded = !answers.some(isArriving);
    const goesOnFrom = next ? next.from : pickOf(attempt);
    /** @type {TurnState} */
    const state = {
      isLast: !next,
      isSettled: hasEnded && !isBusy,
      canVote: hasEnded && attempt.isBlind && contestantsOf(attempt).length > 1,
      goesOnFrom: goesOnFrom === null || isEmpty(answers[goesOnFrom]) ? null : goesOnFrom,
    };
    this.#question.draw();
    for (const view of this.#answers) view.draw(state);
    update(
      this.#note,
      hasEnded && state.goesOnFrom === null && h("p.quiet", null, say("leftOut")),
      hasEnded && isHidden(attempt) && !state.canVote && h("p.quiet", null, say("nothingToVoteOn")),
    );
    update(
      this.#footer,
      h("span.row.voting", null, hasEnded && attempt.isBlind && this.#voting(state.canVote)),
      siblings.length > 1 && this.#versions(siblings),
      !isBusy && button("retry", () => askAgain(attempt)),
      !isBusy && attempt.input[0].role === "user" && button("edit", () => this.#question.edit()),
    );
  }

  /** @param {boolean} canVote */
  #voting(canVote) {
    const { attempt } = this;
    const isTie = voteOf(attempt)?.outcome === "tie";
    const tie = { className: isHidden(attempt) ? "outlined" : "", ariaPressed: String(isTie) };
    return [
      canVote && button("tie", () => vote(attempt, "tie"), tie),
      isHidden(attempt) && button("showNames", () => vote(attempt, "none")),
      hasCountedVote(attempt) && button("takeBack", () => vote(attempt, "none")),
    ];
  }

  /** @param {Try[]} siblings */
  #versions(siblings) {
    const index = siblings.findIndex((each) => each.id === this.attempt.id);
    /**
     * @param {"earlierTry" | "laterTry"} word
     * @param {string} symbol
     * @param {Try | undefined} other
     */
    const step = (word, symbol, other) => {
      // It is never `disabled`, and has the same action in every version, so that it keeps the focus.
      const action = `${word} ${this.attempt.parent}`;
      const properties = { ariaDisabled: String(!other), "data-action": action, "data-to": other?.id };
      return iconButton(word, symbol, () => other && showTry(other), properties);
    };
    return [
      step("earlierTry", "‹", siblings[index - 1]),
      h("span.version", null, `${index + 1} / ${siblings.length}`),
      step("laterTry", "›", siblings[index + 1]),
    ];
  }
}
