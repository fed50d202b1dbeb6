"""Scores and draws from logits on the host. `device_sampler` does the same for those on a GPU."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from llmctl.core.request import Sampling
from llmctl.runners.base import Draw, Outcome, Score, Work

Row = tuple[int, int]  # An index into the works, and a position in that work's tokens.

ROWS_AT_ONCE = 64  # Scoring a long prompt must not hold all its logits.
CACHED_LOGITS = 1 << 18  # About as many logits as a core's cache holds.
BLOCK = 256  # A draw picks a block of the vocabulary and then a token in it, which needs few random numbers.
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


def conclude(works: Sequence[Work], logits: Callable[[list[Row]], np.ndarray]) -> list[Outcome]:
    """Scores and draws what the works ask for. `logits` gives a fresh [len(rows), vocabulary] array of fp32."""
    outcomes = [Outcome() for _ in works]
    for values, rows in in_chunks(scored_rows(works), logits):
        _apply_in_slices(_score_rows, values, rows, works, outcomes)
    drawn = drawn_rows(works)
    for values, rows in in_chunks(drawn + drafted_rows(works), logits):  # Together, so that the head is read once.
        count = len(set(rows).intersection(drawn))  # The drawn rows come first; the rest are drafted.
        _apply_in_slices(_draw_rows, values[:count], rows[:count], works, outcomes)
        for (i, _), row in zip(rows[count:], values[count:], strict=True):
            outcomes[i].after_drafted.append(row)
    return outcomes


def draw_from(logits: np.ndarray, draw: Draw, top: int | None) -> Outcome:
    """Draws a token from one row of logits, such as one of `after_drafted`, just as a step would."""
    return conclude([Work(0, [0], draw=draw, top=top)], lambda _: logits[None])[0]


def in_chunks(rows: list[Row], logits: Callable[[list[Row]], Any]) -> Iterator[tuple[Any, list[Row]]]:
    """Yields (logits, their rows) for at most ROWS_AT_ONCE rows at a time."""
    for start in range(0, len(rows), ROWS_AT_ONCE):
        chunk = rows[start : start + ROWS_AT_ONCE]
        yield logits(chunk), chunk


def _apply_in_slices(
    handle: Callable[..., None], logits: np.ndarray, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]
) -> None:
    """Calls `handle` on a few rows at a time, so that all its passes find them in the CPU's cache.

    A row that is not finite fails its work.
    """
    size = max(1, CACHED_LOGITS // logits.shape[1])
    for start in range(0, len(rows), size):
        slice_logits = logits[start : start + size]
        slice_rows = rows[start : start + size]
        for n in _blank_bad_rows(slice_logits):
            work_index, _ = slice_rows[n]
            outcomes[work_index].error = NOT_FINITE
        handle(slice_logits, slice_rows, works, outcomes)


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


def _score_rows(logits: np.ndarray, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]) -> None:
    targets = [works[i].targets[position - works[i].first_scored] for i, position in rows]
    scores = _scores(logits, targets, [works[i].top or 0 for i, _ in rows])
    for (i, _), score in zip(rows, scores, strict=True):
        outcomes[i].target_scores.append(score)


def _draw_rows(logits: np.ndarray, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]) -> None:
    """Draws a token from each row into its work's outcome, and scores the token if the work asks for that."""
    draws = [draw for i, _ in rows if (draw := works[i].draw)]
    scored = [n for n, (i, _) in enumerate(rows) if works[i].top is not None]
    raw = logits[scored]  # A copy: scores are those before any setting.
    was_masked = False
    for row, draw in zip(logits, draws, strict=True):
        was_masked |= adjust(row, draw)
    if was_masked:
        for n in _blank_bad_rows(logits):
            outcomes[rows[n][0]].error = NOTHING_ALLOWED
    tokens = _choose(logits, draws)
    for (i, _), token in zip(rows, tokens, strict=True):
        outcomes[i].token = token
    if scored:
        scores = _scores(raw, [tokens[n] for n in scored], [works[rows[n][0]].top or 0 for n in scored])
        for n, score in zip(scored, scores, strict=True):
            outcomes[rows[n][0]].score = score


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


