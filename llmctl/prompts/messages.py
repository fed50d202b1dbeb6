"""The one message normaliser: checks a request's messages and tools, and gives them the shape that templates expect.

Protocols and files only map their own shapes onto OpenAI's; what a role or a list of parts means is decided here.
"""

import json
import re
import secrets
from collections.abc import Container, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn

from llmctl.core import limits
from llmctl.core.errors import RequestError, invalid, wrong_type
from llmctl.core.request import Message, Request
from llmctl.files.images import Image, bad_image

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE = f"<image {secrets.token_hex(16)}>"  # Stands for an image in a parsed message. No text holds it by chance.
TEMPLATE_REASONING_KEYS = ("reasoning_content", "thinking")  # The keys under which templates look for a thought.
REASONING_KEYS = (*TEMPLATE_REASONING_KEYS, "reasoning")  # The keys under which a message may bring one.
THINKING_SWITCHES = ("enable_thinking", "open_thinking", "thinking")  # One switch, as different templates name it.
_TEMPLATE_ARG_TYPES: dict[str, type] = dict.fromkeys(THINKING_SWITCHES, bool) | {
    "reasoning_effort": str,
    "date_string": str,
}
# A request may set any variable but those that llmctl gives a template, and the sandbox's functions.
_RESERVED = re.compile(
    r"_.*|.*_token|messages|(xml_)?tools|documents|add_generation_prompt|usual_start|token_cut|self|loop"
    r"|chat_template|tokenize|continue_final_message|raise_exception|strftime_now|namespace|dict|range"
)
_BROKEN_ARGUMENTS_KEY = "raw_arguments"


@dataclass(frozen=True)
class Tools:
    """The tools that the model is shown, and those that it may or must call."""

    shown: list[dict[str, Any]]
    callable: dict[str, dict[str, Any]]  # The JSON schema of each callable tool's parameters, by the tool's name.
    required: bool = False  # The answer must be a call.
    parallel: bool = False  # An answer may hold several calls.
    barred: frozenset[str] = frozenset()  # Tools that the request lists but does not allow. A call of one stays text.


@dataclass(frozen=True, kw_only=True)
class Chat(Request):
    """A request that has been parsed: `messages` are normalised, and `thinking` is the switch however it was set."""

    toolset: Tools
    images: tuple[Image, ...] = ()  # One for each IMAGE in the messages.

    @property
    def is_constrained(self) -> bool:
        """Whether a grammar holds the answer to a schema, a pattern or a tool call."""
        return self.schema is not None or self.regex is not None or self.toolset.required

    @property
    def begun_answer(self) -> Message | None:
        """The last message, if it is the start of an answer that the model is to continue."""
        return self.messages[-1] if self.messages and self.messages[-1].get("prefix") else None


def read_chat(request: Request) -> Chat:
    """Parses a request, unless it has been parsed already. Raises RequestError."""
    if isinstance(request, Chat):
        return request
    toolset = _read_tools(request)
    arguments = _read_template_args(request.template_args)
    values = {field.name: getattr(request, field.name) for field in fields(Request)}
    values |= {"template_args": arguments, "thinking": _thinking_switch(request, arguments)}
    images: list[Image] = []
    if request.messages is not None:
        values["messages"] = read_messages(request.messages, images)
    chat = Chat(**values, toolset=toolset, images=tuple(image.loaded() for image in images))
    has_fixed_form = chat.is_constrained or chat.choices or chat.reference is not None
    if chat.begun_answer and (has_fixed_form or "tool_calls" in chat.begun_answer):
        _refuse("messages", "cannot continue an answer that has calls, or is held to a form", subcode="cannot_continue")
    if chat.regex is not None and chat.schema is not None:
        _refuse("regex", "cannot be used with a schema", subcode="choices_clash", values=["schema"])
    return chat


def _thinking_switch(request: Request, template_args: dict[str, Any]) -> bool | None:
    """Returns whether any spelling of the switch turns thinking on, or None if the request sets none of them."""
    spellings = [request.thinking, *(template_args.get(name) for name in THINKING_SWITCHES)]
    switches = [switch for switch in spellings if switch is not None]
    return any(switches) if switches else None


def read_messages(messages: Any, images: list[Image] | None = None) -> list[Message]:
    """Returns new messages with text content, known roles, arguments as objects, and a name on each tool's result.

    Each image is added to `images`, and leaves an IMAGE mark in the text. Raises RequestError.
    """
    images = [] if images is None else images
    if not isinstance(messages, list) or not messages:
        raise invalid("messages", "a list with at least one message", subcode="no_messages")
    clean = [_read_message(message, f"messages[{index}]", images) for index, message in enumerate(messages)]
    # Mistral and DeepSeek mark a begun answer as `prefix`, and Kimi as `partial`. Only the last message counts, since
    # clients leave the mark on answers that have since ended.
    if clean[-1]["role"] == "assistant" and True in (messages[-1].get("prefix"), messages[-1].get("partial")):
        clean[-1]["prefix"] = True
    _link_results_to_calls(clean)
    return clean


