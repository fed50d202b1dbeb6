"""Whether another program, given a written model and a chat, makes the prompt that llmctl makes."""

import operator
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Protocol

from llmctl.core.errors import LlmctlError
from llmctl.core.events import Prompt
from llmctl.core.request import Json, Message, Request
from llmctl.export.prompt import Prompting
from llmctl.export.questions import Questions
from llmctl.prompts import jinja, reshape
from llmctl.prompts.answers.reasoning import THINK
from llmctl.prompts.messages import read_messages

_SYSTEM, _USER, _ANSWER, _LATER = (
    {"role": role, "content": content}
    for role, content in (
        ("system", 'Answer in "one" line.\nUse {braces}.'),
        ("user", "订单 20240517 多少钱？🙂"),
        ("assistant", "It's ¥1,234.50."),
        ("user", "def f(x):\n    return x  # Is that all?"),
    )
)
# Only their prompts are compared.
HARD_CHATS: list[list[Message]] = [[_SYSTEM, _USER], [_USER, _ANSWER, _LATER], [_SYSTEM, _USER, _ANSWER, _LATER]]


@dataclass(frozen=True)
class Seen:
    """A chat's prompt in another program."""

    text: str  # An old Ollama does not tell, and it is empty.
    count: int  # Of its tokens.
    ids: list[int] | None = None  # No Ollama tells.


class Program(Protocol):
    name: str

    def prompt(self, chat: list[Message], tools: list[Json] | None = None) -> Seen: ...

    def retold(self, request: Request) -> Request:
        """Returns what is left of a request by the time that the program's template gets it."""


@dataclass(frozen=True)
class Trial:
    """What another program made of a written model."""

    program: str
    prompts: int = 0
    same_prompts: int = 0
    wrong_prompts: int = 0  # The other prompts differ only by a limit of the program, which no file can lift.
    answers: int = 0
    same_answers: int = 0
    difference: str | None = None  # In the first wrong prompt.
    limit: str | None = None  # The first limit that was met.
    error: str | None = None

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
    fix = "Nothing was written. If you will not use that program, --no-check writes the model all the same."
    return LlmctlError(f"{evidence}.", fix, code="wrong_prompts")


def chats_to_compare(prompting: Prompting, questions: Questions) -> list[Request]:
    """Returns the questions that are chats, and some harder chats, without those that llmctl itself refuses."""
    requests = [*questions.requests, *(Request(messages=chat) for chat in HARD_CHATS)]
    return [request for request in requests if request.messages and prompting.prompt(request)]


def as_sent(request: Request, prompting: Prompting) -> Request:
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
    program: Program, prompting: Prompting, requests: Sequence[Request], start: str, advance: Callable[[int], None]
) -> Trial:
    """Holds the program's prompts to llmctl's. `start` is what the program adds before a template's text."""
    trial = Trial(program.name)
    for request in requests:
        sent = as_sent(request, prompting)
        try:
            theirs = program.prompt(sent.messages or [], sent.tools)
        except LlmctlError as error:  # It must not hide the wrong prompts that came before.
            return replace(trial, error=error.message)
        trial = replace(trial, prompts=trial.prompts + 1)
        ours = prompting.prompter.render(request)
        closest = prompting.prompt(program.retold(sent)) or ours
        if _is_same(ours, theirs, start):
            trial = replace(trial, same_prompts=trial.same_prompts + 1)
        elif _is_same(closest, theirs, start):
            trial = replace(trial, limit=trial.limit or _what_is_lost(request))
        elif limit := (
            _tokenizer_limit(prompting, closest, theirs, start) or _template_limit(prompting, sent, theirs, start)
        ):
            trial = replace(trial, limit=trial.limit or limit)
        else:
            difference = trial.difference or _difference(closest, theirs, start)
            trial = replace(trial, wrong_prompts=trial.wrong_prompts + 1, difference=difference)
        advance(1)
    return trial


def _is_same(ours: Prompt, theirs: Seen, start: str) -> bool:
    if theirs.ids:
        return theirs.ids == ours.ids
    return theirs.count == len(ours.ids) and _has_same_text(ours, theirs, start)


def _has_same_text(ours: Prompt, theirs: Seen, start: str) -> bool:
    return not theirs.text or theirs.text.removeprefix(start) == ours.text.removeprefix(start)


def _what_is_lost(request: Request) -> str:
    if any("alpaca" in message for message in request.messages or ()):
        return "a chat has no field for a row's input, so it follows the instruction"
    if request.tools:
        return "it reorders the keys of tools and their arguments, and drops those that it does not know"
    return "it joins messages of one role that follow each other"


def _tokenizer_limit(prompting: Prompting, ours: Prompt, theirs: Seen, start: str) -> str | None:
    """Names the known reason why the program makes other tokens of the right text, if there is one."""
    tokenizer = prompting.tokenizer
    added = set(tokenizer.added.values())
    if not _has_same_text(ours, theirs, start):
        return None
    if theirs.ids and [n for n in theirs.ids if n in added] != [n for n in ours.ids if n in added]:
        return None
    if _is_same(Prompt(ours.text, tokenizer.encode(ours.text, False)), theirs, start):
        return "the text is the same, but it is encoded whole, and the trainer encodes it in parts"
    has_marks = any(unicodedata.category(char).startswith("M") for char in ours.text)
    if has_marks or not unicodedata.is_normalized("NFC", ours.text):
        return "the text is the same, but its accents or other marks become other tokens"
    if tokenizer.adds_space and abs(theirs.count - len(ours.ids)) <= sum(n in added for n in ours.ids):
        return "the text is the same, but a space is added or left out after a special token"
    return None


def _template_limit(prompting: Prompting, request: Request, theirs: Seen, start: str) -> str | None:
    """Names the known reason why the program makes other text with the right template, if there is one."""
    chat = request.messages or []
    text = theirs.text.removeprefix(start)
    has_wide_spaces = any(char.isspace() and not char.isascii() for char in text)
    ours = prompting.text(chat, tools=request.tools).removeprefix(start)
    if has_wide_spaces and "".join(text.split()) == "".join(ours.split()):
        return "it does not trim spaces beyond ASCII, such as the ideographic one"
    roles = [message["role"] for message in chat if message is not chat[0] or message["role"] != "system"]
    if roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]:
        return None
    variables = prompting.tokenizer.special_tokens | {"tools": request.tools}
    if text == jinja.attempt(prompting.template(), chat, variables).removeprefix(start):
        return "it gives the template a chat as it stands, and llmctl first moves what the template would lose"
    return None


def _difference(ours: Prompt, theirs: Seen, start: str) -> str:
    if _has_same_text(ours, theirs, start):
        return f"the same text becomes {theirs.count} tokens where llmctl has {len(ours.ids)}, or other ones"
    text = ours.text.removeprefix(start)
    other = theirs.text.removeprefix(start)
    at = max(0, sum(takewhile(bool, map(operator.eq, text, other))) - 10)  # A little before they part.
    return f"it has {other[at : at + 50]!r} where llmctl has {text[at : at + 50]!r}"
