"""Images over HTTP: the three protocols, --url and the page."""

import base64
import json
import os
import socket

import pytest
from playwright.sync_api import expect

from llmctl import Request
from llmctl.core import limits
from llmctl.prompts.messages import read_chat
from support.browser import Visitor, chromium
from support.cli import invoke
from support.server import running_server
from support.vision import as_openai, data_url, encoded, picture, turn

URL, SHORT = data_url(picture(1)), ("--temperature", 0, "--max-tokens", 5)
DATA = URL.partition(",")[2]


@pytest.fixture(scope="module")
def server(lora):
    with running_server("-a", lora, *SHORT, "--dtype", "fp32") as running:
        yield running


def answer(server, *parts, **fields):
    reply = server.openai.chat.completions.create(model="lora", messages=as_openai([turn(*parts)]), **fields)
    return reply.choices[0].message.content


def image_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def test_the_three_protocols_agree_with_generate(server, lora, folder):
    local = invoke(
        "generate", "-a", lora, *SHORT, "--dtype", "fp32", "--image", folder / "data/图 片/a.png", "What?", "--json"
    )
    expected = json.loads(local.stdout)
    assert answer(server, picture(1), "What?") == expected["text"] != answer(server, picture(2), "What?")
    content = [{"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    reply = server.openai.responses.create(model="lora", input=[{"role": "user", "content": content}])
    assert reply.output_text == expected["text"]
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
    asked = {"model": "lora", "messages": [{"role": "user", "content": [block, {"type": "text", "text": "What?"}]}]}
    with server.anthropic.messages.stream(max_tokens=5, **asked) as stream:
        assert stream.get_final_text() == expected["text"]
    assert server.anthropic.messages.count_tokens(**asked).input_tokens == expected["usage"]["prompt_tokens"]


def test_a_tools_result_may_be_an_image(server):
    call = {"type": "tool_use", "id": "1", "name": "shot", "input": {}}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}

    def tokens(content):
        turns = [
            ("user", "Look"),
            ("assistant", [call]),
            ("user", [{"type": "tool_result", "tool_use_id": "1", "content": content}]),
        ]
        messages = [{"role": role, "content": said} for role, said in turns]
        return server.anthropic.messages.count_tokens(model="lora", messages=messages).input_tokens

    assert tokens([block]) == tokens("") + 22


def test_no_address_is_fetched_and_no_path_opened(server, folder):
    path = str(folder / "data/图 片/a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        asked = [("/v1/chat/completions", "messages", image_part(url)) for url in (address, path, f"file://{path}")]
        asked += [
            ("/v1/chat/completions", "messages", {"type": "image", key: path}) for key in ("image", "path", "url")
        ]
        asked += [("/v1/responses", "input", {"type": "input_image", key: address}) for key in ("image_url", "file_id")]
        asked += [("/v1/messages", "messages", {"type": "image", "source": {"type": "url", "url": address}})]
        for route, key, part in asked:
            reply = server.post(route, **{key: [{"role": "user", "content": [part]}]})
            assert reply.status_code == 400 and "fetches no address" in reply.text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "图片必须以" in server.chat([image_part(path)], headers={"Accept-Language": "zh"}).text
    for url, words in [
        ("data:image/png;base64,%%", "not valid base64"),
        (URL[:222], "damaged"),
        ("data:;base64,", "not a PNG"),
    ]:
        reply = server.chat([image_part(url)])
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_image") and words in reply.text


def test_only_images_may_pass_the_body_limit(server):
    def padded(size):
        return image_part("data:image/png;base64," + base64.b64encode(encoded(picture(1)) + os.urandom(size)).decode())

    assert server.chat([padded(19 * limits.MIB)]).status_code == 200
    assert server.chat([padded(13 * limits.MIB)] * 2).status_code == 413
    assert server.chat([image_part(URL), {"type": "text", "text": "a" * limits.BODY_BYTES}]).status_code == 413


def test_low_detail_shrinks_an_image_first():
    parts = [image_part(data_url(picture(size=(1024, 64))), detail=detail) for detail in ("low", "high")]
    low, high = read_chat(Request(messages=[{"role": "user", "content": parts}])).images
    assert (low.decode().size, high.decode().size) == ((512, 32), (1024, 64)) and low.digest != high.digest


def test_url_answers_and_scores_as_this_machine_does(server, lora, folder):
    rows = folder / "data" / "rows.jsonl"
    lines = [{"query": "What?", "response": "Cat", "image": f"图 片/{name}.png"} for name in "ab"]
    rows.write_text("\n".join(map(json.dumps, lines)), encoding="utf-8")
    places = [("--url", server.url), ("-a", lora, "--dtype", "fp32")]
    there, here = (invoke("generate", *place, *SHORT, "-i", rows, "-o", "-").stdout for place in places)
    assert there == here and here.count("generation") == 2
    there, here = (
        json.loads(invoke("compare", *place, "-i", rows, "--loss-only", "--json").stdout) for place in places
    )
    assert [x["loss"] for x in there["models"]] == pytest.approx([x["loss"] for x in here["models"]], abs=1e-4)


@pytest.mark.slow
def test_the_page_takes_pasted_dropped_and_chosen_images(server, folder):
    give = """([kind, data, type]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], "x", { type }));
        const options = { clipboardData: transfer, dataTransfer: transfer, bubbles: true, cancelable: true };
        const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options);
        document.getElementById("message").dispatchEvent(event);
    }"""
    with chromium() as browser:
        user = Visitor(browser, server.url).ready()
        page, attached = user.page, user.page.locator("#attached img")
        page.evaluate(give, ["drop", DATA, "application/pdf"])
        expect(page.locator("#banner")).to_contain_text("x is not a whole PNG")
        for name in ("words.png", "words.pdf"):
            (folder / name).write_text("Words", encoding="utf-8")
            page.locator("#files").set_input_files(folder / name)
            expect(page.locator("#banner")).to_contain_text(f"{name} is not a whole PNG")
        for count, kind in enumerate(["paste", "drop"], 1):
            page.evaluate(give, [kind, DATA, "image/png"])
            expect(attached).to_have_count(count)
        page.locator("#files").set_input_files(folder / "data/图 片/b.png")
        expect(attached).to_have_count(3)
        user.button("Remove the image").first.click()
        page.reload()
        expect(attached).to_have_count(2)
        user.send("What?")
        page.reload()
        expect(page.locator(".question img").first).to_have_js_property("naturalWidth", 40)
        expect(attached).to_have_count(0)
        user.button("What changed").click()
        expect(page.locator(".tokens p.plain .token").first).to_be_visible()
        user.send("And?")
        asked = as_openai([turn(picture(1), picture(2), "What?")])
        assert [request["messages"][:1] for request in user.sent()] == [asked, asked]
        [row] = user.download(user.button("Download all as JSONL"))
        assert row["images"] == [URL, data_url(picture(2))] and row["messages"][0]["content"] == "<image><image>What?"
        assert row["messages"][1]["content"] == answer(server, picture(1), picture(2), "What?") and not user.errors
