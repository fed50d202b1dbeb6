"""The linear layers of a pass on a card, each with its tokens' LoRAs."""

from collections.abc import Mapping
from functools import partial

import torch
from torch.nn.functional import gelu, rms_norm, silu

from llmctl.models.blocks import Activation, Norm, Projection
from llmctl.runners.fast.gpu.stacks import Lora
from llmctl.runners.fast.gpu.weights import GpuWeights, Matrix

ACTIVATIONS = {"silu": silu, "gelu": partial(gelu, approximate="tanh")}


class Linears:
    """Projections with their LoRAs, and the cap on logits: the operations that the head needs."""

    def __init__(
        self,
        weights: GpuWeights,
        matrices: Mapping[str, Matrix],
        loras: Mapping[str, Lora],
        adapter_numbers: torch.Tensor | None = None,
    ) -> None:
        self._weights = weights
        self._matrices = matrices
        self._loras = loras
        self._adapter_numbers = adapter_numbers  # One for each token. It is needed if the LoRAs are stacks.
        self._rank_masks: dict[int, torch.Tensor] = {}  # By the id of a `Lora.owners`: the ranks of other adapters.

    def linear(
        self,
        weights: Projection,
        x: torch.Tensor,
        *,
        norm: Norm | None = None,
        gated: Activation | None = None,
        add_to: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if norm:
            x = self.normalise(norm, x)
        if gated:
            gate, up = x.chunk(2, -1)
            x = ACTIVATIONS[gated](gate).mul_(up)
        y = self._matrices[weights.name](x)
        if lora := self._loras.get(weights.name):
            self._add_lora(lora, x, y)
        return y if add_to is None else y.add_(add_to)

    def cap(self, x: torch.Tensor, limit: float) -> torch.Tensor:
        return x.float().div_(limit).tanh_().mul_(limit)

    def normalise(self, norm: Norm, x: torch.Tensor) -> torch.Tensor:
        groups = x.unflatten(1, (-1, *norm.weight.shape))
        return rms_norm(groups, norm.weight.shape, self._weights.parameters[norm.weight.key], norm.eps).flatten(1)

    def _add_lora(self, lora: Lora, x: torch.Tensor, y: torch.Tensor) -> None:
        """Adds each token's LoRA of `x` to `y`, in place."""
        low_rank = x @ lora.down.T
        if lora.owners is not None:
            low_rank.masked_fill_(self._rank_mask(lora.owners), 0)
        y.addmm_(low_rank, lora.up)
        if lora.affine is not None:
            is_stacked = lora.affine.dim() == 3
            affine = lora.affine.index_select(0, self._adapter_numbers) if is_stacked else lora.affine
            gain, shift = affine.unbind(-2)
            y.add_(torch.addcmul(shift, y, gain))

    def _rank_mask(self, owners: torch.Tensor) -> torch.Tensor:
        """Returns [tokens, ranks], true where a rank is not of the token's adapter. It is made once a pass."""
        assert self._adapter_numbers is not None
        if id(owners) not in self._rank_masks:
            self._rank_masks[id(owners)] = self._adapter_numbers[:, None] != owners
        return self._rank_masks[id(owners)]
