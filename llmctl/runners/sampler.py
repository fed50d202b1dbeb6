"""Scores and draws from logits on the host. `device_sampler` does the same for those on a GPU."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from llmctl.core.request import Sampling
from llmctl.runners.base import Draw, Outcome, Score, Work

Row = tuple[int, int]  # An index into the works, and a position in that work's tokens.

ROWS_AT_ONCE = 64  # Scoring a long prompt must not hold all its logits.
CACHED_LOGITS = 1 << 18  # About as many as a core's cache holds.
BLOCK = 256  # A draw picks a block of the vocabulary and then a token in it, which spares one long running sum.
GREEDY_BELOW = 1e-5
_OVERFLOW = "The model's output is not finite (NaN or infinity). A model trained in bf16 can overflow in fp16"
NOT_FINITE = f"{_OVERFLOW}: try --dtype bf16 or --dtype fp32."
NOT_FINITE_WITHOUT_BF16 = f"{_OVERFLOW}, and this card has no bf16: try --dtype fp32."
NOTHING_ALLOWED = "The answer's format allows no token that the model can write."


def random_for(sampling: Sampling) -> np.random.Generator:
    return np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)


def needed_rows(works: Sequence[Work]) -> list[Row]:
    return scored_rows(works) + drawn_rows(works) + drafted_rows(works)


def conclude(works: Sequence[Work], logits: Callable[[list[Row]], np.ndarray]) -> list[Outcome]:
    """Score and draw what the works ask for. `logits` gives a fresh [len(rows), vocabulary] array of fp32."""
    outcomes = [Outcome() for _ in works]
    for values, rows in in_chunks(scored_rows(works), logits):
        _handle(_score_rows, values, rows, works, outcomes)
    drawn = drawn_rows(works)
    for values, rows in in_chunks(drawn + drafted_rows(works), logits):  # Together, so that the head is read once.
        count = len(set(rows).intersection(drawn))
        _handle(_draw_rows, values[:count], rows[:count], works, outcomes)
        for (i, _), row in zip(rows[count:], values[count:], strict=True):
            outcomes[i].after_drafted.append(row)
    return outcomes


def draw_from(logits: np.ndarray, how: Draw, top: int | None) -> Outcome:
    """From one of an outcome's `after_drafted`, as a step with no drafts would have."""
    return conclude([Work(0, [0], draw=how, top=top)], lambda _: logits[None])[0]


def in_chunks(rows: list[Row], logits: Callable[[list[Row]], Any]) -> Iterator[tuple[Any, list[Row]]]:
    for start in range(0, len(rows), ROWS_AT_ONCE):
        yield logits(chunk := rows[start : start + ROWS_AT_ONCE]), chunk


def _handle(
    handle: Callable[..., None], logits: np.ndarray, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]
) -> None:
    size = max(1, CACHED_LOGITS // logits.shape[1])  # All passes are made over a few rows before the next few.
    for at in range(0, len(rows), size):
        part, part_rows = logits[at : at + size], rows[at : at + size]
        for n in _blank_bad_rows(part):
            outcomes[part_rows[n][0]].error = NOT_FINITE
        handle(part, part_rows, works, outcomes)


def scored_rows(works: Sequence[Work]) -> list[Row]:
    return [(i, work.first_scored + n) for i, work in enumerate(works) for n in range(len(work.targets))]


def drawn_rows(works: Sequence[Work]) -> list[Row]:
    return [(i, len(work.tokens) - work.drafted - 1) for i, work in enumerate(works) if work.draw]


def drafted_rows(works: Sequence[Work]) -> list[Row]:
    return [(i, n) for i, work in enumerate(works) for n in range(len(work.tokens) - work.drafted, len(work.tokens))]


def _score_rows(logits: np.ndarray, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]) -> None:
    targets = [works[i].targets[position - works[i].first_scored] for i, position in rows]
    scores = _scores(logits, targets, [works[i].top or 0 for i, _ in rows])
    for (i, _), score in zip(rows, scores, strict=True):
        outcomes[i].target_scores.append(score)


