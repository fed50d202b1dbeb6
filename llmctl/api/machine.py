"""What commands ask of the machine that holds the models. With --ssh, the same calls are answered there."""

from collections.abc import Generator, Sequence
from dataclasses import asdict
from typing import Self

from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Json, Request
from llmctl.engine.base import Engine
from llmctl.files.folders import as_path, not_found, shown
from llmctl.settings.intent import LoadSettings


def machine_for(settings: LoadSettings, reporter: Reporter) -> "Machine":
    return SshMachine(settings, reporter) if settings.ssh else Machine(reporter)


class Machine:
    """This one. Paths are text, since the two machines may write them differently."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter

    def open_engine(self, settings: LoadSettings) -> Engine:
        from llmctl.api.open import open_engine

        return open_engine(settings, self.reporter)

    def adapters(self, folder: str) -> list[Json]:
        from llmctl.adapters.listing import list_adapters

        return list_adapters(as_path(folder))

    def checkpoints(self, run: str) -> list[str]:
        """A run's checkpoints by step, then its final adapter, each as --adapter takes it."""
        from llmctl.adapters.find import checkpoints, locate, run_of, step_folder

        if not (folder := as_path(run)).is_dir():
            raise not_found("run", run, "--checkpoints takes the folder that the trainer wrote.")
        if not checkpoints(folder) and (inner := run_of(locate(folder))) != run_of(folder) and checkpoints(inner):
            self.reporter.note(f"Comparing the checkpoints of {shown(inner)}.")  # As in ms-swift's v0-… folders.
            folder = inner
        steps = {path: step_folder(path) for path in checkpoints(folder)}
        found = [str(path) if step == path else f"{step.name.replace('=', '')}={path}" for path, step in steps.items()]
        if not found:
            raise LlmctlError(f"{run} has no checkpoints.", "For a single adapter, pass --adapter.")
        return found + [f"final={folder}"] * (folder / "adapter_config.json").is_file()

    def line_up(self, settings: LoadSettings, prompts: list[str]) -> Json:
        """The fields of a Lineup."""
        from llmctl.evaluate.load_groups import line_up

        return asdict(line_up(settings, prompts, self.reporter))

    def engines(self, loads: Sequence[LoadSettings]) -> Generator[Engine, None, None]:
        """One after another: each is closed before the next is opened."""
        for settings in loads:
            with self.open_engine(settings) as engine:
                yield engine

    def inspect(self, settings: LoadSettings) -> Json:
        from llmctl.planning.inspection import describe, inspect_plan

        return describe(inspect_plan(settings, self.reporter))

    def probe(self, settings: LoadSettings, rows: list[Request]) -> Json:
        """The fields of a Probe."""
        from llmctl.evaluate.probe import probe_plan
        from llmctl.planning.inspection import inspect_plan

        return asdict(probe_plan(inspect_plan(settings), rows, self.reporter))

    def save(self, settings: LoadSettings, probed: Json) -> str:
        """Keep how the adapter was trained in its folder, with what the probe found. Returns the file."""
        from llmctl.planning.inspection import inspect_plan
        from llmctl.planning.saving import Probed, save_record

        return str(save_record(inspect_plan(settings), Probed(**probed)))

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class SshMachine(Machine):
    """One connection for all that a command needs, so ssh asks for one password at most."""

    def __init__(self, settings: LoadSettings, reporter: Reporter) -> None:
        from llmctl.remote.ssh import SshConnection

        super().__init__(reporter)
        self._connection = SshConnection(settings, reporter)

    def open_engine(self, settings: LoadSettings) -> Engine:
        return self._connection.open_engine(settings)

    def adapters(self, folder: str) -> list[Json]:
        return self._connection.call("adapters", folder)

    def checkpoints(self, run: str) -> list[str]:
        return self._connection.call("checkpoints", run)

    def line_up(self, settings: LoadSettings, prompts: list[str]) -> Json:
        return self._connection.call("line_up", settings, prompts)

    def engines(self, loads: Sequence[LoadSettings]) -> Generator[Engine, None, None]:
        """The far end closes each when the next is opened. Closing one here would close the connection."""
        yield from map(self.open_engine, loads)

    def inspect(self, settings: LoadSettings) -> Json:
        return self._connection.call("inspect", settings)

    def probe(self, settings: LoadSettings, rows: list[Request]) -> Json:
        return self._connection.call("probe", settings, rows)

    def save(self, settings: LoadSettings, probed: Json) -> str:
        return self._connection.call("save", settings, probed)

    def close(self) -> None:
        self._connection.close()
