"""`llmctl export`: one merged GGUF file, for llama.cpp and Ollama."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llmctl.cli.console import ConsoleReporter, out, print_json, safe
from llmctl.cli.facts import Line, show_facts
from llmctl.cli.options import with_settings
from llmctl.cli.row_options import Encoding
from llmctl.cli.writing import CheckOption, NoCheckOption, check_lines, exiting_on_signals, setup_lines
from llmctl.core.wording import counted, size_text
from llmctl.settings.intent import LoadSettings

if TYPE_CHECKING:
    from llmctl.export.gguf.export import Exported
    from llmctl.export.gguf.task_check import TaskScores
    from llmctl.export.prompt_check import PictureTrial, ProgramTrial

_TYPE_HELP = (
    "Q8_0, F16, BF16, Q5_0, Q4_0, or with llama-quantize a K-quant such as Q4_K_M. "
    "The default is Q8_0, or a larger type if that changes answers."
)


@with_settings
def export(
    settings: LoadSettings,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="NAME.gguf", help="The file to write.")],
    kind: Annotated[str | None, typer.Option("--type", metavar="TYPE", help=_TYPE_HELP)] = None,
    check: CheckOption = None,
    encoding: Encoding = None,
    no_check: NoCheckOption = False,
    ollama: Annotated[str | None, typer.Option("--ollama", metavar="NAME", help="Also add it to Ollama.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the files, and Ollama's model.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Write one merged GGUF file and its Modelfile, for llama.cpp and Ollama, and check them.

    The prompt format, system prompt, stops and sampling go with it. The check measures how far the file is from the
    unmerged model, and tries it in llama-server and Ollama if they are installed. A wrong file is not kept.
    A vision model's tower goes into NAME.mmproj.gguf.

    \b
      llmctl export -a out/my-lora -o my-model.gguf
      llmctl export -a out/my-lora -o my-model.gguf --type Q4_K_M --ollama my-model
    """
    from llmctl.api.export import export_gguf

    with exiting_on_signals():
        result = export_gguf(
            settings,
            ConsoleReporter(),
            output=output,
            type=kind,
            check=check,
            encoding=encoding,
            no_check=no_check,
            ollama=ollama,
            overwrite=overwrite,
        )
    if as_json:
        print_json(result.to_json())
    else:
        _show_summary(result, is_checked=not no_check)


def _show_summary(result: "Exported", is_checked: bool) -> None:
    """Prints what was written, what the check found, and the commands that run the file."""
    lines: list[Line] = [
        ("File", result.file, f"{result.type}, {size_text(result.bytes)}"),
        *([("Tower", result.mmproj, size_text(result.mmproj_bytes))] if result.mmproj else []),
        ("Modelfile", result.modelfile, None),
        *setup_lines(result.setup, result.sampling),
        *check_lines(result.setup, result.kl, result.unchanged_answers, result.checked_on, result.checked_rows),
    ]
    if result.tower_error is not None:
        lines.append(
            ("Tower error", f"{result.tower_error:.2%} of the unmerged tower's output", "on a built-in picture")
        )
    if is_checked:
        trials = {trial.program: trial for trial in result.programs}
        for name in ("llama-server", "ollama"):
            trial = trials.get(name)
            lines.append(_trial_line(name, trial))
            if trial and trial.picture:
                lines.append(_picture_line(trial.picture))
    if result.task:
        lines += _task_lines(result.task)
    show_facts(lines)
    out.print("Run it with:")
    for command in result.commands:
        print(f"  {safe(command)}")  # The console would turn a tab into spaces.


def _trial_line(name: str, trial: "ProgramTrial | None") -> Line:
    """Returns the line on how the file ran in another program. `trial` is None if that is not installed."""
    if not trial:
        return name, "not tried", "it is not installed"
    if trial.error:
        return name, "failed", None
    prompts = f"{trial.same_prompts} of {trial.prompts} prompts"
    answers = f"{trial.same_answers} of {trial.answers} answers"
    return name, f"{prompts} and {answers} as llmctl's", "rounding flips near ties"


def _task_lines(task: "TaskScores") -> list[Line]:
    """Returns lines with the task's metric before the export, and after it in each program."""
    from llmctl.evaluate.metrics import METRICS

    metric = METRICS[task.metric]
    lines: list[Line] = [("Before", f"{metric.heading} {metric.text(task.before)}", f"on {counted(task.rows, 'row')}")]
    for score in task.after:
        remark = f"{counted(score.changed_answers, 'answer')} changed"
        if score.value != task.before:
            remark += "; within noise" if score.within_noise else "; beyond noise"
        lines.append(("After", f"{metric.heading} {metric.text(score.value)} in {score.program}", remark))
    if not task.after:
        lines.append(("After", "not measured", "it takes llama-server or Ollama to run the file"))
    return lines


def _picture_line(trial: "PictureTrial") -> Line:
    """Returns the line on what a program made of the check's picture. It follows that program's own line."""
    answer = "llmctl's answer" if trial.is_same_answer else "another answer than llmctl's"
    return (
        "",
        f"a picture gets {answer}",
        None if trial.gap is None else f"{trial.gap:.3f} nats a token from its scores",
    )
