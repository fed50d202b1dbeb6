"""Scores and draws where a GPU computed the logits, with one wait for the device in a whole step.

The host's sampler draws by rejection, which would wait at every round. This one sorts, so a seed draws other tokens.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmctl.core import limits
from llmctl.runners import sampler
from llmctl.runners.base import Draw, Outcome, Score, Work
from llmctl.runners.device import lacks_bf16, send
from llmctl.runners.head import LinearHead
from llmctl.runners.logit_row import LogitRow
from llmctl.runners.sampler import Row


class _Pending(NamedTuple):
    """Results that are still on the device, with the function that writes them into outcomes once they are not."""

    table: Tensor  # A line for each row, in fp32, which holds any token id exactly.
    read: Callable[[np.ndarray], None]


class DeviceSampler:
    """The sampler of one step: `add` each pass's works, which only queues kernels, and then take the `outcomes`."""

    def __init__(self, heads: Mapping[str | None, LinearHead] | None = None) -> None:
        """`heads` has the head of each adapter whose works pool, by the adapter's key."""
        self._heads = heads or {}
        self._outcomes: dict[int, Outcome] = {}
        self._pending: list[_Pending] = []

    def add(self, works: Sequence[Work], logits: Callable[[list[Row]], Tensor]) -> None:
        """Queues the scores and draws that the works ask for. If it raises, nothing has been added.

        For a row that a head reads, `logits` must give the last hidden state, after the final norm.
        """
        outcomes = [Outcome() for _ in works]
        pending = [_score(logits(rows).float(), rows, works, outcomes) for rows in _chunks(sampler.scored_rows(works))]
        drawn = sampler.drawn_rows(works)
        for rows in _chunks(drawn + sampler.drafted_rows(works)):  # Together, so that the head is read once.
            values = logits(rows)
            count = len(set(rows).intersection(drawn))
            if count:
                pending.append(_draw(values[:count].float(), rows[:count], works, outcomes))
            if rows[count:]:  # Whether these are drawn from depends on the tokens before, so the host does it.
                drafting = [outcomes[i] for i, _ in rows[count:]]
                pending.append(_Pending(values[count:].float(), partial(_keep_drafted_logits, drafting)))
        for i, position in sampler.pooled_rows(works):
            read = partial(_keep_head_outputs, outcomes[i], self._heads[works[i].adapter])
            pending.append(_Pending(logits([(i, position)]).float(), read))
        self._pending += pending
        self._outcomes |= {work.seq: outcome for work, outcome in zip(works, outcomes, strict=True)}

    def outcomes(self) -> dict[int, Outcome]:
        """Waits for the device, and returns the outcomes by sequence."""
        if self._pending:
            values = torch.cat([table.flatten() for table, _ in self._pending]).cpu().numpy()
            start = 0
            for table, read in self._pending:
                read(values[start : start + table.numel()].reshape(table.shape))
                start += table.numel()
        return self._outcomes


def _chunks(rows: list[Row]) -> Iterator[list[Row]]:
    """Yields the rows a few at a time, so that scoring a long prompt never holds all its logits."""
    for start in range(0, len(rows), limits.GPU_LOGIT_ROWS):
        yield rows[start : start + limits.GPU_LOGIT_ROWS]


def _keep_drafted_logits(outcomes: list[Outcome], logits: np.ndarray) -> None:
    for outcome, row in zip(outcomes, logits, strict=True):
        outcome.after_drafted.append(LogitRow(row))


def _keep_head_outputs(outcome: Outcome, head: LinearHead, hidden: np.ndarray) -> None:
    result = head.outcome(hidden[0])
    outcome.head_outputs = result.head_outputs
    outcome.error = result.error


def _score(logits: Tensor, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]) -> _Pending:
    """Queues the scores of the rows' targets. A line holds the row's highest logit, and then its `_score_columns`."""
    targets = [works[i].targets[position - works[i].first_scored] for i, position in rows]
    scores = _score_columns(logits.log_softmax(-1), send(np.array(targets)[:, None], logits.device), rows, works)
    overflow = _overflow_message(logits.device)

    def read(table: np.ndarray) -> None:
        for (i, _), target, line in zip(rows, targets, table, strict=True):
            if np.isfinite(line[0]):
                outcomes[i].target_scores.append(_read_score(target, line[1:], works[i].top))
            else:
                outcomes[i].error = overflow

    return _Pending(torch.hstack([logits.amax(-1, keepdim=True), scores]), read)


