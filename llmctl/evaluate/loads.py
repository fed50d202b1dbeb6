"""Runs a comparison's loads one after another. A checkpoint that fails is left out, and the rest go on."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Protocol

from llmctl.core.errors import EngineGone, LlmctlError
from llmctl.core.reporter import Reporter, WithoutProgress
from llmctl.core.request import BASE, Json
from llmctl.data.examples import Example
from llmctl.engine.base import Engine, EngineInfo
from llmctl.evaluate.answer_cache import AnswerCache, size_on_disk
from llmctl.evaluate.answers import Answers, AskOptions, ask_all
from llmctl.evaluate.caching_engine import CachingEngine, NotCached
from llmctl.evaluate.drift import DriftMeter
from llmctl.evaluate.load_groups import LoadGroups, as_llmctl_error, leave_out
from llmctl.settings.intent import LoadSettings


class ModelHost(Protocol):
    """What a comparison asks of the machine that has the models. `llmctl.api.machine.Machine` is one."""

    def checkpoints(self, run: str) -> list[str]: ...

    def run_state(self, run: str) -> Json: ...

    def yield_to_trainer(self, lowers_priority: bool) -> int: ...

    def group_loads(self, settings: LoadSettings, prompts: list[str]) -> Json: ...

    def preview(self, settings: LoadSettings) -> EngineInfo: ...

    def engines(self, loads: Sequence[LoadSettings]) -> Generator[Engine, None, None]: ...

    def close(self) -> None: ...


class Loads:
    """The loads of one comparison, on a machine that `connect` reaches. Close it when they are done."""

    def __init__(self, connect: Callable[[], ModelHost], reporter: Reporter) -> None:
        self._connect = connect
        self._reporter = reporter
        self._host: ModelHost | None = None
        self.cached = 0  # How many answers and losses came from the cache.

    @property
    def host(self) -> ModelHost:
        """Returns the machine that has the models, and connects to it if need be."""
        if self._host is None:
            self._host = self._connect()
        return self._host

    def close(self) -> None:
        if self._host:
            self._host.close()
        self._host = None

    def answer(
        self, settings: LoadSettings, groups: LoadGroups, examples: Sequence[Example], ask_options: AskOptions
    ) -> Answers:
        """Has every model answer every example. Raises if the base, or every adapter, cannot be run."""
        answers = Answers(left_out=dict(groups.left_out))
        meter = DriftMeter(ask_options.with_drift_examples, self._reporter, ask_options.general)
        waiting = deque(groups.loads)
        errors: list[LlmctlError] = []
        while waiting:
            names = waiting.popleft()
            has_base = bool(answers.by_model) or not ask_options.asks_base
            models = groups.loaded_names(names)
            if not has_base:
                models = {BASE: BASE} | models
            ask = partial(
                ask_all,
                models=models,
                examples=examples,
                ask_options=ask_options,
                base_system=groups.system,
                meter=meter,
            )
            try:
                answers.add(self._ask_through_cache(groups.settings_for(settings, names), ask))
                continue
            except (LlmctlError, OSError) as error:
                errors.append(as_llmctl_error(error))
            self.close()  # A load that fails over SSH takes its connection with it.
            is_gone = isinstance(errors[-1], EngineGone)
            has_nothing_else_to_try = is_gone or settings.url or not names or len(groups.order) == 1
            if not has_base and has_nothing_else_to_try:
                raise errors[0]
            if is_gone:
                failed = [name for load in (names, *waiting) for name in load]
                waiting.clear()
            elif len(names) > 1:
                failed = []
                waiting.extendleft([name] for name in reversed(names))  # To find the one that is at fault.
            else:
                failed = names
                # A duplicate that was to be skipped now runs in place of its equal.
                waiting.extend([duplicate] for duplicate, name in groups.duplicates.items() if name in failed)
            answers.left_out |= {name: leave_out(name, errors[-1], self._reporter) for name in failed}
            if not has_base:
                waiting.appendleft([])  # If the bare base fails too, no adapter was at fault.
        has_only_base = answers.by_model.keys() <= {BASE}
        if errors and has_only_base:
            raise errors[-1]
        return answers

    @contextmanager
    def open_engine(self, settings: LoadSettings) -> Iterator[Engine]:
        """Loads the settings' models, and yields an engine that computes only what the cache lacks."""
        with closing(AnswerCache(self._reporter)) as cache, closing(self.host.engines([settings])) as engines:
            engine = CachingEngine(next(engines), cache)
            yield engine
            self.cached += engine.cached

    def _ask_through_cache(self, settings: LoadSettings, ask: Callable[..., Answers]) -> Answers:
        """Calls `ask` with an engine for these settings, and a reporter. If all is cached, no weights are loaded."""
        if not settings.url and size_on_disk():  # A server has loaded its weights already.
            with closing(AnswerCache(self._reporter)) as cache, suppress(NotCached):
                unloaded = CachingEngine(self.host.preview(settings), cache)
                answers = ask(unloaded, reporter=WithoutProgress(self._reporter))
                self.cached += unloaded.cached
                return answers
        with self.open_engine(settings) as engine:
            return ask(engine, reporter=self._reporter)
