"""What commands ask of the machine that holds the models. With --ssh, the same calls are answered there."""

from collections.abc import Generator, Sequence
from dataclasses import asdict
from typing import Any, Self

from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Json, Request
from llmctl.engine.base import Engine, EngineInfo
from llmctl.files.folders import as_path, not_found, shown
from llmctl.remote.forwarding import forwards
from llmctl.settings.intent import LoadSettings, at_full_strength

# The methods of a Machine that may be called by name over SSH. They take and return only what the codec can carry.
MACHINE_CALLS = (
    "adapters",
    "checkpoints",
    "group_loads",
    "preview",
    "inspect",
    "probe",
    "save",
    "run_state",
    "yield_to_trainer",
)


def machine_for(settings: LoadSettings, reporter: Reporter) -> "Machine":
    """Returns the machine that has the models: the host that --ssh names, or else this one. Close it after use."""
    return SshMachine(settings, reporter) if settings.ssh else Machine(reporter)


class Machine:
    """The machine that this process runs on. Paths are text, since another machine may write them differently."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter

    def open_engine(self, settings: LoadSettings) -> Engine:
        from llmctl.api.open import open_engine

        return open_engine(settings, self.reporter)

    def adapters(self, folder: str) -> list[Json]:
        """Returns the adapters under a folder, as `llmctl adapters --all --json` lists them."""
        from llmctl.adapters.listing import list_adapters

        return list_adapters(as_path(folder))

    def checkpoints(self, run: str) -> list[str]:
        """Returns a run's checkpoints by step and then its final adapter, each written as --adapter takes it."""
        from llmctl.adapters.find import checkpoints, locate, run_of, step_folder

        folder = as_path(run)
        if not folder.is_dir():
            raise not_found("run", run, "--checkpoints takes the folder that the trainer wrote.")
        if not checkpoints(folder):
            inner_run = run_of(locate(folder))  # As in ms-swift's v0-… folders.
            if inner_run != run_of(folder) and checkpoints(inner_run):
                self.reporter.note(f"Comparing the checkpoints of {shown(inner_run)}.")
                folder = inner_run
        adapters = []
        for path in checkpoints(folder):
            step = step_folder(path)  # An adapter that lies deeper than its step's folder is named after the step.
            adapters.append(str(path) if step == path else f"{step.name.replace('=', '')}={path}")
        if not adapters:
            raise LlmctlError(f"{run} has no checkpoints.", "For a single adapter, pass --adapter.")
        if (folder / "adapter_config.json").is_file():
            adapters.append(f"final={folder}")
        return adapters

    def run_state(self, run: str) -> Json:
        """Reads a run that may still be training, and returns the fields of a RunState."""
        from llmctl.adapters.live_run import read_run

        return asdict(read_run(as_path(run)))

    def yield_to_trainer(self, lowers_priority: bool) -> int:
        """Returns how many threads may be taken beside a trainer, and lowers this process's priority if asked."""
        from llmctl.system import hardware

        if lowers_priority:
            hardware.lower_priority()
        return max(1, hardware.cpu_threads() // 2)

    def group_loads(self, settings: LoadSettings, prompts: list[str]) -> Json:
        """Decides which of a comparison's models load together, and returns the fields of a LoadGroups."""
        from llmctl.evaluate.load_groups import group_loads
        from llmctl.evaluate.strengths import at_strengths, check_scalable

        strengths = settings.intent.compared_strengths
        if not strengths:
            return asdict(group_loads(settings, prompts, self.reporter))
        groups = group_loads(at_full_strength(settings), prompts, self.reporter)
        check_scalable(settings, groups)
        return asdict(at_strengths(groups, strengths))

    def preview(self, settings: LoadSettings) -> EngineInfo:
        """Describes the models of a load, and reports all that the load would about them, but loads no weights."""
        from llmctl import loader
        from llmctl.planning.model_info import planned_info
        from llmctl.planning.planner import make_plan

        return planned_info(loader.prepare(make_plan(settings, self.reporter), self.reporter))

    def engines(self, loads: Sequence[LoadSettings]) -> Generator[Engine, None, None]:
        """Yields an engine for each load in turn. Each is closed before the next is opened."""
        for settings in loads:
            with self.open_engine(settings) as engine:
                yield engine

    def inspect(self, settings: LoadSettings) -> Json:
        """Plans a load without carrying it out, and returns the report that `inspect-adapter --json` prints."""
        from llmctl.planning.inspection import describe, inspect_plan

        return describe(inspect_plan(settings, self.reporter))

    def probe(self, settings: LoadSettings, rows: list[Request]) -> Json:
        """Scores the rows under each likely template, system prompt and precision. Returns the fields of a Probe."""
        from llmctl.evaluate.probe import probe_plan
        from llmctl.planning.inspection import inspect_plan

        plan = inspect_plan(at_full_strength(settings))
        if head := plan.models[plan.default_name].prompt.head:
            message = f"--probe goes by the loss of written answers, and this is {head.description}."
            raise LlmctlError(message, "Give its script or config with --trained-with.", code="classifier")
        return asdict(probe_plan(plan, rows, self.reporter))

    def save(self, settings: LoadSettings, probed: Json) -> str:
        """Keeps how the adapter was trained, and what a probe settled, in its folder. Returns the file's path."""
        from llmctl.planning.inspection import inspect_plan
        from llmctl.planning.saving import Probed, save_record

        return str(save_record(inspect_plan(settings), Probed(**probed)))

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


@forwards(MACHINE_CALLS)
class SshMachine(Machine):
    """An SSH host. One connection serves all that a command needs, so ssh asks for one password at most."""

    def __init__(self, settings: LoadSettings, reporter: Reporter) -> None:
        from llmctl.remote.ssh import SshConnection

        super().__init__(reporter)
        self._connection = SshConnection(settings, reporter)

    def open_engine(self, settings: LoadSettings) -> Engine:
        return self._connection.open_engine(settings)

    def engines(self, loads: Sequence[LoadSettings]) -> Generator[Engine, None, None]:
        """Yields an engine for each load. The host closes each as the next opens: a close here ends the connection."""
        yield from map(self.open_engine, loads)

    def close(self) -> None:
        self._connection.close()

    def _call(self, name: str, *args: Any) -> Any:
        return self._connection.call(name, *args)
