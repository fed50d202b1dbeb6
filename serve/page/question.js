// A turn's message, and the editor that takes its place.

import { askAgain } from "./ask.js";
import { $, button, fill, fitHeight, h, isSendKey } from "./dom.js";
import { changeDraft, draftOf, dropDraft, hasDraft } from "./drafts.js";
import { attachPasted, discardImages, drawAttached, thumbnail } from "./images.js";
import { imagesIn, userMessage } from "./records.js";
import { redraw } from "./redraw.js";
import { say } from "./words.js";

/** @import { Try } from "./records.js" */

export class QuestionView {
  element = h("div.question");
  #attempt;
  #draft;
  #attached = h("ul.attached");
  /** @type {HTMLTextAreaElement | null} While it is being edited. */
  #box = null;

  /** @param {Try} attempt */
  constructor(attempt) {
    this.#attempt = attempt;
    // An edit belongs to the turn and not to one version of it, so it outlasts a retry.
    this.#draft = `${attempt.parent ?? attempt.chat} edit`;
    this.#showMessages();
  }

  draw() {
    const isEdited = hasDraft(this.#draft) && this.#attempt.input[0].role === "user";
    if (isEdited && !this.#box) this.#showEditor();
    if (!isEdited && this.#box) this.#showMessages();
    if (isEdited) drawAttached(this.#attached, this.#draft);
  }

  edit() {
    const [{ content, images = [] }] = this.#attempt.input;
    if (!hasDraft(this.#draft)) changeDraft(this.#draft, { text: content, images });
    this.draw();
    this.#box?.focus();
  }

  #showMessages() {
    const { input } = this.#attempt;
    const images = imagesIn(input);
    const bubbles = input.filter((message) => message.content || !message.images).map(({ role, content }) => {
      return h("p.plain.bubble", null, role === "tool" && h("span.label", null, say("toolResult")), content);
    });
    this.#box = null;
    fill(this.element, images.length && h("div.row.images", null, images.map(thumbnail)), bubbles);
  }

  #showEditor() {
    const box = h("textarea", { value: draftOf(this.#draft).text, ariaLabel: say("editedMessage") });
    box.oninput = () => {
      changeDraft(this.#draft, { text: box.value });
      fitHeight(box);
    };
    box.onpaste = (event) => attachPasted(this.#draft, event);
    box.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) {
        event.stopPropagation(); // Elsewhere it stops the answer.
        this.#cancel();
      } else if (isSendKey(event)) {
        event.preventDefault();
        this.#send();
      }
    };
    const controls = [
      h("span.quiet", null, say("editKeeps")),
      button("cancel", () => this.#cancel()),
      button("send", () => this.#send(), { className: "primary" }),
    ];
    this.#box = box;
    fill(this.element, h("div.editor", null, this.#attached, box, h("div.row", null, controls)));
    fitHeight(box);
  }

  async #send() {
    const draft = draftOf(this.#draft);
    if (!draft.text.trim() && !draft.images.length) return;
    if (!(await askAgain(this.#attempt, [userMessage(draft)]))) return;
    dropDraft(this.#draft);
    redraw();
    $("message").focus();
  }

  #cancel() {
    const { images } = draftOf(this.#draft);
    dropDraft(this.#draft);
    discardImages(images);
    this.draw();
    const editButton = this.element.parentElement?.querySelector('[data-action="edit"]');
    (editButton instanceof HTMLElement ? editButton : $("message")).focus();
  }
}
