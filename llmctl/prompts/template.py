"""A chat template and its traps. Probes with marker strings show what it loses; messages are reshaped to suit it."""

import json
import logging
import re
from functools import cached_property
from typing import Any

import xxhash

from llmctl.engine.request import Message, Request
from llmctl.errors import RequestError
from llmctl.plan import PromptSpec
from llmctl.prompts import jinja
from llmctl.prompts.messages import read_messages, read_tools

logger = logging.getLogger(__name__)

_SWITCHES = ("enable_thinking", "open_thinking", "thinking")  # One switch, as different templates name it.
# What a request may pass. A template's other variables include its special tokens and the messages themselves.
_ARGUMENTS: dict[str, type] = dict.fromkeys(_SWITCHES, bool) | {"reasoning_effort": str, "date_string": str}
_OTHER_TEMPLATE = "Use a template that has them, such as --template chatml."


class ChatTemplate:
    def __init__(self, spec: PromptSpec, variables: dict[str, Any]) -> None:
        self.spec = spec
        self.source = spec.template or ""
        self._variables = variables

    def render(self, request: Request, answer: str | None = None) -> str:
        """The prompt; or, given an answer, the whole conversation as a trainer would see it."""
        messages = self._with_system(read_messages(request.messages))
        tools = read_tools(request).shown
        if tools and not self._shows_tools:
            raise RequestError("This model's chat template has no place for tools.", _OTHER_TEMPLATE, param="tools")
        messages = self._fit_calls(self._fit_system(messages))
        ending = [] if answer is None else [{"role": "assistant", "content": answer}]
        variables = self._variables | self._arguments(request)
        try:
            return jinja.render(self.source, messages + ending, variables | self._tools(tools), answer is None)
        except jinja.TemplateFailed as error:
            # Strict templates want alternating roles, and every field of a tool.
            variables |= self._tools([_filled(tool) for tool in tools])
            if text := jinja.attempt(self.source, _alternating(messages) + ending, variables, answer is None):
                return text
            message = f"The chat template refused these messages: {str(error).rstrip('.')}."
            raise RequestError(message, param="messages", code="template_error") from error

    def thinking(self, request: Request) -> bool | None:
        """The switch, however the request or the trainer set it."""
        given = _check_arguments(request.template_args)
        said = [given[name] for name in _SWITCHES if name in given]
        said += [] if request.thinking is None else [request.thinking]
        if said:
            return any(said)
        if request.schema is not None or request.tool_choice not in (None, "auto", "none"):
            return False  # A grammar leaves no room for thought that nobody asked for.
        return self.spec.template_args.get("enable_thinking")

    @cached_property
    def turn_end(self) -> str | None:
        return jinja.turn_end(self.source, self._variables)

    def _arguments(self, request: Request) -> dict[str, Any]:
        thinking = self.thinking(request)
        switches = {} if thinking is None else dict.fromkeys(_SWITCHES, thinking)
        return self.spec.template_args | _check_arguments(request.template_args) | switches

    def _tools(self, tools: list[dict[str, Any]]) -> dict[str, Any]:
        """An empty list changes some prompts. SmolLM3 has its own name for the variable."""
        return {"tools": tools, "xml_tools": tools} if tools else {}

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if self.spec.strip_system:
            kept = [message for message in messages if message["role"] != "system"]
            if len(kept) < len(messages):
                logger.info("Removed %d system message(s).", len(messages) - len(kept))
            if not kept:
                raise RequestError("No message is left once system messages are removed.", param="messages")
            messages = kept
        if self.spec.system is not None and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.spec.system}, *messages]
        return messages

    def _fit_system(self, messages: list[Message]) -> list[Message]:
        """System text that the template would lose or refuse goes into a user's turn."""
        if not any(message["role"] == "system" for message in messages):
            return messages
        if any(message["role"] == "system" for message in messages[1:]) and not self._keeps_later_system:
            count = next((n for n, message in enumerate(messages) if message["role"] != "system"), len(messages))
            messages = _alternating(messages[:count]) + _fold_system(messages[count:])
        if not self._keeps_system:
            return _fold_system(messages)
        if messages[0]["role"] == "system" and messages[-1]["role"] != "user" and not self._keeps_system_to_the_end:
            last = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=1)
            return messages[1:last] + _fold_system([messages[0], *messages[last:]])
        return messages

    def _fit_calls(self, messages: list[Message]) -> list[Message]:
        if not any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            return messages
        if self._call_style is None:
            message = "This model's chat template has no place for tool calls and their results."
            raise RequestError(message, _OTHER_TEMPLATE, param="messages")
        if not self._keeps_text_beside_calls:
            messages = self._text_before_calls(messages)
        if not self._keeps_parallel_calls:
            messages = _one_call_a_turn(messages)
        return [_styled(message, self._call_style) for message in messages]

    def _text_before_calls(self, messages: list[Message]) -> list[Message]:
        """What the assistant said beside a call becomes a turn of its own, where the template allows two in a row."""
        retold = []
        for message in messages:
            if "tool_calls" in message and message["content"]:
                if self._keeps([_USER, _ANSWER, _ANSWER, _USER], "PROBE-ANSWER"):
                    retold.append({"role": "assistant", "content": message["content"]})
                else:
                    logger.warning("The chat template has no place for text beside a tool call, so it is left out.")
                message = message | {"content": ""}
            retold.append(message)
        return retold

    def _keeps(self, messages: list[Message], *markers: str, tools: bool = False) -> bool:
        text = jinja.attempt(self.source, messages, self._variables | self._tools([_PROBE_TOOL] if tools else []))
        return all(marker in text for marker in markers)

    @cached_property
    def _keeps_system(self) -> bool:
        return self._keeps([_SYSTEM, _USER], "PROBE-SYSTEM")

    @cached_property
    def _keeps_system_to_the_end(self) -> bool:
        return self._keeps([_SYSTEM, _USER, _ANSWER], "PROBE-SYSTEM")

    @cached_property
    def _keeps_later_system(self) -> bool:
        later = {"role": "system", "content": "PROBE-LATER"}
        return self._keeps([_SYSTEM, _USER, _ANSWER, later, _USER], "PROBE-SYSTEM", "PROBE-LATER")

    @cached_property
    def _shows_tools(self) -> bool:
        return self._keeps([_USER], "probe_tool", tools=True)

    @cached_property
    def _call_style(self) -> str | None:
        return next((style for style in ("object", "text") if self._keeps_calls(style, 1)), None)

    @cached_property
    def _keeps_parallel_calls(self) -> bool:
        return self._keeps_calls(self._call_style or "object", 2)

    @cached_property
    def _keeps_text_beside_calls(self) -> bool:
        return self._keeps_calls(self._call_style or "object", 1, "PROBE-ANSWER")

    def _keeps_calls(self, style: str, count: int, text: str = "") -> bool:
        calls = [{"name": "probe_tool", "arguments": {"key": f"PROBE-CALL{n}"}} for n in range(count)]
        results = [{"role": "tool", "content": f"PROBE-RESULT{n}"} for n in range(count)]
        chat = read_messages([_USER, {"role": "assistant", "content": text, "tool_calls": calls}, *results])
        markers = [f"PROBE-{kind}{n}" for kind in ("CALL", "RESULT") for n in range(count)]
        return self._keeps([_styled(message, style) for message in chat], *markers, text, tools=True)