def _draw_rows(logits: np.ndarray, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]) -> None:
    draws = [draw for i, _ in rows if (draw := works[i].draw)]
    scored = [n for n, (i, _) in enumerate(rows) if works[i].top is not None]
    raw = logits[scored]  # A copy: scores are those before any setting.
    if any([adjust(row, draw) for row, draw in zip(logits, draws, strict=True)]):  # noqa: C419 (every row)
        for n in _blank_bad_rows(logits):
            outcomes[rows[n][0]].error = NOTHING_ALLOWED
    tokens = _choose(logits, draws)
    for (i, _), token in zip(rows, tokens, strict=True):
        outcomes[i].token = token
    if scored:
        scores = _scores(raw, [tokens[n] for n in scored], [works[rows[n][0]].top or 0 for n in scored])
        for n, score in zip(scored, scores, strict=True):
            outcomes[rows[n][0]].score = score


def adjust(logits: Any, draw: Draw, xp: Any = np, beside: Callable[[np.ndarray], Any] = np.asarray) -> bool:
    """Apply penalties, biases and the mask to one row, in place. Returns whether any token was ruled out.

    For a row of torch's, `xp` is torch, and `beside` brings an array to the row's device.
    """
    sampling = draw.sampling
    if sampling.repetition_penalty not in (None, 1):
        seen = beside(np.unique(draw.history))
        values, penalty = logits[seen], sampling.repetition_penalty
        logits[seen] = xp.where(values > 0, values / penalty, values * penalty)
    presence, frequency = sampling.presence_penalty or 0, sampling.frequency_penalty or 0
    if (presence or frequency) and len(draw.history) > draw.prompt_length:
        written, counts = np.unique(draw.history[draw.prompt_length :], return_counts=True)
        logits[beside(written)] -= beside((presence + frequency * counts).astype(np.float32))
    if bias := sampling.logit_bias:
        logits[beside(np.array(list(bias)))] += beside(np.array(list(bias.values()), np.float32))
    if draw.allowed is None:
        return False
    banned = np.ones(len(logits), bool)
    banned[: len(draw.allowed)] = ~draw.allowed[: len(logits)]
    logits[:] = xp.where(beside(banned), -np.inf, logits)
    return True


def _choose(logits: np.ndarray, draws: list[Draw]) -> list[int]:
    warm = [n for n, draw in enumerate(draws) if (draw.sampling.temperature or 0) >= GREEDY_BELOW]
    if len(warm) == len(draws):
        return _sample(logits, draws)
    tokens: list[int] = logits.argmax(-1).tolist()
    if warm:
        for n, token in zip(warm, _sample(logits[warm], [draws[n] for n in warm]), strict=True):
            tokens[n] = token
    return tokens


def _sample(logits: np.ndarray, draws: list[Draw]) -> list[int]:
    if not any(draw.sampling.top_k for draw in draws):
        return _sample_nucleus(logits, draws)
    return [_sample_top_k(row, draw) for row, draw in zip(logits, draws, strict=True)]


def _sample_top_k(logits: np.ndarray, draw: Draw) -> int:
    """Leave out the blocks that hold none of the top k, which are nearly all and would have no weight."""
    count, peaks = draw.sampling.top_k or 0, _peaks(logits)
    if not 0 < count < len(peaks):
        return _sample_nucleus(logits[None], [draw])[0]
    ids = (np.flatnonzero(peaks >= np.sort(peaks)[-count])[:, None] * BLOCK + np.arange(BLOCK)).ravel()
    ids = ids[ids < len(logits)]
    return int(ids[_sample_nucleus(logits[ids][None], [draw])[0]])


def _sample_nucleus(logits: np.ndarray, draws: list[Draw]) -> list[int]:
    """Draw from the nucleus without sorting.

    A token is in the nucleus if the likelier ones hold less than top_p. One that is not rules out every token as
    unlikely as itself, so a redraw among the rest is still fair, and the rounds are few.
    """
    weights, masses, nucleus = _weights(logits, draws)
    tokens, pending = [0] * len(draws), list(range(len(draws)))
    while True:
        picked, pivots = _pick(weights, masses, [draws[n].random for n in pending])
        for n, token in zip(pending, picked, strict=True):
            tokens[n] = token
        # The likeliest token, of weight 1, is in every nucleus.
        if all(pivot == 1 or nucleus[n] == np.inf for n, pivot in zip(pending, pivots, strict=True)):
            return tokens
        weights *= weights > pivots[:, None]
        masses = _masses(weights)
        likelier = masses.sum(-1)
        again = [k for k, n in enumerate(pending) if likelier[k] > 0 and likelier[k] >= nucleus[n]]
        if not again:
            return tokens
        weights, masses, pending = weights[again], masses[again], [pending[k] for k in again]


