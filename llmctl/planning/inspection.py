"""A plan as plain JSON values, for `inspect-adapter`."""

import os
from dataclasses import asdict, replace
from typing import Any

from llmctl import prompts
from llmctl.adapters import find, keys, saved
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.convert import AUDIO, OTHER_SENSES
from llmctl.adapters.listing import method_of, recorded_base
from llmctl.adapters.progress import read_progress
from llmctl.adapters.read import recorded_config
from llmctl.bases import names
from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError, as_problem
from llmctl.core.facts import Fact
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import BASE
from llmctl.core.training import TrainingRecord
from llmctl.models.names import stacked_experts
from llmctl.models.shape import shape_of
from llmctl.plan import Plan
from llmctl.planning import planner, prompt_facts
from llmctl.planning.images import for_images
from llmctl.planning.placement import memory_by_precision
from llmctl.prompts.spec import ImageSpec
from llmctl.settings import Settings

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
)


def inspect_plan(settings: Settings, reporter: Reporter = SILENT) -> Plan:
    """The plan, with the config and tokenizer of a base on the Hub if they can be had. Never its weights."""
    plan = planner.make_plan(settings, reporter)
    if planner.has_errors(plan.problems) or (plan.base.config and plan.models[BASE].prompt.tokenizer):
        return plan
    try:
        return planner.fetch(plan, reporter, weights=False)
    except LlmctlError as error:
        # Being offline is no fault of the adapter's. A base that does not exist is.
        problem = replace(as_problem(error), severity="error" if error.code == "not_on_hub" else "warning")
        return replace(plan, problems=(problem, *plan.problems))


def describe(plan: Plan) -> dict[str, Any]:
    """Of the plan's first adapter, or its bare base. What is unknown is None."""
    adapter = plan.adapters[0] if plan.adapters else None
    spec = plan.models[adapter.name if adapter else BASE].prompt
    # On a CPU the dtype follows the runner, which follows the base.
    has_dtype = plan.base.config or plan.device != "cpu" or plan.settings.dtype != "auto"
    hidden = ("choice",) if has_dtype else ("choice", "dtype")
    return {
        **(_adapter(adapter, plan.models[adapter.name].record) if adapter else dict.fromkeys(_ADAPTER_FIELDS.split())),
        "base": _base(plan.base),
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
        "sample_prompt": prompts.sample(spec),
        "has_tower": plan.base.has_tower,
        "images": _images(plan, adapter, spec.images) if spec.images else None,
        "stop_tokens": list(spec.stop_tokens),
        "stop_ids": list(spec.stop_ids),
        "sampling": {name: list(value) if name == "stop" else value for name, value in plan.sampling.given().items()},
        "facts": _facts(plan, adapter) if adapter and adapter.format != "unknown" else None,
        "setup": plan.setup.to_json(),
        "reasons": {topic: reason for topic, reason in plan.reasons.items() if topic not in hidden},
        "problems": [asdict(problem) for problem in plan.problems],
    }


def _images(plan: Plan, adapter: Adapter | None, spec: ImageSpec) -> dict[str, Any]:
    tensors = [key for key in adapter.tensors if OTHER_SENSES.search(key) and not AUDIO.search(key)] if adapter else []
    return {
        "processor": str(spec.processor),
        "resize": {name: list(x) if isinstance(x, tuple) else x for name, x in asdict(spec.resize).items()},
        "dtype": for_images(plan).precision.dtype,
        "second_copy": not plan.loads_towers,
        "tower_tensors": len(tensors),
    }


def _facts(plan: Plan, adapter: Adapter) -> dict[str, Any]:
    """Returns each fact of training with its value, status and source. The status of a missing one is "unknown"."""
    record = prompt_facts.with_flags(plan, adapter.name)
    if not (record.base and record.base.source == "--model"):
        record = replace(record, base=_base_fact(plan, adapter) or record.base)
    record = record.over(_guessed_template(plan, adapter))
    facts = saved.to_json(record)
    unknown = {"value": None, "status": "unknown", "source": None}
    kept = {name for name, fact in record.facts().items() if fact.saved}
    return {name: facts.get(name, unknown) | {"saved": name in kept} for name in _FACTS}