def _link_results_to_calls(messages: list[Message]) -> None:
    """Gives each tool's result any id or name that it lacks, from the call with its id or else the first open call."""
    pending: list[dict[str, Any]] = []
    for message in messages:
        if "tool_calls" in message:
            pending = list(message["tool_calls"])
        elif message["role"] == "tool" and pending:
            call = next((call for call in pending if call["id"] == message.get("tool_call_id")), pending[0])
            pending.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _read_tools(request: Request) -> Tools:
    """Checks a request's `tools` and `tool_choice`, and returns what they allow together."""
    if request.tools is not None and not isinstance(request.tools, list):
        raise wrong_type("tools", list)
    shown = [_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(request.tools or [])]
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in shown}
    if len(schemas) < len(shown):
        _refuse("tools", "must each have a different name")
    choice = request.tool_choice
    if choice == "none":
        return Tools([], {})
    if shown and request.messages is None:
        _refuse("tools", "need messages: a raw prompt has no template to show them")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = _read_tools(_with_allowed_tools(request, choice.get("allowed_tools"), shown))
        return replace(allowed, barred=frozenset(schemas.keys() - allowed.callable.keys()))
    if choice in (None, "auto"):
        return Tools(shown, schemas, parallel=request.parallel_tool_calls)
    if choice == "required":
        if not shown:
            _refuse("tool_choice", "needs tools", subcode="needs_tools")
        return Tools(shown, schemas, required=True, parallel=request.parallel_tool_calls)
    name = _chosen_name(choice, schemas)
    return Tools(shown, {name: schemas[name]}, required=True)


def _with_allowed_tools(request: Request, allowed: Any, shown: list[dict[str, Any]]) -> Request:
    """Returns the request with only the tools that an `allowed_tools` choice lists, and its mode as the choice.

    The other tools are not shown, since in the mode "auto" no grammar keeps the model from calling them.
    """
    if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
        raise invalid("tool_choice.allowed_tools", "an object with a mode and a list of tools")
    if allowed.get("mode") not in ("auto", "required"):
        raise invalid("tool_choice.allowed_tools.mode", "auto or required")
    by_name = {tool["function"]["name"]: tool for tool in shown}
    names = {_chosen_name(choice, by_name) for choice in allowed["tools"]}
    tools = [tool for name, tool in by_name.items() if name in names]
    return replace(request, tools=tools, tool_choice=allowed["mode"])


def _chosen_name(choice: Any, known: Container[str]) -> str:
    """Returns the name of the tool that a choice demands, which must be one of the `known` names."""
    function = choice.get("function") if isinstance(choice, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str):
        raise invalid("tool_choice", '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}')
    if name not in known:
        quoted = f"{name!r:.80}"
        _refuse("tool_choice", f"names {quoted}, which is not among the tools", subcode="unknown_tool", values=[quoted])
    return name


def _refuse(where: str, fault: str, fix: str | None = None, **details: Any) -> NoReturn:
    raise RequestError(f"{where} {fault}.", fix, param=where, code="invalid_value", **details)


def _read_template_args(given: Any) -> dict[str, Any]:
    """Checks the variables that a request gives the template, and returns those that are not null."""
    param = "chat_template_kwargs"
    if not isinstance(given or {}, dict):
        raise wrong_type(param, dict)
    arguments = {name: value for name, value in (given or {}).items() if value is not None}
    for name, value in arguments.items():
        if not isinstance(name, str) or _RESERVED.fullmatch(name):
            name = f"{name!r:.40}"
            _refuse(param, f"cannot set {name}, which is llmctl's own", subcode="reserved_key", values=[name])
        if not isinstance(value, _TEMPLATE_ARG_TYPES.get(name, object)):
            error = wrong_type(f"{param}.{name}", _TEMPLATE_ARG_TYPES[name])
            error.param = param
            raise error
    return arguments


def _read_message(message: Any, where: str, images: list[Image]) -> Message:
    """Returns a checked copy of one message. `where` is its path in the request, for errors."""
    if not isinstance(message, dict):
        raise invalid(where, "an object with a role and content", subcode="not_a_message")
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        known = ", ".join(ROLES)
        quoted = f"{role!r:.40}"
        raise invalid(f"{where}.role", f"one of {known}, not {quoted}", subcode="unknown_role", values=[known, quoted])
    if message.get("content") is None and role not in ("assistant", "tool"):
        _refuse(f"{where}.content", "is missing", subcode="missing_required_parameter")
    content = text_of(message.get("content"), f"{where}.content", images if role in ("user", "tool") else None)
    clean: Message = {"role": ROLES[role], "content": content}
    clean |= {key: message[key] for key in ("name", "tool_call_id") if isinstance(message.get(key), str)}
    if role == "user" and isinstance(message.get("alpaca"), dict):
        clean["alpaca"] = {key: str(message["alpaca"].get(key) or "") for key in ("instruction", "input")}
    if role == "assistant":
        if not content and isinstance(message.get("refusal"), str):
            clean["content"] = message["refusal"]
        if thought := _thought_of(message):
            clean |= dict.fromkeys(TEMPLATE_REASONING_KEYS, thought)
        if calls := _read_calls(message, f"{where}.tool_calls"):
            clean["tool_calls"] = calls
    return clean


