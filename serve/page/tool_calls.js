// An answer's tool calls. The page runs no tool: the user types each result.

import { ask } from "./ask.js";
import { button, codeBlock, fill, h } from "./dom.js";
import { changeDraft, draftOf, dropDraft } from "./drafts.js";
import { say } from "./words.js";

/** @import { Answer, ToolCall } from "./records.js" */

export class CallsView {
  element = h("div.calls");
  #drawn = "";

  /**
   * @param {Answer} answer
   * @param {boolean} takesResults
   */
  draw(answer, takesResults) {
    const state = `${answer.calls.length} ${takesResults}`;
    if (state === this.#drawn) return;
    this.#drawn = state;
    const parts = answer.calls.flatMap((call, index) => {
      return [callBlock(call), takesResults && resultBox(call, draftName(answer, index))];
    });
    const send = button("sendResults", () => sendResults(answer), { className: "outlined" });
    fill(this.element, parts, takesResults && answer.calls.length && send);
  }
}

/**
 * @param {Answer} answer
 * @param {number} index
 */
const draftName = (answer, index) => `${answer.id} result ${index}`;

/** @param {ToolCall} call */
function callBlock({ function: { name, arguments: text } }) {
  return codeBlock(say("calls", name), JSON.stringify(JSON.parse(text), null, 2));
}

/**
 * @param {ToolCall} call
 * @param {string} draft
 */
function resultBox(call, draft) {
  const label = say("resultOf", call.function.name);
  const box = h("textarea", { rows: 2, value: draftOf(draft).text, ariaLabel: label, placeholder: label });
  box.oninput = () => changeDraft(draft, { text: box.value });
  return box;
}

/** @param {Answer} answer */
async function sendResults(answer) {
  const drafts = answer.calls.map((_, index) => draftName(answer, index));
  const results = answer.calls.map((call, index) => {
    return { role: "tool", tool_call_id: call.id, content: draftOf(drafts[index]).text };
  });
  if (await ask(results)) drafts.forEach(dropDraft);
}
