"""`llmctl export`: writes a file and its Modelfile, checks them, and only then gives them their names."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.facts import Setup
from llmctl.core.reporter import SILENT, Reporter, Unrepeated
from llmctl.core.request import Sampling
from llmctl.export.fidelity import TOO_FAR, Fidelity, wrong_merge
from llmctl.export.gguf import check, file, programs, types
from llmctl.export.gguf.commands import commands
from llmctl.export.gguf.draft import Draft, modelfile_of
from llmctl.export.gguf.modelfile import can_quote
from llmctl.export.preparing import prepared_plan
from llmctl.export.prompt_check import Trial, wrong_prompts
from llmctl.export.questions import CheckFile, Questions, choose_questions, refuse_unused_file, unmerged_answers
from llmctl.export.staging import flush, refuse_existing, workshop
from llmctl.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Options:
    type: str | None = None  # None is Q8_0, or a larger type if the check finds that Q8_0 changes answers.
    checks: bool = True
    check_file: CheckFile | None = None
    ollama: str | None = None
    overwrite: bool = False


@dataclass(kw_only=True)
class Exported:
    file: str
    modelfile: str
    type: str
    bytes: int = 0
    commands: list[str]
    setup: Setup
    sampling: Sampling
    kl: float | None = None
    unchanged_answers: float | None = None
    checked_on: str | None = None
    checked_rows: int = 0
    programs: list[Trial] = field(default_factory=list)
    ollama: str | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"setup": self.setup.to_json(), "sampling": self.sampling.given()}


def export(settings: Settings, output: Path, options: Options, reporter: Reporter = SILENT) -> Exported:
    """Writes `output` and its Modelfile. If the check finds them wrong, it raises, and earlier files stay."""
    reporter = Unrepeated(reporter)
    options = replace(options, type=None if options.type is None else types.read_type(options.type))
    _check_options(output, options)
    plan = prepared_plan(settings, "export", reporter)
    draft = Draft(plan, output.stem)
    questions = None
    if options.checks:
        _refuse_wrong_go_template(draft)
        questions = choose_questions(plan, draft.prompting, options.check_file, draft.context, reporter)
    for note in draft.notes():
        reporter.note(note)
    result = Exported(
        file=str(output),
        modelfile=str(modelfile_of(output)),
        type=options.type or types.DEFAULT,
        commands=commands(output, modelfile_of(output), draft.server_options, options.ollama),
        setup=plan.setup,
        sampling=plan.sampling,
    )
    with workshop(output, "export") as folder:
        path = folder / output.name
        draft.write(path, result.type, reporter)
        if questions:
            _Check(draft, path, questions, reporter).fill_in(result, may_change_type=options.type is None)
        flush(folder)
        _refuse_existing(output, options)
        path.replace(output)
        modelfile_of(path).replace(modelfile_of(output))
    result.bytes = output.stat().st_size
    if options.ollama:
        _register(options.ollama, result, reporter)
    return result


def _check_options(output: Path, options: Options) -> None:
    if output.suffix.lower() != ".gguf" or not can_quote(output.name):
        raise UsageError(f"-o must name a .gguf file, not {str(output)!r}.", "For a folder, use `llmctl merge`.")
    refuse_unused_file(options.checks, options.check_file)
    _refuse_existing(output, options)
    if options.type in types.K_QUANTS:
        fix = "Install llama.cpp, or use Q8_0, Q5_0 or Q4_0, which need nothing."
        programs.require(programs.LLAMA_QUANTIZE, f"--type {options.type}", fix)
    if options.ollama is not None:
        programs.check_free_in_ollama(options.ollama, overwrite=options.overwrite)


def _refuse_existing(output: Path, options: Options) -> None:
    for path in (output, modelfile_of(output)):
        if path.is_dir():
            refuse_existing(path, "Choose another name.")
        if not options.overwrite:
            refuse_existing(path, "Choose another name, or add --overwrite.")


def _refuse_wrong_go_template(draft: Draft) -> None:
    """This much of the check needs no Ollama, so its verdict does not depend on what is installed."""
    if chats := draft.go_template.wrong_for:
        raise wrong_prompts(f"A template for Ollama cannot write llmctl's prompt for {' or '.join(chats)}")


def _register(name: str, result: Exported, reporter: Reporter) -> None:
    if error := next((trial.error for trial in result.programs if trial.program == programs.OLLAMA), None):
        message = f"{result.file} is written, but Ollama could not run it, so it was not added as {name}. {error}"
        fix = f"Upgrade Ollama, and then give {result.modelfile} to `ollama create`."
        raise LlmctlError(message, fix, code="program_failed")
    with reporter.task(f"Giving it to Ollama as {name}"):
        programs.register(name, Path(result.modelfile))
    result.ollama = name


class _Check:
    """Holds a written draft to the unmerged model, and raises if its weights or its prompts are wrong."""

    def __init__(self, draft: Draft, path: Path, questions: Questions, reporter: Reporter) -> None:
        self._draft = draft
        self._path = path
        self._questions = questions
        self._reporter = reporter
        self._answers = unmerged_answers(draft.plan, questions, reporter)
        self._meter = check.Meter(draft.model, self._answers, reporter)

    def fill_in(self, result: Exported, *, may_change_type: bool) -> None:
        found = self._measure_file(result.type)
        if found.kl > TOO_FAR:
            cost = f"{result.type} has cost {found.kl:.3f} nats a token, which changes answers"
            better, better_kl = self._better_type(result.type)
            if may_change_type:
                self._reporter.note(f"{cost}, so the file is written again as {better}.")
                result.type = better
                self._draft.write(self._path, better, self._reporter)
                found = self._measure_file(better)
            else:
                self._reporter.warn(f"{cost}. --type {better} would cost {better_kl:.4f}.")
        result.kl = found.kl
        result.unchanged_answers = found.unchanged
        result.checked_on = self._questions.source
        result.checked_rows = len(self._answers)
        result.programs = self._try_programs()

    def _measure_file(self, type_name: str) -> Fidelity:
        written = file.read_back(self._path, self._draft.places, self._draft.model)
        found = self._meter.measure(written, "Scoring the file")
        found.refuse_wrong_merge()
        # Only llama-quantize can tell what a K-quant should cost.
        if found.kl > TOO_FAR and type_name not in types.K_QUANTS:
            rounding = self._cost_of(type_name)
            if found.kl > 2 * rounding:
                raise wrong_merge(f"the file's KL is {found.kl:.3f}, and {type_name} accounts for {rounding:.3f}")
        return found

    def _cost_of(self, type_name: str) -> float:
        model = file.as_if_written(self._draft.model, self._draft.places, type_name)
        return self._meter.measure(model, f"Trying {type_name}").kl

    def _better_type(self, tried: str) -> tuple[str, float]:
        """Returns the smallest of the usual types that changes few answers, and its KL."""
        for name in (types.DEFAULT, "F16"):
            if name != tried and (kl := self._cost_of(name)) <= TOO_FAR:
                return name, kl
        return "F32", 0

    def _try_programs(self) -> list[Trial]:
        draft = self._draft
        threads = draft.plan.runner_config().cpu_threads
        home = self._path.parent / "programs"
        home.mkdir()
        server_options = [*draft.server_options, "--threads", str(threads)]
        starts: dict[str, check.Start] = {
            programs.LLAMA_SERVER: partial(programs.llama_server, self._path, server_options, home),
            programs.OLLAMA: partial(programs.ollama, modelfile_of(self._path), home, threads),
        }
        added_start = draft.vocabulary.added_start
        tryout = check.Tryout(draft.prompting, added_start, self._questions, self._answers, self._reporter)
        trials = []
        for name in filter(programs.find, starts):
            takes_tools = name != programs.OLLAMA or draft.go_template.offers_tools
            trial = tryout.run(name, starts[name], takes_tools=takes_tools)
            trial.refuse_wrong_prompts()
            if trial.error:
                self._reporter.warn(f"{trial.error} If it is old, it may not know this family.")
            if trial.warning:
                self._reporter.warn(trial.warning)
            trials.append(trial)
        return trials
