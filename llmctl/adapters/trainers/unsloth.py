"""Unsloth: the marks that it leaves in adapter_config.json, and where its adapters and images differ from peft's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmctl.adapters import experts
from llmctl.adapters.trainers.common import Config, Values, quantised_by
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.precision import Precision
from llmctl.core.training import Resize, TrainingRecord
from llmctl.files.tensors import Tensor

NAME = "Unsloth"
_METHOD = "unsloth_training_method"  # Unsloth Studio adds this to the config.
_LAYOUT = "lora_B_layout"
_LAYOUT_BY_WEIGHT = "unsloth_fused_expert_lora"
MARKS = (_METHOD, _LAYOUT, _LAYOUT_BY_WEIGHT)  # Settings of its own, which peft does not know.
_ON_A_MAC = ("unsloth_mlx_lora_module_paths", "requires_unsloth_mlx_runtime_quantization")

_GROUPED = "grouped_by_expert"  # Each expert's columns of B lie together.
_PEFTS_LAYOUT = "rank_major"
# The families whose experts it ran with its own code, and so in its own layout, before it began to record layouts.
_ONCE_GROUPED = {
    *("qwen3_moe", "qwen3_next", "qwen3_vl_moe", "qwen3_5_moe", "gemma4", "gpt_oss", "mixtral", "lfm2_moe"),
    *("glm4_moe", "glm4_moe_lite", "deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe"),
}

_USUAL_SIDE = 512  # Of an image, where the tower's config names no size.
# Their processors give every image the same number of tokens, so the collator leaves the sizing to them.
_SIZED_BY_PROCESSOR = ("gemma3", "gemma3n", "gemma4", "gemma4_unified", "paligemma")


def read_marks(config: Config) -> TrainingRecord:
    """Returns what adapter_config.json says of the training, or nothing if it has no mark of Unsloth's."""
    if is_from_a_mac(config.values):
        return _read_macs_marks(config)
    method = config.get(_METHOD)
    if not (any(map(config.get, MARKS)) or config.get("revision") == "unsloth" or _is_marked(config.values)):
        return TrainingRecord()
    precision = Precision(quant="nf4" if method == "qlora" else "none")
    return TrainingRecord(
        trainer=config.fact(NAME), precision=config.fact(precision) if method in ("qlora", "lora") else None
    )


def is_from_a_mac(recorded: Values) -> bool:
    """Whether Unsloth's MLX trainer wrote this config. Its tensors are then as mlx-lm's."""
    return "lora_parameters" in recorded and any(name in recorded for name in _ON_A_MAC)


def _read_macs_marks(config: Config) -> TrainingRecord:
    record = TrainingRecord(trainer=config.fact(NAME), revision=config.said("base_model_revision"))
    is_quantised = bool(config.get("base_resolved_quantization_map"))
    return record.over(quantised_by("MLX" if is_quantised else None, Precision(), config))


def _is_marked(recorded: Values) -> bool:
    return bool(_mapping(recorded.get("auto_mapping")).get("unsloth_fixed"))


def _mapping(value: Any) -> Values:
    return value if isinstance(value, dict) else {}


def in_pefts_layout(
    recorded: Values, config: Values, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[Problem]]:
    """Returns the tensors with the LoRAs on stacked experts as peft reads them. `recorded` holds Unsloth's marks."""
    result = dict(tensors)
    is_inferred = False
    for stack in experts.stacks_of(config, tensors):
        layout = _recorded_layout(recorded, stack.weight)
        if layout is None and stack.weight != "up_proj" and _was_grouped(recorded):
            layout = _GROUPED
            is_inferred = True
        if layout == _GROUPED:
            result[stack.up_key] = experts.regrouped(stack, tensors[stack.up_key])
        elif layout not in (None, _PEFTS_LAYOUT):
            message = f"Unsloth recorded the layout of the experts' {stack.weight} as {layout!r:.40}, which is unknown."
            raise LlmctlError(message, "Merge the adapter with Unsloth, and give that as --model.", code="bad_config")
    if not is_inferred:
        return result, []
    message = "Unsloth recorded no layout for the experts' LoRA, so it is read as Unsloth wrote it before 2026.9.6."
    fix = f'If peft itself runs this adapter well, add "{_LAYOUT}": "{_PEFTS_LAYOUT}" to adapter_config.json.'
    return result, [Problem("note", "experts_regrouped", message, fix)]


def _recorded_layout(recorded: Values, weight: str) -> Any:
    """The marks are also kept in auto_mapping, since peft drops settings that it does not know when it saves again."""
    for marks in (recorded, _mapping(recorded.get("auto_mapping"))):
        weights = _mapping(_mapping(marks.get(_LAYOUT_BY_WEIGHT)).get("parameters"))
        if layout := _mapping(weights.get(weight)).get(_LAYOUT) or marks.get(_LAYOUT):
            return layout
    return None


def _was_grouped(recorded: Values) -> bool:
    """Whether an adapter that records no layout has Unsloth's older one."""
    if not _is_marked(recorded):
        return False
    # The module of the model's class: transformers.models.mixtral.modeling_mixtral, or Unsloth's compiled copy.
    module = str(recorded["auto_mapping"].get("parent_library") or "").rpartition(".")[2]
    family = module.removeprefix("modeling_").removeprefix("unsloth_compiled_module_")
    return not family or family in _ONCE_GROUPED


def default_resize(base_config: Values, *, is_mac: bool) -> Resize:
    """Returns what its collator does to an image for this base, where the script leaves `resize` alone."""
    kind = base_config.get("model_type")
    if kind in _SIZED_BY_PROCESSOR and not (is_mac and kind == "gemma3"):
        return Resize()
    size = _mapping(base_config.get("vision_config")).get("image_size")
    shrinking = Resize(max_side=_USUAL_SIDE, side="longer" if is_mac else "width", filter="lanczos")
    if isinstance(size, list) and len(size) == 2 and not is_mac:
        return Resize(size=tuple(size), filter="lanczos")
    return replace(shrinking, max_side=size) if isinstance(size, int) and size > 0 else shrinking