def _choose(logits: np.ndarray, draws: list[Draw]) -> list[int]:
    """Returns a token for each row: a sampled token if the row has a temperature, and otherwise the likeliest."""
    sampled = [n for n, draw in enumerate(draws) if is_sampled(draw.sampling)]
    if len(sampled) == len(draws):
        return _sample(logits, draws)
    tokens: list[int] = logits.argmax(-1).tolist()
    if sampled:
        for n, token in zip(sampled, _sample(logits[sampled], [draws[n] for n in sampled]), strict=True):
            tokens[n] = token
    return tokens


def _sample(logits: np.ndarray, draws: list[Draw]) -> list[int]:
    if not any(draw.sampling.top_k for draw in draws):
        return _sample_nucleus(logits, draws)
    return [_sample_top_k(row, draw) for row, draw in zip(logits, draws, strict=True)]


def _sample_top_k(logits: np.ndarray, draw: Draw) -> int:
    """Samples a row among just the blocks that hold one of its top k. Nearly all hold none, and so have no weight."""
    top_k = draw.sampling.top_k or 0
    peaks = _block_peaks(logits)
    if not 0 < top_k < len(peaks):
        return _sample_nucleus(logits[None], [draw])[0]
    is_kept = peaks >= np.sort(peaks)[-top_k]
    ids = (np.flatnonzero(is_kept)[:, None] * BLOCK + np.arange(BLOCK)).ravel()
    ids = ids[ids < len(logits)]
    return int(ids[_sample_nucleus(logits[ids][None], [draw], is_kept)[0]])


def _sample_nucleus(logits: np.ndarray, draws: list[Draw], kept_blocks: np.ndarray | None = None) -> list[int]:
    """Draws a token from each row's nucleus, without sorting.

    A token is in the nucleus if the likelier ones hold less than top_p. One that is not rules out every token as
    unlikely as itself, so a redraw among the rest is still fair, and the rounds are few.
    If `logits` has only some blocks of the vocabulary, `kept_blocks` has a boolean for each that says which.
    """
    weights, masses, nucleus_masses = _weights(logits, draws)
    tokens = [0] * len(draws)
    pending = list(range(len(draws)))  # The rows that are still in `weights` and `masses`.
    while True:
        picked, picked_weights = _pick_tokens(weights, masses, [draws[n].random for n in pending], kept_blocks)
        for n, token in zip(pending, picked, strict=True):
            tokens[n] = token
        # The likeliest token, of weight 1, is in every nucleus.
        if all(weight == 1 or nucleus_masses[n] == np.inf for n, weight in zip(pending, picked_weights, strict=True)):
            return tokens
        weights *= weights > picked_weights[:, None]
        masses = _block_masses(weights)
        likelier = masses.sum(-1)  # The mass of the tokens that are likelier than the picked one.
        redraw = [k for k, n in enumerate(pending) if likelier[k] > 0 and likelier[k] >= nucleus_masses[n]]
        if not redraw:
            return tokens
        weights = weights[redraw]
        masses = masses[redraw]
        pending = [pending[k] for k in redraw]


