"""Works out how an adapter would load, and what is wrong with it. This is all that `llmctl inspect-adapter` does."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from llmctl.api.inspection_lines import how_to_settle, inspection_lines
from llmctl.api.keywords import check_switches, settings_for
from llmctl.api.machine import Machine, machine_for
from llmctl.api.row_files import (
    AnyPath,
    Rows,
    canonical_encoding,
    checked_path,
    chosen_fields,
    open_rows,
    refuse_fields_without_rows,
)
from llmctl.api.stderr_reporter import reporter_or_stderr
from llmctl.core.display import Block, Displayed, Table
from llmctl.core.errors import UsageError
from llmctl.core.facts import Setup
from llmctl.core.reporter import Reporter
from llmctl.core.request import Json
from llmctl.settings import SSH, Settings
from llmctl.settings.chain import with_adapters
from llmctl.settings.intent import LoadSettings

if TYPE_CHECKING:
    from llmctl.api.probe import ProbeResult


@dataclass(frozen=True, repr=False)
class Inspection(Displayed):
    """What is known of an adapter: how it would load, its problems, and what the probe found."""

    report: Json  # The object that `inspect-adapter --json` prints.
    probe: "ProbeResult | None" = None  # None until a probe has run.

    @property
    def is_broken(self) -> bool:
        """Whether one of its problems would stop a load."""
        return any(problem["severity"] == "error" for problem in self.report["problems"])

    @property
    def has_model(self) -> bool:
        """Whether an adapter or a base was found at all."""
        return bool(self.report["format"] or self.report["base"]["resolved"])

    def to_json(self) -> Json:
        return self.report

    def _blocks(self) -> Iterator[Block]:
        if self.has_model:
            yield Table.of_lines(inspection_lines(self.report))
        for problem in self.report["problems"]:
            yield f"{problem['severity']}: {problem['message']} {problem['fix'] or ''}".rstrip()
        setup = Setup.from_json(self.report["setup"])
        if setup.is_as_trained and not self.report["problems"]:
            yield "No problems found."
        if setup.caveat and not self.is_broken:
            yield f"It would load, but {setup.caveat}."
            if setup.guesses and self.report["format"]:
                yield how_to_settle(self.report)
        if self.probe:
            yield from _probe_blocks(self.probe)


def _probe_blocks(probe: "ProbeResult") -> Iterator[Block]:
    """Yields the loss under each setup that the probe tried, and what it advises."""
    losses = probe.losses
    if probe.is_log_reproduced:
        yield "The validation loss that the trainer logged was reproduced."
    rows = [
        [trial.template, trial.system or "(default)", trial.quant, f"{trial.loss:.4f}", str(trial.rows)]
        for trial in losses.trials
    ]
    yield Table(["template", "system", "quant", "loss", "rows"], rows)
    if losses.doubt:
        yield f"Nothing fits clearly: {losses.doubt}."
        return
    if flags := probe.advised_flags():
        yield f"Use: {shlex.join(flags)}"
    if losses.undecided:
        yield f"The rows cannot decide: {', '.join(losses.undecided)}."


def inspect_adapter(
    path: AnyPath | None = None,
    *,
    probe: Rows | None = None,
    prompt_field: str | None = None,
    reference_field: str | None = None,
    encoding: str | None = None,
    save: bool = False,
    on_stage: Callable[[Inspection], None] = lambda inspection: None,
    settings: Settings | None = None,
    reporter: Reporter | None = None,
    **options: Any,
) -> Inspection:
    """Inspects the adapter at `path`, or else the one that the settings name. The keywords are the command's flags.

    With `probe`, which holds some training rows, it then looks for the prompt and precision that fit them. With `save`,
    it keeps how the adapter was trained in its llmctl.json. An adapter that would not load gets neither.

    A probe can take minutes, and it or the save can fail. So `on_stage` gets what is known so far: first after
    the inspection, and again after the probe.
    """
    reporter = reporter_or_stderr(reporter)
    settings = settings_for("inspect-adapter", options, reporter, given=settings, remote=SSH)
    check_switches(save=save)
    encoding = canonical_encoding(encoding)
    chosen = chosen_fields(prompt_field, reference_field)
    if probe is None:
        refuse_fields_without_rows(chosen, "--probe")
    if path is not None:
        checked_path("path", path)
        settings = _with_path(settings, str(path))
    with machine_for(settings, reporter) as machine:
        report = machine.inspect(settings)
        # The keys that a flag adds are there even if its stage never runs.
        if probe is not None:
            report |= dict.fromkeys(("probe", "probe_advice", "probe_log"))
        if save:
            report["saved"] = None
        inspection = Inspection(report)
        is_named = (settings.adapters or settings.model) and not settings.intent.origin
        if inspection.has_model and not is_named:
            reporter.note(report["reasons"]["model"])
        on_stage(inspection)

        if probe is not None and not inspection.is_broken:
            from llmctl.api.probe import run_probe  # Late, since only a probe needs the readers of rows.

            with open_rows(probe, chosen, reporter, encoding, "probe") as rows:
                probe_result, report = run_probe(machine, settings, rows, report, reporter)
            inspection = Inspection(report, probe_result)
            on_stage(inspection)
        if save:
            inspection = _save(inspection, machine, settings, reporter)
    return inspection


def _with_path(settings: LoadSettings, path: str) -> LoadSettings:
    """Returns the settings with `path` as their adapter. One that a variable or a file named gives way to it."""
    if settings.adapters and not settings.intent.origin:
        raise UsageError("Give the adapter as PATH or as --adapter, not both.")
    return with_adapters(settings, (path,))


def _save(inspection: Inspection, machine: Machine, settings: LoadSettings, reporter: Reporter) -> Inspection:
    """Writes the adapter's llmctl.json, and returns the inspection with the file's path under "saved"."""
    if inspection.is_broken:
        reporter.note("Nothing was saved, since the adapter would not load.")
        return inspection
    saved_file = machine.save(settings, inspection.probe.settled_parts() if inspection.probe else {})
    reporter.note(f"Saved how it was trained in {saved_file}.")
    if inspection.probe and inspection.probe.leaves_doubt:
        reporter.note("What the probe left in doubt was not saved.")
    return replace(inspection, report=inspection.report | {"saved": saved_file})
