"""Describes a plan in plain JSON values, for `inspect-adapter`."""

import os
from dataclasses import asdict, replace
from typing import Any

from llmctl import prompts
from llmctl.adapters import find, keys, saved
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.convert import vision_keys
from llmctl.adapters.listing import method_of, recorded_base
from llmctl.adapters.progress import read_progress
from llmctl.adapters.read import recorded_config
from llmctl.bases import names
from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError, as_problem, has_errors
from llmctl.core.facts import Fact
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import BASE
from llmctl.core.training import TrainingRecord
from llmctl.models.names import stacked_experts
from llmctl.models.shape import shape_of
from llmctl.plan import Plan
from llmctl.planning import planner, prompt_facts
from llmctl.planning.placement import memory_by_precision
from llmctl.prompts.spec import ImageSpec
from llmctl.settings import Settings

# The fields that describe an adapter. For a bare base they are all None.
_ADAPTER_FIELDS = (
    "name path format trainer peft_type method task_type rank alpha scale dora ranks target_modules layers "
    "saved_modules tensors parameters size training"
)
_FACTS = (
    "trainer",
    "base",
    "precision",
    "template",
    "thinking",
    "system",
    "rope",
    "earlier",
    "rows",
    "validation",
    "sampling",
    "classifies",
)
_HEAD_FACTS = ("head_kind", "head_input", "labels")


def inspect_plan(settings: Settings, reporter: Reporter = SILENT) -> Plan:
    """Makes a plan to show. The config and tokenizer of a base on a hub are downloaded, but never its weights."""
    plan = planner.make_plan(settings, reporter)
    if has_errors(plan.problems) or (plan.base.config and plan.models[BASE].prompt.tokenizer):
        return plan
    try:
        return planner.fetch(plan, reporter, weights=False)
    except LlmctlError as error:
        # Being offline is no fault of the adapter's. A base that does not exist is.
        problem = replace(as_problem(error), severity="error" if error.code == "not_on_hub" else "warning")
        return replace(plan, problems=(problem, *plan.problems))


def describe(plan: Plan) -> dict[str, Any]:
    """Returns the JSON object that describes the plan's first adapter, or its bare base. What is unknown is None."""
    adapter = plan.adapters[0] if plan.adapters else None
    model = plan.models[plan.default_name]
    spec = model.prompt
    sampling = {} if spec.head else plan.sampling.given()
    adapter_fields = _describe_adapter(adapter, model.record) if adapter else dict.fromkeys(_ADAPTER_FIELDS.split())
    # On a CPU the dtype follows the runner, which follows the base.
    has_dtype = plan.base.config or plan.device != "cpu" or plan.settings.dtype != "auto"
    hidden_topics = ("choice",) if has_dtype else ("choice", "dtype")
    return {
        **adapter_fields,
        "base": _describe_base(plan.base),
        "quant": plan.precision.quant,
        "double_quant": plan.precision.double_quant if plan.precision.is_four_bit else None,
        "dtype": plan.precision.dtype if has_dtype else None,
        "device": plan.device,
        "runner": plan.runner if plan.base.config else None,
        "memory": memory_by_precision(plan),
        "context": plan.context,
        "tokenizer": str(spec.tokenizer) if spec.tokenizer else None,
        "template": spec.template_name if spec.template else None,
        "system": spec.system,
        "sample_prompt": None if spec.head else prompts.sample(spec),
        "head": asdict(spec.head, dict_factory=_with_lists) if spec.head else None,
        "has_tower": plan.base.has_tower,
        "images": _describe_images(plan, adapter, spec.images) if spec.images else None,
        "stop_tokens": list(spec.stop_tokens),
        "stop_ids": list(spec.stop_ids),
        "sampling": {name: list(value) if name == "stop" else value for name, value in sampling.items()},
        "facts": _describe_facts(plan, adapter) if adapter and adapter.format != "unknown" else None,
        "setup": plan.setup.to_json(),
        "reasons": {topic: reason for topic, reason in plan.reasons.items() if topic not in hidden_topics},
        "problems": [asdict(problem) for problem in plan.problems],
    }


def _describe_images(plan: Plan, adapter: Adapter | None, spec: ImageSpec) -> dict[str, Any]:
    """Returns the fields that describe how a model reads images, and how many of the adapter's tensors are for that."""
    return {
        "processor": str(spec.processor),
        "resize": asdict(spec.resize, dict_factory=_with_lists),
        "max_pixels": spec.max_pixels,
        "boxes": asdict(spec.boxes, dict_factory=_with_lists),
        "dtype": plan.precision.dtype,
        "second_copy": False,  # No model is loaded twice, but the field is promised.
        "tower_tensors": len(vision_keys(adapter.tensors)) if adapter else 0,
    }


def _with_lists(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns a dataclass's fields as JSON has them, with lists for tuples."""
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields}


def _describe_facts(plan: Plan, adapter: Adapter) -> dict[str, Any]:
    """Returns each fact of training with its value, status and source. The status of a missing one is "unknown"."""
    record = prompt_facts.with_flags(plan, adapter.name)
    if not (record.base and record.base.source == "--model"):
        record = replace(record, base=_base_fact(plan, adapter) or record.base)
    record = record.over(_guessed_template(plan, adapter))
    facts = saved.to_json(record)
    unknown = {"value": None, "status": "unknown", "source": None}
    saved_names = {name for name, fact in record.facts().items() if fact.saved}
    listed = (*_FACTS, *_HEAD_FACTS) if plan.models[adapter.name].prompt.head else _FACTS
    return {name: facts.get(name, unknown) | {"saved": name in saved_names} for name in listed}


