"""Workbooks, Parquet, Arrow and compressed files read like clean JSONL; and what --table writes."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import random
import sys

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import ipc, parquet

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.data.input_file import InputFile
from support.cli import invoke
from support.echo import EchoEngine
from support.errors import raises_code
from support.folders import Listener

ROWS = [{"prompt": f"问题 {n}\n第二行", "answer": f"a{n}"} for n in range(150)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def arrow(write, table=None):
    table, file = table or pa.Table.from_pylist(ROWS), io.BytesIO()
    with write(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


FILES = {
    "a.jsonl.gz": lambda: gzip.compress(JSONL),
    "a.jsonl.xz": lambda: lzma.compress(JSONL),
    "a.jsonl.bz2": lambda: bz2.compress(JSONL),
    "utf16.json.gz": lambda: gzip.compress(json.dumps(ROWS, ensure_ascii=False, indent=1).encode("utf-16")),
    "a.parquet": lambda: arrow(parquet.ParquetWriter),
    "file.arrow": lambda: arrow(ipc.new_file),
    "stream.arrow": lambda: arrow(ipc.new_stream),
    "a.xlsx": lambda: workbook([["Title"], [], ["Prompt ", "Answer"], *([*row.values()] for row in ROWS)]),
}


def fields_of(path, **options):
    with InputFile.open(path, **options) as source:
        first, _, second = [*source.records()], source.digest(), [*source.records()]
    assert first == second
    return [record.fields for record in first]


@pytest.fixture
def generate(tmp_path, monkeypatch):
    monkeypatch.setattr("llmctl.api.open.open_engine", lambda *_: EchoEngine())
    return lambda *args, **options: invoke("generate", *args, cwd=tmp_path, **options)


@pytest.mark.parametrize("name", FILES)
def test_each_reads_like_jsonl_from_a_file_or_a_pipe_and_resumes(tmp_path, name, generate):
    (tmp_path / name).write_bytes(data := FILES[name]())
    assert fields_of(tmp_path / name) == fields_of(io.BytesIO(data)) == ROWS
    assert "150 answered" in generate("-i", name).stderr
    assert f"{name.partition('.')[0]}.out.jsonl already has all 150" in generate("-i", name).stderr


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_one_gives_rows_or_an_error_of_ours(name):
    data, chance, refused = FILES[name](), random.Random(0), 0
    for _ in range(40):
        at = chance.randrange(8, len(data))
        spoilt = data[:at] + chance.choice([b"", chance.randbytes(4) + data[at + 4 :]])
        try:
            fields_of(io.BytesIO(spoilt))
        except LlmctlError:
            refused += 1
    assert refused > 10


def test_limits_hold_for_what_is_unpacked(monkeypatch):
    for limit in ("JSON_DOCUMENT_BYTES", "WORKBOOK_BYTES"):
        monkeypatch.setattr(limits, limit, 5000)
    for name in ("utf16.json.gz", "a.xlsx"):
        with raises_code("file_too_large"):
            fields_of(io.BytesIO(FILES[name]()))
    monkeypatch.setattr(limits, "WORKBOOK_BYTES", 10**6)
    monkeypatch.setattr(limits, "ROW_CHARS", 8)
    for name in ("a.jsonl.gz", "a.parquet", "a.xlsx"):
        with InputFile.open(io.BytesIO(FILES[name]())) as source:
            assert "longer than" in next(source.records()).fault


def test_a_workbooks_cells_sheets_and_row_numbers():
    cells = [["a", 3], [], [7, 0.1 + 0.2], ["b", True], ["c", datetime.datetime(2024, 5, 6)], ["d", None, "note"]]
    data, listener = workbook([["About"]], [["question", "answer"], *cells], [["prompt"], ["x"]]), Listener()
    with InputFile.open(io.BytesIO(data), reporter=listener) as source:
        read = [(record.line, *record.fields.values()) for record in source.records()]
    assert read == [(2, "a", "3"), (4, "7", "0.3"), (5, "b", "TRUE"), (6, "c", "2024-05-06"), (7, "d", "", "note")]
    assert "the sheet 'Sheet1' is read, and not 'Sheet', 'Sheet2'" in listener.said[0]
    with raises_code("no_column", "'title', 'body'", "--prompt-field"):
        fields_of(io.BytesIO(workbook([["title", "body"], ["a", "b"]])))


def test_a_datasets_folder_with_class_names(tmp_path, generate):
    features = {"info": {"features": {"label": {"names": ["bug", "billing"], "_type": "ClassLabel"}}}}
    split = tmp_path / "set" / "test"
    split.mkdir(parents=True)
    for name, labels in (("b.arrow", [1, 0]), ("a.arrow", [-1])):
        table = pa.table({"text": ["t"] * len(labels), "label": labels}, metadata={"huggingface": json.dumps(features)})
        (split / name).write_bytes(arrow(ipc.new_stream, table))
    (split / "state.json").write_bytes(b'{"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}')
    (split.parent / "dataset_dict.json").write_bytes(b'{"splits": ["test"]}')
    assert [row["label"] for row in fields_of(split.parent)] == ["billing", "bug", None]
    assert "3 rows in set.out.jsonl" in generate("-i", "set").stderr
    (split.parent / "dataset_dict.json").write_bytes(b'{"splits": ["train", "test"]}')
    with raises_code("several_splits", str(split.with_name("train")), str(split)):
        fields_of(split.parent)


def test_without_pyarrow_the_extra_is_named(monkeypatch):
    data = FILES["a.parquet"]()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with raises_code("missing_extra", "arrow", "pip install"):
        fields_of(io.BytesIO(data))


def test_the_first_row_is_shown_as_it_was_understood(tmp_path, generate):
    (tmp_path / "a.csv").write_text("db_id,query,question\nd,SELECT 1,How many?\n", encoding="utf-8")
    said = " ".join(generate("-i", "a.csv").stderr.split())
    assert "line 2, is read as: user How many? reference SELECT 1 keys the prompt is question;" in said
    assert "the reference is query; not used: db_id" in said


def table_of(path):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("output", ["out.jsonl", "-"])
def test_a_table_has_the_columns_and_the_answer_and_no_formula(tmp_path, generate, output):
    rows = [
        {"prompt": '=cmd("猫")', "answer": "-3.5", "@x": " +1+1"},
        {"prompt": "fail", "more": [1]},
        {"prompt": "a\nb"},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    for _ in range(2):
        done = generate("-i", "a.jsonl", "-o", output, "--table", "t.csv")
        assert table_of(tmp_path / "t.csv") == [
            ["prompt", "answer", "'@x", "more", "model_answer", "finish_reason", "error"],
            ['\'=cmd("猫")', "-3.5", "' +1+1", "", '\'=CMD("猫")', "stop", ""],
            ["fail", "", "", "[1]", "", "", "The step failed."],
            ["a\nb", "", "", "", "A\nB", "stop", ""],
        ]
    assert len(done.stdout.splitlines()) == 3 * (output == "-")


def test_a_table_replaces_no_file_of_the_users(tmp_path, generate):
    (tmp_path / "a.csv").write_bytes(b"prompt\nHi\n")
    (tmp_path / "mine.csv").write_bytes(b"prompt,answer\n")
    for name, said in (("a.csv", "also reads"), ("mine.csv", "not one that --table wrote"), ("t.xlsx", "Name a .csv")):
        assert said in generate("-i", "a.csv", "--table", name).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "mine.csv"]


def test_a_folder_as_the_prompt_is_warned_of(tmp_path, generate):
    (tmp_path / "out" / "tickets").mkdir(parents=True)
    (tmp_path / "docs").mkdir()
    (tmp_path / "out" / "tickets" / "adapter_config.json").touch()
    assert ["pass -a" in generate(name).stderr for name in ("out/tickets", "out", "docs")] == [True, True, False]
