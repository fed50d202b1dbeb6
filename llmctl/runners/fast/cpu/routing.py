"""Which experts each token goes through."""

import numpy as np

from llmctl.models.blocks import Experts


def route(block: Experts, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[tokens, chosen]: the experts, best first, and the weight of each."""
    chosen = np.argsort(-scores, kind="stable")[:, : block.chosen]
    with np.errstate(invalid="ignore"):  # An overflow is reported when it reaches the logits.
        odds = np.exp(scores - scores.max(-1, keepdims=True))
    kept = np.take_along_axis(odds, chosen, -1)
    return chosen, kept / (kept if block.renormalises else odds).sum(-1, keepdims=True)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2
