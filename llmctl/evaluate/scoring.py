"""What compare and the probe share: a file's examples, and the loss of a reference answer."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

from llmctl.batch.preview import check_rows
from llmctl.batch.window import Job, in_order
from llmctl.core.errors import GenerationError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request, Sampling
from llmctl.data.input_file import InputFile
from llmctl.data.rows import Row, rows_of
from llmctl.engine.base import Engine
from llmctl.evaluate.noise import Average

T = TypeVar("T")


@dataclass(frozen=True)
class Loss:
    """The loss of a reference, in nats a token. Its end of turn is included."""

    mean: float
    tokens: int


def read_rows(
    source: InputFile, reporter: Reporter, raw: bool = False, limit: int | None = None
) -> tuple[list[Row], int]:
    """Returns the good rows among the first `limit` rows, and how many were bad.

    These rows are for measuring, so a key such as "temperature" is data. Only "sampling" holds settings.
    """
    with closing(rows_of(source, raw, as_data=True)) as read:
        rows = list(islice(read, limit))
    check_rows(rows, source.name, reporter)
    return [row for row in rows if row.examples], sum(bool(row.fault) for row in rows)


def run_all(engine: Engine, jobs: list[Job[T]], label: str, unit: str, reporter: Reporter) -> list[T]:
    """Runs the jobs, and returns their results in order. Progress counts a job when it ends, not at its turn."""

    def counted(job: Job[T]) -> Job[T]:
        result = yield from job
        advance(1)
        return result

    with reporter.task(label, len(jobs), unit) as advance:
        return list(in_order(engine, map(counted, jobs)))


def score(request: Request, reference: str | None) -> Job[Loss]:
    """Returns the loss of a reference answer to the request. With no reference, it is the loss of the prompt itself."""
    request = replace(request, reference=reference)
    if reference is None:
        request = replace(request, score_prompt=True, sampling=Sampling(max_tokens=0))
    scored = yield request
    logprobs = [token.logprob for token in scored.prompt_scores if token.logprob is not None]
    if not logprobs or not all(map(math.isfinite, logprobs)):
        raise GenerationError("The reference has no finite loss.")
    return Loss(-sum(logprobs) / len(logprobs), len(logprobs))


def average_loss(losses: Sequence[Loss]) -> Average:
    """Averages losses over tokens, as trainers do."""
    return Average([loss.mean for loss in losses], [loss.tokens for loss in losses])