def _check_arguments(given: Any) -> dict[str, Any]:
    param = "chat_template_kwargs"
    if not isinstance(given or {}, dict):
        raise RequestError(f"{param} must be an object.", param=param, code="invalid_value")
    arguments = {name: value for name, value in (given or {}).items() if value is not None}
    for name, value in arguments.items():
        if name not in _ARGUMENTS:
            fix = f"It takes {', '.join(_ARGUMENTS)}."
            raise RequestError(f"{param} does not take {name!r:.40}.", fix, param=param, code="invalid_value")
        if not isinstance(value, _ARGUMENTS[name]):
            noun = "text" if _ARGUMENTS[name] is str else "true or false"
            raise RequestError(f"{param}.{name} must be {noun}.", param=param, code="invalid_value")
    return arguments


def _joined(first: Message, second: Message, role: str) -> Message:
    return {"role": role, "content": "\n\n".join(filter(None, (first["content"], second["content"])))}


def _alternating(messages: list[Message]) -> list[Message]:
    """Neighbours of one role become one turn."""
    merged: list[Message] = []
    for message in messages:
        role = message["role"]
        if merged and merged[-1]["role"] == role != "tool" and "tool_calls" not in merged[-1]:
            merged[-1] = message | _joined(merged[-1], message, role)
        else:
            merged.append(message)
    return merged


def _fold_system(messages: list[Message]) -> list[Message]:
    """Each system message joins the turn of the user or tool next to it, or becomes a user's turn."""
    folded: list[Message] = []
    for message in messages:
        before = folded[-1]["role"] if folded else None
        if (before, message["role"]) in (("system", "user"), ("user", "system")):
            folded[-1] = _joined(folded[-1], message, "user")
        elif message["role"] == "system" and before in ("tool", "system"):
            folded[-1] = folded[-1] | _joined(folded[-1], message, folded[-1]["role"])
        else:
            folded.append(message)
    return [message | {"role": "user"} if message["role"] == "system" else message for message in folded]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Parallel calls, retold as one call and its result after another."""
    retold: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            retold += waiting.values()
            waiting = {}
        if len(calls := message.get("tool_calls", ())) > 1:
            for call in calls:
                waiting[call["id"]] = message | {"tool_calls": [call], "content": "" if waiting else message["content"]}
            continue
        if message.get("tool_call_id") in waiting:
            retold.append(waiting.pop(message["tool_call_id"]))
        retold.append(message)
    return retold + list(waiting.values())


def _styled(message: Message, style: str) -> Message:
    """Most templates want arguments as an object; DeepSeek's wants JSON text, and no content beside it."""
    if message["role"] == "tool":
        return {"name": ""} | message | {"tool_call_id": _short_id(message.get("tool_call_id", ""))}
    if "tool_calls" not in message:
        return message
    calls = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
    if style == "object":
        return message | {"tool_calls": calls}
    for call in calls:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        call["function"] = call["function"] | {"arguments": arguments}
    return message | {"tool_calls": calls, "content": None}


def _short_id(call_id: str) -> str:
    """Mistral's templates take nine letters and digits, and nothing else."""
    return (
        call_id if re.fullmatch(r"[A-Za-z0-9]{9}", call_id) else xxhash.xxh3_64_hexdigest(ascii(call_id).encode())[:9]
    )


def _filled(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    return tool | {"function": function | {"description": function.get("description", ""), "parameters": parameters}}


_SYSTEM = {"role": "system", "content": "PROBE-SYSTEM"}
_USER = {"role": "user", "content": "PROBE-USER"}
_ANSWER = {"role": "assistant", "content": "PROBE-ANSWER"}
_PROBE_KEY = {"key": {"type": "string", "description": "A key."}}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": _PROBE_KEY, "required": ["key"]},
    },
}
