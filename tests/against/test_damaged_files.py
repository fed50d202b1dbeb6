"""Damage to a file that `compare --against` reads gives a worded error, or is left for the program to report."""

import json
from contextlib import suppress

import gguf
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import SILENT
from llmctl.data.in_memory import RowsInMemory
from llmctl.data.rows import rows_of
from llmctl.evaluate.against.saved import SavedAnswers
from llmctl.export.gguf.vision.flags import ImageFlags

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
words = st.sampled_from(
    ["question", "answer", "prediction", "generation", "error", "response", "body", "choices", "message", "text", "Hi"]
)
values = st.recursive(
    words | st.none() | st.integers(0, 1),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=5,
)


@seeded
@given(st.lists(st.dictionaries(words, values, max_size=3), max_size=2))
def test_any_saved_line_is_an_answer_or_a_worded_error(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "saved.jsonl"
    path.write_text("".join(json.dumps({"custom_id": 1} | line) + "\n" for line in lines), encoding="utf-8")
    source = RowsInMemory([{"id": 1, "question": "Hi", "answer": "Yes"}], "rows")
    saved = SavedAnswers("saved", path)
    with suppress(LlmctlError):
        saved.prepare(list(rows_of(source)), source, SILENT)
        [outcome] = saved.answer([], SILENT)
        assert isinstance(outcome, LlmctlError) or isinstance(outcome.text, str)


def test_a_tower_with_any_byte_of_its_header_damaged_has_flags(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "whole.gguf", "clip")
    writer.add_array("sizes", [1, 2])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    whole = (tmp_path / "whole.gguf").read_bytes()
    for position in range(len(whole)):
        damaged = tmp_path / f"{position}.gguf"
        damaged.write_bytes(whole[:position] + b"a" + whole[position + 1 :] + bytes(64))
        assert ImageFlags.read(damaged) == ImageFlags()