def _weights(logits: np.ndarray, draws: list[Draw]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Probabilities scaled to a top of 1, in whole blocks; their masses; and each row's top_p on that scale."""
    rows, size = logits.shape
    logits -= np.amax(logits, -1)[:, None]
    logits /= np.array([[draw.sampling.temperature] for draw in draws], np.float32)
    limits = [k if 0 < (k := draw.sampling.top_k or 0) < size else 0 for draw in draws]
    if any(limits):
        best = _largest(logits, max(limits))[0]
        floors = np.array([[best[n, k - 1] if k else -np.inf] for n, k in enumerate(limits)], np.float32)
        logits = np.where(logits >= floors, logits, -np.inf)
    weights = np.exp(logits, out=logits)
    if size % BLOCK:
        weights = np.hstack([weights, np.zeros((rows, -size % BLOCK), logits.dtype)])
    masses = _masses(weights)
    top_p = [np.inf if draw.sampling.top_p in (None, 1) else draw.sampling.top_p for draw in draws]
    nucleus = masses.sum(-1) * np.array(top_p)
    if any(draw.sampling.min_p for draw in draws):
        weights *= weights >= np.array([[draw.sampling.min_p or 0] for draw in draws], np.float32)
        masses = _masses(weights)
    return weights, masses, nucleus


def _masses(weights: np.ndarray) -> np.ndarray:
    """The weight of each block of each row."""
    return weights.reshape(len(weights), -1, BLOCK).sum(-1)


def _peaks(logits: np.ndarray) -> np.ndarray:
    """The largest value of each block."""
    return np.maximum.reduceat(logits, np.arange(0, logits.shape[-1], BLOCK), axis=-1)


def _pick(weights: np.ndarray, masses: np.ndarray, randoms: list[np.random.Generator]) -> tuple[list[int], np.ndarray]:
    """One token from each row, in proportion to its weight; and those weights."""
    blocks, rows = weights.reshape(len(randoms), -1, BLOCK), list(range(len(randoms)))
    chosen = _spin(masses, randoms)
    inside = blocks[rows, chosen]
    offsets = _spin(inside, randoms)
    return [block * BLOCK + offset for block, offset in zip(chosen, offsets, strict=True)], inside[rows, offsets]


def _spin(weights: np.ndarray, randoms: list[np.random.Generator]) -> list[int]:
    sums = weights.cumsum(-1, dtype=np.float64)
    # 1 - random() is in (0, 1], so the search cannot land on a weight of zero.
    return [int(row.searchsorted((1 - random.random()) * row[-1])) for row, random in zip(sums, randoms, strict=True)]


def _scores(logits: np.ndarray, tokens: list[int], tops: list[int]) -> list[Score]:
    """A token and its alternatives are read from one array, so that the best token's score equals the top one."""
    logits -= np.amax(logits, -1)[:, None]
    logits -= np.log(np.exp(logits).sum(-1))[:, None]
    own = logits[list(range(len(tokens))), tokens].tolist()
    if not any(tops):
        return [Score(token, logprob) for token, logprob in zip(tokens, own, strict=True)]
    values, ids = (part.tolist() for part in _largest(logits, min(max(tops), logits.shape[1])))
    return [
        Score(token, own[n], tuple(zip(ids[n][:top], values[n][:top], strict=True)))
        for n, (token, top) in enumerate(zip(tokens, tops, strict=True))
    ]


def _blank_bad_rows(logits: np.ndarray) -> list[int]:
    """Zero the rows that are no distribution, so that they cannot disturb the others, and list them."""
    bad: list[int] = np.flatnonzero(~np.isfinite(np.amax(logits, -1))).tolist()
    if bad:
        logits[bad] = 0
    return bad


def _largest(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `count` largest values, in falling order, and their ids."""
    # The best `count` blocks' peaks are that many values, so none of the largest lies below the lowest of them.
    peaks = _peaks(rows)
    floors = np.sort(peaks)[:, -count] if count <= peaks.shape[1] else np.full(len(rows), -np.inf)
    ids = np.empty((len(rows), count), np.int64)
    for row, floor, best in zip(rows, floors, ids, strict=True):
        near = np.flatnonzero(row >= floor)
        best[:] = near[np.argsort(-row[near], kind="stable")[:count]]
    return np.take_along_axis(rows, ids, 1), ids
