"""Works out what a GGUF file, its Modelfile and its tower's file will hold, and writes them."""

import json
from collections.abc import Iterator
from pathlib import Path

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.export import provenance
from llmctl.export.gguf import commands, file, kinds, programs, types
from llmctl.export.gguf.go.template import gemma4_template, go_template
from llmctl.export.gguf.layout import lay_out
from llmctl.export.gguf.modelfile import can_quote, modelfile, sampling_metadata
from llmctl.export.gguf.vision.mmproj import Mmproj, mmproj_of
from llmctl.export.gguf.vision.template import template_with_images
from llmctl.export.gguf.vocabulary import vocabulary
from llmctl.export.merged_weights import FLOAT, merge_weights
from llmctl.export.preparing import merge_refusal
from llmctl.export.prompt import ExportPrompting
from llmctl.files.folders import check_room
from llmctl.files.tensors import Tensor
from llmctl.models import Unsupported
from llmctl.models.families import read_architecture
from llmctl.plan import Plan
from llmctl.prompts.formats.compiler import literal


def modelfile_of(file: Path) -> Path:
    return file.with_suffix(".Modelfile")


class GgufContents:
    """All that the files will hold. The constructor refuses what cannot be exported, before any work."""

    def __init__(self, plan: Plan, name: str) -> None:
        self.plan = plan
        self.threads = plan.runner_config().cpu_threads
        self.prompting = ExportPrompting(plan)
        try:
            self.model = merge_weights(plan)
        except Unsupported as reason:
            raise _refusal(reason, _other_way(plan, is_exportable_once_merged=_has_architecture(plan))) from reason
        architecture = self.model.architecture
        self.mmproj: Mmproj | None = None
        self._why_no_tower: str | None = None
        if plan.base.has_tower:
            try:
                self.mmproj = Mmproj(plan, _context(plan, plan.context or architecture.context))
            except Unsupported as reason:
                self._why_no_tower = str(reason)
        try:
            kind = kinds.kind_of(plan.base.config or {}, reads_images=bool(self.mmproj))
            self._described = kinds.describe(kind, architecture, plan.context or architecture.context)
            self.vocabulary = vocabulary(self.prompting, architecture.vocab_size, self._described.kind.name, name)
        except Unsupported as reason:
            raise _refusal(reason, _other_way(plan, is_exportable_once_merged=False)) from reason
        self.places = lay_out(self._described.kind, architecture)
        self.context = _context(plan, self._described.context)
        self._stops = [*self.prompting.ending.markers, *(plan.sampling.stop or ())]
        self.ollama_reads = self._what_ollama_reads()
        if self._described.kind.name == "gemma4":
            self.go_template = gemma4_template(self.prompting)
        else:
            self.go_template = go_template(self.prompting, self.vocabulary.added_start)

    def _what_ollama_reads(self) -> str:
        """Returns "images", "text" or "nothing". With no Ollama on this machine, a current one is assumed."""
        if self.mmproj is None:
            return "text"
        in_old_ollama = self.mmproj.projector.old_ollama_reads
        return in_old_ollama if in_old_ollama != "images" and programs.is_ollama_old() else "images"

    def paths(self, path: Path) -> list[Path]:
        """Returns all the files that `write` makes for a model's file of this name."""
        return [path, modelfile_of(path), *([mmproj_of(path)] if self.mmproj else [])]

    def server_options(self, path: Path) -> list[str]:
        """Returns the options with which llama-server is to run the model's file of this name."""
        options = commands.server_options(self.context, self._stops)
        if self.mmproj is None:
            return options
        return [*self.mmproj.sizing.flags.server_options(mmproj_of(path)), *options]

    def write(self, path: Path, type_name: str, reporter: Reporter) -> None:
        """Writes the file with weights of this type, and the Modelfile and any tower beside it."""
        modelfile_of(path).write_text(self._modelfile(path), encoding="utf-8", newline="\n")
        if self.mmproj:
            self.mmproj.write(mmproj_of(path), type_name, reporter)
        path.unlink(missing_ok=True)
        if type_name not in types.K_QUANTS:
            self._write_as(type_name, path, reporter)
            return
        # llama-quantize makes a K-quant from an F16 file. Q5_1 stands in for the size of its result.
        check_room(path.parent, file.size_of(self.places, "F16") + file.size_of(self.places, "Q5_1"))
        unquantised = path.with_suffix(".f16")
        self._write_as("F16", unquantised, reporter)
        with reporter.task(f"Quantising to {type_name}"):
            programs.quantise(unquantised, path, type_name, self.threads)
        unquantised.unlink()

    def _write_as(self, type_name: str, path: Path, reporter: Reporter) -> None:
        size = file.size_of(self.places, type_name)
        check_room(path.parent, size)
        extra = self._described.extra
        tensors = {key: (Tensor(values.shape, FLOAT, values.copy), file.Type.F32) for key, values in extra.items()}
        tensors |= {place.name: (place.tensor(self.model), file.type_of(place, type_name)) for place in self.places}
        with reporter.task(f"Writing {type_name}", size, "B") as advance:
            file.write(path, self._metadata(type_name), tensors, advance)

    def _metadata(self, type_name: str) -> kinds.Metadata:
        kind = self._described.kind.name
        described = self._described.metadata
        template = self.prompting.template(for_llama_cpp=True)
        if self.mmproj:
            described = described | self.mmproj.described.model_metadata
            template = template_with_images(self.prompting, self.mmproj.projector)
        return {
            "general.architecture": kind,
            "general.type": "model",
            "general.description": provenance.description(self.plan.setup),
            **file.type_metadata(type_name),
            "llmctl.setup": json.dumps(provenance.record(self.plan.setup), ensure_ascii=False),
            **sampling_metadata(self.plan.sampling),
            **{f"{kind}.{key}": value for key, value in described.items()},
            **self.vocabulary.metadata,
            "tokenizer.chat_template": template,
        }

    def _modelfile(self, path: Path) -> str:
        prompting = self.prompting
        turn_ends = [prompting.tokenizer.decode([token]) for token in prompting.ending.ids]
        return modelfile(
            [path.name] if self.ollama_reads == "text" else [path.name, mmproj_of(path).name],
            provenance.description(self.plan.setup),
            self.go_template,
            prompting.spec.system,
            self.plan.sampling,
            [stop for stop in dict.fromkeys(turn_ends + self._stops) if stop],
            self.context,
        )

    def notes(self) -> Iterator[str]:
        """Yields what the user should know of how the two programs will run the file."""
        yield from self._described.notes
        if self.go_template.renderer:
            yield "Ollama prompts every Gemma 4 in Google's format, and ignores both templates."
        elif self.go_template.notes:
            yield f"The Modelfile's template for Ollama cannot {', nor '.join(self.go_template.notes)}."
        yield from self._tower_notes()
        if self.prompting.needs_fixed_thinking:
            state, opposite_flag = ("on", "--no-think") if self.prompting.thinks else ("off", "--think")
            yield f"Thinking is fixed {state} in the file, or llama.cpp would switch it. {opposite_flag} changes that."
        if self._stops:
            yield "A GGUF file cannot hold stop strings, so the command for llama.cpp gives them."
        if lost := [stop for stop in self._stops if not can_quote(stop)]:
            yield f"A Modelfile cannot hold the stop strings {literal(lost)}."
        if unended := self.vocabulary.unended:
            yield f"llama.cpp may not stop at {literal(unended)}: a file names three ends of turn."

    def _tower_notes(self) -> Iterator[str]:
        if self._why_no_tower:
            yield f"Only the text half of the model is written: {self._why_no_tower}. `llmctl merge` keeps the tower."
        if self.mmproj is None:
            return
        yield from self.mmproj.sizing.notes
        if self.ollama_reads == "nothing":
            yield f"The Ollama here cannot run this model. Use llama-server, or Ollama {programs.NEW_OLLAMA} or later."
        elif self.ollama_reads == "text":
            yield (
                "The Ollama here cannot load this model with its tower, so in Ollama it reads only text. "
                f"For images, use llama-server, or upgrade Ollama to {programs.NEW_OLLAMA} or later and export again."
            )
        elif self.mmproj.sizing.flags.max_tokens:
            yield "A Modelfile cannot hold the size of images, so Ollama may size them otherwise than training did."


