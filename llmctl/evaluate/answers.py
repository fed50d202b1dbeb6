"""The base and each adapter answer the same rows, in as many loads as it takes."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from llmctl.batch.window import Job
from llmctl.data.conversations import NO_ANSWER, Answer
from llmctl.data.examples import TEXT_ONLY, Example
from llmctl.data.training import with_system
from llmctl.engine.base import Engine, EngineInfo
from llmctl.errors import GenerationError, LlmctlError, RequestError
from llmctl.evaluate.drift import Drift, DriftMeter
from llmctl.evaluate.scoring import Loss, run_all, score
from llmctl.evaluate.tasks.structured import NOT_JSON, parsed
from llmctl.events import Generation
from llmctl.prompts.messages import is_system
from llmctl.reporter import Reporter
from llmctl.request import BASE, Form, Request, Sampling


@dataclass(frozen=True)
class Asking:
    """How every row is asked."""

    sampling: Sampling = field(default_factory=Sampling)  # Greedy, unless it has a temperature.
    form: Form = field(default_factory=Form)
    loss_only: bool = False
    with_examples: bool = False  # Of drift.


@dataclass(frozen=True)
class Prediction:
    loss: Loss | None
    answer: Answer = NO_ANSWER
    reasoning: str | None = None
    cut_off: bool = False
    probabilities: dict[str, float] | None = None
    warning: str | None = None

    @property
    def text(self) -> str:
        return self.answer.shown or ""


@dataclass
class Answers:
    by_model: dict[str, list[Prediction | LlmctlError]] = field(default_factory=dict)  # One for each row.
    drifts: dict[str, Drift] = field(default_factory=dict)


def gather(
    engines: Iterable[Engine], examples: Sequence[Example], asking: Asking, system: str | None, reporter: Reporter
) -> Answers:
    """The first engine answers as the base too, with the `system` prompt of the first adapter if that is known."""
    found, meter = Answers(), DriftMeter(asking.with_examples, reporter)
    for engine in engines:
        adapters, is_first = _adapters(engine.info), not found.by_model
        if is_first and adapters and system is None:
            system = engine.info.model(adapters[0]).system
        if is_first and system is not None and system != engine.info.model(BASE).system:
            reporter.note(f"{BASE} gets the adapter's system prompt too.")
        models = [BASE] * is_first + adapters
        jobs = [
            _attempt(each, model, asking, system if model == BASE else None) for each in examples for model in models
        ]
        label = f"Comparing {', '.join(models)}"
        results = run_all(engine, jobs, label, "answers", reporter)
        found.by_model |= {model: results[n :: len(models)] for n, model in enumerate(models)}
        if not asking.loss_only:
            found.drifts |= meter.measure(engine, adapters)
    return found


def _adapters(info: EngineInfo) -> list[str]:
    names = [adapter.name for adapter in info.adapters]
    is_unlisted = info.default not in (*names, BASE, info.base_name)  # A server that does not list its adapters.
    return names + [info.default] * is_unlisted


def _attempt(example: Example, model: str, asking: Asking, system: str | None) -> Job[Prediction | LlmctlError]:
    """Of a row with several turns, the first: that is the one whose reference stands alone."""
    sampling = example.request.sampling.over(asking.sampling).over(Sampling(temperature=0))
    request = replace(example.request, model=model, sampling=sampling)
    if system is not None and request.messages and not is_system(request.messages[0]):
        request = with_system(request, system)
    try:
        loss = yield from _loss(example, request)
        if asking.loss_only:
            return Prediction(loss)
        return _predicted(loss, (yield asking.form.on(request)))
    except (RequestError, GenerationError) as error:
        return error.with_traceback(None)


def _loss(example: Example, request: Request) -> Job[Loss | None]:
    answer, request = example.answer, replace(request, choices=None)
    try:
        if answer != NO_ANSWER:
            return (yield from score(replace(request, reference_calls=[*answer.calls] or None), answer.text or ""))
        if example.caveat == TEXT_ONLY:
            with suppress(GenerationError):  # A single token has no loss, and nor has a server that cannot echo.
                return (yield from score(request, None))
    except RequestError as error:
        if error.code != "unsupported" and answer != NO_ANSWER:
            raise
    return None


def _predicted(loss: Loss | None, generation: Generation) -> Prediction:
    def arguments(text: str) -> Any:
        return text if (value := parsed(text, fenced=False)) is NOT_JSON else value

    calls = tuple({"name": call.name, "arguments": arguments(call.arguments)} for call in generation.tool_calls)
    finish, answer = generation.finish, Answer(generation.text, calls)
    return Prediction(
        loss, answer, generation.reasoning, finish.reason == "length", finish.probabilities, finish.warning
    )
