"""Works out which adapters are compared, and which are loaded together, on the machine that has the models."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypedDict

from llmctl.adapters.live_run import FINAL
from llmctl.core import limits
from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE, Json
from llmctl.data.examples import Example
from llmctl.engine.base import EngineInfo
from llmctl.files.folders import as_path, shown, unreadable
from llmctl.plan import Plan
from llmctl.planning import planner
from llmctl.planning.planner import make_plan
from llmctl.settings.intent import LoadSettings, with_intent


class ScaledModel(TypedDict):
    """A model of `--strengths`: an adapter, by its own name, at one strength."""

    adapter: str
    strength: float


@dataclass(frozen=True, kw_only=True)
class LoadGroups:
    """The models of a comparison, grouped into loads. It holds only plain values, since it travels over SSH."""

    order: list[str]  # The adapters' names, as given.
    loads: list[list[str]]  # The adapters of each load. The first load also runs the base.
    duplicates: dict[str, str] = field(default_factory=dict)  # The checkpoint that `final` equals.
    digests: dict[str, str] = field(default_factory=dict)  # Of each adapter's content.
    left_out: dict[str, Json] = field(default_factory=dict)  # Each faulty adapter's `code` and `reason`.
    setups: dict[str, Json] = field(default_factory=dict)  # Each model's Setup, where it is known.
    system: str | None = None  # The first adapter's system prompt, which the base gets too.
    steps: dict[str, dict[str, int]] = field(default_factory=dict)  # By run, the number of each of its checkpoints.
    trained_on: list[int] | None = None  # Which of the prompts are training rows; None if those are not known.
    wording: str | None = None  # A sentence that says how the training script worded each question, if it did.
    scaled: dict[str, ScaledModel] = field(default_factory=dict)  # By name, with --strengths.
    takes_strengths: bool = False  # Whether --strengths could be added to this comparison.
    heads: dict[str, Json] = field(default_factory=dict)  # The Head of each model that has one.

    # What it takes to load only some of the adapters.
    paths: dict[str, str] = field(default_factory=dict)
    trained_with: dict[str, list[str]] = field(default_factory=dict)  # Each adapter's files of --trained-with.
    base: str | None = None
    quant: str = "auto"
    may_differ_in_precision: bool = False  # With `--quant auto`, the loads might choose different precisions.

    @classmethod
    def from_server(cls, info: EngineInfo) -> "LoadGroups":
        """Returns one group of all the adapters that a running server has loaded."""
        names = [adapter.name for adapter in info.adapters]
        if info.default not in (*names, BASE, info.base_name):  # A server that does not list its adapters.
            names.append(info.default)
        return cls(
            order=names,
            loads=[names],
            setups={name: setup.to_json() for name in (BASE, *names) if (setup := info.model(name).setup)},
            heads={name: asdict(head) for name in (BASE, *names) if (head := info.model(name).head)},
            system=info.model(names[0]).system if names else None,
        )

    def settings_for(self, given: LoadSettings, names: list[str]) -> LoadSettings:
        """Returns the settings that load these adapters, or with none the bare base."""
        if self._is_as_given(names):
            return given
        settings = _with_only(given, names, self.paths, self.trained_with)
        strengths = {_loadable_name(name): self.scaled[name]["strength"] for name in names if name in self.scaled}
        settings = with_intent(settings, adapter_strengths=strengths)
        if not names:
            settings = replace(settings, model=self.base, strength=1)
        is_only_load = self.loads == [names]
        chooses_same_precision = bool(names) and not self.may_differ_in_precision
        if is_only_load or chooses_same_precision:
            return settings
        return replace(settings, quant=self.quant)  # type: ignore[arg-type]

    def loaded_names(self, names: list[str]) -> dict[str, str]:
        """Returns what the engine that `settings_for` opens calls each of these adapters."""
        return {name: name if self._is_as_given(names) else _loadable_name(name) for name in names}

    def _is_as_given(self, names: list[str]) -> bool:
        """Returns whether these are all the adapters that the user named, so that the user's settings load them."""
        return names == self.order and not self.left_out and not self.scaled


