"""Reads training rows as their trainer read them."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from llmctl.core.errors import LlmctlError, RequestError
from llmctl.core.request import Request
from llmctl.core.training import RowFile, Split
from llmctl.data import columns
from llmctl.data.conversations import structured
from llmctl.data.examples import TEXT_PAIR, Caveat, Example
from llmctl.data.input_file import InputFile
from llmctl.data.layouts import example_of
from llmctl.data.records import Record
from llmctl.data.row_view import Fields
from llmctl.files.folders import unreadable

_THINKING_OFF = "detailed thinking off"
_ROLE_KEYS = ("role", "from")


def examples_of(rows: RowFile, limit: int | None = None) -> Iterator[Example]:
    """Yields the examples among a file's first `limit` rows. Bad rows are passed over, as trainers do.

    Only the test side of a split is picked out. For the training side, which is most of the file, all rows are read.
    """
    if rows.path is None:
        raise LlmctlError(f"The rows of {rows.name} are not on this machine.", code="rows_not_found")
    try:
        with InputFile.open(rows.path) as source:
            split = rows.split
            records = _test_side(source, split) if split and split.part == "test" else source.records()
            for record in islice(records, limit):
                with suppress(RequestError):
                    if not record.fault:
                        example = _example(_with_standard_keys(record.fields, rows), source.folder)
                        yield _with_thinking_noted(example) if rows.notes_thinking else example
    except OSError as error:
        raise unreadable(rows.path, error) from error


def _test_side(source: InputFile, split: Split) -> list[Record]:
    """Returns the rows that `datasets`' train_test_split puts on the test side, in its order."""
    import numpy as np

    total = sum(1 for _ in source.records())
    count = split.test_rows(total)
    if split.shuffle:
        indices = np.random.default_rng(split.seed).permutation(total)[:count].tolist()
    else:
        indices = list(range(max(0, total - count), total))
    wanted = set(indices)
    records = {index: record for index, record in enumerate(source.records()) if index in wanted}
    return [records[index] for index in indices]


def count_rows(file: Path) -> int:
    """Returns the number of rows in a file. Raises OSError or LlmctlError if it cannot be read."""
    if file.suffix == ".jsonl":  # Far quicker than parsing them.
        with file.open("rb") as lines:
            return sum(1 for line in lines if len(line) > 2 and not line.isspace())
    with InputFile.open(file) as source:
        return sum(1 for _ in source.records())


def _example(row: Fields, folder: Path) -> Example:
    """Returns a row's example. Unusable images and boxes are left out, since the rest still shows its prompt."""
    try:
        example = example_of(row, folder=folder)
    except RequestError:
        example = example_of({name: value for name, value in row.items() if name not in (*columns.IMAGES, "objects")})
    is_plain_preference = isinstance(row.get("prompt"), str) and isinstance(row.get("chosen"), str)
    return example.with_caveat(Caveat("text_pair", TEXT_PAIR)) if is_plain_preference else example


def system_prompts(examples: list[Example]) -> Counter[str | None]:
    """Counts the examples that have each system prompt. None stands for having none."""
    return Counter(system_of(example.request) for example in examples)


def system_of(request: Request) -> str | None:
    first = (request.messages or [{}])[0]
    if first.get("role") != "system":
        return None
    return first.get("content") or None


def with_system(request: Request, system: str) -> Request:
    """Returns the request with this system prompt in place of any that it has."""
    messages = request.messages or []
    rest = messages if system_of(request) is None else messages[1:]
    return replace(request, messages=[{"role": "system", "content": system}, *rest])


def _with_thinking_noted(example: Example) -> Example:
    """Returns the example with "detailed thinking off" in its system prompt, as its trainer wrote it there.

    A row that already says on or off is left alone, and one with tools gets only a line break.
    """
    system = system_of(example.request)
    if example.request.tools:
        system = system and f"{system}\n"
    elif not re.search("detailed thinking (on|off)", system or ""):
        system = f"{system}\n{_THINKING_OFF}" if system else _THINKING_OFF
    return replace(example, request=with_system(example.request, system)) if system else example


def is_chat(example: Example) -> bool:
    """Returns whether the row holds messages, to which trainers apply the tokenizer's chat template."""
    keys = example.keys
    if any(key in columns.CONVERSATION for key in keys.prompt):
        return True
    if keys.prompt == ("chosen",):  # Two whole conversations, or two plain texts.
        return example.request.messages is not None
    return "prompt" in keys.prompt and keys.reference in ("completion", "chosen") and not example.is_text_pair


def _with_standard_keys(row: Fields, rows: RowFile) -> Fields:
    """Renames a row's keys as the trainer's settings map them, and drops those that the trainer did not read."""
    moved = {ours: row[theirs] for ours, theirs in rows.columns.items() if theirs and theirs in row}
    unread = {ours for ours, theirs in rows.columns.items() if not theirs}
    left_out = {*unread, *columns.SYSTEM[1:], *rows.columns.values(), *columns.OTHER_MEDIA, *columns.SAMPLING}
    fields = {name: value for name, value in row.items() if name not in left_out} | moved
    if rows.tags and isinstance(turns := structured(fields.get("messages"), "messages"), list):
        fields["messages"] = [tagged for turn in turns if (tagged := _with_standard_tags(turn, rows.tags))]
    return fields


def _with_standard_tags(turn: Any, tags: dict[str, str | None]) -> Any:
    """Renames a turn's keys and its role as the trainer's `tags` map them. Returns None if the trainer dropped it."""
    if not isinstance(turn, dict):
        return turn
    turn = {tags.get(key) or key: value for key, value in turn.items()}
    role = next((str(turn[key]) for key in _ROLE_KEYS if key in turn), "")
    ours = tags.get(role, role)
    return turn | {"role": ours} if ours else None
