"""Rotary position embeddings."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

KINDS = ("default", "linear", "llama3", "yarn", "proportional", "longrope")  # Not "dynamic", which never settles.


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns the first `size` values of a head: each of the first half with its partner in the second."""

    frequencies: np.ndarray
    scale: float = 1.0
    kind: str = "default"
    long_after: int = 0  # With LongRoPE, a longer sequence has the long frequencies from its first token on.
    long_frequencies: np.ndarray | None = None
    query_growth: float = 0  # Queries are multiplied by 1 + growth * log(1 + position // growth_period).
    growth_period: int = 1
    fields: dict[str, Any] = field(default_factory=dict, repr=False)  # What it was made from, for other programs.

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)

    def table(self, positions: np.ndarray, is_long: np.ndarray | bool = False) -> np.ndarray:
        """[positions, size]: cosines, then sines. The angles are rounded to fp32, as they were in training."""
        frequencies = self.frequencies
        if self.long_frequencies is not None:
            frequencies = np.where(np.reshape(is_long, (-1, 1)), self.long_frequencies, frequencies)
        angles = positions.astype(np.float32)[:, None] * frequencies.astype(np.float32)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.float32(self.scale)

    def query_scales(self, positions: np.ndarray) -> np.ndarray:
        return (1 + self.query_growth * np.log1p(positions // self.growth_period)).astype(np.float32)


def rope_fields(config: dict[str, Any]) -> dict[str, Any]:
    """A config's `rope_parameters`, from there or from the older fields."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    older = {"rope_type": given.get("type", "default"), "rope_theta": config.get("rope_theta", 10000)}
    return older | {"partial_rotary_factor": config.get("partial_rotary_factor") or 1} | given


def read_rope(config: dict[str, Any], head_size: int, given: dict[str, Any] | None = None) -> Rope:
    """`given` stands in for the config's own `rope_fields`. A kind that is not in KINDS is left unscaled."""
    given = given or rope_fields(config)
    kind, theta, share = given["rope_type"], float(given["rope_theta"]), given.get("partial_rotary_factor", 1)
    size = head_size if kind == "proportional" else int(head_size * share)
    if size % 2 or not 0 < size <= head_size or any(isinstance(value, dict) for value in given.values()):
        raise ValueError("rope_parameters")
    plain = plain_frequencies(theta, size)
    longest = config["max_position_embeddings"]
    trained = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings", longest)
    rope = Rope(plain)
    if kind == "linear":
        rope = Rope(plain / given["factor"])
    elif kind == "proportional":  # The slower pairs do not turn at all.
        rope = Rope(np.where(np.arange(len(plain)) < share * size // 2, plain / given.get("factor", 1), 0))
    elif kind == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        turns = trained * plain / (2 * math.pi)
        rope = Rope(_stretch(plain, given["factor"], 1 - (turns - low) / (high - low)))
    elif kind == "yarn":
        rope = _yarn(plain, theta, trained, given["factor"] or longest / trained, given)
    elif kind == "longrope":
        rope = _longrope(plain, trained, given.get("factor") or longest / trained, given)
    stretch = {"original_max_position_embeddings": trained, "factor": given.get("factor") or longest / trained}
    return replace(rope, kind=kind, fields=given | stretch)


def plain_frequencies(theta: float, size: int) -> np.ndarray:
    return theta ** -(np.arange(0, size, 2) / size)


def _longrope(plain: np.ndarray, trained: int, factor: float, given: dict[str, Any]) -> Rope:
    scale = given.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
    short, long = (plain / np.array(given[name], float) for name in ("short_factor", "long_factor"))
    return Rope(short, scale, long_after=int(trained), long_frequencies=long)


def _stretch(frequencies: np.ndarray, factor: float, share: np.ndarray) -> np.ndarray:
    """Each frequency goes that share of the way to being divided by the factor."""
    share = np.clip(share, 0, 1)
    return frequencies * (1 - share + share / factor)


def _yarn(plain: np.ndarray, theta: float, trained: int, factor: float, given: dict[str, Any]) -> Rope:
    def index_with(turns: float) -> float:
        return len(plain) * math.log(trained / (turns * 2 * math.pi)) / math.log(theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = index_with(given.get("beta_fast") or 32), index_with(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    scale = given.get("attention_factor")
    if scale is None:
        both = given.get("mscale") and given.get("mscale_all_dim")
        scale = gain(given["mscale"]) / gain(given["mscale_all_dim"]) if both else gain(1)
    return Rope(_stretch(plain, factor, (np.arange(len(plain)) - first) / (last - first or 0.001)), scale)
