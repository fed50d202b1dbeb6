"""`compare --watch`: scores each save of a run once it is whole, until the run ends."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from llmctl.adapters.live_run import FINAL, RunState, Save
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Json
from llmctl.evaluate.answers import Answers
from llmctl.evaluate.history import History
from llmctl.evaluate.load_groups import LoadGroups, as_llmctl_error, duplicates_among, leave_out
from llmctl.evaluate.loads import Loads
from llmctl.evaluate.workflow import CompareOptions, Workflow
from llmctl.settings.chain import with_adapters, with_defaults
from llmctl.settings.intent import LoadSettings

POLL_SECONDS = 1.0


@dataclass(frozen=True)
class _Scored:
    """One save's answers, and the base's. They are held here, since the trainer may delete the save."""

    save: Save
    groups: LoadGroups
    answers: Answers


def check_watchable(settings: LoadSettings, options: CompareOptions) -> None:
    """Raises UsageError if there is no run to watch, or if the options name other models than the run's."""
    if not options.checkpoints:
        raise UsageError("--watch follows a training run.", "Name its folder with --checkpoints.")
    others = {
        "--adapter": settings.adapters and not settings.intent.origin,
        "--against": options.against,
        "--strengths": settings.intent.compared_strengths,
    }
    for flag, is_given in others.items():
        if is_given:
            fix = f"Give {flag} to a compare without --watch, which will find the checkpoints' answers in the cache."
            raise UsageError(f"--watch scores only the run's own checkpoints, so it cannot take {flag}.", fix)


class Watch:
    """Follows one run. The saves are scored one at a time, oldest first, since those are the next to be deleted."""

    def __init__(self, run: str, workflow: Workflow, loads: Loads, settings: LoadSettings, reporter: Reporter) -> None:
        self._run = run
        self._workflow = workflow
        self._loads = loads
        self._settings = settings
        self._reporter = reporter
        self._present: set[str] = set()  # The saves that the run had at the last look.
        self._tried: dict[str, str] = {}  # The stamp that each save had when it was last scored, or failed to be.
        self._scored: dict[str, _Scored] = {}
        self._left_out: dict[str, Json] = {}
        self._deleted: set[str] = set()  # Those of the scored saves that were gone at the last look.
        self._history: History | None = None

    def follow(self, on_update: Callable[[History], None]) -> History:
        """Calls `on_update` after each save, and returns all that was scored once the run ends, or on Ctrl-C."""
        try:
            self._make_room_for_trainer()
            self._follow_to_end(on_update)
        except KeyboardInterrupt:
            if self._history is None:
                raise
            return replace(self._history, deleted=self._deleted, is_interrupted=True)
        if self._history is None:
            raise LlmctlError(f"{self._run} has ended, and none of its checkpoints could be scored.")
        return replace(self._history, deleted=self._deleted)

    def _make_room_for_trainer(self) -> None:
        """Keeps to the CPU, and to half of its cores, unless the user says otherwise. A settings file is for chat."""
        spare_threads = self._loads.host.yield_to_trainer(bool(self._settings.ssh))
        self._settings = with_defaults(self._settings, device="cpu", threads=spare_threads)
        if self._settings.device == "cpu":
            self._reporter.note("Scoring on the CPU, to leave any GPU to the trainer. --device chooses another.")

    def _follow_to_end(self, on_update: Callable[[History], None]) -> None:
        is_waiting = False
        while True:
            state = self._look()
            # Once the run has ended, a save that is not whole never will be. Trying it tells the user what is wrong.
            ready = [save for save in state.saves if save.is_whole or state.has_ended]
            if save := next((save for save in ready if self._tried.get(save.name) != save.stamp), None):
                is_waiting = False
                self._score(save)
                if self._scored:
                    self._history = self._summed_up()
                    on_update(self._history)
                continue
            if state.has_ended:
                return
            if not is_waiting:
                where = self._run if state.exists else f"{self._run}, which does not exist yet"
                self._reporter.note(f"Waiting for a checkpoint in {where}. Ctrl-C stops watching.")
                is_waiting = True
            time.sleep(POLL_SECONDS)

    def _look(self) -> RunState:
        """Returns the run's state, and warns of each save that has gone before it could be scored."""
        fields = self._loads.host.run_state(self._run)
        state = RunState([Save(**save) for save in fields["saves"]], fields["has_ended"], fields["exists"])
        present = {save.name for save in state.saves}
        for name in sorted(self._present - present - self._scored.keys() - self._left_out.keys()):
            self._reporter.warn(f"{name} was deleted before it could be scored. --limit makes scoring quicker.")
        self._present = present
        self._deleted = self._scored.keys() - present
        return state

    def _score(self, save: Save) -> None:
        """Has a save answer the rows. One that fails is left out, unless the fault would be that of every save."""
        self._tried[save.name] = save.stamp
        settings = with_adapters(self._settings, (f"{save.name}={save.path}",))
        try:
            groups, answers = self._workflow.answer(self._loads, settings)
        except (LlmctlError, OSError) as failure:
            error = as_llmctl_error(failure)
            stamps = {each.name: each.stamp for each in self._look().saves}
            if stamps.get(save.name) != save.stamp or save.name in self._scored:
                return  # It is being written again or deleted.
            is_own_fault = error.code == "not_finite" or not save.is_whole
            if not self._scored and not is_own_fault:
                raise
            self._left_out[save.name] = leave_out(save.name, error, self._reporter)
            return
        self._left_out.pop(save.name, None)
        self._scored[save.name] = _Scored(save, groups, answers)

    def _summed_up(self) -> History:
        """Compares all the saves that have been scored. The base's answers are those from beside the latest."""
        scored = sorted(self._scored.values(), key=_training_order)
        groups = _joined([each.groups for each in scored])
        answers = Answers(left_out=dict(self._left_out))
        for each in scored:
            if each.save.name not in groups.duplicates:
                answers.add(each.answers)
        comparison = self._workflow.sum_up(groups, answers, self._settings)
        return History(comparison, [each.save for each in scored], self._deleted)


def _training_order(scored: _Scored) -> tuple[bool, int]:
    return scored.save.name == FINAL, scored.save.step or 0


def _joined(parts: list[LoadGroups]) -> LoadGroups:
    """Returns the description of several loads of one adapter each, as that of one comparison."""
    setups: dict[str, Json] = {}
    digests: dict[str, str] = {}
    steps: dict[str, dict[str, int]] = {}
    for part in parts:
        setups |= part.setups
        digests |= part.digests
        for run, run_steps in part.steps.items():
            steps.setdefault(run, {}).update(run_steps)
    order = [name for part in parts for name in part.order]
    last = replace(parts[-1], takes_strengths=False)  # --watch refuses them.
    return replace(last, order=order, setups=setups, steps=steps, duplicates=duplicates_among(digests))
