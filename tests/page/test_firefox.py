"""The main jobs in Firefox."""

import json

import pytest

from support.browser import contents
from support.firefox import ENTER, firefox
from support.server import wait_for


def send(tab, text, until):
    tab.click("#message")
    tab.type(text + ENTER)
    tab.wait_for(".turn:last-child .bubble", text)
    tab.wait_for(".turn:last-child", until)


def downloaded(path):
    data = wait_for(lambda: path.exists() and path.read_bytes())
    return [json.loads(line) for line in data.splitlines()]


@pytest.mark.slow
def test_settings_two_tabs_a_reload_an_edit_a_vote_and_the_downloads(stage, tmp_path):
    with firefox(tmp_path) as browser:
        first = browser.open(stage.url)
        first.click("button", "Settings")
        first.type("Be brief.")
        first.click("dialog .grid .field:first-child input")
        first.type("0,7")
        first.click("dialog header button")
        send(first, "你好", until="Retry")
        assert contents(stage.requests()[-1]) == ["Be brief.", "你好"]
        assert stage.requests()[-1]["temperature"] == 0.7

        send(first, "hold", until="answer")
        second = browser.open(stage.url)
        second.wait_for(".answer", "in another tab")
        first.reload()
        first.wait_for(".answer", "Stopped before the end")
        second.click("button", "Continue")
        first.wait_for(".markdown", ", continued")
        continued = first.texts(".markdown")

        first.click(".turn:last-child button", "Edit")
        first.type(" same" + ENTER)
        first.wait_for(".version", "2 / 2")
        stage.release()
        first.wait_for(".turn:last-child", "the same")
        assert second.texts(".markdown") == continued

        second.click("button", "New chat")
        second.click("#blind")
        send(second, "named", until="This is best")
        winner = second.texts(".markdown")[-1]
        second.click("button", "This is best")
        first.click("button", "Download all")
        rows = downloaded(tmp_path / "chats.jsonl")
        assert [contents(row)[-1] for row in rows] == [continued[-1], "the same", winner]
        first.reload()
        first.click("button", "Votes")
        first.click("button", "Download preference rows")
        (row,) = downloaded(tmp_path / "preferences.jsonl")
        assert (contents(row, "prompt"), contents(row, "chosen")) == (["Be brief.", "named"], [winner])
        assert not browser.errors
