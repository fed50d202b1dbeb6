"""What the peers that are built on ggml share: how they are timed through their C API, with the same LoRA unmerged.

They are timed with greedy picks and no detokenising, and their start leaves out Python's: both favour them.
"""

import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

BatchRow = tuple[int, int, int, bool]  # A token, its position, its sequence, and whether its logits are wanted.


class GgmlPeer(ABC):
    """The measurements, over the four calls that each peer makes in its own way."""

    _vocabulary: int

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._long_context = None

    @abstractmethod
    def _context(self, sequences: int, length: int) -> Any:
        """Returns a new context with the LoRA applied, for so many sequences of up to this length."""

    @abstractmethod
    def _free(self, context: Any) -> None: ...

    @abstractmethod
    def _truncate(self, context: Any, length: int) -> None:
        """Cuts the first sequence back to a length."""

    @abstractmethod
    def _logits(self, context: Any, rows: list[BatchRow]) -> list[Any]:
        """Runs a batch, and returns a pointer to the logits of each row that wants them."""

    def first_token(self, prompt: list[int]) -> float:
        self._prefill(self._context(1, 512), 0, prompt)
        return time.perf_counter() - self._started

    def prefill(self, prompt: list[int]) -> float:
        context = self._context(1, len(prompt))
        started = time.perf_counter()
        self._prefill(context, 0, prompt)
        rate = len(prompt) / (time.perf_counter() - started)
        self._free(context)
        return rate

    def decode(self, prompts: list[list[int]], tokens: int) -> float:
        context = self._context(len(prompts), 256)
        last = [self._prefill(context, seq, prompt) for seq, prompt in enumerate(prompts)]
        rate = self._decode(context, last, len(prompts[0]), tokens)
        self._free(context)
        return rate

    def decode_long(self, prompt: list[int], tokens: int) -> float:
        if not self._long_context:
            self._long_context = self._context(1, len(prompt) + tokens)
            self._prefill(self._long_context, 0, prompt)
        self._truncate(self._long_context, len(prompt))
        return self._decode(self._long_context, [prompt[0]], len(prompt), tokens)

    def _prefill(self, context: Any, seq: int, prompt: list[int]) -> int:
        rows = [(token, position, seq, position == len(prompt) - 1) for position, token in enumerate(prompt)]
        return [token for at in range(0, len(rows), 512) for token in self._run(context, rows[at : at + 512])][-1]

    def _decode(self, context: Any, last: list[int], position: int, tokens: int) -> float:
        started = time.perf_counter()
        for n in range(tokens):
            last = self._run(context, [(token, position + n, seq, True) for seq, token in enumerate(last)])
        return tokens * len(last) / (time.perf_counter() - started)

    def _run(self, context: Any, rows: list[BatchRow]) -> list[int]:
        """Runs a batch, and returns the likeliest token after each row that wants its logits."""
        logits = [np.ctypeslib.as_array(pointer, (self._vocabulary,)) for pointer in self._logits(context, rows)]
        if not all(np.isfinite(row[0]) for row in logits):
            raise RuntimeError("The peer's logits are not finite, so its speed would mean nothing")
        return [int(row.argmax()) for row in logits]
