// Staying connected: asking for the key, and waiting for a server that is loading or gone.

import { faultOf, hasKey, healthStatus, setKey } from "./api.js";
import { announce, dismiss } from "./banner.js";
import { $, sleep } from "./dom.js";
import { redraw } from "./redraw.js";
import { learnModels } from "./served.js";
import { explain, say } from "./words.js";

/** @import { Fault } from "./records.js" */

const POLL_MS = 1000;

/** @type {Fault | null} Why the server cannot be used at present. */
let outage = null;
let isConnecting = false;

/** Learns the served models, trying until the server answers. */
export async function connect() {
  if (isConnecting) return;
  isConnecting = true;
  while (!(await reachServer())) {
    if (outage?.code === "invalid_api_key") {
      await askForKey();
    } else {
      showApp();
      await waitForChange();
    }
  }
  isConnecting = false;
  showApp();
}

/** Learns the served models before they are used. If the server does not answer, says why and returns false. */
export async function checkServer() {
  if (await reachServer()) return true;
  $("banner").animate({ opacity: [0.2, 1] }, 400);
  connect();
  return false;
}

async function reachServer() {
  outage = await learnModels().then(() => null, faultOf);
  const fault = outage;
  if (fault) announce("connection", () => (fault.code === "lost" ? say("reconnecting") : explain(fault)));
  else dismiss("connection");
  return !fault;
}

/** Polls /health, which the server does not log. */
async function waitForChange() {
  const status = await healthStatus();
  do await sleep(POLL_MS);
  while (outage && status !== "ok" && (await healthStatus()) === status);
}

function showApp() {
  const wasHidden = $("app").hidden;
  $("gate").hidden = true;
  $("app").hidden = false;
  redraw();
  if (wasHidden) $("message").focus();
}

/** @returns {Promise<void>} */
function askForKey() {
  $("dialog").close();
  $("gate").hidden = false;
  $("app").hidden = true;
  $("key-error").hidden = !hasKey();
  $("key").select();
  $("key").focus();
  return new Promise((resolve) => {
    $("gate").onsubmit = (event) => {
      event.preventDefault();
      setKey($("key").value.trim());
      resolve();
    };
  });
}
