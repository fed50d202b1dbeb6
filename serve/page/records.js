// The records that a chat is stored as.
//
// A chat is a tree of tries. A try holds what was asked, and never changes: retrying, editing and continuing each add
// another. What may change later (an answer as it arrives, a pick, a vote) is a record of its own, so tabs never
// write over each other's work.

/**
 * @typedef {object} Stored
 * @property {string} id It begins with the chat's id.
 * @property {string} chat
 * @property {number} revision When it was last changed. A copy never replaces a later one.
 */

/** @typedef {{ id: string, type: string, function: { name: string, arguments: string } }} ToolCall */

/**
 * @typedef {object} Message
 * @property {string} role
 * @property {string} content
 * @property {string[]} [images] Their ids.
 * @property {string} [reasoning_content]
 * @property {ToolCall[]} [tool_calls]
 * @property {string} [tool_call_id]
 * @property {boolean} [unfinished] Marks an answer that did not reach its end. The mark is not sent.
 */

/** @typedef {{ value: string | null, status: "recorded" | "given" | "verified" | "guessed", source: string }} Fact */
/**
 * @typedef {object} Setup
 * @property {Fact} precision
 * @property {Fact} template
 * @property {Fact} system
 * @property {{ value: number }} [strength]
 * @property {Fact} [head] Only a classifier, a regression or a reward model has it.
 * @property {string[]} overruled
 */

/**
 * @typedef {object} Model A model as it was when it was asked. Older chats know only its name.
 * @property {string} name
 * @property {string} [base] The base's own name.
 * @property {boolean} [isAlone] Whether it is a base that was served with no adapter.
 * @property {string} [fingerprint] Changes with anything that changes its answers.
 * @property {number | null} [context]
 * @property {Setup | null} [setup]
 */

/** @typedef {{ tools?: object[], enable_thinking?: boolean, max_tokens?: number, seed?: number }} Options */

/**
 * @typedef {object} Position Where a try hangs in its chat.
 * @property {string | null} parent The try before it.
 * @property {number} from The place of the parent's answer that it goes on from.
 */

/**
 * @typedef {object} TryFields
 * @property {"try"} kind
 * @property {number} created
 * @property {Message[]} input The user's message, or the results of tools.
 * @property {Message[]} prompt Every message that is sent: the system prompt, the history and the input.
 * @property {Options} options
 * @property {Model[]} models A model's place in this list is also its answer's place.
 * @property {number} preferred The place that the chat goes on from, unless the user picks another.
 * @property {boolean} isBlind
 * @property {string} [replaces] An earlier version that has nothing which this one lacks.
 * @property {boolean} [isRebuilt] Whether the prompt was worked out from an older chat, which did not record it.
 */
/** @typedef {Stored & Position & TryFields} Try */

/**
 * @typedef {object} Sent A request that the server has replied to. Its messages are the try's prompt.
 * @property {Options} options
 * @property {Message} [begun] The start of the answer, if this request continued it.
 * @property {{ text: string, tokens: number }} [rendered] The prompt as the model got it.
 */

/** @typedef {{ code: string, message: string, language?: string }} Fault */

/**
 * @typedef {object} AnswerFields
 * @property {"answer"} kind
 * @property {string | null} writer The tab that is receiving it, or null once it has ended.
 * @property {Sent[]} requests
 * @property {string} content
 * @property {string} reasoning
 * @property {ToolCall[]} calls
 * @property {string | null} [finish] The server's finish reason. A stopped or failed answer has none.
 * @property {Fault | null} [error]
 * @property {string | null} [warning]
 * @property {number | null} [tokens]
 * @property {number | null} [total] The tokens of the prompt and the answer together.
 * @property {number | null} [speed]
 * @property {Record<string, number>} [probabilities] Of each of a classifier's labels.
 */
/** @typedef {Stored & AnswerFields} Answer */

/**
 * @typedef {object} VoteFields
 * @property {"vote"} kind
 * @property {"winner" | "tie" | "none"} outcome "none" shows the names, and counts for nothing.
 * @property {number} [place] The winner's.
 * @property {string} round The same in every copy of a vote, which older chats may have.
 */
/** @typedef {Stored & VoteFields} Vote */

/** @typedef {Stored & { kind: "chat" }} Chat */
/** @typedef {Stored & { kind: "pick", place: number }} Pick The answer that the user chose to go on from. */
/** @typedef {Stored & { kind: "bookmark", leaf: string }} Bookmark The version that a chat opens at. */
/** @typedef {Chat | Try | Answer | Vote | Pick | Bookmark} ChatRecord */

export const BASE = "base";

/** Returns a whole number below 2^31. */
export const random = () => crypto.getRandomValues(new Uint32Array(1))[0] >>> 1;

/** Returns a unique id that begins with the time, so that ids sort by age. */
export const newId = () => `${Date.now()}-${random().toString(36)}${random().toString(36)}`;

/**
 * Returns the fields that any new record has.
 * @param {string} chat
 * @param {string} id
 * @returns {Stored}
 */
export const stored = (chat, id) => ({ chat, id, revision: 0 });

/** @param {Answer} answer */
export const isEmpty = (answer) => !(answer.content || answer.reasoning || answer.calls.length);

/**
 * Says why an answer did not reach its end, or returns null if it did.
 * @param {Answer} answer
 */
export function whyUnfinished(answer) {
  if (answer.error) return "failed";
  if (!answer.finish) return "stopped";
  return answer.finish === "length" ? "length" : null;
}

/**
 * Returns an answer as the assistant's message.
 * @param {Answer} answer
 * @returns {Message}
 */
export function messageOf({ content, reasoning, calls }) {
  /** @type {Message} */
  const message = { role: "assistant", content };
  if (reasoning) message.reasoning_content = reasoning;
  if (calls.length) message.tool_calls = calls;
  return message;
}

/**
 * Returns an answer as it stands in the history of a later prompt.
 * @param {Answer} answer
 * @returns {Message}
 */
export function historyMessageOf(answer) {
  return whyUnfinished(answer) ? { ...messageOf(answer), unfinished: true } : messageOf(answer);
}

/** @param {Message[]} messages */
export const imagesIn = (messages) => messages.flatMap((message) => message.images ?? []);

/**
 * Tells whether two values have the same JSON.
 * @param {unknown} first
 * @param {unknown} second
 */
export const isSame = (first, second) => JSON.stringify(first) === JSON.stringify(second);

/**
 * Returns a draft as the user's message.
 * @param {{ text: string, images: string[] }} draft
 * @returns {Message}
 */
export function userMessage({ text, images }) {
  return images.length ? { role: "user", content: text, images } : { role: "user", content: text };
}
