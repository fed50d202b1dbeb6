"""The towers that llmctl runs itself, by the `model_type` of the whole model."""

from collections.abc import Callable, Mapping
from typing import Any

from llmctl.models import Unsupported
from llmctl.runners.tower.encoder import Network
from llmctl.runners.tower.families import gemma4, pixtral, qwen, siglip

_READERS: dict[str, Callable[[Mapping[str, Any]], Network]] = {
    "gemma3": siglip.read_gemma3,
    "gemma4": gemma4.read_gemma4,
    "gemma4_unified": gemma4.read_unified,
    "mistral3": pixtral.read_mistral3,
    "idefics3": siglip.read_smolvlm,
    "smolvlm": siglip.read_smolvlm,
    "qwen2_5_vl": qwen.read_qwen2_5_vl,
    "qwen3_vl": qwen.read_qwen3_vl,
    "qwen3_vl_moe": qwen.read_qwen3_vl,
    "qwen3_5": qwen.read_qwen3_5,
    "qwen3_5_moe": qwen.read_qwen3_5,
}


def read_network(config: Mapping[str, Any]) -> Network:
    """Returns the tower that a model's config.json describes. Raises Unsupported if llmctl cannot run it."""
    kind = str(config.get("model_type"))
    if kind not in _READERS or not config.get("vision_config"):
        raise Unsupported(f"it does not know the vision tower of a {kind} model")
    try:
        return _READERS[kind](config)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise Unsupported(f"it cannot read the vision_config of this {kind} model") from error
