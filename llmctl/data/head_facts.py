"""Reads what a head's training rows show: the kind of head, the names of its labels, and whether it read chats."""

from dataclasses import replace
from itertools import islice
from typing import Any

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.facts import Fact
from llmctl.core.training import USUAL_INPUT, HeadInput, HeadKind, LabelOrder, TrainingRecord
from llmctl.data import columns
from llmctl.data.columns import Chosen
from llmctl.data.conversations import is_conversation, parsed_cell
from llmctl.data.head_rows import prompts_read
from llmctl.data.input_file import InputFile
from llmctl.data.row_view import Fields, first_of
from llmctl.files.folders import unreadable

_LABEL_NAMES = ("label_text", "label_name")  # Columns that spell out a label's number.
_Labels = Fact[tuple[str, ...]]


def facts_in_rows(record: TrainingRecord, outputs: int, evidence: Fact[None], *, is_trl: bool) -> TrainingRecord:
    """Returns what a record's first file of rows shows of a head. `evidence` gives that its status and source."""
    path = record.row_files[0].path
    assert path
    trained = record.head_input.value if record.head_input else HeadInput(is_pair=None)
    try:
        with InputFile.open(path, Chosen(head_prompts=prompts_read(trained))) as source:
            records = islice(source.records(), limits.LEAK_ROWS)
            table = [{columns.plain(name): value for name, value in row.fields.items()} for row in records]
    except (LlmctlError, OSError) as error:
        if evidence.status == "given":
            raise error if isinstance(error, LlmctlError) else unreadable(path, error) from None
        return TrainingRecord()
    first = next(filter(None, table), {})
    if evidence.status == "given" and len(first) < 2:
        message = f"{evidence.source} is neither a trainer's config (.yaml, .json) nor rows with texts and labels."
        raise LlmctlError(message, "Give the training script, or the rows that it read.", code="bad_rows")
    if {"chosen", "rejected"} <= first.keys() and outputs == 1:
        head_input = HeadInput(is_chat=is_conversation(parsed_cell(first["chosen"])), adds_eos=True)
        # A script may have made chats of plain texts, but hardly the other way round.
        known = evidence if head_input.is_chat else Fact(None, "guessed", evidence.source)
        return TrainingRecord(head_kind=evidence.of("reward"), head_input=known.of(head_input) if is_trl else None)
    is_pair = any(set(names) <= first.keys() for names in columns.PAIRS)
    pair_input = Fact(replace(USUAL_INPUT, is_pair=True), "guessed", evidence.source) if is_pair else None
    orders = record.label_orders or Fact({}, "guessed", "")
    order_of = {columns.plain(name): orders.of(order) for name, order in orders.value.items()}
    column = first_of(first, [*columns.LABEL, *order_of])
    if not column:
        return TrainingRecord(head_input=pair_input)
    table = [row for row in table if row.get(column) is not None]
    values = [_parsed(row[column]) for row in table]
    kind = _kind_of(values, outputs)
    labels = _spelled_labels(table, values, outputs, evidence)
    return TrainingRecord(
        head_kind=evidence.of(kind) if kind else None,
        head_input=pair_input,
        labels=labels or _ordered_labels(values, outputs, order_of.get(column), evidence),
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


def _spelled_labels(table: list[Fields], values: list[Any], outputs: int, evidence: Fact[None]) -> _Labels | None:
    """Returns the labels' names by number, if the rows have each number beside its name."""
    column = first_of(table[0], _LABEL_NAMES)
    if column and all(isinstance(value, int) for value in values):
        pairs = sorted({(value, str(row.get(column))) for value, row in zip(values, table, strict=True)})
        if [number for number, _ in pairs] == list(range(outputs)):
            return evidence.of(tuple(name for _, name in pairs))
    return None


def _ordered_labels(
    values: list[Any], outputs: int, order: Fact[LabelOrder] | None, evidence: Fact[None]
) -> _Labels | None:
    """Returns the names that the rows hold, in the `order` that the script gave them, or else by the alphabet."""
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, str) for item in items) or len(set(items)) != outputs:
        return None
    names = tuple(dict.fromkeys(items))
    if not order:
        return Fact(tuple(sorted(names)), "guessed", f"the alphabet and {evidence.source}")
    if order.value in ("listed", "arbitrary"):  # Only the script knows its table, and nobody a set's order.
        return None
    source = f"{order.source} and {evidence.source}"
    if order.value == "first_seen":  # The script may have shuffled the rows first.
        return Fact(names, "guessed", source)
    return Fact(tuple(sorted(names)), order.status, source)
