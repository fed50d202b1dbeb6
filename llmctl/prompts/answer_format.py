"""How one tokenizer and template write an answer: what ends it, what is hidden, and what marks thought and calls."""

import threading
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from llmctl.core.events import Prompt
from llmctl.core.request import Sampling
from llmctl.prompts import formats, jinja
from llmctl.prompts.answers import calls, channels, reasoning
from llmctl.prompts.answers.calls.parser import CallParser
from llmctl.prompts.answers.reader import AnswerParser, Reader
from llmctl.prompts.answers.reasoning import Lead, ReasoningParser, ThoughtFormat
from llmctl.prompts.messages import Chat
from llmctl.prompts.template import ChatTemplate
from llmctl.prompts.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llmctl.prompts.answers.grammar import Constraint, Grammars


class AnswerFormat:
    """Makes each request's reader and grammar, which agree on every token. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, variables: dict[str, Any]) -> None:
        self._tokenizer, self._template, self._variables = tokenizer, template, variables
        self._has_channels = self._knows(channels.ANALYSIS)
        families = [form for form in (reasoning.GEMMA, reasoning.MISTRAL) if self._knows(form)]
        self._thoughts = [*families, reasoning.THINK]  # The model's own comes first.
        self._calls = calls.harmony.FORMAT if self._has_channels else calls.taught_by(template.source)
        self._grammars: dict[frozenset[int], Grammars] = {}
        self._lock = threading.Lock()

    def reader(self, chat: Chat, prompt: Prompt, sampling: Sampling) -> Reader:
        spec, is_chat, stops = self._template.spec, chat.messages is not None, sampling.stop or ()
        constrained = chat.is_constrained  # Then the grammar decides where the answer ends.
        ignore_eos = bool(sampling.ignore_eos) and not constrained
        form = formats.FORMATS.get(spec.template_name)
        # A raw prompt is continued as it stands, unless the user chose the markers format, whose scripts trim.
        trims = is_chat or (spec.template_name == "markers" and not spec.fallback)
        answers = is_chat and spec.template_name != "pretrain"
        goes_on = bool(chat.begun and chat.begun["content"])  # Then its first space is part of the answer.
        return Reader(
            self._tokenizer,
            stop_ids=() if ignore_eos else self.stop_ids,
            markers=() if ignore_eos or constrained else self.markers,
            stops=stops,
            hidden=self.hidden(chat, stops),
            trim=bool(form and form.trim and trims),
            goes_on=goes_on,
            drop_space=answers and not goes_on and (self._tokenizer.adds_space or prompt.text.endswith(":")),
            parser=self._parser(chat, prompt) if is_chat else None,
            ignore_eos=ignore_eos,
        )

    def constraint(self, chat: Chat, prompt: Prompt) -> "Constraint | None":
        """What keeps the answer to its schema or to a required tool call. Raises RequestError."""
        if not chat.is_constrained:
            return None
        from llmctl.prompts.answers.grammar import Grammars  # Few requests need it.

        hidden = self.hidden(chat)
        with self._lock:
            if hidden not in self._grammars:
                self._grammars[hidden] = Grammars(self._tokenizer, self.stop_ids, hidden)
        lead = Lead() if chat.messages is None else self._lead(chat, prompt)
        return self._grammars[hidden].constraint(chat.schema, chat.regex, chat.toolset, self._calls.syntax, lead)

    def _knows(self, thought: ThoughtFormat) -> bool:
        """To another model, a family's markers are ordinary text."""
        needed = [marker for marker in thought.markers if marker in thought.opener + thought.closer]
        return all(marker in self._tokenizer.added or marker in self._template.source for marker in needed)

    def _parser(self, chat: Chat, prompt: Prompt) -> AnswerParser:
        tools, constrained = chat.toolset, chat.is_constrained
        thoughts: ReasoningParser
        if self._has_channels:
            thoughts = channels.ChannelParser(channels.open_header(prompt.text), constrained)
        else:
            thoughts = reasoning.ThoughtParser(self._thoughts, self._open_thought(chat, prompt))
        only = self._calls.syntax if constrained else None
        return AnswerParser(thoughts, CallParser(tools, only, self._calls) if tools.callable else None)

    def _open_thought(self, chat: Chat, prompt: Prompt) -> ThoughtFormat | None:
        return reasoning.open_thought(prompt.text, chat.messages or [], self._thoughts)

    def _lead(self, chat: Chat, prompt: Prompt) -> Lead:
        """A thought that the prompt began is finished first. Otherwise there is one only if it was asked for."""
        may_think = bool(chat.thinking)
        if self._has_channels:
            return channels.lead(channels.open_header(prompt.text), may_think)
        if opened := self._open_thought(chat, prompt):
            return Lead(opened, is_open=True)
        return Lead(self._thoughts[0] if may_think else None)

    def _ids(self, texts: Iterable[str | None]) -> frozenset[int]:
        added = self._tokenizer.added
        return frozenset(added[text] for text in texts if text in added)

    @cached_property
    def markers(self) -> list[str]:
        """Ends of turn that are not one token. Ordinary tokens merge, so these must be found in the text."""
        return [stop for stop in self._template.spec.stop_tokens if stop not in self._tokenizer.added]

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        spec = self._template.spec
        ends = [*spec.stop_tokens, self._tokenizer.special_tokens.get("eos_token"), self._calls.turn_end]
        ids = self._ids(ends) | set(spec.stop_ids)
        if self._has_channels and (turn_ends := self._ids(channels.TURN_ENDS)):
            return (ids | turn_ends) - self._ids([channels.END])  # That one also ends a thought.
        return ids

    @cached_property
    def _framing_ids(self) -> frozenset[int]:
        """The special tokens that end a turn, pad a text, or that the template writes around messages."""
        turns = [("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "R")]
        messages = [{"role": role, "content": content} for role, content in turns]
        texts = [jinja.attempt(self._template.source, part, self._variables) for part in (messages, messages[1:])]
        written = self._tokenizer.encode(texts[0] or texts[1], special_tokens=False)  # Some refuse a system message.
        named = self._ids(map(self._tokenizer.special_tokens.get, ("bos_token", "pad_token")))
        return self._tokenizer.special_ids & {*written, *named, *self.stop_ids}

    def hidden(self, chat: Chat, stops: tuple[str, ...] = ()) -> frozenset[int]:
        """The tokens that write nothing: never one that is parsed, or that a stop string holds."""
        if chat.skip_special_tokens is False:
            return frozenset()
        kept = [text for text in self._tokenizer.added if any(text in stop for stop in stops)] if stops else []
        if chat.messages is not None or not chat.skip_special_tokens:
            thoughts = [channels.ANALYSIS] if self._has_channels else self._thoughts
            kept += [marker for form in thoughts for marker in form.markers]
        if chat.tools:
            kept += [marker for form in calls.FORMATS for marker in form.markers]
        hidden = self._tokenizer.special_ids if chat.skip_special_tokens else self._framing_ids
        return hidden - self._ids(kept)
