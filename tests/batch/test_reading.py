"""However a file was saved, it gives the same rows, or a message that names the cause."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.data import columns
from llmctl.data.columns import Chosen
from llmctl.data.input_file import InputFile
from llmctl.data.rows import rows_of
from support.errors import raises_code

ROWS = [
    {"prompt": "天空为什么是蓝色的？", "answer": "因为散射, 大概"},
    {"prompt": 'Say "hi"; twice', "answer": "hi\nhi"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [rows[0], *([row[key] for key in rows[0]] for row in rows)]
    )
    return text.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("我的 files")

    def read(name, data, prompt_field=None):
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        with InputFile.open(folder / name, Chosen(prompt_field)) as source:
            return list(source.records())

    return read


LAYOUTS = {
    "a.jsonl": JSONL,
    "jsonl-inside.txt": JSONL,
    "jsonl-inside.csv": JSONL,
    "blank-rows.jsonl": "\n" + JSONL.replace("\n", "\n  \n"),
    "no-last-newline.jsonl": JSONL.rstrip(),
    "array-inside.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "trailing-comma.json": json.dumps(ROWS, indent=2)[:-2] + ",\n]",
    "indented-objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": table(ROWS),
    "semicolons.csv": table(ROWS, ";"),
    "excel-hint.csv": "sep=;\n" + table(ROWS, ";"),
    "a.tsv": table(ROWS, "\t"),
    "excel-unicode.txt": table(ROWS, "\t"),
    "no-suffix": table(ROWS),
    "header.csv": table(ROWS).replace("prompt,answer", " PROMPT , Answer"),
    "title.csv": "Questions, week 3\n,\n\n" + table(ROWS),
    "title-is-a-column-name.csv": "Question\n" + table(ROWS, ";"),
    "empty-rows.csv": table(ROWS).replace("answer\n", "answer\n,\n\n") + ",\n",
    "empty-columns.csv": table([row | {"": ""} for row in ROWS]),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_encodings_and_line_ends_agree(read, name):
    for newline in ("\n", "\r\n", "\r"):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030"):
            records = read(name, LAYOUTS[name].replace("\n", newline).encode(encoding))
            assert [record.fields for record in records] == ROWS, (encoding, newline)


def test_western_windows_text(read):
    assert read("a.txt", "What’s the größte café?\n".encode("cp1252"))[0].fields == {
        "prompt": "What’s the größte café?"
    }


@pytest.mark.parametrize(
    "first", ["[INST] hi [/INST]", "{name} is here", "Hello, question", "question", '"Hi" he said']
)
def test_plain_text_is_not_mistaken_for_anything_else(read, first):
    records = read("a.txt", f"{first}\n\nWhy? Well\u2028why not\nLast\n")
    assert [(record.line, record.fields["prompt"]) for record in records] == [
        (1, first),
        (3, "Why? Well\u2028why not"),
        (4, "Last"),
    ]


def test_one_column_keeps_its_commas(read):
    records = read("a.csv", 'prompt\nHello, world\n"Bye, now"\n')
    assert [record.fields["prompt"] for record in records] == ["Hello, world", "Bye, now"]


def test_a_tsv_need_not_quote_its_quotes(read):
    assert read("a.tsv", 'prompt\tanswer\n"Hi" he said\tok\n')[0].fields == {"prompt": '"Hi" he said', "answer": "ok"}


def test_prompt_field_finds_the_header(read):
    assert read("a.csv", "Week 3\nid;Title\n1;Hi\n", "title")[0].fields == {"id": "1", "Title": "Hi"}


@pytest.mark.parametrize("table", ["prompt\nHi\nUse ``` here\n", "prompt,id\nHi,1\nUse ``` here,2\n"])
def test_a_table_in_a_code_fence_reads_like_a_bare_one(read, table):
    fenced, bare = ([record.fields for record in read("a.csv", text)] for text in (f"```csv\n{table}```\n", table))
    assert fenced == bare and [fields["prompt"] for fields in bare] == ["Hi", "Use ``` here"]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"prompt": "cut', "Unterminated string"),
        (b"{'prompt': 'python'}", "Not valid JSON"),
        (b"42", "not a JSON object"),
        (b'{"prompt": "\xff"}', "not text"),
        (b'{"prompt": "\\ud83d"}', "half of a character"),
        (b'{"n": ' + b"1" * 5000 + b"}", "number is too long"),
        (b'{"a":' * (limits.ROW_DEPTH + 1) + b"1" + b"}" * (limits.ROW_DEPTH + 1), "nested"),
        (b'{"a":' * 100_000, "nested"),
        (b'{"prompt": "' + b"x" * 2 * limits.ROW_CHARS + b'"}', "longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_spoils_no_other(read, line, fault):
    for before in (0, 1):
        records = read("a.jsonl", JSONL.encode() * before + line + b"\n" + JSONL.encode())
        bad = records.pop(2 * before)
        assert bad.line == 2 * before + 1 and fault in bad.fault
        assert [record.fields for record in records] == ROWS * (before + 1)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_a_wide_file_that_is_cut_inside_a_character_loses_just_its_last_row(read, encoding):
    *records, last = read("a.jsonl", (JSONL + '"cut"\n').encode(encoding)[:-1])
    assert [record.fields for record in records] == ROWS and last.line == 3 and last.fault


def test_lines_are_counted_as_an_editor_counts_them(read):
    assert [record.line for record in read("a.json", json.dumps(ROWS, indent=1))] == [2, 6]
    records = read("a.csv", 'Title\nprompt,answer\n"a\nb",c\n\nHello, world,x\nd,e\n')
    assert [record.line for record in records] == [3, 6, 7]
    assert "3 cells" in records[1].fault


@pytest.mark.parametrize(
    ("name", "data", "code", "named"),
    [
        ("a.csv", "title,body\na,b\n", "no_column", ["'title', 'body'", "--prompt-field"]),
        ("a.csv", "prompt,Prompt\na,b\n", "repeated_column", ["line 1"]),
        ("a.csv", 'prompt,answer\nok,1\n"open,2\nnext,3\n', "unclosed_quote", ["line 3"]),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": }\n]', "invalid_json", ["line 3"]),
        ("a.json", '[{"prompt": "a"},\n', "damaged", ["JSON"]),
        ("a.json", "// mine\n" + json.dumps(ROWS, indent=1), "invalid_json", ["line 1"]),
        ("a.json", '[{"a":' * 100_000, "invalid_json", ["nested"]),
        (
            "a.xlsx",
            b"PK\x03\x04\x14\0\x06\0\x08\0\0\0!\0b\xee\x9dh^\x01\0\0\x90\x04\0\0\x13\0\x08\x02",
            "damaged",
            ["Excel"],
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(read, name, data, code, named):
    with raises_code(code, *named):
        read(name, data)


def test_a_huge_array_is_refused_unread(read, monkeypatch):
    monkeypatch.setattr(limits, "JSON_DOCUMENT_BYTES", 10)
    with raises_code("file_too_large", "JSONL"):
        read("a.json", json.dumps(ROWS))


def test_a_file_that_changes_under_a_run_stops_it(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(JSONL.encode())
    with InputFile.open(path) as source, raises_code("input_changed"):
        for _ in source.records():
            path.write_bytes(b"{}\n")


characters = st.one_of(
    st.sampled_from('",;\t\n|\\{[ 猫\u2028😀'), st.characters(codec="utf-8", exclude_characters="\r\0\ufeff")
)
cells = st.text(characters, max_size=12).map(lambda text: f"<{text}>")
row_lists = st.lists(st.fixed_dictionaries({"prompt": cells, "answer": cells}), min_size=1, max_size=5)
writers = {
    "lines.jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "array.json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False),
    "commas.csv": table,
    "semicolons.csv": lambda rows: table(rows, ";"),
    "tabs.tsv": lambda rows: table(rows, "\t"),
}


@seeded
@given(row_lists, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"]))
def test_any_rows_come_back(read, rows, encoding, newline):
    for name, write in writers.items():
        records = read(name, write(rows).replace("\n", newline).encode(encoding))
        assert [record.fields for record in records] == rows


@seeded
@given(st.sampled_from(list(LAYOUTS)), st.lists(st.tuples(st.integers(0, 200), st.binary(max_size=3)), max_size=4))
def test_damage_gives_only_worded_errors(tmp_path_factory, name, edits):
    data = bytearray(LAYOUTS[name].encode())
    for position, replacement in edits:
        data[position : position + 2] = replacement
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(data)
    try:
        with InputFile.open(path) as source:
            assert all(bool(row.fault) != bool(row.examples) for row in rows_of(source))
    except LlmctlError as error:
        assert name in error.message


OF_TURNS = ["role", "content", "from", "value", "user", "gpt", "function_call", "human"]
words = st.sampled_from(
    [*sorted(columns.KNOWN), *OF_TURNS, "choices", "a", "b", "sampling", "functions", "ground_truth"]
)
scalars = st.one_of(words, st.none(), st.booleans(), st.integers(), st.floats(), st.sampled_from(["", "[]", "[1]"]))
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner), max_leaves=6)
turns = st.lists(st.fixed_dictionaries({"role": st.sampled_from(["user", "gpt", "tool_call"]), "content": values}))


@seeded
@given(st.lists(st.dictionaries(words, values | turns, max_size=6), min_size=1, max_size=4))
def test_any_object_is_an_example_or_a_bad_row(rows):
    data = "".join(json.dumps(row) + "\n" + json.dumps({"question": "Hi"} | row) + "\n" for row in rows).encode()
    with InputFile.open(io.BytesIO(data)) as source:
        assert [bool(row.fault) != bool(row.examples) for row in rows_of(source)] == [True] * 2 * len(rows)


def test_a_json_array_is_read_from_the_disk_once_however_many_passes_go_over_it(tmp_path):
    class Counting(io.FileIO):
        total = 0

        def readall(self):
            data = super().readall()
            self.total += len(data)
            return data

    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"prompt": f"Row {n}"} for n in range(50)], indent=1))
    raw = Counting(path)
    with InputFile([io.BufferedReader(raw)], "a.json") as source:
        assert [len(list(rows_of(source))) for _ in range(2)] == [50, 50]
    assert raw.total == path.stat().st_size
