"""Errors in Chinese. A sentence that is not listed here keeps its English, after a Chinese summary."""

import re

from llmctl.errors import RequestError

# {} stands for any text, which is translated in turn if it is listed. The first match wins.
_SENTENCES = {
    # The request as a whole
    "The headers are over {} bytes.": "请求头超过 {} 字节。",
    "The body is over {} MiB.": "请求体超过 {} MiB。",
    "The body is not UTF-8.": "请求体不是 UTF-8 编码。",
    "The body is not valid JSON.": "请求体不是有效的 JSON。",
    "The body is not valid JSON at line {}, column {}.": "请求体不是有效的 JSON（第 {} 行第 {} 列）。",
    "The body is nested more than {} levels deep.": "请求体嵌套超过 {} 层。",
    "The body must be a JSON object.": "请求体必须是 JSON 对象。",
    "There is no such route.": "接口不存在。",
    "OpenAI's routes begin with /v1.": "OpenAI 接口以 /v1 开头。",
    "This route takes another HTTP method.": "该接口不支持此 HTTP 方法。",
    "The Host {} is not allowed.": "不允许的 Host：{}。",
    "The Origin {} is not allowed.": "不允许的 Origin：{}。",
    "Add it with {}.": "请用 {} 添加。",
    "The API key is missing or wrong.": "API 密钥缺失或错误。",
    "Send it as {}.": "请通过 {} 发送。",
    # The server's state
    "The queue is full.": "队列已满。",
    "The model is loading.": "模型正在加载。",
    "Try again shortly.": "请稍后重试。",
    "No model is loaded: the last load failed.": "模型未就绪：上次加载失败。",
    "See the server's log, then load one with {}.": "请查看服务器日志，再用 {} 加载。",
    "The model stopped before the answer was whole.": "模型已停止，回答不完整。",
    "Generation failed.": "生成失败。",
    "The server failed.": "服务器内部错误。",
    "The server's log has the cause.": "详情见服务器日志。",
    # Models and adapters
    "No model is named {}.": "未知模型：{}。",
    "Use: {}.": "可选：{}。",
    "No settings file names any.": "设置文件中没有配置模型。",
    "The model {} is not loaded.": "模型 {} 未加载。",
    "Load it with {}.": "请用 {} 切换。",
    "The folder of the model {} is missing.": "模型 {} 的目录不存在。",
    "The model {} failed to load.": "模型 {} 加载失败。",
    "The adapter {} is already loaded.": "适配器 {} 已加载。",
    "Set load_inplace to replace it.": "如需替换，请设置 load_inplace。",
    "{} is a model's name.": "{} 已是模型的名称。",
    "Adapters cannot be changed while serving.": "未开启运行时加载适配器。",
    "Start the server with {}.": "请用 {} 启动服务。",
    "lora_path is outside --adapter-dir.": "lora_path 不在 --adapter-dir 之内。",
    "There is no folder at lora_path.": "lora_path 指向的目录不存在。",
    "lora_path holds no adapter in safetensors form.": "lora_path 中没有 safetensors 格式的适配器。",
    # Prompts
    "This model's maximum context length is {} tokens, and the prompt has {}.": "输入过长：上限 {}，实际 {}。",
    "Shorten the prompt, or raise --max-seq if the model allows more.": "请缩短输入，或调大 --max-seq。",
    "The text has over {} tokens, the maximum context length that llmctl takes.": "输入过长：超过 {} 个 token。",
    "Shorten it.": "请缩短输入。",
    "Shorten the prompt, or raise MAX_SEQ.": "请缩短输入，或调大 MAX_SEQ。",
    "The prompt is empty.": "输入为空。",
    "No message is left once system messages are removed.": "移除 system 消息后没有剩余消息。",
    "This model's chat template has no place for {}.": "该模型的对话模板不支持工具调用。",
    "Use a template that has them, such as {}.": "请改用支持的模板，例如 {}。",
    "The chat template refused these messages: {}.": "对话模板拒绝了这些消息：{}。",
    "The JSON schema cannot be used: {}.": "无法使用该 JSON schema：{}。",
    "Token id {} in {} is outside the model's vocabulary of {}.": "token id {}（{}）超出词表大小 {}。",
    "Nothing is stored, so send the whole conversation in input.": "服务不保存会话，请在 input 中发送完整对话。",
    # Fields
    "One request takes at most {} completions.": "单个请求最多生成 {} 个结果。",
    "{} takes at most {} strings of {} characters.": "{} 最多 {} 个字符串，每个不超过 {} 个字符。",
    "logit_bias must map at most {} token ids to numbers.": "logit_bias 必须是 token id 到数字的映射，最多 {} 项。",
    "{} is of type {}, and only text is supported.": "{} 的类型是 {}，仅支持文本。",
    "{} must be {}, not {}.": "{} 必须是{}，而不是 {}。",
    "{} must be {}.": "{} 必须是{}。",
    "{} is required.": "缺少 {}。",
    "{} is missing.": "缺少 {}。",
    "{} is not supported.": "不支持 {}。",
    "{} does not take {}.": "{} 不接受 {}。",
    "It takes {}.": "可用：{}。",
    "{} needs tools.": "{} 需要同时提供 tools。",
    "{} names {}, which is not among the tools.": "{} 指定的 {} 不在 tools 中。",
}
_NOUNS = {
    "a string": "字符串",
    "a list": "列表",
    "an object": "对象",
    "a whole number": "整数",
    "true or false": " true 或 false",
    "a string or a list": "字符串或列表",
    "a string or an object": "字符串或对象",
    "a string or a list of strings": "字符串或字符串列表",
    "a list of token ids": " token id 列表",
    "a string, a list of token ids, or a list of either": "字符串、token id 列表或二者的列表",
    "a list with at least one message": "非空的消息列表",
    "an object with a role and content": "含 role 和 content 的对象",
    "text, or a list of text parts": "文本或文本片段列表",
    "whole Unicode characters and finite numbers": "完整的 Unicode 字符和有限的数字",
    "application/json": " application/json",
    "a number from {} to {}": " {} 到 {} 之间的数",
    "a whole number from {} to {}": " {} 到 {} 之间的整数",
    "a whole number of at least {}": "不小于 {} 的整数",
    "one of {}": " {} 之一",
}


def translate(error: RequestError) -> str:
    summary = f"参数 {error.param} 无效：" if error.param else "请求无效："
    fix = error.fix and (_look_up(error.fix, _SENTENCES) or f" {error.fix}")
    return (_look_up(error.message, _SENTENCES) or summary + error.message) + (fix or "")


def _look_up(text: str, table: dict[str, str]) -> str | None:
    for english, chinese in table.items():
        if match := re.fullmatch(re.escape(english).replace(r"\{\}", "(.+?)"), text):
            return chinese.format(*(_look_up(part, _NOUNS) or part for part in match.groups()))
    return None
