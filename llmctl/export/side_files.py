"""A merged folder's files other than its weights: the config, tokenizer, template, sampling and provenance."""

import json
import shutil
import textwrap
from pathlib import Path

from llmctl.core.reporter import Reporter
from llmctl.core.request import UNSHAPED, Json, Sampling
from llmctl.core.training import Resize
from llmctl.export import older_readers, provenance
from llmctl.export.prompt import ExportPrompting
from llmctl.files.folders import read_text
from llmctl.plan import Plan
from llmctl.planning.defaults import OURS
from llmctl.planning.setup import MERGED_SETUP
from llmctl.prompts import files, jinja
from llmctl.prompts.formats.compiler import literal

# What the base's generation_config.json may say of how tokens are chosen. The plan's sampling takes its place.
_SAMPLING_KEYS = (
    *("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "num_beams"),
)


def write(plan: Plan, prompting: ExportPrompting, folder: Path, reporter: Reporter) -> None:
    """Completes a folder in which transformers has saved the model."""
    config = older_readers.model_config(files.read_json(folder / "config.json"), plan.base.config or {})
    _write_json(folder / "config.json", config)
    assert prompting.spec.tokenizer is not None  # A plan without one has an error.
    copy_tokenizer(prompting.spec.tokenizer, None if prompting.spec.fallback else prompting.template(), folder)
    _write_json(folder / "generation_config.json", _generation_config(plan, prompting, reporter))
    _copy_processor(plan, prompting, folder, reporter)
    write_provenance(plan, folder)


def write_provenance(plan: Plan, folder: Path) -> None:
    """Writes what the model was merged with, for llmctl and for a reader."""
    _write_json(folder / MERGED_SETUP, provenance.record(plan.setup))
    # As a block of code, in which the system prompt is not read as Markdown.
    description = textwrap.indent(textwrap.fill(provenance.description(plan.setup), 100), "    ")
    _write(folder / "README.md", f"# A merged model\n\n{description}\n")


def copy_tokenizer(tokenizer: Path, template: str | None, folder: Path) -> None:
    """Copies the tokenizer's files, and adds the template. Saving through transformers would tie it to this version."""
    with files.as_plain_utf8(tokenizer) as clean:
        for file in files.matching(Path(clean), (*files.VOCABULARIES, *files.SETTINGS)):
            shutil.copyfile(file, folder / file.name)
    config = folder / "tokenizer_config.json"
    _write_json(config, older_readers.tokenizer_config(files.read_json(config), template))
    if template:
        _write(folder / "chat_template.jinja", template)


def _copy_processor(plan: Plan, prompting: ExportPrompting, folder: Path, reporter: Reporter) -> None:
    """Copies the image processor's files, and notes what other programs must do about images by themselves."""
    images = prompting.spec.images
    source = images.processor if images else plan.base.folder
    if source:
        for file in files.matching(source, files.PROCESSORS):
            _write(folder / file.name, read_text(file))
    if images and not jinja.writes_images(prompting.template()):
        reporter.note("The template takes text alone: other programs must put the image tokens into the text.")
    if images and images.resize != Resize():
        reporter.note(
            f"Training prepared images before the processor, so other programs must too ({plan.reasons['images']})."
        )


def _generation_config(plan: Plan, prompting: ExportPrompting, reporter: Reporter) -> Json:
    """Returns the base's settings, with the model's own sampling and every end-of-turn token."""
    given = files.read_json(plan.base.folder / "generation_config.json") if plan.base.folder else {}
    config = {key: value for key, value in given.items() if key not in ("_from_model_config", *_SAMPLING_KEYS)}
    config |= _sampling_config(plan.sampling)
    if stops := prompting.ending.ids:
        config["eos_token_id"] = stops
    # Stored as stop_strings, they would make every generate() call without a tokenizer fail.
    markers = [] if prompting.spec.fallback else prompting.ending.markers
    texts = [*markers, *(plan.sampling.stop or ())]
    if texts:
        reporter.note(f"Give other programs these stop strings, which the folder cannot hold: {literal(texts)}.")
    return config


def _sampling_config(sampling: Sampling) -> Json:
    """Returns sampling in transformers' words. vLLM reads them too, but for `do_sample`."""
    sampling = sampling.over(UNSHAPED)  # Left unsaid, top_k would be transformers' own 50.
    config: Json = {"do_sample": bool(sampling.temperature), "temperature": float(sampling.temperature or 0)}
    if config["do_sample"]:
        config |= {"top_p": float(sampling.top_p or 0), "top_k": max(sampling.top_k or 0, 0)}
        if sampling.min_p:
            config["min_p"] = sampling.min_p
    config["repetition_penalty"] = float(sampling.repetition_penalty or 1)
    if sampling.max_tokens not in (None, OURS.max_tokens):  # vLLM makes it a limit on every request.
        config["max_new_tokens"] = sampling.max_tokens
    return config


def _write_json(path: Path, value: object) -> None:
    _write(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="\n")
