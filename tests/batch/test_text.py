"""Bytes to text: what Windows and its editors save reads as it was typed, and a guess is reported."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys

import pytest

from llmctl.data.input_file import InputFile
from llmctl.files.folders import read_text
from llmctl.files.text import decode, encoding_of
from support.cli import invoke
from support.echo import EchoEngine
from support.errors import raises_code

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
SIMPLIFIED = [
    "你好",
    "谢谢你",
    "天空为什么是蓝色的？",
    "用 Python 写一个排序函数",
    "请把这句话翻译成英文：今天天气很好。",
]
LEGACY = [
    *((text, "gbk") for text in SIMPLIFIED),
    ("请解释一下这个表情的意思：😀", "gb18030"),
    ("請問今天的天氣怎麼樣？我想出去走走。", "gbk"),
    ("請問今天的天氣怎麼樣？我想出去走走。", "big5"),
    ("今日の天気はどうですか？", "shift_jis"),
    ("What’s the größte café?", "cp1252"),
    ("Où est le répertoire ?", "cp1252"),
]


def shapes(text):
    row = json.dumps({"prompt": text}, ensure_ascii=False)
    among_english = json.dumps({"instruction": "Translate this into English. " * 9, "input": text}, ensure_ascii=False)
    return [row, among_english, f"prompt,id\n{text},1\n", f"{row}\n" * 2000, "plain ASCII\n" * 30_000 + f"{text}\n" * 3]


def read(data):
    warnings = []
    return decode(data, "a.txt", warnings.append), warnings


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_unicode_is_a_guess_only_when_wide_and_unmarked(encoding, newline):
    for text in (shape for typed in [*SIMPLIFIED, "hi"] for shape in shapes(typed)):
        found, warnings = read(text.replace("\n", newline).encode(encoding))
        assert (found, len(warnings)) == (text, encoding.endswith(("-le", "-be")))


SYMBOLS = ["", "\n", "½", "°C", "£5", "x²+y²", "😀", "（助", "текст", "<｜User｜>{{ x }}▁", "\x1b[31mred\x1b[0m"]
LOOKALIKES = ["BM25 是什么", "%PDF-1.4 is what?", "~{a~}", "+/v8-", '<meta charset="gbk">你好', "# coding: cp1252\né"]


@pytest.mark.parametrize("text", SYMBOLS + LOOKALIKES)
def test_utf8_is_never_taken_for_something_else(text):
    assert read(text.encode()) == (text, [])


@pytest.mark.parametrize(("typed", "encoding"), LEGACY)
def test_a_legacy_encoding_is_read_and_reported(typed, encoding):
    for text in (typed, *shapes(typed)):
        found, [warning] = read(text.encode(encoding))
        assert found == text and warning.startswith("a.txt is not UTF-8, and was read as")


@pytest.mark.parametrize("labels", [("正面", "负面"), ("是", "否"), ("好评", "差评")])
def test_a_few_chinese_labels_in_an_english_table(labels):
    text = "text,label\n" + "".join(f"Film {n} was rather long,{labels[n % 2]}\n" for n in range(300))
    assert read(text.encode("gbk"))[0] == text


def test_only_the_start_of_a_large_file_is_read():
    file = io.BytesIO("你好，世界\n".encode() * 1_000_000)
    assert encoding_of(file, "a.txt") == "utf-8" and file.tell() < 100_000


def test_damage_is_named_by_its_line():
    with raises_code("not_text", "a.txt", "line 2"):
        read("Hi\n你好吗".encode()[:-1])


@pytest.mark.parametrize(
    ("pack", "code", "kind"),
    [
        (lambda rows: gzip.compress(rows)[:-20], "damaged", "compressed"),
        (lambda rows: lzma.compress(rows)[:-20], "damaged", "compressed"),
        (lambda rows: bz2.compress(rows)[:-20], "damaged", "compressed"),
        (lambda rows: b"ARROW1\0\0" + rows, "damaged", "Arrow"),
        (lambda rows: b"\xff\xff\xff\xff\x10\x01\0\0\x10\0\0\0\0\0\x0a\0" + rows, "damaged", "Arrow"),
        (lambda rows: b"\x28\xb5\x2f\xfd\0\0" + gzip.compress(rows), "not_text", "zstd"),
    ],
)
def test_a_binary_file_is_not_blamed_on_its_encoding(tmp_path, pack, code, kind):
    (tmp_path / "rows").write_bytes(pack(b"".join(b'{"prompt": "Question %d"}\n' % n for n in range(50))))
    with raises_code(code, kind), InputFile.open(tmp_path / "rows") as source:
        list(source.records())


SOUND = {
    "french": ["Où est la gare ?", "Quel est le prix du café ?", "Résumez ce texte."],
    "german": ["Wie spät ist es?", "Erkläre die Größe", "Können Sie helfen?"],
    "english": ["It’s fine", "Hello", "Bye"],
    "chinese": SIMPLIFIED,
}


def records_of(data, **options):
    with InputFile.open(io.BytesIO(data), **options) as source:
        return {record.line: record.fields.get("prompt") for record in source.records()}


@pytest.mark.parametrize("language", SOUND)
@pytest.mark.parametrize("damaged", [b"Price: 5\xa0EUR", b"it\x92s", "天空为什么".encode()[:-1] + b"?"])
def test_a_stray_byte_spoils_only_its_own_line(language, damaged):
    for place in (0, 2):
        lines = [text.encode() for text in SOUND[language]]
        lines.insert(place, damaged)
        expected = [*SOUND[language][:place], None, *SOUND[language][place:]]
        assert records_of(b"\n".join(lines)) == dict(enumerate(expected, 1))
        with raises_code("not_text", f"line {place + 1},"):
            read(b"\n".join(lines))


def test_a_stray_byte_long_before_any_other_accent_spoils_only_its_own_line():
    lines = [b"Price: 5\xa0EUR", *[b"plain ASCII" * 100] * 2000, *(text.encode() for text in SOUND["french"])]
    first, *_, last = records_of(b"\n".join(lines)).values()
    assert (first, last) == (None, SOUND["french"][-1])


def test_an_encoding_can_be_named(tmp_path, monkeypatch):
    monkeypatch.setattr("llmctl.api.open.open_engine", lambda *_: EchoEngine())
    (tmp_path / "a.csv").write_bytes("prompt\nГде вокзал?\n".encode("cp1251"))

    def generate(name):
        return invoke("generate", "-i", "a.csv", "-o", "-", "--encoding", name, cwd=tmp_path)

    done = generate("windows-1251")
    assert json.loads(done.stdout)["prompt"] == "Где вокзал?" and "warning" not in done.stderr
    assert [generate(name).returncode for name in ("utf-8", "utf-16", "base64", "klingon")] == [1, 1, 2, 2]
    assert records_of('[{"prompt": "é"}]'.encode("utf-8-sig"), encoding="utf-8") == {1: "é"}


def test_a_small_file_is_refused_and_not_patched(tmp_path):
    (tmp_path / "system.txt").write_bytes("Réponds en français.\nSois bref".encode() + b"\xa0!")
    with raises_code("not_text", "line 2"):
        read_text(tmp_path / "system.txt")


def test_the_library_prints_no_guess():
    code = "from llmctl.files.text import decode; print(len(decode(b'caf\\xe9 cr\\xe8me', 'a.txt')))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == ("10", "")


def test_one_word_repeated_outweighs_a_stray_byte():
    data = "café\n".encode() * 1000 + b"the patient\x92s\n"
    assert encoding_of(io.BytesIO(data), "rows") == "utf-8"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (
            "Почему небо голубое? Объясни это простыми словами "
            "для ребёнка, который ещё не учил физику в школе, и приведи пример.",
            "cp1251",
        ),
        (
            "하늘은 왜 파란가요? 아직 학교에서 물리를 배우지 않은 아이에게 쉬운 말로 "
            "설명하고 예를 하나 들어 주세요. 그리고 노을이 붉은 이유도 알려 주세요.",
            "cp949",
        ),
    ],
)
def test_a_rarer_code_page_is_read_given_enough_words(text, encoding):
    assert decode(text.encode(encoding), "rows", warn=lambda _: None) == text


@pytest.mark.parametrize("row", ["{}", "1,{}", '{{"prompt": "{}"}}'], ids=["lines", "csv", "jsonl"])
@pytest.mark.parametrize("tail", ["zeros", "utf-16"])
def test_zero_bytes_far_into_a_file_are_never_asked(row, tail):
    """A power cut leaves zeros at the end of a file. `>>` in Windows PowerShell appends UTF-16 to it."""
    questions = [f"Question {number}" for number in range(1000)]
    header = ["id,prompt"] if "," in row else []
    sound = "".join(f"{line}\n" for line in [*header, *map(row.format, questions)]).encode()
    added = bytes(500) if tail == "zeros" else f"{row.format('Hello')}\r\n{row.format('Bye')}\r\n".encode("utf-16-le")
    prompts = list(records_of(sound + added).values())
    assert prompts[:1000] == questions and set(prompts[1000:]) == {None}


def test_json_may_spell_a_zero_character():
    assert records_of(rb'{"prompt": "a\u0000b"}') == {1: "a\0b"}
