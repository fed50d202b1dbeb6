"""The one sampler. It uses only what numpy and torch share, so logits stay where they were computed."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from llmctl.runners.base import Draw, Outcome, Score, Work

Array = Any  # A numpy array or a torch tensor.
Row = tuple[int, int]  # An index into the works, and a position in that work's tokens.

ROWS_AT_ONCE = 64  # Scoring a long prompt must not hold all its logits.
CACHED_LOGITS = 1 << 18  # About as many as a core's cache holds.
BLOCK = 256  # A draw picks a block of the vocabulary and then a token in it, which spares one long running sum.
GREEDY_BELOW = 1e-5
NOT_FINITE = (
    "The model's output is not finite (NaN or infinity). "
    "A model trained in bf16 can overflow in fp16: try --dtype bf16 or --dtype fp32."
)
NOTHING_ALLOWED = "The answer's format allows no token that the model can write."


def needed_rows(works: Sequence[Work]) -> list[Row]:
    return _scored_rows(works) + _drawn_rows(works) + _drafted_rows(works)


def conclude(works: Sequence[Work], logits: Callable[[list[Row]], Array]) -> list[Outcome]:
    """Score and draw what the works ask for. `logits` gives a fresh [len(rows), vocabulary] array."""
    outcomes = [Outcome() for _ in works]
    for values, rows in _in_chunks(_scored_rows(works), logits):
        _handle(_score_rows, values, rows, works, outcomes)
    drawn = _drawn_rows(works)
    for values, rows in _in_chunks(drawn + _drafted_rows(works), logits):  # Together, so that the head is read once.
        count = len(set(rows).intersection(drawn))
        _handle(_draw_rows, values[:count], rows[:count], works, outcomes)
        for (i, _), row in zip(rows[count:], values[count:], strict=True):
            outcomes[i].after_drafted.append(row)
    return outcomes


def draw_from(logits: Array, how: Draw, top: int | None) -> Outcome:
    """From one of an outcome's `after_drafted`, as a step with no drafts would have."""
    return conclude([Work(0, [0], draw=how, top=top)], lambda _: logits[None])[0]


def _in_chunks(rows: list[Row], logits: Callable[[list[Row]], Array]) -> Iterator[tuple[Array, list[Row]]]:
    for start in range(0, len(rows), ROWS_AT_ONCE):
        values = logits(chunk := rows[start : start + ROWS_AT_ONCE])
        yield _library(values).asarray(values, dtype=_library(values).float32), chunk


def _handle(
    handle: Callable[..., None], logits: Array, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]
) -> None:
    # A CPU makes all its passes over a few rows before it goes on. A GPU is quickest with every row at once.
    size = max(1, CACHED_LOGITS // logits.shape[1]) if isinstance(logits, np.ndarray) else ROWS_AT_ONCE
    for at in range(0, len(rows), size):
        part, part_rows = logits[at : at + size], rows[at : at + size]
        for n in _blank_bad_rows(part):
            outcomes[part_rows[n][0]].error = NOT_FINITE
        handle(part, part_rows, works, outcomes)


def _scored_rows(works: Sequence[Work]) -> list[Row]:
    return [(i, work.first_scored + n) for i, work in enumerate(works) for n in range(len(work.targets))]


def _drawn_rows(works: Sequence[Work]) -> list[Row]:
    return [(i, len(work.tokens) - work.drafted - 1) for i, work in enumerate(works) if work.draw]


def _drafted_rows(works: Sequence[Work]) -> list[Row]:
    return [(i, n) for i, work in enumerate(works) for n in range(len(work.tokens) - work.drafted, len(work.tokens))]


def _score_rows(logits: Array, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]) -> None:
    targets = [works[i].targets[position - works[i].first_scored] for i, position in rows]
    scores = _scores(logits, targets, [works[i].top or 0 for i, _ in rows])
    for (i, _), score in zip(rows, scores, strict=True):
        outcomes[i].target_scores.append(score)


