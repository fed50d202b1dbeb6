// Details: how the base was loaded, what each model runs with, and the server's warnings.

import { factList, later, openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { redraw } from "./redraw.js";
import { labelOf, learnLoad, learnModels, modelNamed, served } from "./served.js";
import { setupFacts } from "./setup.js";
import { say } from "./words.js";

export function showDetails() {
  openDialog("aboutTitle", later(details()));
}

export const hasWarnings = () => Boolean(served.load?.remarks.some((remark) => remark.severity === "warning"));

async function details() {
  await learnModels();
  const load = await learnLoad();
  redraw();
  const overview = factList([
    [say("base"), load.base_path],
    [say("parameters"), load.parameters?.toLocaleString()],
    [say("runner"), load.runner && `${load.runner} · ${load.device}`],
    [say("context"), load.context && say("tokenCount", load.context.toLocaleString())],
  ]);
  const remarks = load.remarks.map(({ severity, message }) => {
    return h(severity === "warning" ? "p.plain.notice" : "p.plain.quiet", null, message);
  });
  return [overview, remarks.length && h("h3", null, say("remarks")), ...remarks, ...served.names.map(modelSection)];
}

/** @param {string} name */
function modelSection(name) {
  const model = modelNamed(name);
  const adapter = served.adapters.find((each) => each.name === name);
  const kind = adapter && [adapter.path, adapter.peft_type, adapter.rank && say("rank", adapter.rank)];
  const facts = factList([[say("adapter"), kind?.filter(Boolean).join(" · ")], ...setupFacts(model.setup)]);
  return h("section.model", null, h("h3", null, labelOf(model)), facts);
}
