"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

# "dynamic" is left out: its frequencies change as a sequence grows.
KINDS = ("default", "linear", "llama3", "yarn", "proportional", "longrope")


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotation of a head's first `size` values, which pairs each of their first half with one of the second."""

    frequencies: np.ndarray
    scale: float = 1.0
    kind: str = "default"
    long_after: int = 0  # With LongRoPE, a longer sequence has the long frequencies from its first token on.
    long_frequencies: np.ndarray | None = None
    query_growth: float = 0  # Queries are multiplied by 1 + growth * log(1 + position // growth_period).
    growth_period: int = 1
    axes: np.ndarray | None = None  # If positions have a time, a height and a width: the axis that each pair goes by.
    fields: dict[str, Any] = field(default_factory=dict, repr=False)  # The config's values, for exports to write.

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)

    @property
    def rotates(self) -> bool:
        """Whether any pair turns. A layer without RoPE has a Rope whose frequencies are all 0."""
        return bool(self.frequencies.any())

    def table(self, positions: np.ndarray, is_long: np.ndarray | bool = False) -> np.ndarray:
        """Returns [tokens, size]: cosines, then sines. The angles are rounded to fp32, as they were in training.

        `positions` is [tokens], or [3, tokens] for a Rope with `axes`.
        """
        frequencies = self.frequencies
        if self.long_frequencies is not None:
            frequencies = np.where(np.reshape(is_long, (-1, 1)), self.long_frequencies, frequencies)
        by_pair = positions[:, None] if positions.ndim == 1 else positions[self.axes].T
        angles = np.ascontiguousarray(by_pair, np.float32) * frequencies.astype(np.float32)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.float32(self.scale)

    def query_scales(self, positions: np.ndarray) -> np.ndarray:
        return (1 + self.query_growth * np.log1p(positions // self.growth_period)).astype(np.float32)


def written_rope(config: Mapping[str, Any]) -> Any:
    """Returns the RoPE parameters that a config holds. As in transformers, the older name wins if it has both."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def rope_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config's `rope_parameters`, with the gaps filled from the older top-level fields and the defaults."""
    given = written_rope(config)
    fallbacks = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000),
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
    }
    return fallbacks | given


def read_rope(config: dict[str, Any], head_size: int, given: dict[str, Any] | None = None) -> Rope:
    """Returns the Rope that a config describes. A kind that is not in KINDS is left unscaled.

    `given` stands in for the config's own `rope_fields`.
    """
    given = given or rope_fields(config)
    kind = given["rope_type"]
    theta = float(given["rope_theta"])
    rotated_share = given.get("partial_rotary_factor", 1)
    size = head_size if kind == "proportional" else int(head_size * rotated_share)
    differs_by_layer_type = any(isinstance(value, dict) for value in given.values())
    if size % 2 or not 0 < size <= head_size or differs_by_layer_type:
        raise ValueError("rope_parameters")
    plain = plain_frequencies(theta, size)
    context = config["max_position_embeddings"]
    trained_context = config.get("original_max_position_embeddings")
    if not trained_context:
        trained_context = given.get("original_max_position_embeddings", context)
    factor = given.get("factor") or context / trained_context
    rope = Rope(plain)
    if kind == "linear":
        rope = Rope(plain / given["factor"])
    elif kind == "proportional":  # The slower pairs do not rotate at all.
        rotates = np.arange(len(plain)) < rotated_share * size // 2
        rope = Rope(np.where(rotates, plain / given.get("factor", 1), 0))
    elif kind == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        rotations = trained_context * plain / (2 * math.pi)  # Of each pair, over the trained context.
        rope = Rope(_stretch(plain, given["factor"], 1 - (rotations - low) / (high - low)))
    elif kind == "yarn":  # Its factor may be null, but not missing.
        rope = _yarn(plain, theta, trained_context, given["factor"] or factor, given)
    elif kind == "longrope":
        rope = _longrope(plain, trained_context, factor, given)
    derived = {"original_max_position_embeddings": trained_context, "factor": factor}
    return replace(rope, kind=kind, axes=_axes(given, len(plain)), fields=given | derived)


def _axes(given: dict[str, Any], pairs: int) -> np.ndarray | None:
    """Returns the axis that each pair goes by: 0 for time, 1 for height, 2 for width. None if there is just one axis.

    The axes have a section of the pairs each, or take turns for as long as height and width have pairs left.
    """
    sections = given.get("mrope_section")
    if not sections:
        return None
    if not given.get("mrope_interleaved"):
        if sum(sections) != pairs:
            raise ValueError("mrope_section")
        return np.repeat(np.arange(len(sections)) % 3, sections)
    axes = np.zeros(pairs, np.int64)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


def plain_frequencies(theta: float, size: int) -> np.ndarray:
    return theta ** -(np.arange(0, size, 2) / size)


def _longrope(plain: np.ndarray, trained_context: int, factor: float, given: dict[str, Any]) -> Rope:
    scale = given.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained_context))
    short, long = (plain / np.array(given[name], float) for name in ("short_factor", "long_factor"))
    return Rope(short, scale, long_after=int(trained_context), long_frequencies=long)


def _stretch(frequencies: np.ndarray, factor: float, share: np.ndarray) -> np.ndarray:
    """Moves each frequency its `share` of the way, from 0 to 1, towards frequency / factor."""
    share = np.clip(share, 0, 1)
    return frequencies * (1 - share + share / factor)


def _yarn(plain: np.ndarray, theta: float, trained_context: int, factor: float, given: dict[str, Any]) -> Rope:
    """Returns YaRN's Rope: fast pairs stay as they are, slow pairs are stretched, and a ramp joins the two."""

    def pair_with(rotations: float) -> float:
        """Returns the index of the pair that rotates so many times over the trained context."""
        return len(plain) * math.log(trained_context / (rotations * 2 * math.pi)) / math.log(theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    ramp_start = pair_with(given.get("beta_fast") or 32)
    ramp_end = pair_with(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, 2 * len(plain) - 1)
    ramp_length = (ramp_end - ramp_start) or 0.001
    ramp = (np.arange(len(plain)) - ramp_start) / ramp_length
    scale = given.get("attention_factor")
    if scale is None:
        has_both_mscales = given.get("mscale") and given.get("mscale_all_dim")
        scale = gain(given["mscale"]) / gain(given["mscale_all_dim"]) if has_both_mscales else gain(1)
    return Rope(_stretch(plain, factor, ramp), scale)
