"""Measures forgetting: how far an adapter has moved the base on prompts that it was not trained for.

The base writes an answer, and both then score those very tokens. Engines give only the likeliest few alternatives, so
the KL is exact over those that both list, and estimated from the drawn token for the rest, which leaves it unbiased.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from llmctl.batch.window import Job
from llmctl.core import limits
from llmctl.core.errors import EngineGone, GenerationError, RequestError
from llmctl.core.events import TokenScore
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import BASE, UNSHAPED, Request
from llmctl.engine.base import Engine
from llmctl.evaluate.noise import Average
from llmctl.evaluate.scoring import run_all

T = TypeVar("T")
PROMPTS = (
    "Why does ice float on water?",
    "Write two lines of a poem about autumn.",
    "What is 17 times 6? Show your working.",
    "Write a Python function that reverses a string.",
    "Suggest a quick dinner for two.",
    "Who was Marie Curie?",
    "为什么天空是蓝色的？",
    "写一句关于春天的诗。",
    "把“谢谢你的帮助”翻译成英文。",
    "小明有12个苹果，吃了5个，还剩几个？",
    "给我三条改善睡眠的建议。",
    "简单介绍一下长城。",
)
_ANSWER_TOKENS = 32
_EXAMPLES_SHOWN = 3
_MIN_PROBABILITY = 1e-6  # Keeps a logarithm finite where the listed tokens take up all the probability.
_PLAIN = replace(UNSHAPED, max_tokens=_ANSWER_TOKENS, stop=())


@dataclass(frozen=True)
class DriftExample:
    """A general prompt, with the starts of the base's and the adapter's greedy answers."""

    prompt: str
    kl: float
    base: str
    adapter: str


@dataclass(frozen=True)
class Drift:
    """How far one adapter is from the base, and the prompts on which it is furthest."""

    kl: Average  # In nats a token, by prompt.
    worst: list[DriftExample]


@dataclass(frozen=True)
class _BaseAnswer:
    """An answer that the base sampled for a general prompt, with the request that scores it."""

    prompt: str
    scoring: Request
    scores: Sequence[TokenScore]  # The base's.
    greedy: str


class DriftMeter:
    """Measures the adapters of one engine after another, against answers that the base gave in the first."""

    def __init__(self, with_examples: bool, reporter: Reporter) -> None:
        self._with_examples = with_examples
        self._reporter = reporter
        self._base_answers: list[_BaseAnswer] = []
        self._has_asked_base = False

    def measure(self, engine: Engine, models: list[str]) -> dict[str, Drift]:
        """Returns the drift of each of these adapters that can be measured."""
        if self._has_asked_base and not self._base_answers:
            return {}
        drifts = {}
        with self._reporter.task("Measuring drift"):
            if not self._has_asked_base:
                with self._noting_failure("Drift is not measured."):
                    jobs = [self._ask_base(engine, prompt, seed) for seed, prompt in enumerate(PROMPTS)]
                    self._base_answers = [answer for answer in _run_quietly(engine, jobs) if answer.scores]
                self._has_asked_base = True
            if not self._base_answers:
                return {}
            for model in models:
                with self._noting_failure(f"The drift of {model} is not measured."):
                    drifts[model] = self._drift(engine, model)
        return drifts

    @contextmanager
    def _noting_failure(self, note: str) -> Iterator[None]:
        """Turns a failed request into a note, since a comparison can do without drift."""
        try:
            yield
        except EngineGone:
            raise
        except (RequestError, GenerationError) as error:
            self._reporter.note(f"{note} {error}")

    def _drift(self, engine: Engine, model: str) -> Drift:
        jobs = [_token_scores(replace(answer.scoring, model=model)) for answer in self._base_answers]
        estimates = [
            sum(map(kl_at, answer.scores, adapter_scores)) / len(answer.scores)
            for answer, adapter_scores in zip(self._base_answers, _run_quietly(engine, jobs), strict=True)
        ]
        if not all(map(math.isfinite, estimates)):
            raise GenerationError("Its probabilities are not finite numbers.")
        kls = [max(0, estimate) for estimate in estimates]
        examples = self._worst_examples(engine, model, kls) if self._with_examples else []
        return Drift(Average(kls, [len(answer.scores) for answer in self._base_answers]), examples)

    def _worst_examples(self, engine: Engine, model: str, kls: list[float]) -> list[DriftExample]:
        """Has the adapter answer the prompts on which it has drifted most."""
        worst = sorted(zip(kls, self._base_answers, strict=True), key=lambda pair: -pair[0])[:_EXAMPLES_SHOWN]
        texts = _run_quietly(engine, [_greedy_answer(base.prompt, model) for _, base in worst])
        return [DriftExample(base.prompt, kl, base.greedy, text) for (kl, base), text in zip(worst, texts, strict=True)]

    def _ask_base(self, engine: Engine, prompt: str, seed: int) -> Job[_BaseAnswer]:
        ids = engine.render(_greedy_request(prompt, BASE)).ids
        written = yield Request(prompt=ids, model=BASE, sampling=replace(_PLAIN, temperature=1, seed=seed))
        scoring = Request(prompt=ids, model=BASE, reference=written.text, logprobs=limits.TOP_LOGPROBS)
        scores = (yield from _token_scores(scoring)) if written.text else ()
        greedy = (yield from _greedy_answer(prompt, BASE)) if self._with_examples else ""
        # The last score is of an end of text that the base did not draw.
        return _BaseAnswer(prompt, scoring, scores[:-1], greedy)


def kl_at(base: TokenScore, tuned: TokenScore) -> float:
    """Estimates KL(base ‖ tuned) at one position, from the scores of a token that the base drew."""
    base_top = _top_logprobs(base)
    tuned_top = _top_logprobs(tuned)
    listed = base_top.keys() & tuned_top.keys()
    kl = sum(math.exp(base_top[token]) * (base_top[token] - tuned_top[token]) for token in listed)

    # All other tokens count as one lump.
    base_rest = max(1 - sum(math.exp(base_top[token]) for token in listed), _MIN_PROBABILITY)
    tuned_rest = max(1 - sum(math.exp(tuned_top[token]) for token in listed), _MIN_PROBABILITY)
    rest_log_ratio = math.log(base_rest / tuned_rest)
    kl += base_rest * rest_log_ratio

    # A drawn token from inside the lump is a sample of the divergence that lumping hides.
    if not any(piece == base.piece for _, piece in listed):
        kl += (base.logprob or 0) - (tuned.logprob or 0) - rest_log_ratio
    return kl


def _top_logprobs(score: TokenScore) -> dict[tuple[int | None, bytes], float]:
    return {(token.id, token.piece): token.logprob or 0 for token in score.top[: limits.TOP_LOGPROBS]}


def _run_quietly(engine: Engine, jobs: list[Job[T]]) -> list[T]:
    return run_all(engine, jobs, label="", unit="", reporter=SILENT)


def _greedy_request(prompt: str, model: str) -> Request:
    messages = [{"role": "user", "content": prompt}]
    return Request(messages=messages, model=model, thinking=False, sampling=replace(_PLAIN, temperature=0))


def _greedy_answer(prompt: str, model: str) -> Job[str]:
    answer = yield _greedy_request(prompt, model)
    return f"{answer.text}…" if answer.finish.reason == "length" else answer.text


def _token_scores(request: Request) -> Job[list[TokenScore]]:
    return (yield request).prompt_scores
