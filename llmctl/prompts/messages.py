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
IMAGE = f"<image {secrets.token_hex(16)}>"  # Stands for one in a parsed message. No text can hold it by chance.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
THINKING_SWITCHES = ("enable_thinking", "open_thinking", "thinking")  # One switch, as different templates name it.
_TEMPLATE_ARGS: dict[str, type] = dict.fromkeys(THINKING_SWITCHES, bool) | {"reasoning_effort": str, "date_string": str}
# A request may set any variable but those that llmctl gives a template, and the sandbox's functions.
_RESERVED = re.compile(
    r"_.*|.*_token|messages|(xml_)?tools|documents|add_generation_prompt|usual_start|token_cut|self|loop"
    r"|chat_template|tokenize|continue_final_message|raise_exception|strftime_now|namespace|dict|range"
)
_BROKEN_ARGUMENTS = "raw_arguments"


@dataclass(frozen=True)
class Tools:
    """What the model is shown, and what it may or must call."""

    shown: list[dict[str, Any]]
    callable: dict[str, dict[str, Any]]  # Each name's JSON schema.
    required: bool = False
    parallel: bool = False
    barred: frozenset[str] = frozenset()  # Offered, but not allowed. A call of one stays text.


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
    def begun(self) -> Message | None:
        """The last message, if it is the start of the answer."""
        return self.messages[-1] if self.messages and self.messages[-1].get("prefix") else None


def read_chat(request: Request) -> Chat:
    """Parse a request, unless it has been parsed already. Raises RequestError."""
    if isinstance(request, Chat):
        return request
    toolset, arguments = _tools(request), _template_args(request.template_args)
    switches = [switch for switch in (request.thinking, *map(arguments.get, THINKING_SWITCHES)) if switch is not None]
    given = {field.name: getattr(request, field.name) for field in fields(Request)}
    given |= {"template_args": arguments, "thinking": any(switches) if switches else None}
    images: list[Image] = []
    if request.messages is not None:
        given["messages"] = read_messages(request.messages, images)
    chat = Chat(**given, toolset=toolset, images=tuple(image.loaded() for image in images))
    if chat.begun and (chat.is_constrained or chat.choices or chat.reference is not None or "tool_calls" in chat.begun):
        _refuse("messages", "cannot continue an answer that has calls, or is held to a form", subcode="cannot_continue")
    if chat.regex is not None and chat.schema is not None:
        _refuse("regex", "cannot be used with a schema", subcode="choices_clash", values=["schema"])
    return chat


def read_messages(messages: Any, images: list[Image] | None = None) -> list[Message]:
    """Fresh messages with text content, known roles, arguments as objects, and a name on each tool result.

    Their images are added to `images`.
    """
    images = [] if images is None else images
    if not isinstance(messages, list) or not messages:
        raise invalid("messages", "a list with at least one message", subcode="no_messages")
    clean = [_message(message, f"messages[{index}]", images) for index, message in enumerate(messages)]
    # Mistral and DeepSeek call it prefix, and Kimi partial. Clients leave the mark on answers that have since ended.
    if clean[-1]["role"] == "assistant" and True in (messages[-1].get("prefix"), messages[-1].get("partial")):
        clean[-1]["prefix"] = True
    pending: list[dict[str, Any]] = []
    for message in clean:
        if "tool_calls" in message:
            pending = list(message["tool_calls"])
        elif message["role"] == "tool" and pending:
            call = next((call for call in pending if call["id"] == message.get("tool_call_id")), pending[0])
            pending.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
    return clean


def _tools(request: Request) -> Tools:
    if request.tools is not None and not isinstance(request.tools, list):
        raise wrong_type("tools", list)
    shown = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(request.tools or [])]
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in shown}
    if len(schemas) < len(shown):
        _refuse("tools", "must each have a different name")
    choice = request.tool_choice
    if choice == "none":
        return Tools([], {})
    if shown and request.messages is None:
        _refuse("tools", "need messages: a raw prompt has no template to show them")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = _tools(_with_allowed_tools(request, choice.get("allowed_tools"), shown))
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
    """The others are not shown, since nothing holds a model that may call to the allowed ones."""
    if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
        raise invalid("tool_choice.allowed_tools", "an object with a mode and a list of tools")
    if allowed.get("mode") not in ("auto", "required"):
        raise invalid("tool_choice.allowed_tools.mode", "auto or required")
    by_name = {tool["function"]["name"]: tool for tool in shown}
    names = {_chosen_name(choice, by_name) for choice in allowed["tools"]}
    return replace(
        request, tools=[tool for name, tool in by_name.items() if name in names], tool_choice=allowed["mode"]
    )


