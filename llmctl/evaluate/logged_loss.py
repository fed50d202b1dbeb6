"""Works out a validation loss as transformers' Trainer does, from the scores of each row's tokens."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from llmctl.batch.window import Job
from llmctl.core.request import Request, Sampling
from llmctl.planning.row_tokens import EncodedRow

# Which tokens of a row a trainer scores. Prompts and completions give "last_answer".
Scored = Literal["all", "answers", "last_answer"]
Costs = list[float]  # The negative log-probability of each token of a row. The first token has none, and costs 0.
# What rounding does, in training with 16 bits and on our own runners.
_BIAS = 0.01  # As a share of the loss.
_LOGIT_NOISE = 0.15  # In nats.
_NOISE_SIGMAS = 3


class TrainersLoss(NamedTuple):
    """A validation loss as a trainer would log it, with two measures of how exact it is."""

    mean: float
    rounding: float  # How far rounding alone may move the trainer's figure. Few, sure tokens make this large.
    standard_error: float  # How far off the loss of as many other rows of this kind would typically be.


def costs_of(ids: Sequence[int], model: str) -> Job[Costs]:
    """Returns the cost of each token under a model."""
    scored = yield Request(prompt=list(ids), model=model, score_prompt=True, sampling=Sampling(max_tokens=0))
    return [-(token.logprob or 0) for token in scored.prompt_scores]


def trainers_loss(
    rows: Sequence[EncodedRow], costs: Sequence[Costs], scored: Scored, batch_size: int
) -> TrainersLoss | None:
    """Returns the mean over rows of the mean loss of the tokens in each row's batch.

    Returns None if no token is scored, or if a cost is not finite.
    """
    by_row = [
        [row_costs[position] for position in _scored_positions(row, len(row_costs), scored)]
        for row, row_costs in zip(rows, costs, strict=True)
    ]
    by_row = [tokens for tokens in by_row if tokens]  # Trainers drop a row whose answer was cut off.
    tokens = [cost for row_costs in by_row for cost in row_costs]
    if not tokens or not all(map(math.isfinite, tokens)):
        return None
    batches = [by_row[start : start + batch_size] for start in range(0, len(by_row), batch_size)]
    losses = [sum(map(sum, batch)) / sum(map(len, batch)) for batch in batches]
    mean = statistics.fmean(losses, weights=[len(batch) for batch in batches])
    # Noise in the logits moves a token's cost in proportion to the probability of all other tokens.
    scatter = _LOGIT_NOISE * math.hypot(*(math.expm1(-cost) for cost in tokens)) / len(tokens)
    standard_error = math.hypot(*(sum(row_costs) - mean * len(row_costs) for row_costs in by_row)) / len(tokens)
    return TrainersLoss(mean, _BIAS * mean + _NOISE_SIGMAS * scatter, standard_error)


def _scored_positions(row: EncodedRow, length: int, scored: Scored) -> list[int]:
    """Returns the positions of a row's scored tokens, among its first `length`."""
    spans = {"all": (range(length),), "answers": row.answers, "last_answer": row.answers[-1:]}[scored]
    return [position for span in spans for position in span if 0 < position < length]
