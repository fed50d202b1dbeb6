"""A chat's state, and how a message becomes a request that fits the context."""

import json
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from llmctl.cli.chat.answer import Answer
from llmctl.cli.chat.conversation import Conversation, Turn
from llmctl.cli.chat.views import View
from llmctl.cli.console import note
from llmctl.core.errors import LlmctlError, RequestError
from llmctl.core.events import Prompt
from llmctl.core.facts import Setup
from llmctl.core.request import Request, Sampling
from llmctl.engine.base import Engine
from llmctl.files.images import Image
from llmctl.settings.intent import LoadSettings


def engine_settings(settings: LoadSettings) -> LoadSettings:
    """The chat sends --system itself, so that /system can take it away again."""
    return replace(settings, system=None) if settings.system and not settings.strip_system else settings


class Session:
    def __init__(self, settings: LoadSettings, wait_for_engine: Callable[[], Engine], view: View) -> None:
        self.settings = settings
        self.view = view
        self.chat = Conversation(system=None if settings.strip_system else settings.system or None)
        self.model: str | None = None  # None is the engine's default.
        self.sampling = Sampling()  # What /set has changed.
        self.thinking: bool | None = None
        self.images: list[Image] = []  # For the next message.
        self.keeps_history = True  # If not, each message starts a new chat, as a classifier expects.
        self.last: Answer | None = None  # The last turn's answer, if it was made in this session.
        self._wait_for_engine = wait_for_engine
        self._tokens_per_byte = 0.0  # Of the last prompt.

    @cached_property
    def engine(self) -> Engine:
        engine = self._wait_for_engine()
        if self.chat.system is not None and (setup := self._setup_in(engine, self.model)):
            note(f"With this chat's own system prompt, it runs with: {setup.summary()}.")
        return engine

    @property
    def model_name(self) -> str:
        return self.model or self.engine.info.default

    def effective_sampling(self) -> Sampling:
        return self.sampling.over(self.engine.info.model(self.model).defaults)

    def setup(self, model: str | None) -> Setup | None:
        """Returns what a model runs with in this chat. None if its server does not say."""
        return self._setup_in(self.engine, model)

    def _setup_in(self, engine: Engine, model: str | None) -> Setup | None:
        setup = engine.info.model(model).setup
        if setup is None or self.chat.system is None:
            return setup
        return setup.with_given("system", self.chat.system, "this chat")

    def followed_by(self, text: str) -> list[Turn]:
        return self.chat.followed_by(text, self.images)[0 if self.keeps_history else -1 :]

    def request(self, turns: list[Turn]) -> Request:
        messages, tools = self.chat.messages(turns), self.chat.tools
        return Request(messages=messages, model=self.model, sampling=self.sampling, thinking=self.thinking, tools=tools)

    def render(self, request: Request) -> Prompt | None:
        """None if the engine cannot."""
        try:
            return self.engine.render(request)
        except RequestError as error:
            if error.code != "unsupported":
                raise
            return None

    def fitted(self, turns: list[Turn]) -> list[Turn]:
        """The newest turns that leave room for an answer: max_tokens, or a quarter of the context if that is less."""
        turns = turns[min(self.chat.unseen, len(turns) - 1) :]
        context = self.engine.info.context
        if context is None or len(turns) == 1:
            return turns
        budget = context - min(self.effective_sampling().max_tokens or context, context // 4)
        if self._tokens(turns) <= budget:
            return turns
        return turns[bisect_left(range(len(turns) - 1), True, key=lambda i: self._tokens(turns[i:]) <= budget) :]

    def _tokens(self, turns: list[Turn]) -> float:
        try:
            prompt = self.render(self.request(turns))
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return float("inf")
        return len(prompt.ids) if prompt and prompt.ids else self._bytes(turns) * self._tokens_per_byte

    def _bytes(self, turns: list[Turn]) -> int:
        return len(json.dumps(self.chat.messages(turns), ensure_ascii=False, default=repr).encode(errors="replace"))

    def submit(self, request: Request) -> Answer:
        """A refusal becomes the answer's error."""
        name, engine = request.model or self.model_name, self.engine
        try:
            return Answer(name, engine.submit(request))
        except LlmctlError as error:
            return Answer(name, error)

    def ask(self, text: str) -> None:
        """The images stay for the next try, unless the message has become part of the chat."""
        turns = self.followed_by(text)
        try:
            self.answer(turns)
        finally:
            if self.chat.turns and self.chat.turns[-1][0] is turns[-1][0]:
                self.images = []

    def answer(self, turns: list[Turn]) -> Answer:
        """Answer the last of `turns`, which then become the conversation. A refusal changes nothing."""
        kept = self.fitted(turns)
        while True:
            answer = self.submit(self.request(kept))
            self.view.follow(answer)
            if not (is_overflow(answer) and len(kept) > 1):
                break
            kept = kept[1:]
        if isinstance(answer.error, RequestError):
            raise answer.error
        self._record(turns, kept, answer)
        if answer.error:
            raise LlmctlError(answer.error.message, answer.error.fix or "/retry sends the message again.")
        note(f"{answer.model.rpartition('/')[2]} · {answer.summary(self.engine.info.context)}")
        return answer

    def _record(self, turns: list[Turn], kept: list[Turn], answer: Answer) -> None:
        if answer.error or (answer.stopped and answer.is_empty):
            if not self.chat.turns or turns != self.chat.before_last_answer():  # A failed retry keeps the old answer.
                self.chat.turns, self.last = turns, None
            return
        self.chat.turns = [*turns[:-1], [*turns[-1], answer.message()]]
        self.last = answer
        if answer.finish:
            self._tokens_per_byte = answer.finish.usage.prompt_tokens / self._bytes(kept)
        unseen = len(turns) - len(kept)
        if unseen > self.chat.unseen:
            which = "the oldest turn" if unseen == 1 else f"the {unseen} oldest turns"
            stays = " The system prompt stays." if self.chat.system else ""
            note(f"The context is full: dropped {which} from the prompt.{stays} /save still keeps all.", "yellow")
        self.chat.unseen = unseen


def is_overflow(answer: Answer) -> bool:
    return answer.error is not None and answer.error.code == "context_length_exceeded"
