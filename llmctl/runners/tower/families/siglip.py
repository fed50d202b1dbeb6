"""The towers of Gemma 3 and SmolVLM. Each is SigLIP, which reads square tiles one by one, with its own projector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmctl.runners.features import ImageFeatures
from llmctl.runners.tower.encoder import Encoder, Inputs, Steps, patches_of, squares_of
from llmctl.runners.tower.operations import Array
from llmctl.runners.tower.parts import Block, FeedForward, Linear, RowNorm, Table, activation_named

# What transformers assumes where a vision_config is silent.
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_SMOLVLM_DEFAULTS = _DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


@dataclass(frozen=True)
class AveragingProjector:
    """Gemma 3's projector, which makes a token of the mean of a square of patches."""

    square_side: int
    norm: RowNorm
    linear: Linear

    def project(self, encoder: Encoder, squares: Array) -> Array:
        return encoder.linear(self.linear, encoder.norm(self.norm, squares.mean(1)))


@dataclass(frozen=True)
class JoiningProjector:
    """SmolVLM's projector, which makes a token of a square of patches laid end to end."""

    square_side: int
    linear: Linear

    def project(self, encoder: Encoder, squares: Array) -> Array:
        return encoder.linear(self.linear, squares.reshape(len(squares), -1))


@dataclass(frozen=True)
class SiglipTower:
    """SigLIP and a projector."""

    patch_size: int
    patches: Linear
    positions: Table
    blocks: tuple[Block, ...]
    last_norm: RowNorm
    projector: AveragingProjector | JoiningProjector

    def encode(self, encoder: Encoder, inputs: Inputs) -> Steps[ImageFeatures]:
        pixels = inputs["pixel_values"]
        tiles = pixels.reshape(-1, *pixels.shape[-3:])
        side = tiles.shape[-1] // self.patch_size  # In patches.
        positions = _positions_of_tile(encoder.table(self.positions), side)
        tokens_in_tile = (side // self.projector.square_side) ** 2
        embeddings = encoder.ops.empty(len(tiles) * tokens_in_tile, self.projector.linear.rows)
        for index, tile in enumerate(tiles):
            x = yield from encoder.embed(self.patches, patches_of(tile, self.patch_size), positions.__getitem__)
            for block in self.blocks:
                yield from encoder.block(block, x)
            grid = encoder.norm(self.last_norm, x).reshape(side, side, -1)
            tokens = self.projector.project(encoder, squares_of(grid, self.projector.square_side))
            embeddings[index * tokens_in_tile : (index + 1) * tokens_in_tile] = tokens
        return ImageFeatures(encoder.ops.for_decoder(embeddings))


def _positions_of_tile(table: np.ndarray, side: int) -> np.ndarray:
    """Returns the position embeddings for a tile of `side` by `side` patches. A small tile skips some."""
    table_side = math.isqrt(len(table))
    places = np.arange(side) * table_side // side
    return table[np.add.outer(places * table_side, places).ravel()].astype(np.float32)


def read_gemma3(config: Mapping[str, Any]) -> SiglipTower:
    vision = _DEFAULTS | config["vision_config"]
    width = vision["hidden_size"]
    text_width = config["text_config"].get("hidden_size", 2304)
    tokens_across = math.isqrt(config.get("mm_tokens_per_image", 256))
    projector = AveragingProjector(
        square_side=vision["image_size"] // vision["patch_size"] // tokens_across,
        norm=RowNorm("multi_modal_projector.mm_soft_emb_norm", width, vision["layer_norm_eps"], "rms", offset=1),
        linear=Linear("multi_modal_projector.mm_input_projection_weight", text_width, width, False, "parameter"),
    )
    return _siglip("vision_tower", vision, projector)


def read_smolvlm(config: Mapping[str, Any]) -> SiglipTower:
    vision = _SMOLVLM_DEFAULTS | config["vision_config"]
    text_width = config["text_config"].get("hidden_size", 4096)
    side = config.get("scale_factor", 2)
    linear = Linear("connector.modality_projection.proj", text_width, vision["hidden_size"] * side**2, has_bias=False)
    return _siglip("vision_model", vision, JoiningProjector(side, linear))


def _siglip(root: str, vision: Mapping[str, Any], projector: AveragingProjector | JoiningProjector) -> SiglipTower:
    width = vision["hidden_size"]
    inner = vision["intermediate_size"]
    eps = vision["layer_norm_eps"]
    patch_size = vision["patch_size"]

    def block(name: str) -> Block:
        return Block(
            attention_norm=RowNorm(f"{name}.layer_norm1", width, eps),
            qkv=tuple(Linear(f"{name}.self_attn.{letter}_proj", width, width) for letter in "qkv"),
            heads=vision["num_attention_heads"],
            output=Linear(f"{name}.self_attn.out_proj", width, width),
            mlp_norm=RowNorm(f"{name}.layer_norm2", width, eps),
            mlp=FeedForward(
                up=Linear(f"{name}.mlp.fc1", inner, width),
                down=Linear(f"{name}.mlp.fc2", width, inner),
                activation=activation_named(vision["hidden_act"]),
            ),
        )

    values_in_patch = vision["num_channels"] * patch_size**2
    patches_in_tile = (vision["image_size"] // patch_size) ** 2
    return SiglipTower(
        patch_size=patch_size,
        patches=Linear(f"{root}.embeddings.patch_embedding", width, values_in_patch, stored_as="convolution"),
        positions=Table(f"{root}.embeddings.position_embedding.weight", (patches_in_tile, width)),
        blocks=tuple(block(f"{root}.encoder.layers.{layer}") for layer in range(vision["num_hidden_layers"])),
        last_norm=RowNorm(f"{root}.post_layernorm", width, eps),
        projector=projector,
    )
