// Every text of the page, in English and Chinese. Each {} takes a value.

import { shared } from "./settings.js";

/** @import { Fault } from "./records.js" */

const WORDS = {
  otherLanguage: ["中文", "English"],
  autoTheme: ["Theme: auto", "主题：自动"],
  lightTheme: ["Theme: light", "主题：浅色"],
  darkTheme: ["Theme: dark", "主题：深色"],

  keyTitle: ["This server needs its key", "此服务需要密钥"],
  keyHelp: ["Enter the key that it was started with. It is kept for this tab only.", "请输入启动服务时设置的密钥。密钥只保存在当前标签页。"],
  key: ["API key", "API 密钥"],
  unlock: ["Continue", "继续"],
  wrongKey: ["That is not the server's key.", "密钥不正确。"],

  chats: ["Chats", "对话"],
  newChat: ["New chat", "新对话"],
  download: ["Download", "下载"],
  downloadAll: ["Download all as JSONL", "全部下载为 JSONL"],
  delete: ["Delete", "删除"],
  sureToDelete: ["Delete “{}” and its votes?", "删除“{}”及其投票？"],
  deletedElsewhere: ["The chat that was open here has been deleted in another tab.", "这里打开的对话已在另一个标签页中删除。"],
  keep: ["Keep chats in this browser", "在此浏览器中保存对话"],
  notKept: ["Chats are gone once this tab is closed or reloaded.", "关闭或刷新标签页后，对话即消失。"],
  sureNotToKeep: [
    "Remove all chats and votes from this browser's storage? Until you close or reload this tab, you can still read and download them.",
    "从此浏览器的存储中移除全部对话和投票？关闭或刷新本标签页之前，仍可查看和下载。",
  ],
  notSaved: ["not saved", "未保存"],
  storageFull: [
    "The browser's storage is full or switched off, so not everything is saved. Download the chats that are marked in the list, or delete old ones.",
    "浏览器存储已满或已被禁用，部分内容未能保存。请下载列表中带标记的对话，或删除旧对话。",
  ],

  welcome: ["See what your fine-tune learned", "看看你的微调学到了什么"],
  welcomeBase: ["Ask the model something", "向模型提问"],
  compareTip: ["The base and your adapters answer with one seed.", "基座与各适配器用同一个随机种子作答。"],
  tokensTip: ["Under an answer: the tokens that training made likelier.", "在回答下方：训练让哪些 token 更可能出现。"],
  blindTip: ["Vote without the names, and download preference rows.", "隐藏名称投票，并下载偏好数据。"],

  models: ["Models", "模型"],
  model: ["Model", "模型"],
  baseNamed: ["Base · {}", "基座 · {}"],
  atMostThree: ["Up to three adapters at once", "最多同时选三个适配器"],
  needsTwo: ["Side by side and Blind need at least two models.", "并排对比和盲评至少需要两个模型。"],
  notServed: ["no longer served", "已不在服务中"],
  compare: ["Side by side", "并排对比"],
  blind: ["Blind", "盲评"],
  single: ["No history", "不带历史"],
  message: ["Message", "消息"],
  messageHint: ["Write a message", "输入消息"],
  image: ["An image", "图片"],
  addImage: ["Add an image", "添加图片"],
  removeImage: ["Remove the image", "移除图片"],
  notAnImage: ["{} is not a whole PNG, JPEG, WebP, GIF or BMP picture.", "{} 不是完整的 PNG、JPEG、WebP、GIF 或 BMP 图片。"],
  imageTooLarge: ["{} is over {} MiB.", "{} 超过 {} MiB。"],
  readsNoImages: ["This model reads no images.", "该模型不能读取图片。"],
  removeImages: ["This model reads no images. Remove them to send the message.", "该模型不能读取图片。移除图片后才能发送。"],
  send: ["Send", "发送"],
  stop: ["Stop", "停止"],
  cancel: ["Cancel", "取消"],
  close: ["Close", "关闭"],
  copy: ["Copy", "复制"],
  copied: ["Copied", "已复制"],
  retry: ["Retry", "重新生成"],
  edit: ["Edit", "编辑"],
  editedMessage: ["Edited message", "编辑后的消息"],
  editKeeps: ["The earlier version is kept.", "原来的版本会保留。"],
  earlierTry: ["Earlier version", "上一个版本"],
  laterTry: ["Later version", "下一个版本"],
  stillAnswering: ["An answer is still arriving. Wait for it, or stop it.", "回答尚未结束。请等待，或先停止。"],
  inAnotherTab: ["Arriving in another tab…", "正在另一个标签页中生成…"],
  branched: [
    "Another tab was still receiving the last answer, so your message is a new version of that turn.",
    "另一个标签页仍在接收上一条回答，因此你的消息成为该轮的一个新版本。",
  ],
  leftOut: ["This message got no answer, so later ones are sent without it.", "这条消息没有得到回答，之后的消息不会带上它。"],
  choose: ["Go on from this", "从这条继续"],
  continues: ["the chat goes on from this", "对话从这条继续"],
  answered: ["The answers are ready.", "回答已完成。"],

  thinking: ["Thinking…", "思考中…"],
  reasoning: ["Reasoning", "思考过程"],
  calls: ["Calls {}", "调用 {}"],
  resultOf: ["The result of {}", "{} 的结果"],
  sendResults: ["Send results", "发送结果"],
  toolResult: ["Tool result", "工具结果"],
  tokenCount: ["{} tokens", "{} 个 token"],
  speed: ["{} tokens/s", "{} token/秒"],
  cutOff: ["Cut off by the length limit.", "已达到回答长度上限，内容被截断。"],
  cutByContext: ["Cut off: the context is full.", "上下文已满，内容被截断。"],
  serverSays: ["{}", "服务器的提示（英文）：{}"],
  stopped: ["Stopped before the end.", "未写完即停止。"],
  emptyAnswer: ["The model wrote nothing.", "模型没有输出内容。"],
  goOn: ["Continue", "继续写"],

  tokens: ["What changed", "微调改了什么"],
  scoring: ["Scoring each token with and without the adapter…", "正在分别用适配器和基座为每个 token 打分…"],
  likelier: ["likelier than in the base", "比基座更可能"],
  lessLikely: ["less likely", "更不可能"],
  tokenHint: ["Point, or use the arrow keys.", "用指针或方向键选择。"],
  tokenChances: ["has {} with the adapter, and {} in the base.", "在适配器下为 {}，在基座下为 {}。"],
  baseChoice: ["The base would write ", "基座会写 "],
  partOfCharacter: ["a part of a character (bytes {})", "某个字符的一部分（字节 {}）"],
  cannotScore: [
    "The model that wrote this is no longer served as it was, so its tokens cannot be scored.",
    "写出这条回答的模型已不再按原样提供服务，因此无法为 token 打分。",
  ],
  scoredByTodays: [
    "This chat did not record its model's weights. The scores are from the model that has this name now.",
    "此对话没有记录模型的权重。分数来自当前使用该名称的模型。",
  ],

  answerNamed: ["Answer {}", "回答 {}"],
  vote: ["This is best", "这条最好"],
  tie: ["No difference", "不分上下"],
  showNames: ["Show the names", "显示名称"],
  takeBack: ["Take back the vote", "撤回投票"],
  nothingToVoteOn: ["A vote needs two finished answers.", "至少要有两条完整的回答才能投票。"],
  failedInSecret: ["This answer failed. The reason is shown with the names.", "这条回答失败了。显示名称后可查看原因。"],
  yourVote: ["your vote", "你的选择"],
  votes: ["Votes", "投票"],
  noVotes: ["No votes yet. Turn on Blind, send a message and pick the best answer.", "还没有投票。请打开盲评，发送消息并选出最好的回答。"],
  wins: ["Wins", "胜"],
  ties: ["Ties", "平"],
  losses: ["Losses", "负"],
  earlierVotes: ["weights not recorded", "未记录权重"],
  tallyHelp: [
    "An answer that failed or was stopped is not counted. One with the winner's very text wins too.",
    "失败或被停止的回答不计入。与胜者文本完全相同的回答也算胜。",
  ],
  votesHelp: [
    "Each prompt is one row, with a chosen and a rejected answer, as TRL's DPO trainer reads them.",
    "每个 prompt 一行，包含 chosen 和 rejected，可直接用于 TRL 的 DPO 训练。",
  ],
  downloadVotes: ["Download preference rows ({})", "下载偏好数据（{} 行）"],

  settings: ["Settings", "设置"],
  system: ["System prompt", "系统提示词"],
  asTrained: ["As trained", "与训练时一致"],
  temperature: ["Temperature", "温度"],
  top_p: ["Top-p", "Top-p"],
  top_k: ["Top-k", "Top-k"],
  min_p: ["Min-p", "Min-p"],
  repetition_penalty: ["Repetition penalty", "重复惩罚"],
  max_tokens: ["Longest answer", "回答长度上限"],
  seed: ["Seed", "随机种子"],
  random: ["Random", "随机"],
  think: ["Thinking", "思考"],
  on: ["On", "开"],
  off: ["Off", "关"],
  tools: ["Tools, as JSON", "工具（JSON）"],
  badTools: ["The tools are not a JSON list, so none are sent.", "工具不是 JSON 列表，因此不会发送。"],
  mustBeNumber: ["{} must be a number from {} to {}.", "“{}”必须是 {} 到 {} 之间的数。"],
  mustBeWhole: ["{} must be a whole number from {} to {}.", "“{}”必须是 {} 到 {} 之间的整数。"],
  staysAt: ["It stays at {}.", "仍保持为 {}。"],
  staysDefault: ["It stays at its default.", "仍使用默认值。"],

  request: ["Request", "请求"],
  exactPrompt: ["The exact prompt · {} tokens", "实际的提示词 · {} 个 token"],
  todaysPrompt: ["The prompt that today's model would get · {} tokens", "当前模型会得到的提示词 · {} 个 token"],
  promptNotRecorded: ["The exact prompt was not recorded.", "未记录实际的提示词。"],
  firstRequest: ["Request {} of {}: the start of the answer", "第 {} 个请求（共 {} 个）：回答的开头"],
  laterRequest: ["Request {} of {}: its continuation", "第 {} 个请求（共 {} 个）：续写"],
  rebuilt: [
    "This chat is from before the page recorded its requests, so this one is rebuilt from its messages.",
    "此对话创建时页面尚未记录请求，这里的请求是根据消息重建的。",
  ],
  reachesAnother: [
    "This model is no longer served as it was, so these lines may now get another answer.",
    "该模型已不再按原样提供服务，现在运行这些命令可能得到不同的回答。",
  ],
  about: ["Details", "详情"],
  aboutTitle: ["How the model was loaded", "模型的加载方式"],
  base: ["Base", "基座"],
  parameters: ["Parameters", "参数量"],
  unquantised: ["unquantised", "未量化"],
  runner: ["Runner", "运行方式"],
  context: ["Context", "上下文"],
  rank: ["rank {}", "秩 {}"],
  adapter: ["Adapter", "适配器"],
  remarks: ["What the server said while loading", "服务器加载时的提示（英文）"],

  template: ["Template", "对话模板"],
  precision: ["Precision", "精度"],
  head: ["Head", "输出头"],
  strength: ["Strength", "适配器强度"],
  adaptersTemplate: ["the adapter's own", "适配器自带"],
  basesTemplate: ["the base's own", "基座自带"],
  templatesSystem: ["none but the template's own", "无（仅模板自带的）"],
  emptySystem: ["none", "无"],
  sentWithRequest: ["sent with this request", "随此请求发送"],
  notKnown: ["not known", "未知"],
  aGuess: ["a guess", "猜测"],
  notAsTrained: ["not as trained", "与训练时不同"],
  recorded: ["recorded in {}", "记录于 {}"],
  given: ["given by {}", "由 {} 指定"],
  verified: ["verified by {}", "已由 {} 验证"],
  guessed: ["guessed from {}", "推测依据：{}"],

  tryAgain: ["Try again", "重试"],
  askAfresh: ["Ask in a new chat", "在新对话中提问"],
  reconnecting: ["The server cannot be reached. The page will reconnect by itself.", "无法连接服务器。页面会自动重连。"],
  failedInOtherLanguage: ["The request failed. The server said, in Chinese: {}", "请求失败。服务器的说明（英文）：{}"],
};

