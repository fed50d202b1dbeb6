"""Whether a written file is the model that was trained: by its weights, and in the programs that will run it."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice, takewhile
from pathlib import Path

import numpy as np

from llmctl import limits, loader
from llmctl.batch.window import Job
from llmctl.data.input_file import InputFile
from llmctl.data.training import examples_of
from llmctl.errors import LlmctlError, RequestError
from llmctl.evaluate.drift import PROMPTS
from llmctl.evaluate.scoring import read_rows, run_all
from llmctl.events import Prompt
from llmctl.export import exact
from llmctl.export.folding import Merged
from llmctl.export.gguf.programs import Program, Seen
from llmctl.export.prompt import Prompting
from llmctl.plan import Plan
from llmctl.prompts.messages import has_images
from llmctl.reporter import Reporter
from llmctl.request import UNSHAPED, Message, Request

_SYSTEM, _USER, _ANSWER, _LATER = (
    {"role": role, "content": content}
    for role, content in (
        ("system", 'Answer in "one" line.\nUse {braces}.'),
        ("user", "订单 20240517 多少钱？🙂"),
        ("assistant", "It's ¥1,234.50."),
        ("user", "def f(x):\n    return x  # Is that all?"),
    )
)
# Only their prompts are compared.
HARD_CHATS: list[list[Message]] = [[_SYSTEM, _USER], [_USER, _ANSWER, _LATER], [_SYSTEM, _USER, _ANSWER, _LATER]]


@dataclass(frozen=True)
class Questions:
    source: str
    requests: list[Request]
    prompts: list[Prompt]
    tokens: int  # The longest answer.


@dataclass(frozen=True)
class Answer:
    text: str
    ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Fidelity:
    kl: float  # The mean over the answers' tokens, in nats.
    unchanged: float  # The share of answers in which no likeliest token changes.
    from_runner: float  # How far the merged weights' log-probabilities are from the runner's, which merges nothing.


@dataclass(frozen=True)
class Trial:
    """What another program made of the file."""

    program: str
    prompts: int = 0
    same_prompts: int = 0
    answers: int = 0
    same_answers: int = 0
    difference: str | None = None  # In the first prompt that is not the same.
    error: str | None = None


def choose_questions(
    plan: Plan, prompting: Prompting, file: Path | None, context: int, reporter: Reporter
) -> Questions:
    """The first of `file`, else of the training rows, else of the built-in prompts, that fit the limits."""
    tokens = min(limits.CHECK_ANSWER_TOKENS, context // 2)
    for source, requests in _sources(plan, file, reporter):
        rendered = [(request, prompt) for request in requests if (prompt := _prompt(prompting, request))]
        fitting = [pair for pair in rendered if len(pair[1].ids) + tokens <= min(context, limits.CHECK_TOKENS)]
        totals = accumulate(len(prompt.ids) + tokens for _, prompt in fitting)
        if chosen := fitting[: len(list(takewhile(lambda total: total <= limits.CHECK_TOKENS, totals)))]:
            return Questions(source, [request for request, _ in chosen], [prompt for _, prompt in chosen], tokens)
    longest = min(context, limits.CHECK_TOKENS) - tokens
    message = f"The check found no text-only prompt of at most {longest:,} tokens in {source} that the template takes."
    raise LlmctlError(message, "Give other rows with --check, or add --no-check.", code="nothing_to_check")


def _sources(plan: Plan, file: Path | None, reporter: Reporter) -> Iterable[tuple[str, list[Request]]]:
    if file:
        with InputFile.open(file) as source:
            rows, _ = read_rows(source, reporter, limit=limits.CHECK_ROWS)
        yield str(file), [_plain(row.examples[0].request) for row in rows]
        return
    record = plan.records.get(plan.default_name)
    known = record.row_files if record else []
    examples = (example for rows in known for example in examples_of(rows, limits.CHECK_ROWS))
    yield "the training rows", [_plain(example.request) for example in islice(examples, limits.CHECK_ROWS)]
    yield "built-in prompts", [Request(messages=[{"role": "user", "content": text}]) for text in PROMPTS]


def _plain(request: Request) -> Request:
    return Request(messages=request.messages, prompt=request.prompt, tools=request.tools)


def _prompt(prompting: Prompting, request: Request) -> Prompt | None:
    if has_images(request.messages):  # The file has no tower.
        return None
    try:
        return prompting.prompter.render(request)
    except RequestError:
        return None


def trained_answers(plan: Plan, questions: Questions, reporter: Reporter) -> list[Answer]:
    """From the model as every other command runs it, with its adapter unmerged."""
    greedy = replace(UNSHAPED, temperature=0, max_tokens=questions.tokens)

    def ask(request: Request) -> Job[Answer]:
        written = yield replace(request, sampling=greedy, logprobs=0)
        return Answer(
            written.text, [each.id for each in written.scores], [each.logprob or 0 for each in written.scores]
        )

    with loader.load(plan, reporter) as engine:
        return run_all(engine, list(map(ask, questions.requests)), "Asking the trained model", "prompts", reporter)


class Meter:
    """Measures models against the trained one, along its answers."""

    def __init__(self, trained: Merged, questions: Questions, answers: list[Answer], reporter: Reporter) -> None:
        self._answers, self._reporter = answers, reporter
        self._texts = [prompt.ids + answer.ids[:-1] for prompt, answer in zip(questions.prompts, answers, strict=True)]
        ends = accumulate(map(len, self._texts))
        self._wanted = np.concatenate([np.arange(end - len(a.ids), end) for end, a in zip(ends, answers, strict=True)])
        self._trained = self._states(trained, "Scoring the trained weights")

    def measure(self, model: Merged, label: str) -> Fidelity:
        answers = self._answers
        found = exact.divergence(self._trained, self._states(model, label), np.concatenate([a.ids for a in answers]))
        by_answer = np.split(found.agrees, list(accumulate(len(answer.ids) for answer in answers))[:-1])
        gaps = np.abs(found.logprobs - np.concatenate([answer.logprobs for answer in answers]))
        return Fidelity(float(found.kl.mean()), float(np.mean(list(map(np.all, by_answer)))), float(gaps.mean()))

    def _states(self, model: Merged, label: str) -> exact.States:
        with self._reporter.task(label, len(model.architecture.layers), "layers") as advance:
            return exact.states(model, self._texts, self._wanted, advance)


def try_in(
    name: str, program: Program, prompting: Prompting, start: str, questions: Questions, answers: Sequence[Answer]
) -> Trial:
    """`start` is what the program adds before a template's text."""
    asked = [
        (request.messages, answer)
        for request, answer in zip(questions.requests, answers, strict=True)
        if request.messages and not request.tools
    ]
    chats = [*(chat for chat, _ in asked), *HARD_CHATS]
    prompts = [(chat, ours) for chat in chats if (ours := _prompt(prompting, Request(messages=chat)))]
    differences = [found for chat, ours in prompts if (found := _difference(ours, program.prompt(chat), start))]
    given = ((program.answer(chat, questions.tokens), answer.text) for chat, answer in asked)
    same = [_whole(theirs) == _whole(ours) for theirs, ours in given if theirs is not None]
    return Trial(
        name, len(prompts), len(prompts) - len(differences), len(same), sum(same), next(iter(differences), None)
    )


def _whole(answer: str) -> str:
    """Without the half character at which it may have been cut off."""
    return answer.rstrip("\ufffd").strip()


def _difference(ours: Prompt, theirs: Seen, start: str) -> str | None:
    if theirs.count == len(ours.ids) and (theirs.ids == ours.ids if theirs.ids else ours.text.endswith(theirs.text)):
        return None
    text, other = ours.text.removeprefix(start), theirs.text.removeprefix(start)
    if not other or text == other:
        return f"the same text becomes {theirs.count} tokens where training had {len(ours.ids)}, or other ones"
    at = max(0, sum(takewhile(bool, map(operator.eq, text, other))) - 10)  # A little before they part.
    return f"it has {other[at : at + 50]!r} where training had {text[at : at + 50]!r}"
