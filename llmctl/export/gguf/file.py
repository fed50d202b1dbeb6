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
from llmctl.export.merged_weights import FLOAT, MergedModel, by_rows, pieces
from llmctl.files.tensors import Tensor

Type = gguf.GGMLQuantizationType
_ValueType = gguf.GGUFValueType


def type_of(place: Place, file_type: str) -> Type:
    """Returns a tensor's type in a file of this type.

    Tables are kept in 8 bits, since a tied one is read at both ends of the model.
    """
    if place.is_exact:
        return Type.F32
    ggml_type = Type.Q8_0 if place.is_table and file_type not in FLOATS else Type.__members__[file_type]
    block_size, _ = gguf.GGML_QUANT_SIZES[ggml_type]
    fills_blocks = place.shape[-1] % block_size == 0
    return ggml_type if fills_blocks else Type.F16


def size_of(places: Sequence[Place], file_type: str) -> int:
    """Returns the number of bytes that the tensors take in a file of this type."""
    return sum(byte_size(place.shape, type_of(place, file_type)) for place in places)


def byte_size(shape: Sequence[int], ggml_type: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, ggml_type))


def write(
    path: Path, metadata: Metadata, tensors: dict[str, tuple[Tensor, Type]], advance: Callable[[int], None]
) -> None:
    """Writes a GGUF file. `advance` is called with the number of bytes in each piece."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    add_metadata(writer, {key: value for key, value in metadata.items() if key != "general.architecture"})
    for name, (tensor, ggml_type) in tensors.items():
        writer.add_tensor_info(name, tensor.shape, FLOAT, byte_size(tensor.shape, ggml_type), ggml_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:  # The writer itself takes only whole tensors.
        for name, (tensor, ggml_type) in tensors.items():
            writer.write_padding(file, file.tell())
            for piece in pieces(tensor):
                advance(file.write(_quantised_bytes(name, piece, ggml_type).data))
        writer.write_padding(file, file.tell())


def type_metadata(type_name: str) -> Metadata:
    """Returns the metadata that names the type of most of a file's weights."""
    file_type = "ALL_F32" if type_name == "F32" else f"MOSTLY_{type_name}"
    return {
        "general.file_type": int(gguf.LlamaFileType[file_type]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def add_metadata(writer: gguf.GGUFWriter, metadata: Metadata) -> None:
    for key, value in metadata.items():
        writer.add_key_value(key, value, _ValueType.UINT32 if type(value) is int else _ValueType.get_type(value))


def _quantised_bytes(name: str, values: np.ndarray, ggml_type: Type) -> np.ndarray:
    """Returns a piece of a tensor as the file stores it. Raises if the type cannot hold its values."""
    peak = np.maximum(values.max(), -values.min())
    if not np.isfinite(peak):
        message = f"The merged {name} is not finite (NaN or infinity)."
        raise LlmctlError(message, "Training may have diverged: try an earlier checkpoint.", code="not_finite")
    if ggml_type == Type.F16 and peak > np.finfo(np.float16).max:
        raise LlmctlError(f"The merged {name} is too large for F16.", "Use --type BF16.", code="not_finite")
    return np.ascontiguousarray(gguf.quantize(np.ascontiguousarray(values), ggml_type))


class _Reader(gguf.GGUFReader):
    """A GGUFReader whose views are of a plain array.

    The reader keeps two views for each token, and those of a memmap take half a minute and a gigabyte for Gemma's.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self.data = np.asarray(self.data)  # type: ignore[assignment]
        values = super()._get(offset, dtype, count, override_order)
        if len(values) < count:  # The reader would go on past the end, for as long as a damaged count says.
            raise ValueError("The file is cut short.")
        return values


def read_back(path: Path, places: Sequence[Place], like: MergedModel) -> MergedModel:
    """Returns the model that a file holds. It has the architecture of `like`."""
    stored = read_tensors(path)
    return _model_from_file({place: stored[place.name] for place in places}, like)


def read_counts(path: Path) -> dict[str, int]:
    """Returns the part of a file's metadata whose values are unsigned integers of 32 bits."""
    stored = _Reader(path).fields
    return {key: field.contents() for key, field in stored.items() if field.types == [_ValueType.UINT32]}


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Returns a file's tensors by their names, unread. They are read in fp32."""
    tensors = {}
    for tensor in _Reader(path).tensors:
        shape = tuple(reversed(tensor.shape.tolist()))
        # Through reads and not the reader's map, whose pages would count as our memory and lock the file on Windows.
        read_rows = partial(_read_rows, path, int(tensor.data_offset), tensor.tensor_type, shape)
        tensors[tensor.name] = by_rows(shape, read_rows)
    return tensors


def _read_rows(path: Path, offset: int, ggml_type: Type, shape: tuple[int, ...], start: int, stop: int) -> np.ndarray:
    row_bytes = byte_size(shape, ggml_type) // shape[0]
    data = np.fromfile(path, np.uint8, (stop - start) * row_bytes, offset=offset + start * row_bytes)
    rows_shape = (stop - start, *shape[1:])
    return gguf.dequantize(data.reshape(gguf.quant_shape_to_byte_shape(rows_shape, ggml_type)), ggml_type).reshape(
        rows_shape
    )


def as_if_written(model: MergedModel, places: Sequence[Place], file_type: str) -> MergedModel:
    """Returns the model that a file of this type would hold."""

    def rounded(tensor: Tensor, ggml_type: Type) -> Tensor:
        def round_trip(values: np.ndarray) -> np.ndarray:
            return gguf.dequantize(gguf.quantize(np.ascontiguousarray(values), ggml_type), ggml_type)

        if read := tensor.read_rows:
            return by_rows(tensor.shape, lambda start, stop: round_trip(read(start, stop)))
        return replace(tensor, read=lambda: round_trip(tensor.read()))

    return _model_from_file({place: rounded(place.tensor(model), type_of(place, file_type)) for place in places}, model)


def _model_from_file(written: dict[Place, Tensor], like: MergedModel) -> MergedModel:
    shapes = like.architecture.tensors
    tensors = {
        key: original for place, tensor in written.items() for key, original in place.originals(tensor, shapes).items()
    }
    return MergedModel(like.architecture, tensors)