/** @type {Record<string, string[]>} By the error's code. None of them names a model. */
const ERRORS = {
  lost: ["The connection to the server was lost.", "与服务器的连接已断开。"],
  model_loading: ["The model is loading. You can write your message meanwhile.", "模型正在加载，你可以先输入消息。"],
  model_unavailable: ["The model is not running. The server's log has the cause.", "模型未在运行。详情见服务器日志。"],
  model_not_found: ["The server no longer has this model.", "服务器上已没有这个模型。"],
  generation_failed: ["Generation failed. The server's log has the cause.", "生成失败。详情见服务器日志。"],
  internal_error: ["The server failed. Its log has the cause.", "服务器内部错误。详情见服务器日志。"],
  queue_full: ["The server is busy, and its queue is full.", "服务器繁忙，队列已满。"],
  invalid_api_key: ["The server did not accept the key.", "服务器未接受该密钥。"],
  request_too_large: [
    "This chat is more than the server takes at once. Use a smaller image or message, or start a new chat.",
    "对话超出了服务器单次接收的上限。请缩小图片或消息，或开始新对话。",
  ],
  context_length_exceeded: [
    "This is more than the model's context holds. Shorten the message, or start a new chat.",
    "内容超出了模型的上下文长度。请缩短消息，或开始新对话。",
  ],
};

/** @typedef {keyof typeof WORDS} Word */

/** @param {string[]} texts In English and in Chinese. */
const inLanguage = ([english, chinese]) => (shared.language === "zh" ? chinese : english);

/**
 * Returns a text in the user's language.
 * @param {Word} word
 * @param {...(string | number)} values
 */
export function say(word, ...values) {
  return inLanguage(WORDS[word]).replaceAll("{}", () => String(values.shift()));
}

/**
 * Returns the page's own words for a fault, or null if it has none.
 * @param {Fault} fault
 */
export const inOwnWords = ({ code }) => (Object.hasOwn(ERRORS, code) ? inLanguage(ERRORS[code]) : null);

/**
 * Explains a fault. The server's words are in the language that was chosen when it happened.
 * @param {Fault} fault
 */
export function explain(fault) {
  const isInOtherLanguage = fault.language !== undefined && fault.language !== shared.language;
  return inOwnWords(fault) ?? (isInOtherLanguage ? say("failedInOtherLanguage", fault.message) : fault.message);
}
