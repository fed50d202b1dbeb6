"""Shows the findings of `llmctl inspect-adapter --probe FILE` in the terminal."""

import shlex

from rich import box
from rich.table import Table
from rich.text import Text

from llmctl.api.probe import ProbeResult
from llmctl.cli.console import out, print_line, safe
from llmctl.core.facts import Setup
from llmctl.core.request import Json
from llmctl.core.wording import counted, on_one_line
from llmctl.evaluate.log_check import Attempt, LogCheck
from llmctl.evaluate.trials import Probe

_TRIALS_SHOWN = 10
_SYSTEM_CHARS_SHOWN = 32
_HOW_TO_SUPPLY = "Give the training script or config with --trained-with, or test a guess with --system or --template."


def show_probe(result: ProbeResult, report: Json) -> None:
    """Prints the check against the trainer's log and then, unless that settled everything, the trials and advice."""
    if result.losses.log:
        _show_log_check(result.losses.log)
    if result.is_log_reproduced:
        out.print(Text(safe(f"\nIt runs with: {Setup.from_json(report['setup']).summary()}.")), soft_wrap=True)
    if not (result.is_log_reproduced and report["setup"]["as_trained"]):
        _show_trials(result.losses)
        _show_advice(result, report)


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _show_log_check(check: LogCheck) -> None:
    """Prints the validation loss that the trainer logged, and under it the loss that each setup gives.

    Apart from the quantisation, a column is shown only if the setups differ in it.
    """
    attempts = check.attempts[:_TRIALS_SHOWN]
    columns = {
        "quant": [_quant_text(attempt) for attempt in attempts],
        "template": [attempt.template for attempt in attempts],
        "system": [_short_system(attempt.system) for attempt in attempts],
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
        style = "bold green" if check.is_reproduced and rank == 0 else None
        table.add_row(*(Text(safe(cell)) for cell in cells), style=style)
    out.print("\nThe logged validation loss, computed again. Nearest first:\n")
    out.print(table)
    if not check.is_reproduced:
        out.print(
            "\nNone of these is as near to the log as rounding would leave it, so it proves nothing.", style="yellow"
        )


def _quant_text(attempt: Attempt) -> str:
    """Names an attempt's quantisation. Four bits without double quantisation are marked "single"."""
    is_single = attempt.quant in ("nf4", "fp4") and not attempt.double_quant
    return f"{attempt.quant}, single" if is_single else attempt.quant


def _show_trials(losses: Probe) -> None:
    """Prints the loss on the user's rows under the best setups, and under the advised one wherever it ranks."""
    has_systems = any(trial.system is not None for trial in losses.trials)
    table = _table("template", "system", "quant") if has_systems else _table("template", "quant")
    table.add_column("loss", justify="right")
    table.add_column("rows", justify="right")
    for rank, trial in enumerate(losses.trials):
        if rank < _TRIALS_SHOWN or trial is losses.advised:
            prompt = [trial.template, _short_system(trial.system)] if has_systems else [trial.template]
            loss = f"≈ {trial.loss:.4f}" if trial.too_close else f"{trial.loss:.4f}"
            style = "bold green" if trial is losses.advised and not losses.doubt else None
            table.add_row(*map(Text, [*prompt, trial.quant, loss, str(trial.rows)]), style=style)
    out.print("\nLoss on your rows, best first:\n")
    out.print(table)


def _show_advice(result: ProbeResult, report: Json) -> None:
    """Prints the flags to use, and what the rows could not decide."""
    losses = result.losses
    if losses.doubt:
        out.print(f"\nNothing fits clearly: {losses.doubt}.", style="bold yellow", soft_wrap=True)
        cause = "Unless these rows are new to it, it was trained with another prompt."
        out.print(f"{cause} {_HOW_TO_SUPPLY}", soft_wrap=True)
        return
    out.print()
    if flags := result.advised_flags():
        out.print(Text(safe(f"Use: {shlex.join(flags)}")), style="bold", soft_wrap=True)
    if result.is_template_automatic and "template" not in losses.undecided:
        out.print("No template fits better than the one that llmctl picks by itself.", soft_wrap=True)
    if losses.advised.system_source:
        out.print(Text(safe(f"The system prompt is from {losses.advised.system_source}.")), soft_wrap=True)
    elif report.get("facts") and report["facts"]["system"]["status"] == "unknown":
        cause = "A system prompt that is written nowhere nearby could not be tried."
        out.print(f"{cause} {_HOW_TO_SUPPLY}", soft_wrap=True)
    for part in losses.undecided:
        print_line(_undecided_text(losses, part), "yellow")


def _undecided_text(losses: Probe, part: str) -> str:
    describe = _short_system if part == "system" else str
    advised = describe(getattr(losses.advised, part))
    rivals = ", ".join(map(describe, losses.rivals(part)))
    return f"--{part} is undecided: {counted(losses.advised.rows, 'row')} cannot tell {advised} from {rivals}."


def _short_system(system: str | None) -> str:
    """Returns the start of a system prompt, in quotes and on one line."""
    if system is None:
        return "(default)"
    return f'"{on_one_line(safe(system), _SYSTEM_CHARS_SHOWN)}"'
