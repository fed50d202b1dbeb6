"""Turns conversations, as trainers store them, into OpenAI's messages."""

import ast
import json
import re
import warnings
from dataclasses import dataclass
from typing import Any

from llmctl.core import limits
from llmctl.core.errors import RequestError
from llmctl.core.events import ToolCall
from llmctl.core.request import Message
from llmctl.data.records import checked, parse_json
from llmctl.prompts import messages as normaliser

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "chatgpt": "assistant"}
_ROLES |= {"observation": "tool", "tool_response": "tool", "function": "tool"} | normaliser.ROLES
_CALL_ROLES = ("function_call", "tool_call")
_KEPT_KEYS = ("name", "tool_calls", "tool_call_id", *normaliser.REASONING_KEYS)
# The keys of an exchange that is kept as one object, as Firefly and XTuner keep them.
_ASKING = ("human", "user", "question", "input", "prompt", "query", "instruction")
_ANSWERING = ("assistant", "gpt", "bot", "answer", "output", "response")
_STRUCTURE_START = re.compile(r"""\s*(\[\s*[\[\]{("']|\{\s*["'}])""")
# NumPy writes no commas between the items of an array, and Python would join two such strings into one.
_ARRAY_GAP = re.compile(r"""(?:'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[}\]])(?P<item>\s+(?=['"{\[]))?""")


@dataclass(frozen=True)
class Answer:
    """The reference answer that a row expects: a text, calls of tools, or both."""

    text: str | None = None
    calls: tuple[dict[str, Any], ...] = ()  # Each has a "name" and "arguments".

    @property
    def shown(self) -> str | None:
        """The answer as text, with each call as a line of JSON."""
        if not self.calls:
            return self.text
        return "\n".join(filter(None, [self.text, *(json.dumps(call, ensure_ascii=False) for call in self.calls)]))


NO_ANSWER = Answer()


def bad_row(message: str, fix: str | None = None) -> RequestError:
    return RequestError(message, fix, code="invalid_row")


def is_structured(value: Any) -> bool:
    """Returns whether a value is a list or an object, or text that starts like one. "[urgent] Call back" does not."""
    return isinstance(value, list | dict) or (isinstance(value, str) and bool(_STRUCTURE_START.match(value)))


def structured(value: Any, name: str) -> Any:
    """Returns the list or object that a table, like many data sets, keeps as text. Raises RequestError."""
    if not isinstance(value, str):
        return value
    try:
        record = checked(0, {name: _parse_cell(value)})
    except ValueError:
        raise bad_row(f'"{name}" is not valid JSON.') from None
    if record.fault:
        raise bad_row(record.fault)
    return record.fields[name]


def parsed_cell(value: Any) -> Any:
    """Returns the list or object that a text spells, and any other value as it is."""
    if not is_structured(value):
        return value
    try:
        return structured(value, "cell")
    except RequestError:
        return value


def as_text(value: Any) -> str:
    """Returns text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def text_of(content: Any, name: str) -> str:
    """Returns a message's content, or a number, as text. Raises RequestError."""
    if isinstance(content, int | float):
        return json.dumps(content)
    try:
        return normaliser.text_of(content, name)
    except RequestError as error:
        raise bad_row(error.message) from None


def content_of(content: Any, name: str) -> Any:
    """Returns a message's content as text, unless it has an image among its parts, which are then left as they are."""
    return content if isinstance(content, list) and any(map(normaliser.is_image, content)) else text_of(content, name)


def messages_of(turns: Any, name: str) -> list[Message]:
    """Reads a list of OpenAI's messages or of ShareGPT's turns. Raises RequestError."""
    turns = structured(turns, name)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise bad_row(f'"{name}" must be a list of messages, each with a "role" and a "content".')
    return [_message(turn, name) for turn in turns]


