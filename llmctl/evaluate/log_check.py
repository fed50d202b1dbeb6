"""The losses that candidates for a run's precision and prompt give, against the loss that its trainer logged."""

from dataclasses import dataclass
from typing import Any

_LEAD = 3  # A rival must be this many times as far from the log as the nearest candidate,
_LEAST_LEAD = 0.005  # and further by this share of the logged loss.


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
    """Plain values, since it travels over SSH."""

    steps: list[int]
    logged: list[float]
    attempts: list[Attempt]  # The nearest first.

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "LogCheck":
        """The reverse of `asdict`."""
        return cls(fields["steps"], fields["logged"], [Attempt(**attempt) for attempt in fields["attempts"]])

    @property
    def is_reproduced(self) -> bool:
        return bool(self.attempts) and self.attempts[0].is_near

    def settles(self, part: str) -> bool:
        """Whether the log is reproduced, and every candidate with another "quant", "template" or "system" is worse."""
        if not self.is_reproduced or not self.attempts[0].is_beyond_chance:
            return False
        nearest = self.attempts[0]
        bar = max(_LEAD * nearest.error, nearest.error + _LEAST_LEAD)
        rivals = [attempt for attempt in self.attempts if getattr(attempt, part) != getattr(nearest, part)]
        return all(rival.error > bar for rival in rivals)
