"""Describes each kind of tower to llama.cpp: the names of its tensors, and its metadata.

llama.cpp has much of each tower built in. Whatever it would compute differently is refused.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from llmctl.export.gguf.kinds import Metadata
from llmctl.export.gguf.vision.layout import TowerPlace, block_places, linear_places, norm_places, patch_places
from llmctl.models import Unsupported
from llmctl.runners.tower.families.gemma4 import Gemma4Tower
from llmctl.runners.tower.families.qwen import Merger, Qwen3Tower, WindowedTower
from llmctl.runners.tower.families.siglip import AveragingProjector, SiglipTower
from llmctl.runners.tower.parts import Block, Linear

_CHANNELS = 3
_QWEN_FRAMES = 2  # Qwen's patches reach through two frames of a video, and a picture fills both.
_QWEN_MERGE = 2
_QWEN_THETA = 10_000
_QWEN_WINDOW_PIXELS = 112
_GEMMA4_THETA = 100
_UNUSED_IMAGE_PATCHES = 48  # The file must give an image size, even for a tower that reads any.


@dataclass(frozen=True)
class DescribedTower:
    """A tower in llama.cpp's terms."""

    metadata: Metadata
    places: list[TowerPlace]
    token_side: int  # One token stands for a square of pixels with this side.
    image_side: int  # The side of the squares that the tower reads, if it reads only those.
    model_metadata: Metadata = field(default_factory=dict)  # For the language model's file, as `Described.metadata`.


def describe_siglip(tower: SiglipTower) -> DescribedTower:
    projector = tower.projector
    _refuse({"an MLP as wide as the tower": _has_square_mlp(tower.blocks)})
    side = tower.patch_size
    places = [
        *patch_places(tower.patches, [lambda values: values.reshape(-1, _CHANNELS, side, side)]),
        TowerPlace("v.position_embd.weight", tower.positions.key),
        *block_places(tower.blocks),
        *norm_places("v.post_ln", tower.last_norm),
    ]
    if isinstance(projector, AveragingProjector):
        places += norm_places("mm.soft_emb_norm", projector.norm)
        places += linear_places("mm.input_projection", projector.linear)
    else:
        places += linear_places("mm.model.fc", projector.linear)
    image_side = math.isqrt(tower.positions.shape[0]) * side
    metadata = _shared_metadata(tower.blocks, projector.linear, side, image_side)
    metadata["clip.vision.projector.scale_factor"] = projector.square_side
    return DescribedTower(metadata, places, side * projector.square_side, image_side)


