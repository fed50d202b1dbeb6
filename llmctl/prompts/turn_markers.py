"""Keeps a server's clients from forging turns: a turn marker that is typed in a message stays text.

Before the template runs, a BREAK is put inside each typed marker. The encoder tokenises the two sides of a BREAK
apart, so the model reads the marker's characters and not its token. A prompt with no typed marker has no BREAK.
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import xxhash

from llmctl.core.errors import RequestError
from llmctl.core.request import Message, Request
from llmctl.prompts import files, jinja
from llmctl.prompts.answers import calls, reasoning
from llmctl.prompts.messages import Chat
from llmctl.prompts.spec import PromptSpec
from llmctl.prompts.template import PROBE_TOOL, ChatTemplate
from llmctl.prompts.tokenizer import Tokenizer

# Digits pass through a template's filters, such as tojson, unchanged. BREAK is no secret: typing it forges nothing.
BREAK = str(xxhash.xxh3_64_intdigest(b"a break in a turn marker"))

_NOT_IN_A_SENTENCE = r"(?<![\w,:] )(?<![^\x00-\x7f])"  # Not after a word and a space, nor after Chinese.
_THOUGHT_TAGS = {tag for form in (reasoning.THINK, reasoning.GEMMA, reasoning.MISTRAL) for tag in form.markers}
_CALL_TAGS = {tag for form in calls.FORMATS for tag in form.markers}
_PLAIN_CHAT = Request(messages=[jinja.SYSTEM, jinja.USER, jinja.ANSWER, jinja.USER])
_CALL = {"role": "assistant", "tool_calls": [{"name": PROBE_TOOL["function"]["name"], "arguments": {"key": "a"}}]}
_RESULT = {"role": "tool", "content": "PROBE-RESULT"}
_TOOL_CHAT = Request(messages=[jinja.SYSTEM, jinja.USER, _CALL, _RESULT], tools=[PROBE_TOOL])


class TurnMarkers:
    """The tokens that a template writes around messages, found by rendering two short chats.

    The tokens of the tokenizer's own template count too, since the base knows them whatever format the adapter has.
    """

    def __init__(self, tokenizer: Tokenizer, spec: PromptSpec, variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        spec = replace(spec, system=None, strip_system=False)
        sources = filter(None, (spec.template, files.read_folder(spec.tokenizer).template))
        templates = [ChatTemplate(replace(spec, template=source), variables) for source in sources]

        end_ids = {tokenizer.bos_id, tokenizer.eos_id, *spec.stop_ids}
        ends = {text for text, token in tokenizer.added.items() if token in end_ids or text in spec.stop_tokens}
        around_turns = set(filter(self._can_be_marker, ends | self._tokens_written(templates, _PLAIN_CHAT)))
        around_results = set(filter(self._can_be_marker, self._tokens_written(templates, _TOOL_CHAT)))
        # Ordinary prompts name tags such as <tool_call>, which the model writes itself. They are not special tokens.
        around_results -= {tag for tag in _CALL_TAGS if tokenizer.added.get(tag) not in tokenizer.special_ids}

        self._around_turns = around_turns
        self._in_any_text = _first_characters(around_turns)
        self._in_outside_text = _first_characters(around_turns | around_results)

    def with_breaks(self, chat: Chat) -> Chat:
        """Returns the chat with a BREAK in each marker that its client typed.

        A system prompt may quote a document, and an earlier answer may quote the user, so no text may open a turn.
        The markers of a tool's result are broken only in users' and tools' messages: system prompts explain them.
        """
        messages = [self._message_with_breaks(message) for message in chat.messages or ()]
        toolset = replace(chat.toolset, shown=_with_breaks(chat.toolset.shown, self._in_any_text))
        template_args = _with_breaks(chat.template_args, self._in_any_text)
        effort = _with_breaks(chat.reasoning_effort, self._in_any_text)
        return replace(chat, messages=messages, toolset=toolset, template_args=template_args, reasoning_effort=effort)

    def check(self, text: str, ids: list[int]) -> None:
        """Refuses a prompt whose ids have a marker that its text, with the BREAKs in it, does not.

        That happens if the tokenizer normalises other characters, such as full-width ones, into a marker.
        """
        for marker in self._around_turns:
            if ids.count(self._tokenizer.added[marker]) > text.count(marker):
                message = f"A message has text that this model's tokenizer would read as the turn marker {marker}."
                raise RequestError(
                    message, param="messages", code="invalid_value", subcode="forged_marker", values=[marker]
                )

    def _message_with_breaks(self, message: Message) -> Message:
        is_from_outside = message["role"] in ("user", "tool")
        return _with_breaks(message, self._in_outside_text if is_from_outside else self._in_any_text)

    def _tokens_written(self, templates: list[ChatTemplate], probe: Request) -> set[str]:
        """Returns the added tokens that templates write in a chat, but for those that a sentence only mentions."""
        text = ""
        for template in templates:
            with suppress(RequestError):  # The template may have no place for tools.
                text += template.render(probe, jinja.ANSWER["content"]) + "\n"
        text = re.sub("PROBE-[A-Z]+", "\n", text)
        present = [token for token in self._tokenizer.added if token in text]
        return {token for token in present if re.search(_NOT_IN_A_SENTENCE + re.escape(token), text)}

    def _can_be_marker(self, token: str) -> bool:
        """Returns whether an added token can be a turn marker.

        A word or a run of spaces may be an added token too, and ordinary prompts name the tags around a thought.
        """
        is_special = self._tokenizer.added[token] in self._tokenizer.special_ids
        is_tag = "<" in token or "[" in token
        return (is_special or is_tag) and len(token.strip()) > 1 and token not in _THOUGHT_TAGS


def _first_characters(markers: set[str]) -> re.Pattern[str] | None:
    """Returns a pattern that matches the first character of each marker."""
    if not markers:
        return None
    return re.compile("|".join(f"{re.escape(marker[0])}(?={re.escape(marker[1:])})" for marker in sorted(markers)))


def _with_breaks(value: Any, starts: re.Pattern[str] | None) -> Any:
    """Returns a copy of a JSON value with a BREAK after each match, in its keys too."""
    if isinstance(value, str) and starts:
        return starts.sub(rf"\g<0>{BREAK}", value)
    if isinstance(value, list):
        return [_with_breaks(item, starts) for item in value]
    if isinstance(value, dict):
        return {_with_breaks(key, starts): _with_breaks(item, starts) for key, item in value.items()}
    return value
