"""llama.cpp's types of projector, by the `model_type` of the models that have them. A family is an entry here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from llmctl.export.gguf.vision import sizes, towers


@dataclass(frozen=True)
class Projector:
    """One of llama.cpp's types of projector, which stands for the whole tower."""

    name: str
    describe: Callable[[Any], towers.DescribedTower]  # Takes the family's own kind of Network.
    sizing: Callable[[sizes.TrainedSize], sizes.Sizing]
    placeholder: str  # What the model's chat template writes for an image.
    padding: str = ""  # What the processor puts on either side of an image, and llama.cpp does not.
    old_ollama_reads: Literal["images", "text", "nothing"] = "images"  # In a release from before `NEW_OLLAMA`.
    limit: str | None = None  # What some builds of llama.cpp compute differently, whatever the file says.


_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN3 = Projector("qwen3vl_merger", towers.describe_qwen3, sizes.by_area, _QWEN_IMAGE)
_QWEN3_5 = replace(_QWEN3, old_ollama_reads="text")
_SMOLVLM = Projector("idefics3", towers.describe_siglip, sizes.in_tiles, "<image>")
_GEMMA4 = Projector(
    "gemma4v",
    towers.describe_gemma4,
    sizes.to_budget,
    "<|image|>",
    old_ollama_reads="text",
    limit="Older builds of llama.cpp compute Gemma 4's images otherwise than transformers, so try a newer one.",
)

PROJECTORS = {
    "qwen2_5_vl": Projector("qwen2.5vl_merger", towers.describe_qwen2_5, sizes.by_area, _QWEN_IMAGE),
    "qwen3_vl": replace(_QWEN3, old_ollama_reads="nothing"),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "gemma3": Projector("gemma3", towers.describe_siglip, sizes.to_square, "<start_of_image>", padding="\n\n"),
    "gemma4": _GEMMA4,
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
}
