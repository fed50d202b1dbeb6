"""Scores and draws where a GPU computed the logits, with one wait for the device in a whole step.

The host's sampler draws by rejection, which would wait at every round. This one sorts, so a seed draws other tokens.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from llmctl.runners import sampler
from llmctl.runners.base import Draw, Outcome, Score, Work
from llmctl.runners.device import lacks_bf16, send
from llmctl.runners.sampler import Row

_SORTED_ROWS = 16  # At once: a sort takes several times the logits' memory.
_Read = Callable[[np.ndarray], None]


class DeviceSampler:
    """For one step: `add` each pass's works, which only queues kernels, and then take the `outcomes`."""

    def __init__(self) -> None:
        self._outcomes: dict[int, Outcome] = {}
        self._tables: list[tuple[Tensor, _Read]] = []  # fp32 holds any token id exactly.

    def add(self, works: Sequence[Work], logits: Callable[[list[Row]], Tensor]) -> None:
        """As `sampler.conclude`. If it raises, nothing has been added."""
        outcomes, tables = [Outcome() for _ in works], []
        for values, rows in sampler.in_chunks(sampler.scored_rows(works), logits):
            tables.append(_score(values.float(), rows, works, outcomes))
        drawn = sampler.drawn_rows(works)
        for values, rows in sampler.in_chunks(drawn + sampler.drafted_rows(works), logits):
            if count := len(set(rows).intersection(drawn)):
                tables.append(_draw(values[:count].float(), rows[:count], works, outcomes))
            if rows[count:]:  # Whether these are drawn from depends on the tokens before, so the host does it.
                tables.append((values[count:].float(), partial(_keep, [outcomes[i] for i, _ in rows[count:]])))
        self._tables += tables
        self._outcomes |= {work.seq: outcome for work, outcome in zip(works, outcomes, strict=True)}

    def outcomes(self) -> dict[int, Outcome]:
        """By sequence."""
        if self._tables:
            values, start = torch.cat([table.flatten() for table, _ in self._tables]).cpu().numpy(), 0
            for table, read in self._tables:
                read(values[start : start + table.numel()].reshape(table.shape))
                start += table.numel()
        return self._outcomes


def _keep(outcomes: list[Outcome], logits: np.ndarray) -> None:
    for outcome, row in zip(outcomes, logits, strict=True):
        outcome.after_drafted.append(row)


def _score(logits: Tensor, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]) -> tuple[Tensor, _Read]:
    targets = [works[i].targets[position - works[i].first_scored] for i, position in rows]
    scores = _scores(logits.log_softmax(-1), send(np.array(targets)[:, None], logits.device), rows, works)
    overflow = _overflow(logits.device)

    def read(table: np.ndarray) -> None:
        for (i, _), target, line in zip(rows, targets, table, strict=True):
            if np.isfinite(line[0]):
                outcomes[i].target_scores.append(_read_score(target, line[1:], works[i].top))
            else:
                outcomes[i].error = overflow

    return torch.hstack([logits.amax(-1, keepdim=True), scores]), read


def _draw(logits: Tensor, rows: list[Row], works: Sequence[Work], outcomes: list[Outcome]) -> tuple[Tensor, _Read]:
    draws = [draw for i, _ in rows if (draw := works[i].draw)]
    peaks, overflow = logits.amax(-1, keepdim=True), _overflow(logits.device)
    # Scores are those before any setting.
    logprobs = logits.log_softmax(-1) if any(works[i].top is not None for i, _ in rows) else None
    for row, draw in zip(logits, draws, strict=True):
        sampler.adjust(row, draw, torch, partial(send, to=logits.device))
    allowed_peaks, tokens = logits.max(-1, keepdim=True)
    warm = [n for n, draw in enumerate(draws) if (draw.sampling.temperature or 0) >= sampler.GREEDY_BELOW]
    for start in range(0, len(warm), _SORTED_ROWS):
        some = send(np.array(part := warm[start : start + _SORTED_ROWS]), logits.device)
        tokens.index_copy_(0, some, _sample(logits.index_select(0, some), [draws[n] for n in part]))
    scores = [] if logprobs is None else [_scores(logprobs, tokens, rows, works)]

    def read(table: np.ndarray) -> None:
        for (i, _), line in zip(rows, table, strict=True):
            if not np.isfinite(line[:2]).all():
                outcomes[i].error = sampler.NOTHING_ALLOWED if np.isfinite(line[0]) else overflow
                continue
            outcomes[i].token = int(line[2])
            if works[i].top is not None:
                outcomes[i].score = _read_score(int(line[2]), line[3:], works[i].top)

    return torch.hstack([peaks, allowed_peaks, tokens.float(), *scores]), read


def _sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    """Top-k, top-p and min-p each keep a start of the sorted row. A row of NaN gets some token, and harms no other."""
    size, settings = logits.shape[1], np.empty((len(draws), 5), np.float32)
    for row, draw in zip(settings, draws, strict=True):
        how = draw.sampling
        top_p = np.inf if how.top_p in (None, 1) else how.top_p
        row[:] = how.temperature, min(how.top_k or size, size) - 1, top_p, how.min_p or 0, draw.random.random()
    temperature, last, top_p, min_p, chance = send(settings, logits.device).split(1, 1)
    ordered, ids = logits.sort(descending=True, stable=True)
    kept = ordered >= ordered.gather(1, last.long())
    weights = (ordered - ordered[:, :1]).div_(temperature).exp_().mul_(kept)
    sums = weights.cumsum(-1)
    kept = (sums - weights < top_p * sums[:, -1:]) & (weights >= min_p) & (weights > 0)
    last = kept.sum(-1, keepdim=True).sub_(1).clamp_(min=0)  # The likeliest token is in every nucleus.
    return ids.gather(1, torch.searchsorted(sums, chance * sums.gather(1, last)).minimum(last))


def _scores(logprobs: Tensor, tokens: Tensor, rows: list[Row], works: Sequence[Work]) -> Tensor:
    """Each token's log-probability, then the alternatives' and then their ids."""
    own = logprobs.gather(1, tokens)
    if not (top := max(works[i].top or 0 for i, _ in rows)):
        return own
    values, ids = logprobs.topk(min(top, logprobs.shape[1]))
    return torch.hstack([own, values, ids.float()])


def _read_score(token: int, line: np.ndarray, top: int | None) -> Score:
    values, ids = line[1:].reshape(2, len(line) // 2)[:, : top or 0]
    return Score(token, float(line[0]), tuple(zip(ids.astype(int).tolist(), values.tolist(), strict=True)))


def _overflow(device: torch.device) -> str:
    return sampler.NOT_FINITE_WITHOUT_BF16 if lacks_bf16(device) else sampler.NOT_FINITE
