// Making a try from the present settings, and filling its answers from the server.

import { chunks } from "./api.js";
import { settings } from "./store.js";

const random = () => crypto.getRandomValues(new Uint32Array(1))[0] >>> 1;

/** The tools that were typed, or null if they are not a JSON list. */
export function typedTools(text = settings.tools) {
  try {
    const tools = JSON.parse(text.trim() || "[]");
    return Array.isArray(tools) ? tools : null;
  } catch {
    return null;
  }
}

/** The base gets the system prompt that the adapters beside it were trained with, as it does in `compare`. */
function sharedSystem(models, facts) {
  const systems = new Set(models.filter((model) => model !== "base").map((model) => facts[model]?.system));
  return (models.length > 1 && systems.size === 1 && [...systems][0]) || "";
}

export function newTry(input, models, facts) {
  const blind = Boolean(settings.blind) && models.length > 1;
  const order = blind ? models.map((model) => [random(), model]).sort((a, b) => a[0] - b[0]).map(([, model]) => model) : models;
  // One seed for all, so that chance does not pass for a difference.
  const options = { seed: random(), ...settings.sampling };
  if (typedTools()?.length) options.tools = typedTools();
  if (settings.think) options.enable_thinking = settings.think === "on";
  const answers = order.map((model) => ({ model, content: "", reasoning: "", calls: [] }));
  const chosen = blind ? 0 : Math.max(order.findIndex((model) => model !== "base"), 0);
  const [system, single] = [settings.system || sharedSystem(models, facts), settings.single];
  return { id: `${random()}-${random()}`, input, system, single, blind, options, answers, chosen };
}

/** Adds to the answer, and calls `grew` each time. A failure is kept in it, and not thrown. */
export async function stream(request, answer, stop, grew) {
  const earlier = answer.tokens ?? 0;
  let first, last;
  Object.assign(answer, { finish: null, error: null, warning: null });
  try {
    for await (const { choices: [choice], usage } of chunks(request, stop)) {
      const { content = "", reasoning = "", tool_calls: calls = [] } = choice?.delta ?? {};
      if (content || reasoning || calls.length) {
        last = performance.now();
        first ??= last;
        answer.content += content;
        answer.reasoning += reasoning;
        answer.calls.push(...calls.map(({ index, ...call }) => call));
        grew();
      }
      if (choice?.finish_reason) Object.assign(answer, { finish: choice.finish_reason, warning: choice.warning });
      if (usage) {
        const count = usage.completion_tokens;
        Object.assign(answer, { tokens: earlier + count, total: usage.total_tokens });
        answer.speed = last - first > 50 ? (1000 * (count - 1)) / (last - first) : null;
      }
    }
  } catch (error) {
    if (!stop.aborted) answer.error = { code: error.code, message: error.message };
  }
}
