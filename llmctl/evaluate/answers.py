"""Has the base and each adapter answer the same rows, and scores the rows' references."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from llmctl.batch.window import Job
from llmctl.core.errors import GenerationError, LlmctlError, RequestError
from llmctl.core.events import Generation
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE, Form, Json, Request, Sampling
from llmctl.data.answer_kinds import NOT_JSON, key_of, parsed
from llmctl.data.conversations import NO_ANSWER, Answer
from llmctl.data.examples import Example
from llmctl.data.grounding import for_model
from llmctl.data.training import with_system
from llmctl.engine.base import Engine, ModelInfo
from llmctl.evaluate.drift import Drift, DriftMeter
from llmctl.evaluate.general_prompts import GeneralPrompt
from llmctl.evaluate.scoring import Loss, run_all, score
from llmctl.prompts.messages import is_system

_TOKENS_PAST_LABEL = 16  # Enough to show what the base writes in place of a label.


class HeadAsker(Protocol):
    """What puts a row to a model with a head. `heads.HeadComparison` is one."""

    def predict(self, example: Example, model: str, info: ModelInfo, raw: bool) -> "Job[Prediction]": ...


@dataclass(frozen=True)
class AskOptions:
    """The options with which every row is put to every model."""

    sampling: Sampling
    form: Form = field(default_factory=Form)
    loss_only: bool = False
    with_drift_examples: bool = False
    general: tuple[GeneralPrompt, ...] = ()  # The user's own prompts for drift.
    longest_label: int | None = None  # In bytes. If it is set, the base stops once its answer is too long for a label.
    raw: bool = False
    heads: HeadAsker | None = None
    asks_base: bool = True  # A base that writes is no rival to heads alone.


@dataclass(frozen=True)
class Prediction:
    """One model's answer to a row, with its loss on the row's reference."""

    loss: Loss | None
    answer: Answer = NO_ANSWER
    reasoning: str | None = None
    cut_off: bool = False
    probabilities: dict[str, float] | None = None
    warning: str | None = None
    confidence: float | None = None
    is_abandoned: bool = False  # It was cut off before the token limit, since it could no longer be a label.
    is_deployed: bool = False  # It is from a copy that --against names, which has no loss.
    grounded: Example | None = None  # The row with its boxes as this model writes them, if it has any.

    @property
    def text(self) -> str:
        return self.answer.shown or ""

    def matches(self, other: "Prediction") -> bool:
        """Returns whether another answer has the same text, as far as this one was written."""
        if self.is_abandoned:
            return other.text.startswith(self.text.rstrip("\ufffd"))  # It may end in half a character.
        return other.text == self.text


@dataclass
class Answers:
    """The predictions of all the models of a comparison, and what was measured beside them."""

    base_name: str = BASE  # The base's folder name or Hub id.
    by_model: dict[str, list[Prediction | LlmctlError]] = field(default_factory=dict)  # An entry for each row.
    drifts: dict[str, Drift] = field(default_factory=dict)
    samplings: dict[str, Sampling] = field(default_factory=dict)  # With each model's own defaults filled in.
    left_out: dict[str, Json] = field(default_factory=dict)  # The `code` and `reason` of each model that failed.

    def as_given(self, examples: Sequence[Example]) -> list[Example]:
        """Returns the examples with any boxes as the last model was given them."""
        outcomes = list(self.by_model.values())[-1]
        grounded = [outcome.grounded if isinstance(outcome, Prediction) else None for outcome in outcomes]
        return [given or example for given, example in zip(grounded, examples, strict=True)]

    def add(self, other: "Answers") -> None:
        """Takes in the results of another load."""
        self.base_name = other.base_name
        self.by_model |= other.by_model
        self.drifts |= other.drifts
        self.samplings |= other.samplings


def ask_all(
    engine: Engine,
    models: dict[str, str],
    examples: Sequence[Example],
    ask_options: AskOptions,
    base_system: str | None,
    meter: DriftMeter,
    reporter: Reporter,
) -> Answers:
    """Has each model answer each example. `models` maps their names in the comparison to those in the engine."""
    if BASE in models.values() and base_system not in (None, engine.info.model(BASE).system):
        reporter.note(f"{BASE} gets the adapter's system prompt too.")
    # Row by row, so that each model's results are every len(models)-th.
    jobs = [
        _predict(example, model, engine.info.model(model), ask_options, base_system if model == BASE else None)
        for example in examples
        for model in models.values()
    ]
    results = run_all(engine, jobs, f"Comparing {', '.join(models)}", "answers", reporter)
    adapters = [model for model in models.values() if model != BASE and not engine.info.model(model).head]
    has_drift = not ask_options.loss_only and (adapters or not ask_options.heads)
    drifts = meter.measure(engine, adapters) if has_drift else {}
    return Answers(
        base_name=engine.info.base_name,
        by_model={name: results[index :: len(models)] for index, name in enumerate(models)},
        drifts={name: drifts[model] for name, model in models.items() if model in drifts},
        samplings={
            name: ask_options.sampling.over(engine.info.model(model).defaults) for name, model in models.items()
        },
    )


def _predict(
    example: Example, model: str, info: ModelInfo, ask_options: AskOptions, system: str | None
) -> Job[Prediction | LlmctlError]:
    """Scores an example's reference and answers its prompt. Returns the error if either fails.

    `system` is added to a chat that has no system message.
    """
    try:
        if info.head and ask_options.heads:
            return (yield from ask_options.heads.predict(example, model, info, ask_options.raw))
        example = for_model(example, info.boxes)
        request = replace(example.request, model=model, sampling=example.request.sampling.over(ask_options.sampling))
        if system is not None and request.messages and not is_system(request.messages[0]):
            request = with_system(request, system)
        loss = yield from _reference_loss(example, request)
        if ask_options.loss_only:
            prediction = Prediction(loss)
        else:
            request = ask_options.form.on(replace(request, confidence=True))
            prediction = yield from _answer(request, loss, ask_options.longest_label if model == BASE else None)
        return replace(prediction, grounded=example) if example.grounding else prediction
    except (RequestError, GenerationError) as error:
        return error.with_traceback(None)


def _answer(request: Request, loss: Loss | None, longest_label: int | None) -> Job[Prediction]:
    """Answers a request. With `longest_label`, it gives up on an answer that is already too long to be a label.

    A base that was never taught the labels writes an essay for each row, which takes most of a comparison's time.
    An answer that may still become a label, as after reasoning, is asked for again with the whole limit.
    """
    if longest_label and request.sampling.max_tokens is None and not request.sampling.temperature:
        brief = replace(request.sampling, max_tokens=longest_label + _TOKENS_PAST_LABEL)  # A token has a byte or more.
        prediction = to_prediction(loss, (yield replace(request, sampling=brief)))
        if not prediction.cut_off:
            return prediction
        if len(key_of(prediction.text)) > longest_label:
            return replace(prediction, is_abandoned=True)
    return to_prediction(loss, (yield request))


def _reference_loss(example: Example, request: Request) -> Job[Loss | None]:
    """Returns the loss of an example's reference, or of a whole text. Returns None if there is no loss."""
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


def to_prediction(loss: Loss | None, generation: Generation) -> Prediction:
    calls = tuple({"name": call.name, "arguments": json_or_text(call.arguments)} for call in generation.tool_calls)
    return Prediction(
        loss=loss,
        answer=Answer(generation.text, calls),
        reasoning=generation.reasoning,
        cut_off=generation.finish.reason == "length",
        probabilities=generation.finish.probabilities,
        warning=generation.finish.warning,
        confidence=generation.confidence,
    )


def json_or_text(text: str) -> Any:
    value = parsed(text, fenced=False)
    return text if value is NOT_JSON else value
