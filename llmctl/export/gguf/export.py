"""`llmctl export`: decides everything, writes the file and its Modelfile, and checks them."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from llmctl import limits, loader
from llmctl.errors import LlmctlError, UsageError
from llmctl.export.folding import FLOAT, fold
from llmctl.export.gguf import check, file, kinds, programs, types
from llmctl.export.gguf.go_template import go_template
from llmctl.export.gguf.layout import lay_out
from llmctl.export.gguf.modelfile import can_quote, modelfile, sampling_metadata
from llmctl.export.gguf.vocabulary import vocabulary
from llmctl.export.prompt import Prompting
from llmctl.export.workshop import flush, for_writing, refuse_existing, workshop
from llmctl.folders import check_room, command_line
from llmctl.models import Unsupported
from llmctl.models.families import text_half
from llmctl.plan import Plan
from llmctl.prompts.formats.compiler import literal
from llmctl.reporter import SILENT, Reporter, Unrepeated
from llmctl.settings import Settings
from llmctl.tensors import Tensor

TOO_FAR = 0.02  # In nats. On the smallest models, Q8_0 is at a tenth of this, and 4 bits at several times it.
_MISMERGED = 0.3  # The runners' own rounding moves a log-probability by a tenth of this.


@dataclass(frozen=True, kw_only=True)
class Options:
    type: str = types.DEFAULT
    checks: bool = True
    check_file: Path | None = None
    ollama: str | None = None
    overwrite: bool = False


@dataclass(kw_only=True)
class Exported:
    file: str
    modelfile: str
    type: str
    bytes: int
    commands: list[str]
    kl: float | None = None
    unchanged_answers: float | None = None
    checked_on: str | None = None
    checked_rows: int = 0
    programs: list[check.Trial] = field(default_factory=list)
    ollama: str | None = None


def export(settings: Settings, output: Path, options: Options, reporter: Reporter = SILENT) -> Exported:
    """The files appear whole or not at all, and stay whatever the check finds."""
    reporter, options = Unrepeated(reporter), replace(options, type=types.read_type(options.type))
    settings = for_writing(settings, "export")
    _check_options(output, options)
    plan = loader.prepare(loader.plan(settings, reporter), reporter)
    job = _Job(plan, output, options, reporter)
    with workshop(output, "export") as folder:
        result = job.write(folder)
        try:
            if options.checks:
                job.verify(result, folder)
        except LlmctlError as error:
            message = f"{output} is written, but its check failed. {error.message}"
            raise LlmctlError(message, error.fix, code=error.code) from error
    if options.ollama:
        with reporter.task(f"Giving it to Ollama as {options.ollama}"):
            programs.register(options.ollama, _modelfile_of(output))
        result.ollama = options.ollama
    return result


def _modelfile_of(output: Path) -> Path:
    return output.with_suffix(".Modelfile")


def _check_options(output: Path, options: Options) -> None:
    if output.suffix.lower() != ".gguf" or not can_quote(output.name):
        raise UsageError(f"-o must name a .gguf file, not {str(output)!r}.", "For a folder, use `llmctl merge`.")
    if options.check_file and not options.checks:
        raise UsageError("--check and --no-check contradict each other.")
    _refuse_existing(output, options)
    if options.type in types.K_QUANTS:
        fix = "Install llama.cpp, or use Q8_0, Q5_0 or Q4_0, which need nothing."
        programs.require(programs.LLAMA_QUANTIZE, f"--type {options.type}", fix)
    if options.ollama is not None:
        programs.check_free_in_ollama(options.ollama, overwrite=options.overwrite)


def _refuse_existing(output: Path, options: Options) -> None:
    for path in (output, _modelfile_of(output)):
        if path.is_dir() or not options.overwrite:
            refuse_existing(
                path, "Choose another name." if path.is_dir() else "Choose another name, or add --overwrite."
            )


class _Job:
    """Making one refuses all that can be refused, before any work."""

    def __init__(self, plan: Plan, output: Path, options: Options, reporter: Reporter) -> None:
        self._plan, self._output, self._options, self._reporter = plan, output, options, reporter
        self._prompting = Prompting(plan)
        try:
            self._model = fold(plan)
        except Unsupported as reason:
            fix = "`llmctl merge` takes more: give its folder to `llmctl export -m`, or to llama.cpp's own converter."
            raise _refusal(reason, fix) from reason
        architecture = self._model.architecture
        try:
            family = text_half(plan.base.config or {})[1]["model_type"]
            self._described = kinds.describe(family, architecture, plan.context or architecture.context)
            self._vocabulary = vocabulary(
                self._prompting, architecture.vocab_size, self._described.kind.name, output.stem
            )
        except Unsupported as reason:
            raise _refusal(reason, "`llmctl merge` writes a folder for other programs.") from reason
        self._places = lay_out(self._described.kind, architecture)
        context = self._described.context
        self._context = context if plan.settings.max_seq else min(context, limits.EXPORT_CONTEXT)
        self._stops = [*self._prompting.ending.markers, *(plan.sampling.stop or ())]
        if options.checks:
            self._questions = check.choose_questions(plan, self._prompting, options.check_file, self._context, reporter)

    def write(self, folder: Path) -> Exported:
        output, name = self._output, self._options.type
        draft, text = folder / "model.gguf", folder / "Modelfile"
        text.write_text(self._modelfile(), encoding="utf-8", newline="\n")
        for note in self._notes():
            self._reporter.note(note)
        if name in types.K_QUANTS:
            check_room(folder, file.size_of(self._places, "F16") + file.size_of(self._places, "Q5_1"))
            self._write_as("F16", whole := folder / "f16.gguf")
            with self._reporter.task(f"Quantising to {name}"):
                programs.quantise(whole, draft, name, self._plan.threads)
            whole.unlink()
        else:
            self._write_as(name, draft)
        flush(folder)
        _refuse_existing(output, self._options)
        draft.replace(output)
        text.replace(beside := _modelfile_of(output))
        size = output.stat().st_size
        return Exported(file=str(output), modelfile=str(beside), type=name, bytes=size, commands=self._commands())

    def _write_as(self, name: str, path: Path) -> None:
        size, described = file.size_of(self._places, name), self._described
        check_room(path.parent, size)
        tensors = {key: (Tensor(own.shape, FLOAT, own.copy), file.Type.F32) for key, own in described.extra.items()}
        tensors |= {place.name: (place.tensor(self._model), file.type_of(place, name)) for place in self._places}
        with self._reporter.task(f"Writing {name}", size, "B") as advance:
            file.write(path, self._metadata(name), tensors, advance)

    def _metadata(self, name: str) -> kinds.Metadata:
        kind = self._described.kind.name
        return {
            "general.architecture": kind,
            "general.type": "model",
            "general.file_type": int(gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **sampling_metadata(self._plan.sampling),
            **{f"{kind}.{key}": value for key, value in self._described.metadata.items()},
            **self._vocabulary.metadata,
            "tokenizer.chat_template": self._prompting.template(for_llama_cpp=True),
        }

    def _modelfile(self) -> str:
        prompting = self._prompting
        template = go_template(prompting, self._vocabulary.added_start)
        if template.notes and self._described.kind.name != "gemma4":
            later = " From 0.30 it uses the file's Jinja template, which can." * ("offer tools" in template.notes)
            self._reporter.note(f"The Modelfile's template for Ollama cannot {', nor '.join(template.notes)}.{later}")
        stops = [*(prompting.tokenizer.decode([token]) for token in prompting.ending.ids), *self._stops]
        stops = list(filter(None, dict.fromkeys(stops)))
        system, sampling = prompting.spec.system, self._plan.sampling
        return modelfile(self._output.name, template.source, system, sampling, stops, self._context)

    def _notes(self) -> Iterator[str]:
        yield from self._described.notes
        if self._plan.base.has_tower:
            yield "Only the text half of the model is written, so it reads no images. `llmctl merge` keeps the tower."
        if self._prompting.needs_fixed_thinking:
            state, other = ("on", "--no-think") if self._prompting.thinks else ("off", "--think")
            yield f"Thinking is fixed {state} in the file, or llama.cpp would switch it. {other} changes that."
        if self._described.kind.name == "gemma4":
            yield "Ollama prompts every Gemma 4 in Google's format, and ignores both templates."
        if self._stops:
            yield "A GGUF file cannot hold stop strings, so the command for llama.cpp gives them."
        if lost := [stop for stop in self._stops if not can_quote(stop)]:
            yield f"A Modelfile cannot hold the stop strings {literal(lost)}."
        if unended := self._vocabulary.unended:
            yield f"llama.cpp may not stop at {literal(unended)}: a file names three ends of turn."

    def _server_options(self) -> list[str]:
        escaped = (stop.replace("\\", "\\\\").replace("\n", "\\n") for stop in self._stops)
        return ["-c", str(self._context), "--jinja", *(word for stop in escaped for word in ("-r", stop))]

    def _commands(self) -> list[str]:
        output, known = self._output, self._options.ollama
        name = known or re.sub(r"[^a-z0-9_.-]+", "-", output.stem.lower()).strip("-._")[:80] or "my-model"
        commands = [[programs.LLAMA_SERVER, "-m", str(output), *self._server_options()]]
        commands += [] if known else [[programs.OLLAMA, "create", name, "-f", str(_modelfile_of(output))]]
        return [command_line(command) for command in (*commands, [programs.OLLAMA, "run", name])]

    def verify(self, result: Exported, folder: Path) -> None:
        answers = check.trained_answers(self._plan, self._questions, self._reporter)
        meter = check.Meter(self._model, self._questions, answers, self._reporter)
        found = meter.measure(file.read_back(self._output, self._places, self._model), "Scoring the file")
        if not np.isfinite(found.kl):
            raise LlmctlError(f"The logits of {self._output} are not finite.", "Try --type BF16.", code="not_finite")
        result.kl, result.unchanged_answers = found.kl, found.unchanged
        result.checked_on, result.checked_rows = self._questions.source, len(answers)
        if found.from_runner > _MISMERGED:
            gap = f"{found.from_runner:.2f} nats a token from the unmerged adapter's"
            self._reporter.warn(f"Before any rounding, the merged model's scores are {gap}. Please report it.")
        if found.kl > TOO_FAR:
            self._reporter.warn(
                f"{result.type} has cost {found.kl:.3f} nats a token, which changes answers. {self._better(meter)}"
            )
        starts: dict[str, Callable[[], AbstractContextManager[programs.Program]]] = {
            programs.LLAMA_SERVER: partial(programs.llama_server, self._output, self._server_options(), folder),
            programs.OLLAMA: partial(programs.ollama, _modelfile_of(self._output), folder),
        }
        result.programs = [self._try(name, start, answers) for name, start in starts.items() if programs.find(name)]

    def _better(self, meter: check.Meter) -> str:
        for name in (name for name in (types.DEFAULT, "F16") if name != self._options.type):
            kl = meter.measure(file.as_if_written(self._model, self._places, name), f"Trying {name}").kl
            if kl <= TOO_FAR:
                return f"--type {name} would cost {kl:.4f}."
        return "Only --type F32 would not."

    def _try(
        self, name: str, start: Callable[[], AbstractContextManager[programs.Program]], answers: list[check.Answer]
    ) -> check.Trial:
        try:
            with self._reporter.task(f"Trying it in {name}"), start() as program:
                added = self._vocabulary.added_start
                trial = check.try_in(name, program, self._prompting, added, self._questions, answers)
        except LlmctlError as error:
            self._reporter.warn(f"{error} If it is old, it may not know this family.")
            return check.Trial(name, error=error.message)
        if trial.difference:
            count = f"{trial.prompts - trial.same_prompts} of {trial.prompts} prompts"
            self._reporter.warn(f"In {name}, {count} are not as trained. In the first, {trial.difference}.")
        return trial


def _refusal(reason: Unsupported, fix: str) -> LlmctlError:
    return LlmctlError(f"This model cannot be exported: {reason}.", fix, code="not_exportable")