def describe_gemma4(tower: Gemma4Tower) -> DescribedTower:
    _refuse({"this rope_theta": tower.theta != _GEMMA4_THETA})
    side = math.isqrt(tower.patches.columns // _CHANNELS)

    def kernel(values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, side, side, _CHANNELS).transpose(0, 3, 1, 2)

    standardising = zip(("v.std_bias", "v.std_scale"), tower.standardising, strict=False)
    places = [
        *patch_places(tower.patches, [kernel]),
        TowerPlace("v.position_embd.weight", tower.positions.key),
        *block_places(tower.blocks),
        *(TowerPlace(name, table.key) for name, table in standardising),
        *linear_places("mm.input_projection", tower.projector),
    ]
    image_side = _UNUSED_IMAGE_PATCHES * side
    metadata = _shared_metadata(tower.blocks, tower.projector, side, image_side)
    metadata["clip.vision.projector.scale_factor"] = tower.square_side
    return DescribedTower(metadata, places, side * tower.square_side, image_side)


def describe_qwen2_5(tower: WindowedTower) -> DescribedTower:
    depth = len(tower.blocks)
    period = min(tower.full_layers, default=depth) + 1  # Every so many blocks, one has no windows.
    lacks = {
        "this order of windowed blocks": sorted(tower.full_layers) != list(range(period - 1, depth, period)),
        "windows of this size": tower.window_side != _QWEN_WINDOW_PIXELS // _qwen_patch_side(tower),
        "an MLP as wide as the tower": _has_square_mlp(tower.blocks),
    }
    _refuse(lacks)
    return _describe_qwen(tower, list(block_places(tower.blocks)), {"clip.vision.n_wa_pattern": period})


def describe_qwen3(tower: Qwen3Tower) -> DescribedTower:
    places = [
        TowerPlace("v.position_embd.weight", tower.positions.key),
        *block_places(tower.blocks, keeps_qkv_fused=True),
    ]
    for layer, merger in zip(tower.deepstack_layers, tower.deepstack_mergers, strict=True):
        places += _merger_places(merger, *(f"v.deepstack.{layer}.{part}" for part in ("norm", "fc1", "fc2")))
    is_deepstack = [layer in tower.deepstack_layers for layer in range(len(tower.blocks))]
    described = _describe_qwen(tower, places, {"clip.vision.is_deepstack_layers": is_deepstack})
    if not tower.deepstack_layers:
        return described
    return replace(described, model_metadata={"n_deepstack_layers": len(tower.deepstack_layers)})


def _describe_qwen(tower: WindowedTower | Qwen3Tower, places: list[TowerPlace], metadata: Metadata) -> DescribedTower:
    """Describes one of Qwen's towers, given the tensors and the metadata in which the two kinds differ."""
    side = _qwen_patch_side(tower)
    lacks = {
        "this rope_theta": tower.theta != _QWEN_THETA,
        "this spatial_merge_size": tower.merge != _QWEN_MERGE,
        "this temporal_patch_size": tower.patches.columns != _CHANNELS * _QWEN_FRAMES * side**2,
    }
    _refuse(lacks)

    def kernel(frame: int, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, _CHANNELS, _QWEN_FRAMES, side, side)[:, :, frame]

    patches = patch_places(tower.patches, [partial(kernel, frame) for frame in range(_QWEN_FRAMES)])
    places = [*patches, *places, *_merger_places(tower.merger, "v.post_ln", "mm.0", "mm.2")]
    image_side = _UNUSED_IMAGE_PATCHES * side
    metadata = _shared_metadata(tower.blocks, tower.merger.mlp.down, side, image_side) | metadata
    metadata["clip.vision.spatial_merge_size"] = tower.merge
    return DescribedTower(metadata, places, side * tower.merge, image_side)


def _qwen_patch_side(tower: WindowedTower | Qwen3Tower) -> int:
    return math.isqrt(tower.patches.columns // (_CHANNELS * _QWEN_FRAMES))


def _merger_places(merger: Merger, norm_name: str, up_name: str, down_name: str) -> Iterator[TowerPlace]:
    yield from norm_places(norm_name, merger.norm)
    yield from linear_places(up_name, merger.mlp.up)
    yield from linear_places(down_name, merger.mlp.down)


def _shared_metadata(blocks: Sequence[Block], last: Linear, patch_side: int, image_side: int) -> Metadata:
    """Returns the metadata that every tower has. `last` is the layer whose result goes to the language model."""
    block = blocks[0]
    _refuse({"heads of this size": block.width != block.output.rows})
    return {
        "clip.has_vision_encoder": True,
        "clip.use_silu" if block.mlp.activation == "silu" else "clip.use_gelu": True,
        "clip.vision.projection_dim": last.rows,
        "clip.vision.image_size": image_side,
        "clip.vision.patch_size": patch_side,
        "clip.vision.embedding_length": block.width,
        "clip.vision.feed_forward_length": block.mlp.up.rows,
        "clip.vision.block_count": len(blocks),
        "clip.vision.attention.head_count": block.heads,
        "clip.vision.attention.layer_norm_epsilon": float(block.attention_norm.eps),
    }


def _has_square_mlp(blocks: Sequence[Block]) -> bool:
    """Returns whether llama.cpp would swap the MLP's layers, as it does for old files that misnamed them."""
    down = blocks[0].mlp.down
    return down.rows == down.columns


def _refuse(lacks: dict[str, bool]) -> None:
    if lacking := [feature for feature, is_lacking in lacks.items() if is_lacking]:
        raise Unsupported(f"llama.cpp's tower cannot have {' or '.join(lacking)}")