def _context(plan: Plan, longest: int) -> int:
    """Returns the context that the programs are to run with, given the longest that they can."""
    return longest if plan.settings.max_seq else min(longest, limits.EXPORT_CONTEXT)


def _has_architecture(plan: Plan) -> bool:
    """Returns whether llmctl can describe the plan's base to llama.cpp, whatever its weights and its adapter."""
    config = plan.base.config or {}
    try:
        architecture = read_architecture(config)
        kinds.describe(kinds.kind_of(config, reads_images=False), architecture, architecture.context)
    except Unsupported:
        return False
    return True


def _other_way(plan: Plan, *, is_exportable_once_merged: bool) -> str:
    """Returns what to do with a model that cannot be exported. It names no step that would be refused too."""
    is_stored_quantised = (plan.base.config or {}).get("quantization_config")
    if is_stored_quantised and not (plan.adapters and plan.precision.prequantised) and is_exportable_once_merged:
        return "Name its unquantised original with --model."
    if merge_refusal(plan) or (is_stored_quantised and not plan.precision.prequantised):
        return "Run it as it is, with `llmctl serve`."
    if is_exportable_once_merged:
        return "`llmctl merge` takes more: give its folder to `llmctl export -m`."
    return "`llmctl merge` writes a folder for other programs, such as llama.cpp's own converter."


def _refusal(reason: Unsupported, fix: str) -> LlmctlError:
    return LlmctlError(f"This model cannot be exported: {reason}.", fix, code="not_exportable")
