"""The page, in a real browser against a real server. tests/page has those that a scripted engine serves."""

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

from support.browser import Visitor, chromium, contents
from support.cli import invoke
from support.server import PARROT, running_server, wait_for
from support.tiny import reference_logprobs, reference_model

pytestmark = pytest.mark.slow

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
    assert all(re.fullmatch(rf"{server.url}/(page/.*|v1/.*|markdown|tokenize|)", each.url) for each in user.requests)
    with pytest.raises(Exception, match="TrustedHTML"):
        user.page.evaluate("document.body.innerHTML = 'a'")
    user.errors.clear()


def test_stop_go_on_retry_and_edit_lose_nothing(user, server, holding):
    with holding(server.folder):
        user.send("[[first^]]", wait=False)
        expect(user.answers).to_contain_text("first")
        user.type(user.box, "typed meanwhile")
        user.page.keyboard.press("Enter")
        user.button("Stop").click()
        expect(user.answers).to_contain_text("Stopped before the end")
    user.button("Continue").click()
    expect(user.answers.locator(".markdown")).to_have_text("firstfirst")
    assert user.sent()[-1]["messages"][-1] == {"role": "assistant", "content": "first", "prefix": True}
    user.idle()
    assert [len(body["messages"]) for body in user.shown_requests(user.answers)] == [1, 2]
    user.start(user.button("Retry"))
    expect(user.page.get_by_text("2 / 2")).to_be_visible()
    user.button("Earlier version").click()
    user.page.reload()
    expect(user.answers.locator(".markdown")).to_have_text("firstfirst")
    expect(user.box).to_have_value("typed meanwhile")
    user.send("[[second]]")
    assert contents(user.sent()[-1]) == ["[[first^]]", "firstfirst", "[[second]]"]
    user.edit(0, "[[edited]]")
    assert list(map(contents, user.download_chats())) == [
        ["[[first^]]", "first"],
        ["[[first^]]", "firstfirst", "[[second]]", "second"],
        ["[[edited]]", "edited"],
    ]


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


def test_one_message_at_a_time_and_a_cut_off_answer_that_is_given_more_room(user):
    user.set(System_prompt="Label it.", Temperature=0, Longest_answer=4)
    user.switch("No history")
    user.send("[[bug]]")
    user.send("[[billing]]")
    expect(user.answers).to_contain_text("Cut off by the length limit")
    assert user.sent()[-1].items() >= {"model": "mine", "temperature": 0, "max_tokens": 4}.items()
    whole, cut = user.download_chats()
    assert contents(whole) == ["Label it.", "[[bug]]", "bug"]
    assert contents(cut) == contents(user.sent()[-1]) == ["Label it.", "[[billing]]"]
    assert cut["unfinished_answer"] == {"role": "assistant", "content": "bill", "reason": "length"}
    user.set(Longest_answer=20)
    user.start(user.button("Continue"))
    expect(user.texts).to_have_text("billbilling")
    assert [body["max_tokens"] for body in user.shown_requests(user.answers)] == [4, 20]


def test_rows_with_unfinished_and_other_answers_load_in_the_terminal(user, server, tmp_path):
    user.switch("Side by side")
    user.set(Longest_answer=2)
    user.send("[[long]]")
    user.send("[[longer]]")
    (row,) = user.download_chats()
    assert row.keys() == {"messages", "unfinished_answer", "other_answers"} and row["messages"][1]["weight"] == 0
    (tmp_path / "page.jsonl").write_text(json.dumps(row), encoding="utf-8")
    done = invoke("generate", "--url", server.url, "-i", "page.jsonl", "-o", "-", cwd=tmp_path)
    assert json.loads(done.stdout)["generation"]["text"] == "longer"
    invoke("chat", "--url", server.url, input="/load page.jsonl\n/save again.jsonl\n", cwd=tmp_path)
    assert contents(json.loads((tmp_path / "again.jsonl").read_bytes()))[:2] == ["[[long]]", "lo"]


def test_a_tool_call_takes_its_result_and_the_chat_loads_in_the_terminal(user, server, tmp_path):
    user.set(Tools=json.dumps(TOOLS))
    user.send('[[<tool_call>{"name": "weather", "arguments": {"city": "北京"}}</tool_call>]]')
    expect(user.answers.locator(".calls")).to_contain_text('"city": "北京"')
    user.set(Tools="")  # The offer alone would nearly fill this model's context.
    user.type(user.page.get_by_label("The result of weather"), "[[Sunny]]")
    expect(user.reload().page.get_by_label("The result of weather")).to_have_value("[[Sunny]]")
    user.start(user.button("Send results"))
    expect(user.answers.locator(".markdown")).to_have_text("Sunny")
    with_tools, row = user.download(user.page.get_by_title("Download"))
    assert with_tools["tools"] == TOOLS and "tools" not in row
    assert [message["role"] for message in row["messages"]] == ["user", "assistant", "tool", "assistant"]
    (tmp_path / "page.jsonl").write_text(json.dumps(row), encoding="utf-8")
    invoke("chat", "--url", server.url, input="/load page.jsonl\n/save again.jsonl\n", cwd=tmp_path)
    assert json.loads((tmp_path / "again.jsonl").read_bytes()) == row


