"""What export and merge check their output on: some questions, and the unmerged model's answers to them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, islice, takewhile
from pathlib import Path

from llmctl import loader
from llmctl.batch.window import Job
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.events import Prompt
from llmctl.core.reporter import Reporter
from llmctl.core.request import UNSHAPED, Request
from llmctl.data.input_file import InputFile
from llmctl.data.training import examples_of
from llmctl.evaluate.drift import PROMPTS
from llmctl.evaluate.scoring import read_rows, run_all
from llmctl.export.prompt import Prompting
from llmctl.plan import Plan
from llmctl.prompts.messages import has_images


@dataclass(frozen=True)
class Questions:
    source: str
    requests: list[Request]
    prompts: list[Prompt]
    tokens: int  # The longest answer.


@dataclass(frozen=True)
class Answer:
    prompt_ids: list[int]
    text: str
    ids: list[int]
    logprobs: list[float]

    @property
    def inputs(self) -> list[int]:
        """The tokens that a model reads to score this answer. Each of the last `len(ids)` predicts one of `ids`."""
        return self.prompt_ids + self.ids[:-1]


@dataclass(frozen=True)
class CheckFile:
    """The rows that --check names."""

    path: Path
    encoding: str | None = None  # None if it is to be told from the bytes.


def refuse_unused_file(checks: bool, file: CheckFile | None) -> None:
    if file and not checks:
        raise UsageError("--check and --no-check contradict each other.")


def choose_questions(
    plan: Plan, prompting: Prompting, file: CheckFile | None, context: int, reporter: Reporter
) -> Questions:
    """Returns the first rows of `file`, else of the training rows, else of the built-in prompts, that fit."""
    tokens = min(limits.CHECK_ANSWER_TOKENS, context // 2)
    longest = min(context, limits.CHECK_TOKENS) - tokens
    for source, requests in _sources(plan, file, reporter):
        texts = [request for request in requests if not has_images(request.messages)]
        rendered = [(request, prompt) for request in texts if (prompt := prompting.prompt(request))]
        fitting = [(request, prompt) for request, prompt in rendered if len(prompt.ids) <= longest]
        totals = accumulate(len(prompt.ids) + tokens for _, prompt in fitting)
        if chosen := fitting[: len(list(takewhile(lambda total: total <= limits.CHECK_TOKENS, totals)))]:
            return Questions(source, [request for request, _ in chosen], [prompt for _, prompt in chosen], tokens)
    message = f"The check found no text-only prompt of at most {longest:,} tokens in {source} that the template takes."
    raise LlmctlError(message, "Give other rows with --check, or add --no-check.", code="nothing_to_check")


def _sources(plan: Plan, file: CheckFile | None, reporter: Reporter) -> Iterable[tuple[str, list[Request]]]:
    if file:
        with InputFile.open(file.path, encoding=file.encoding) as source:
            rows, _ = read_rows(source, reporter, limit=limits.CHECK_ROWS)
        yield str(file.path), [_plain(row.examples[0].request) for row in rows]
        return
    record = plan.models[plan.default_name].record
    known = record.row_files if record else []
    examples = (example for rows in known for example in examples_of(rows, limits.CHECK_ROWS))
    yield "the training rows", [_plain(example.request) for example in islice(examples, limits.CHECK_ROWS)]
    yield "built-in prompts", [Request(messages=[{"role": "user", "content": text}]) for text in PROMPTS]


def _plain(request: Request) -> Request:
    return Request(messages=request.messages, prompt=request.prompt, tools=request.tools)


def unmerged_answers(plan: Plan, questions: Questions, reporter: Reporter) -> list[Answer]:
    """Returns the greedy answers of the model as every other command runs it, with its adapter unmerged."""
    greedy = replace(UNSHAPED, temperature=0, max_tokens=questions.tokens)

    def ask(request: Request, prompt: Prompt) -> Job[Answer]:
        written = yield replace(request, sampling=greedy, logprobs=0)
        ids = [score.id for score in written.scores]
        return Answer(prompt.ids, written.text, ids, [score.logprob or 0 for score in written.scores])

    with loader.load(plan, reporter) as engine:
        jobs = list(map(ask, questions.requests, questions.prompts))
        return run_all(engine, jobs, "Asking the unmerged model", "prompts", reporter)