def _thought_of(message: Message) -> str | None:
    thoughts = (message.get(key) for key in REASONING_KEYS)
    return next((thought for thought in thoughts if thought and isinstance(thought, str)), None)


def _read_calls(message: Message, where: str) -> list[dict[str, Any]]:
    """Returns an assistant's calls, from its `tool_calls` or else from OpenAI's older `function_call`."""
    calls = message.get("tool_calls") or []
    if not calls and message.get("function_call"):
        calls = [message["function_call"]]
    if not isinstance(calls, list):
        raise wrong_type(where, list)
    return [_read_call(call, f"{where}[{index}]") for index, call in enumerate(calls)]


def text_of(content: Any, where: str = "content", images: list[Image] | None = None) -> str:
    """Returns a message's content as one text, with a newline between text parts and an IMAGE mark for each image.

    The images are added to `images`. If that is None, they are refused.
    """
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise invalid(where, "text, or a list of text parts", subcode="not_content")
    pieces: list[str] = []
    for index, part in enumerate(content):
        if is_image(part) and images is not None:
            if len(images) == limits.IMAGES:
                message = f"A request takes at most {limits.IMAGES} images."
                raise bad_image(message, subcode="too_many_images", values=[limits.IMAGES])
            images.append(_read_image(part, f"{where}[{index}]"))
            pieces.append(IMAGE)
        else:
            gap = "\n" if pieces and pieces[-1] != IMAGE else ""
            pieces.append(gap + _text_of_part(part, f"{where}[{index}]"))
    return "".join(pieces)


def is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def image_part(image: Image) -> dict[str, Any]:
    return {"type": "image", "image": image}


def image_parts(messages: Any) -> Iterator[dict[str, Any]]:
    """Yields the image parts of messages that have not been parsed, and so may be malformed."""
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            yield from filter(is_image, message["content"])


def has_images(messages: Any) -> bool:
    return any(image_parts(messages))


def with_image_urls(messages: list[Message]) -> list[Message]:
    """Returns the messages with each Image as a data URL, so that JSON can carry them to another machine.

    Raises RequestError for a file that cannot be read.
    """
    return [_message_with_urls(message) if has_images([message]) else message for message in messages]


def _message_with_urls(message: Message) -> Message:
    parts = []
    for part in message["content"]:
        if is_image(part) and isinstance(part.get("image"), Image):
            detail = {"detail": "low"} if part["image"].is_low_detail else {}
            part = {"type": "image_url", "image_url": {"url": part["image"].url()} | detail}
        parts.append(part)
    return message | {"content": parts}


def _read_image(part: dict[str, Any], where: str) -> Image:
    """Returns the image in a part, which holds an Image, a data URL, or an object with a `url` and a `detail`."""
    source = part.get("image_url") or part.get("image") or part.get("url")
    if isinstance(source, Image):
        return source
    if not isinstance(source, dict):
        source = {"url": source, "detail": part.get("detail")}
    url = source.get("url")
    try:
        image = Image.from_url(url if isinstance(url, str) else "")
    except RequestError as error:
        error.param = where
        raise
    return replace(image, is_low_detail=source.get("detail") == "low")


def _text_of_part(part: Any, where: str) -> str:
    if isinstance(part, dict) and part.get("type") == "refusal":
        part = {"text": part.get("refusal")}
    if is_image(part):
        _refuse(where, "is an image, which only a user's or a tool's message may hold", subcode="misplaced_image")
    if isinstance(part, dict) and part.get("type", "text") not in TEXT_PARTS:
        kind = f"{part['type']!r:.40}"
        fault = f"is of type {kind}, and only text and images are supported"
        _refuse(where, fault, subcode="unknown_part", values=[kind])
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        _refuse(where, "has no text")
    return text


def _read_call(call: Any, where: str) -> dict[str, Any]:
    """Returns a call in OpenAI's shape, with its arguments as an object. A call with no id gets its path as one."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        _refuse(where, "must name a function")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments)
    if not isinstance(arguments, dict):
        raise invalid(f"{where}.function.arguments", "a JSON object")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id") or where), "type": "function", "function": function}


def _parse_arguments(text: str) -> dict[str, Any]:
    """Returns a call's arguments as the object that templates need.

    Text that is not a JSON object is wrapped in one and not refused: a model wrote it, so the client cannot mend it.
    """
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {_BROKEN_ARGUMENTS_KEY: text}


def _read_tool(tool: Any, where: str) -> dict[str, Any]:
    """Returns a checked tool without its null fields. The order of keys is kept, because templates print them."""
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise invalid(where, 'an object of type "function"')
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise invalid(f"{where}.function", "an object with a name")
    function = {key: value for key, value in function.items() if value is not None}
    for key, kind, noun in (("description", str, "text"), ("parameters", dict, "a JSON schema object")):
        if key in function and not isinstance(function[key], kind):
            raise invalid(f"{where}.function.{key}", noun)
    return tool | {"function": function}
