"""A chat's state, and how a message becomes a request that fits the context."""

import json
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from llmctl.cli.chat.answer import LiveAnswer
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
    """Returns the settings to load with. The chat sends --system itself, so that /system can take it away again."""
    return replace(settings, system=None) if settings.system and not settings.strip_system else settings


class Session:
    """One chat: its conversation, what the commands have set, and the engine and view that answer it."""

    def __init__(self, settings: LoadSettings, wait_for_engine: Callable[[], Engine], view: View) -> None:
        self.settings = settings
        self.view = view
        self.chat = Conversation(system=None if settings.strip_system else settings.system or None)
        self.model: str | None = None  # None is the engine's default.
        self.sampling = Sampling()  # What /set has changed.
        self.thinking: bool | None = None
        self.images: list[Image] = []  # For the next message.
        self.chosen_history: bool | None = None  # What /history has set, if anything.
        self.last: LiveAnswer | None = None  # The last turn's answer, if it was made in this session.
        self._wait_for_engine = wait_for_engine
        self._has_noted_lone_messages = False
        self._tokens_per_byte = 0.0  # Measured on the last prompt.

    @cached_property
    def engine(self) -> Engine:
        """The engine. The first use waits for it to load."""
        engine = self._wait_for_engine()
        if self.chat.system is not None and (setup := self._setup_in(engine, self.model)):
            note(f"With this chat's own system prompt, it runs with: {setup.summary()}.")
        return engine

    @property
    def model_name(self) -> str:
        return self.model or self.engine.info.default

    def effective_sampling(self) -> Sampling:
        """Returns the sampling that the next answer gets: what /set has changed, over the model's defaults."""
        return self.sampling.over(self.engine.info.model(self.model).defaults)

    def setup(self, model: str | None) -> Setup | None:
        """Returns what a model runs with in this chat, or None if its server does not say."""
        return self._setup_in(self.engine, model)

    def _setup_in(self, engine: Engine, model: str | None) -> Setup | None:
        setup = engine.info.model(model).setup
        if setup is None or self.chat.system is None:
            return setup
        return setup.with_given("system", self.chat.system, "this chat")

    def followed_by(self, text: str) -> list[Turn]:
        """Returns the turns to send for a new message, which gets the images that are waiting."""
        turns = self.chat.followed_by(text, self.images)
        return turns if len(turns) == 1 or self.keeps_history() else turns[-1:]

    def keeps_history(self) -> bool:
        """Returns whether a message follows the chat so far. If not, it starts a new chat, as a classifier expects."""
        model = self.engine.info.model(self.model)
        if model.head:
            return False
        return not model.classifies if self.chosen_history is None else self.chosen_history

    def request(self, turns: list[Turn]) -> Request:
        return Request(
            messages=self.chat.messages(turns),
            model=self.model,
            sampling=self.sampling,
            thinking=self.thinking,
            tools=self.chat.tools,
        )

    def render(self, request: Request) -> Prompt | None:
        """Returns the prompt that a request would run, or None if the engine cannot show it."""
        try:
            return self.engine.render(request)
        except RequestError as error:
            if error.code != "unsupported":
                raise
            return None

    def turns_that_fit(self, turns: list[Turn]) -> list[Turn]:
        """Returns the newest turns that leave room for an answer: max_tokens, or at most a quarter of the context."""
        first_seen = min(self.chat.unseen, len(turns) - 1)
        turns = turns[first_seen:]
        context = self.engine.info.context
        if context is None or len(turns) == 1:
            return turns
        answer_room = min(self.effective_sampling().max_tokens or context, context // 4)

        def fits_without(dropped: int) -> bool:
            return self._prompt_tokens(turns[dropped:]) <= context - answer_room

        if fits_without(0):
            return turns
        fewest_dropped = bisect_left(range(len(turns) - 1), True, key=fits_without)  # The last turn always stays.
        return turns[fewest_dropped:]

    def _prompt_tokens(self, turns: list[Turn]) -> float:
        """Returns the length of the turns' prompt. If the engine cannot say, it is estimated from the last prompt."""
        try:
            prompt = self.render(self.request(turns))
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return float("inf")
        return len(prompt.ids) if prompt and prompt.ids else self._json_bytes(turns) * self._tokens_per_byte

    def _json_bytes(self, turns: list[Turn]) -> int:
        return len(json.dumps(self.chat.messages(turns), ensure_ascii=False, default=repr).encode(errors="replace"))

    def submit(self, request: Request) -> LiveAnswer:
        """Submits a request, and returns its answer at once. A refusal becomes the answer's error."""
        name = request.model or self.model_name
        engine = self.engine  # A failure to load is no refusal of this request.
        try:
            return LiveAnswer(name, engine.submit(request))
        except LlmctlError as error:
            return LiveAnswer(name, error)

    def ask(self, text: str) -> None:
        """Sends a new message. Its images stay for the next try, unless the message has become part of the chat."""
        turns = self.followed_by(text)
        if self.chat.turns and self.chosen_history is None and self.engine.info.model(self.model).classifies:
            self._note_lone_messages()
        try:
            self.answer(turns)
        finally:
            is_in_chat = self.chat.turns and self.chat.turns[-1][0] is turns[-1][0]
            if is_in_chat:
                self.images = []

    def _note_lone_messages(self) -> None:
        if not self._has_noted_lone_messages and not self.engine.info.model(self.model).head:
            note("It was trained to label one message, so each starts a new chat. /history on changes that.")
        self._has_noted_lone_messages = True

    def answer(self, turns: list[Turn]) -> LiveAnswer:
        """Answers the last of `turns`, which then become the conversation. A refusal changes nothing."""
        kept = self.turns_that_fit(turns)
        while True:  # If the engine finds the prompt too long after all, the oldest turn goes.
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

    def _record(self, turns: list[Turn], kept: list[Turn], answer: LiveAnswer) -> None:
        """Makes `turns` and their answer the conversation. `kept` are the turns that the prompt had room for."""
        if answer.error or (answer.stopped and answer.is_empty):
            is_retry = self.chat.turns and turns == self.chat.before_last_answer()
            if not is_retry:  # A failed retry keeps the old answer.
                self.chat.turns = turns
                self.last = None
            return
        self.chat.turns = [*turns[:-1], [*turns[-1], answer.message()]]
        self.last = answer
        if answer.finish:
            self._tokens_per_byte = answer.finish.usage.prompt_tokens / self._json_bytes(kept)
        unseen = len(turns) - len(kept)
        if unseen > self.chat.unseen:
            which = "the oldest turn" if unseen == 1 else f"the {unseen} oldest turns"
            stays = " The system prompt stays." if self.chat.system else ""
            note(f"The context is full: dropped {which} from the prompt.{stays} /save still keeps all.", "yellow")
        self.chat.unseen = unseen


def is_overflow(answer: LiveAnswer) -> bool:
    """Returns whether an answer was refused because its prompt is longer than the context."""
    return answer.error is not None and answer.error.code == "context_length_exceeded"
