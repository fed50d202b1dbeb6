// The page as a whole: the connection, the list of chats, and what a user can do.

import { call, isHealthy, key } from "./api.js";
import { newTry, stream } from "./ask.js";
import { acceptImages, showAttached } from "./attach.js";
import { showLoad, showSettings, showVotes } from "./dialogs.js";
import { $, download, fill, fitHeight, h, isSendKey, keepingFocus } from "./dom.js";
import { loadImages } from "./images.js";
import {
  change, chatRows, isChatKey, isEmpty, messageOf, newChat, promptOf, remove, requestOf, save, savedChats, settings, shown, tally, title,
  usedImages,
} from "./store.js";
import { TurnView } from "./turn.js";
import { explain, language, say } from "./words.js";

const MOST_ADAPTERS = 3;
const SAVE_MS = 500;
const THEMES = ["auto", "light", "dark"];
const CONNECTION_CODES = ["lost", "invalid_api_key", "model_loading", "model_unavailable", "model_not_found", "model_not_active"];

let served = null; // The reply to /v1/adapters, with the `names` of the models.
let views = [];
let stopper = null; // While answers are running.
let isConnecting = false;
let follows = true; // Whether the view stays at the end as an answer grows.

const app = {
  chat: savedChats().find((chat) => chat.id === settings.chat) ?? newChat(),
  context: Infinity,

  get isBusy() {
    return Boolean(stopper);
  },

  nameOf(model) {
    if (model !== "base" || !served) return model;
    const name = served.base.split("/").at(-1);
    return served.data.length ? say("baseNamed", name) : name;
  },

  ask(input) {
    if (!isReady()) return false;
    app.chat.turns.push({ tries: [newTry(input, chosenModels(), served.models)], at: 0 });
    runLast();
    return true;
  },

  retry(input = lastTry().input) {
    if (!isReady()) return;
    const turn = app.chat.turns.at(-1);
    const isBlank = input === lastTry().input && lastTry().answers.every(isEmpty);
    if (isBlank) turn.tries.splice(turn.at, 1);
    turn.at = turn.tries.push(newTry(input, chosenModels(), served.models)) - 1;
    runLast();
  },

  /** An earlier message forks the chat, so that what followed it is kept. */
  edit(index, content) {
    if (!isReady()) return;
    const input = [{ ...shown(app.chat.turns[index]).input[0], content }];
    if (index === app.chat.turns.length - 1) return app.retry(input);
    openChat(newChat(structuredClone(app.chat.turns.slice(0, index))));
    app.ask(input);
  },

  askAfresh() {
    const { input } = lastTry();
    if (!isReady()) return;
    openChat(newChat());
    app.ask(input);
  },

  goOn(place) {
    const answer = lastTry().answers[place];
    const request = requestOf(app.chat, app.chat.turns.length - 1, answer);
    request.messages.push({ ...messageOf(answer), prefix: true });
    if (isReady()) run([[request, place]]);
  },

  showTry(by) {
    app.chat.turns.at(-1).at += by;
    keep();
    keepingFocus($("turns"), drawLast);
  },

  choose(place) {
    lastTry().chosen = place;
    keep();
    refresh();
  },

  /** `place` is null for a tie. The chat goes on from the last turn's winner. */
  vote(index, place) {
    const attempt = shown(app.chat.turns[index]);
    Object.assign(attempt, { vote: place === null ? "tie" : "one", chosen: place ?? attempt.chosen, prompt: promptOf(app.chat, index) });
    keep();
    refresh();
  },
};

const lastTry = () => shown(app.chat.turns.at(-1));
const allChats = () => savedChats().map((chat) => (chat.id === app.chat.id ? app.chat : chat));

function isReady() {
  if (!served) $("banner").animate({ opacity: [0.2, 1] }, 400);
  return Boolean(served) && !stopper;
}

function chosenModels() {
  const known = settings.models.filter((model) => served.names.includes(model));
  const models = known.length ? known : served.names.slice(0, 1);
  if (!settings.compare) return [models.find((model) => model !== "base") ?? "base"];
  return ["base", ...served.names.filter((name) => name !== "base")].filter((name) => models.includes(name));
}

function keep() {
  if (!save(app.chat)) announce(say("storageFull"));
}

function runLast() {
  const index = app.chat.turns.length - 1;
  follows = true;
  stopper = new AbortController();
  keepingFocus($("turns"), drawLast);
  run(lastTry().answers.map((answer, place) => [requestOf(app.chat, index, answer), place]));
}

async function run(requests) {
  const { signal } = (stopper ??= new AbortController());
  const [chat, { answers }] = [app.chat, lastTry()];
  const growing = new Set();
  const frame = () => {
    for (const place of growing) if (app.chat === chat) views.at(-1).answers[place].grow();
    growing.clear();
  };
  const running = requests.map(async ([request, place]) => {
    await stream(request, answers[place], signal, () => growing.has(place) || (growing.add(place), requestAnimationFrame(frame)));
    if (app.chat === chat) views.at(-1).answers[place].refresh();
  });
  const saver = setInterval(keep, SAVE_MS);
  keep();
  refresh();
  await Promise.all(running);
  clearInterval(saver);
  stopper = null;
  keep();
  refresh();
  $("spoken").textContent = answers.length > 1 ? say("answered") : answers[0].content;
  if (answers.some((answer) => CONNECTION_CODES.includes(answer.error?.code))) connect();
}

