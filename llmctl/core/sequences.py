"""Compares texts and other sequences."""

import operator
from collections.abc import Sequence
from itertools import compress, count


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the start that two sequences have in common."""
    differences = compress(count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))
