// One turn on the page: the message, and each model's answer.

import { showRequest } from "./dialogs.js";
import { button, codeBlock, copyButton, fill, fitHeight, h, isSendKey, keepingFocus, thumbnail } from "./dom.js";
import { urlOf } from "./images.js";
import { Markdown } from "./markdown.js";
import { isEmpty, requestOf, shown } from "./store.js";
import { tokenView } from "./tokens.js";
import { explain, say } from "./words.js";

/** `app` has the chat, what is served, and the things that a user can do. */
export class TurnView {
  element = h("article.turn");
  #question = h("div.question");
  #footer = h("div.row.quiet.turn-footer");

  constructor(app, index) {
    Object.assign(this, { app, index, turn: app.chat.turns[index], attempt: shown(app.chat.turns[index]) });
    this.answers = this.attempt.answers.map((_, place) => new AnswerView(this, place));
    const count = this.answers.length;
    this.element.classList.toggle("wide", count > 1);
    fill(this.element, this.#question, h(`div.answers.of-${count}`, null, this.answers.map((view) => view.element)), this.#footer);
    this.#showQuestion();
    this.refresh();
  }

  get isLast() {
    return this.index === this.app.chat.turns.length - 1;
  }

  get isRunning() {
    return this.isLast && this.app.isBusy;
  }

  /** Until the vote, nothing may tell one model from another. */
  get isHidden() {
    return this.attempt.blind && !this.attempt.vote;
  }

  refresh() {
    for (const view of this.answers) view.refresh();
    const { app, turn } = this;
    const step = (word, by) => h("button", { type: "button", disabled: !turn.tries[turn.at + by], ariaLabel: say(word), "data-action": word, onclick: () => app.showTry(by) }, by < 0 ? "‹" : "›");
    const isFree = !app.isBusy;
    const answered = this.attempt.answers.filter((answer) => answer.finish).length;
    const redraw = () => fill(
      this.#footer,
      isFree && this.isHidden && answered > 1 && button("tie", () => app.vote(this.index, null), ".outlined"),
      isFree && this.isLast && turn.tries.length > 1 && [step("earlierTry", -1), `${turn.at + 1} / ${turn.tries.length}`, step("laterTry", 1)],
      isFree && this.isLast && button("retry", () => app.retry()),
      isFree && this.attempt.input[0].role === "user" && button("edit", () => this.#edit()),
    );
    keepingFocus(this.#footer, redraw);
  }

  #showQuestion() {
    const bubble = ({ role, content }) => h("p.plain.bubble", null, role === "tool" && h("span.label", null, say("toolResult")), content);
    const images = this.attempt.input.flatMap((message) => message.images ?? []);
    const texts = this.attempt.input.filter((message) => message.content || !message.images);
    fill(this.#question, images.length && h("div.row.images", null, images.map(urlOf).map(thumbnail)), texts.map(bubble));
  }

  #edit() {
    if (this.#question.querySelector("textarea")) return this.#question.querySelector("textarea").focus();
    const box = h("textarea", { value: this.attempt.input[0].content, ariaLabel: say("message"), oninput: () => fitHeight(box) });
    const send = () => box.value.trim() && this.app.edit(this.index, box.value);
    const cancel = () => {
      this.#showQuestion();
      this.#footer.querySelector('[data-action="edit"]')?.focus();
    };
    box.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) cancel();
      if (!isSendKey(event)) return;
      event.preventDefault();
      send();
    };
    const note = !this.isLast && h("span.quiet", null, say("editForks"));
    fill(this.#question, h("div.editor", null, box, h("div.row", null, note, button("cancel", cancel), button("send", send, ".primary"))));
    fitHeight(box);
    box.focus();
  }
}

class AnswerView {
  element = h("section.answer");
  #name = h("h2");
  #thought = h("p.plain");
  #folded = h("details.reasoning", null, h("summary"), this.#thought);
  #markdown = new Markdown();
  #body = h("div.body", null, this.#markdown.element);
  #calls = h("div.calls");
  #status = h("div");
  #tools = h("div.row.quiet");
  #hasTokens = false;

  constructor(view, place) {
    Object.assign(this, { view, place, app: view.app, answer: view.attempt.answers[place] });
    fill(this.element, this.#name, this.#folded, this.#body, this.#calls, this.#status, this.#tools);
  }

  get #request() {
    return requestOf(this.app.chat, this.view.index, this.answer);
  }

  /** Cheap enough for every frame. */
  grow() {
    const { content, reasoning } = this.answer;
    const isRunning = this.view.isRunning && !this.answer.finish && !this.answer.error;
    this.element.ariaBusy = isRunning;
    this.element.classList.toggle("waiting", isRunning && !content);
    this.#folded.hidden = !reasoning;
    this.#folded.firstChild.textContent = say(isRunning && !content ? "thinking" : "reasoning");
    if (this.#thought.textContent.length < reasoning.length) this.#thought.textContent = reasoning;
    this.#markdown.show(content);
  }

  refresh() {
    const { view, answer, app, place } = this;
    const isChosen = view.answers?.length > 1 && place === view.attempt.chosen && !view.isHidden;
    const badge = view.attempt.vote === "one" ? "yourVote" : "continues";
    const name = view.isHidden ? say("answerNamed", "ABCD"[place]) : app.nameOf(answer.model);
    fill(this.#name, h("span", null, name), isChosen && (view.attempt.vote === "one" || !view.attempt.single) && h("span.badge", null, say(badge)));
    this.element.classList.toggle("base", answer.model === "base" && !view.isHidden);
    this.grow();
    this.#showCalls(place === view.attempt.chosen && view.isLast && !app.isBusy);
    keepingFocus(this.element, () => {
      fill(this.#status, this.#problem());
      fill(this.#tools, this.element.ariaBusy === "true" ? [] : this.#actions());
    });
  }

  #problem() {
    const { answer, app, view } = this;
    if (answer.error) {
      const isFull = answer.error.code === "context_length_exceeded";
      const fix = view.isLast && !app.isBusy && (isFull && view.index ? button("askAfresh", () => app.askAfresh(), ".outlined") : !isFull && button("tryAgain", () => app.retry(), ".outlined"));
      return h("p.problem", { role: "alert" }, h("span", null, explain(answer.error)), fix);
    }
    if (this.element.ariaBusy === "true") return null;
    const isFull = answer.total >= app.context;
    const cut = answer.finish === "length" ? say(isFull ? "cutByContext" : "cutOff", answer.tokens) : !answer.finish && say("stopped");
    const canGoOn = cut && !isFull && view.isLast && !app.isBusy && !isEmpty(answer) && !answer.calls.length && !view.attempt.vote;
    const text = [cut, answer.warning, answer.finish && isEmpty(answer) && !answer.warning && say("emptyAnswer")].filter(Boolean).join(" ");
    return text && h("p.notice", null, h("span", null, text), canGoOn && button("goOn", () => app.goOn(this.place), ".outlined"));
  }

  #actions() {
    const { answer, app, view, place } = this;
    if (view.isHidden) return [!app.isBusy && answer.finish && button("vote", () => app.vote(view.index, place), ".primary")];
    const speed = answer.speed ? ` · ${say("speed", answer.speed.toFixed(answer.speed < 10 ? 1 : 0))}` : "";
    const tokens = answer.content && answer.model !== "base" && button("tokens", (event) => this.#toggleTokens(event.target));
    if (tokens) tokens.ariaPressed = this.#hasTokens;
    const canChoose = view.isLast && !app.isBusy && place !== view.attempt.chosen && !view.attempt.vote && !view.attempt.single && !isEmpty(answer);
    const buttons = [
      answer.content && copyButton(() => answer.content),
      tokens,
      button("request", () => showRequest(this.#request)),
      canChoose && button("choose", () => app.choose(place)),
    ];
    return [answer.tokens && h("span.figures", null, say("tokenCount", answer.tokens) + speed), h("div.row.actions", null, buttons)];
  }

  async #toggleTokens(toggle) {
    toggle.ariaPressed = this.#hasTokens = !this.#hasTokens;
    if (!this.#hasTokens) return fill(this.#body, this.#markdown.element);
    const waiting = h("p.quiet", { role: "status" }, say("scoring"));
    fill(this.#body, this.#markdown.element, waiting);
    try {
      const tokens = await tokenView(this.#request, this.answer);
      if (waiting.isConnected) fill(this.#body, tokens);
    } catch (error) {
      waiting.replaceWith(h("p.problem", { role: "alert" }, explain(error)));
    }
  }

  /** The page runs no tool: the user types each result. */
  #showCalls(takesResults) {
    const { calls } = this.answer;
    const state = `${calls.length} ${takesResults}`;
    if (this.#calls.dataset.state === state) return;
    this.#calls.dataset.state = state;
    const boxes = calls.map((call) => h("textarea", { rows: 2, ariaLabel: say("resultOf", call.function.name), placeholder: say("resultOf", call.function.name) }));
    const results = () => calls.map((call, n) => ({ role: "tool", tool_call_id: call.id, content: boxes[n].value }));
    const block = ({ function: own }, n) => [codeBlock(say("calls", own.name), JSON.stringify(JSON.parse(own.arguments), null, 2)), takesResults && boxes[n]];
    fill(this.#calls, calls.flatMap(block), takesResults && calls.length && button("sendResults", () => this.app.ask(results()), ".outlined"));
  }
}
