"""Rotary position embeddings, with the scalings whose frequencies do not change as a sequence grows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


class Unsupported(Exception):
    """Why the fast runner cannot run something, as a clause."""


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: np.ndarray
    scale: float = 1.0

    def table(self, positions: np.ndarray) -> np.ndarray:
        """[positions, head size]: cosines, then sines. The angles are rounded to fp32, as they were in training."""
        angles = positions.astype(np.float32)[:, None] * self.frequencies.astype(np.float32)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.float32(self.scale)


def read_rope(config: dict[str, Any], head_size: int) -> Rope:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = given.get("rope_type", given.get("type", "default"))
    if any(isinstance(value, dict) for value in given.values()):
        raise Unsupported("the config's RoPE differs by layer")
    if given.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise Unsupported("the config sets partial_rotary_factor")
    theta = float(given.get("rope_theta", config.get("rope_theta", 10000)))
    plain = theta ** -(np.arange(0, head_size, 2) / head_size)
    longest = config["max_position_embeddings"]
    trained = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings", longest)
    if kind == "default":
        return Rope(plain)
    if kind == "linear":
        return Rope(plain / given["factor"])
    if kind == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        turns = trained * plain / (2 * math.pi)
        return Rope(_stretch(plain, given["factor"], 1 - (turns - low) / (high - low)))
    if kind == "yarn":
        return _yarn(plain, theta, trained, given["factor"] or longest / trained, given)
    raise Unsupported(f"the config's RoPE scaling is {kind}")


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