function openChat(chat) {
  keep();
  stopper?.abort();
  app.chat = chat;
  follows = true;
  change({ chat: chat.id });
  showSide(false);
  drawTurns();
  refresh();
  $("message").focus();
}

// Drawing

function drawTurns() {
  views = app.chat.turns.map((_, index) => new TurnView(app, index));
  fill($("turns"), views.length ? views.map((view) => view.element) : welcome());
}

function drawLast() {
  const index = app.chat.turns.length - 1;
  if (!index) return drawTurns();
  views[index]?.element.remove();
  views[index] = new TurnView(app, index);
  $("turns").append(views[index].element);
}

function welcome() {
  if (!served) return null;
  const tips = served.data.length ? ["compare", "tokens", "blind"] : [];
  const tip = (word) => h("li", null, h("strong", null, say(word)), say(`${word}Tip`));
  return h("div.welcome", null, h("h1", null, say(served.data.length ? "welcome" : "welcomeBase")), h("ul", null, tips.map(tip)));
}

function refresh() {
  for (const view of views) view.refresh();
  $("send").textContent = say(stopper ? "stop" : "send");
  $("attach").hidden = !Object.values(served?.models ?? {}).some((model) => model.images);
  const canCompare = served?.names.length > 1;
  $("compare").parentElement.hidden = !canCompare;
  $("blind").parentElement.hidden = !canCompare;
  for (const name of ["compare", "blind", "single"]) $(name).checked = Boolean(settings[name]);
  const chats = allChats();
  $("open-votes").hidden = !(canCompare && settings.blind) && !tally(chats).length;
  $("download-all").hidden = !chats.length;
  keepingFocus($("chats"), () => fill($("chats"), chats.map(chatItem)));
  keepingFocus($("models"), () => fill($("models"), served?.names.map(modelChip)));
}

function chatItem(chat) {
  const action = (word, onclick, text) => h("button.small", { ariaLabel: `${say(word)}: ${title(chat)}`, title: say(word), "data-action": `${word} ${chat.id}`, onclick }, text);
  const discard = () => {
    if (!confirm(say("sureToDelete", title(chat)))) return;
    if (chat === app.chat) openChat(newChat());
    remove(chat);
    refresh();
  };
  const onclick = () => (chat === app.chat ? showSide(false) : openChat(chat));
  return h(
    "li", { ariaCurrent: String(chat === app.chat) },
    h("button.title", { onclick, "data-action": chat.id }, title(chat)),
    action("download", () => download("chat.jsonl", chatRows(chat)), "↓"),
    action("delete", discard, "✕"),
  );
}

function modelChip(model) {
  const chosen = chosenModels();
  const isOn = chosen.includes(model);
  const others = chosen.filter((name) => name !== model);
  const isFull = model !== "base" && others.filter((name) => name !== "base").length >= MOST_ADAPTERS;
  const onclick = () => {
    change({ models: !settings.compare || !others.length ? [model] : isOn ? others : [...others, model] });
    refresh();
  };
  const limit = settings.compare && isFull && { disabled: true, title: say("atMostThree") };
  return h(`button.chip${model === "base" ? ".base" : ""}`, { ariaPressed: isOn, "data-action": model, onclick, ...limit }, app.nameOf(model));
}

function drawWords() {
  document.documentElement.lang = language() === "zh" ? "zh-CN" : "en";
  document.documentElement.dataset.theme = settings.theme ?? "auto";
  for (const [name, property] of Object.entries({ text: "textContent", label: "ariaLabel", hint: "placeholder" })) {
    for (const element of document.querySelectorAll(`[data-${name}]`)) element[property] = say(element.dataset[name]);
  }
  $("language").textContent = say("otherLanguage");
  $("theme").textContent = say(`${settings.theme ?? "auto"}Theme`);
}

function announce(text) {
  $("banner").hidden = !text;
  $("banner").textContent = text;
}

function showSide(isOpen) {
  $("app").classList.toggle("side-open", isOpen);
  $("menu").ariaExpanded = isOpen;
  if (isOpen) $("new").focus();
}

// The connection

async function connect() {
  if (isConnecting) return;
  isConnecting = true;
  for (let error; (error = await learnModels().catch((failure) => failure)); ) {
    if (error.code === "invalid_api_key") {
      await askForKey();
      continue;
    }
    const status = await isHealthy();
    showApp();
    announce(error.code === "lost" ? say("reconnecting") : explain(error));
    do await new Promise((resume) => setTimeout(resume, 1000));
    while (status !== "ok" && (await isHealthy()) === status);
  }
  isConnecting = false;
  announce("");
  showApp();
}