def _draw_rows(logits: Array, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]) -> None:
    draws = [draw for i, _ in rows if (draw := works[i].draw)]
    scored = [n for n, (i, _) in enumerate(rows) if works[i].top is not None]
    raw = logits[scored]  # A copy: scores are those before any setting.
    if any([_adjust(row, draw) for row, draw in zip(logits, draws, strict=True)]):  # noqa: C419 (every row)
        for n in _blank_bad_rows(logits):
            outcomes[rows[n][0]].error = NOTHING_ALLOWED
    tokens = _choose(logits, draws)
    for (i, _), token in zip(rows, tokens, strict=True):
        outcomes[i].token = token
    if scored:
        scores = _scores(raw, [tokens[n] for n in scored], [works[rows[n][0]].top or 0 for n in scored])
        for n, score in zip(scored, scores, strict=True):
            outcomes[rows[n][0]].score = score


def _adjust(logits: Array, draw: Draw) -> bool:
    """Apply penalties, biases and the mask to one row, in place. Returns whether any token was ruled out."""
    sampling, xp = draw.sampling, _library(logits)
    if sampling.repetition_penalty not in (None, 1):
        seen = _beside(logits, np.unique(draw.history))
        values, penalty = logits[seen], sampling.repetition_penalty
        logits[seen] = xp.where(values > 0, values / penalty, values * penalty)
    presence, frequency = sampling.presence_penalty or 0, sampling.frequency_penalty or 0
    if (presence or frequency) and len(draw.history) > draw.prompt_length:
        written, counts = np.unique(draw.history[draw.prompt_length :], return_counts=True)
        logits[_beside(logits, written)] -= _beside(logits, np.float32(presence + frequency * counts))
    if bias := sampling.logit_bias:
        logits[_beside(logits, np.array(list(bias)))] += _beside(logits, np.array(list(bias.values()), np.float32))
    if draw.allowed is None:
        return False
    banned = np.ones(len(logits), bool)
    banned[: len(draw.allowed)] = ~draw.allowed[: len(logits)]
    logits[:] = xp.where(_beside(logits, banned), -np.inf, logits)
    return True


def _choose(logits: Array, draws: list[Draw]) -> list[int]:
    warm = [n for n, draw in enumerate(draws) if (draw.sampling.temperature or 0) >= GREEDY_BELOW]
    if len(warm) == len(draws):
        return _sample(logits, draws)
    tokens: list[int] = logits.argmax(-1).tolist()
    if warm:
        for n, token in zip(warm, _sample(logits[warm], [draws[n] for n in warm]), strict=True):
            tokens[n] = token
    return tokens


def _sample(logits: Array, draws: list[Draw]) -> list[int]:
    if not isinstance(logits, np.ndarray) or not any(draw.sampling.top_k for draw in draws):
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


def _sample_nucleus(logits: Array, draws: list[Draw]) -> list[int]:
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
        weights *= weights > _beside(weights, pivots)[:, None]
        masses = _masses(weights)
        likelier = masses.sum(-1)
        again = [k for k, n in enumerate(pending) if likelier[k] > 0 and likelier[k] >= nucleus[n]]
        if not again:
            return tokens
        weights, masses, pending = weights[again], masses[again], [pending[k] for k in again]


def _weights(logits: Array, draws: list[Draw]) -> tuple[Array, np.ndarray, np.ndarray]:
    """Probabilities scaled to a top of 1, in whole blocks; their masses; and each row's top_p on that scale."""
    xp, (rows, size) = _library(logits), logits.shape
    logits -= xp.amax(logits, -1)[:, None]
    logits /= _beside(logits, np.array([[draw.sampling.temperature] for draw in draws], np.float32))
    limits = [k if 0 < (k := draw.sampling.top_k or 0) < size else 0 for draw in draws]
    if any(limits):
        best = _largest(logits, max(limits))[0]
        floors = np.array([[best[n, k - 1] if k else -np.inf] for n, k in enumerate(limits)], np.float32)
        logits = xp.where(logits >= _beside(logits, floors), logits, -np.inf)
    weights = xp.exp(logits, out=logits)
    if size % BLOCK:
        weights = xp.hstack([weights, xp.zeros((rows, -size % BLOCK), dtype=logits.dtype, device=logits.device)])
    masses = _masses(weights)
    top_p = [np.inf if draw.sampling.top_p in (None, 1) else draw.sampling.top_p for draw in draws]
    nucleus = masses.sum(-1) * np.array(top_p)
    if any(draw.sampling.min_p for draw in draws):
        weights *= weights >= _beside(weights, np.array([[draw.sampling.min_p or 0] for draw in draws], np.float32))
        masses = _masses(weights)
    return weights, masses, nucleus


