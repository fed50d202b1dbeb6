"""A decoder's classification, regression or reward head. It is one small linear layer, so it runs on the host."""

import numpy as np

from llmctl.adapters.adapter import Adapter
from llmctl.adapters.head import SCORE
from llmctl.files.tensors import floats
from llmctl.runners.base import Outcome
from llmctl.runners.sampler import NOT_FINITE


class LinearHead:
    """An adapter's head, in fp32."""

    def __init__(self, adapter: Adapter) -> None:
        self.weight = floats(adapter.head[f"{SCORE}.weight"])
        bias = adapter.head.get(f"{SCORE}.bias")
        self._bias = floats(bias) if bias else np.float32(0)

    def outcome(self, hidden: np.ndarray) -> Outcome:
        """Returns the outcome for one token's last hidden state, which the model's final norm has been applied to."""
        return head_outcome((self.weight * hidden).sum(-1) + self._bias)  # BLAS might sum in another order each time.


def head_outcome(outputs: np.ndarray) -> Outcome:
    """Returns a head's outputs as an Outcome, which is an error if they are not finite."""
    return Outcome(head_outputs=outputs) if np.isfinite(outputs).all() else Outcome(error=NOT_FINITE)