def test_side_by_side_is_one_seed_and_one_batch(user, server, holding):
    user.switch("Side by side")
    with holding(server.folder):
        user.send("[[~{adapter}]]", wait=False)
        wait_for(lambda: user.page.wait_for_timeout(1) or server.metric("num_requests_running") == 3)
    user.idle()
    expect(user.answers.locator("h2 span:first-child")).to_have_text(["Base · base", "mine", "other"])
    assert len({request["seed"] for request in user.sent()}) == 1
    user.button("Go on from this").first.click()
    user.button("other").click()
    user.send("Next")
    assert [(each["model"], contents(each)[1]) for each in user.sent()[3:]] == [("base", "None"), ("mine", "None")]


def test_the_base_gets_the_system_prompt_that_the_adapter_was_trained_with(visit, tiny_adapter, tmp_path):
    row = {"system": "Label it.", "instruction": "Hi", "output": "bug"}
    (tmp_path / "rows.json").write_text(json.dumps([row] * 3), encoding="utf-8")
    with running_server("-a", tiny_adapter, "--trained-with", "rows.json", program=PARROT, cwd=tmp_path) as server:
        user = visit(server).ready()
        user.switch("Side by side")
        user.send("Hi")
    assert [(each["model"], contents(each)) for each in user.sent()] == [
        (name, ["Label it.", "Hi"]) for name in ("base", "lora")
    ]


def test_the_token_view_has_the_probabilities_of_transformers(visit, tiny_base, tiny_adapter):
    with running_server("-a", tiny_adapter, "--dtype", "fp32", "--max-tokens", 2, "--threads", 1) as server:
        user = visit(server)
        user.send("Hi")
        user.with_answer("OK 猫")
        user.send("A later turn")
        user.button("What changed").first.click()
        tokens = user.page.locator(".plain > .token")
        expect(tokens).to_have_text(["O", "K", " ", "猫"])
        expect(tokens.first).to_be_focused()
    tokenizer = AutoTokenizer.from_pretrained(tiny_base)
    ids = tokenizer.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nOK 猫")
    ours, base = (reference_logprobs(reference_model(tiny_base, each), ids)[-7:-1] for each in (tiny_adapter, None))
    gains = np.add.reduceat((ours - base)[range(6), ids[-6:]], range(4))
    script = "all => all.map(each => each.style.getPropertyValue('--strength') * (each.matches('.up') ? 5 : -5))"
    np.testing.assert_allclose(tokens.evaluate_all(script), gains.clip(-5, 5), atol=0.01)
    user.page.keyboard.press("ArrowRight")
    shown = user.page.locator(".token-detail").inner_text()
    assert shown.startswith('"K" has')
    wanted = 100 * np.exp([ours[1, ids[-5]], base[1, ids[-5]], base[1].max()])
    np.testing.assert_allclose(list(map(float, re.findall(r"([\d.]+)%", shown))), wanted, rtol=0.06)
    details = []
    for token in tokens.all():
        token.hover()
        details.append(user.page.locator(".token-detail").inner_text())
    assert "\ufffd" not in "".join(details) and "a part of a character" in "".join(details)


def test_the_key_comes_first_and_the_shown_lines_run(visit, parrot):
    user = visit(parrot)
    user.type(user.page.get_by_label("API key"), "错 key")
    user.page.keyboard.press("Enter")
    expect(user.page.get_by_role("alert")).to_have_text("That is not the server's key.")
    assert "tiny" not in user.page.content()
    user.type(user.page.get_by_label("API key"), parrot.key)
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
    user.start(user.button("Ask in a new chat"))
    assert len(user.sent()[-1]["messages"]) == 1
    body = {"prompt": "[[~]]", "n": 3, "stream": True, "max_tokens": -1}
    with holding(server.folder), server.http.stream("POST", "/v1/completions", json=body):
        user.send("[[b]]")
        expect(user.answers.get_by_role("alert")).to_contain_text("queue is full")
    wait_for(lambda: server.metric("num_requests_running") == 0)
    user.button("Try again").click()
    expect(user.answers.locator(".markdown")).to_have_text("b")
    assert contents(user.sent()[-1]) == ["[[b]]"]


def test_loading_and_a_lost_server_are_explained_and_outlived(visit, tiny_base, tmp_path, holding):
    model = shutil.copytree(tiny_base, tmp_path / "tiny")
    (model / "hold").touch()
    with running_server("-m", model, program=PARROT, cwd=tmp_path, wait=False) as server, holding(tmp_path):
        user = visit(server)
        expect(user.page.locator("#banner")).to_contain_text("loading")
        user.type(user.box, "[[half^ whole]]")
        user.page.keyboard.press("Enter")
        (model / "hold").unlink()
        user.ready().button("Send").click()
        expect(user.answers.locator(".markdown")).to_have_text("half")
        server.process.kill()
        expect(user.page.locator("#banner")).to_contain_text("cannot be reached")
        expect(user.answers).to_contain_text("halfThe connection to the server was lost.")
    with running_server("-m", model, "--port", server.http.base_url.port, program=PARROT):
        expect(user.page.locator("#banner")).to_be_hidden()
        user.button("Try again").click()
        expect(user.answers.locator(".markdown")).to_have_text("half whole")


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
