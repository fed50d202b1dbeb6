"""A chat template and its traps. Probes with marker strings show what it loses; messages are reshaped to suit it."""

import logging
import secrets
from dataclasses import replace
from functools import cached_property
from typing import Any

from llmctl.core.errors import RequestError
from llmctl.core.request import Message, Request
from llmctl.prompts import formats, jinja, reshape
from llmctl.prompts.answers.reasoning import THINK, opens_reasoning
from llmctl.prompts.effort import nearest_effort
from llmctl.prompts.jinja import ANSWER, SYSTEM, USER
from llmctl.prompts.messages import REASONING_KEYS, THINKING_SWITCHES, Chat, read_chat, read_messages
from llmctl.prompts.spec import PromptSpec

logger = logging.getLogger(__name__)
logger.addHandler(logging.NullHandler())  # Python would otherwise print warnings to stderr.

_HERE = f"here{secrets.token_hex(16)}"  # No message can hold it by chance.
_OTHER_TEMPLATE = "Use a template that has them, such as --template chatml."
_TEXT_LEFT_OUT = "The chat template has no place for text beside a tool call, so it is left out."


class ChatTemplate:
    def __init__(self, spec: PromptSpec, variables: dict[str, Any]) -> None:
        self.spec = spec
        self.source = spec.template or ""
        self._variables = variables

    def read(self, request: Request) -> Chat:
        """Parse a request, and set the thinking switch to the user's default unless it sets it."""
        chat = read_chat(request)
        return chat if chat.thinking is not None else replace(chat, thinking=self.spec.thinking)

    def render(self, request: Request, answer: str | None = None) -> str:
        """The prompt; or, given an answer, the whole conversation as a trainer would see it."""
        chat = self.read(request)
        if chat.begun:
            return self._continuing(replace(chat, messages=(chat.messages or [])[:-1]), chat.begun)
        text = self._render(chat, None if answer is None else {"role": "assistant", "content": answer})
        if chat.thinking is False and opens_reasoning(text):  # DeepSeek-R1's template has no switch.
            return text.rstrip() + f"\n\n{THINK.closer}\n\n"
        return text

    def warning(self, chat: Chat) -> str | None:
        """Returns a warning if the prompt leaves out some of the chat's text."""
        has_text_beside_call = any("tool_calls" in message and message["content"] for message in chat.messages or ())
        if has_text_beside_call and not (self._keeps_text_beside_calls or self._keeps_two_answers):
            return _TEXT_LEFT_OUT
        return None

    def _continuing(self, earlier: Chat, begun: Message) -> str:
        """The conversation as a trainer would see it, cut off inside its last answer."""
        if not earlier.messages:
            raise RequestError("An answer needs a message before it.", param="messages", code="invalid_value")
        text, thought = begun["content"], begun.get("reasoning_content")
        if not thought and (not text or (THINK.opener in text and THINK.closer not in text)):
            prompt = self.render(earlier)  # A template would close the thought, or write an empty one first.
            return (prompt.rstrip().removesuffix(THINK.opener) if text and opens_reasoning(prompt) else prompt) + text
        ending = {"content": text + _HERE} if text else dict.fromkeys(REASONING_KEYS[:2], f"{thought}{_HERE}")
        before, found, _ = self._render(earlier, begun | ending).partition(_HERE)
        if found or text:
            return before if found else self.render(earlier) + text
        return self._continuing(earlier, {"content": f"{THINK.opener}\n{thought}"})  # It has no field for a thought.

    def _render(self, chat: Chat, answer: Message | None) -> str:
        messages, tools = self._with_system(chat.messages or []), chat.toolset.shown
        if tools and not self._shows_tools:
            message = "This model's chat template has no place for tools."
            raise RequestError(message, _OTHER_TEMPLATE, param="tools", subcode="no_tool_support")
        messages = self._fit_calls(self._fit_system(messages))
        ending = [] if answer is None else [answer]
        if ending and chat.reference_calls:
            ending = self._fit_calls(read_messages([ending[0] | {"tool_calls": chat.reference_calls}]))
        variables = self._variables | self._arguments(chat)
        # Trainers' own formats put an image's tokens into the text, and leave the spaces around it alone.
        has_parts = chat.images and self.spec.template_name not in formats.FORMATS and jinja.writes_images(self.source)

        def whole(turns: list[Message]) -> list[Message]:
            return [reshape.in_parts(turn) if has_parts else turn for turn in turns + ending]

        try:
            return jinja.render(self.source, whole(messages), variables | self._tools(tools), answer is None)
        except jinja.TemplateFailed as error:
            # Strict templates want alternating roles, and every field of a tool.
            variables |= self._tools([reshape.filled(tool) for tool in tools])
            if text := jinja.attempt(self.source, whole(reshape.alternating(messages)), variables, answer is None):
                return text
            cause = str(error).rstrip(".")
            message = f"The chat template refused these messages: {cause}."
            raise RequestError(message, param="messages", code="template_error", values=[cause]) from error

    @cached_property
    def after_answer(self) -> str:
        """What the template writes after a conversation's last answer."""
        return jinja.attempt(self.source, [USER, ANSWER], self._variables, opener=False).partition("PROBE-ANSWER")[2]

    def _arguments(self, chat: Chat) -> dict[str, Any]:
        thinking = chat.thinking
        if thinking is None and chat.is_constrained:
            thinking = False  # A grammar leaves no room for thought that nobody asked for.
        switches = {} if thinking is None else dict.fromkeys(THINKING_SWITCHES, thinking)
        given = (chat.template_args or {}) | switches
        arguments = self.spec.template_args | given
        if chat.reasoning_effort is not None and "reasoning_effort" not in given:
            effort = nearest_effort(chat.reasoning_effort, self.source, self._variables | arguments)
            arguments["reasoning_effort"] = effort
        return arguments

    def _tools(self, tools: list[dict[str, Any]]) -> dict[str, Any]:
        """An empty list changes some prompts. SmolLM3 has its own name for the variable."""
        return {"tools": tools, "xml_tools": tools} if tools else {}

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if self.spec.strip_system:
            kept = [message for message in messages if message["role"] != "system"]
            if len(kept) < len(messages):
                logger.info("Removed %d system message(s).", len(messages) - len(kept))
            if not kept:
                message = "No message is left once system messages are removed."
                raise RequestError(message, param="messages", subcode="only_system")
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
            messages = reshape.alternating(messages[:count]) + reshape.fold_system(messages[count:])
        if not self._keeps_system:
            return reshape.fold_system(messages)
        if messages[0]["role"] == "system" and messages[-1]["role"] != "user" and not self._keeps_system_to_the_end:
            last = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=1)
            return messages[1:last] + reshape.fold_system([messages[0], *messages[last:]])
        return messages

    def _fit_calls(self, messages: list[Message]) -> list[Message]:
        if not any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            return messages
        if self._call_style is None:
            message = "This model's chat template has no place for tool calls and their results."
            raise RequestError(message, _OTHER_TEMPLATE, param="messages", subcode="no_tool_support")
        if not self._keeps_text_beside_calls:
            messages = self._text_before_calls(messages)
        if not self._keeps_parallel_calls:
            messages = reshape.one_call_a_turn(messages)
        return [reshape.styled(message, self._call_style) for message in messages]

    def _text_before_calls(self, messages: list[Message]) -> list[Message]:
        """What the assistant said beside a call becomes a turn of its own, where the template allows two in a row."""
        retold = []
        for message in messages:
            if "tool_calls" in message and message["content"]:
                if self._keeps_two_answers:
                    retold.append({"role": "assistant", "content": message["content"]})
                else:
                    logger.warning(_TEXT_LEFT_OUT)
                message = message | {"content": ""}
            retold.append(message)
        return retold

    def _keeps(self, messages: list[Message], *markers: str, tools: bool = False) -> bool:
        text = jinja.attempt(self.source, messages, self._variables | self._tools([PROBE_TOOL] if tools else []))
        return all(marker in text for marker in markers)

    @cached_property
    def _keeps_system(self) -> bool:
        return self._keeps([SYSTEM, USER], "PROBE-SYSTEM")

    @cached_property
    def _keeps_system_to_the_end(self) -> bool:
        return self._keeps([SYSTEM, USER, ANSWER], "PROBE-SYSTEM")

    @cached_property
    def _keeps_later_system(self) -> bool:
        later = {"role": "system", "content": "PROBE-LATER"}
        return self._keeps([SYSTEM, USER, ANSWER, later, USER], "PROBE-SYSTEM", "PROBE-LATER")

    @cached_property
    def _keeps_two_answers(self) -> bool:
        return self._keeps([USER, ANSWER, ANSWER, USER], "PROBE-ANSWER")

    @cached_property
    def _shows_tools(self) -> bool:
        return self._keeps([USER], "probe_tool", tools=True)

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
        chat = read_messages([USER, {"role": "assistant", "content": text, "tool_calls": calls}, *results])
        markers = [f"PROBE-{kind}{n}" for kind in ("CALL", "RESULT") for n in range(count)]
        return self._keeps([reshape.styled(message, style) for message in chat], *markers, text, tools=True)


_PROBE_KEY = {"key": {"type": "string", "description": "A key."}}
PROBE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": _PROBE_KEY, "required": ["key"]},
    },
}
