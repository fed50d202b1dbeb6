"""Handles the 4-bit copies of models that Unsloth publishes, where they differ from the models they were made from."""

from dataclasses import replace

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.trainers.common import bitsandbytes_precision
from llmctl.bases import hub, names
from llmctl.bases.base import Base
from llmctl.bases.names import HubName
from llmctl.bases.resolve import resolve_recorded
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.facts import Fact
from llmctl.core.precision import Precision
from llmctl.core.reporter import Reporter
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import read_json
from llmctl.planning.adapter_files import AdapterFiles
from llmctl.planning.findings import Findings
from llmctl.planning.precision import has_4bit_name
from llmctl.settings import Settings

EXPERTS_CODE = "unsloth_experts"
_GPT_OSS = "Unsloth's 4-bit gpt-oss, whose experts are linear layers that transformers does not have"
_DYNAMIC_SUFFIX = "-unsloth-bnb-4bit"
_EXPERT_LAYERS = (".experts.gate_up_projs.", ".experts.down_projs.")


def with_skipped_modules(
    settings: Settings, files: AdapterFiles, base: Base, findings: Findings, reporter: Reporter
) -> TrainingRecord:
    """Returns an adapter's record with the list of modules that were left unquantised in training.

    Unsloth's "dynamic" 4-bit models keep some modules in 16 bits. When an adapter that was trained on one runs on the
    unquantised original, llmctl must skip the same modules as it quantises. In any other case the record is unchanged.
    """
    record = files.record
    trained_base = files.base_name or ""
    if not trained_base.lower().endswith(_DYNAMIC_SUFFIX):
        return record
    is_stored_quantised = "quantization_config" in (base.config or {}) or has_4bit_name(base.resolved)
    if is_stored_quantised or settings.quant not in ("auto", "nf4"):
        return record
    if record.precision and (record.precision.value.skip_modules or record.precision.source == "--quant"):
        return record

    if precision := _read_precision(trained_base, files.adapter, reporter):
        return replace(record, precision=Fact(precision, "recorded", f"the config.json of {trained_base}"))
    message = (
        f"{trained_base} keeps some modules in 16 bits. Its config.json is out of reach, so here all are quantised."
    )
    findings.add(Problem("warning", "skipped_modules_unknown", message, "Leave out --model to run on that upload."))
    return record


def _read_precision(model: str, adapter: Adapter, reporter: Reporter) -> Precision | None:
    """Returns the precision in the config.json of the 4-bit model that an adapter names, or None if it cannot be had.

    If the model is not on this machine, that one file is downloaded.
    """
    located, _ = resolve_recorded(model, find.folder_of(adapter.path))
    try:
        repository = HubName(located.resolved or f"unsloth/{names.model_name(model)}", located.revision)
        folder = located.folder or hub.download(repository, hub.config_file, reporter)
        return bitsandbytes_precision(read_json(folder / "config.json").get("quantization_config"))
    except LlmctlError:
        return None


def check_adapter_experts(adapter: Adapter) -> list[Problem]:
    """Returns an error if an adapter has tensors for the expert layers that only Unsloth's 4-bit gpt-oss has."""
    if not any(layer in key for key in adapter.tensors for layer in _EXPERT_LAYERS):
        return []
    fix = "Merge it with Unsloth's save_pretrained_merged, and run that model."
    return [Problem("error", EXPERTS_CODE, f"{adapter.name} adapts the experts of {_GPT_OSS}.", fix)]


def check_base_experts(base: Base) -> list[Problem]:
    """Returns an error if the base is Unsloth's 4-bit gpt-oss, which transformers cannot load.

    That model is recognised by its name or, in a folder of another name, by its config.
    """
    name = names.model_name(base.resolved or "")
    original_name = names.unquantised_id(name) if name.lower().startswith("gpt-oss") else None
    config = base.config or {}
    has_its_config = (
        config.get("model_type") == "gpt_oss"
        and bitsandbytes_precision(config.get("quantization_config"))
        and "unsloth" in str(config)
    )
    if not original_name and not has_its_config:
        return []
    fix = f"Name the original: --model openai/{original_name or 'gpt-oss-20b'}."
    return [Problem("error", EXPERTS_CODE, f"{base.resolved} is {_GPT_OSS}.", fix)]
