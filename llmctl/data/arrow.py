"""Records from Parquet and Arrow files, and from a folder that `datasets` saved."""

import base64
import json
from collections.abc import Iterator
from typing import IO, Any

from llmctl.core import limits
from llmctl.data.headers import distinct
from llmctl.data.records import TOO_LONG, Record, checked, parse_json

PARQUET, ARROW_FILE, ARROW_STREAM = MAGICS = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_BATCH_ROWS = 64


class ArrowTable:
    is_table = True

    def __init__(self, files: list[IO[bytes]]) -> None:
        from llmctl.system.extras import require_extra  # Every start imports this module.

        require_extra("arrow")
        self._files = files

    def records(self) -> Iterator[Record]:
        """A row's number stands for its line."""
        rows = (row for file in self._files for row in _rows(file))
        for number, row in enumerate(rows, 1):
            text = json.dumps(row, ensure_ascii=False, default=_as_text)
            yield Record(number, fault=TOO_LONG) if len(text) > limits.ROW_CHARS else checked(number, parse_json(text))


def _rows(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    from pyarrow import ipc, parquet

    file.seek(0)
    magic = file.read(len(ARROW_FILE))
    file.seek(0)
    if magic.startswith(PARQUET):
        batches = parquet.ParquetFile(file, pre_buffer=False).iter_batches(_BATCH_ROWS, use_threads=False)
    elif magic == ARROW_FILE:
        batches = map((reader := ipc.open_file(file)).get_batch, range(reader.num_record_batches))
    else:
        batches = ipc.open_stream(file)
    for batch in batches:
        batch.validate(full=True)  # Offsets in a damaged file would be followed.
        classes = _class_names(batch.schema)
        names = distinct(batch.schema.names)
        for start in range(0, len(batch), _BATCH_ROWS):
            values = [column.to_pylist() for column in batch.slice(start, _BATCH_ROWS).columns]
            for cells in zip(*values, strict=True):
                row = dict(zip(names, cells, strict=True))
                yield row | {
                    key: labels.get(row[key]) for key, labels in classes.items() if isinstance(row.get(key), int)
                }


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """`datasets` stores a label as its number, and -1 for none."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    labels = {
        key: kind for key, kind in features.items() if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"
    }
    return {key: dict(enumerate(kind["names"])) for key, kind in labels.items() if kind.get("names")}


def _as_text(value: object) -> str:
    """Dates and decimals; and bytes, as which some writers store strings."""
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()
