"""The towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5, which read a whole picture at its own size.

The processor orders the patches so that those of one token, a square of `merge` by `merge`, follow each other.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from llmctl.runners.features import ImageFeatures
from llmctl.runners.tower.encoder import Encoder, Inputs, Steps, axial_angles, work_of
from llmctl.runners.tower.operations import Array
from llmctl.runners.tower.parts import Block, FeedForward, Linear, RowNorm, Table, activation_named, theta_of

_EPS = 1e-6
# What transformers assumes where a vision_config is silent.
_SHARED_DEFAULTS = {"num_heads": 16, "in_channels": 3, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN2_5_DEFAULTS = _SHARED_DEFAULTS | {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "out_hidden_size": 3584,
    "hidden_act": "silu",
    "patch_size": 14,
    "window_size": 112,
    "fullatt_block_indexes": (7, 15, 23, 31),
}
_QWEN3_DEFAULTS = _SHARED_DEFAULTS | {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "out_hidden_size": 3584,
    "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": (8, 16, 24),
}


@dataclass(frozen=True)
class Merger:
    """Joins the patches of each token, and projects them to the decoder's width."""

    norm: RowNorm  # It takes either each patch, or all of a token's together.
    mlp: FeedForward

    def merge(self, encoder: Encoder, x: Array) -> Steps[Array]:
        joined = x.reshape(-1, self.mlp.up.columns)
        merged = encoder.ops.empty(len(joined), self.mlp.down.rows)
        work = work_of(self.mlp)
        for rows in encoder.chunks(len(joined), work):
            merged[rows] = encoder.feed_forward(self.mlp, encoder.norm(self.norm, joined[rows]))
            yield work * (rows.stop - rows.start)
        return encoder.ops.for_decoder(merged)


@dataclass(frozen=True)
class Qwen3Tower:
    """The tower of Qwen3-VL and Qwen3.5. It stretches a square table of positions over the picture."""

    patches: Linear
    positions: Table
    blocks: tuple[Block, ...]
    merger: Merger
    deepstack_layers: tuple[int, ...]  # The blocks whose results also go to the decoder, each through its own merger.
    deepstack_mergers: tuple[Merger, ...]
    merge: int
    theta: float

    def encode(self, encoder: Encoder, inputs: Inputs) -> Steps[ImageFeatures]:
        places = _patch_places(inputs, self.merge)
        rotation = encoder.rotation(_angles(places, self.blocks[0].head_size, self.theta))
        positions = partial(_interpolate, encoder.table(self.positions).astype(np.float32), places)
        x = yield from encoder.embed(self.patches, inputs["pixel_values"], positions)
        mergers = dict(zip(self.deepstack_layers, self.deepstack_mergers, strict=True))
        deepstack = []
        for layer, block in enumerate(self.blocks):
            yield from encoder.block(block, x, rotation)
            if layer in mergers:
                deepstack.append((yield from mergers[layer].merge(encoder, x)))
        embeddings = yield from self.merger.merge(encoder, x)
        return ImageFeatures(embeddings, tuple(deepstack))


