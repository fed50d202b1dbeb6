"""What export and merge check their output on: some questions, and the unmerged model's answers to them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, islice

from llmctl import loader
from llmctl.batch.window import Job
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.events import Prompt
from llmctl.core.reporter import Reporter
from llmctl.core.request import UNSHAPED, Request
from llmctl.data.input_file import InputFile
from llmctl.data.training import examples_of
from llmctl.evaluate.drift import PROMPTS
from llmctl.evaluate.scoring import read_rows, run_all
from llmctl.export.prompt import ExportPrompting
from llmctl.plan import Plan
from llmctl.prompts.messages import has_images


@dataclass(frozen=True)
class Questions:
    """The requests that a check asks, with llmctl's prompt for each."""

    source: str  # Where they come from, in words for the user.
    requests: list[Request]
    prompts: list[Prompt]
    max_answer_tokens: int

    def with_more(self, requests: list[Request], prompt: Prompt) -> "Questions":
        """Returns these questions and then some more, which all have one prompt."""
        return replace(self, requests=self.requests + requests, prompts=self.prompts + [prompt] * len(requests))


@dataclass(frozen=True)
class GreedyAnswer:
    """The unmerged model's answer to a question, with the log-probability of each of its tokens."""

    prompt_ids: list[int]
    text: str
    ids: list[int]
    logprobs: list[float]

    @property
    def inputs(self) -> list[int]:
        """Returns the tokens that a model reads to score this answer. The last `len(ids)` predict `ids`."""
        return self.prompt_ids + self.ids[:-1]


def choose_questions(
    plan: Plan, prompting: ExportPrompting, file: InputFile | None, context: int, reporter: Reporter
) -> Questions:
    """Returns the first rows of `file`, else of the training rows, else of the built-in prompts, that fit."""
    answer_tokens = min(limits.CHECK_ANSWER_TOKENS, context // 2)
    longest = min(context, limits.CHECK_TOKENS) - answer_tokens
    for source, requests in _sources(plan, file, reporter):
        texts = [request for request in requests if not has_images(request.messages)]
        rendered = [(request, prompt) for request in texts if (prompt := prompting.prompt(request))]
        fitting = [(request, prompt) for request, prompt in rendered if len(prompt.ids) <= longest]
        totals = accumulate(len(prompt.ids) + answer_tokens for _, prompt in fitting)
        chosen = [pair for pair, total in zip(fitting, totals, strict=True) if total <= limits.CHECK_TOKENS]
        if chosen:
            return Questions(
                source, [request for request, _ in chosen], [prompt for _, prompt in chosen], answer_tokens
            )
    message = f"The check found no text-only prompt of at most {longest:,} tokens in {source} that the template takes."
    raise LlmctlError(message, "Give other rows with --check, or add --no-check.", code="nothing_to_check")


def _sources(plan: Plan, file: InputFile | None, reporter: Reporter) -> Iterable[tuple[str, list[Request]]]:
    """Yields the name and the requests of each source of questions, the best source first."""
    if file:
        rows, _ = read_rows(file, reporter, limit=limits.CHECK_ROWS)
        yield file.name, [_prompt_only(row.examples[0].request) for row in rows]
        return
    record = plan.models[plan.default_name].record
    row_files = record.row_files if record else []
    examples = (example for rows in row_files for example in examples_of(rows, limits.CHECK_ROWS))
    yield "the training rows", [_prompt_only(example.request) for example in islice(examples, limits.CHECK_ROWS)]
    yield "built-in prompts", [Request(messages=[{"role": "user", "content": text}]) for text in PROMPTS]


def _prompt_only(request: Request) -> Request:
    return Request(messages=request.messages, prompt=request.prompt, tools=request.tools)


def unmerged_answers(plan: Plan, questions: Questions, reporter: Reporter) -> list[GreedyAnswer]:
    """Returns the greedy answers of the model as every other command runs it, with its adapter unmerged."""
    greedy = replace(UNSHAPED, temperature=0, max_tokens=questions.max_answer_tokens)

    def ask(request: Request, prompt: Prompt) -> Job[GreedyAnswer]:
        written = yield replace(request, sampling=greedy, logprobs=0)
        ids = [score.id for score in written.scores]
        return GreedyAnswer(prompt.ids, written.text, ids, [score.logprob or 0 for score in written.scores])

    with loader.load(plan, reporter) as engine:
        jobs = list(map(ask, questions.requests, questions.prompts))
        return run_all(engine, jobs, "Asking the unmerged model", "prompts", reporter)
