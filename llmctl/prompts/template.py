"""Renders requests with a chat template, whatever that template would lose or refuse.

Probes, which are short chats of marker strings, show what the template loses. Messages are then reshaped to suit it.
"""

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
from llmctl.prompts.messages import TEMPLATE_REASONING_KEYS, THINKING_SWITCHES, Chat, read_chat, read_messages
from llmctl.prompts.spec import PromptSpec

logger = logging.getLogger(__name__)
logger.addHandler(logging.NullHandler())  # Python would otherwise print warnings to stderr.

# Marks where a begun answer stops, in a rendered conversation. No message can hold this text by chance.
_END_MARK = f"here{secrets.token_hex(16)}"
_USE_OTHER_TEMPLATE = "Use a template that has them, such as --template chatml."
_TEXT_LEFT_OUT = "The chat template has no place for text beside a tool call, so it is left out."


class ChatTemplate:
    """One model's chat template, with what probing has shown of it."""

    def __init__(self, spec: PromptSpec, variables: dict[str, Any]) -> None:
        self.spec = spec
        self.source = spec.template or ""
        self._variables = variables

    def read(self, request: Request) -> Chat:
        """Parses a request. If the request does not set the thinking switch, the spec's default is used."""
        chat = read_chat(request)
        return chat if chat.thinking is not None else replace(chat, thinking=self.spec.thinking)

    def render(self, request: Request, answer: str | None = None) -> str:
        """Returns a request's prompt or, given an answer, the whole conversation as a trainer would see it."""
        chat = self.read(request)
        if chat.begun_answer:
            earlier = replace(chat, messages=(chat.messages or [])[:-1])
            return self._render_continuation(earlier, chat.begun_answer)
        text = self._render(chat, None if answer is None else {"role": "assistant", "content": answer})
        if chat.thinking is False and opens_reasoning(text):  # DeepSeek-R1's has no switch, so its thought is closed.
            return text.rstrip() + f"\n\n{THINK.closer}\n\n"
        return text

    def render_closed(self, chat: Chat) -> str:
        """Returns a chat as it stands, with no turn opened after it."""
        return self._render(chat, None, is_closed=True)

    def warning(self, chat: Chat) -> str | None:
        """Returns a warning if the prompt leaves out some of the chat's text."""
        has_text_beside_call = any("tool_calls" in message and message["content"] for message in chat.messages or ())
        if has_text_beside_call and not (self._keeps_text_beside_calls or self._keeps_consecutive_answers):
            return _TEXT_LEFT_OUT
        return None

    def _render_continuation(self, earlier: Chat, begun: Message) -> str:
        """Returns the conversation as a trainer would see it, cut off where the `begun` answer stops."""
        if not earlier.messages:
            raise RequestError("An answer needs a message before it.", param="messages", code="invalid_value")
        text = begun["content"]
        thought = begun.get("reasoning_content")
        has_open_thought = THINK.opener in text and THINK.closer not in text
        if not thought and (not text or has_open_thought):
            # The text is simply appended, since a template would close its thought, or write an empty thought first.
            prompt = self.render(earlier)
            if text and opens_reasoning(prompt):
                prompt = prompt.rstrip().removesuffix(THINK.opener)
            return prompt + text
        if text:
            marked = begun | {"content": text + _END_MARK}
        else:
            marked = begun | dict.fromkeys(TEMPLATE_REASONING_KEYS, f"{thought}{_END_MARK}")
        before_mark, mark, _ = self._render(earlier, marked).partition(_END_MARK)
        if mark:
            return before_mark
        if text:
            return self.render(earlier) + text
        # The template has no field for a thought, so the thought becomes the answer's text.
        return self._render_continuation(earlier, {"content": f"{THINK.opener}\n{thought}"})

    def _render(self, chat: Chat, answer: Message | None, is_closed: bool = False) -> str:
        """Renders a chat, reshaped to suit the template. With no `answer`, a turn is opened unless it `is_closed`."""
        messages = self._apply_system_settings(chat.messages or [], chat.adds_system)
        tools = chat.toolset.shown
        if tools and not self._shows_tools:
            message = "This model's chat template has no place for tools."
            raise RequestError(message, _USE_OTHER_TEMPLATE, param="tools", subcode="no_tool_support")
        messages = self._fit_calls(self._fit_system(messages))
        answer_turns = self._answer_turns(chat, answer)
        opener = answer is None and not is_closed
        variables = self._variables | self._arguments(chat)
        conversation = self._fit_images(chat, messages + answer_turns)
        try:
            return jinja.render(self.source, conversation, variables | _tool_variables(tools), opener=opener)
        except jinja.TemplateFailed as error:
            # Strict templates want alternating roles, and every field of a tool.
            conversation = self._fit_images(chat, reshape.alternating(messages) + answer_turns)
            variables |= _tool_variables([reshape.with_every_field(tool) for tool in tools])
            if text := jinja.attempt(self.source, conversation, variables, opener=opener):
                return text
            cause = str(error).rstrip(".")
            message = f"The chat template refused these messages: {cause}."
            raise RequestError(message, param="messages", code="template_error", values=[cause]) from error

    def _answer_turns(self, chat: Chat, answer: Message | None) -> list[Message]:
        """Returns the turns that hold a conversation's last answer, with any calls that the reference makes."""
        if answer is None:
            return []
        if chat.reference_calls:
            return self._fit_calls(read_messages([answer | {"tool_calls": chat.reference_calls}]))
        return [answer]

    def _fit_images(self, chat: Chat, messages: list[Message]) -> list[Message]:
        """Returns the messages with their images as parts of the content, if the template writes images itself.

        Trainers' own formats do not: they put an image's tokens into the text, and leave the spaces around it alone.
        """
        if chat.images and self.spec.template_name not in formats.FORMATS and jinja.writes_images(self.source):
            return [reshape.in_parts(message) for message in messages]
        return messages

    @cached_property
    def after_answer(self) -> str:
        """The text that the template writes after a conversation's last answer."""
        text = jinja.attempt(self.source, [USER, ANSWER], self._variables, opener=False)
        return text.partition(ANSWER["content"])[2]

    def _arguments(self, chat: Chat) -> dict[str, Any]:
        """Returns the variables that training and the request give the template. The request's take precedence."""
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

    def _apply_system_settings(self, messages: list[Message], adds_system: bool) -> list[Message]:
        """Removes the system messages if the spec says so, and then adds the spec's system prompt if none leads."""
        if self.spec.strip_system:
            kept = [message for message in messages if message["role"] != "system"]
            if len(kept) < len(messages):
                logger.info("Removed %d system message(s).", len(messages) - len(kept))
            if not kept:
                message = "No message is left once system messages are removed."
                raise RequestError(message, param="messages", subcode="only_system")
            messages = kept
        if adds_system and self.spec.system is not None and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.spec.system}, *messages]
        return messages

    def _fit_system(self, messages: list[Message]) -> list[Message]:
        """Moves any system text that the template would lose or refuse into a user's turn."""
        roles = [message["role"] for message in messages]
        if "system" not in roles:
            return messages
        if "system" in roles[1:] and not self._keeps_later_system:
            leading = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
            messages = reshape.alternating(messages[:leading]) + reshape.fold_system(messages[leading:])
        if not self._keeps_system:
            return reshape.fold_system(messages)
        if messages[0]["role"] == "system" and messages[-1]["role"] != "user" and not self._keeps_system_to_the_end:
            # Such a template writes the system text into the last question, but only if the chat ends there.
            questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
            last_question = max(questions, default=1)
            return messages[1:last_question] + reshape.fold_system([messages[0], *messages[last_question:]])
        return messages

    def _fit_calls(self, messages: list[Message]) -> list[Message]:
        """Returns the messages with their tool calls and results in a shape that the template keeps."""
        if not any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            return messages
        if self._call_style is None:
            message = "This model's chat template has no place for tool calls and their results."
            raise RequestError(message, _USE_OTHER_TEMPLATE, param="messages", subcode="no_tool_support")
        if not self._keeps_text_beside_calls:
            messages = self._text_before_calls(messages)
        if not self._keeps_parallel_calls:
            messages = reshape.one_call_a_turn(messages)
        return [reshape.styled(message, self._call_style) for message in messages]

    def _text_before_calls(self, messages: list[Message]) -> list[Message]:
        """Moves text beside a call into a turn of its own, or drops it if the template refuses two answers in a row."""
        reshaped = []
        for message in messages:
            if "tool_calls" in message and message["content"]:
                if self._keeps_consecutive_answers:
                    reshaped.append({"role": "assistant", "content": message["content"]})
                else:
                    logger.warning(_TEXT_LEFT_OUT)
                message = message | {"content": ""}
            reshaped.append(message)
        return reshaped

    def _keeps(self, messages: list[Message], *markers: str, tools: bool = False) -> bool:
        """Returns whether the prompt for these messages holds every marker. `tools` offers the probe's tool too."""
        text = jinja.attempt(self.source, messages, self._variables | _tool_variables([PROBE_TOOL] if tools else []))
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
    def _keeps_consecutive_answers(self) -> bool:
        return self._keeps([USER, ANSWER, ANSWER, USER], "PROBE-ANSWER")

    @cached_property
    def _shows_tools(self) -> bool:
        return self._keeps([USER], "probe_tool", tools=True)

    @cached_property
    def _call_style(self) -> str | None:
        """The style of a call's arguments that the template takes (see `reshape.styled`); None if it takes neither."""
        return next((style for style in ("object", "text") if self._keeps_calls(style, 1)), None)

    @cached_property
    def _keeps_parallel_calls(self) -> bool:
        return self._keeps_calls(self._call_style or "object", 2)

    @cached_property
    def _keeps_text_beside_calls(self) -> bool:
        return self._keeps_calls(self._call_style or "object", 1, "PROBE-ANSWER")

    def _keeps_calls(self, style: str, count: int, text: str = "") -> bool:
        """Returns whether the template keeps `count` calls in one turn, their results, and the `text` beside them."""
        calls = [{"name": "probe_tool", "arguments": {"key": f"PROBE-CALL{n}"}} for n in range(count)]
        results = [{"role": "tool", "content": f"PROBE-RESULT{n}"} for n in range(count)]
        chat = read_messages([USER, {"role": "assistant", "content": text, "tool_calls": calls}, *results])
        markers = [f"PROBE-{kind}{n}" for kind in ("CALL", "RESULT") for n in range(count)]
        return self._keeps([reshape.styled(message, style) for message in chat], *markers, text, tools=True)


def _tool_variables(tools: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the variables that offer tools to a template. SmolLM3 has its own name for the variable.

    With no tools there are none, since an empty list changes some prompts.
    """
    return {"tools": tools, "xml_tools": tools} if tools else {}


_PROBE_KEY = {"key": {"type": "string", "description": "A key."}}
PROBE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": _PROBE_KEY, "required": ["key"]},
    },
}
