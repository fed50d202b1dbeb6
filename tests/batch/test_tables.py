"""No cell of a table is dropped or misread in silence, and a table that is written is whole or absent."""

import csv
import io
import json
import os
import re
import zipfile

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from llmctl.core.errors import LlmctlError
from llmctl.data.columns import Chosen
from llmctl.data.input_file import InputFile
from llmctl.data.spreadsheet import write_table
from support.errors import raises_code
from support.folders import Listener

TABLE = [["id", "question", "gold"], ["1", "Capital of France?", "Paris"], ["2", "Capital of Peru?", "Lima"]]
ROWS = [dict(zip(TABLE[0], cells, strict=True)) for cells in TABLE[1:]]


def workbook(rows, merges=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merges:
        book.active.merge_cells(cells)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


@pytest.fixture
def read(tmp_path):
    def read(data, name="a.csv", **options):
        (tmp_path / name).write_bytes(data)
        with InputFile.open(tmp_path / name, **options) as source:
            return [record.fault or record.fields for record in source.records()]

    return read


@pytest.mark.parametrize("save", [workbook, as_csv])
@pytest.mark.parametrize(
    "above",
    [
        [["Input", None, "Expected"]],
        [["Input", None, "Output"]],
        [[None, "Input", "Output"], []],
        [["Prompt", "v3"], ["Date", "2024-03-01"], []],
        [["Prompt", "v3", "by Ann"]],
    ],
)
def test_a_heading_or_a_note_is_not_the_header(read, save, above):
    assert read(save(above + TABLE)) == ROWS


@pytest.mark.parametrize("save", [workbook, as_csv])
@pytest.mark.parametrize(
    "table",
    [
        [["text", "label"], ["Hi there", "question"], ["Fine", "answer"]],
        [["", "text", "kind"], ["0", "Hi", "question"], ["1", "Good", "review"]],
        [["text", "kind"], ["summary", "question"], ["Why", "question"]],
        [["prompt", "id"], ["question", "1"], ["answer", "2"]],
    ],
)
def test_a_row_with_a_columns_name_as_its_label_is_not_the_header(read, save, table):
    assert [list(fields.values()) for fields in read(save(table))] == table[1:]


def test_a_header_of_two_rows(read):
    rows = [["question", "Options", None, "answer"], [None, "A", "B", None], ["Which?", "x", "y", "B"]]
    assert read(workbook(rows, ["A1:A2", "B1:C1", "D1:D2"])) == [
        {"question": "Which?", "A": "x", "B": "y", "answer": "B"}
    ]
    rows = [["Input", None, "answer"], ["id", "question", None], ["1", "Why?", "So"]]
    assert read(as_csv(rows)) == [{"id": "1", "question": "Why?", "answer": "So"}]


def test_a_merged_cell_counts_in_each_row_that_it_spans(read):
    rows = [["question", "label"], ["a", "bug"], ["b"], ["c", "billing"], [], ["d"]]
    expected = [("a", "bug"), ("b", "bug"), ("c", "billing"), ("d", "")]
    assert [tuple(fields.values()) for fields in read(workbook(rows, ["B2:B3", "A4:A5", "B4:B5"]))] == expected


@pytest.mark.parametrize("save", [workbook, as_csv])
def test_repeated_columns_are_all_kept(read, save):
    [fields] = read(save([["question", "Note", "Note_2", "Note", "", "column_5"], ["Q", "a", "b", "c", "d", "e"]]))
    assert fields == {"question": "Q", "Note": "a", "Note_2": "b", "Note_3": "c", "column_5_2": "d", "column_5": "e"}


def test_repeated_columns_of_parquet_are_kept(read):
    file = io.BytesIO()
    parquet.write_table(pa.table([["Q"], ["a"], ["b"]], names=["question", "note", "note"]), file)
    assert read(file.getvalue()) == [{"question": "Q", "note": "a", "note_2": "b"}]


def test_a_repeated_column_that_a_flag_names_is_refused(read):
    with pytest.raises(LlmctlError) as caught:
        read(b"question,gold,gold\nQ,a,b\n", chosen=Chosen(reference="gold"))
    assert caught.value.code == "repeated_column"


def with_stored_values(data, value, kind="n"):
    """Gives every formula a stored value, as a program that works them out would."""
    source = zipfile.ZipFile(io.BytesIO(data))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as copy:
        for name in source.namelist():
            stored = rf' t="{kind}">\1<v>{value}</v>'.encode()
            copy.writestr(name, re.sub(rb">(<f>[^<]*</f>)<v ?(?:/>|></v>)", stored, source.read(name)))
    return file.getvalue()


FORMULAS = [["prompt", "topic", "length"], ['="About "&B2', "cats"], ["Hi", "dogs", "=LEN(A3)"], ["=B2"]]


@pytest.mark.parametrize("save", [workbook, lambda rows: with_stored_values(workbook(rows), 0)])
def test_a_formula_with_no_stored_value_is_named(read, save):
    listener = Listener()
    first, second, third = read(save(FORMULAS), reporter=listener)
    assert "A2 has a formula with no stored value" in first and "A4" in third
    assert second == {"prompt": "Hi", "topic": "dogs", "length": ""}
    assert "A2, C3, A4" in listener.said[0]


def test_a_formula_gives_its_stored_value_unless_that_is_an_error(read):
    assert read(with_stored_values(workbook(FORMULAS), "About cats", "str"))[0]["prompt"] == "About cats"
    assert "A2 has a formula that failed" in read(with_stored_values(workbook(FORMULAS), "#REF!", "e"))[0]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.md"])
@pytest.mark.parametrize("body", ["\n".join(map(json.dumps, ROWS)), json.dumps(ROWS), json.dumps(ROWS, indent=2)])
def test_json_in_a_code_fence_reads_like_bare_json(read, name, body):
    assert read(f"\n```json\n{body}\n```\n\n".encode(), name) == ROWS


def test_a_table_that_cannot_be_finished_leaves_the_earlier_one(tmp_path):
    def until_the_disk_is_full():
        yield {"a": "new"}
        raise OSError(28, "No space left on device")

    write_table(tmp_path / "t.csv", ["a"], [{"a": "old"}])
    with raises_code("unwritable", "t.csv", "No space left on device"):
        write_table(tmp_path / "t.csv", ["a"], until_the_disk_is_full())
    assert os.listdir(tmp_path) == ["t.csv"]
    assert (tmp_path / "t.csv").read_bytes() == b'\xef\xbb\xbf"a"\r\n"old"\r\n'