def group_loads(settings: LoadSettings, prompts: Sequence[str], reporter: Reporter) -> LoadGroups:
    """Groups the adapters into loads. All are planned together first, so that a fault shows before any work.

    `prompts` has the `prompt_key` of each row.
    """
    from llmctl import loader
    from llmctl.adapters.strength import is_scalable
    from llmctl.evaluate.verify import with_guesses_verified

    plan, left_out = _plan_without_faulty(settings, reporter)
    if errors := _plan_errors(plan):
        loader.prepare(replace(plan, problems=tuple(errors)), reporter)  # Says which model was chosen, and raises.
    plan = with_guesses_verified(plan, reporter)
    names = [adapter.name for adapter in plan.adapters]
    paths = {adapter.name: str(adapter.path) for adapter in plan.adapters}
    digests = {adapter.name: adapter.digest for adapter in plan.adapters}
    duplicates = duplicates_among(digests)
    loads = _group_into_loads(plan, duplicates)
    systems = [plan.models[name].prompt.system for name in names]
    if len(set(systems)) > 1:
        reporter.note(f"The adapters were trained with different system prompts. The base gets that of {names[0]}.")
    if len(loads) > 1:
        reporter.note(f"The comparison takes {len(loads)} loads. {names[0]} runs with: {plan.setup.summary()}.")
    return LoadGroups(
        order=names,
        loads=loads,
        duplicates=duplicates,
        digests=digests,
        left_out=left_out,
        setups={name: model.setup.to_json() for name, model in plan.models.items()},
        system=systems[0] if systems else None,
        heads={name: asdict(model.prompt.head) for name, model in plan.models.items() if model.prompt.head},
        takes_strengths=all(adapter.strength == 1 and is_scalable(adapter) for adapter in plan.adapters),
        steps=_checkpoint_steps(plan),
        trained_on=_training_prompt_indices(plan, prompts),
        wording=next((problem.message for problem in plan.problems if problem.code == "questions_worded"), None),
        paths=paths,
        trained_with=_training_files(plan.settings, paths),
        base=_base_of(plan),
        quant=plan.precision.quant,
        may_differ_in_precision=_may_differ_in_precision(plan),
    )


def prompt_key(example: Example) -> str:
    """Returns a key that is the same for a prompt in any layout, whatever its system prompt and spacing."""
    texts = [message.get("content") for message in example.request.messages or () if message.get("role") != "system"]
    return digest([str(text).split() for text in texts or [example.request.prompt]])


def leave_out(name: str, fault: LlmctlError | Problem, reporter: Reporter) -> Json:
    """Says that a model is left out of the comparison, and returns the record of why."""
    reporter.warn(f"{name} is left out. {fault}")
    return {"code": fault.code or "error", "reason": fault.message}


def as_llmctl_error(error: LlmctlError | OSError) -> LlmctlError:
    """Returns an error as an LlmctlError. An OSError comes when a trainer deletes a checkpoint that is being read."""
    return error if isinstance(error, LlmctlError) else unreadable(Path(error.filename or "a model's files"), error)


def _plan_without_faulty(settings: LoadSettings, reporter: Reporter) -> tuple[Plan, dict[str, Json]]:
    """Plans without the adapters that have faults of their own. Returns the plan, and why each of those is left out."""
    from llmctl.planning.selection import name_adapters

    paths = {adapter.name: adapter.source for adapter in name_adapters(settings.adapters)}
    left_out: dict[str, Json] = {}
    remaining = settings
    may_retry = len(paths) > 1  # A checkpoint that was half written may be whole a moment later.
    while True:  # One fault can hide another.
        try:
            plan = planner.fetch(make_plan(remaining, reporter), reporter, weights=False)
        except (LlmctlError, OSError):
            faults = _faults_when_alone(remaining, paths, None)
            if not faults:
                raise
        else:
            if not _plan_errors(plan):
                return plan, left_out
            faults = _faults_when_alone(remaining, paths, {error.code for error in _plan_errors(plan)})
            if not faults and not may_retry:
                return plan, left_out
        if not faults:
            may_retry = False
            continue
        files = _training_files(remaining, paths)
        left_out |= {name: leave_out(name, fault, reporter) for name, fault in faults.items()}
        paths = {name: path for name, path in paths.items() if name not in faults}
        remaining = _with_only(settings, list(paths), paths, files)


def _faults_when_alone(
    settings: LoadSettings, paths: dict[str, str], codes: set[str] | None
) -> dict[str, LlmctlError | Problem]:
    """Returns the adapters that fail when planned alone, with one of the `codes` if those are given.

    It returns none where the command itself is at fault: if they all fail, or if a name is mistyped.
    """
    from llmctl.adapters.find import is_checkpoint
    from llmctl.planning.training import Records

    if len(paths) < 2 or Records(settings, {name: as_path(path) for name, path in paths.items()}).problems:
        return {}
    files = _training_files(settings, paths)
    faults: dict[str, LlmctlError | Problem] = {}
    for name, path in paths.items():
        try:
            errors = _plan_errors(make_plan(_with_only(settings, [name], paths, files)))
        except (LlmctlError, OSError) as error:
            faults[name] = as_llmctl_error(error)
            continue
        is_mistyped = not os.path.exists(as_path(path)) and not is_checkpoint(as_path(path))
        if errors and is_mistyped:
            return {}
        if matching := [error for error in errors if codes is None or error.code in codes]:
            faults[name] = matching[0]
    return faults if len(faults) < len(paths) else {}


