"""Unsloth's 4-bit uploads, which differ from the models that they were made from."""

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
from llmctl.core.reporter import Reporter
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import read_json
from llmctl.planning.base_selection import AdapterFiles
from llmctl.settings import Settings

EXPERTS = "unsloth_experts"
_GPT_OSS = "Unsloth's 4-bit gpt-oss, whose experts are linear layers that transformers does not have"
_DYNAMIC = "-unsloth-bnb-4bit"
_EXPERT_LAYERS = (".experts.gate_up_projs.", ".experts.down_projs.")


def with_skipped_modules(
    settings: Settings, source: AdapterFiles, base: Base, reporter: Reporter
) -> tuple[TrainingRecord, list[Problem]]:
    """A dynamic upload keeps some modules in 16 bits, and so must an unquantised base that stands in for it."""
    record, upload = source.record, source.base or ""
    is_stored = "quantization_config" in (base.config or {}) or names.float_twin(base.resolved or "")
    is_known = record.precision and (record.precision.value.skip_modules or record.precision.source == "--quant")
    if not upload.lower().endswith(_DYNAMIC) or is_stored or is_known or settings.quant not in ("auto", "nf4"):
        return record, []
    found = resolve_recorded(upload, find.folder_of(source.adapter.path))[0]
    try:
        repo = HubName(found.resolved or f"unsloth/{names.model_name(upload)}", found.revision)
        folder = found.folder or hub.download(repo, hub.config_file, reporter)
        precision = bitsandbytes_precision(read_json(folder / "config.json").get("quantization_config"))
    except LlmctlError:
        precision = None
    if precision:
        return replace(record, precision=Fact(precision, "recorded", f"the config.json of {upload}")), []
    message = f"{upload} keeps some modules in 16 bits. Its config.json is out of reach, so here all are quantised."
    problem = Problem("warning", "skipped_modules_unknown", message, "Leave out --model to run on that upload.")
    return record, [problem]


def check_adapter(adapter: Adapter) -> list[Problem]:
    if not any(layer in key for key in adapter.tensors for layer in _EXPERT_LAYERS):
        return []
    fix = "Merge it with Unsloth's save_pretrained_merged, and run that model."
    return [Problem("error", EXPERTS, f"{adapter.name} adapts the experts of {_GPT_OSS}.", fix)]


def check_base(base: Base) -> list[Problem]:
    name, config = names.model_name(base.resolved or ""), base.config or {}
    is_stored = config.get("model_type") == "gpt_oss" and bitsandbytes_precision(config.get("quantization_config"))
    plain = names.float_twin(name) if name.lower().startswith("gpt-oss") else None
    if not plain and not (is_stored and "unsloth" in str(config)):
        return []
    fix = f"Name the original: --model openai/{plain or 'gpt-oss-20b'}."
    return [Problem("error", EXPERTS, f"{base.resolved} is {_GPT_OSS}.", fix)]
