"""Writes a stand-alone Hugging Face model: the adapter merged into its base, with its prompt and sampling."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmctl.core import limits
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.facts import Setup
from llmctl.core.precision import TORCH_DTYPES, Dtype
from llmctl.core.reporter import SILENT, Reporter, Unrepeated
from llmctl.core.request import Sampling
from llmctl.core.wording import size_text
from llmctl.data.input_file import InputFile
from llmctl.export import merge_head, side_files
from llmctl.export.fidelity import Fidelity
from llmctl.export.preparing import prepared_plan
from llmctl.export.prompt import ExportPrompting
from llmctl.export.prompt_check import ProgramTrial
from llmctl.export.questions import (
    GreedyAnswer,
    Questions,
    choose_questions,
    unmerged_answers,
)
from llmctl.export.staging import flush, refuse_existing, staging_dir
from llmctl.models.shape import text_config
from llmctl.plan import Plan
from llmctl.settings import Settings
from llmctl.system import hardware
from llmctl.system.quiet import quiet_libraries

MAX_SHARE_LOST = 0.05  # The share of an adapter's effect, by KL, that rounding to 16 bits may cost.

_NEW_NAME = "Name a new folder with -o."


@dataclass(kw_only=True)
class MergedFolder:
    """What `merge` wrote, and what its check measured."""

    dtype: Dtype
    bytes: int = 0
    setup: Setup
    sampling: Sampling
    kl: float | None = None
    unchanged_answers: float | None = None
    head_difference: float | None = None  # The largest in any of a head's probabilities or scores.
    checked_on: str | None = None
    checked_rows: int = 0
    prompts: ProgramTrial | None = None  # The check of transformers' prompts. None if unchecked, or with no template.


def merge(
    settings: Settings,
    output: Path,
    reporter: Reporter = SILENT,
    *,
    checks: bool = True,
    check_rows: InputFile | None = None,
) -> MergedFolder:
    """Writes `output`, which must not exist. It appears whole, or not at all if the check finds it wrong."""
    refuse_existing(output, _NEW_NAME)
    if output.suffix.lower() == ".gguf":
        raise UsageError("merge writes a folder, not a GGUF file.", "Run `llmctl export` with the same options.")
    if settings.runner == "fast":
        raise UsageError("merge works through transformers and peft.", "Leave out --runner fast.")
    reporter = Unrepeated(reporter)
    plan = prepared_plan(settings, "merge", reporter)
    head = plan.models[plan.default_name].prompt.head
    prompting = None if head else ExportPrompting(plan)
    dtype = _stored_dtype(plan) if settings.dtype == "auto" else settings.dtype
    result = MergedFolder(dtype=dtype, setup=plan.setup, sampling=plan.sampling)
    with staging_dir(output, "merge") as folder:
        if head:
            plan = merge_head.without_bias(_in_transformers(plan, dtype), head, reporter)
            merge_head.write_classifier(plan, head, folder, reporter)
            if checks:
                with reporter.task("Checking"):
                    result.head_difference, result.checked_rows = merge_head.check_classifier(
                        plan, head, folder, check_rows
                    )
        elif prompting and checks:
            _Writer(plan, prompting, folder, reporter).write_checked(result, check_rows)
        elif prompting:
            _Writer(plan, prompting, folder, reporter).write(dtype)
        result.bytes = _size_of(folder)
        flush(folder)
        refuse_existing(output, _NEW_NAME)
        folder.rename(output)
    return result


def _stored_dtype(plan: Plan) -> Dtype:
    """Returns the type that the base's config names, or fp32."""
    config = plan.base.config or {}
    config = {**text_config(config), **config}
    return TORCH_DTYPES.get(config.get("dtype") or config.get("torch_dtype") or "", "fp32")


def _size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def _in_transformers(plan: Plan, dtype: Dtype) -> Plan:
    """Returns the plan that loads all of the model, towers included, in this type."""
    settings = replace(plan.settings, runner="transformers")
    return replace(plan, runner="transformers", settings=settings, precision=replace(plan.precision, dtype=dtype))


class _Writer:
    """Writes the merged model into a staging folder, with or without the check."""

    def __init__(self, plan: Plan, prompting: ExportPrompting, folder: Path, reporter: Reporter) -> None:
        self._plan = plan
        self._prompting = prompting
        self._folder = folder
        self._reporter = reporter

    def write(self, dtype: Dtype, before_merging: Callable[[Any], None] | None = None) -> None:
        """Writes the weights and the side files. `before_merging` gets the model while it is still unmerged."""
        from llmctl.runners.hf.merging import save_merged

        runner_config = _in_transformers(self._plan, dtype).runner_config()
        save_merged(runner_config, self._folder, self._reporter, before_merging)
        side_files.write(self._plan, self._prompting, self._folder, self._reporter)

    def write_checked(self, result: MergedFolder, check_rows: InputFile | None) -> None:
        """Writes the folder in `result.dtype`, or in fp32 if that loses the adapter, and fills `result` in."""
        plan = self._plan
        reporter = self._reporter
        questions = choose_questions(plan, self._prompting, check_rows, plan.context or limits.CHECK_TOKENS, reporter)
        if plan.runner == "transformers":  # Answering must need no more memory than merging.
            plan = _in_transformers(plan, result.dtype)
        answers = unmerged_answers(plan, questions, reporter)
        fidelity, share_lost = self._write_and_measure(result.dtype, answers)
        if share_lost > MAX_SHARE_LOST:
            finding = (
                f"The adapter's changes are so small that rounding to {result.dtype} costs {share_lost:.0%} of them"
            )
            if self._plan.settings.dtype == "auto":
                self._make_room_for_fp32(finding, result.dtype)
                reporter.note(f"{finding}, so the model is written in fp32. Load it in fp32 too.")
                result.dtype = "fp32"
                fidelity, _ = self._write_and_measure("fp32", answers)
            else:
                reporter.warn(f"{finding}. --dtype fp32 keeps them.")
        result.kl = fidelity.kl
        result.unchanged_answers = fidelity.unchanged
        result.checked_on = questions.source
        result.checked_rows = len(answers)
        if not self._prompting.spec.fallback:
            result.prompts = self._check_prompts(questions)

    def _write_and_measure(self, dtype: Dtype, answers: list[GreedyAnswer]) -> tuple[Fidelity, float]:
        """Returns how far the folder is from the unmerged model, and the share of the adapter that it lacks."""
        quiet_libraries()
        from llmctl.export.merge_check import MergeCheck

        check = MergeCheck(_in_transformers(self._plan, dtype), answers, self._reporter)
        self.write(dtype, check.score_unmerged)
        fidelity = check.measure(self._folder)
        return fidelity, check.share_lost(fidelity)

    def _make_room_for_fp32(self, finding: str, dtype: Dtype) -> None:
        """Empties the folder for a second try. Raises if there is no memory to merge in fp32."""
        needed = 2 * _size_of(self._folder)
        if self._plan.device == "cpu" and needed > hardware.available_memory():
            fix = f"Free {size_text(needed)}, or use `llmctl export --type F16`. --dtype {dtype} accepts the loss."
            raise LlmctlError(f"{finding}, and there is no memory to merge in fp32.", fix, code="out_of_memory")
        shutil.rmtree(self._folder)
        self._folder.mkdir()

    def _check_prompts(self, questions: Questions) -> ProgramTrial:
        from llmctl.export.merge_check import try_prompts

        trial = try_prompts(self._folder, self._plan, self._prompting, questions, self._reporter)
        trial.refuse_wrong_prompts()
        warning = trial.error or trial.warning
        if warning:
            self._reporter.warn(warning)
        return trial
