"""Reads what a head's training rows show: the kind of head, the names of its labels, and whether it read chats."""

from itertools import islice
from typing import Any

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.facts import Fact
from llmctl.core.training import HeadInput, HeadKind, RowFile, TrainingRecord
from llmctl.data import columns
from llmctl.data.conversations import is_conversation, parsed_cell
from llmctl.data.input_file import InputFile
from llmctl.data.row_view import Fields, first_of

_LABEL_NAMES = ("label_text", "label_name")  # Columns that spell out a label's number.


def facts_in_rows(rows: RowFile, outputs: int, evidence: Fact[None], *, is_trl: bool) -> TrainingRecord:
    """Returns the facts of a head with this many outputs. `evidence` gives them their status and source."""
    assert rows.path
    try:
        with InputFile.open(rows.path) as source:
            records = islice(source.records(), limits.LEAK_ROWS)
            table = [{columns.plain(name): value for name, value in row.fields.items()} for row in records]
    except (LlmctlError, OSError):  # The plan has reported rows that cannot be read.
        return TrainingRecord()
    first = next(filter(None, table), {})
    if {"chosen", "rejected"} <= first.keys() and outputs == 1:
        head_input = HeadInput(is_chat=is_conversation(parsed_cell(first["chosen"])), adds_eos=True)
        # A script may have made chats of plain texts, but hardly the other way round.
        known = evidence if head_input.is_chat else Fact(None, "guessed", evidence.source)
        return TrainingRecord(head_kind=evidence.of("reward"), head_input=known.of(head_input) if is_trl else None)
    column = first_of(first, columns.LABEL)
    if not column:
        return TrainingRecord()
    table = [row for row in table if row.get(column) is not None]
    values = [_parsed(row[column]) for row in table]
    kind = _kind_of(values, outputs)
    return TrainingRecord(
        head_kind=evidence.of(kind) if kind else None, labels=_labels(table, values, outputs, evidence)
    )


def _parsed(value: Any) -> Any:
    """Returns a label as a number or a list, if it is a table's cell that spells one."""
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    inner = parsed_cell(value)
    return inner if isinstance(inner, list) else value


def _kind_of(values: list[Any], outputs: int) -> HeadKind | None:
    """Returns the kind of head that such labels train, or None if they do not show it."""
    if outputs == 1:
        return "regression" if any(isinstance(value, float) and value % 1 for value in values) else None
    if all(isinstance(value, list) for value in values):
        has_fractions = any(isinstance(item, float) and item % 1 for value in values for item in value)
        return None if has_fractions else "multi_label"
    is_one_of_few = all(isinstance(value, int | str) for value in values) and len(set(values)) <= outputs
    return "single_label" if is_one_of_few else None


def _labels(table: list[Fields], values: list[Any], outputs: int, evidence: Fact[None]) -> Fact[tuple[str, ...]] | None:
    """Returns the labels' names by number. If the rows hold only names, they are guessed to be in sorted order."""
    column = first_of(table[0], _LABEL_NAMES)
    if column and all(isinstance(value, int) for value in values):
        pairs = sorted({(value, str(row.get(column))) for value, row in zip(values, table, strict=True)})
        if [number for number, _ in pairs] == list(range(outputs)):
            return evidence.of(tuple(name for _, name in pairs))
    names = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if all(isinstance(name, str) for name in names) and len(set(names)) == outputs:
        return Fact(tuple(sorted(set(names))), "guessed", f"the alphabet and {evidence.source}")
    return None