def _chosen_name(choice: Any, known: Container[str]) -> str:
    function = choice.get("function") if isinstance(choice, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise invalid("tool_choice", '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}')
    if name not in known:
        name = f"{name!r:.80}"
        _refuse("tool_choice", f"names {name}, which is not among the tools", subcode="unknown_tool", values=[name])
    return name


def _refuse(where: str, fault: str, fix: str | None = None, **details: Any) -> NoReturn:
    raise RequestError(f"{where} {fault}.", fix, param=where, code="invalid_value", **details)


def _template_args(given: Any) -> dict[str, Any]:
    param = "chat_template_kwargs"
    if not isinstance(given or {}, dict):
        raise wrong_type(param, dict)
    arguments = {name: value for name, value in (given or {}).items() if value is not None}
    for name, value in arguments.items():
        if not isinstance(name, str) or _RESERVED.fullmatch(name):
            name = f"{name!r:.40}"
            _refuse(param, f"cannot set {name}, which is llmctl's own", subcode="reserved_key", values=[name])
        if not isinstance(value, _TEMPLATE_ARGS.get(name, object)):
            error = wrong_type(f"{param}.{name}", _TEMPLATE_ARGS[name])
            error.param = param
            raise error
    return arguments


def _message(message: Any, where: str, images: list[Image]) -> Message:
    if not isinstance(message, dict):
        raise invalid(where, "an object with a role and content", subcode="not_a_message")
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        known, role = ", ".join(ROLES), f"{role!r:.40}"
        raise invalid(f"{where}.role", f"one of {known}, not {role}", subcode="unknown_role", values=[known, role])
    if message.get("content") is None and role not in ("assistant", "tool"):
        _refuse(f"{where}.content", "is missing", subcode="missing_required_parameter")
    content = text_of(message.get("content"), f"{where}.content", images if role in ("user", "tool") else None)
    clean: Message = {"role": ROLES[role], "content": content}
    clean |= {key: message[key] for key in ("name", "tool_call_id") if isinstance(message.get(key), str)}
    if role == "user" and isinstance(message.get("alpaca"), dict):
        clean["alpaca"] = {key: str(message["alpaca"].get(key) or "") for key in ("instruction", "input")}
    if role == "assistant":
        thoughts = [message.get(key) for key in REASONING_KEYS]
        if thought := next((text for text in thoughts if text and isinstance(text, str)), None):
            clean |= {"reasoning_content": thought, "thinking": thought}
        if not clean["content"] and isinstance(message.get("refusal"), str):
            clean["content"] = message["refusal"]
        if calls := message.get("tool_calls") or (message.get("function_call") and [message["function_call"]]):
            if not isinstance(calls, list):
                raise wrong_type(f"{where}.tool_calls", list)
            clean["tool_calls"] = [_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    return clean


def text_of(content: Any, where: str = "content", images: list[Image] | None = None) -> str:
    """A message's content as text: its parts, joined by newlines. Images are added to `images`, or refused."""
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
            images.append(_image(part, f"{where}[{index}]"))
            pieces.append(IMAGE)
        else:
            gap = "\n" if pieces and pieces[-1] != IMAGE else ""
            pieces.append(gap + _part(part, f"{where}[{index}]"))
    return "".join(pieces)


def is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def image_part(image: Image) -> dict[str, Any]:
    return {"type": "image", "image": image}


def image_parts(messages: Any) -> Iterator[dict[str, Any]]:
    """Of messages that have not been parsed, and may be malformed."""
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            yield from filter(is_image, message["content"])


def has_images(messages: Any) -> bool:
    return any(image_parts(messages))


def with_image_urls(messages: list[Message]) -> list[Message]:
    """As JSON can hold them, for another machine. Raises RequestError for a file that cannot be read."""

    def inline(part: Any) -> Any:
        if is_image(part) and isinstance(part.get("image"), Image):
            detail = {"detail": "low"} if part["image"].is_low_detail else {}
            return {"type": "image_url", "image_url": {"url": part["image"].url()} | detail}
        return part

    return [m | {"content": [*map(inline, m["content"])]} if has_images([m]) else m for m in messages]


def _image(part: dict[str, Any], where: str) -> Image:
    source = part.get("image_url") or part.get("image") or part.get("url")
    if isinstance(source, Image):
        return source
    url, detail = (
        (source.get("url"), source.get("detail")) if isinstance(source, dict) else (source, part.get("detail"))
    )
    try:
        return replace(Image.from_url(url if isinstance(url, str) else ""), is_low_detail=detail == "low")
    except RequestError as error:
        error.param = where
        raise


def _part(part: Any, where: str) -> str:
    if isinstance(part, dict) and part.get("type") == "refusal":
        part = {"text": part.get("refusal")}
    if is_image(part):
        _refuse(where, "is an image, which only a user's or a tool's message may hold", subcode="misplaced_image")
    if isinstance(part, dict) and part.get("type", "text") not in TEXT_PARTS:
        kind = f"{part['type']!r:.40}"
        _refuse(
            where, f"is of type {kind}, and only text and images are supported", subcode="unknown_part", values=[kind]
        )
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        _refuse(where, "has no text")
    return text


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        _refuse(where, "must name a function")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _arguments(arguments)
    if not isinstance(arguments, dict):
        raise invalid(f"{where}.function.arguments", "a JSON object")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id") or where), "type": "function", "function": function}


def _arguments(text: str) -> dict[str, Any]:
    """A model once wrote this, so the client cannot mend it. Templates need an object, and get one that holds it."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {_BROKEN_ARGUMENTS: text}


def _tool(tool: Any, where: str) -> dict[str, Any]:
    """The order of keys is kept, because templates print it."""
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise invalid(where, 'an object of type "function"')
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise invalid(f"{where}.function", "an object with a name")
    function = {key: value for key, value in function.items() if value is not None}
    for key, kind, noun in (("description", str, "text"), ("parameters", dict, "a JSON schema object")):
        if not isinstance(function.get(key, kind()), kind):
            raise invalid(f"{where}.function.{key}", noun)
    return tool | {"function": function}
