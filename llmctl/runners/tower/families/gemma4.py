"""The tower of Gemma 4, which reads a whole picture in its own proportions, and its "unified" models' embedder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmctl.models import Unsupported
from llmctl.runners.features import ImageFeatures
from llmctl.runners.tower.encoder import Encoder, Inputs, Steps, axial_angles, squares_of, work_of
from llmctl.runners.tower.parts import Block, Bounds, FeedForward, Linear, RowNorm, Table, activation_named, theta_of

# What transformers assumes where a vision_config is silent.
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10_240,
    "use_clipped_linears": False,
    "standardize": False,
}
_UNIFIED_DEFAULTS = _DEFAULTS | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}
_LAYER_NORM_EPS = 1e-5


@dataclass(frozen=True)
class Gemma4Tower:
    """The tower and its projector, which makes a token of the mean of a square of patches."""

    patches: Linear
    positions: Table  # [2, places, width]: the embeddings of columns, and those of rows.
    blocks: tuple[Block, ...]
    theta: float
    square_side: int
    standardising: tuple[Table, ...]  # If there are any: what to subtract from each token, and then to multiply it by.
    projector_norm: RowNorm
    projector: Linear

    def encode(self, encoder: Encoder, inputs: Inputs) -> Steps[ImageFeatures]:
        pixels, places = _without_padding(inputs)
        by_column, by_row = encoder.table(self.positions)

        def positions(rows: slice) -> np.ndarray:
            return by_column[places[rows, 0]].astype(np.float32) + by_row[places[rows, 1]].astype(np.float32)

        x = yield from encoder.embed(self.patches, 2 * (pixels - 0.5), positions)
        rotation = encoder.rotation(axial_angles(places, self.blocks[0].head_size, self.theta))
        for block in self.blocks:
            yield from encoder.block(block, x, rotation)
        across, down = (places[-1] + 1).tolist()
        tokens = squares_of(x.reshape(down, across, -1), self.square_side).mean(1) * self.patches.rows**0.5
        if self.standardising:
            shift, factor = (encoder.ops.upload(encoder.table(table)) for table in self.standardising)
            tokens = (tokens - shift) * factor
        embeddings = encoder.linear(self.projector, encoder.norm(self.projector_norm, tokens))
        return ImageFeatures(encoder.ops.for_decoder(embeddings))


@dataclass(frozen=True)
class UnifiedEmbedder:
    """What stands for a tower in a unified model: each large patch becomes a token, and sees no other."""

    pixel_norm: RowNorm
    patches: Linear
    patch_norm: RowNorm
    positions: Table  # [places, 2, width]: the embeddings of columns, and those of rows.
    position_norm: RowNorm
    projector_norm: RowNorm
    projector: Linear

    def encode(self, encoder: Encoder, inputs: Inputs) -> Steps[ImageFeatures]:
        pixels, places = _without_padding(inputs)
        positions = encoder.table(self.positions)[places, [0, 1]].astype(np.float32).sum(1)
        embeddings = encoder.ops.empty(len(pixels), self.projector.rows)
        work = work_of(self)
        for rows in encoder.chunks(len(pixels), work):
            x = encoder.linear(self.patches, encoder.norm(self.pixel_norm, encoder.ops.upload(pixels[rows])))
            x = encoder.norm(self.patch_norm, x) + encoder.ops.upload(positions[rows])
            x = encoder.norm(self.projector_norm, encoder.norm(self.position_norm, x))
            embeddings[rows] = encoder.linear(self.projector, x)
            yield work * (rows.stop - rows.start)
        return ImageFeatures(encoder.ops.for_decoder(embeddings))


def _without_padding(inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """Returns the patches' pixels, row by row, and each patch's column and row. The processor pads those with -1."""
    places = inputs["image_position_ids"][0]
    is_real = places[:, 0] >= 0
    return inputs["pixel_values"][0, is_real], places[is_real]


def read_unified(config: Mapping[str, Any]) -> UnifiedEmbedder:
    vision = _UNIFIED_DEFAULTS | config["vision_config"]
    values_in_patch = 3 * (vision["patch_size"] * vision["pooling_kernel_size"]) ** 2
    width = vision["mm_embed_dim"]
    text_width = config["text_config"].get("hidden_size", 2304)
    return UnifiedEmbedder(
        pixel_norm=RowNorm("embed_vision.patch_ln1", values_in_patch, _LAYER_NORM_EPS),
        patches=Linear("embed_vision.patch_dense", width, values_in_patch),
        patch_norm=RowNorm("embed_vision.patch_ln2", width, _LAYER_NORM_EPS),
        positions=Table("embed_vision.pos_embedding", (vision["mm_posemb_size"], 2, width)),
        position_norm=RowNorm("embed_vision.pos_norm", width, _LAYER_NORM_EPS),
        projector_norm=RowNorm(None, width, vision["rms_norm_eps"], "rms"),
        projector=Linear("embed_vision.embedding_projection", text_width, width, has_bias=False),
    )


def read_gemma4(config: Mapping[str, Any]) -> Gemma4Tower:
    vision = _DEFAULTS | config["vision_config"]
    if vision["num_key_value_heads"] != vision["num_attention_heads"]:
        raise Unsupported("the vision tower's heads share their keys and values")
    width = vision["hidden_size"]
    text_width = config["text_config"].get("hidden_size", 2304)
    layers = range(vision["num_hidden_layers"])
    standardising = ("std_bias", "std_scale") if vision["standardize"] else ()
    embedder = "vision_tower.patch_embedder"
    return Gemma4Tower(
        patches=Linear(f"{embedder}.input_proj", width, 3 * vision["patch_size"] ** 2, has_bias=False),
        positions=Table(f"{embedder}.position_embedding_table", (2, vision["position_embedding_size"], width)),
        blocks=tuple(_block(f"vision_tower.encoder.layers.{layer}", vision) for layer in layers),
        theta=theta_of(vision, 100),
        square_side=vision["pooling_kernel_size"],
        standardising=tuple(Table(f"vision_tower.{name}", (width,)) for name in standardising),
        projector_norm=RowNorm(None, width, vision["rms_norm_eps"], "rms"),
        projector=Linear("embed_vision.embedding_projection", text_width, width, has_bias=False),
    )


def _block(name: str, vision: Mapping[str, Any]) -> Block:
    width = vision["hidden_size"]
    inner = vision["intermediate_size"]
    heads = vision["num_attention_heads"]
    head_size = vision["head_dim"]

    def bounds(module: str, side: str) -> Bounds | None:
        if not vision["use_clipped_linears"]:
            return None
        return Bounds(Table(f"{name}.{module}.{side}_min", ()), Table(f"{name}.{module}.{side}_max", ()))

    def linear(module: str, rows: int, columns: int) -> Linear:
        return Linear(
            f"{name}.{module}.linear",
            rows,
            columns,
            has_bias=False,
            input_bounds=bounds(module, "input"),
            output_bounds=bounds(module, "output"),
        )

    def norm(module: str | None, size: int = width) -> RowNorm:
        return RowNorm(module and f"{name}.{module}", size, vision["rms_norm_eps"], "rms")

    return Block(
        attention_norm=norm("input_layernorm"),
        qkv=tuple(linear(f"self_attn.{letter}_proj", heads * head_size, width) for letter in "qkv"),
        qkv_norms=(norm("self_attn.q_norm", head_size), norm("self_attn.k_norm", head_size), norm(None, head_size)),
        heads=heads,
        score_scale=1,
        output=linear("self_attn.o_proj", width, heads * head_size),
        after_attention=norm("post_attention_layernorm"),
        mlp_norm=norm("pre_feedforward_layernorm"),
        mlp=FeedForward(
            gate=linear("mlp.gate_proj", inner, width),
            up=linear("mlp.up_proj", inner, width),
            down=linear("mlp.down_proj", width, inner),
            activation=activation_named(vision["hidden_activation"]),
        ),
        after_mlp=norm("post_feedforward_layernorm"),
    )
