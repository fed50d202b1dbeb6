"""The tower of Mistral 3, Pixtral, which reads a whole picture at its own size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmctl.models import Unsupported
from llmctl.runners.features import ImageFeatures
from llmctl.runners.tower.encoder import Encoder, Inputs, Steps, patches_of, squares_of, work_of
from llmctl.runners.tower.parts import Block, FeedForward, Linear, RowNorm, activation_named, theta_of

_EPS = 1e-5
# What transformers assumes where a vision_config is silent.
_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_channels": 3,
    "patch_size": 16,
    "hidden_act": "gelu",
}


@dataclass(frozen=True)
class PixtralTower:
    """The tower and its projector, which makes a token of a square of patches."""

    patch_size: int
    patches: Linear
    first_norm: RowNorm
    blocks: tuple[Block, ...]
    theta: float
    last_norm: RowNorm
    square_side: int
    merging: Linear
    projector: FeedForward

    def encode(self, encoder: Encoder, inputs: Inputs) -> Steps[ImageFeatures]:
        height, width = inputs["image_sizes"][0].tolist()
        pixels = inputs["pixel_values"][0, :, :height, :width]
        down = height // self.patch_size
        across = width // self.patch_size
        rotation = encoder.rotation(self._angles(down, across))
        embedded = yield from encoder.embed(self.patches, patches_of(pixels, self.patch_size))
        x = encoder.norm(self.first_norm, embedded)
        for block in self.blocks:
            yield from encoder.block(block, x, rotation)
        squares = squares_of(encoder.norm(self.last_norm, x).reshape(down, across, -1), self.square_side)
        joined = squares.swapaxes(1, 2).reshape(len(squares), -1)  # The patches' first values come first.
        embeddings = encoder.ops.empty(len(joined), self.projector.down.rows)
        work = work_of((self.merging, self.projector))
        for rows in encoder.chunks(len(joined), work):
            embeddings[rows] = encoder.feed_forward(self.projector, encoder.linear(self.merging, joined[rows]))
            yield work * (rows.stop - rows.start)
        return ImageFeatures(encoder.ops.for_decoder(embeddings))

    def _angles(self, down: int, across: int) -> np.ndarray:
        """Returns RoPE's angles. A patch's row takes every second frequency, and its column takes the others."""
        head_size = self.blocks[0].head_size
        frequencies = 1 / np.float32(self.theta) ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)
        rows, columns = np.indices((down, across), np.float32).reshape(2, -1, 1, 1)
        return np.concatenate([rows * frequencies[::2], columns * frequencies[1::2]], axis=-1)


def read_mistral3(config: Mapping[str, Any]) -> PixtralTower:
    vision = _DEFAULTS | config["vision_config"]
    if vision.get("model_type", "pixtral") != "pixtral" or config.get("vision_feature_layer", -1) != -1:
        raise Unsupported("the projector does not read the last layer of a Pixtral tower")
    width = vision["hidden_size"]
    inner = vision["intermediate_size"]
    patch_size = vision["patch_size"]
    text = config["text_config"]
    text_width = text.get("hidden_size", 4096)
    side = config.get("spatial_merge_size", 2)
    has_bias = config.get("multimodal_projector_bias", False)

    def block(name: str) -> Block:
        return Block(
            attention_norm=RowNorm(f"{name}.attention_norm", width, _EPS, "rms"),
            qkv=tuple(Linear(f"{name}.attention.{letter}_proj", width, width, has_bias=False) for letter in "qkv"),
            heads=vision["num_attention_heads"],
            output=Linear(f"{name}.attention.o_proj", width, width, has_bias=False),
            mlp_norm=RowNorm(f"{name}.ffn_norm", width, _EPS, "rms"),
            mlp=FeedForward(
                gate=Linear(f"{name}.feed_forward.gate_proj", inner, width, has_bias=False),
                up=Linear(f"{name}.feed_forward.up_proj", inner, width, has_bias=False),
                down=Linear(f"{name}.feed_forward.down_proj", width, inner, has_bias=False),
                activation=activation_named(vision["hidden_act"]),
            ),
        )

    return PixtralTower(
        patch_size=patch_size,
        patches=Linear("vision_tower.patch_conv", width, vision["num_channels"] * patch_size**2, False, "convolution"),
        first_norm=RowNorm("vision_tower.ln_pre", width, _EPS, "rms"),
        blocks=tuple(block(f"vision_tower.transformer.layers.{layer}") for layer in range(vision["num_hidden_layers"])),
        theta=theta_of(vision, 10_000),
        last_norm=RowNorm("multi_modal_projector.norm", width, text.get("rms_norm_eps", 1e-6), "rms"),
        square_side=side,
        merging=Linear("multi_modal_projector.patch_merger.merging_layer", width, width * side**2, has_bias=False),
        projector=FeedForward(
            up=Linear("multi_modal_projector.linear_1", text_width, width, has_bias),
            down=Linear("multi_modal_projector.linear_2", text_width, text_width, has_bias),
            activation=activation_named(config.get("projector_hidden_act", "gelu")),
        ),
    )
