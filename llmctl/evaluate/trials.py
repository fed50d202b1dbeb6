"""What the probe's losses say: which template, system prompt and precision to use, and whether any of them fits."""

import math
from dataclasses import dataclass
from typing import Any

from llmctl.evaluate.noise import Average

ROWS = "the rows"  # As the source of a system prompt.
# A fit may cost this much more than training logged, since that is an average over other rows.
_TRAINING_RATIO, _TRAINING_SLACK = 2, 0.02
_BASE_RATIO = 0.9  # An adapter that is prompted as trained is at least this far below its base.


@dataclass(frozen=True)
class Trial:
    template: str  # As --template takes it.
    quant: str
    loss: Average
    planned: bool  # The template is the one that is used when none is named.
    system: str | None = None  # None is the one that is used when none is named.
    system_source: str | None = None


@dataclass(frozen=True)
class Probe:
    trials: list[Trial]  # Best first.
    base_loss: float | None = None  # Without the adapter, under the best prompt.
    training_loss: float | None = None  # The last that the trainer logged.

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Probe":
        """The reverse of `asdict`."""
        trials = [Trial(**trial | {"loss": Average(**trial["loss"])}) for trial in fields["trials"]]
        return cls(trials, fields["base_loss"], fields["training_loss"])

    def advised(self, planned_quant: str) -> Trial:
        """The best trial, unless one that is nearer to the plan and to the rows is within noise of it."""
        system = next((trial.system for trial in self.trials if trial.system_source == ROWS), None)
        return min(self._tied(), key=lambda t: (not t.planned) + (t.system != system) + (t.quant != planned_quant))

    def rivals(self, advised: Trial, field: str) -> list[Any]:
        """The other values of a trial's field that the rows cannot tell from the advised one."""
        if field == "system" and advised.system_source == ROWS:
            return []
        values = dict.fromkeys(getattr(trial, field) for trial in self._tied())
        return [value for value in values if value != getattr(advised, field)]

    @property
    def doubt(self) -> str | None:
        """Why even the best trial may not be how it was trained."""
        best = self.trials[0].loss.mean
        if self.training_loss is not None and best > _TRAINING_RATIO * self.training_loss + _TRAINING_SLACK:
            return f"the best loss is {best:.3g}, where training ended at {self.training_loss:.3g}"
        if self.base_loss is not None and best > _BASE_RATIO * self.base_loss:
            return f"the best loss is {best:.3g}, and the base alone has {self.base_loss:.3g}"
        return None

    def is_close(self, trial: Trial) -> bool:
        """By the ratio of the losses on each row: a wrong format's vary so widely that gaps would hide its defeat."""
        ours, best = (Average.of([math.log(max(v, 1e-9)) for v in t.loss.values]) for t in (trial, self.trials[0]))
        return trial is not self.trials[0] and ours.mean - best.mean <= ours.margin(best)

    def _tied(self) -> list[Trial]:
        return [self.trials[0], *filter(self.is_close, self.trials)]

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"template": each.template, "system": each.system, "quant": each.quant}
            | {"loss": each.loss.mean, "too_close": self.is_close(each)}
            for each in self.trials
        ]
