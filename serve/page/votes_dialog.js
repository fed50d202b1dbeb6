// Votes: each model's wins, ties and losses, and the download of preference rows.

import { openDialog } from "./dialog.js";
import { download, h } from "./dom.js";
import { preferenceRows, votedPrompts } from "./rows.js";
import { labelOf, standingOf } from "./served.js";
import { tally } from "./votes.js";
import { say } from "./words.js";

const COLUMNS = /** @type {const} */ (["wins", "ties", "losses"]);

export function showVotes() {
  const counts = tally();
  if (!counts.length) return openDialog("votes", h("p.quiet", null, say("noVotes")));
  const headings = COLUMNS.map((word) => h("th.right", null, say(word)));
  const head = h("thead", null, h("tr", null, h("th", null, say("model")), headings, h("td")));
  const rowCount = votedPrompts().length;
  const onclick = async () => download("preferences.jsonl", await preferenceRows());
  openDialog(
    "votes",
    h("table.tally", null, head, h("tbody", null, counts.map(line))),
    h("p.quiet", null, say("tallyHelp")),
    h("p.quiet", null, say("votesHelp")),
    h("button.primary", { type: "button", disabled: !rowCount, onclick }, say("downloadVotes", rowCount)),
  );
}

/** @param {ReturnType<typeof tally>[number]} count */
function line(count) {
  const isUnrecorded = count.model.fingerprint === undefined;
  const isReplaced = standingOf(count.model) === "replaced";
  const note = (isUnrecorded || isReplaced) && h("span.label", null, say(isUnrecorded ? "earlierVotes" : "notServed"));
  return h(
    "tr",
    null,
    h("th", { scope: "row" }, labelOf(count.model), note),
    COLUMNS.map((column) => h("td.right", null, String(count[column]))),
    h("td", null, h("progress", { value: count.share, ariaLabel: say("wins") })),
  );
}