async function learnModels() {
  const [adapters, load] = await Promise.all([call("v1/adapters"), call("v1/load")]);
  const names = [...adapters.data.map((adapter) => adapter.name), "base"];
  served = { ...adapters, names };
  app.context = load.context ?? Infinity;
  $("open-load").classList.toggle("warned", load.remarks.some((remark) => remark.severity === "warning"));
}

function showApp() {
  const isFirst = $("app").hidden;
  [$("gate").hidden, $("app").hidden] = [true, false];
  if (isFirst || !views.length) drawTurns();
  refresh();
  if (isFirst) {
    fitHeight($("message"));
    $("message").focus();
  }
}

function askForKey() {
  [$("gate").hidden, $("app").hidden] = [false, true];
  Object.assign($("key-error"), { hidden: !key.get(), textContent: say("wrongKey") });
  $("key").select();
  $("key").focus();
  return new Promise((resume) => {
    $("gate").onsubmit = (event) => {
      event.preventDefault();
      resume(key.set($("key").value.trim()));
    };
  });
}

// Controls

function send() {
  const box = $("message");
  const { images } = settings;
  if (!(box.value.trim() || images.length) || !app.ask([{ role: "user", content: box.value, ...(images.length && { images }) }])) return;
  box.value = "";
  showAttached([]);
  change({ draft: "", chat: app.chat.id });
  fitHeight(box);
}

function switchTo(name) {
  const isOn = $(name).checked;
  const changes = { [name]: isOn };
  if (name === "compare" && !isOn) changes.blind = false;
  if (name !== "single" && isOn && !settings.compare) {
    Object.assign(changes, { compare: true, models: ["base", ...served.names.filter((model) => model !== "base").slice(0, MOST_ADAPTERS)] });
  }
  change(changes);
  refresh();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (stopper) stopper.abort();
  else send();
};
$("message").value = settings.draft;
$("message").oninput = ({ target }) => {
  change({ draft: target.value });
  fitHeight(target);
};
$("message").onkeydown = (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key !== "Escape" || event.isComposing || $("dialog").open) return;
  if (!$("app").classList.contains("side-open")) return stopper?.abort();
  showSide(false);
  $("menu").focus();
};
for (const name of ["compare", "blind", "single"]) $(name).onchange = () => switchTo(name);
$("new").onclick = () => openChat(newChat());
$("menu").onclick = () => showSide(true);
$("shade").onclick = () => showSide(false);
$("download-all").onclick = () => download("chats.jsonl", allChats().reverse().flatMap(chatRows));
$("open-settings").onclick = () => showSettings(served?.models[chosenModels().at(-1)]);
$("open-load").onclick = () => showLoad(served?.data ?? []);
$("open-votes").onclick = () => showVotes(allChats(), app.nameOf);
$("language").onclick = () => {
  change({ language: language() === "zh" ? "en" : "zh" });
  drawWords();
  drawTurns();
  refresh();
};
$("theme").onclick = () => {
  change({ theme: THEMES[(THEMES.indexOf(settings.theme ?? "auto") + 1) % THEMES.length] });
  drawWords();
};

// Only the user's own moves end the following: a page that shrinks and grows fires scroll events too.
const scroller = $("scroll");
const leavesEnd = {
  wheel: (event) => event.deltaY < 0,
  touchmove: () => true,
  pointerdown: (event) => event.target === scroller, // Its scroll bar.
  keydown: (event) => ["PageUp", "ArrowUp", "Home"].includes(event.key),
  click: () => !stopper, // What is unfolded stays in view.
};
for (const [type, leaves] of Object.entries(leavesEnd)) {
  scroller.addEventListener(type, (event) => (follows &&= !leaves(event)), { passive: true });
}
scroller.onscroll = () => {
  follows ||= scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2;
};
const follower = new ResizeObserver(() => follows && scroller.scrollTo(0, scroller.scrollHeight));
for (const element of [scroller, $("turns")]) follower.observe(element);

for (const leaving of ["beforeunload", "pagehide"]) addEventListener(leaving, () => stopper && (stopper.abort(), keep()));
addEventListener("focus", async () => {
  const before = JSON.stringify(served); // Adapters may have been loaded meanwhile.
  await learnModels().catch(connect);
  if (served && JSON.stringify(served) !== before) refresh();
});
addEventListener("storage", async ({ key: name }) => {
  if (!isChatKey(name) || $("app").hidden) return;
  await loadImages(usedImages());
  // Another tab has written a chat. If it is this one, the next save from here must not undo that.
  const newer = !stopper && name.endsWith(app.chat.id) && savedChats().find((chat) => chat.id === app.chat.id);
  if (newer) {
    app.chat = newer;
    drawTurns();
  }
  refresh();
});

drawWords();
await loadImages(usedImages(), true);
showAttached();
acceptImages(announce);
connect();
