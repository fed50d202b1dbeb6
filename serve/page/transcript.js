// The open chat's turns, and the scrolling that follows an answer as it grows.

import { $, fill, h, keepingFocus, update } from "./dom.js";
import { openChatId, pinShownPath, shownPath } from "./open_chat.js";
import { onRedraw } from "./redraw.js";
import { isBusy, watchGrowth } from "./run.js";
import { served } from "./served.js";
import { shared } from "./settings.js";
import { versionsIn } from "./tree.js";
import { TurnView } from "./turn.js";
import { say } from "./words.js";

const TIPS = /** @type {const} */ ([["compare", "compareTip"], ["tokens", "tokensTip"], ["blind", "blindTip"]]);

/** @type {TurnView[]} */
let views = [];
let drawnLanguage = "";
let isGrowthDue = false;
let follows = true; // Whether the view stays at the end.
let drawnState = { chat: openChatId(), isBusy: false };

export function startTranscript() {
  onRedraw(draw);
  watchGrowth(growInNextFrame);
  followTheEnd();
}

function draw() {
  if ($("app").hidden) return; // Markdown cannot be parsed until the server has its key.
  pinShownPath();
  const chat = openChatId();
  const path = shownPath();
  const versions = chat ? versionsIn(chat) : [];
  const busy = isBusy(chat);
  if (chat !== drawnState.chat || (busy && !drawnState.isBusy)) follows = true;
  drawnState = { chat, isBusy: busy };
  keepingFocus($("turns"), () => {
    dropViewsThatDiffer(path.map((attempt) => attempt.id));
    for (const attempt of path.slice(views.length)) {
      const view = new TurnView(attempt);
      views.push(view);
      $("turns").append(view.element);
    }
    for (const [index, view] of views.entries()) {
      const siblings = versions.filter((attempt) => attempt.parent === view.attempt.parent);
      view.draw({ siblings, next: path[index + 1], isBusy: busy });
    }
  });
  if (path.length || !served.names.length) fill($("welcome"));
  else update($("welcome"), welcome());
}

/** @param {string[]} ids Of the tries that are to be shown. */
function dropViewsThatDiffer(ids) {
  const kept = views.filter((view, index) => view.attempt.id === ids[index] && drawnLanguage === shared.language);
  for (const view of views.slice(kept.length)) view.element.remove();
  views = kept;
  drawnLanguage = shared.language;
}

function welcome() {
  if (!served.adapters.length) return [h("h1", null, say("welcomeBase"))];
  const tips = TIPS.map(([name, tip]) => h("li", null, h("strong", null, say(name)), say(tip)));
  return [h("h1", null, say("welcome")), h("ul", null, tips)];
}

function growInNextFrame() {
  if (isGrowthDue) return;
  isGrowthDue = true;
  requestAnimationFrame(() => {
    isGrowthDue = false;
    for (const view of views) view.grow();
  });
}

/** Only the user's own moves end the following: a page that shrinks and grows fires scroll events too. */
function followTheEnd() {
  const scroller = $("scroll");
  /**
   * @template {keyof HTMLElementEventMap} Type
   * @param {Type} type
   * @param {(event: HTMLElementEventMap[Type]) => boolean} leavesEnd
   */
  const stopOn = (type, leavesEnd) => {
    const listener = (/** @type {HTMLElementEventMap[Type]} */ event) => {
      if (leavesEnd(event)) follows = false;
    };
    scroller.addEventListener(type, listener, { passive: true, capture: true });
  };
  stopOn("wheel", (event) => event.deltaY < 0);
  stopOn("touchmove", () => true);
  stopOn("pointerdown", (event) => event.target === scroller); // Its scroll bar.
  stopOn("keydown", (event) => ["PageUp", "ArrowUp", "Home"].includes(event.key));
  stopOn("click", () => !drawnState.isBusy); // What is unfolded stays in view.
  scroller.onscroll = () => {
    follows ||= scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2;
  };
  const follower = new ResizeObserver(() => {
    if (follows) scroller.scrollTo(0, scroller.scrollHeight);
  });
  follower.observe(scroller);
  follower.observe($("turns"));
}
