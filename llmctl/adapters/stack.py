"""LoRAs that were trained one on top of another, as one LoRA. Their updates add up, so their ranks are joined."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import xxhash

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.peft_config import rewriting_init
from llmctl.files.tensors import Tensor

_DOWN, _UP = "lora_A.weight", "lora_B.weight"
_WHOLE = {"weight", "bias"}  # The parts of a module that was saved whole.
_MAGNITUDE = "lora_magnitude_vector"
_OTHER_ARITHMETIC = ("target_parameters", "layer_replication", "alora_invocation_tokens", "use_bdlora", "use_qalora")

Factors = tuple[Tensor, Tensor, float]  # Down, up and scale.


class NotStackable(Exception):
    """The sum of these adapters is no LoRA. The text says why."""


def stacked(earlier: Sequence[Adapter], last: Adapter) -> Adapter:
    """`last`, with the updates of the adapters that were merged into its base. Raises NotStackable."""
    factors: dict[str, list[Factors]] = {}
    others: dict[str, dict[str, Tensor]] = {}
    for adapter in (*earlier, last):
        _check(adapter, is_last=adapter is last)
        for module, parts in keys.by_module(adapter.tensors).items():
            if "weight" in parts:  # It holds all that came before it.
                factors.pop(module, None)
            if _DOWN in parts:
                scale = keys.lora_scale(adapter.config, module)
                factors.setdefault(module, []).append((parts[_DOWN], parts[_UP], scale))
            others[module] = others.get(module, {}) | {p: t for p, t in parts.items() if p not in (_DOWN, _UP)}
    for module in factors:
        if "weight" in others[module]:
            raise NotStackable(f"one saves {module} whole, and a later one adapts it")
        if last.config.get("use_dora") and _MAGNITUDE not in others[module]:
            raise NotStackable(f"{last.name} is a DoRA that leaves out {module}, which an earlier one adapts")
    rank = max(sum(down.shape[0] for down, _, _ in joined) for joined in factors.values())
    tensors = {f"{keys.PREFIX}{module}.{part}": t for module, parts in others.items() for part, t in parts.items()}
    for module, joined in factors.items():
        columns, rows = joined[0][0].shape[1], joined[0][1].shape[0]
        if any((down.shape[1], up.shape[0]) != (columns, rows) for down, up, _ in joined):
            raise NotStackable(f"their sizes for {module} differ")
        name, float32 = f"{keys.PREFIX}{module}", np.dtype(np.float32)
        tensors[f"{name}.{_DOWN}"] = Tensor((rank, columns), float32, partial(_downs, joined, rank))
        tensors[f"{name}.{_UP}"] = Tensor((rows, rank), float32, partial(_ups, joined, rank))
    whole = sorted({name for adapter in (*earlier, last) for name in adapter.config.get("modules_to_save") or ()})
    config = last.config | {"r": rank, "lora_alpha": rank, "use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}
    config |= {"target_modules": sorted(factors), "modules_to_save": whole or None}
    config |= dict.fromkeys(config.keys() & {"layers_to_transform", "layers_pattern", "exclude_modules"})
    digest = xxhash.xxh3_128("".join(adapter.digest for adapter in (*earlier, last)).encode()).hexdigest()
    return replace(last, config=config, tensors=tensors, digest=digest)


def _check(adapter: Adapter, is_last: bool) -> None:
    config = adapter.config
    if config.get("peft_type") != "LORA" or rewriting_init(config) or any(map(config.get, _OTHER_ARITHMETIC)):
        raise NotStackable(f"{adapter.name} is not a plain LoRA")
    # DoRA rescales the sum of everything under it, so it can only be on top.
    allowed = {_DOWN, _UP, *_WHOLE, *([_MAGNITUDE] if is_last else [])}
    for module, parts in keys.by_module(adapter.tensors).items():
        if extra := parts.keys() - allowed:
            raise NotStackable(f"{adapter.name} has {module}.{min(extra)}")


def _downs(joined: list[Factors], rank: int) -> np.ndarray:
    return _padded([down.read().astype(np.float32) for down, _, _ in joined], rank)


def _ups(joined: list[Factors], rank: int) -> np.ndarray:
    scaled = [up.read().astype(np.float32).T * np.float32(scale) for _, up, scale in joined]
    return np.ascontiguousarray(_padded(scaled, rank).T)


def _padded(matrices: list[np.ndarray], rank: int) -> np.ndarray:
    """One rank for every module spares the config a pattern for each."""
    joined = np.concatenate(matrices)
    return np.pad(joined, ((0, rank - len(joined)), (0, 0)))