def _base_fact(plan: Plan, adapter: Adapter) -> Fact[str] | None:
    if written := recorded_base(recorded_config(adapter.path)):
        return Fact(written, "recorded", find.CONFIG)
    is_guess = adapter.format == "minimind" and plan.base.resolved
    return Fact(plan.base.resolved or "", "guessed", "its name") if is_guess else None


def _guessed_template(plan: Plan, adapter: Adapter) -> TrainingRecord:
    """Returns the tokenizer's own template as a guess, unless the trainer is one that has templates of its own."""
    template = plan.models[adapter.name].setup.template
    is_own = template.value in ("adapter", "base") and not prompt_facts.has_own_templates(
        plan.models[adapter.name].record
    )
    return TrainingRecord(template=template.of({}) if is_own else None)


def _adapter(adapter: Adapter, record: TrainingRecord) -> dict[str, Any]:
    config, recorded = adapter.config, recorded_config(adapter.path)
    is_lora = config.get("peft_type") == "LORA"
    modules = {module: parts for module, parts in keys.by_module(adapter.tensors).items() if module}
    adapted = [module for module, parts in modules.items() if parts.keys() - {"weight", "bias", "base_layer.weight"}]
    ranks = {rank for module, rank in keys.lora_ranks(adapter.tensors).items() if not stacked_experts(module)}
    has_rank = config.get("peft_type") != "ADALORA" and (adapter.tensors or adapter.format != "minimind")
    weights = find.weights_file(adapter.path)
    return {
        "name": adapter.name,
        "path": os.path.abspath(adapter.path),
        "format": None if adapter.format == "unknown" else adapter.format,
        "trainer": record.trainer and record.trainer.value,
        "peft_type": config.get("peft_type"),
        "method": method_of(adapter, record),
        "task_type": recorded.get("task_type") if isinstance(recorded.get("task_type"), str) else None,
        "rank": config.get("r") if has_rank else None,
        "alpha": recorded["lora_parameters"].get("alpha")
        if config and adapter.format == "mlx"
        else config.get("lora_alpha"),
        "scale": keys.lora_scale(config) if is_lora else None,
        "dora": bool(config.get("use_dora")),
        "ranks": sorted(ranks),
        "target_modules": _last_parts(adapted) or _recorded_targets(config, recorded),
        "layers": sorted({layer for layer in map(keys.layer_of, adapted) if layer is not None}),
        "saved_modules": _last_parts([module for module in modules if module not in adapted]),
        "tensors": len(adapter.tensors),
        "parameters": sum(tensor.size for tensor in adapter.tensors.values()),
        "size": weights.stat().st_size if weights else None,
        "training": _training(adapter),
    }


def _last_parts(modules: list[str]) -> list[str]:
    return sorted({module.removesuffix(".base_layer").rpartition(".")[2] for module in modules})


def _recorded_targets(config: dict[str, Any], recorded: dict[str, Any]) -> list[str] | str | None:
    mlx = recorded.get("lora_parameters")
    targets = mlx.get("keys") if isinstance(mlx, dict) else config.get("target_modules")
    return (sorted(map(str, targets)) if isinstance(targets, list) else targets) or None


def _training(adapter: Adapter) -> dict[str, Any]:
    progress, checkpoints = read_progress(adapter.path), find.checkpoints(find.run_of(adapter.path))
    return {
        "finished": progress.finished and bool(find.weights_file(adapter.path)),
        "step": progress.step,
        "max_steps": progress.max_steps,
        "epoch": progress.epoch,
        "loss": progress.loss,
        "checkpoints": [find.step_folder(checkpoint).name for checkpoint in checkpoints],
        "best_checkpoint": str(progress.best) if progress.best else None,
    }


def _base(base: Base) -> dict[str, Any]:
    shape, place = shape_of(base.config), base.checkpoint or base.folder
    return {
        "recorded": base.recorded,
        "resolved": base.resolved,
        "suggestion": base.suggestion,
        "revision": base.revision,
        "path": str(place) if place else None,
        "unquantised": names.float_twin(base.resolved or "") if base.hub else None,
        "model_type": (base.config or {}).get("model_type"),
        "parameters": shape.parameters if shape else None,
    }