def _plan_errors(plan: Plan) -> list[Problem]:
    """Returns the plan's errors, but not that an adapter must run alone: such an adapter gets its own load."""
    return [problem for problem in plan.problems if problem.severity == "error" and problem.code != "runs_alone"]


def _with_only(
    settings: LoadSettings, names: list[str], paths: dict[str, str], files: dict[str, list[str]]
) -> LoadSettings:
    """Returns the settings with only these adapters, each with its own files of --trained-with."""
    adapters = tuple(f"{_loadable_name(name)}={paths[name]}" for name in names)
    trained_with = tuple(f"{_loadable_name(name)}={file}" for name in names for file in files[name])
    named = replace(settings, adapters=adapters, trained_with=trained_with)
    return with_intent(named, origin=None, given_options=None)


def _loadable_name(name: str) -> str:
    """Returns a name that NAME=PATH can hold, for a folder such as lr=1e-4."""
    return name.replace("=", "＝")


def _training_files(settings: LoadSettings, paths: dict[str, str]) -> dict[str, list[str]]:
    """Returns the files of --trained-with that apply to each adapter."""
    from llmctl.planning.training import Records

    folders = {name: as_path(path) for name, path in paths.items()}
    records = Records(settings, folders)
    return {name: [str(file) for file in records.files_of(name, folder)] for name, folder in folders.items()}


def _base_of(plan: Plan) -> str:
    """Returns the plan's base as --model takes it. Its weights may be yet to download."""
    from llmctl.bases.weights import has_weights

    base = plan.base
    if base.checkpoint:
        return str(base.checkpoint)
    if base.folder and has_weights(base.folder):
        return str(base.folder)
    return str(base.resolved)


def _may_differ_in_precision(plan: Plan) -> bool:
    """Returns whether some adapters, planned without the rest, might get another precision than all together."""
    facts = [plan.models[adapter.name].record.precision for adapter in plan.adapters]
    trained = {fact.value if fact else None for fact in facts}
    goes_by_free_memory = bool(plan.cards) and None in trained
    return len(trained) > 1 or goes_by_free_memory


def duplicates_among(digests: dict[str, str]) -> dict[str, str]:
    """Maps `final` to the last checkpoint that has the same weights, if there is one."""
    same = [name for name, content in digests.items() if content == digests.get(FINAL) and name != FINAL]
    return {FINAL: same[-1]} if same else {}


def _group_into_loads(plan: Plan, duplicates: dict[str, str]) -> list[list[str]]:
    """Groups the adapters a few at a time. An adapter that rewrites the base gets a load of its own."""
    adapters = [adapter for adapter in plan.adapters if adapter.name not in duplicates]
    sharing = [adapter.name for adapter in adapters if not adapter.rewrites_base]
    most = limits.COMPARED_AT_ONCE
    groups = [sharing[start : start + most] for start in range(0, len(sharing), most)] or [[]]
    return groups + [[adapter.name] for adapter in adapters if adapter.rewrites_base]


def _checkpoint_steps(plan: Plan) -> dict[str, dict[str, int]]:
    """Returns, for each run, the step of each of its checkpoints, as its folder's name gives it."""
    from llmctl.adapters.find import is_checkpoint, run_of

    steps: dict[str, dict[str, int]] = {}
    for adapter in plan.adapters:
        run = run_of(adapter.path)
        inside_run = os.path.relpath(adapter.path, run)
        number = re.search(r"[0-9]+", inside_run)
        if number and is_checkpoint(adapter.path):
            steps.setdefault(shown(run), {})[adapter.name] = int(number[0])
    return steps


def _training_prompt_indices(plan: Plan, prompts: Sequence[str]) -> list[int] | None:
    """Returns the indices of the prompts that are in the training rows, or None if those rows are not known."""
    from llmctl.data.training import examples_of

    files = {rows.path: rows for model in plan.models.values() for rows in model.record.row_files}
    wanted = set(prompts)
    in_training: set[str] = set()
    for rows in list(files.values())[: limits.ROW_FILES]:
        with suppress(LlmctlError):  # The load reports rows that cannot be read.
            in_training |= wanted.intersection(map(prompt_key, examples_of(rows, limits.LEAK_ROWS)))
    return [index for index, key in enumerate(prompts) if key in in_training] if files else None
