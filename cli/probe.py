"""`llmctl inspect-adapter --probe FILE`."""

import shlex
from dataclasses import replace
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from llmctl import limits
from llmctl.cli.batch_common import open_source
from llmctl.cli.console import ConsoleReporter, out, safe
from llmctl.data.columns import UNCHOSEN
from llmctl.errors import LlmctlError
from llmctl.evaluate.scoring import read_rows
from llmctl.evaluate.trials import Probe, Trial
from llmctl.machine import Machine
from llmctl.request import Json, Request
from llmctl.settings import Settings
from llmctl.wording import counted

_TRIALS_SHOWN = 10
_SYSTEM_CHARS = 32
_FLAGS = ("template", "system", "quant")
_SUPPLY = "Give the trainer's config with --trained-with, or test a guess with --system or --template."


def run_probe(machine: Machine, settings: Settings, path: Path, report: Json, show: bool) -> Json:
    """Probe with a file's first rows. Returns what it adds to the adapter's report."""
    result = Probe.of(machine.probe(settings, _read_rows(path)))
    advised = result.advised(report["quant"])
    if show:
        _show_trials(result, advised)
        _show_advice(result, advised, settings, report)
    advice = {name: getattr(advised, name) for name in _FLAGS}
    advice["too_close"] = [name for name in _FLAGS if result.rivals(advised, name)]
    advice["doubt"] = result.doubt
    return {"probe": result.to_json(), "probe_advice": advice}


def findings(advice: Json) -> dict[str, str]:
    """What the probe settled, for --save."""
    settled = {} if advice["doubt"] else {name: advice[name] for name in _FLAGS if name not in advice["too_close"]}
    return {name: value for name, value in settled.items() if value is not None}


def _read_rows(path: Path) -> list[Request]:
    reporter = ConsoleReporter()
    with open_source(path, UNCHOSEN, reporter) as source:
        rows, _ = read_rows(source, reporter, limit=limits.PROBE_ROWS)
    examples = [row.examples[0] for row in rows]
    usable = [
        example for example in examples if example.answer.text and not example.answer.calls and example.request.messages
    ]
    if not usable:
        message = f"The first rows of {source.name} have no prompt with a separate answer."
        raise LlmctlError(message, "--probe needs a few of the rows that the adapter was trained on.")
    return [replace(example.request, reference=example.reference) for example in usable]


def _show_trials(result: Probe, advised: Trial) -> None:
    has_systems = any(trial.system is not None for trial in result.trials)
    table = Table("template", *["system"] * has_systems, "quant", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("loss", justify="right")
    for rank, trial in enumerate(result.trials):
        if rank < _TRIALS_SHOWN or trial is advised:
            loss = "≈ " * result.is_close(trial) + f"{trial.loss.mean:.4f}"
            cells = [trial.template, *[_short(trial.system)] * has_systems, trial.quant, loss]
            table.add_row(*map(Text, cells), style="bold green" if trial is advised and not result.doubt else None)
    rows = len(result.trials[0].loss.values)
    out.print(f"\nLoss on {counted(rows, 'row')}, best first:\n")
    out.print(table)


def _show_advice(result: Probe, advised: Trial, settings: Settings, report: Json) -> None:
    if result.doubt:
        out.print(f"\nNothing fits clearly: {result.doubt}.", style="bold yellow", soft_wrap=True)
        out.print(f"Unless these rows are new to it, it was trained with another prompt. {_SUPPLY}", soft_wrap=True)
        return
    is_unrecorded = any(problem["code"] == "template_unknown" for problem in report["problems"])
    is_picked = advised.planned and settings.template == "auto" and not (is_unrecorded and advised.template != "auto")
    flags = [] if is_picked else ["--template", advised.template]
    flags += [] if advised.system is None else ["--system", advised.system]
    out.print(Text(safe(f"\nUse: {shlex.join([*flags, '--quant', advised.quant])}")), style="bold", soft_wrap=True)
    if is_picked:
        out.print("No template fits clearly better than the one that llmctl picks by itself.", soft_wrap=True)
    if advised.system_source:
        out.print(Text(safe(f"That system prompt is from {advised.system_source}.")), soft_wrap=True)
    elif report.get("facts") and report["facts"]["system"]["status"] == "unknown":
        out.print(f"A system prompt that is written nowhere nearby could not be tried. {_SUPPLY}", soft_wrap=True)
    for name in _FLAGS:
        if close := result.rivals(advised, name):
            ours, *theirs = map(_short if name == "system" else str, [getattr(advised, name), *close])
            said = f"Too close to call: --{name} {ours} is within noise of {', '.join(theirs)} on these rows."
            out.print(Text(said), style="yellow", soft_wrap=not out.is_terminal)


def _short(system: str | None) -> str:
    if system is None:
        return "(default)"
    text = " ".join(safe(system).split())
    return f'"{text[:_SYSTEM_CHARS]}{"…" * (len(text) > _SYSTEM_CHARS)}"'
