"""Reads records from Parquet and Arrow files, and from a folder that `datasets` saved."""

import base64
import json
from collections.abc import Iterator
from typing import IO, Any

from llmctl.core import limits
from llmctl.data.headers import distinct
from llmctl.data.records import TOO_LONG, Record, checked, parse_json

# The bytes that each format starts with.
PARQUET = b"PAR1"
ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
MAGICS = (PARQUET, ARROW_FILE, ARROW_STREAM)
_BATCH_ROWS = 64


class ArrowTable:
    """A table that is stored in one or more Parquet or Arrow files."""

    is_table = True

    def __init__(self, files: list[IO[bytes]]) -> None:
        from llmctl.system.extras import require_extra  # Every start imports this module.

        require_extra("arrow")
        self._files = files

    def records(self) -> Iterator[Record]:
        """Yields a record for each row, with the row's number as its line."""
        rows = (row for file in self._files for row in _rows(file))
        for number, row in enumerate(rows, 1):
            yield record_of(number, row)


def record_of(number: int, row: Any) -> Record:
    """Returns the record for a row of Python values, as it would be read from a line of JSON."""
    text = json.dumps(row, ensure_ascii=False, default=_as_json)
    return Record(number, fault=TOO_LONG) if len(text) > limits.ROW_CHARS else checked(number, parse_json(text))


def _batches(file: IO[bytes]) -> Iterator[Any]:
    """Returns the record batches of a file in any of the three formats."""
    from pyarrow import ipc, parquet

    file.seek(0)
    magic = file.read(len(ARROW_FILE))
    file.seek(0)
    if magic.startswith(PARQUET):
        return parquet.ParquetFile(file, pre_buffer=False).iter_batches(_BATCH_ROWS, use_threads=False)
    if magic == ARROW_FILE:
        reader = ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return ipc.open_stream(file)


def _rows(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    for batch in _batches(file):
        batch.validate(full=True)  # Otherwise the offsets in a damaged file would be followed.
        classes = _class_names(batch.schema)
        names = distinct(batch.schema.names)
        for start in range(0, len(batch), _BATCH_ROWS):
            values = [column.to_pylist() for column in batch.slice(start, _BATCH_ROWS).columns]
            for cells in zip(*values, strict=True):
                row = dict(zip(names, cells, strict=True))
                for key, labels in classes.items():
                    if isinstance(row.get(key), int):
                        row[key] = labels.get(row[key])
                yield row


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """Returns the names of each label column's classes, by number. `datasets` stores the number, and -1 for none."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    labels = {
        key: kind for key, kind in features.items() if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"
    }
    return {key: dict(enumerate(kind["names"])) for key, kind in labels.items() if kind.get("names")}


def _as_json(value: object) -> Any:
    """Returns an array as a list, and as text any other value that JSON lacks. Some writers store strings as bytes."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()
