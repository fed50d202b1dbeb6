"""Adapters on the device, unmerged."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from llmctl.files.tensors import to_torch
from llmctl.models import Unsupported
from llmctl.models.blocks import Projection
from llmctl.models.names import EMBEDDING, HEAD
from llmctl.runners.device import send
from llmctl.runners.fast.gpu.stacks import Lora, Stacks
from llmctl.runners.fast.gpu.weights import Matrix, Part, Weights
from llmctl.runners.fast.updates import Fused, LowRank, Updates, fuse

_ROWS_AT_ONCE = 4096  # Of a matrix that is widened to fp32.


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The embedding and the head, which run outside graphs. Adapters that leave them alone share the base's."""

    embedding: torch.Tensor
    head: Matrix
    loras: dict[str, Lora] = field(default_factory=dict)

    def embed(self, tokens: np.ndarray) -> torch.Tensor:
        ids = send(tokens, self.embedding.device)
        rows = self.embedding.index_select(0, ids)
        if lora := self.loras.get(EMBEDDING):
            rows.addmm_(lora.down.index_select(1, ids).T, lora.up)
        return rows


class Adapters:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.embeddings: dict[str | None, Embeddings] = {None: Embeddings(weights.embedding, weights.matrices[HEAD])}
        self.stacks = Stacks({}, weights.device)

    def add(self, key: str, updates: Updates) -> Embeddings:
        """Changes nothing if it fails."""
        weights = self._weights
        embeddings = self._embeddings(updates)
        loras = {
            projection.name: self._fuse(projection, weights.matrices[projection.name], updates.low_rank)
            for projection in weights.architecture.projections
            if projection.modules.keys() & updates.low_rank.keys()
        }
        self._restack({key: loras})
        self.embeddings[key] = embeddings
        return embeddings

    def remove(self, key: str) -> None:
        """If there is no memory for smaller stacks, this raises, and the old ones go on serving the others."""
        del self.embeddings[key]
        self._restack({})

    def _restack(self, added: dict[str, dict[str, Lora]]) -> None:
        kept = {key: self.stacks.loras(key) for key in self.embeddings if key is not None}
        self.stacks = Stacks(kept | added, self._weights.device)

    def _embeddings(self, updates: Updates) -> Embeddings:
        base, low_rank = self.embeddings[None], updates.low_rank
        if not (updates.embedding or updates.head or low_rank.keys() & {EMBEDDING, HEAD}):
            return base
        embedding = self._weights.upload(updates.embedding.read()) if updates.embedding else base.embedding
        head, loras = base.head, {}
        if updates.head:
            is_tied = updates.head is updates.embedding
            head = Matrix((Part(embedding if is_tied else self._weights.upload(updates.head.read())),))
        if EMBEDDING in low_rank:
            down, up = low_rank[EMBEDDING].factors()
            loras[EMBEDDING] = Lora(self._upload(down), self._upload(up.T))
        if HEAD in low_rank:
            projection = replace(self._weights.architecture.head, modules={HEAD: len(embedding)})
            loras[HEAD] = self._fuse(projection, head, low_rank)
        return Embeddings(embedding, head, loras)

    def _fuse(self, projection: Projection, matrix: Matrix, low_rank: dict[str, LowRank]) -> Lora:
        fused = fuse(projection, low_rank)
        diagonal = np.concatenate(
            [np.pad(up.T, ((0, 0), (at.start, projection.rows - at.stop))) for at, up in fused.ups]
        )
        # Tensor cores want sizes that are multiples of 8.
        down, up = (np.pad(part, ((0, -len(part) % 8), (0, 0))) for part in (fused.down, diagonal))
        lora = Lora(self._upload(down), self._upload(up))
        return replace(lora, affine=_affine(matrix, lora, fused)) if fused.has_dora or fused.bias.any() else lora

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        """Blanking does not hide a NaN or an infinity, so one in a stack would spoil every adapter's answers."""
        values = to_torch(np.ascontiguousarray(array)).to(self._weights.dtype)
        if not values.isfinite().all():
            raise Unsupported(f"some of its weights are not finite in {str(values.dtype).removeprefix('torch.')}")
        return values.to(self._weights.device)


def _affine(matrix: Matrix, lora: Lora, fused: Fused) -> torch.Tensor:
    """DoRA scales each row to its magnitude (NaN if it has none), but not the base's bias.

    The gain is kept less one, since it is near one, where 16 bits are coarse.
    """
    wanted, shifts = (torch.from_numpy(array).to(lora.up.device) for array in (fused.magnitude, fused.bias))
    gain = torch.zeros_like(shifts)
    if fused.has_dora:
        pieces = zip(matrix.dense().split(_ROWS_AT_ONCE), lora.up.T.split(_ROWS_AT_ONCE), strict=True)
        norms = torch.cat([(base.float() + up.float() @ lora.down.float()).norm(dim=1) for base, up in pieces])
        gain = torch.where(wanted.isnan(), 0, wanted / norms.clamp(min=1e-15) - 1)
    if (bias := matrix.bias()) is not None:
        shifts = shifts - gain * bias
    return torch.stack([gain, shifts]).to(lora.up.dtype)
