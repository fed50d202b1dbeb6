"""Spreads a model's layers over several cards.

transformers' own `device_map="auto"` refuses models that fit: it gives cards of any size equal parts, takes a tenth off
each for bitsandbytes, and keeps room on the first for a layer that would be offloaded.
"""

import bisect
import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers.integrations.accelerate import infer_auto_device_map
from transformers.quantizers.auto import get_hf_quantizer

# transformers keeps the room for offloading on the card with the lowest number. This one has no memory, so it gets
# no layer, and the real cards lose nothing.
_EMPTY_CARD = -1


def spread_over_cards(
    model_class: Any, config: Any, dtype: torch.dtype, quantisation: Any, free_bytes: Mapping[int, int]
) -> dict[str, int] | None:
    """Returns the card of each module, or None if the weights do not fit.

    The weights take the same share of every card's free memory, since each card also holds the KV cache and the
    activations of its own layers.
    """
    quantizer, config, _ = get_hf_quantizer(copy.deepcopy(config), quantisation, None, True, {})
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=dtype)
        if quantizer:
            quantizer.preprocess_model(model, dtype=dtype, device_map=None, checkpoint_files=None)

    def map_within(percent: int) -> dict[str, Any]:
        room = {card: free * percent // 100 for card, free in free_bytes.items()} | {_EMPTY_CARD: 0}
        return dict(infer_auto_device_map(model, room, model._no_split_modules, hf_quantizer=quantizer))

    def fits(percent: int) -> bool:
        return "disk" not in map_within(percent).values()

    if not fits(100):
        return None
    return map_within(bisect.bisect_left(range(100), True, key=fits))
