"""The chat in a real pseudo-terminal, read through a terminal emulator."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

pytest.importorskip("termios")

from support.terminal import Terminal

CTRL_C, CTRL_D, ALT_ENTER, UP = "\x03", "\x04", "\x1b\r", "\x1b[A"


def start(folder, replies=None, env=None, **script):
    (folder / "script.json").write_text(json.dumps({"replies": replies or {}} | script), encoding="utf-8")
    env = {"PYTHONPATH": str(Path(__file__).parent.parent)} | (env or {})
    terminal = Terminal([sys.executable, "-m", "support.scripted", "script.json", "chat"], cwd=folder, env=env)
    terminal.wait("Using the scripted engine.")
    return terminal


def send(terminal, keys):
    """Type, press Enter, and wait for the next prompt. Returns the lines in between."""
    before = terminal.text.count("\n")
    terminal.type(keys + "\r")
    terminal.wait(lambda text: text.count("\n") > before and text.endswith("\n\n>"))
    return terminal.text.split("\n")[before + 1 : -2]


def test_typing_while_the_model_loads(tmp_path):
    with start(tmp_path, load_after="loaded") as terminal:
        terminal.wait("Loading weights: 25% of 4.0 MB")
        terminal.type("early\r")
        terminal.wait(lambda text: re.search(r"> early\n. Loading weights", text))
        (tmp_path / "loaded").touch()
        terminal.wait("> early\nmine heard early\n")
        terminal.type(CTRL_D)
        assert terminal.finish() == 0
        assert "Loading" not in terminal.text


@pytest.mark.parametrize("switched_off", ["0", "1"])
def test_what_is_typed_is_kept_on_disk_unless_that_is_switched_off(tmp_path, switched_off):
    with start(
        tmp_path, env={"XDG_STATE_HOME": str(tmp_path / "state"), "LLMCTL_NO_HISTORY": switched_off}
    ) as terminal:
        send(terminal, "my secret")
    is_kept = any(b"my secret" in path.read_bytes() for path in tmp_path.rglob("history"))
    assert is_kept == (switched_off == "0")


def test_ctrl_d_during_a_slow_command_is_kept_and_the_terminal_is_given_back(tmp_path):
    os.mkfifo(tmp_path / "slow.jsonl")
    with start(tmp_path) as terminal:
        terminal.type("/load slow.jsonl\r")
        with open(tmp_path / "slow.jsonl", "w", encoding="utf-8") as slow:  # Returns once the command is reading.
            terminal.type(CTRL_D)
            assert not terminal.child.getecho()
            slow.write('{"prompt": "Hi"}\n')
        assert terminal.finish() == 0 and terminal.child.getecho()


def test_a_failed_load_ends_the_prompt_and_keeps_what_was_typed(tmp_path):
    with start(tmp_path, load_after="loaded", load_error="No base.") as terminal:
        terminal.type("a long question")
        terminal.wait("> a long question")
        (tmp_path / "loaded").touch()
        assert terminal.finish() == 1
        assert terminal.text.endswith("error: No base.\nMend it.")
    with start(tmp_path) as terminal:
        terminal.type(UP)
        terminal.wait("> a long question")


def test_leaving_during_a_load_does_not_wait_for_it(tmp_path):
    with start(tmp_path, load_after="never") as terminal:
        terminal.type(CTRL_C)
        terminal.wait("Press Ctrl-C again")
        terminal.type(CTRL_C)
        assert terminal.finish() == 130


def test_answers_taller_than_the_window_appear_exactly_once(tmp_path):
    marks = [f"m{n:03}" for n in range(150)]
    code = "```python\n" + "".join(f"{mark} = 1\n" for mark in marks[:30]) + "```\n"
    items = "".join(f"{n + 1}. {mark}\n" for n, mark in enumerate(marks[30:60]))
    table = "| a | b |\n|---|---|\n" + "".join(f"| {m} | {'wide ' * (n // 2)} |\n" for n, m in enumerate(marks[60:90]))
    prose = " ".join(f"{mark} and then a great many more words that wrap" for mark in marks[90:120])
    steps = [{"think": "\n".join(marks[120:])}, f"{code}\n{items}\n{table}", {"wait": "go"}, f"\n{prose}"]
    with start(tmp_path, {"tall": steps}, pause=0.0003) as terminal:
        terminal.type("tall\r")
        terminal.wait("m089")  # Shown while the answer is still open.
        (tmp_path / "go").touch()
        terminal.wait("tokens/s")
        assert re.findall(r"m\d{3}", terminal.text) == marks[120:] + marks[:120]
        drawing = terminal.raw[terminal.raw.index("m120") : terminal.raw.index("tokens/s")]
        assert not re.search(r"\x1b\[(\d?J|2K)", drawing)  # Nothing is blanked and then redrawn.


def test_what_an_answer_looks_like(tmp_path):
    chinese = "在 Python 中，" + "列表是一种常用的数据结构，" * 6
    nasty = "[bold]a[/] :smile: \x1b[2J\x1b]0;title\x07 \x9b1m &#27; <b>x</b>"
    text = f"**strong**\n\n```python\ndef f(): pass\n```\n{nasty}\n\n{chinese}"
    with start(tmp_path, {"q": [{"think": "pondering"}, text, {"call": ["find", '{"q": "\x1b"}']}]}) as terminal:
        lines = send(terminal, "q")
        assert terminal.cell("strong").bold
        assert terminal.cell("def f").fg != "default"
        assert re.search(r"\x1b\[2;3mpondering", terminal.raw)  # The emulator has no notion of dim.
        assert "[bold]a[/] :smile: ␛[2J␛]0;title␇ �1m &#27; <b>x</b>" in lines
        assert terminal.screen.title == ""
        assert 'tool call: find({"q": "␛"})' in lines
        wrapped = [line for line in lines if re.search("[列构]", line)]
        assert "".join(wrapped) == chinese
        assert [len(line.encode("gbk")) for line in wrapped] == [68, 68, 34]


def test_no_color(tmp_path):
    with start(tmp_path, {"q": ["# Title\n```python\ndef f(): pass\n```"]}, {"NO_COLOR": "1"}) as terminal:
        assert "def f(): pass" in send(terminal, "q")
        send(terminal, "/nope")
        assert {(cell.fg, cell.bg) for row in terminal.rows() for cell in row} == {("default", "default")}


def test_ctrl_c_stops_the_answer_and_the_chat_goes_on(tmp_path):
    with start(tmp_path, {"q": ["so far", {"wait": "never"}, "the rest"]}) as terminal:
        terminal.type("q\r")
        terminal.wait("so far")
        terminal.type(CTRL_C)
        terminal.wait("so far\nmine · stopped\n\n>")
        terminal.wait(lambda _: (tmp_path / "never.cancelled").exists())
        terminal.type("dropped" + CTRL_C)
        terminal.wait("> dropped\n>")
        assert "<user>q\n<assistant>so far\n<user>next" in "\n".join(send(terminal, "/prompt next"))
        assert not terminal.screen.cursor.hidden


def test_keys_pressed_during_an_answer_wait_for_the_next_prompt(tmp_path):
    with start(tmp_path, {"q": ["first", {"wait": "go"}, " half"]}) as terminal:
        terminal.type("q\r")
        terminal.wait("first")
        terminal.type("ahead\r")
        (tmp_path / "go").touch()
        terminal.wait("> ahead\nmine heard ahead")
        assert "> q\nfirst half\nmine" in terminal.text


def test_several_lines_and_completion(tmp_path):
    with start(tmp_path) as terminal:
        for keys in (f"a{ALT_ENTER}b", "c\\\rd", "\x1b[200~e\r\nf\x1b[201~", "g\x1b\nh"):
            send(terminal, keys)
        for typed, completed in (("/adap", "/adapter"), (" mi", "/adapter mine"), ("\x15/load scr", "script.json")):
            terminal.type(typed)
            terminal.wait(lambda text, end=completed: end.split()[-1] in text.rpartition("\n>")[2])  # The menu.
            terminal.type("\t")
            terminal.wait(lambda text, end=completed: re.search(f"^> .*{end}$", text, re.MULTILINE))
        terminal.type("\x15/save a.jsonl\r/exit\r")
        assert terminal.finish() == 0
    messages = json.loads((tmp_path / "a.jsonl").read_bytes())["messages"]
    assert [message["content"] for message in messages[::2]] == ["a\nb", "c\nd", "e\nf", "g\nh"]


def test_compare_runs_side_by_side(tmp_path):
    tall = "".join(f"\n第{n}行 text" for n in range(30))
    with start(tmp_path, {"q": ["started", {"wait": "go"}, tall]}, pause=0.001) as terminal:
        terminal.type("/compare q\r")
        terminal.wait(lambda text: re.search(r"started +│ started", text))  # Both, while neither is done.
        (tmp_path / "go").touch()
        terminal.wait(lambda text: text.endswith("tokens/s\n\n>"))
        assert re.findall(r"第(\d+)行 text +│ 第\1行", terminal.text) == [str(n) for n in range(30)]
        assert len({[cell.data for cell in row].index("│") for row in terminal.rows() if row[0].data == "第"}) == 1
