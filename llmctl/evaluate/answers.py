"""The base and each adapter answer the same rows, and their references are scored."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from llmctl.batch.window import Job
from llmctl.core.errors import GenerationError, LlmctlError, RequestError
from llmctl.core.events import Generation
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE, Form, Json, Request, Sampling
from llmctl.data.answer_kinds import NOT_JSON, parsed
from llmctl.data.conversations import NO_ANSWER, Answer
from llmctl.data.examples import Example
from llmctl.data.training import with_system
from llmctl.engine.base import Engine
from llmctl.evaluate.drift import Drift, DriftMeter
from llmctl.evaluate.scoring import Loss, run_all, score
from llmctl.prompts.messages import is_system


@dataclass(frozen=True)
class Asking:
    """How every row is asked."""

    sampling: Sampling
    form: Form = field(default_factory=Form)
    loss_only: bool = False
    with_drift_examples: bool = False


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
    base_name: str = BASE  # The base's folder name or Hub id.
    by_model: dict[str, list[Prediction | LlmctlError]] = field(default_factory=dict)  # One for each row.
    drifts: dict[str, Drift] = field(default_factory=dict)
    samplings: dict[str, Sampling] = field(default_factory=dict)  # With each model's own defaults filled in.
    left_out: dict[str, Json] = field(default_factory=dict)  # The `code` and `reason` of each that could not be run.

    def add(self, other: "Answers") -> None:
        self.base_name = other.base_name
        self.by_model |= other.by_model
        self.drifts |= other.drifts
        self.samplings |= other.samplings


def ask_all(
    engine: Engine,
    models: dict[str, str],
    examples: Sequence[Example],
    asking: Asking,
    base_system: str | None,
    meter: DriftMeter,
    reporter: Reporter,
) -> Answers:
    """Has each model answer each example. `models` maps their names in the comparison to those in the engine."""
    if BASE in models.values() and base_system not in (None, engine.info.model(BASE).system):
        reporter.note(f"{BASE} gets the adapter's system prompt too.")
    jobs = [
        _attempt(example, model, asking, base_system if model == BASE else None)
        for example in examples
        for model in models.values()
    ]
    results = run_all(engine, jobs, f"Comparing {', '.join(models)}", "answers", reporter)
    adapters = [model for model in models.values() if model != BASE]
    drifts = {} if asking.loss_only else meter.measure(engine, adapters)
    return Answers(
        base_name=engine.info.base_name,
        by_model={name: results[index :: len(models)] for index, name in enumerate(models)},
        drifts={name: drifts[model] for name, model in models.items() if model in drifts},
        samplings={name: asking.sampling.over(engine.info.model(model).defaults) for name, model in models.items()},
    )


def _attempt(example: Example, model: str, asking: Asking, system: str | None) -> Job[Prediction | LlmctlError]:
    """Scores an example's reference, and answers it. Of several turns, only the first one's reference stands alone."""
    request = replace(example.request, model=model, sampling=example.request.sampling.over(asking.sampling))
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
    answer = example.answer
    request = replace(request, choices=None)
    try:
        if answer != NO_ANSWER:
            return (yield from score(replace(request, reference_calls=[*answer.calls] or None), answer.text or ""))
        if example.is_text_only:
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
    finish = generation.finish
    answer = Answer(generation.text, calls)
    return Prediction(
        loss, answer, generation.reasoning, finish.reason == "length", finish.probabilities, finish.warning
    )
