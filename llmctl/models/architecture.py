"""A model as data: its layers of blocks, and what follows from them. Each file in families/ makes one from a config."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any, TypeVar

from llmctl.models.blocks import (
    Attention,
    Experts,
    Layer,
    LayerEmbedding,
    Norm,
    Parameter,
    Projection,
    Table,
)
from llmctl.models.names import HEAD

T = TypeVar("T")


@dataclass(frozen=True, eq=False, kw_only=True)
class Architecture:
    """A text model's blocks, in the order in which they run, with the names and shapes of their tensors."""

    embedding: Table
    layer_embedding: LayerEmbedding | None = None
    layers: tuple[Layer, ...]
    final_norm: Norm
    tied: bool  # The head is the embedding.
    logit_cap: float = 0  # Logits become cap * tanh(logit / cap); 0 is none.
    context: int
    unused: frozenset[str] = frozenset()  # Modules that checkpoints and adapters may hold, and that nothing reads.

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    @property
    def hidden_size(self) -> int:
        return self.embedding.width

    @cached_property
    def head(self) -> Projection:
        return Projection(HEAD, {HEAD: self.vocab_size}, self.hidden_size)

    def find(self, kind: type[T]) -> list[T]:
        """Returns every block of this kind, in order."""
        return [block for block in self._blocks if isinstance(block, kind)]

    @cached_property
    def _blocks(self) -> list[Any]:
        return list(_walk(self))

    @cached_property
    def projections(self) -> list[Projection]:
        """Every projection but the head."""
        return self.find(Projection)

    @cached_property
    def linears(self) -> dict[str, tuple[int, int]]:
        """The [out, in] shape of each module of the projections, by name."""
        return {
            name: (rows, projection.columns)
            for projection in self.projections
            for name, rows in projection.modules.items()
        }

    @cached_property
    def bare_weights(self) -> frozenset[str]:
        """The routers' and experts' modules. transformers keeps them as bare parameters, which bitsandbytes skips."""
        parts = tuple((block.router, block.routed) for block in self.find(Experts))
        return frozenset(name for part in _walk(parts) if isinstance(part, Projection) for name in part.modules)

    @cached_property
    def expert_weights(self) -> frozenset[str]:
        """The modules of the routed experts."""
        experts = tuple(block.routed for block in self.find(Experts))
        return frozenset(name for part in _walk(experts) if isinstance(part, Projection) for name in part.modules)

    @cached_property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor that a checkpoint must hold."""
        shapes: dict[str, tuple[int, ...]] = {
            f"{table.name}.weight": (table.rows, table.width) for table in self.find(Table)
        }
        projections = self.projections if self.tied else [*self.projections, self.head]
        for projection in projections:
            for module, rows in projection.modules.items():
                shapes[f"{module}.weight"] = (rows, projection.columns)
                if projection.has_bias:
                    shapes[f"{module}.bias"] = (rows,)
        return shapes | {parameter.key: parameter.shape for parameter in self.find(Parameter)}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors.values()))

    @cached_property
    def last_caching_layer(self) -> Layer:
        """The last layer that keeps anything of a token for later tokens: keys and values, or a recurrent state."""
        return next(
            layer
            for layer in reversed(self.layers)
            if not isinstance(layer.mixer, Attention) or layer.mixer.projected != "q"
        )

    @cached_property
    def images_see_ahead(self) -> bool:
        """Whether an image's tokens see each other in both directions in any layer, and so have to run together."""
        return any(block.images_see_ahead for block in self.find(Attention))

    @cached_property
    def has_position_axes(self) -> bool:
        """Whether RoPE gives an image's tokens positions by their rows and columns."""
        return any(block.rope.axes is not None for block in self.find(Attention))

    @cached_property
    def long_after(self) -> int | None:
        """The length past which LongRoPE rotates all of a sequence by other angles; None without LongRoPE."""
        return next((block.rope.long_after for block in self.find(Attention) if block.rope.long_after), None)


def _walk(value: Any) -> Iterator[Any]:
    """Yields every dataclass in a tree of dataclasses and tuples, each before those in its fields."""
    if isinstance(value, tuple):
        for item in value:
            yield from _walk(item)
    elif is_dataclass(value):
        yield value
        if not isinstance(value, Projection | Parameter):
            yield from _walk(tuple(getattr(value, field.name) for field in fields(value)))
