"""The page, in a real browser against a real server."""

import json
import os
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect
from transformers import AutoTokenizer

from support.browser import Visitor, chromium
from support.cli import invoke
from support.server import PARROT, running_server, wait_for
from support.tiny import reference_logprobs, reference_model

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def server(tiny_adapter, other_adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    adapters = ("-a", f"mine={tiny_adapter}", "-a", f"other={other_adapter}")
    options = (*adapters, "--template", "chatml", "--max-tokens", 500)
    with running_server(*options, "--max-batch", 3, "--max-queue", 0, program=PARROT, cwd=folder) as running:
        running.folder = folder
        yield running


@pytest.fixture
def visit(browser):
    visitors = []
    yield lambda server, **options: visitors.append(Visitor(browser, server.url, **options)) or visitors[-1]
    for visitor in visitors:
        visitor.page.context.close()
    assert not [error for visitor in visitors for error in visitor.errors]


@pytest.fixture
def user(visit, server):
    return visit(server).ready()


def texts(request):
    return [message["content"] for message in request["messages"]]


def test_markdown_reasoning_and_figures(user, server):
    user.send("[[<think>Hmm</think># T\n**b** `c`\n\n3. x\n\n|a|b|\n|-|-:|\n|1|2|\n\n```py\nif a < b: 猫\n```]]")
    for selector, text in {
        "h2": "T",
        "strong": "b",
        "ol[start='3'] li": "x",
        "td.right": "2",
        "pre": "if a < b: 猫",
    }.items():
        expect(user.answers.locator(f".markdown {selector}")).to_have_text(text)
    expect(user.answers.get_by_text("Hmm")).to_be_hidden()
    user.answers.get_by_text("Reasoning").click()
    expect(user.answers.get_by_text("Hmm")).to_be_visible()
    expect(user.answers.locator(".figures")).to_have_text(re.compile(r"\d+ tokens"))
    assert f"Page    {server.url}/" in server.log and "/markdown" not in server.log


def test_text_stays_text_and_fetches_nothing(user, server):
    tags = f'<img src="{server.url}/a" onerror="document.title=1"><script>document.title=1</script>'
    user.send(tags)
    user.with_answer(
        f"{tags}\n\n![alt]({server.url}/b) [link]({server.url}/c) <{server.url}/d> [x](javascript:alert(1))"
    )
    expect(user.answers.locator(".markdown")).to_contain_text(
        f"alt ({server.url}/b) link ({server.url}/c) {server.url}/d"
    )
    expect(user.page.locator(".bubble")).to_have_text(tags)
    expect(user.answers.locator(".markdown p").first).to_have_text(tags)
    assert user.page.locator("#app :is(a, script, [src]:not(.brand *))").count() == 0 and user.page.title() == "llmctl"
    assert all(re.fullmatch(rf"{server.url}/(page/.*|v1/.*|markdown|)", each.url) for each in user.requests)
    with pytest.raises(Exception, match="TrustedHTML"):
        user.page.evaluate("document.body.innerHTML = 'a'")
    user.errors.clear()


def test_stop_go_on_retry_and_edit_lose_nothing(user, server, holding):
    with holding(server.folder):
        user.send("[[first^]]", wait=False)
        expect(user.answers).to_contain_text("first")
        user.box.fill("typed meanwhile")
        user.box.press("Enter")
        user.button("Stop").click()
        expect(user.answers).to_contain_text("Stopped before the end")
    user.button("Continue").click()
    expect(user.answers.locator(".markdown")).to_have_text("firstfirst")
    assert user.sent()[-1]["messages"][-1] == {"role": "assistant", "content": "first", "prefix": True}
    user.button("Retry").click()
    expect(user.page.get_by_text("2 / 2")).to_be_visible()
    user.button("Earlier try").click()
    user.page.reload()
    expect(user.answers.locator(".markdown")).to_have_text("firstfirst")
    expect(user.box).to_have_value("typed meanwhile")
    user.send("[[second]]")
    assert texts(user.sent()[-1]) == ["[[first^]]", "firstfirst", "[[second]]"]
    user.button("Edit").first.click()
    user.page.locator(".editor textarea").fill("[[edited]]")
    user.page.keyboard.press("Enter")
    user.idle()
    rows = user.download(user.button("Download all as JSONL"))
    assert list(map(texts, rows)) == [["[[first^]]", "firstfirst", "[[second]]", "second"], ["[[edited]]", "edited"]]


def test_a_reload_keeps_an_answer_that_was_arriving(user, server, holding):
    with holding(server.folder):
        user.send("[[so far^]]", wait=False)
        expect(user.answers.locator(".markdown")).to_have_text("so far")
        user.page.reload()
        expect(user.answers).to_contain_text("so farStopped")


def test_the_view_follows_an_answer_until_the_reader_scrolls_up(user, server, holding):
    lines = "line\n\n" * 30
    user.send(f"[[{lines}]]")
    with holding(server.folder):
        user.send(f"[[{lines}middle^\n\n{lines}end]]", wait=False)
        expect(user.answers.get_by_text("middle")).to_be_in_viewport()
        user.page.mouse.move(700, 300)
        user.page.mouse.wheel(0, -500)
        expect(user.answers.get_by_text("middle")).not_to_be_in_viewport()
    expect(user.answers.get_by_text("end", exact=True)).to_be_visible()
    expect(user.answers.get_by_text("middle")).not_to_be_in_viewport()
    expect(user.answers.get_by_text("end", exact=True)).not_to_be_in_viewport()


def test_two_tabs_add_to_one_chat(user, server):
    user.send("[[one]]")
    other = user.page.context.new_page()
    other.goto(server.url)
    expect(other.locator(".chip").first).to_be_visible()
    other.locator("#message").fill("[[two]]")
    other.keyboard.press("Enter")
    expect(user.answers.locator(".figures")).to_have_text(re.compile("^4 tokens"))
    expect(user.answers.locator(".markdown")).to_have_text("two")
    user.send("[[three]]")
    assert texts(user.sent()[-1]) == ["[[one]]", "one", "[[two]]", "two", "[[three]]"]


def test_settings_cut_offs_and_one_message_at_a_time(user):
    user.set(System_prompt="Label it.", Temperature=0, Longest_answer=3)
    user.page.get_by_label("No history").check()
    user.send("[[bug]]")
    user.send("[[billing]]")
    expect(user.answers).to_contain_text("Cut off at 3 tokens")
    assert user.sent()[-1].items() >= {"model": "mine", "temperature": 0, "max_tokens": 3}.items()
    rows = user.download(user.button("Download all as JSONL"))
    assert list(map(texts, rows)) == [["Label it.", "[[bug]]", "bug"], ["Label it.", "[[billing]]", "bil"]]
    assert texts(user.sent()[-1]) == texts(rows[1])[:2]


def test_a_tool_call_takes_its_result_and_the_chat_loads_in_the_terminal(user, server, tmp_path):
    user.set(Tools=json.dumps(TOOLS))
    user.send('[[<tool_call>{"name": "weather", "arguments": {"city": "北京"}}</tool_call>]]')
    expect(user.answers.locator(".calls")).to_contain_text('"city": "北京"')
    user.set(Tools="")  # The offer alone would nearly fill this model's context.
    user.page.get_by_label("The result of weather").fill("[[Sunny]]")
    user.button("Send results").click()
    expect(user.answers.locator(".markdown")).to_have_text("Sunny")
    user.idle()
    (row,) = user.download(user.page.get_by_title("Download"))
    assert [message["role"] for message in row["messages"]] == ["user", "assistant", "tool", "assistant"]
    (tmp_path / "page.jsonl").write_text(json.dumps(row), encoding="utf-8")
    invoke("chat", "--url", server.url, input="/load page.jsonl\n/save again.jsonl\n", cwd=tmp_path)
    assert json.loads((tmp_path / "again.jsonl").read_bytes()) == row


def test_side_by_side_is_one_seed_and_one_batch(user, server, holding):
    user.page.get_by_label("Side by side").check()
    with holding(server.folder):
        user.send("[[~{adapter}]]", wait=False)
        wait_for(lambda: user.page.wait_for_timeout(1) or server.metric("num_requests_running") == 3)
    user.idle()
    expect(user.answers.locator("h2 span:first-child")).to_have_text(["Base · base", "mine", "other"])
    assert len({request["seed"] for request in user.sent()}) == 1
    user.button("Go on from this").first.click()
    user.button("other").click()
    user.send("Next")
    assert [(each["model"], texts(each)[1]) for each in user.sent()[3:]] == [("base", "None"), ("mine", "None")]


def test_the_base_gets_the_system_prompt_that_the_adapter_was_trained_with(visit, tiny_adapter, tmp_path):
    row = {"system": "Label it.", "instruction": "Hi", "output": "bug"}
    (tmp_path / "rows.json").write_text(json.dumps([row] * 3), encoding="utf-8")
    with running_server("-a", tiny_adapter, "--trained-with", "rows.json", program=PARROT, cwd=tmp_path) as server:
        user = visit(server).ready()
        user.page.get_by_label("Side by side").check()
        user.send("Hi")
    assert [(each["model"], texts(each)) for each in user.sent()] == [
        (name, ["Label it.", "Hi"]) for name in ("base", "lora")
    ]


def test_blind_votes_are_tallied_and_download_as_preference_rows(user):
    user.page.get_by_label("Blind").check()
    user.page.get_by_label("No history").check()
    places = set()
    for _ in range(12):
        user.send("[[{adapter}]]")
        assert not re.search("mine|other|Base|tokens|Request", user.page.locator(".turn").last.inner_text())
        base = user.answers.filter(has_text="None")
        places.add(base.locator("h2").inner_text())
        base.get_by_role("button", name="This is best").click()
        expect(base.locator("h2")).to_contain_text("Base · base")
    user.send("[[same]]")
    user.button("No difference").click()
    user.page.reload()
    user.button("Votes").click()
    assert len(places) > 1
    expect(user.page.locator(".tally tbody tr").first.locator("th, td.right")).to_have_text(
        ["Base · base", "12", "1", "13"]
    )
    rows = user.download(user.button("Download preference rows (24)"))
    wanted = {
        "prompt": [{"role": "user", "content": "[[{adapter}]]"}],
        "chosen": [{"role": "assistant", "content": "None"}],
    }
    assert all(row.keys() == {*wanted, "rejected"} and row.items() >= wanted.items() for row in rows)
    assert len({row["rejected"][0]["content"] for row in rows} - {"None"}) == 2


def test_the_token_view_has_the_probabilities_of_transformers(visit, tiny_base, tiny_adapter):
    with running_server("-a", tiny_adapter, "--dtype", "fp32", "--max-tokens", 2, "--threads", 1) as server:
        user = visit(server)
        user.send("Hi")
        user.with_answer("OK 猫")
        user.button("What changed").click()
        tokens = user.page.locator(".plain > .token")
        expect(tokens).to_have_text(["O", "K", " ", "猫"])
    tokenizer = AutoTokenizer.from_pretrained(tiny_base)
    ids = tokenizer.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nOK 猫")
    ours, base = (reference_logprobs(reference_model(tiny_base, each), ids)[-7:-1] for each in (tiny_adapter, None))
    gains = np.add.reduceat((ours - base)[range(6), ids[-6:]], range(4))
    script = "all => all.map(each => each.style.getPropertyValue('--strength') * (each.matches('.up') ? 5 : -5))"
    np.testing.assert_allclose(tokens.evaluate_all(script), gains.clip(-5, 5), atol=0.01)
    tokens.first.focus()
    user.page.keyboard.press("ArrowRight")
    shown = user.page.locator(".token-detail").inner_text()
    assert shown.startswith('"K" has')
    wanted = 100 * np.exp([ours[1, ids[-5]], base[1, ids[-5]], base[1].max()])
    np.testing.assert_allclose(list(map(float, re.findall(r"([\d.]+)%", shown))), wanted, rtol=0.06)


def test_the_key_comes_first_and_the_shown_lines_run(visit, parrot):
    user = visit(parrot)
    user.page.get_by_label("API key").fill("错 key")
    user.page.keyboard.press("Enter")
    expect(user.page.get_by_role("alert")).to_have_text("That is not the server's key.")
    assert "tiny" not in user.page.content()
    user.page.get_by_label("API key").fill(parrot.key)
    user.page.keyboard.press("Enter")
    said = 'it\'s "$HOME" \\ `x` 猫'
    user.send(f"[[{said}]]")
    user.button("Request").click()
    expect(user.page.locator("dialog pre")).to_have_count(3)
    prompt, curl, python = user.page.locator("dialog pre").all_text_contents()
    assert (
        prompt.endswith(f"user\n[[{said}]]<|im_end|>\n<|im_start|>assistant\n")
        and parrot.key not in user.page.content()
    )
    env = os.environ | {"LLMCTL_API_KEY": parrot.key, "no_proxy": "*", "PYTHONUTF8": "1"}
    assert subprocess.check_output([sys.executable, "-c", python], env=env).decode().strip() == said
    if shutil.which("curl") and os.name != "nt":
        assert (
            json.loads(subprocess.check_output(curl, shell=True, env=env))["choices"][0]["message"]["content"] == said
        )
    user.page.keyboard.press("Escape")
    user.page.locator("#open-load.warned").click()
    expect(user.page.locator("dialog")).to_contain_text("1,234,567")
    expect(user.page.locator("dialog .notice")).to_contain_text("--max-seq 50000 is lowered")


def test_a_full_context_and_a_full_queue_are_explained(user, server, holding):
    user.send("[[a]]")
    user.send("x" * 100_000)
    expect(user.page.get_by_role("alert")).to_contain_text("more than the model's context")
    user.button("Ask in a new chat").click()
    user.idle()
    assert len(user.sent()[-1]["messages"]) == 1
    body = {"prompt": "[[~]]", "n": 3, "stream": True, "max_tokens": -1}
    with holding(server.folder), server.http.stream("POST", "/v1/completions", json=body):
        user.send("[[b]]")
        expect(user.answers.get_by_role("alert")).to_contain_text("queue is full")
    wait_for(lambda: server.metric("num_requests_running") == 0)
    user.button("Try again").click()
    expect(user.answers.locator(".markdown")).to_have_text("b")
    assert texts(user.sent()[-1]) == ["[[b]]"]


def test_loading_and_a_lost_server_are_explained_and_outlived(visit, tiny_base, tmp_path, holding):
    model = shutil.copytree(tiny_base, tmp_path / "tiny")
    (model / "hold").touch()
    with running_server("-m", model, program=PARROT, cwd=tmp_path, wait=False) as server, holding(tmp_path):
        user = visit(server)
        expect(user.page.locator("#banner")).to_contain_text("loading")
        user.box.fill("[[half^ whole]]")
        user.box.press("Enter")
        (model / "hold").unlink()
        user.ready().box.press("Enter")
        expect(user.answers.locator(".markdown")).to_have_text("half")
        server.process.kill()
        expect(user.page.locator("#banner")).to_contain_text("cannot be reached")
        expect(user.answers).to_contain_text("halfThe connection to the server was lost.")
    with running_server("-m", model, "--port", server.http.base_url.port, program=PARROT):
        expect(user.page.locator("#banner")).to_be_hidden()
        user.button("Try again").click()
        expect(user.answers.locator(".markdown")).to_have_text("half whole")


def test_chinese_on_a_dark_phone_where_an_input_methods_enter_does_not_send(visit, server):
    user = visit(server, locale="zh-CN", color_scheme="dark", viewport={"width": 360, "height": 640}).ready()
    session = user.page.context.new_cdp_session(user.page)
    session.send("Input.imeSetComposition", {"text": "mao", "selectionStart": 3, "selectionEnd": 3})
    session.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    session.send("Input.insertText", {"text": "猫"})
    expect(user.box).to_have_value("猫")
    user.page.get_by_label("并排对比").check()
    user.send("[[" + "w" * 99 + "\n```\n" + "x" * 99 + "\n```]]")
    expect(user.answers.locator("pre")).to_have_count(3)
    assert len(user.sent()) == 3 and user.button("发送").is_visible()
    assert user.page.evaluate(
        "['scroll', 'composer', 'app'].every(id => window.document.getElementById(id).scrollWidth <= 360)"
    )
    assert user.page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 24, 27)"
    user.button("对话").click()
    user.button("English").click()
    expect(user.button("New chat")).to_be_visible()