def _weights(logits: np.ndarray, draws: list[Draw]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Applies temperature, top_k and min_p, overwriting `logits`. Returns three arrays:

    - the weights, [rows, tokens]: probabilities, scaled so that each row's largest is 1;
    - the sum of each block of weights, [rows, blocks];
    - each row's top_p on that scale, or infinity if it has none.
    """
    size = logits.shape[1]
    logits -= np.amax(logits, -1)[:, None]
    logits /= np.array([[draw.sampling.temperature] for draw in draws], np.float32)
    top_ks = [draw.sampling.top_k or 0 for draw in draws]
    top_ks = [k if 0 < k < size else 0 for k in top_ks]  # 0 is no limit.
    if any(top_ks):
        best = _largest(logits, max(top_ks))[0]
        floors = np.array([[best[n, k - 1] if k else -np.inf] for n, k in enumerate(top_ks)], np.float32)
        logits = np.where(logits >= floors, logits, -np.inf)
    weights = np.exp(logits, out=logits)
    masses = _block_masses(weights)
    top_p = [np.inf if draw.sampling.top_p in (None, 1) else draw.sampling.top_p for draw in draws]
    nucleus_masses = masses.sum(-1) * np.array(top_p)
    if any(draw.sampling.min_p for draw in draws):
        weights *= weights >= np.array([[draw.sampling.min_p or 0] for draw in draws], np.float32)
        masses = _block_masses(weights)
    return weights, masses, nucleus_masses


def _block_masses(weights: np.ndarray) -> np.ndarray:
    """Returns the sum of each block of each row."""
    return np.add.reduceat(weights, np.arange(0, weights.shape[-1], BLOCK), axis=-1)


def _block_peaks(logits: np.ndarray) -> np.ndarray:
    """Returns the largest value of each block of each row."""
    return np.maximum.reduceat(logits, np.arange(0, logits.shape[-1], BLOCK), axis=-1)


def _pick_tokens(
    weights: np.ndarray, masses: np.ndarray, randoms: list[np.random.Generator], kept_blocks: np.ndarray | None
) -> tuple[list[int], np.ndarray]:
    """Picks a token from each row, in proportion to its weight. Returns the tokens, and their weights."""
    tokens = []
    for row_weights, row_masses, random in zip(weights, masses, randoms, strict=True):
        start = BLOCK * _pick_index(row_masses, random, kept_blocks)
        tokens.append(start + _pick_index(row_weights[start : start + BLOCK], random))
    return tokens, weights[range(len(tokens)), tokens]


def _pick_index(weights: np.ndarray, random: np.random.Generator, kept: np.ndarray | None = None) -> int:
    """Returns an index that is drawn in proportion to the weights, by the Gumbel-max trick.

    Each index has its own noise, so two models with nearly the same weights nearly always draw the same index.
    If the weights are only some of a longer row, `kept` says which, so that each still gets its own noise.
    """
    noise = random.standard_exponential(len(weights)) if kept is None else random.standard_exponential(len(kept))[kept]
    return int((weights / noise).argmax())


def _scores(logits: np.ndarray, tokens: list[int], tops: list[int]) -> list[Score]:
    """Returns each row's score for its token, with `tops[row]` alternatives.

    It overwrites `logits`. A token and its alternatives get the same arithmetic, so that the best token's score equals
    the top one.
    """
    logits -= np.amax(logits, -1)[:, None]
    token_logits = logits[list(range(len(tokens))), tokens]
    weights = np.exp(logits, out=None if any(tops) else logits)
    log_totals = np.log(weights.sum(-1))
    logprobs = (token_logits - log_totals).tolist()
    if not any(tops):
        return [Score(token, logprob) for token, logprob in zip(tokens, logprobs, strict=True)]
    logits -= log_totals[:, None]
    values, ids = (part.tolist() for part in _largest(logits, min(max(tops), logits.shape[1])))
    return [
        Score(token, logprobs[n], tuple(zip(ids[n][:top], values[n][:top], strict=True)))
        for n, (token, top) in enumerate(zip(tokens, tops, strict=True))
    ]


def _blank_bad_rows(logits: np.ndarray) -> list[int]:
    """Zeroes the rows whose largest value is not finite, so that they disturb no others. Returns their indices."""
    bad: list[int] = np.flatnonzero(~np.isfinite(np.amax(logits, -1))).tolist()
    if bad:
        logits[bad] = 0
    return bad


def _largest(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's `count` largest values, in falling order, and their ids."""
    # The best `count` blocks' peaks are that many values, so none of the largest lies below the lowest of them.
    peaks = _block_peaks(rows)
    floors = np.sort(peaks)[:, -count] if count <= peaks.shape[1] else np.full(len(rows), -np.inf)
    ids = np.empty((len(rows), count), np.int64)
    for row, floor, best in zip(rows, floors, ids, strict=True):
        candidates = np.flatnonzero(row >= floor)
        best[:] = candidates[np.argsort(-row[candidates], kind="stable")[:count]]
    return np.take_along_axis(rows, ids, 1), ids
