"""Which experts each token goes through."""

import numpy as np

from llmctl.models.blocks import Experts


def route(block: Experts, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each token's experts, best first, and the weight of each. Both arrays are [tokens, chosen]."""
    chosen = np.argsort(-scores, kind="stable")[:, : block.chosen]
    with np.errstate(invalid="ignore"):  # An overflow is reported when it reaches the logits.
        odds = np.exp(scores - scores.max(-1, keepdims=True))
    chosen_odds = np.take_along_axis(odds, chosen, -1)
    total = (chosen_odds if block.renormalises else odds).sum(-1, keepdims=True)
    return chosen, chosen_odds / total


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2
