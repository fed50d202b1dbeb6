"""The losses that candidates for a run's precision and prompt give, against the loss that its trainer logged."""

from dataclasses import dataclass

# To settle a part, each rival must be this many times as far from the log as the nearest candidate is.
_RIVAL_ERROR_RATIO = 3
_RIVAL_ERROR_MARGIN = 0.005  # Each rival must also be further by this share of the logged loss.


@dataclass(frozen=True)
class Attempt:
    """The trainer's validation, done again with one candidate."""

    quant: str
    double_quant: bool
    template: str
    system: str | None
    rows: str  # The name of the validation file.
    losses: list[float]  # At each of the checked steps.
    error: float  # The largest distance from the log at any of them, as a share of the logged loss.
    is_near: bool  # At every step, rounding alone can explain the distance.
    is_beyond_chance: bool  # These are known to be the validation rows, or other rows would seldom come as near.


@dataclass(frozen=True)
class LogCheck:
    """A run's logged validation losses, and the attempts to reproduce them. It travels over SSH as plain values."""

    steps: list[int]
    logged: list[float]
    attempts: list[Attempt]  # The nearest first.

    @property
    def is_reproduced(self) -> bool:
        return bool(self.attempts) and self.attempts[0].is_near

    def settles(self, part: str) -> bool:
        """Returns whether the log is reproduced, and every candidate that differs in this part is clearly worse.

        `part` is "quant", "template" or "system".
        """
        if not self.is_reproduced or not self.attempts[0].is_beyond_chance:
            return False
        nearest = self.attempts[0]
        threshold = max(_RIVAL_ERROR_RATIO * nearest.error, nearest.error + _RIVAL_ERROR_MARGIN)
        rivals = [attempt for attempt in self.attempts if getattr(attempt, part) != getattr(nearest, part)]
        return all(rival.error > threshold for rival in rivals)
