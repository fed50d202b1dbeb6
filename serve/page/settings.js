// What the user has chosen. Each choice has its own key, so no tab writes back what another has changed.

import { local, session } from "./web_storage.js";

const TAB_KEY = "llmctl.tab";
const SETTING_PREFIX = "llmctl.setting.";

const TAB_DEFAULTS = {
  /** The open chat. A new one has no id until its first message. */
  chat: /** @type {string | null} */ (null),
  /** The last try that is shown, which decides the version of every turn before it. */
  leaf: /** @type {string | null} */ (null),
  /** The model that answers alone. */
  model: "",
  /** The models that answer side by side. */
  models: /** @type {string[]} */ ([]),
  compare: false,
  blind: false,
  single: false,
  system: "",
  tools: "",
  think: "",
  sampling: /** @type {Record<string, number>} */ ({}),
};

const SHARED_DEFAULTS = {
  language: navigator.language.startsWith("zh") ? "zh" : "en",
  theme: "auto",
  keepsChats: true,
};

/**
 * Returns each setting's latest value from any tab.
 * @template {object} T
 * @param {T} defaults
 * @returns {T}
 */
function latest(defaults) {
  const entries = Object.entries(defaults).map(([name, value]) => [name, local.read(SETTING_PREFIX + name) ?? value]);
  return Object.fromEntries(entries);
}

/** @param {object} changes */
function remember(changes) {
  for (const [name, value] of Object.entries(changes)) local.write(SETTING_PREFIX + name, value);
}

/** False after a reload. */
export const isNewTab = !session.read(TAB_KEY);

/**
 * This tab's own settings. A new tab starts with those that were last changed.
 * @type {typeof TAB_DEFAULTS}
 */
export const settings = { ...latest(TAB_DEFAULTS), ...session.read(TAB_KEY) };
session.write(TAB_KEY, settings);

/** The settings that all tabs follow. */
export const shared = latest(SHARED_DEFAULTS);

/** @param {Partial<typeof settings>} changes */
export function change(changes) {
  Object.assign(settings, changes);
  session.write(TAB_KEY, settings);
  remember(changes);
}

/** @param {Partial<typeof shared>} changes */
export function changeShared(changes) {
  Object.assign(shared, changes);
  remember(changes);
}

/**
 * Follows the changes that other tabs make to the shared settings.
 * @param {(name: string) => void} onChange
 */
export function followShared(onChange) {
  addEventListener("storage", ({ key }) => {
    const name = Object.keys(shared).find((each) => key === SETTING_PREFIX + each);
    if (!name) return;
    Object.assign(shared, latest(shared));
    onChange(name);
  });
}
