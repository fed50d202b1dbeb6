"""Reads the marks that Unsloth leaves in adapter_config.json, and knows how its experts and images differ."""

from collections.abc import Mapping
from typing import Any

from llmctl.adapters import experts
from llmctl.adapters.trainers.common import Config, Trainer, Values, quantised_by
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.precision import Precision
from llmctl.core.training import Resize, TrainingRecord
from llmctl.files.tensors import Tensor

NAME = "Unsloth"
TRAINER = Trainer(name=NAME, card_tag="unsloth")  # Unsloth is run from a script, and has no config file.

_METHOD = "unsloth_training_method"  # Unsloth Studio adds this to the config.
_LAYOUT = "lora_B_layout"
_LAYOUT_BY_WEIGHT = "unsloth_fused_expert_lora"
MARKS = (_METHOD, _LAYOUT, _LAYOUT_BY_WEIGHT)  # Settings of its own, which peft does not know.
_MAC_MARKS = ("unsloth_mlx_lora_module_paths", "requires_unsloth_mlx_runtime_quantization")

_GROUPED = "grouped_by_expert"  # Each expert's columns of B lie together.
_PEFTS_LAYOUT = "rank_major"
# The families whose experts Unsloth ran with its own code, and so in its own layout, before it recorded layouts.
_ONCE_GROUPED = {
    *("qwen3_moe", "qwen3_next", "qwen3_vl_moe", "qwen3_5_moe", "gemma4", "gpt_oss", "mixtral", "lfm2_moe"),
    *("glm4_moe", "glm4_moe_lite", "deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe"),
}

_USUAL_SIDE = 512  # The side that an image is shrunk to, where the tower's config names no size.
# Their processors give every image the same number of tokens, so the collator leaves the sizing to them.
_SIZED_BY_PROCESSOR = ("gemma3", "gemma3n", "gemma4", "gemma4_unified", "paligemma")


def read_marks(config: Config) -> TrainingRecord:
    """Returns what adapter_config.json says of the training, or nothing if it has no mark of Unsloth's."""
    if is_from_a_mac(config.values):
        return _read_mac_marks(config)
    method = config.get(_METHOD)
    has_mark = any(map(config.get, MARKS)) or config.get("revision") == "unsloth"
    if not has_mark and not _has_auto_mapping_mark(config.values):
        return TrainingRecord()
    if method not in ("qlora", "lora"):
        return TrainingRecord(trainer=config.fact(NAME))
    precision = Precision(quant="nf4" if method == "qlora" else "none")
    return TrainingRecord(trainer=config.fact(NAME), precision=config.fact(precision))


def is_from_a_mac(recorded: Values) -> bool:
    """Returns whether Unsloth's MLX trainer wrote this adapter_config.json. The tensors are then in mlx-lm's form."""
    return "lora_parameters" in recorded and any(name in recorded for name in _MAC_MARKS)


def _read_mac_marks(config: Config) -> TrainingRecord:
    """Returns what the adapter_config.json of Unsloth's MLX trainer says: the base's revision and its precision.

    If MLX had quantised the base, the record has a warning in place of the precision.
    """
    record = TrainingRecord(trainer=config.fact(NAME), revision=config.text_fact("base_model_revision"))
    is_quantised = bool(config.get("base_resolved_quantization_map"))
    return record.over(quantised_by("MLX" if is_quantised else None, Precision(), config))


def _has_auto_mapping_mark(recorded: Values) -> bool:
    """Returns whether an adapter_config.json has the "unsloth_fixed" mark that Unsloth puts under auto_mapping."""
    return bool(_dict_or_empty(recorded.get("auto_mapping")).get("unsloth_fixed"))


def _dict_or_empty(value: Any) -> Values:
    """Returns a config's value if it is a dict, and an empty dict for a missing or malformed one."""
    return value if isinstance(value, dict) else {}


def in_pefts_layout(
    recorded: Values, config: Values, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[Problem]]:
    """Returns the tensors with each LoRA on stacked experts reordered from Unsloth's layout to peft's.

    `recorded` is adapter_config.json as it was saved, with Unsloth's marks. There is a note if the layout had to be
    inferred. Raises LlmctlError for a layout that llmctl does not know.
    """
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
    """Returns the layout that Unsloth recorded for one weight of the experts, or for all of them, or else None.

    The marks are also kept in auto_mapping, since peft drops settings that it does not know when it saves again.
    """
    for marks in (recorded, _dict_or_empty(recorded.get("auto_mapping"))):
        marks_by_weight = _dict_or_empty(_dict_or_empty(marks.get(_LAYOUT_BY_WEIGHT)).get("parameters"))
        weight_layout = _dict_or_empty(marks_by_weight.get(weight)).get(_LAYOUT)
        if layout := weight_layout or marks.get(_LAYOUT):
            return layout
    return None


def _was_grouped(recorded: Values) -> bool:
    """Returns whether an adapter that records no layout has Unsloth's older one, with each expert's columns together.

    It has if Unsloth saved it, and the model is of a family whose experts Unsloth ran itself, or of no recorded family.
    """
    if not _has_auto_mapping_mark(recorded):
        return False
    # The module of the model's class: transformers.models.mixtral.modeling_mixtral, or Unsloth's compiled copy.
    module = str(recorded["auto_mapping"].get("parent_library") or "").rpartition(".")[2]
    family = module.removeprefix("modeling_").removeprefix("unsloth_compiled_module_")
    return not family or family in _ONCE_GROUPED


def default_resize(base_config: Values, *, is_mac: bool) -> Resize:
    """Returns what Unsloth's collator does to an image for this base, where the script leaves `resize` alone."""
    model_type = base_config.get("model_type")
    if model_type in _SIZED_BY_PROCESSOR and not (is_mac and model_type == "gemma3"):
        return Resize()
    tower_size = _dict_or_empty(base_config.get("vision_config")).get("image_size")
    if isinstance(tower_size, list) and len(tower_size) == 2 and not is_mac:
        return Resize(size=tuple(tower_size), filter="lanczos")
    max_side = tower_size if isinstance(tower_size, int) and tower_size > 0 else _USUAL_SIDE
    return Resize(max_side=max_side, side="longer" if is_mac else "width", filter="lanczos")
