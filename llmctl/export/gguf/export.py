"""`llmctl export`: writes a file, its Modelfile and any tower, checks them, and only then gives them their names."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.facts import Setup
from llmctl.core.reporter import SILENT, Reporter, Unrepeated
from llmctl.core.request import Sampling
from llmctl.data.input_file import InputFile
from llmctl.export.fidelity import MAX_KL, Fidelity, wrong_merge
from llmctl.export.gguf import check, file, programs, types
from llmctl.export.gguf.commands import commands
from llmctl.export.gguf.contents import GgufContents, modelfile_of
from llmctl.export.gguf.modelfile import can_quote
from llmctl.export.gguf.task_check import TaskScores, score_task
from llmctl.export.gguf.vision.check import PictureCheck
from llmctl.export.gguf.vision.mmproj import mmproj_of
from llmctl.export.preparing import prepared_plan
from llmctl.export.prompt_check import ProgramTrial, wrong_prompts
from llmctl.export.questions import Questions, choose_questions, unmerged_answers
from llmctl.export.staging import flush, refuse_existing, staging_dir
from llmctl.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `llmctl export`, beside those that choose the model."""

    type: str | None = None  # None is Q8_0, or a larger type if the check finds that Q8_0 changes answers.
    checks: bool = True
    check_rows: InputFile | None = None
    ollama: str | None = None
    overwrite: bool = False


@dataclass(kw_only=True)
class Exported:
    """What `export` wrote, and what its check measured."""

    file: str
    modelfile: str
    type: str
    bytes: int = 0
    mmproj: str | None = None  # The tower's file, if the model reads images.
    mmproj_bytes: int = 0
    commands: list[str]
    setup: Setup
    sampling: Sampling
    kl: float | None = None
    unchanged_answers: float | None = None
    tower_error: float | None = None  # As a share of the unmerged tower's output.
    checked_on: str | None = None
    checked_rows: int = 0
    programs: list[ProgramTrial] = field(default_factory=list)
    task: TaskScores | None = None  # If the rows of --check have references.
    ollama: str | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"setup": self.setup.to_json(), "sampling": self.sampling.given()}


def export(settings: Settings, output: Path, options: Options, reporter: Reporter = SILENT) -> Exported:
    """Writes `output` and the files beside it. If the check finds them wrong, it raises, and earlier files stay."""
    reporter = Unrepeated(reporter)
    options = replace(options, type=None if options.type is None else types.read_type(options.type))
    _check_options(output, options)
    plan = prepared_plan(settings, "export", reporter)
    contents = GgufContents(plan, output.stem)
    _refuse_existing(contents.paths(output), options)
    if options.ollama and contents.ollama_reads == "nothing":
        fix = f"Upgrade Ollama to {programs.NEW_OLLAMA} or later, or leave --ollama out and use llama-server."
        raise LlmctlError("The Ollama here cannot run a model of this family.", fix, code="program_failed")
    questions = None
    if options.checks:
        _refuse_wrong_go_template(contents)
        questions = choose_questions(plan, contents.prompting, options.check_rows, contents.context, reporter)
    for note in contents.notes():
        reporter.note(note)
    result = Exported(
        file=str(output),
        modelfile=str(modelfile_of(output)),
        mmproj=str(mmproj_of(output)) if contents.mmproj else None,
        type=options.type or types.DEFAULT,
        commands=commands(output, modelfile_of(output), contents.server_options(output), options.ollama),
        setup=plan.setup,
        sampling=plan.sampling,
    )
    with staging_dir(output, "export") as folder:
        path = folder / output.name
        contents.write(path, result.type, reporter)
        if questions:
            _FileCheck(contents, path, questions, reporter).fill_in(result, may_change_type=options.type is None)
        flush(folder)
        _refuse_existing(contents.paths(output), options)
        for written in reversed(contents.paths(path)):  # The model comes last, so that it never lacks its tower.
            written.replace(output.with_name(written.name))
    result.bytes = output.stat().st_size
    result.mmproj_bytes = mmproj_of(output).stat().st_size if result.mmproj else 0
    if options.check_rows:
        working = [trial.program for trial in result.programs if not trial.error]
        result.task = score_task(contents, options.check_rows, output, working, reporter)
    if options.ollama:
        _register(options.ollama, result, reporter)
    return result


def _check_options(output: Path, options: Options) -> None:
    """Refuses bad options and missing programs, before any work."""
    if output.suffix.lower() != ".gguf" or not can_quote(output.name):
        raise UsageError(
            f"-o must name a .gguf file, not {str(output)!r}.", "For a folder, use `llmctl merge`.", code="not_gguf"
        )
    _refuse_existing([output, modelfile_of(output)], options)
    if options.type in types.K_QUANTS:
        fix = "Install llama.cpp, or use Q8_0, Q5_0 or Q4_0, which need nothing."
        programs.require(programs.LLAMA_QUANTIZE, f"--type {options.type}", fix)
    if options.ollama is not None:
        programs.check_free_in_ollama(options.ollama, overwrite=options.overwrite)


def _refuse_existing(paths: Iterable[Path], options: Options) -> None:
    for path in paths:
        if path.is_dir():
            refuse_existing(path, "Choose another name.")
        if not options.overwrite:
            refuse_existing(path, "Choose another name, or add --overwrite.")


def _refuse_wrong_go_template(contents: GgufContents) -> None:
    """Raises if the Go template writes wrong prompts. This needs no Ollama, so it is checked on every machine."""
    if chats := contents.go_template.wrong_for:
        raise wrong_prompts(f"A template for Ollama cannot write llmctl's prompt for {' or '.join(chats)}")


