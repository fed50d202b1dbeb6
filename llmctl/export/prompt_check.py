"""Checks that another program, given a written model and a chat, makes the prompt that llmctl makes."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from llmctl.core.errors import LlmctlError
from llmctl.core.events import Prompt
from llmctl.core.request import Json, Message, Request
from llmctl.core.sequences import shared_length
from llmctl.export.prompt import ExportPrompting
from llmctl.export.questions import Questions
from llmctl.prompts import jinja, reshape
from llmctl.prompts.answers.reasoning import THINK
from llmctl.prompts.messages import read_messages

_SYSTEM = {"role": "system", "content": 'Answer in "one" line.\nUse {braces}.'}
_USER = {"role": "user", "content": "订单 20240517 多少钱？🙂"}
_ANSWER = {"role": "assistant", "content": "It's ¥1,234.50."}
_LATER = {"role": "user", "content": "def f(x):\n    return x  # Is that all?"}
# Chats that are awkward for a template or a tokenizer. Their prompts are compared, but not their answers.
HARD_CHATS: list[list[Message]] = [[_SYSTEM, _USER], [_USER, _ANSWER, _LATER], [_SYSTEM, _USER, _ANSWER, _LATER]]
_CHARS_BEFORE_DIFFERENCE = 10
_EXCERPT_CHARS = 50


@dataclass(frozen=True)
class ProgramPrompt:
    """A chat's prompt in another program."""

    text: str  # Empty with an old Ollama, which does not report it.
    token_count: int
    ids: list[int] | None = None  # None with Ollama, which never reports them.


class Program(Protocol):
    """Another program that can make a chat's prompt from a written model."""

    name: str

    def prompt(self, chat: list[Message], tools: list[Json] | None = None) -> ProgramPrompt: ...

    def as_received(self, request: Request) -> Request:
        """Returns what is left of a request by the time that the program's template gets it."""


@dataclass(frozen=True)
class PictureTrial:
    """The result of asking about one picture in another program."""

    tokens: int  # Of the whole prompt, with the picture.
    llmctl_tokens: int
    is_same_answer: bool
    gap: float | None = None  # The mean distance of its log-probabilities from llmctl's. Ollama cannot give it.
    difference: str | None = None  # How the text around the picture differs from llmctl's.


@dataclass(frozen=True)
class ProgramTrial:
    """The result of trying a written model in another program."""

    program: str
    prompts: int = 0
    same_prompts: int = 0
    wrong_prompts: int = 0  # The other prompts differ only by a limit of the program, which no file can lift.
    answers: int = 0
    same_answers: int = 0
    difference: str | None = None  # How the first wrong prompt differs from llmctl's.
    limit: str | None = None  # The first limit that was met.
    error: str | None = None
    picture: PictureTrial | None = None  # None if the program was given no tower.

    @property
    def warning(self) -> str | None:
        """Says how many prompts met a limit of the program, if any did."""
        if not self.limit:
            return None
        count = f"{self.prompts - self.same_prompts - self.wrong_prompts} of {self.prompts} prompts"
        return f"In {self.program}, {count} differ a little from llmctl's: {self.limit}."

    def refuse_wrong_prompts(self) -> None:
        if self.wrong_prompts:
            count = f"{self.wrong_prompts} of {self.prompts} prompts"
            raise wrong_prompts(f"In {self.program}, {count} are not llmctl's. In the first, {self.difference}")


def wrong_prompts(evidence: str) -> LlmctlError:
    """Returns the error for a model that another program would prompt wrongly."""
    fix = "Nothing was written. If you will not use that program, --no-check writes the model all the same."
    return LlmctlError(f"{evidence}.", fix, code="wrong_prompts")


def chats_to_compare(prompting: ExportPrompting, questions: Questions) -> list[Request]:
    """Returns the questions that are chats, and some harder chats, without those that llmctl itself refuses."""
    requests = [*questions.requests, *(Request(messages=chat) for chat in HARD_CHATS)]
    return [request for request in requests if request.messages and prompting.prompt(request)]


def as_sent(request: Request, prompting: ExportPrompting) -> Request:
    """Returns a chat as a client would send it: with no field of llmctl's own, and no thought that is never shown."""
    chat = [reshape.styled(turn, "object") for turn in read_messages(request.messages)]
    chat = [{key: value for key, value in turn.items() if key != "alpaca"} for turn in chat]
    thoughtless = [_without_thought(turn) for turn in chat]
    shows_thoughts = prompting.text(thoughtless, tools=request.tools) != prompting.text(chat, tools=request.tools)
    return replace(request, messages=chat if shows_thoughts else thoughtless)


def _without_thought(turn: Message) -> Message:
    _, closer, answer = turn["content"].rpartition(THINK.closer)
    return turn | {"content": answer.lstrip("\n")} if closer and turn["role"] == "assistant" else turn