def _base_fact(plan: Plan, adapter: Adapter) -> Fact[str] | None:
    """Returns the base that adapter_config.json names. For a MiniMind LoRA, returns the one guessed from its name."""
    if written := recorded_base(recorded_config(adapter.path)):
        return Fact(written, "recorded", find.CONFIG)
    if adapter.format == "minimind" and plan.base.resolved:
        return Fact(plan.base.resolved, "guessed", "its name")
    return None


def _guessed_template(plan: Plan, adapter: Adapter) -> TrainingRecord:
    """Returns a record which says that training used the tokenizer's template, if the plan assumes so.

    The record is empty if the plan uses another template, or if the trainer has templates of its own.
    """
    model = plan.models[adapter.name]
    template = model.setup.template
    if template.value not in ("adapter", "base") or prompt_facts.has_own_templates(model.record):
        return TrainingRecord()
    return TrainingRecord(template=template.of({}))


def _describe_adapter(adapter: Adapter, record: TrainingRecord) -> dict[str, Any]:
    """Returns the fields that describe an adapter's own files: its method, ranks, modules, size and progress."""
    config = adapter.config
    recorded = recorded_config(adapter.path)  # As the trainer wrote it, before any conversion to peft's form.
    is_lora = config.get("peft_type") == "LORA"
    tensors = {**adapter.tensors, **adapter.head}
    modules = {module: parts for module, parts in keys.by_module(tensors).items() if module}
    whole_tensors = {"weight", "bias", "base_layer.weight"}  # A module with only these was saved whole, not adapted.
    adapted = [module for module, parts in modules.items() if parts.keys() - whole_tensors]
    ranks = {rank for module, rank in keys.lora_ranks(adapter.tensors).items() if not stacked_experts(module)}
    # AdaLoRA's rank varies by module. A MiniMind LoRA's is known only from its tensors.
    has_rank = config.get("peft_type") != "ADALORA" and (adapter.tensors or adapter.format != "minimind")
    weights = find.weights_file(adapter.path)
    is_mlx = bool(config) and adapter.format == "mlx"
    alpha = recorded["lora_parameters"].get("alpha") if is_mlx else config.get("lora_alpha")
    if adapter.strength != 1 and not is_mlx:  # Only the scale is to show the strength.
        alpha = recorded.get("lora_alpha")
    return {
        "name": adapter.name,
        "path": os.path.abspath(adapter.path),
        "format": None if adapter.format == "unknown" else adapter.format,
        "trainer": record.trainer and record.trainer.value,
        "peft_type": config.get("peft_type"),
        "method": method_of(adapter, record),
        "task_type": recorded.get("task_type") if isinstance(recorded.get("task_type"), str) else None,
        "rank": config.get("r") if has_rank else None,
        "alpha": alpha,
        "scale": keys.lora_scale(config) if is_lora else None,
        "dora": bool(config.get("use_dora")),
        "ranks": sorted(ranks),
        "target_modules": _short_names(adapted) or _recorded_targets(config, recorded),
        "layers": sorted({layer for layer in map(keys.layer_of, adapted) if layer is not None}),
        "saved_modules": _short_names([module for module in modules if module not in adapted]),
        "tensors": len(tensors),
        "parameters": sum(tensor.size for tensor in tensors.values()),
        "size": weights.stat().st_size if weights else None,
        "training": _describe_progress(adapter),
    }


def _short_names(modules: list[str]) -> list[str]:
    """Returns the last part of each module's name, such as "q_proj", sorted and without repeats."""
    return sorted({module.removesuffix(".base_layer").rpartition(".")[2] for module in modules})


def _recorded_targets(config: dict[str, Any], recorded: dict[str, Any]) -> list[str] | str | None:
    """Returns the target modules that an adapter's config names: a sorted list, a pattern, or None."""
    mlx_parameters = recorded.get("lora_parameters")
    targets = mlx_parameters.get("keys") if isinstance(mlx_parameters, dict) else config.get("target_modules")
    if isinstance(targets, list):
        targets = sorted(map(str, targets))
    return targets or None


def _describe_progress(adapter: Adapter) -> dict[str, Any]:
    """Returns how far an adapter's training had come, and the checkpoints of its run."""
    progress = read_progress(adapter.path)
    checkpoints = find.checkpoints(find.run_of(adapter.path))
    return {
        "finished": progress.finished and bool(find.weights_file(adapter.path)),
        "step": progress.step,
        "max_steps": progress.max_steps,
        "epoch": progress.epoch,
        "loss": progress.loss,
        "checkpoints": [find.step_folder(checkpoint).name for checkpoint in checkpoints],
        "best_checkpoint": str(progress.best) if progress.best else None,
    }


def _describe_base(base: Base) -> dict[str, Any]:
    """Returns the fields that describe a base: its names, its path on this machine, and its size."""
    shape = shape_of(base.config)
    path = base.checkpoint or base.folder
    return {
        "recorded": base.recorded,
        "resolved": base.resolved,
        "suggestion": base.suggestion,
        "revision": base.revision,
        "path": str(path) if path else None,
        "unquantised": names.unquantised_id(base.resolved or "") if base.hub else None,
        "model_type": (base.config or {}).get("model_type"),
        "parameters": shape.parameters if shape else None,
    }
