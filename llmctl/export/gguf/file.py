"""Writes a GGUF file a piece at a time, and reads its tensors back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from llmctl.core.errors import LlmctlError
from llmctl.export.gguf.kinds import Metadata
from llmctl.export.gguf.layout import Place
from llmctl.export.gguf.types import FLOATS
from llmctl.export.merged_weights import FLOAT, Merged, by_rows, pieces
from llmctl.files.tensors import Tensor

Type = gguf.GGMLQuantizationType
_Value = gguf.GGUFValueType


def type_of(place: Place, name: str) -> Type:
    """In a file of this type. Tables are kept in 8 bits, since a tied one is read at both ends of the model."""
    if place.is_exact:
        return Type.F32
    kind = Type.Q8_0 if place.is_table and name not in FLOATS else Type.__members__[name]
    return Type.F16 if place.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def size_of(places: Sequence[Place], name: str) -> int:
    return sum(_bytes(place.shape, type_of(place, name)) for place in places)


def _bytes(shape: Sequence[int], kind: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, kind))


def write(
    path: Path, metadata: Metadata, tensors: dict[str, tuple[Tensor, Type]], advance: Callable[[int], None]
) -> None:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    add_metadata(writer, {key: value for key, value in metadata.items() if key != "general.architecture"})
    for name, (tensor, kind) in tensors.items():
        writer.add_tensor_info(name, tensor.shape, FLOAT, _bytes(tensor.shape, kind), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:  # The writer itself takes only whole tensors.
        for name, (tensor, kind) in tensors.items():
            writer.write_padding(file, file.tell())
            for piece in pieces(tensor):
                advance(file.write(_encoded(name, piece, kind).data))
        writer.write_padding(file, file.tell())


def add_metadata(writer: gguf.GGUFWriter, metadata: Metadata) -> None:
    for key, value in metadata.items():
        writer.add_key_value(key, value, _Value.UINT32 if type(value) is int else _Value.get_type(value))


def _encoded(name: str, values: np.ndarray, kind: Type) -> np.ndarray:
    peak = np.maximum(values.max(), -values.min())
    if not np.isfinite(peak):
        message = f"The merged {name} is not finite (NaN or infinity)."
        raise LlmctlError(message, "Training may have diverged: try an earlier checkpoint.", code="not_finite")
    if kind == Type.F16 and peak > np.finfo(np.float16).max:
        raise LlmctlError(f"The merged {name} is too large for F16.", "Use --type BF16.", code="not_finite")
    return np.ascontiguousarray(gguf.quantize(np.ascontiguousarray(values), kind))


class _Reader(gguf.GGUFReader):
    """It keeps two views for each token, and those of a memmap take half a minute and a gigabyte for Gemma's."""

    def _get(self, *args: Any, **options: Any) -> Any:
        self.data = np.asarray(self.data)  # type: ignore[assignment]
        return super()._get(*args, **options)


def read_back(path: Path, places: Sequence[Place], like: Merged) -> Merged:
    """The model that a file holds."""
    # Through reads and not the reader's map, whose pages would count as our memory and lock the file on Windows.
    found = {each.name: (int(each.data_offset), each.tensor_type) for each in _Reader(path).tensors}
    written = {
        place: by_rows(place.shape, partial(_read_rows, path, *found[place.name], place.shape)) for place in places
    }
    return _model(written, like)


def _read_rows(path: Path, offset: int, kind: Type, shape: tuple[int, ...], start: int, stop: int) -> np.ndarray:
    row = _bytes(shape, kind) // shape[0]
    data = np.fromfile(path, np.uint8, (stop - start) * row, offset=offset + start * row)
    part = (stop - start, *shape[1:])
    return gguf.dequantize(data.reshape(gguf.quant_shape_to_byte_shape(part, kind)), kind).reshape(part)


def as_if_written(model: Merged, places: Sequence[Place], name: str) -> Merged:
    """The model that a file of this type would hold."""

    def rounded(tensor: Tensor, kind: Type) -> Tensor:
        def through(values: np.ndarray) -> np.ndarray:
            return gguf.dequantize(gguf.quantize(np.ascontiguousarray(values), kind), kind)

        if read := tensor.read_rows:
            return by_rows(tensor.shape, lambda start, stop: through(read(start, stop)))
        return replace(tensor, read=lambda: through(tensor.read()))

    return _model({place: rounded(place.tensor(model), type_of(place, name)) for place in places}, model)


def _model(written: dict[Place, Tensor], like: Merged) -> Merged:
    shapes = like.architecture.tensors
    tensors = {key: own for place, tensor in written.items() for key, own in place.originals(tensor, shapes).items()}
    return Merged(like.architecture, tensors)
