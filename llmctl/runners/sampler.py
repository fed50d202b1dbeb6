"""Scores and draws from logits on the host. `device_sampler` does the same for those on a GPU."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from llmctl.core.request import Sampling
from llmctl.runners.base import Draw, Outcome, Work
from llmctl.runners.logit_row import BlockMasses, LogitRow, block_masses

Row = tuple[int, int]  # An index into the works, and a position in that work's tokens.

ROWS_AT_ONCE = 64  # Scoring a long prompt must not hold all its logits.
GREEDY_BELOW = 1e-5  # A lower temperature counts as 0.
_OVERFLOW = "The model's output is not finite (NaN or infinity). A model trained in bf16 can overflow in fp16"
NOT_FINITE = f"{_OVERFLOW}: try --dtype bf16 or --dtype fp32."
NOT_FINITE_WITHOUT_BF16 = f"{_OVERFLOW}, and this card has no bf16: try --dtype fp32."
NOTHING_ALLOWED = "The answer's format allows no token that the model can write."


def seed_for(sampling: Sampling) -> int:
    """Returns a request's seed, or a random one if it has none."""
    return secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64


def random_at(seed: int, position: int) -> np.random.Generator:
    """Returns the random numbers for the token at a position of an answer.

    They do not depend on earlier draws, so a draft model can guess a token with the numbers that will draw it.
    """
    return np.random.default_rng(position << 64 | seed)


def is_sampled(sampling: Sampling) -> bool:
    """Returns whether tokens are drawn at random. If not, the likeliest is taken."""
    return (sampling.temperature or 0) >= GREEDY_BELOW


def needed_rows(works: Sequence[Work]) -> list[Row]:
    """Returns every position of a step whose logits are read, or whose hidden state a head reads."""
    return scored_rows(works) + drawn_rows(works) + drafted_rows(works) + pooled_rows(works)


def conclude(
    works: Sequence[Work], logits: Callable[[list[Row]], Iterable[np.ndarray]], masses: BlockMasses = block_masses
) -> list[Outcome]:
    """Scores and draws what the works ask for. `logits` gives a fresh array of fp32 for each of some rows."""

    def with_logits(rows: list[Row]) -> Iterator[tuple[Row, LogitRow]]:
        for start in range(0, len(rows), ROWS_AT_ONCE):
            chunk = rows[start : start + ROWS_AT_ONCE]
            yield from zip(chunk, (LogitRow(values, masses) for values in logits(chunk)), strict=True)

    outcomes = [Outcome() for _ in works]
    for (i, position), row in with_logits(scored_rows(works)):
        work = works[i]
        if row.is_finite:
            outcomes[i].target_scores.append(row.score(work.targets[position - work.first_scored], work.top or 0))
        else:
            outcomes[i].error = NOT_FINITE

    drawn = drawn_rows(works)
    for (i, position), row in with_logits(drawn + drafted_rows(works)):  # Together, so that the head is read once.
        work = works[i]
        outcome = outcomes[i]
        if work.draw and (i, position) in drawn:
            result = draw_from(row, work.draw, work.top)
            outcome.token = result.token
            outcome.score = result.score
            outcome.error = outcome.error or result.error
        else:
            outcome.after_drafted.append(row)
    return outcomes


def draw_from(logits: LogitRow, draw: Draw, top: int | None) -> Outcome:
    """Draws a token from one position's logits, which it overwrites. Unless `top` is None, it scores the token too."""
    if not logits.is_finite:
        return Outcome(error=NOT_FINITE)
    # Scores are those before any setting.
    unadjusted = None if top is None else replace(logits, values=logits.values.copy())

    was_masked = adjust(logits.values, draw)
    if was_masked and not logits.is_finite:
        return Outcome(error=NOTHING_ALLOWED)
    token = logits.sample(draw.sampling, draw.random) if is_sampled(draw.sampling) else int(logits.values.argmax())
    return Outcome(token, unadjusted.score(token, top or 0) if unadjusted else None)


def scored_rows(works: Sequence[Work]) -> list[Row]:
    """Returns the positions whose logits score the works' targets."""
    return [(i, work.first_scored + n) for i, work in enumerate(works) for n in range(len(work.targets))]


def drawn_rows(works: Sequence[Work]) -> list[Row]:
    """Returns the position from which each work draws its next token: the last before its draft."""
    return [(i, len(work.tokens) - work.drafted - 1) for i, work in enumerate(works) if work.draw]


def pooled_rows(works: Sequence[Work]) -> list[Row]:
    """Returns the last position of each work that a head reads."""
    return [(i, len(work.tokens) - 1) for i, work in enumerate(works) if work.pools]


def drafted_rows(works: Sequence[Work]) -> list[Row]:
    """Returns the positions of the works' guesses, whose logits are needed if the guesses are right."""
    return [(i, n) for i, work in enumerate(works) for n in range(len(work.tokens) - work.drafted, len(work.tokens))]


def adjust(logits: Any, draw: Draw, xp: Any = np, to_device: Callable[[np.ndarray], Any] = np.asarray) -> bool:
    """Applies penalties, biases and the mask to one row, in place. Returns whether there was a mask.

    For a row of torch's, `xp` is torch, and `to_device` brings an array to the row's device.
    """
    sampling = draw.sampling
    if sampling.repetition_penalty not in (None, 1):
        seen = to_device(np.unique(draw.history))
        values = logits[seen]
        penalty = sampling.repetition_penalty
        logits[seen] = xp.where(values > 0, values / penalty, values * penalty)
    presence = sampling.presence_penalty or 0
    frequency = sampling.frequency_penalty or 0
    if (presence or frequency) and len(draw.history) > draw.prompt_length:
        written, counts = np.unique(draw.history[draw.prompt_length :], return_counts=True)
        logits[to_device(written)] -= to_device((presence + frequency * counts).astype(np.float32))
    if bias := sampling.logit_bias:
        logits[to_device(np.array(list(bias)))] += to_device(np.array(list(bias.values()), np.float32))
    if draw.allowed is None:
        return False
    banned = np.ones(len(logits), bool)
    banned[: len(draw.allowed)] = ~draw.allowed[: len(logits)]
    logits[:] = xp.where(to_device(banned), -np.inf, logits)
    return True