def conversation_of(turns: Any, name: str) -> list[Message]:
    """Reads messages, ShareGPT's turns, or pairs of a question and its answer."""
    turns = structured(turns, name)
    if isinstance(turns, list):
        # In the validation rows that ms-swift saves, each message is JSON text.
        turns = [structured(turn, name) if isinstance(turn, str) and turn.startswith("{") else turn for turn in turns]
        turns = [message for turn in turns for message in _unpaired(turn)]
    return messages_of(turns, name)


def is_conversation(value: Any) -> bool:
    """Returns whether a value is a list of messages or of ShareGPT's turns."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def tools_of(tools: Any) -> list[dict[str, Any]] | None:
    """Returns a row's tools in OpenAI's shape. LLaMA-Factory and others keep bare functions."""
    tools = structured(tools, "tools")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise bad_row('"tools" must be a list of functions.')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def split_answer(messages: list[Message]) -> tuple[list[Message], Answer]:
    """Returns the messages before the assistant's closing turns, and the answer that those turns hold.

    There may be several such turns, since ms-swift gives each call its own.
    """
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    try:
        closing = normaliser.read_messages(messages[end:]) if messages[end:] else []
    except RequestError as error:
        raise bad_row(f"In the closing turn, {error.message}") from None
    calls = tuple(call["function"] for message in closing for call in message.get("tool_calls", ()))
    text = "\n".join(message["content"] for message in closing if message["content"])
    return messages[:end], Answer(text or None, calls)


def _parse_cell(text: str) -> Any:
    """Parses JSON, or the Python spelling that pandas and `datasets` write into a CSV. Raises ValueError."""
    try:
        return parse_json(text)
    except ValueError:
        if len(text) > limits.PYTHON_CELL_CHARS:
            raise
    text = _ARRAY_GAP.sub(lambda found: found[0] + "," if found["item"] else found[0], text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes.
            return parse_json(json.dumps(ast.literal_eval(text)))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(str(error)) from error


def _unpaired(turn: Any) -> list[Any]:
    """Returns the messages of an exchange that is stored as a pair, and any other turn by itself."""
    if isinstance(turn, list) and len(turn) == 2:
        return [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    if not isinstance(turn, dict) or turn.get("role") or turn.get("from"):
        return [turn]
    texts = {key.lower(): value for key, value in turn.items() if value not in (None, "")}
    questions = [texts[key] for key in reversed(_ASKING) if key in texts]  # So an instruction is before its input.
    if not questions:
        return [turn]
    question = questions[0] if len(questions) == 1 else "\n".join(map(as_text, questions))
    answer = next((texts[key] for key in _ANSWERING if key in texts), None)
    contents = {"system": texts.get("system"), "user": question, "assistant": answer}
    return [{"role": role, "content": content} for role, content in contents.items() if content is not None]


def _message(turn: dict[str, Any], name: str) -> Message:
    if not turn.get("role") and not turn.get("from"):
        keys = ", ".join(f"{key!r:.40}" for key in list(turn)[:6]) or "none"
        raise bad_row(
            f'"{name}" has a message with no role; its keys are {keys}.', 'Give each a "role" and a "content".'
        )
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    content = turn.get("content", turn.get("value"))
    if role in _CALL_ROLES:
        calls = structured(content, role)
        calls = calls if isinstance(calls, list) else [calls]
        tool_calls = [_tool_call(index, call) for index, call in enumerate(calls)]
        return {"role": "assistant", "content": "", "tool_calls": tool_calls}
    if role not in _ROLES:
        raise bad_row(f'"{name}" has a message with the role {role!r:.40}.', "Use system, user, assistant or tool.")
    message = {"role": _ROLES[role], "content": content_of(content, "content")}
    message |= {key: turn[key] for key in _KEPT_KEYS if turn.get(key)}
    if "tool_calls" in message:
        message["tool_calls"] = structured(message["tool_calls"], "tool_calls")
    return message


def _tool_call(index: int, call: Any) -> dict[str, Any]:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise bad_row('A function_call turn must hold JSON with a "name" and "arguments".')
    arguments = call.get("arguments", {})
    return ToolCall(f"call{index:05}", call["name"], as_text(arguments)).to_json()
