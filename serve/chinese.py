"""Translates errors into Chinese, by their code. An error that is not listed keeps its English, after a summary."""

from typing import Any

from llmctl.core.errors import RequestError

# The key is an error's subcode, or its code if it has none. Each {} takes one of the error's values, in order.
TEXTS = {
    # The request as a whole
    "headers_too_large": "请求头超过 {} 字节。",
    "request_too_large": "请求体超过 {} MiB。",
    "unsupported_media_type": "Content-Type 必须是 application/json。",
    "not_utf8": "请求体不是 UTF-8 编码。",
    "invalid_json": "请求体不是有效的 JSON。",
    "json_syntax": "请求体不是有效的 JSON（第 {} 行第 {} 列）。",
    "too_deep": "请求体嵌套超过 {} 层。",
    "not_an_object": "请求体必须是 JSON 对象。",
    "route_not_found": "接口不存在。OpenAI 接口以 /v1 开头。",
    "method_not_allowed": "该接口不支持此 HTTP 方法。",
    "host_not_allowed": "不允许的 Host：{}。请用 --allow-host 添加。",
    "origin_not_allowed": "不允许的 Origin：{}。请用 --cors-origin 添加。",
    "invalid_api_key": "API 密钥缺失或错误。请通过 Authorization: Bearer KEY 发送。",
    # The server's state
    "queue_full": "队列已满。请稍后重试。",
    "model_loading": "模型正在加载。请稍后重试。",
    "not_loaded": "模型未就绪：上次加载失败。请查看服务器日志，再用 POST /v1/switch-model 加载。",
    "model_unavailable": "模型已停止，回答不完整。",
    "generation_failed": "生成失败。详情见服务器日志。",
    "internal_error": "服务器内部错误。详情见服务器日志。",
    # Models and adapters
    "unknown_model": "未知模型：{}。可选：{}。",
    "no_models": "未知模型：{}。设置文件中没有配置模型。",
    "model_not_active": "模型 {} 未加载。请用 POST /v1/switch-model 切换。",
    "folder_missing": "模型 {} 的目录不存在。",
    "load_failed": "模型 {} 加载失败。详情见服务器日志。",
    "name_taken": "适配器 {} 已加载。如需替换，请设置 load_inplace。",
    "reserved": "{} 已是模型的名称。",
    "adapter_loading_off": "未开启运行时加载适配器。请用 --adapter-dir 启动服务。",
    "path_not_allowed": "lora_path 不在 --adapter-dir 之内。",
    "no_lora_folder": "lora_path 指向的目录不存在。",
    "no_safetensors": "lora_path 中没有 safetensors 格式的适配器。",
    "fixed_adapters": "/v1/{} 不能与 --ray 同用：它只会到达一个副本。请在启动服务时为每个适配器加上 --adapter。",
    # Prompts
    "context_length_exceeded": "输入过长：上限 {}，实际 {}。请缩短输入，或调大 --max-seq。",
    "too_long_with_images": "输入过长：上限 {}，实际 {}。请用 --max-pixels 缩小图片、缩短输入，或调大 {}。",
    "over_max_seq": "输入过长：上限 {}，实际 {}。请缩短输入，或调大 MAX_SEQ。",
    "huge_text": "输入过长：超过 {} 个 token。请缩短输入。",
    "empty_prompt": "输入为空。",
    "only_system": "移除 system 消息后没有剩余消息。",
    "no_tool_support": "该模型的对话模板不支持工具调用。请改用支持的模板，例如 --template chatml。",
    "forged_marker": "消息中的文本会被该模型的分词器当作轮次标记 {}。",
    "template_error": "对话模板拒绝了这些消息：{}。",
    "invalid_schema": "无法使用该 JSON schema：{}。",
    "invalid_regex": "无法使用该正则表达式：{}。",
    "bad_token": "token id {}（{param}）超出词表大小 {}。",
    # Images
    "text_only": "该模型不能读取图片。原因见 `llmctl inspect-adapter`。",
    "image_not_data": "图片必须以 base64 数据发送：llmctl 不访问网址，也不打开路径或已存文件。",
    "not_base64": "图片数据不是有效的 base64。",
    "not_an_image": "图片不是 PNG、JPEG、WebP、GIF、BMP 或 TIFF 格式。",
    "damaged_image": "图片已损坏或不完整。",
    "image_bytes": "图片超过 {} MiB。",
    "image_pixels": "图片超过 {} 百万像素。",
    "too_many_images": "单个请求最多包含 {} 张图片。",
    "misplaced_image": "{param} 是图片，只有 user 或 tool 消息可以包含图片。",
    "image_lost": "对话模板没有位置放置其中一张图片。",
    "image_token": "含图片的请求中，文本不能包含模型自己的图片 token，例如 {}。",
    # Fields
    "missing_required_parameter": "缺少 {param}。",
    "unsupported_parameter": "不支持 {param}。",
    "stateless": "不支持 {param}。服务不保存会话，请在 input 中发送完整对话。",
    "too_many_completions": "单个请求最多生成 {} 个结果。",
    "stop_limit": "{param} 最多 {} 个字符串，每个不超过 {} 个字符。",
    "bad_bias": "logit_bias 必须是 token id 到数字的映射，最多 {} 项。",
    "bad_choices": "{param} 必须是 1 到 {} 个字符串的列表，每个 1 到 {} 个字符。",
    "bad_salt": "{param} 必须是 1 到 {} 个字符的字符串。",
    "choices_clash": "{param} 不能与 {} 同时使用。",
    "unknown_part": "{param} 的类型是 {}，仅支持文本和图片。",
    "reserved_key": "{param} 不能设置 {}：它由 llmctl 提供。",
    "cannot_continue": "无法续写含工具调用或受格式约束的回答。",
    "two_forms": "{} 不能与 {} 同时使用。",
    "needs_tools": "{param} 需要同时提供 tools。",
    "unknown_tool": "{param} 指定的 {} 不在 tools 中。",
    "must_be": "{param} 必须是{}。",
    "wrong_type": "{} 必须是{}。",
    "not_a_choice": "{param} 必须是 {} 之一。",
    "unknown_role": "{param} 必须是 {} 之一，而不是 {}。",
    "float_range": "{param} 必须是 {} 到 {} 之间的数，而不是 {}。",
    "int_range": "{param} 必须是 {} 到 {} 之间的整数，而不是 {}。",
    "too_low": "{param} 必须是不小于 {} 的整数，而不是 {}。",
    "not_strings": "{param} 必须是字符串或字符串列表。",
    "not_token_ids": "{param} 必须是 token id 列表。",
    "not_a_prompt": "{param} 必须是字符串、token id 列表或二者的列表。",
    "no_messages": "{param} 必须是非空的消息列表。",
    "not_a_message": "{param} 必须是含 role 和 content 的对象。",
    "not_content": "{param} 必须是文本或文本片段列表。",
    "not_encodable": "{param} 必须是完整的 Unicode 字符和有限的数字。",
}
_TYPES = {"str": "字符串", "list": "列表", "dict": "对象", "int": "整数", "bool": " true 或 false"}


def translate(error: RequestError) -> str:
    """Returns an error's message and fix in Chinese."""
    text = TEXTS.get(error.subcode or error.code or "")
    if text is None or text.count("{}") != len(error.values):  # A load may fail with a request's code, and no values.
        summary = f"参数 {error.param} 无效：" if error.param else "请求无效："
        return summary + str(error)
    return text.format(*map(_translate_value, error.values), param=error.param)


def _translate_value(value: Any) -> Any:
    """Returns one of an error's values as it is, unless it is a list, which names the types that a field may have."""
    return "或".join(_TYPES[kind] for kind in value) if isinstance(value, list) else value
