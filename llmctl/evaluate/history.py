"""The course of a run that was watched: its checkpoints in order, and whether they have stopped improving."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from llmctl.adapters.live_run import FINAL, Save
from llmctl.core.request import BASE, Json
from llmctl.evaluate.compare import Comparison, Standing
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.tables import TableCell, metric_cell

PATIENCE = 2  # How many checkpoints in a row must fail to beat the best.


@dataclass(frozen=True)
class Plateau:
    """The finding that a metric has stopped improving."""

    metric: str
    best: str  # The first checkpoint that reached the best figure.
    since: int  # How many checkpoints have followed it.

    @property
    def text(self) -> str:
        name = METRICS[self.metric].name.removeprefix("the ")
        return f"The {name} has stopped improving: the {self.since} checkpoints after {self.best} are no better."


@dataclass(frozen=True)
class History:
    """The saves of a run that have been scored so far, in the order of training."""

    comparison: Comparison
    saves: Sequence[Save]
    deleted: Collection[str] = ()  # The saves that the trainer has deleted since.
    is_interrupted: bool = False  # The user stopped watching before the run ended.

    @property
    def plateau(self) -> Plateau | None:
        """Returns the checkpoint since which the deciding metric has not improved, if that is long enough ago."""
        metric = next(iter(self.comparison.judged_by), None)
        standings = [self._standing(save.name) for save in self.saves if save.name != FINAL]
        measured = [standing for standing in standings if standing and metric in standing.averages]
        if not metric or not measured:
            return None
        badness = [standing.badness(metric) for standing in measured]
        best = badness.index(min(badness))
        since = len(measured) - 1 - best
        has_yet_to_start = not METRICS[metric].is_cost and not any(badness)  # Nothing is right so far.
        return Plateau(metric, measured[best].model, since) if since >= PATIENCE and not has_yet_to_start else None

    def deletion_warning(self, kept: Standing | None) -> str | None:
        """Returns a warning if the model that the verdict keeps is no longer on disk."""
        has_copy = kept and kept.model in self.comparison.duplicates.values()
        if not kept or kept.model not in self.deleted or has_copy:
            return None
        ranked = self.comparison.ordered(self.comparison.judged_by)
        remaining = [standing.model for standing in ranked if standing.model not in (BASE, *self.deleted)]
        instead = f" The best that remains is {remaining[0]}." if remaining else ""
        return f"The trainer has deleted {kept.model}; a higher save_total_limit would have kept it.{instead}"

    def table(self) -> list[list[TableCell]]:
        """Returns the headings, the base, and each save with the trainer's losses beside the deciding metric."""
        judged_by = self.comparison.judged_by
        metrics = [metric for metric in dict.fromkeys(["loss", *judged_by[:1]]) if metric in judged_by]
        headings = ["model", "logged loss", "logged eval", *(METRICS[metric].heading for metric in metrics)]
        rows = [[TableCell(heading) for heading in headings]]
        logged = {save.name: (save.train_loss, save.eval_loss) for save in self.saves}
        for name in (BASE, *logged):
            if standing := self._standing(name):
                losses = [TableCell("-" if loss is None else f"{loss:.3f}") for loss in logged.get(name, (None, None))]
                figures = [metric_cell(self.comparison, standing, metric) for metric in metrics]
                rows.append([TableCell(self.comparison.name(standing)), *losses, *figures])
        return rows

    def to_json(self) -> Json:
        plateau = self.plateau
        return {
            "checkpoints": [
                {"model": save.name, "step": save.step, "train_loss": save.train_loss, "eval_loss": save.eval_loss}
                for save in self.saves
            ],
            "deleted": [save.name for save in self.saves if save.name in self.deleted],
            "stopped_improving": {"metric": plateau.metric, "at": plateau.best} if plateau else None,
            "interrupted": self.is_interrupted,
        }

    def _standing(self, name: str) -> Standing | None:
        return next((standing for standing in self.comparison.standings if standing.model == name), None)
