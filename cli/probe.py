"""`llmctl inspect-adapter --probe FILE`."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from llmctl.api.machine import Machine
from llmctl.cli.batch_common import open_source
from llmctl.cli.console import ConsoleReporter, out, safe
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.facts import Setup
from llmctl.core.request import Json, Request
from llmctl.core.wording import counted
from llmctl.data.columns import UNCHOSEN
from llmctl.evaluate.log_check import Attempt, LogCheck
from llmctl.evaluate.scoring import read_rows
from llmctl.evaluate.trials import PARTS, Probe
from llmctl.settings.intent import LoadSettings

_TRIALS_SHOWN = 10
_SYSTEM_CHARS = 32
_SUPPLY = "Give the training script or config with --trained-with, or test a guess with --system or --template."


def run_probe(
    machine: Machine, settings: LoadSettings, path: Path, encoding: str | None, report: Json, show: bool
) -> Json:
    """Probes with the trainer's log and a file's rows. Returns what that adds to the adapter's report."""
    result = Probe.of(machine.probe(settings, _read_rows(path, encoding)))
    is_reproduced = bool(result.log and result.log.is_reproduced)
    if is_reproduced:  # More is known now.
        report = machine.inspect(settings)
    if show:
        if result.log:
            _show_log_check(result.log)
        if is_reproduced:
            out.print(Text(safe(f"\nIt runs with: {Setup.from_json(report['setup']).summary()}.")), soft_wrap=True)
        if not (is_reproduced and report["setup"]["as_trained"]):
            _show_trials(result)
            _show_advice(result, settings, report)
    advice = {part: getattr(result.advised, part) for part in PARTS}
    advice |= {"too_close": result.undecided, "doubt": result.doubt}
    log = asdict(result.log) | {"reproduced": is_reproduced} if result.log else None
    return report | {"probe": result.to_json(), "probe_advice": advice, "probe_log": log}


def findings(advice: Json) -> dict[str, str]:
    """Returns what the probe's rows settled, for --save."""
    settled = {} if advice["doubt"] else {part: advice[part] for part in PARTS if part not in advice["too_close"]}
    return {part: value for part, value in settled.items() if value is not None}


def _read_rows(path: Path, encoding: str | None) -> list[Request]:
    reporter = ConsoleReporter()
    with open_source(path, UNCHOSEN, reporter, encoding) as source:
        rows, _ = read_rows(source, reporter, limit=limits.PROBE_ROWS)
    examples = [row.examples[0] for row in rows]
    usable = [
        example for example in examples if example.answer.text and not example.answer.calls and example.request.messages
    ]
    if not usable:
        message = f"The first rows of {source.name} have no prompt with a separate answer."
        raise LlmctlError(message, "--probe needs a few of the rows that the adapter was trained on.")
    return [replace(example.request, reference=example.reference) for example in usable]


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _show_log_check(check: LogCheck) -> None:
    attempts = check.attempts[:_TRIALS_SHOWN]
    columns = {
        "quant": [_quant_of(attempt) for attempt in attempts],
        "template": [attempt.template for attempt in attempts],
        "system": [_short(attempt.system) for attempt in attempts],
        "rows": [attempt.rows for attempt in attempts],
    }
    varied = {heading: cells for heading, cells in columns.items() if heading == "quant" or len(set(cells)) > 1}
    table = _table(*varied)
    for heading in (*(f"step {step}" for step in check.steps), "off by"):
        table.add_column(heading, justify="right")
    blanks = [""] * (len(varied) - 1)
    table.add_row("the log", *blanks, *(f"{loss:.4f}" for loss in check.logged), style="bold")
    for rank, attempt in enumerate(attempts):
        cells = [column[rank] for column in varied.values()]
        cells += [*(f"{loss:.4f}" for loss in attempt.losses), f"{attempt.error:.1%}"]
        style = "bold green" if check.is_reproduced and not rank else None
        table.add_row(*(Text(safe(cell)) for cell in cells), style=style)
    out.print("\nThe logged validation loss, computed again. Nearest first:\n")
    out.print(table)
    if not check.is_reproduced:
        out.print(
            "\nNone of these is as near to the log as rounding would leave it, so it proves nothing.", style="yellow"
        )


def _quant_of(attempt: Attempt) -> str:
    is_single = attempt.quant in ("nf4", "fp4") and not attempt.double_quant
    return f"{attempt.quant}, single" if is_single else attempt.quant


def _show_trials(result: Probe) -> None:
    has_systems = any(trial.system is not None for trial in result.trials)
    table = _table("template", "system", "quant") if has_systems else _table("template", "quant")
    table.add_column("loss", justify="right")
    table.add_column("rows", justify="right")
    for rank, trial in enumerate(result.trials):
        if rank < _TRIALS_SHOWN or trial is result.advised:
            prompt = [trial.template, _short(trial.system)] if has_systems else [trial.template]
            loss = f"≈ {trial.loss:.4f}" if trial.too_close else f"{trial.loss:.4f}"
            style = "bold green" if trial is result.advised and not result.doubt else None
            table.add_row(*map(Text, [*prompt, trial.quant, loss, str(trial.rows)]), style=style)
    out.print("\nLoss on your rows, best first:\n")
    out.print(table)


def _show_advice(result: Probe, settings: LoadSettings, report: Json) -> None:
    if result.doubt:
        out.print(f"\nNothing fits clearly: {result.doubt}.", style="bold yellow", soft_wrap=True)
        out.print(f"Unless these rows are new to it, it was trained with another prompt. {_SUPPLY}", soft_wrap=True)
        return
    advised = result.advised
    is_unrecorded = any(problem["code"] == "template_unknown" for problem in report["problems"])
    is_picked = advised.planned and settings.template == "auto" and not (is_unrecorded and advised.template != "auto")
    values = {"template": None if is_picked else advised.template, "system": advised.system, "quant": advised.quant}
    decided = {part: value for part, value in values.items() if value is not None and part not in result.undecided}
    out.print()
    if decided:
        flags = [word for part, value in decided.items() for word in (f"--{part}", value)]
        out.print(Text(safe(f"Use: {shlex.join(flags)}")), style="bold", soft_wrap=True)
    if is_picked and "template" not in result.undecided:
        out.print("No template fits better than the one that llmctl picks by itself.", soft_wrap=True)
    if advised.system_source:
        out.print(Text(safe(f"The system prompt is from {advised.system_source}.")), soft_wrap=True)
    elif report.get("facts") and report["facts"]["system"]["status"] == "unknown":
        out.print(f"A system prompt that is written nowhere nearby could not be tried. {_SUPPLY}", soft_wrap=True)
    for part in result.undecided:
        ours, *theirs = map(_short if part == "system" else str, [getattr(advised, part), *result.rivals(part)])
        said = f"--{part} is undecided: {counted(advised.rows, 'row')} cannot tell {ours} from {', '.join(theirs)}."
        out.print(Text(safe(said)), style="yellow", soft_wrap=not out.is_terminal)


def _short(system: str | None) -> str:
    if system is None:
        return "(default)"
    text = " ".join(safe(system).split())
    return f'"{text[:_SYSTEM_CHARS]}{"…" * (len(text) > _SYSTEM_CHARS)}"'
