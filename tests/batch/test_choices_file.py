"""--choices @FILE, however the file was saved."""

import pytest

from llmctl.api.row_files import read_form
from llmctl.core.errors import LlmctlError

LABELS = ("账单问题", "程序错误, 闪退", "其他咨询")


def choices_in(path, data):
    path.write_bytes(data)
    return read_form(None, f"@{path}").choices


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \n\n  "])
def test_any_encoding_and_line_end(tmp_path, encoding, line_end):
    assert choices_in(tmp_path / "a,b.txt", line_end.join([*LABELS, LABELS[0]]).encode(encoding)) == LABELS


def test_a_spreadsheets_quotes_come_off(tmp_path):
    assert choices_in(tmp_path / "l.csv", b'"a, b"\r\n"say ""hi"""\r\n5" disk\r\n') == ("a, b", 'say "hi"', '5" disk')


@pytest.mark.parametrize("data", [b"a,\nb,\n,\n", b"sep=;\na;\nb;", b"```csv\na\nb\n```", b"a\r\nb\r\n\x1a"])
def test_what_programs_put_around_a_list_is_no_choice(tmp_path, data):
    assert choices_in(tmp_path / "l.csv", data) == ("a", "b")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("l.txt", b""),
        ("l.txt", b"a,b,c"),
        ("l.txt", b"0\ta\n1\tb"),
        ("l.csv", b"0,a\n1,b"),
        ("l.csv", b'"a\nb"\nc'),
        ("l.txt", b"card\n\x1b[32mrefund\x1b[0m"),
        ("l.json", b'[\n"a",\n"b"\n]'),
    ],
)
def test_a_file_that_is_not_one_a_line_is_refused(tmp_path, name, data):
    with pytest.raises(LlmctlError) as caught:
        choices_in(tmp_path / name, data)
    assert caught.value.code == "bad_choices_file"


def test_a_missing_file_is_named_and_a_list_may_start_with_the_sign():
    with pytest.raises(LlmctlError) as caught:
        read_form(None, "@no-such-labels.txt")
    assert caught.value.code == "file_not_found"
    assert read_form(None, "@alice,@bob").choices == ("@alice", "@bob")
