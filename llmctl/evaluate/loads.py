"""Runs a lineup's loads one after another. A checkpoint that fails is left out, and the rest go on."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Protocol

from llmctl.core.errors import EngineGone, LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE, Json
from llmctl.data.examples import Example
from llmctl.engine.base import Engine
from llmctl.evaluate.answers import Answers, Asking, ask_all
from llmctl.evaluate.drift import DriftMeter
from llmctl.evaluate.load_groups import Lineup, as_llmctl_error, leave_out
from llmctl.settings.intent import LoadSettings


class ModelHost(Protocol):
    """What a comparison asks of the machine that has the models. `llmctl.api.machine.Machine` is one."""

    def checkpoints(self, run: str) -> list[str]: ...

    def line_up(self, settings: LoadSettings, prompts: list[str]) -> Json: ...

    def engines(self, loads: Sequence[LoadSettings]) -> Generator[Engine, None, None]: ...

    def close(self) -> None: ...


class Loads:
    """The loads of one comparison, on a machine that `connect` reaches. Close it when they are done."""

    def __init__(self, connect: Callable[[], ModelHost], reporter: Reporter) -> None:
        self._connect = connect
        self._reporter = reporter
        self._host: ModelHost | None = None

    @property
    def host(self) -> ModelHost:
        if self._host is None:
            self._host = self._connect()
        return self._host

    def close(self) -> None:
        if self._host:
            self._host.close()
        self._host = None

    def answer(self, settings: LoadSettings, lineup: Lineup, examples: Sequence[Example], asking: Asking) -> Answers:
        """Has every model answer every example. Raises if the base, or every adapter, cannot be run."""
        answers = Answers(left_out=dict(lineup.left_out))
        meter = DriftMeter(asking.with_drift_examples, self._reporter)
        waiting = deque(lineup.loads)
        errors: list[LlmctlError] = []
        while waiting:
            names = waiting.popleft()
            has_base = bool(answers.by_model)
            models = lineup.loaded_names(names) if has_base else {BASE: BASE} | lineup.loaded_names(names)
            try:
                with closing(self.host.engines([lineup.settings_for(settings, names)])) as engines:
                    answers.add(ask_all(next(engines), models, examples, asking, lineup.system, meter, self._reporter))
                continue
            except (LlmctlError, OSError) as error:
                errors.append(as_llmctl_error(error))
            self.close()  # A load that fails over SSH takes its connection with it.
            is_gone = isinstance(errors[-1], EngineGone)
            if not has_base and (is_gone or settings.url or not names or len(lineup.order) == 1):
                raise errors[0]
            if is_gone:
                failed = [name for load in (names, *waiting) for name in load]
                waiting.clear()
            elif len(names) > 1:
                failed = []
                waiting.extendleft([name] for name in reversed(names))  # To find the one that is at fault.
            else:
                failed = names
                waiting.extend([twin] for twin, name in lineup.twins.items() if name in failed)
            answers.left_out |= {name: leave_out(name, errors[-1], self._reporter) for name in failed}
            if not has_base:
                waiting.appendleft([])  # If the bare base fails too, no adapter was at fault.
        if errors and len(answers.by_model) == 1:
            raise errors[-1]
        return answers
