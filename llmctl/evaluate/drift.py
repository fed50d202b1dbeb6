"""Measures forgetting: how far an adapter has moved the base on prompts that it was not trained for.

The base writes an answer, and both then score those very tokens. Engines give only the likeliest few alternatives, so
the KL is exact over those that both list, and estimated from the drawn token for the rest, which leaves it unbiased.

Both also answer some general questions in their own words, from which `forgetting` draws its verdict.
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
from llmctl.data.training import system_of, with_system
from llmctl.engine.base import Engine
from llmctl.evaluate.general_prompts import QUESTIONS, GeneralPrompt, mentions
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
_REPLY_TOKENS = 64  # Enough to come to the answer after a greeting.
_GENERAL_SYSTEM = "You are a helpful assistant."  # A request can replace a system prompt, but cannot remove it.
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
class Reply:
    """A model's greedy answer to a general prompt."""

    text: str
    is_cut_off: bool = False

    @property
    def shown(self) -> str:
        return f"{self.text}…" if self.is_cut_off else self.text

    def mentions_any(self, phrases: Sequence[str]) -> bool:
        return any(mentions(self.text, phrase) for phrase in phrases)


@dataclass(frozen=True)
class GeneralAnswer:
    """What the base and an adapter reply to one general prompt."""

    prompt: GeneralPrompt
    base: Reply  # Never with the training's system prompt, since it is to show what the base knows.
    adapter: Reply  # As the adapter runs in chat, with its own system prompt.
    without_system: Reply | None = None  # The adapter's with a general one instead, unless it has none or was right.


@dataclass(frozen=True)
class Drift:
    """How far one adapter is from the base, the prompts on which it is furthest, and its general answers."""

    kl: Average  # In nats a token, by prompt.
    worst: list[DriftExample]
    answers: Sequence[GeneralAnswer] = ()


@dataclass(frozen=True)
class _BaseAnswer:
    """An answer that the base sampled for a general prompt, with the request that scores it."""

    prompt: GeneralPrompt
    scoring: Request
    scores: Sequence[TokenScore]  # The base's.
    greedy: str


class DriftMeter:
    """Measures the adapters of one engine after another, against answers that the base gave in the first."""

    def __init__(self, with_examples: bool, reporter: Reporter, general: Sequence[GeneralPrompt] = ()) -> None:
        """`general` holds the user's own prompts, which take the place of all the built-in ones."""
        self._prompts = general or [GeneralPrompt.asking(text) for text in PROMPTS]
        self._questions = general or QUESTIONS
        self._base_replies: list[Reply] = []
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
                    jobs = [self._ask_base(engine, prompt, seed) for seed, prompt in enumerate(self._prompts)]
                    base_answers = [answer for answer in _run_quietly(engine, jobs) if answer.scores]
                    self._base_replies = self._ask_base_questions(engine)
                    self._base_answers = base_answers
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
        average = Average(kls, [len(answer.scores) for answer in self._base_answers])
        return Drift(average, examples, self._ask_adapter_questions(engine, model))

    def _ask_base_questions(self, engine: Engine) -> list[Reply]:
        has_system = bool(engine.info.model(BASE).system)  # --system gives the base one too.
        questions = [_with_general_system(question) if has_system else question for question in self._questions]
        return _run_quietly(engine, [_reply(question, BASE, _REPLY_TOKENS) for question in questions])

    def _ask_adapter_questions(self, engine: Engine, model: str) -> list[GeneralAnswer]:
        has_system = bool(engine.info.model(model).system)
        jobs = [
            _general_answer(question, base_reply, model, has_system)
            for question, base_reply in zip(self._questions, self._base_replies, strict=True)
        ]
        return _run_quietly(engine, jobs)

    def _worst_examples(self, engine: Engine, model: str, kls: list[float]) -> list[DriftExample]:
        """Has the adapter answer the prompts on which it has drifted most."""
        worst = sorted(zip(kls, self._base_answers, strict=True), key=lambda pair: -pair[0])[:_EXAMPLES_SHOWN]
        replies = _run_quietly(engine, [_reply(base.prompt, model) for _, base in worst])
        return [
            DriftExample(base.prompt.text, kl, base.greedy, reply.shown)
            for (kl, base), reply in zip(worst, replies, strict=True)
        ]

    def _ask_base(self, engine: Engine, prompt: GeneralPrompt, seed: int) -> Job[_BaseAnswer]:
        ids = engine.render(_greedy_request(prompt, BASE)).ids
        written = yield Request(prompt=ids, model=BASE, sampling=replace(_PLAIN, temperature=1, seed=seed))
        scoring = Request(prompt=ids, model=BASE, reference=written.text, logprobs=limits.TOP_LOGPROBS)
        scores = (yield from _token_scores(scoring)) if written.text else ()
        greedy = (yield from _reply(prompt, BASE)).shown if self._with_examples else ""
        # The last score is of an end of text that the base did not draw.
        return _BaseAnswer(prompt, scoring, scores[:-1], greedy)


def kl_at(base: TokenScore, tuned: TokenScore) -> float:
    """Estimates KL(base ‖ tuned) at one position, from the scores of a token that the base drew."""
    base_top = _top_logprobs(base)
    tuned_top = _top_logprobs(tuned)
    listed = base_top.keys() & tuned_top.keys()
    kl = math.fsum(math.exp(base_top[token]) * (base_top[token] - tuned_top[token]) for token in listed)

    # All other tokens count as one lump.
    base_rest = max(1 - math.fsum(math.exp(base_top[token]) for token in listed), _MIN_PROBABILITY)
    tuned_rest = max(1 - math.fsum(math.exp(tuned_top[token]) for token in listed), _MIN_PROBABILITY)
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


def _greedy_request(prompt: GeneralPrompt, model: str, max_tokens: int = _ANSWER_TOKENS) -> Request:
    sampling = replace(_PLAIN, temperature=0, max_tokens=max_tokens)
    return replace(prompt.request, model=model, thinking=False, sampling=sampling)


def _reply(prompt: GeneralPrompt, model: str, max_tokens: int = _ANSWER_TOKENS) -> Job[Reply]:
    generation = yield _greedy_request(prompt, model, max_tokens)
    return Reply(generation.text, is_cut_off=generation.finish.reason == "length")


def _general_answer(prompt: GeneralPrompt, base_reply: Reply, model: str, has_system: bool) -> Job[GeneralAnswer]:
    """Asks an adapter as it runs. Unless it is right, it is asked again with a general system prompt for its own.

    That tells an adapter which has forgotten from one which only obeys a system prompt such as "Name the intent."
    """
    reply = yield from _reply(prompt, model, _REPLY_TOKENS)
    general_prompt = _with_general_system(prompt)
    if not has_system or general_prompt == prompt or reply.mentions_any(prompt.accepted):
        return GeneralAnswer(prompt, base_reply, reply)
    without_system = yield from _reply(general_prompt, model, _REPLY_TOKENS)
    return GeneralAnswer(prompt, base_reply, reply, without_system)


def _with_general_system(prompt: GeneralPrompt) -> GeneralPrompt:
    """Returns the prompt with a general system prompt, unless it brings its own or is not a chat."""
    if not prompt.request.messages or system_of(prompt.request) is not None:
        return prompt
    return replace(prompt, request=with_system(prompt.request, _GENERAL_SYSTEM))


def _token_scores(request: Request) -> Job[list[TokenScore]]:
    return (yield request).prompt_scores
