"""`llmctl inspect-adapter --probe FILE`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from llmctl import limits
from llmctl.cli.batch_common import open_source
from llmctl.cli.console import ConsoleReporter, out
from llmctl.errors import LlmctlError
from llmctl.evaluate.noise import Average
from llmctl.evaluate.probe import Probe, Trial
from llmctl.evaluate.scoring import read_examples
from llmctl.machine import Machine
from llmctl.request import Request
from llmctl.settings import Settings

_TRIALS_SHOWN = 10


def run_probe(machine: Machine, settings: Settings, path: Path, planned_quant: str, show: bool) -> list[dict[str, Any]]:
    """Probe with a file's first rows. Returns what --json carries."""
    trials = machine.probe(settings, _read_rows(path))
    result = Probe([Trial(t["template"], t["quant"], Average(**t["loss"]), t["planned"]) for t in trials])
    if show:
        _show(result, settings, planned_quant)
    return result.to_json()


def _read_rows(path: Path) -> list[Request]:
    reporter = ConsoleReporter()
    with open_source(path, None, reporter) as source:
        examples, _ = read_examples(source, reporter, limit=limits.PROBE_ROWS)
    usable = [example for _, example in examples if example.reference and example.request.messages]
    if not usable:
        message = f"The first rows of {source.name} have no prompt with a separate answer."
        raise LlmctlError(message, "--probe needs a few of the rows that the adapter was trained on.")
    return [replace(example.request, reference=example.reference) for example in usable]


def _show(result: Probe, settings: Settings, planned_quant: str) -> None:
    templates, quants = result.templates, result.quants(planned_quant)
    table = Table("template", "quant", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("loss", justify="right")
    for rank, trial in enumerate(result.trials):
        is_advised = (trial.template, trial.quant) == (templates[0], quants[0])
        if rank < _TRIALS_SHOWN or is_advised:
            loss = "≈ " * result.is_close(trial) + f"{trial.loss.mean:.4f}"
            table.add_row(trial.template, trial.quant, loss, style="bold green" if is_advised else None)
    rows = len(result.trials[0].loss.values)
    out.print(f"\nLoss on {rows} row{'s' * (rows != 1)}, best first:\n")
    out.print(table)
    is_planned = any(trial.planned and trial.template == templates[0] for trial in result.trials)
    template = "" if is_planned and settings.template == "auto" else f"--template {templates[0]} "
    out.print(f"\nUse: {template}--quant {quants[0]}", style="bold", soft_wrap=True)
    if not template:
        out.print("No template fits clearly better than the one that llmctl picks by itself.", soft_wrap=True)
    for flag, (advised, *close) in (("--template", templates), ("--quant", quants)):
        if close:
            rivals = f"{flag} {advised} is within noise of {', '.join(close)}"
            out.print(f"Too close to call: {rivals} on these rows.", style="yellow", soft_wrap=not out.is_terminal)