def compare_prompts(
    program: Program,
    prompting: ExportPrompting,
    requests: Sequence[Request],
    start: str,
    advance: Callable[[int], None],
) -> ProgramTrial:
    """Compares the program's prompts with llmctl's. `start` is what the program adds before a template's text."""
    trial = ProgramTrial(program.name)
    for request in requests:
        sent = as_sent(request, prompting)
        try:
            theirs = program.prompt(sent.messages or [], sent.tools)
        except LlmctlError as error:  # Raising would hide the wrong prompts that came before.
            return replace(trial, error=error.message)
        trial = replace(trial, prompts=trial.prompts + 1)
        ours = prompting.prompter.render(request)
        # The best that the program could do with what is left of the request.
        closest = prompting.prompt(program.as_received(sent)) or ours
        if _is_same(ours, theirs, start):
            trial = replace(trial, same_prompts=trial.same_prompts + 1)
        elif _is_same(closest, theirs, start):
            trial = replace(trial, limit=trial.limit or _what_is_lost(request))
        else:
            limit = _tokenizer_limit(prompting, closest, theirs, start) or _template_limit(
                prompting, sent, theirs, start
            )
            if limit:
                trial = replace(trial, limit=trial.limit or limit)
            else:
                difference = trial.difference or _difference(closest, theirs, start)
                trial = replace(trial, wrong_prompts=trial.wrong_prompts + 1, difference=difference)
        advance(1)
    return trial


def _is_same(ours: Prompt, theirs: ProgramPrompt, start: str) -> bool:
    """Returns whether two prompts are the same: by their ids, or without those by their text and number of tokens."""
    if theirs.ids:
        return theirs.ids == ours.ids
    return theirs.token_count == len(ours.ids) and _has_same_text(ours, theirs, start)


def _has_same_text(ours: Prompt, theirs: ProgramPrompt, start: str) -> bool:
    return not theirs.text or theirs.text.removeprefix(start) == ours.text.removeprefix(start)


def _what_is_lost(request: Request) -> str:
    """Says which part of a request does not reach the program's template."""
    if any("alpaca" in message for message in request.messages or ()):
        return "a chat has no field for a row's input, so it follows the instruction"
    if request.tools:
        return "it reorders the keys of tools and their arguments, and drops those that it does not know"
    return "it joins messages of one role that follow each other"


def _tokenizer_limit(prompting: ExportPrompting, ours: Prompt, theirs: ProgramPrompt, start: str) -> str | None:
    """Names the known reason why the program makes other tokens of the right text, if there is one."""
    tokenizer = prompting.tokenizer
    added = set(tokenizer.added.values())
    if not _has_same_text(ours, theirs, start):
        return None
    if theirs.ids and [token for token in theirs.ids if token in added] != [
        token for token in ours.ids if token in added
    ]:
        return None
    if _is_same(Prompt(ours.text, tokenizer.encode(ours.text, False)), theirs, start):
        return "the text is the same, but it is encoded whole, and the trainer encodes it in parts"
    has_marks = any(unicodedata.category(char).startswith("M") for char in ours.text)
    if has_marks or not unicodedata.is_normalized("NFC", ours.text):
        return "the text is the same, but its accents or other marks become other tokens"
    if tokenizer.adds_space and abs(theirs.token_count - len(ours.ids)) <= sum(token in added for token in ours.ids):
        return "the text is the same, but a space is added or left out after a special token"
    return None


def _template_limit(prompting: ExportPrompting, request: Request, theirs: ProgramPrompt, start: str) -> str | None:
    """Names the known reason why the program makes other text with the right template, if there is one."""
    chat = request.messages or []
    text = theirs.text.removeprefix(start)
    has_wide_spaces = any(char.isspace() and not char.isascii() for char in text)
    ours = prompting.text(chat, tools=request.tools).removeprefix(start)
    if has_wide_spaces and "".join(text.split()) == "".join(ours.split()):
        return "it does not trim spaces beyond ASCII, such as the ideographic one"
    roles = [message["role"] for message in chat if message is not chat[0] or message["role"] != "system"]
    roles_alternate = roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]
    if roles_alternate:
        return None
    variables = prompting.tokenizer.special_tokens | {"tools": request.tools}
    if text == jinja.attempt(prompting.template(), chat, variables).removeprefix(start):
        return "it gives the template a chat as it stands, and llmctl first moves what the template would lose"
    return None


def _difference(ours: Prompt, theirs: ProgramPrompt, start: str) -> str:
    """Describes where a wrong prompt parts from llmctl's."""
    if _has_same_text(ours, theirs, start):
        return f"the same text becomes {theirs.token_count} tokens where llmctl has {len(ours.ids)}, or other ones"
    return text_difference(ours.text.removeprefix(start), theirs.text.removeprefix(start))


def text_difference(text: str, other: str) -> str:
    """Quotes llmctl's `text` and a program's `other` from where they part."""
    shared_chars = shared_length(text, other)
    begin = max(0, shared_chars - _CHARS_BEFORE_DIFFERENCE)
    excerpt = slice(begin, begin + _EXCERPT_CHARS)
    return f"it has {other[excerpt]!r} where llmctl has {text[excerpt]!r}"