def _register(name: str, result: Exported, reporter: Reporter) -> None:
    """Adds the written model to the user's Ollama, unless the check found that Ollama cannot run it."""
    error = next((trial.error for trial in result.programs if trial.program == programs.OLLAMA), None)
    if error:
        message = f"{result.file} is written, but Ollama could not run it, so it was not added as {name}. {error}"
        fix = f"Upgrade Ollama, and then give {result.modelfile} to `ollama create`."
        raise LlmctlError(message, fix, code="program_failed")
    with reporter.task(f"Giving it to Ollama as {name}"):
        programs.register(name, Path(result.modelfile))
    result.ollama = name


class _FileCheck:
    """Compares a written file with the unmerged model, and raises if its weights or its prompts are wrong."""

    def __init__(self, contents: GgufContents, path: Path, questions: Questions, reporter: Reporter) -> None:
        self._contents = contents
        self._path = path
        self._questions = questions
        self._reporter = reporter
        self._picture: PictureCheck | None = None
        asked = questions
        if contents.mmproj:
            self._picture = PictureCheck(contents.plan, contents.mmproj, contents.prompting, reporter)
        if self._picture and any(map(programs.find, (programs.LLAMA_SERVER, programs.OLLAMA))):
            asked = questions.with_more(self._picture.requests, self._picture.prompt)
        answers = unmerged_answers(contents.plan, asked, reporter)
        self._answers = answers[: len(questions.requests)]
        self._picture_answers = answers[len(questions.requests) :]
        self._meter = check.FidelityMeter(contents.model, self._answers, reporter)

    def fill_in(self, result: Exported, *, may_change_type: bool) -> None:
        """Records the measurements in `result`.

        If the type changes answers and may change, the file is written again.
        """
        fidelity = self._measure_file(result.type)
        if fidelity.kl > MAX_KL:
            cost = f"{result.type} has cost {fidelity.kl:.3f} nats a token, which changes answers"
            better, better_kl = self._better_type(result.type)
            if may_change_type:
                self._reporter.note(f"{cost}, so the file is written again as {better}.")
                result.type = better
                self._contents.write(self._path, better, self._reporter)
                fidelity = self._measure_file(better)
            else:
                self._reporter.warn(f"{cost}. --type {better} would cost {better_kl:.4f}.")
        result.kl = fidelity.kl
        result.unchanged_answers = fidelity.unchanged
        result.checked_on = self._questions.source
        result.checked_rows = len(self._answers)
        if self._picture:
            result.tower_error = self._picture.measure_file(mmproj_of(self._path))
        result.programs = self._try_programs(fidelity.kl)

    def _measure_file(self, type_name: str) -> Fidelity:
        """Reads the file back and measures it. Raises if its type's rounding cannot explain the distance."""
        written = file.read_back(self._path, self._contents.places, self._contents.model)
        fidelity = self._meter.measure(written, "Scoring the file")
        fidelity.refuse_wrong_merge()
        # Only llama-quantize can tell what a K-quant should cost.
        if fidelity.kl > MAX_KL and type_name not in types.K_QUANTS:
            rounding = self._rounding_kl(type_name)
            if fidelity.kl > 2 * rounding:
                raise wrong_merge(f"the file's KL is {fidelity.kl:.3f}, and {type_name} accounts for {rounding:.3f}")
        return fidelity

    def _rounding_kl(self, type_name: str) -> float:
        """Returns the KL that rounding the merged weights to this type costs, without writing a file."""
        model = file.as_if_written(self._contents.model, self._contents.places, type_name)
        return self._meter.measure(model, f"Trying {type_name}").kl

    def _better_type(self, tried: str) -> tuple[str, float]:
        """Returns the smallest of the usual types that changes few answers, and its KL."""
        for name in (types.DEFAULT, "F16"):
            if name == tried:
                continue
            kl = self._rounding_kl(name)
            if kl <= MAX_KL:
                return name, kl
        return "F32", 0

    def _try_programs(self, file_kl: float) -> list[ProgramTrial]:
        """Tries the file in each installed program. Raises if one makes wrong prompts, or sees the picture wrongly."""
        contents = self._contents
        threads = contents.threads
        home = self._path.parent / "programs"
        home.mkdir()
        server_options = [*contents.server_options(self._path.absolute()), "--threads", str(threads)]
        starts: dict[str, check.ProgramStarter] = {
            programs.LLAMA_SERVER: partial(programs.llama_server, self._path, server_options, home),
            programs.OLLAMA: partial(programs.ollama, modelfile_of(self._path), home, threads),
        }
        added_start = contents.vocabulary.added_start
        program_check = check.ProgramCheck(
            contents.prompting, added_start, self._questions, self._answers, self._reporter
        )
        trials = []
        for name in filter(programs.find, starts):
            takes_tools = name != programs.OLLAMA or contents.go_template.offers_tools
            trial = program_check.run(
                name, starts[name], takes_tools=takes_tools, ask_picture=self._picture_asker(name)
            )
            trial.refuse_wrong_prompts()
            if self._picture and trial.picture:
                self._picture.judge(name, trial.picture, file_kl)
            if trial.error:
                self._reporter.warn(f"{trial.error} If it is old, it may not know this family.")
            if trial.warning:
                self._reporter.warn(trial.warning)
            trials.append(trial)
        return trials

    def _picture_asker(self, program: str) -> check.PictureAsker | None:
        """Returns what shows the check's picture to a program; None if that program is given no tower."""
        has_tower = program != programs.OLLAMA or self._contents.ollama_reads == "images"
        if not (self._picture and has_tower):
            return None
        added_start = self._contents.vocabulary.added_start
        return partial(self._picture.try_in, answers=self._picture_answers, added_start=added_start)
