"""What the probe's losses say: which template, system prompt and precision to use, and whether any of them fits."""

from dataclasses import dataclass
from typing import Any

import msgspec

from llmctl.evaluate.log_check import LogCheck

ROWS = "the rows"  # The `system_source` of a system prompt that all the rows share.
PARTS = ("template", "system", "quant")  # What a trial varies, by the names of the flags.
# A fit may cost this much more than training logged, since that is an average over other rows.
_TRAINING_RATIO = 2
_TRAINING_SLACK = 0.02
_BASE_RATIO = 0.9  # An adapter that is prompted as trained is at least this far below its base.


@dataclass(frozen=True)
class ProbeTrial:
    """The loss that the probe measured with one template, system prompt and precision."""

    template: str  # As --template takes it.
    quant: str
    loss: float
    rows: int  # How many rows were scored. A candidate that was beaten early was scored on fewer.
    too_close: bool  # The rows cannot tell it from the best one.
    planned: bool  # The template is the one that is used when none is named.
    system: str | None = None  # None stands for the system prompt that is used when none is named.
    system_source: str | None = None


@dataclass(frozen=True)
class Probe:
    """The result of a probe. It holds only plain values, since it travels over SSH."""

    trials: list[ProbeTrial]  # Best first.
    base_loss: float | None = None  # Without the adapter, under the best prompt.
    training_loss: float | None = None  # The last that the trainer logged.
    log: LogCheck | None = None  # None if there is no validation loss to reproduce.

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Probe":
        """Rebuilds a Probe from the result of `asdict`."""
        return msgspec.convert(fields, cls, strict=False)  # A trainer may log a step as 10.0.

    @property
    def advised(self) -> ProbeTrial:
        """Returns the best trial. A system prompt that the rows have needs no lead: it only must not be beaten."""
        return next((trial for trial in self._leaders() if trial.system_source == ROWS), self.trials[0])

    def rivals(self, part: str) -> list[Any]:
        """Returns the other values of a part that the rows cannot tell from the advised one."""
        if part == "system" and self.advised.system_source == ROWS:
            return []
        values = dict.fromkeys(getattr(trial, part) for trial in self._leaders())
        return [value for value in values if value != getattr(self.advised, part)]

    @property
    def undecided(self) -> list[str]:
        """Returns the parts that the rows leave open."""
        return [part for part in PARTS if self.rivals(part)]

    @property
    def doubt(self) -> str | None:
        """Says why even the best trial may not be how it was trained."""
        if self.log and self.log.is_reproduced:
            return None
        best = self.trials[0].loss
        if self.training_loss is not None and best > _TRAINING_RATIO * self.training_loss + _TRAINING_SLACK:
            return f"the best loss is {best:.3g}, where training ended at {self.training_loss:.3g}"
        if self.base_loss is not None and best > _BASE_RATIO * self.base_loss:
            return f"the best loss is {best:.3g}, and the base alone has {self.base_loss:.3g}"
        return None

    def _leaders(self) -> list[ProbeTrial]:
        """Returns the best trial, and the trials that the rows cannot tell from it."""
        return [self.trials[0], *(trial for trial in self.trials if trial.too_close)]

    def to_json(self) -> list[dict[str, Any]]:
        names = (*PARTS, "loss", "rows", "too_close")
        return [{name: getattr(trial, name) for name in names} for trial in self.trials]
