// The models that the server has now.

import { call } from "./api.js";
import { BASE } from "./records.js";
import { redraw } from "./redraw.js";
import { say } from "./words.js";

/** @import { Model, Setup } from "./records.js" */

/**
 * @typedef {object} ServedModel
 * @property {string} fingerprint
 * @property {Record<string, number>} defaults
 * @property {string | null} system
 * @property {string} images Empty if it reads none.
 * @property {Setup | null} setup
 * @property {boolean} [classifies] It was trained to answer one message with a label.
 */
/** @typedef {{ name: string, path: string, peft_type: string | null, rank: number | null }} Adapter */

/**
 * @typedef {object} Load The reply of /v1/load.
 * @property {string} base_path
 * @property {number | null} parameters
 * @property {string | null} runner
 * @property {string | null} device
 * @property {number | null} context
 * @property {{ severity: string, message: string }[]} remarks
 */

export const served = {
  /** The adapters' names and then "base". It is empty until the server has answered. */
  names: /** @type {string[]} */ ([]),
  base: "",
  adapters: /** @type {Adapter[]} */ ([]),
  models: /** @type {Record<string, ServedModel>} */ ({}),
  load: /** @type {Load | null} */ (null),
};

let lastReply = "";

/** Asks the server what it has, since it may have been restarted or have loaded other adapters. */
export async function learnModels() {
  const reply = await call("v1/adapters");
  if (JSON.stringify(reply) === lastReply) return;
  await learnLoad();
  lastReply = JSON.stringify(reply);
  served.base = reply.base;
  served.adapters = reply.data;
  served.models = reply.models;
  served.names = [...served.adapters.map((adapter) => adapter.name), BASE];
  redraw();
}

export async function learnLoad() {
  /** @type {Load} */
  const load = await call("v1/load");
  served.load = load;
  return load;
}

export const readsImages = () => Object.values(served.models).some((model) => model.images);

/**
 * Returns what a try records of a served model.
 * @param {string} name
 * @returns {Model}
 */
export function modelNamed(name) {
  const { fingerprint, setup } = served.models[name];
  const isAlone = !served.adapters.length;
  return { name, base: served.base, isAlone, fingerprint, setup, context: served.load?.context };
}

/**
 * Says whether the model that once answered is the one that has its name now.
 * @param {Model} model
 * @returns {"same" | "replaced" | "unknown"}
 */
export function standingOf(model) {
  if (!served.names.length) return "unknown";
  if (!served.names.includes(model.name)) return "replaced";
  if (model.fingerprint === undefined) return "unknown";
  return served.models[model.name].fingerprint === model.fingerprint ? "same" : "replaced";
}

/**
 * Returns a model's name as the page shows it.
 * @param {Model} model
 */
export function labelOf(model) {
  if (model.name !== BASE) return model.name;
  if (!model.base) return say("base");
  const name = model.base.slice(model.base.lastIndexOf("/") + 1);
  return model.isAlone ? name : say("baseNamed", name);
}