@dataclass(frozen=True)
class WindowedTower:
    """The tower of Qwen2.5-VL. In most of its blocks a patch sees only the square window that it lies in."""

    patches: Linear
    blocks: tuple[Block, ...]
    merger: Merger
    full_layers: tuple[int, ...]  # The blocks that have no windows.
    window_side: int  # In patches.
    merge: int
    theta: float

    def encode(self, encoder: Encoder, inputs: Inputs) -> Steps[ImageFeatures]:
        places = _patch_places(inputs, self.merge)
        # The patches are sorted by window. A token's patches lie in one window, and so they stay together.
        window_rows, window_columns = (places // self.window_side).T
        window_of_patch = window_rows * (window_columns.max() + 1) + window_columns
        order = np.argsort(window_of_patch, kind="stable")
        ends = np.cumsum(np.bincount(window_of_patch)).tolist()
        windows = [slice(start, end) for start, end in pairwise([0, *ends])]
        rotation = encoder.rotation(_angles(places[order], self.blocks[0].head_size, self.theta))
        x = yield from encoder.embed(self.patches, inputs["pixel_values"][order])
        for layer, block in enumerate(self.blocks):
            yield from encoder.block(block, x, rotation, () if layer in self.full_layers else windows)
        merged = yield from self.merger.merge(encoder, x)
        first_patches = order[:: self.merge**2]
        return ImageFeatures(merged[np.argsort(first_patches)])


def _patch_places(inputs: Inputs, merge: int) -> np.ndarray:
    """Returns the row and the column of each patch, in the processor's order."""
    _, height, width = inputs["image_grid_thw"][0].tolist()
    by_token = np.indices((height, width)).reshape(2, height // merge, merge, width // merge, merge)
    return by_token.swapaxes(2, 3).reshape(2, -1).T


def _angles(places: np.ndarray, head_size: int, theta: float) -> np.ndarray:
    """Returns RoPE's angles for a head that is one section: first those of the row, and then those of the column."""
    return axial_angles(places, head_size, theta).reshape(len(places), 1, -1)


def _interpolate(table: np.ndarray, places: np.ndarray, rows: slice) -> np.ndarray:
    """Returns some patches' position embeddings, read bilinearly from a table whose corners lie on the picture's."""
    side = math.isqrt(len(table))
    square = table[: side * side].reshape(side, side, -1)
    last_place = np.maximum(places[-1], 1).astype(np.float32)
    exact = places[rows].astype(np.float32) * (side - 1) / last_place
    before = exact.astype(np.intp)
    top, left = before.T
    bottom, right = np.minimum(before + 1, side - 1).T
    down, across = (exact - np.floor(exact)).T[..., None]
    upper = square[top, left] * (1 - across) + square[top, right] * across
    lower = square[bottom, left] * (1 - across) + square[bottom, right] * across
    return upper * (1 - down) + lower * down


def read_qwen2_5_vl(config: Mapping[str, Any]) -> WindowedTower:
    vision = _QWEN2_5_DEFAULTS | config["vision_config"]
    width = vision["hidden_size"]
    inner = vision["intermediate_size"]
    merge = vision["spatial_merge_size"]

    def block(name: str) -> Block:
        mlp = FeedForward(
            gate=Linear(f"{name}.mlp.gate_proj", inner, width),
            up=Linear(f"{name}.mlp.up_proj", inner, width),
            down=Linear(f"{name}.mlp.down_proj", width, inner),
            activation=activation_named(vision["hidden_act"]),
        )
        norms = [RowNorm(f"{name}.{norm}", width, _EPS, "rms") for norm in ("norm1", "norm2")]
        return _block(name, vision, norms, mlp)

    merger_norm = RowNorm("vision_tower.merger.ln_q", width, _EPS, "rms")
    return WindowedTower(
        patches=_patch_embedding(vision, has_bias=False),
        blocks=tuple(block(f"vision_tower.blocks.{layer}") for layer in range(vision["depth"])),
        merger=Merger(merger_norm, _merger_mlp("vision_tower.merger.mlp.0", "vision_tower.merger.mlp.2", vision)),
        full_layers=tuple(vision["fullatt_block_indexes"]),
        window_side=vision["window_size"] // merge // vision["patch_size"] * merge,
        merge=merge,
        theta=theta_of(vision, 10_000),
    )


def read_qwen3_5(config: Mapping[str, Any]) -> Qwen3Tower:
    return read_qwen3_vl({"vision_config": config["vision_config"] | {"deepstack_visual_indexes": ()}})


def read_qwen3_vl(config: Mapping[str, Any]) -> Qwen3Tower:
    vision = _QWEN3_DEFAULTS | config["vision_config"]
    width = vision["hidden_size"]
    inner = vision["intermediate_size"]
    merge = vision["spatial_merge_size"]

    def block(name: str) -> Block:
        mlp = FeedForward(
            up=Linear(f"{name}.mlp.linear_fc1", inner, width),
            down=Linear(f"{name}.mlp.linear_fc2", width, inner),
            activation=activation_named(vision["hidden_act"]),
        )
        return _block(name, vision, [RowNorm(f"{name}.{norm}", width, _EPS) for norm in ("norm1", "norm2")], mlp)

    def merger(name: str, norm_size: int) -> Merger:
        mlp = _merger_mlp(f"{name}.linear_fc1", f"{name}.linear_fc2", vision)
        return Merger(RowNorm(f"{name}.norm", norm_size, _EPS), mlp)

    deepstack_layers = tuple(vision["deepstack_visual_indexes"])
    deepstack_names = [f"vision_tower.deepstack_merger_list.{index}" for index in range(len(deepstack_layers))]
    return Qwen3Tower(
        patches=_patch_embedding(vision, has_bias=True),
        positions=Table("vision_tower.pos_embed.weight", (vision["num_position_embeddings"], width)),
        blocks=tuple(block(f"vision_tower.blocks.{layer}") for layer in range(vision["depth"])),
        merger=merger("vision_tower.merger", width),
        deepstack_layers=deepstack_layers,
        deepstack_mergers=tuple(merger(name, width * merge**2) for name in deepstack_names),
        merge=merge,
        theta=theta_of(vision, 10_000),
    )


def _block(name: str, vision: Mapping[str, Any], norms: list[RowNorm], mlp: FeedForward) -> Block:
    width = vision["hidden_size"]
    return Block(
        attention_norm=norms[0],
        qkv=(Linear(f"{name}.attn.qkv", 3 * width, width),),
        heads=vision["num_heads"],
        output=Linear(f"{name}.attn.proj", width, width),
        mlp_norm=norms[1],
        mlp=mlp,
    )


def _patch_embedding(vision: Mapping[str, Any], *, has_bias: bool) -> Linear:
    values_in_patch = vision["in_channels"] * vision["temporal_patch_size"] * vision["patch_size"] ** 2
    return Linear("vision_tower.patch_embed.proj", vision["hidden_size"], values_in_patch, has_bias, "convolution")


def _merger_mlp(first: str, second: str, vision: Mapping[str, Any]) -> FeedForward:
    joined = vision["hidden_size"] * vision["spatial_merge_size"] ** 2
    return FeedForward(Linear(first, joined, joined), Linear(second, vision["out_hidden_size"], joined), "exact_gelu")
