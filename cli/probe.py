"""`llmctl inspect-adapter --probe FILE`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from llmctl import limits, loader
from llmctl.batch.probe import QUANTS, Probe, probe
from llmctl.batch.scoring import read_examples
from llmctl.batch.shapes import Example
from llmctl.cli.batch_common import open_source
from llmctl.cli.console import ConsoleReporter, out
from llmctl.engine.base import Engine
from llmctl.engine.request import BASE
from llmctl.errors import LlmctlError
from llmctl.plan import Plan
from llmctl.prompts import formats

_TRIALS_SHOWN = 10


class _OnlyProgress(ConsoleReporter):
    """Each load would repeat what the plan already shows."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass


def run_probe(plan: Plan, path: Path, show: bool) -> list[dict[str, Any]]:
    """Probe with a file's first rows. Returns what --json carries."""
    result = _probe(plan, _read_rows(path))
    if show:
        _show(result, plan)
    return result.to_json()


def _read_rows(path: Path) -> list[Example]:
    reporter = ConsoleReporter()
    with open_source(path, None, reporter) as source:
        examples, _ = read_examples(source, reporter, limit=limits.PROBE_ROWS)
    usable = [example for _, example in examples if example.reference and example.request.messages]
    if not usable:
        message = f"The first rows of {source.name} have no prompt with a separate answer."
        raise LlmctlError(message, "--probe needs a few of the rows that the adapter was trained on.")
    return usable


def _probe(plan: Plan, examples: list[Example]) -> Probe:
    """What a flag or the base's own files have settled is not varied."""
    settings, planned = plan.settings, plan.precision.quant
    is_settled = settings.quant != "auto" or plan.precision.prequantised
    quants = [planned] if is_settled else list(dict.fromkeys((planned, *QUANTS)))
    template = plan.prompts[plan.adapters[0].name if plan.adapters else BASE].template_name

    def open_engine(quant: str) -> Engine:
        chosen = settings if quant == planned else replace(settings, quant=quant)  # type: ignore[arg-type]
        return loader.open_engine(chosen, _OnlyProgress())

    is_free = settings.template == "auto"
    name = template if formats.find(template) or not is_free else "auto"
    return probe(open_engine, examples, quants, name, other_templates=is_free, reporter=ConsoleReporter())


def _show(result: Probe, plan: Plan) -> None:
    best = result.trials[0]
    table = Table("template", "quant", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("loss", justify="right")
    for trial in result.trials[:_TRIALS_SHOWN]:
        loss = "≈ " * result.is_close(trial) + f"{trial.loss.mean:.4f}"
        table.add_row(trial.template, trial.quant, loss, style="bold green" if trial is best else None)
    out.print(f"\nLoss on {len(best.loss.values)} rows, best first:\n")
    out.print(table)
    template = "" if best.planned and plan.settings.template == "auto" else f"--template {best.template} "
    out.print(f"\nUse: {template}--quant {best.quant}", style="bold", soft_wrap=True)
    if not template:
        out.print("The template that llmctl picks by itself fits best.")
    doubts = [("--template", best.template, result.close_templates), ("--quant", best.quant, result.close_quants)]
    for flag, winner, close in doubts:
        if close:
            rivals = f"{flag} {winner} is within noise of {', '.join(close)}"
            out.print(f"Too close to call: {rivals} on these rows.", style="yellow", soft_wrap=not out.is_terminal)
