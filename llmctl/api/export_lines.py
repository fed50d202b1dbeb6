"""Words what `export` wrote and measured as labelled lines, for the terminal and for a notebook."""

from llmctl.api.written_lines import check_lines, setup_lines
from llmctl.core.display import Line
from llmctl.core.wording import counted, size_text
from llmctl.evaluate.metrics import METRICS
from llmctl.export.gguf.export import Exported
from llmctl.export.gguf.task_check import TaskScores
from llmctl.export.prompt_check import PictureTrial, ProgramTrial


def export_lines(result: Exported, is_checked: bool) -> list[Line]:
    """Returns the lines on the files, on what they were written with, and on what the check found."""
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
    return lines


def _trial_line(name: str, trial: ProgramTrial | None) -> Line:
    """Returns the line on how the file ran in another program. `trial` is None if that is not installed."""
    if not trial:
        return name, "not tried", "it is not installed"
    if trial.error:
        return name, "failed", None
    prompts = f"{trial.same_prompts} of {trial.prompts} prompts"
    answers = f"{trial.same_answers} of {trial.answers} answers"
    return name, f"{prompts} and {answers} as llmctl's", "rounding flips near ties"


def _task_lines(task: TaskScores) -> list[Line]:
    """Returns lines with the task's metric before the export, and after it in each program."""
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


def _picture_line(trial: PictureTrial) -> Line:
    """Returns the line on what a program made of the check's picture. It follows that program's own line."""
    answer = "llmctl's answer" if trial.is_same_answer else "another answer than llmctl's"
    return (
        "",
        f"a picture gets {answer}",
        None if trial.gap is None else f"{trial.gap:.3f} nats a token from its scores",
    )
