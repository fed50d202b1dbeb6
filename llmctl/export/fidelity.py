"""How far a written model is from the unmerged one, and when that means that it is wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from llmctl.core.errors import LlmctlError
from llmctl.export.questions import GreedyAnswer

MAX_KL = 0.02  # In nats. On the smallest models, Q8_0 is at a tenth of this, and 4 bits at several times it.
MAX_RUNNER_GAP = 0.3  # The runners' own rounding moves a log-probability by a tenth of this.


@dataclass(frozen=True)
class Fidelity:
    """How closely a written model follows the unmerged one, along the unmerged model's answers."""

    kl: float  # The mean over the answers' tokens, in nats.
    unchanged: float  # The share of answers in which no likeliest token changes.
    from_runner: float  # How far the merged weights' log-probabilities are from the runner's, which merges nothing.

    @classmethod
    def from_tokens(
        cls, answers: Sequence[GreedyAnswer], kl: np.ndarray, agrees: np.ndarray, logprobs: np.ndarray
    ) -> "Fidelity":
        """Sums up arrays that have a value for each token of the answers."""
        ends = list(accumulate(len(answer.ids) for answer in answers))
        unchanged = [tokens.all() for tokens in np.split(agrees, ends[:-1])]
        gaps = np.abs(logprobs - np.concatenate([answer.logprobs for answer in answers]))
        return cls(float(kl.mean()), float(np.mean(unchanged)), float(gaps.mean()))

    def refuse_wrong_merge(self) -> None:
        """Raises unless the merged weights score the answers as the runner did."""
        if not np.isfinite(self.kl):
            raise LlmctlError(
                "The merged model's logits are not finite.", "If it is in 16-bit floats, try bf16.", code="not_finite"
            )
        if self.from_runner > MAX_RUNNER_GAP:
            raise wrong_merge(f"its scores are {self.from_runner:.2f} nats a token from the unmerged adapter's")


def wrong_merge(evidence: str) -> LlmctlError:
    """Returns the error for a merge that the check found wrong."""
    fix = "Please report it. Until it is mended, run the adapter as it is, with `llmctl serve`."
    return LlmctlError(f"The merged model is wrong, so nothing was written: {evidence}.", fix, code="wrong_merge")
