// Markdown that grows. The server parses it, and only the blocks that may still change are sent again.

import { call } from "./api.js";
import { codeBlock, h, sleep } from "./dom.js";

/** @typedef {string | [type: string, detail: any, ...inside: any[]]} Tree */
/** @typedef {{ line: number, tree: Tree }} Block */

const SHORTEST_PAUSE_MS = 40;
const LONGEST_PAUSE_MS = 200;
/** @type {Record<string, string>} */
const TAGS = {
  paragraph: "p", bullet_list: "ul", list_item: "li", blockquote: "blockquote", hr: "hr", em: "em", strong: "strong",
  s: "s", code_inline: "code", thead: "thead", tbody: "tbody", tr: "tr", softbreak: "br", hardbreak: "br",
};

/**
 * @param {Tree} tree
 * @returns {HTMLElement | Text}
 */
function build(tree) {
  if (typeof tree === "string") return new Text(tree);
  const [type, detail, ...inside] = tree;
  const children = inside.map(build);
  switch (type) {
    case "fence":
    case "code_block":
      return codeBlock(type === "fence" ? detail : "", inside[0].replace(/\n$/, ""));
    case "heading":
      return h(`h${Math.min(Number(detail[1]) + 1, 6)}`, null, children);
    case "ordered_list":
      return h("ol", { start: Number.isInteger(detail) ? detail : 1 }, children);
    case "table":
      return h("div.table", { tabIndex: 0 }, h("table", null, children));
    case "th":
    case "td":
      return h(`${type}.${/right|center/.exec(detail) ?? "left"}`, null, children);
    case "link": // An address is shown and never followed, so that an answer cannot make the browser fetch anything.
    case "image": {
      const label = h("span", null, children);
      return h("span", null, label, label.textContent !== detail && detail && h("span.address", null, ` (${detail})`));
    }
    default:
      return h(TAGS[type] ?? "span", null, children);
  }
}

export class Markdown {
  element = h("div.markdown");
  #text = "";
  #parsed = "";
  #settled = 0; // Characters whose blocks are final.
  /** @type {ChildNode[]} The elements of the rest. */
  #open = [];
  #isBusy = false;

  /**
   * Shows a text, which begins with whatever was shown before.
   * @param {string} grown
   */
  async show(grown) {
    const text = grown.replace(/\r\n?/g, "\n");
    if (text === this.#text) return;
    this.#text = text;
    this.element.ariaBusy = "true";
    if (!this.#parsed) this.#replace([h("p.plain", null, this.#text)]);
    if (!this.#isBusy) await this.#catchUp();
  }

  async #catchUp() {
    this.#isBusy = true;
    while (this.#parsed !== this.#text) {
      const text = this.#text;
      const rest = text.slice(this.#settled);
      const began = performance.now();
      const blocks = await call("markdown", { text: rest }).catch(() => null);
      this.#parsed = text;
      if (blocks) this.#draw(blocks, rest);
      else this.#replace([h("p.plain", null, rest)]); // The text is still shown when the server is gone.
      this.element.ariaBusy = String(text !== this.#text);
      // One long list is parsed whole each time, and must not take the server's time from the model.
      await sleep(Math.min(Math.max(3 * (performance.now() - began), SHORTEST_PAUSE_MS), LONGEST_PAUSE_MS));
    }
    this.#isBusy = false;
  }

  /**
   * @param {Block[]} blocks
   * @param {string} rest The text that they were parsed from.
   */
  #draw(blocks, rest) {
    const elements = blocks.map((block) => build(block.tree));
    this.#replace(elements);
    // A half-written line may yet join the block before it, so two stay open.
    const done = Math.max(blocks.length - 2, 0);
    if (done) this.#settled += rest.split("\n", blocks[done].line).join("\n").length + 1;
    this.#open = elements.slice(done);
  }

  /** @param {ChildNode[]} elements */
  #replace(elements) {
    for (const old of this.#open) old.remove();
    this.element.append(...elements);
    this.#open = elements;
  }
}
