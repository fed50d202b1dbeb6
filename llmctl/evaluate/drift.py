"""Forgetting: how far an adapter has moved the base on prompts that it was not trained for.

The base writes an answer, and both then score those very tokens. Engines give only the likeliest few alternatives, so
the KL is exact over those that both list, and estimated from the drawn token for the rest, which leaves it unbiased.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from llmctl.batch.window import Job
from llmctl.core import limits
from llmctl.core.errors import EngineGone, GenerationError, RequestError
from llmctl.core.events import TokenScore
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import BASE, UNSHAPED, Request
from llmctl.engine.base import Engine
from llmctl.evaluate.noise import Average
from llmctl.evaluate.scoring import run_all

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
_TOKENS, _WORST = 32, 3
_PLAIN = replace(UNSHAPED, max_tokens=_TOKENS, stop=())


@dataclass(frozen=True)
class Example:
    prompt: str
    kl: float
    base: str  # The starts of the greedy answers.
    adapter: str


@dataclass(frozen=True)
class Drift:
    kl: Average  # In nats a token, by prompt.
    worst: list[Example]


@dataclass(frozen=True)
class _Sample:
    prompt: str
    scoring: Request
    scores: Sequence[TokenScore]  # The base's.
    greedy: str


class DriftMeter:
    """It takes the base's answers from the first engine, and measures the adapters of that and later ones."""

    def __init__(self, with_examples: bool, reporter: Reporter) -> None:
        self._with_examples = with_examples
        self._reporter = reporter
        self._samples: list[_Sample] = []
        self._has_asked_base = False

    def measure(self, engine: Engine, models: list[str]) -> dict[str, Drift]:
        """Returns the drift of each of these adapters that can be measured."""
        if self._has_asked_base and not self._samples:
            return {}
        drifts = {}
        with self._reporter.task("Measuring drift"):
            if not self._has_asked_base:
                with self._noting_failure("Drift is not measured."):
                    jobs = [self._sample(engine, prompt, seed) for seed, prompt in enumerate(PROMPTS)]
                    self._samples = [sample for sample in run_all(engine, jobs, "", "", SILENT) if sample.scores]
                self._has_asked_base = True
            for model in models if self._samples else ():
                with self._noting_failure(f"The drift of {model} is not measured."):
                    drifts[model] = self._drift(engine, model)
        return drifts

    @contextmanager
    def _noting_failure(self, note: str) -> Iterator[None]:
        try:
            yield
        except EngineGone:
            raise
        except (RequestError, GenerationError) as error:
            self._reporter.note(f"{note} {error}")

    def _drift(self, engine: Engine, model: str) -> Drift:
        jobs = [_scores(replace(sample.scoring, model=model)) for sample in self._samples]
        pairs = zip(self._samples, run_all(engine, jobs, "", "", SILENT), strict=True)
        estimates = [sum(map(kl_at, sample.scores, own)) / len(sample.scores) for sample, own in pairs]
        if not all(map(math.isfinite, estimates)):
            raise GenerationError("Its probabilities are not finite numbers.")
        kls = [max(0, estimate) for estimate in estimates]
        ranked = sorted(zip(kls, self._samples, strict=True), key=lambda pair: -pair[0])
        worst = ranked[:_WORST] if self._with_examples else []
        answers = run_all(engine, [_greedy(sample.prompt, model) for _, sample in worst], "", "", SILENT)
        examples = [Example(each.prompt, kl, each.greedy, own) for (kl, each), own in zip(worst, answers, strict=True)]
        return Drift(Average(kls, [len(sample.scores) for sample in self._samples]), examples)

    def _sample(self, engine: Engine, prompt: str, seed: int) -> Job[_Sample]:
        ids = engine.render(_asking(prompt, BASE)).ids
        written = yield Request(prompt=ids, model=BASE, sampling=replace(_PLAIN, temperature=1, seed=seed))
        scoring = Request(prompt=ids, model=BASE, reference=written.text, logprobs=limits.TOP_LOGPROBS)
        scores = (yield from _scores(scoring)) if written.text else ()
        # The last is an end of text that the base did not draw.
        return _Sample(prompt, scoring, scores[:-1], (yield from _greedy(prompt, BASE)) if self._with_examples else "")


def kl_at(base: TokenScore, tuned: TokenScore) -> float:
    """KL(base ‖ tuned) at one position, for a token that the base drew."""
    ours, theirs = (
        {(x.id, x.piece): x.logprob or 0 for x in score.top[: limits.TOP_LOGPROBS]} for score in (base, tuned)
    )
    both = ours.keys() & theirs.keys()
    kl = sum(math.exp(ours[token]) * (ours[token] - theirs[token]) for token in both)
    our_rest, their_rest = (max(1 - sum(math.exp(side[token]) for token in both), 1e-6) for side in (ours, theirs))
    rests = math.log(our_rest / their_rest)
    is_listed = any(piece == base.piece for _, piece in both)
    return kl + our_rest * rests + (0 if is_listed else (base.logprob or 0) - (tuned.logprob or 0) - rests)


def _asking(prompt: str, model: str) -> Request:
    messages = [{"role": "user", "content": prompt}]
    return Request(messages=messages, model=model, thinking=False, sampling=replace(_PLAIN, temperature=0))


def _greedy(prompt: str, model: str) -> Job[str]:
    answer = yield _asking(prompt, model)
    return answer.text + "…" * (answer.finish.reason == "length")


def _scores(request: Request) -> Job[list[TokenScore]]:
    return (yield request).prompt_scores
