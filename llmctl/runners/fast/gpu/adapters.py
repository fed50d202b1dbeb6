"""Adapters on the device, unmerged."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from llmctl.core import limits
from llmctl.models import Unsupported
from llmctl.models.blocks import Projection
from llmctl.models.names import EMBEDDING, HEAD
from llmctl.runners.device import send
from llmctl.runners.fast.gpu.stacks import Lora, Stacks
from llmctl.runners.fast.gpu.weights import GpuWeights, Matrix, MatrixPart
from llmctl.runners.fast.updates import Fused, LowRank, Updates, fuse

_LEAST_NORM = 1e-15  # So that DoRA does not divide a row of zeros by zero.


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The embedding and the head, which run outside graphs. Adapters that leave them alone share the base's."""

    embedding: torch.Tensor  # In host memory, unless it is also the head.
    head: Matrix
    loras: dict[str, Lora] = field(default_factory=dict)

    def embed(self, tokens: np.ndarray, device: torch.device) -> torch.Tensor:
        """Returns the tokens' rows on the device, with the embedding's LoRA added."""
        rows = send(self.embedding.index_select(0, send(tokens, self.embedding.device)), device)
        if lora := self.loras.get(EMBEDDING):
            rows.addmm_(lora.down.index_select(1, send(tokens, device)).T, lora.up)
        return rows


class GpuAdapters:
    """The loaded adapters, by key: each one's embedding and head, and the stacks of all their other LoRAs."""

    def __init__(self, weights: GpuWeights) -> None:
        self._weights = weights
        self.embeddings: dict[str | None, Embeddings] = {None: Embeddings(weights.embedding, weights.matrices[HEAD])}
        self.stacks = Stacks({}, weights.device)

    def add(self, key: str, updates: Updates) -> Embeddings:
        """Adds an adapter, and returns its embedding and head. If this raises, nothing has changed."""
        weights = self._weights
        embeddings = self._load_embeddings(updates)
        loras = {
            projection.name: self._load_lora(projection, weights.matrices[projection.name], updates.low_rank)
            for projection in weights.architecture.projections
            if projection.modules.keys() & updates.low_rank.keys()
        }
        self._restack({key: loras})
        self.embeddings[key] = embeddings
        return embeddings

    def remove(self, key: str) -> None:
        """Removes an adapter. With no memory for smaller stacks this raises, and the old ones serve the rest."""
        del self.embeddings[key]
        self._restack({})

    def _restack(self, added: dict[str, dict[str, Lora]]) -> None:
        kept = {key: self.stacks.loras(key) for key in self.embeddings if key is not None}
        self.stacks = Stacks(kept | added, self._weights.device)

    def _load_embeddings(self, updates: Updates) -> Embeddings:
        low_rank = updates.low_rank
        if not (updates.embedding or updates.head or low_rank.keys() & {EMBEDDING, HEAD}):
            return self.embeddings[None]
        embedding, head = self._load_tables(updates)
        loras = {}
        if EMBEDDING in low_rank:
            down, up = low_rank[EMBEDDING].factors()
            loras[EMBEDDING] = Lora(self._upload_finite(down), self._upload_finite(up.T))
        if HEAD in low_rank:
            projection = replace(self._weights.architecture.head, modules={HEAD: len(embedding)})
            loras[HEAD] = self._load_lora(projection, head, low_rank)
        return Embeddings(embedding, head, loras)

    def _load_tables(self, updates: Updates) -> tuple[torch.Tensor, Matrix]:
        """Returns the embedding and the head that an adapter runs with: those that it saved, or else the base's."""
        base = self.embeddings[None]
        saved_head = self._weights.upload(updates.head.read()) if updates.head else None
        head = base.head if saved_head is None else Matrix((MatrixPart(saved_head),))
        if not updates.embedding:
            return base.embedding, head
        if saved_head is not None and updates.embedding is updates.head:
            return saved_head, head
        return self._weights.on_host(updates.embedding.read()), head

    def _load_lora(self, projection: Projection, matrix: Matrix, low_rank: dict[str, LowRank]) -> Lora:
        """Returns the LoRAs of a projection's modules as one, whose `up` has theirs along its diagonal."""
        fused = fuse(projection, low_rank)
        diagonal = np.concatenate(
            [np.pad(up.T, ((0, 0), (rows.start, projection.rows - rows.stop))) for rows, up in fused.ups]
        )
        rank_padding = ((0, -len(diagonal) % limits.GPU_RANK_MULTIPLE), (0, 0))
        down, up = (self._upload_finite(np.pad(factor, rank_padding)) for factor in (fused.down, diagonal))
        lora = Lora(down, up)
        if fused.has_dora or fused.bias.any():
            return replace(lora, affine=_affine(matrix, lora, fused))
        return lora

    def _upload_finite(self, array: np.ndarray) -> torch.Tensor:
        """Uploads an array, or raises Unsupported if any of it is not finite in the model's dtype.

        Masking does not hide a NaN or an infinity, so one in a stack would spoil every adapter's answers.
        """
        values = self._weights.on_host(np.ascontiguousarray(array))
        if not values.isfinite().all():
            raise Unsupported(f"some of its weights are not finite in {str(values.dtype).removeprefix('torch.')}")
        return values.to(self._weights.device)


def _affine(matrix: Matrix, lora: Lora, fused: Fused) -> torch.Tensor:
    """Returns the gain and the shift of each output row, as `Lora.affine` holds them.

    DoRA scales each row to its magnitude (NaN if it has none), but does not scale the base's bias. The gain is kept
    less one, since it is near one, where 16 bits are coarse.
    """
    magnitudes = torch.from_numpy(fused.magnitude).to(lora.up.device)
    shifts = torch.from_numpy(fused.bias).to(lora.up.device)
    gain = torch.zeros_like(shifts)
    if fused.has_dora:
        gain = torch.where(magnitudes.isnan(), 0, magnitudes / _row_norms(matrix, lora).clamp(min=_LEAST_NORM) - 1)
    base_bias = matrix.bias()
    if base_bias is not None:
        shifts = shifts - gain * base_bias
    return torch.stack([gain, shifts]).to(lora.up.dtype)


def _row_norms(matrix: Matrix, lora: Lora) -> torch.Tensor:
    """Returns the length of each row of the matrix with the LoRA merged in. It expands one part at a time."""
    down = lora.down.float()
    norms = []
    start = 0
    for part in matrix.parts:
        for rows in part.dense().split(limits.GPU_DORA_ROWS):
            up = lora.up.T[start : start + len(rows)].float()
            norms.append((up @ down).add_(rows).norm(dim=1))
            start += len(rows)
        del rows  # This view would keep the part's floats while the next part is expanded.
    return torch.cat(norms)
