"""Works out what a GGUF file and its Modelfile will hold, and writes both."""

import json
from collections.abc import Iterator
from pathlib import Path

import gguf

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.export import provenance
from llmctl.export.gguf import commands, file, kinds, programs, types
from llmctl.export.gguf.go.template import gemma4_template, go_template
from llmctl.export.gguf.layout import lay_out
from llmctl.export.gguf.modelfile import can_quote, modelfile, sampling_metadata
from llmctl.export.gguf.vocabulary import vocabulary
from llmctl.export.merged_weights import FLOAT, merge_weights
from llmctl.export.prompt import ExportPrompting
from llmctl.files.folders import check_room
from llmctl.files.tensors import Tensor
from llmctl.models import Unsupported
from llmctl.models.families import text_half
from llmctl.plan import Plan
from llmctl.prompts.formats.compiler import literal


def modelfile_of(file: Path) -> Path:
    return file.with_suffix(".Modelfile")


class GgufContents:
    """All that the two files will hold. The constructor refuses what cannot be exported, before any work."""

    def __init__(self, plan: Plan, name: str) -> None:
        self.plan = plan
        self.threads = plan.runner_config().cpu_threads
        self.prompting = ExportPrompting(plan)
        try:
            self.model = merge_weights(plan)
        except Unsupported as reason:
            fix = "`llmctl merge` takes more: give its folder to `llmctl export -m`, or to llama.cpp's own converter."
            raise _refusal(reason, fix) from reason
        architecture = self.model.architecture
        try:
            family = text_half(plan.base.config or {})[1]["model_type"]
            self._described = kinds.describe(family, architecture, plan.context or architecture.context)
            self.vocabulary = vocabulary(self.prompting, architecture.vocab_size, self._described.kind.name, name)
        except Unsupported as reason:
            raise _refusal(reason, "`llmctl merge` writes a folder for other programs.") from reason
        self.places = lay_out(self._described.kind, architecture)
        context = self._described.context
        self.context = context if plan.settings.max_seq else min(context, limits.EXPORT_CONTEXT)
        self._stops = [*self.prompting.ending.markers, *(plan.sampling.stop or ())]
        self.server_options = commands.server_options(self.context, self._stops)
        if self._described.kind.name == "gemma4":
            self.go_template = gemma4_template(self.prompting)
        else:
            self.go_template = go_template(self.prompting, self.vocabulary.added_start)

    def write(self, path: Path, type_name: str, reporter: Reporter) -> None:
        """Writes the file with weights of this type, and the Modelfile beside it."""
        modelfile_of(path).write_text(self._modelfile(path.name), encoding="utf-8", newline="\n")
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
        file_type = "ALL_F32" if type_name == "F32" else f"MOSTLY_{type_name}"
        return {
            "general.architecture": kind,
            "general.type": "model",
            "general.description": provenance.description(self.plan.setup),
            "general.file_type": int(gguf.LlamaFileType[file_type]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            "llmctl.setup": json.dumps(provenance.record(self.plan.setup), ensure_ascii=False),
            **sampling_metadata(self.plan.sampling),
            **{f"{kind}.{key}": value for key, value in self._described.metadata.items()},
            **self.vocabulary.metadata,
            "tokenizer.chat_template": self.prompting.template(for_llama_cpp=True),
        }

    def _modelfile(self, file_name: str) -> str:
        prompting = self.prompting
        turn_ends = [prompting.tokenizer.decode([token]) for token in prompting.ending.ids]
        return modelfile(
            file_name,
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
        if self.plan.base.has_tower:
            yield "Only the text half of the model is written, so it reads no images. `llmctl merge` keeps the tower."
        if self.prompting.needs_fixed_thinking:
            state, opposite_flag = ("on", "--no-think") if self.prompting.thinks else ("off", "--think")
            yield f"Thinking is fixed {state} in the file, or llama.cpp would switch it. {opposite_flag} changes that."
        if self._stops:
            yield "A GGUF file cannot hold stop strings, so the command for llama.cpp gives them."
        if lost := [stop for stop in self._stops if not can_quote(stop)]:
            yield f"A Modelfile cannot hold the stop strings {literal(lost)}."
        if unended := self.vocabulary.unended:
            yield f"llama.cpp may not stop at {literal(unended)}: a file names three ends of turn."


def _refusal(reason: Unsupported, fix: str) -> LlmctlError:
    return LlmctlError(f"This model cannot be exported: {reason}.", fix, code="not_exportable")
