// Starts the page: reads what is stored, sets up each part, and connects to the server.

import { startAppearance } from "./appearance.js";
import { startComposer } from "./composer.js";
import { connect } from "./connection.js";
import { hasWarnings, showDetails } from "./details_dialog.js";
import { $ } from "./dom.js";
import { startDrafts } from "./drafts.js";
import { discardForgottenImages } from "./images.js";
import { followKeeping, onDeletedElsewhere, startKeeping } from "./keeping.js";
import { isBlind, startModelPicker } from "./model_picker.js";
import { migrate } from "./migrate.js";
import { openChatId } from "./open_chat.js";
import { onRedraw, redraw } from "./redraw.js";
import { stop } from "./run.js";
import { learnModels } from "./served.js";
import { followShared } from "./settings.js";
import { showSettings } from "./settings_dialog.js";
import { closeDrawer, isDrawerOpen, startSidebar } from "./sidebar.js";
import { startStore } from "./store.js";
import { startTranscript } from "./transcript.js";
import { hasVotes } from "./votes.js";
import { showVotes } from "./votes_dialog.js";

function startHeader() {
  $("open-settings").onclick = showSettings;
  $("open-load").onclick = showDetails;
  $("open-votes").onclick = showVotes;
  onRedraw(() => {
    $("open-load").classList.toggle("warned", hasWarnings());
    $("open-votes").hidden = !isBlind() && !hasVotes();
  });
}

/** @param {KeyboardEvent} event */
function onEscape(event) {
  if (event.key !== "Escape" || event.isComposing || $("dialog").open) return;
  if (isDrawerOpen()) closeDrawer();
  else stop(openChatId());
}

followShared((name) => {
  if (name === "keepsChats") followKeeping();
  redraw();
});
startDrafts();
await startStore(onDeletedElsewhere);
await migrate();

startAppearance();
startKeeping();
startHeader();
startModelPicker();
startSidebar();
startTranscript();
startComposer();
document.addEventListener("keydown", onEscape);
addEventListener("focus", () => learnModels().catch(connect)); // The server may have changed meanwhile.

connect();
discardForgottenImages();
