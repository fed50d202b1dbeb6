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
        self._tokenizer = tokenizer
        self._template = template
        self._variables = variables
        self._has_channels = self._uses_markers(channels.ANALYSIS)
        families = [form for form in (reasoning.GEMMA, reasoning.MISTRAL) if self._uses_markers(form)]
        self._thought_formats = [*families, reasoning.THINK]  # The model's own format comes first.
        self._call_format = calls.harmony.FORMAT if self._has_channels else calls.taught_by(template.source)
        self._grammars: dict[frozenset[int], Grammars] = {}  # By the set of hidden tokens.
        self._lock = threading.Lock()

    def reader(self, chat: Chat, prompt: Prompt, sampling: Sampling) -> Reader:
        """Returns a new Reader for the answer to one request."""
        is_chat = chat.messages is not None
        stops = sampling.stop or ()
        # Under a grammar, the grammar decides where the answer ends.
        ignore_eos = bool(sampling.ignore_eos) and not chat.is_constrained
        continues_answer = bool(chat.begun_answer and chat.begun_answer["content"])
        starts_answer = is_chat and self._template.spec.template_name != "pretrain" and not continues_answer
        return Reader(
            self._tokenizer,
            stop_ids=() if ignore_eos else self.stop_ids,
            markers=() if ignore_eos or chat.is_constrained else self.markers,
            stops=stops,
            hidden=self.hidden(chat, stops),
            trim=self._trims_answer(is_chat),
            continues_answer=continues_answer,
            drop_space=starts_answer and (self._tokenizer.adds_space or prompt.text.endswith(":")),
            parser=self._parser(chat, prompt) if is_chat else None,
            ignore_eos=ignore_eos,
        )

    def _trims_answer(self, is_chat: bool) -> bool:
        """Returns whether the whitespace around an answer belongs to the format, and so is dropped."""
        spec = self._template.spec
        form = formats.FORMATS.get(spec.template_name)
        if not form or not form.trim:
            return False
        # A raw prompt is continued as it stands, unless the user chose the markers format, whose scripts trim.
        return is_chat or (spec.template_name == "markers" and not spec.fallback)

    def constraint(self, chat: Chat, prompt: Prompt) -> "Constraint | None":
        """Returns what holds the answer to its schema, regex or required tool call, if any. Raises RequestError."""
        if not chat.is_constrained:
            return None
        from llmctl.prompts.answers.grammar import Grammars  # Few requests need it.

        hidden = self.hidden(chat)
        with self._lock:
            if hidden not in self._grammars:
                self._grammars[hidden] = Grammars(self._tokenizer, self.stop_ids, hidden)
        lead = Lead() if chat.messages is None else self._grammar_lead(chat, prompt)
        return self._grammars[hidden].constraint(chat.schema, chat.regex, chat.toolset, self._call_format.syntax, lead)

    def _uses_markers(self, thought: ThoughtFormat) -> bool:
        """Returns whether the tokenizer or the template has a format's markers. To other models they are plain text."""
        needed = [marker for marker in thought.markers if marker in thought.opener + thought.closer]
        return all(marker in self._tokenizer.added or marker in self._template.source for marker in needed)

    def _parser(self, chat: Chat, prompt: Prompt) -> AnswerParser:
        reasoning_parser: ReasoningParser
        if self._has_channels:
            reasoning_parser = channels.ChannelParser(channels.open_header(prompt.text), chat.is_constrained)
        else:
            reasoning_parser = reasoning.ThoughtParser(self._thought_formats, self._open_thought(chat, prompt))
        if not chat.toolset.callable:
            return AnswerParser(reasoning_parser)
        forced_syntax = self._call_format.syntax if chat.is_constrained else None
        return AnswerParser(reasoning_parser, CallParser(chat.toolset, forced_syntax, self._call_format))

    def _open_thought(self, chat: Chat, prompt: Prompt) -> ThoughtFormat | None:
        return reasoning.open_thought(prompt.text, chat.messages or [], self._thought_formats)

    def _grammar_lead(self, chat: Chat, prompt: Prompt) -> Lead:
        """Returns what a grammar allows before the JSON or the calls.

        A thought that the prompt began is finished first. Otherwise there is a thought only if the request asks.
        """
        may_think = bool(chat.thinking)
        if self._has_channels:
            return channels.lead(channels.open_header(prompt.text), may_think)
        if opened := self._open_thought(chat, prompt):
            return Lead(opened, is_open=True)
        return Lead(self._thought_formats[0] if may_think else None)

    def _added_ids(self, texts: Iterable[str | None]) -> frozenset[int]:
        """Returns the ids of those texts that are added tokens."""
        added = self._tokenizer.added
        return frozenset(added[text] for text in texts if text in added)

    @cached_property
    def markers(self) -> list[str]:
        """The ends of turn that are not one token. Ordinary tokens merge, so these must be found in the text."""
        return [stop for stop in self._template.spec.stop_tokens if stop not in self._tokenizer.added]

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""
        spec = self._template.spec
        ends = [*spec.stop_tokens, self._tokenizer.special_tokens.get("eos_token"), self._call_format.turn_end]
        ids = self._added_ids(ends) | set(spec.stop_ids)
        channel_ends = self._added_ids(channels.TURN_ENDS)
        if self._has_channels and channel_ends:
            return (ids | channel_ends) - self._added_ids([channels.END])  # END also ends a thought, mid-answer.
        return ids

    @cached_property
    def _framing_ids(self) -> frozenset[int]:
        """The special tokens that end a turn, pad a text, or that the template writes around messages."""
        turns = [("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "R")]
        messages = [{"role": role, "content": content} for role, content in turns]
        text = jinja.attempt(self._template.source, messages, self._variables)
        if not text:  # Some templates refuse a system message.
            text = jinja.attempt(self._template.source, messages[1:], self._variables)
        written = self._tokenizer.encode(text, special_tokens=False)
        named = self._added_ids(map(self._tokenizer.special_tokens.get, ("bos_token", "pad_token")))
        return self._tokenizer.special_ids & {*written, *named, *self.stop_ids}

    def hidden(self, chat: Chat, stops: tuple[str, ...] = ()) -> frozenset[int]:
        """Returns the tokens that write nothing in an answer.

        They are the framing tokens by default, and every special token or none if the request sets
        `skip_special_tokens`. A token that a parser or a stop string looks for is never hidden.
        """
        if chat.skip_special_tokens is False:
            return frozenset()
        kept = [text for text in self._tokenizer.added if any(text in stop for stop in stops)] if stops else []
        if chat.messages is not None or not chat.skip_special_tokens:
            thoughts = [channels.ANALYSIS] if self._has_channels else self._thought_formats
            kept += [marker for form in thoughts for marker in form.markers]
        if chat.tools:
            kept += [marker for form in calls.FORMATS for marker in form.markers]
        hidden = self._tokenizer.special_ids if chat.skip_special_tokens else self._framing_ids
        return hidden - self._added_ids(kept)
