"""One tab: settings, versions, downloads, and a server that changes."""

import base64
import re

import pytest
from playwright.sync_api import expect

from support.actor import running_actor
from support.browser import contents

PHONE = {"width": 375, "height": 667}
DROP = """data => {
    const dataTransfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (char) => char.charCodeAt(0));
    dataTransfer.items.add(new File([bytes], "dropped.png", { type: "image/png" }));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def test_each_box_in_settings_takes_a_click_and_numbers_as_people_type_them(user):
    user.set(System_prompt="Be brief.", Temperature="0,7", Longest_answer="1,024", **{"Min-p": "０。１", "Top-p": 0.8})
    user.button("Settings").click()
    user.type(user.dialog.get_by_label("Top-p"), "1.5")
    expect(user.dialog.get_by_role("alert").filter(has_text="Top-p")).to_contain_text("stays at 0.8")
    user.page.mouse.click(5, 5)
    expect(user.banner).to_contain_text("stays at 0.8")
    user.button("Close", user.banner).click()
    expect(user.banner).to_be_hidden()
    user.send("Hi")
    (request,) = user.sent()
    assert contents(request) == ["Be brief.", "Hi"]
    assert request.items() >= {"temperature": 0.7, "top_p": 0.8, "min_p": 0.1, "max_tokens": 1024}.items()


def test_every_version_can_be_reached_and_is_downloaded(user):
    user.send("one")
    first = user.texts.inner_text()
    user.start(user.button("Retry"))
    second = user.texts.inner_text()
    user.send("two")
    after_second = user.texts.inner_text()
    user.edit(0, "edited")
    expect(user.box).to_be_focused()
    edited = user.texts.inner_text()
    expect(user.page.locator(".version")).to_have_text("3 / 3")
    user.button("Earlier version").click()
    expect(user.page.locator(".markdown")).to_have_text([second, after_second])
    user.page.keyboard.press("Enter")
    expect(user.page.locator(".markdown")).to_have_text([first])
    expect(user.button("Earlier version")).to_be_focused()
    rows = user.download_chats()
    assert list(map(contents, rows)) == [["one", first], ["one", second, "two", after_second], ["edited", edited]]
    assert all(row.keys() == {"messages"} for row in rows)


def test_a_download_says_what_is_unfinished_and_which_answers_had_a_system_prompt(user):
    user.send("fail")
    expect(user.turns).to_contain_text("later ones are sent without it")
    user.send("hold", wait=False)
    expect(user.texts).to_contain_text(re.compile(r"answer \d+"))
    user.button("Stop").click()
    user.idle()
    half = user.texts.inner_text()
    failed, stopped = user.download_chats()
    assert (contents(failed), failed["unfinished_answer"]["reason"]) == (["fail"], "failed")
    assert contents(stopped) == ["hold"]
    assert stopped["unfinished_answer"] == {"role": "assistant", "content": half, "reason": "stopped"}

    user.send("next")
    assert user.sent()[-1]["messages"][1] == {"role": "assistant", "content": half}
    user.set(System_prompt="Be brief.")
    user.send("last")
    _, before, after = user.download_chats()
    assert [message.get("weight") for message in before["messages"]] == [None, 0, None, None]
    assert contents(after)[:-2] == ["Be brief.", *contents(before)]


def test_an_open_editor_keeps_its_text_and_shows_its_pictures(user, picture_file):
    user.attach(picture_file, picture_file)
    expect(user.page.locator("#attached img")).to_have_count(2)
    user.send("look")
    user.button("Edit").click()
    editor = user.page.locator(".editor")
    user.type(editor.locator("textarea"), "half typed")
    user.start(user.button("Retry"))
    user.button("中文").click()
    expect(editor.locator("textarea")).to_have_value("half typed")
    user.button("English").click()
    user.reload()
    expect(editor.locator("img").last).to_have_js_property("naturalWidth", 8)
    user.button("Remove the image", editor).first.click()
    user.start(user.button("Send", editor))
    parts = user.sent()[-1]["messages"][0]["content"]
    assert [part.get("text", part["type"]) for part in parts] == ["image_url", "half typed"]
    user.button("Earlier version").click()
    expect(user.page.locator(".question img")).to_have_count(2)


def test_a_double_click_sends_and_enter_says_why_it_does_not(user, stage):
    user.type(user.box, "hold")
    user.page.locator("#send").hover()
    user.page.mouse.down()
    user.page.mouse.up()
    expect(user.button("Stop")).to_be_visible()
    user.page.mouse.down(click_count=2)
    user.page.mouse.up(click_count=2)
    user.type(user.box, "too early")
    user.page.keyboard.press("Enter")
    expect(user.banner).to_contain_text("still arriving")
    user.button("New chat").click()
    stage.release()
    user.chats.click()
    expect(user.texts).to_contain_text(", whole")
    expect(user.banner).to_be_hidden()
    expect(user.box).to_have_value("too early")


def test_a_restart_with_other_weights_leaves_the_old_answers_their_own(visit, tmp_path):
    with running_actor(tmp_path, base="old-base") as old:
        user = visit(old).ready()
        user.switch("Side by side")
        user.send("hold", wait=False)
        expect(user.texts).to_have_text([re.compile(r"answer \d")] * 3)
        old.server.process.kill()
        expect(user.banner).to_contain_text("cannot be reached")
        expect(user.button("Continue")).to_have_count(3)
        user.button("中文").click()
        expect(user.banner).to_contain_text("无法连接")
        expect(user.answers.first).to_contain_text("连接已断开")
        user.button("English").click()
    with running_actor(tmp_path, "--port", old.port, base="new-base", adapters=["mine"], weights="second"):
        expect(user.page.locator(".chip")).to_have_text(["mine", "Base · new-base"])
        expect(user.answers.locator("h2 span:first-child")).to_have_text(["Base · old-base", "mine", "other"])
        expect(user.answers.get_by_text("no longer served")).to_have_count(3)
        expect(user.button("Continue")).to_have_count(0)
        user.button("What changed").first.click()
        expect(user.answers.nth(1)).to_contain_text("cannot be scored")
        user.button("Request").last.click()
        expect(user.dialog.locator("pre").first).to_have_text("<user>hold\n<assistant>")
        user.page.keyboard.press("Escape")
        user.send("next")
        expect(user.answers.locator("h2 span:first-child")).to_have_text(["Base · new-base", "mine"])


def test_continue_asks_the_server_what_it_has_before_it_sends(visit, tmp_path):
    with running_actor(tmp_path) as old:
        user = visit(old).ready()
        user.send("break")
    with running_actor(tmp_path, "--port", old.port, weights="second") as new:
        user.button("Continue").click()
        expect(user.answers).to_contain_text("no longer served")
        assert len(new.requests()) == 1


@pytest.mark.parametrize("reads_images", [True, False])
def test_a_picture_that_is_dropped_while_the_model_loads_is_kept(visit, tmp_path, picture_file, reads_images):
    (tmp_path / "loading").touch()
    with running_actor(tmp_path, images=reads_images, wait=False) as stage:
        user = visit(stage)
        expect(user.banner).to_contain_text("loading")
        user.page.evaluate(DROP, base64.b64encode(picture_file.read_bytes()).decode())
        expect(user.page.locator("#attached img")).to_have_count(1)
        user.type(user.box, "look")
        user.page.keyboard.press("Enter")
        (tmp_path / "loading").unlink()
        user.ready().button("Send").click()
        if not reads_images:
            expect(user.banner).to_contain_text("reads no images")
            user.button("Remove the image").click()
            user.button("Send").click()
        user.idle()
    (request,) = user.sent()
    assert isinstance(contents(request)[0], list) == reads_images


def test_details_and_request_say_where_each_part_of_the_setup_came_from(user):
    facts = [
        "qwenrecorded in args.json",
        re.compile("verified by trainer_state.json"),
        "NF4a guessguessed from adapter_config.json",
    ]
    user.button("Details").click()
    expect(user.dialog.locator(".model h3")).to_have_text(["mine", "other", "Base · tiny"])
    expect(user.dialog.locator(".model").first.locator("dd")).to_have_text(["out/mine", *facts])
    user.page.keyboard.press("Escape")
    user.set(System_prompt="Be brief.")
    user.send("Hi")
    user.button("Request").click()
    expect(user.dialog.locator("dd")).to_have_text(["mine", facts[0], "Be brief.sent with this request", facts[2]])


def test_a_phone_keeps_send_beside_the_box_and_the_focus_in_the_drawer(visit, stage):
    user = visit(stage, viewport=PHONE, has_touch=True).ready()
    user.button("Settings").tap()
    user.dialog.get_by_label("Temperature").tap()
    user.page.keyboard.type("0.3")
    user.button("Close").tap()
    user.send("Hi")
    assert (contents(user.sent()[0]), user.sent()[0]["temperature"]) == (["Hi"], 0.3)
    box = user.box.bounding_box()
    send = user.button("Send").bounding_box()
    assert box["y"] < send["y"] + send["height"] / 2 < box["y"] + box["height"]
    user.button("Chats").tap()
    for key in ["Tab"] * 10 + ["Shift+Tab"] * 10:
        user.page.keyboard.press(key)
        assert user.page.locator("#side :focus").count() == 1
    user.page.keyboard.press("Escape")
    expect(user.button("Chats")).to_be_focused()


def test_chinese_on_a_dark_phone_where_an_input_methods_enter_does_not_send(visit, stage):
    user = visit(stage, locale="zh-CN", color_scheme="dark", viewport={"width": 360, "height": 640}).ready()
    session = user.context.new_cdp_session(user.page)
    session.send("Input.imeSetComposition", {"text": "mao", "selectionStart": 3, "selectionEnd": 3})
    session.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    session.send("Input.insertText", {"text": "猫"})
    expect(user.box).to_have_value("猫")
    user.switch("并排对比")
    user.send("fail:other " + "w" * 99)
    expect(user.page.get_by_role("alert")).to_contain_text("生成失败")
    user.with_answer("w" * 99 + "\n```\n" + "x" * 99 + "\n```")
    expect(user.answers.locator("pre")).to_be_visible()
    assert len(user.sent()) == 3
    assert user.page.evaluate(
        "['scroll', 'composer', 'app'].every(id => document.getElementById(id).scrollWidth <= 360)"
    )
    assert user.page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 24, 27)"
    user.button("对话").click()
    user.button("English").click()
    expect(user.button("New chat")).to_be_visible()
    expect(user.answers.locator(".problem")).to_contain_text("Generation failed")


def test_the_keyboard_alone_reaches_every_control(user):
    keyboard = user.page.keyboard
    expect(user.box).to_be_focused()
    keyboard.type("a")
    keyboard.press("Shift+Enter")
    keyboard.type("b\n")
    user.idle()
    assert contents(user.sent()[0]) == ["a\nb"]
    reached = []
    while reached.count("retry") < 2:
        keyboard.press("Tab")
        reached.append(user.page.evaluate("document.activeElement.dataset.action ?? document.activeElement.id"))
    controls = "new keep mine base open-settings open-load copy tokens request retry edit blind send"
    assert set(reached) >= set(controls.split())
    keyboard.press("Enter")
    expect(user.page.get_by_text("2 / 2")).to_be_visible()
    expect(user.box).to_be_focused()
