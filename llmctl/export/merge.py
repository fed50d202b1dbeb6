"""Writes a stand-alone Hugging Face model: the adapter merged into its base, with the prompt that it was trained on."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from llmctl import loader
from llmctl.errors import LlmctlError, UsageError, has_errors
from llmctl.export import older_readers
from llmctl.export.prompt import Prompting
from llmctl.export.workshop import flush, for_writing, refuse_existing, workshop
from llmctl.folders import read_text
from llmctl.models.shape import text_config
from llmctl.plan import Plan, Resize
from llmctl.prompts import files, jinja
from llmctl.prompts.formats.compiler import literal
from llmctl.reporter import SILENT, Reporter
from llmctl.settings import TORCH_DTYPES, Settings

_NEW_NAME = "Name a new folder with -o."


def merge(settings: Settings, output: Path, reporter: Reporter = SILENT) -> None:
    """`output` must not exist. It appears whole or not at all."""
    refuse_existing(output, _NEW_NAME)
    if output.suffix.lower() == ".gguf":
        raise UsageError("merge writes a folder, not a GGUF file.", "Run `llmctl export` with the same options.")
    plan = _plan(settings, reporter)
    prompting = Prompting(plan)
    with workshop(output, "merge") as draft:
        from llmctl.runners.hf.merging import save_merged

        save_merged(plan, draft, reporter)
        config = older_readers.model_config(files.read_json(draft / "config.json"), plan.base.config or {})
        _write_json(draft / "config.json", config)
        _copy_tokenizer(prompting, draft)
        _write_json(draft / "generation_config.json", _generation_config(plan, prompting, reporter))
        _copy_processor(plan, prompting, draft, reporter)
        flush(draft)
        refuse_existing(output, _NEW_NAME)
        draft.rename(output)


def _plan(settings: Settings, reporter: Reporter) -> Plan:
    """Merging keeps the precision that the base is stored in."""
    if settings.runner == "fast":
        raise UsageError("merge works through transformers and peft.", "Leave out --runner fast.")
    settings = for_writing(settings, "merge")
    dtype = "bf16" if settings.dtype == "auto" else settings.dtype
    plan = loader.plan(replace(settings, runner="transformers", dtype=dtype), reporter)
    is_sound = not has_errors(plan.problems)
    if is_sound and not plan.adapters and not plan.base.checkpoint:
        raise UsageError("There is no adapter to merge.", "Name one with --adapter.")
    if is_sound and any("prompt_embeddings" in adapter.tensors for adapter in plan.adapters):
        message = "Prompt and prefix tuning add to the input and not to the weights, so they cannot be merged."
        raise LlmctlError(message, "Run the adapter as it is, with `llmctl serve`.", code="not_mergeable")
    plan = loader.prepare(plan, reporter)
    if settings.dtype != "auto":
        return plan
    config = plan.base.config or {}
    config = {**text_config(config), **config}
    stored = TORCH_DTYPES.get(config.get("dtype") or config.get("torch_dtype") or "", "fp32")
    return replace(plan, precision=replace(plan.precision, dtype=stored))


def _copy_tokenizer(prompting: Prompting, draft: Path) -> None:
    """File by file, since saving it through transformers would tie it to this version."""
    assert prompting.spec.tokenizer is not None  # A plan without one has an error.
    with files.as_plain_utf8(prompting.spec.tokenizer) as clean:
        for file in files.matching(Path(clean), (*files.VOCABULARIES, *files.SETTINGS)):
            shutil.copyfile(file, draft / file.name)
    template = None if prompting.spec.fallback else prompting.template()
    config = draft / "tokenizer_config.json"
    _write_json(config, older_readers.tokenizer_config(files.read_json(config), template))
    if template:
        _write(draft / "chat_template.jinja", template)


def _copy_processor(plan: Plan, prompting: Prompting, draft: Path, reporter: Reporter) -> None:
    images = prompting.spec.images
    folder = images.processor if images else plan.base.folder
    for file in files.matching(folder, files.PROCESSORS) if folder else ():
        _write(draft / file.name, read_text(file))
    if images and not jinja.writes_images(prompting.template()):
        reporter.note("The trained template takes text alone: other programs must put the image tokens into the text.")
    if images and images.resize != Resize():
        reporter.note(
            f"Training resized images before the processor, so other programs must too ({plan.reasons['images']})."
        )


def _generation_config(plan: Plan, prompting: Prompting, reporter: Reporter) -> dict[str, object]:
    """The base's own defaults, with every end-of-turn token."""
    config = files.read_json(plan.base.folder / "generation_config.json") if plan.base.folder else {}
    config.pop("_from_model_config", None)
    if stops := prompting.ending.ids:
        config["eos_token_id"] = stops
    # Stored as stop_strings, they would make every generate() call without a tokenizer fail.
    if (markers := prompting.ending.markers) and not prompting.spec.fallback:
        reporter.note(f"Give other programs these stop strings, which are not single tokens: {literal(markers)}.")
    return config


def _write_json(path: Path, value: object) -> None:
    _write(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="\n")