def test_the_keyboard_alone_reaches_every_control(user):
    user.page.keyboard.type("[[a")
    user.page.keyboard.press("Shift+Enter")
    user.page.keyboard.type("b]]\n")
    user.idle()
    assert texts(user.sent()[0]) == ["[[a\nb]]"]
    reached = []
    for _ in range(40):
        user.page.keyboard.press("Tab")
        reached.append(user.page.evaluate("document.activeElement.dataset.action ?? document.activeElement.id"))
    controls = "new mine base open-settings open-load copy tokens request retry edit blind send"
    assert set(reached) >= set(controls.split())
    user.button("Retry").focus()
    user.page.keyboard.press("Enter")
    expect(user.page.get_by_text("2 / 2")).to_be_visible()
    expect(user.box).to_be_focused()


PIECES = ["Some words, *and* **more**. ", "\n", "\n\n", "\n\n", "- item\n", "  - inner\n", "1. one\n"]
PIECES += ["\n```\ncode\n\n```\n", "# Title\n"]
PIECES += ["|a|b|\n|-|-|\n|1|2|\n", "> quote\n", "---\n", "    indented\n", "猫🙂", "\r\n", "===\n"]
GROWING = """async ([text, cuts]) => {
    const { Markdown } = await import("./page/markdown.js");
    const [later, own] = [setTimeout, fetch];
    let sent = 0;
    window.setTimeout = (call) => later(call);
    window.fetch = (path, options) => (sent += options.body.length, own(path, options));
    const [grown, whole] = [new Markdown(), new Markdown()];
    let first;
    for (const cut of cuts) {
        await grown.show(text.slice(0, cut));
        if (cut > text.length / 10) first ??= grown.element.firstChild;
    }
    const total = sent;
    await whole.show(text);
    return [grown.element.innerHTML, whole.element.innerHTML, total, first === grown.element.firstChild];
}"""


def test_a_long_answer_is_drawn_in_step_with_its_length_and_ends_as_if_whole(user):
    chance = random.Random(0)
    text = "".join(chance.choices(PIECES, k=2000))  # Over 4,000 tokens.
    length = len(text.encode("utf-16-le")) // 2
    grown, whole, sent, is_kept = user.page.evaluate(
        GROWING, [text, [*sorted(chance.sample(range(length), 300)), length]]
    )
    assert grown == whole and whole.count("<table>") > 10 and is_kept
    assert length > 16_000 and sent < 5 * length