def _masses(weights: Array) -> np.ndarray:
    """The weight of each block of each row."""
    return _host(weights.reshape(len(weights), -1, BLOCK).sum(-1))


def _peaks(logits: np.ndarray) -> np.ndarray:
    """The largest value of each block."""
    return np.maximum.reduceat(logits, np.arange(0, logits.shape[-1], BLOCK), axis=-1)


def _pick(weights: Array, masses: np.ndarray, randoms: list[np.random.Generator]) -> tuple[list[int], np.ndarray]:
    """One token from each row, in proportion to its weight; and those weights."""
    blocks, rows = weights.reshape(len(randoms), -1, BLOCK), list(range(len(randoms)))
    chosen = _spin(masses, randoms)
    inside = _host(blocks[rows, chosen])
    offsets = _spin(inside, randoms)
    return [block * BLOCK + offset for block, offset in zip(chosen, offsets, strict=True)], inside[rows, offsets]


def _spin(weights: np.ndarray, randoms: list[np.random.Generator]) -> list[int]:
    sums = weights.cumsum(-1, dtype=np.float64)
    # 1 - random() is in (0, 1], so the search cannot land on a weight of zero.
    return [int(row.searchsorted((1 - random.random()) * row[-1])) for row, random in zip(sums, randoms, strict=True)]


def _scores(logits: Array, tokens: list[int], tops: list[int]) -> list[Score]:
    """A token and its alternatives are read from one array, so that the best token's score equals the top one."""
    xp = _library(logits)
    logits -= xp.amax(logits, -1)[:, None]
    logits -= xp.log(xp.exp(logits).sum(-1))[:, None]
    own = logits[list(range(len(tokens))), tokens].tolist()
    if not any(tops):
        return [Score(token, logprob) for token, logprob in zip(tokens, own, strict=True)]
    values, ids = (part.tolist() for part in _largest(logits, min(max(tops), logits.shape[1])))
    return [
        Score(token, own[n], tuple(zip(ids[n][:top], values[n][:top], strict=True)))
        for n, (token, top) in enumerate(zip(tokens, tops, strict=True))
    ]


def _blank_bad_rows(logits: Array) -> list[int]:
    """Zero the rows that are no distribution, so that they cannot disturb the others, and list them."""
    bad: list[int] = np.flatnonzero(~np.isfinite(_host(_library(logits).amax(logits, -1)))).tolist()
    if bad:
        logits[bad] = 0
    return bad


def _largest(rows: Array, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `count` largest values, in falling order, and their ids."""
    if not isinstance(rows, np.ndarray):
        values, ids = rows.topk(count)
        return _host(values), _host(ids)
    # The best `count` blocks' peaks are that many values, so none of the largest lies below the lowest of them.
    peaks = _peaks(rows)
    floors = np.sort(peaks)[:, -count] if count <= peaks.shape[1] else np.full(len(rows), -np.inf)
    ids = np.empty((len(rows), count), np.int64)
    for row, floor, best in zip(rows, floors, ids, strict=True):
        near = np.flatnonzero(row >= floor)
        best[:] = near[np.argsort(-row[near], kind="stable")[:count]]
    return np.take_along_axis(rows, ids, 1), ids


def _library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def _beside(array: Array, values: Any) -> Array:
    return _library(array).asarray(values, device=array.device)


def _host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()
