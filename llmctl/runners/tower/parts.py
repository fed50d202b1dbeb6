"""The parts that towers are made of. They hold sizes, and names as `tower_name` gives them, but no weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal, TypeVar

from llmctl.models import Unsupported

T = TypeVar("T")
Activation = Literal["silu", "gelu", "exact_gelu"]  # "gelu" is the approximation by tanh.

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "exact_gelu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
}


@dataclass(frozen=True)
class Table:
    """A tensor that is read as it is, such as the embeddings of positions. It stays in the CPU's memory."""

    key: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Bounds:
    """The least and the greatest value that Gemma 4 lets into or out of a linear layer."""

    least: Table
    greatest: Table


@dataclass(frozen=True)
class Linear:
    """A product with a matrix of [rows, columns].

    A "convolution" has one output for each patch, so it is a product with the patch's flattened pixels. A "parameter"
    is no module: `name` is its whole key, and it is stored transposed. bitsandbytes quantises neither.
    """

    name: str
    rows: int
    columns: int
    has_bias: bool = True
    stored_as: Literal["linear", "convolution", "parameter"] = "linear"
    input_bounds: Bounds | None = None
    output_bounds: Bounds | None = None

    @property
    def weight_key(self) -> str:
        return self.name if self.stored_as == "parameter" else f"{self.name}.weight"


@dataclass(frozen=True)
class RowNorm:
    """A layer norm with a bias, or an RMS norm. A row that is longer than `size` is normalised in groups."""

    name: str | None  # None if it has no weights.
    size: int
    eps: float
    kind: Literal["layer", "rms"] = "layer"
    offset: float = 0  # Is added to the stored weights.


@dataclass(frozen=True)
class FeedForward:
    """Computes down(activation(up(x))), or down(activation(gate(x)) * up(x)) if it has a gate."""

    up: Linear
    down: Linear
    activation: Activation
    gate: Linear | None = None


@dataclass(frozen=True)
class Block:
    """A transformer layer in which patches see each other in both directions."""

    attention_norm: RowNorm
    qkv: tuple[Linear, ...]  # One matrix for the queries, keys and values together, or one for each.
    heads: int
    output: Linear
    mlp_norm: RowNorm
    mlp: FeedForward
    # Only Gemma 4 has the rest.
    score_scale: float | None = None  # In place of one over the root of the head size.
    qkv_norms: tuple[RowNorm, ...] = ()
    after_attention: RowNorm | None = None
    after_mlp: RowNorm | None = None

    @property
    def width(self) -> int:
        """The size of a patch's queries, with all heads together. Its keys and values are as large."""
        return self.output.columns

    @property
    def head_size(self) -> int:
        return self.width // self.heads


def find(part: object, kind: type[T]) -> list[T]:
    """Returns the parts of one kind that lie anywhere within a dataclass or a tuple."""
    return [inner for inner in _walk(part) if isinstance(inner, kind)]


def _walk(part: object) -> Iterator[object]:
    yield part
    if is_dataclass(part):
        part = tuple(getattr(part, field.name) for field in fields(part))
    if isinstance(part, tuple):
        for inner in part:
            yield from _walk(inner)


def activation_named(name: str) -> Activation:
    """Returns the activation that a config names. Raises Unsupported for an unknown one."""
    if name not in _ACTIVATIONS:
        raise Unsupported(f"it does not know the vision tower's activation {name}")
    return _ACTIVATIONS[name]


def theta_of(vision: Mapping[str, Any], default: float) -> float:
    """Returns the base of RoPE's frequencies, from a vision_config in its old form or its new one."""
    return (vision.get("rope_parameters") or vision).get("rope_theta", default)
