// The language and the theme, which all tabs share.

import { drawBanner } from "./banner.js";
import { $ } from "./dom.js";
import { onRedraw, redraw } from "./redraw.js";
import { changeShared, shared } from "./settings.js";
import { say } from "./words.js";

/** @import { Word } from "./words.js" */

const THEMES = ["auto", "light", "dark"];
/** The attributes by which index.html names a word, and the property that each sets. */
const WORD_ATTRIBUTES = { "data-text": "textContent", "data-label": "ariaLabel", "data-hint": "placeholder" };

let drawn = "";

export function startAppearance() {
  $("language").onclick = () => {
    changeShared({ language: shared.language === "zh" ? "en" : "zh" });
    redraw();
  };
  $("theme").onclick = () => {
    changeShared({ theme: THEMES[(THEMES.indexOf(shared.theme) + 1) % THEMES.length] });
    redraw();
  };
  onRedraw(draw);
  draw();
}

function draw() {
  const state = `${shared.language} ${shared.theme}`;
  if (state === drawn) return;
  drawn = state;
  document.documentElement.lang = shared.language === "zh" ? "zh-CN" : "en";
  document.documentElement.dataset.theme = shared.theme;
  for (const [attribute, property] of Object.entries(WORD_ATTRIBUTES)) {
    for (const element of document.querySelectorAll(`[${attribute}]`)) {
      Object.assign(element, { [property]: say(/** @type {Word} */ (element.getAttribute(attribute))) });
    }
  }
  $("theme").textContent = say(/** @type {Word} */ (`${shared.theme}Theme`));
  drawBanner();
}