def _draw(logits: Tensor, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]) -> _Pending:
    """Queues a draw from each row, and overwrites `logits`.

    A line holds the row's highest logit, the highest that its settings allow, the token, and any `_score_columns`.
    """
    draws = [draw for i, _ in rows if (draw := works[i].draw)]
    peaks = logits.amax(-1, keepdim=True)
    is_scored = any(works[i].top is not None for i, _ in rows)
    logprobs = logits.log_softmax(-1) if is_scored else None  # Scores are those before any setting.
    for row, draw in zip(logits, draws, strict=True):
        sampler.adjust(row, draw, torch, partial(send, to=logits.device))
    allowed_peaks, tokens = logits.max(-1, keepdim=True)
    sampled = [n for n, draw in enumerate(draws) if sampler.is_sampled(draw.sampling)]
    for start in range(0, len(sampled), limits.GPU_SORTED_ROWS):
        group = sampled[start : start + limits.GPU_SORTED_ROWS]
        indices = send(np.array(group), logits.device)
        tokens.index_copy_(0, indices, _sample(logits.index_select(0, indices), [draws[n] for n in group]))
    columns = [peaks, allowed_peaks, tokens.float()]
    if logprobs is not None:
        columns.append(_score_columns(logprobs, tokens, rows, works))
    overflow = _overflow_message(logits.device)

    def read(table: np.ndarray) -> None:
        for (i, _), line in zip(rows, table, strict=True):
            peak, allowed_peak, token = line[:3]
            if not np.isfinite(peak):
                outcomes[i].error = overflow
            elif not np.isfinite(allowed_peak):
                outcomes[i].error = sampler.NOTHING_ALLOWED
            else:
                outcomes[i].token = int(token)
                if works[i].top is not None:
                    outcomes[i].score = _read_score(int(token), line[3:], works[i].top)

    return _Pending(torch.hstack(columns), read)


def _sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    """Returns a token for each row, as [rows, 1]. A row of NaN gets some token, and harms no other row.

    Top-k, top-p and min-p each keep a start of the sorted row.
    """
    settings = np.array([_draw_settings(draw, logits.shape[1]) for draw in draws], np.float32)
    temperature, last_in_top_k, top_p, min_p, chance = send(settings, logits.device).split(1, 1)
    ordered, ids = logits.sort(descending=True, stable=True)
    in_top_k = ordered >= ordered.gather(1, last_in_top_k.long())
    weights = (ordered - ordered[:, :1]).div_(temperature).exp_().mul_(in_top_k)
    sums = weights.cumsum(-1)
    kept = (sums - weights < top_p * sums[:, -1:]) & (weights >= min_p) & (weights > 0)
    last_kept = kept.sum(-1, keepdim=True).sub_(1).clamp_(min=0)  # The likeliest token is in every nucleus.
    places = torch.searchsorted(sums, chance * sums.gather(1, last_kept))
    return ids.gather(1, places.minimum(last_kept))


def _draw_settings(draw: Draw, vocab_size: int) -> tuple[float | None, ...]:
    """Returns the temperature, top-k's last place, top-p, min-p and a random number from 0 to 1."""
    sampling = draw.sampling
    top_k = min(sampling.top_k or vocab_size, vocab_size)
    top_p = np.inf if sampling.top_p in (None, 1) else sampling.top_p
    return sampling.temperature, top_k - 1, top_p, sampling.min_p or 0, draw.random.random()


def _score_columns(logprobs: Tensor, tokens: Tensor, rows: list[Row], works: Sequence[Work]) -> Tensor:
    """Returns each token's log-probability, then those of its alternatives, and then the alternatives' ids."""
    token_logprobs = logprobs.gather(1, tokens)
    alternatives = max(works[i].top or 0 for i, _ in rows)
    if not alternatives:
        return token_logprobs
    values, ids = logprobs.topk(min(alternatives, logprobs.shape[1]))
    return torch.hstack([token_logprobs, values, ids.float()])


def _read_score(token: int, line: np.ndarray, top: int | None) -> Score:
    """Returns the Score in a line of `_score_columns`, with its first `top` alternatives."""
    values, ids = line[1:].reshape(2, len(line) // 2)[:, : top or 0]
    return Score(token, float(line[0]), tuple(zip(ids.astype(int).tolist(), values.tolist(), strict=True)))


def _overflow_message(device: torch.device) -> str:
    return sampler.NOT_FINITE_WITHOUT_BF16 if lacks_bf16(device) else sampler.NOT_FINITE
