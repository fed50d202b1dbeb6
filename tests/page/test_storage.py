"""Two tabs, full storage, and the switch for not keeping chats."""

import os
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.actor import running_actor
from support.browser import contents, limit_storage
from support.server import wait_for

pytestmark = pytest.mark.slow

HALF = re.compile(r"answer \d+$")
KEEP = "Keep chats in this browser"
# Everything that a later program at the same address could read.
STORED = """async () => {
    const resultOf = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const found = [{ ...localStorage }, { ...sessionStorage }];
    for (const { name } of await indexedDB.databases()) {
        const database = await resultOf(indexedDB.open(name));
        for (const store of database.objectStoreNames) {
            found.push(await resultOf(database.transaction(store).objectStore(store).getAll()));
        }
        database.close();
    }
    return JSON.stringify(found);
}"""


def wait_until_stored(user, has=(), lacks=()):
    def is_so():
        stored = user.page.evaluate(STORED)
        return all(text in stored for text in has) and not any(text in stored for text in lacks)

    wait_for(is_so)


def test_two_tabs_add_to_one_chat(user):
    user.send("one")
    other = user.new_tab()
    other.send("two")
    expect(user.texts).to_have_text(other.texts.inner_text())
    user.send("three")
    assert contents(user.sent()[-1])[::2] == ["one", "two", "three"]
    other.start(other.button("Retry", other.turns.first))
    expect(user.page.locator(".version")).to_have_text("1 / 2")
    expect(user.reload().questions).to_have_text(["one", "two", "three"])


def test_a_message_that_is_sent_while_another_tab_is_answering_is_a_new_version(user, stage):
    user.send("one")
    user.send("hold", wait=False)
    other = user.new_tab()
    expect(other.texts).to_have_text(HALF)
    expect(other.answers).to_contain_text("in another tab")
    other.send("two")
    expect(other.banner).to_contain_text("new version")
    stage.release()
    user.idle()
    for tab, asked in [(user, "hold"), (other, "two")]:
        expect(tab.questions).to_have_text(["one", asked])
        expect(tab.texts).to_contain_text("whole")
    assert [contents(row)[::2] for row in other.reload().download_chats()] == [["one", "hold"], ["one", "two"]]


def test_an_answer_whose_tab_is_closed_can_be_continued_in_another(user):
    user.send("hold", wait=False)
    expect(user.texts).to_have_text(HALF)
    half = user.texts.inner_text()
    other = user.new_tab()
    expect(other.answers).to_contain_text("in another tab")
    user.page.close()
    other.start(other.button("Continue"))
    expect(other.texts).to_have_text(f"{half}, continued")
    assert [contents(row) for row in other.download_chats()] == [["hold", f"{half}, continued"]]


def test_settings_drafts_and_the_open_chat_belong_to_their_tab(user, picture_file):
    user.send("one")
    other = user.new_tab().ready()
    user.set(System_prompt="First tab")
    user.attach(picture_file)
    expect(user.page.locator("#attached img")).to_have_count(1)
    user.type(user.box, "draft")
    other.button("New chat").click()
    other.set(System_prompt="Second tab")
    other.send("two")
    other.type(other.box, "x")
    user.reload()
    expect(user.box).to_have_value("draft")
    expect(user.questions).to_have_text(["one"])
    expect(other.box).to_have_value("x")
    expect(other.page.locator("#attached img")).to_have_count(0)

    user.button("Settings").click()
    expect(user.dialog.get_by_label("System prompt")).to_have_value("First tab")
    user.page.close(run_before_unload=True)
    wait_until_stored(other, has=['\\"draft\\"'])
    heir = other.new_tab().ready()
    expect(heir.box).to_have_value("draft")
    expect(heir.page.locator("#attached img")).to_have_js_property("naturalWidth", 8)
    expect(heir.questions).to_have_text(["one"])


def test_a_deleted_chat_stays_deleted_even_if_another_tab_is_answering_in_it(user, picture_file):
    user.attach(picture_file)
    expect(user.page.locator("#attached img")).to_have_count(1)
    user.send("hold secret", wait=False)
    other = user.new_tab()
    other.button("Delete: hold secret").click()
    expect(user.banner).to_contain_text("deleted in another tab")
    user.send("afresh")
    expect(other.chats).to_have_text(["afresh"])
    expect(user.reload().chats).to_have_text(["afresh"])
    wait_until_stored(user, lacks=["secret", "base64"])


def test_a_tab_that_waited_for_the_key_erases_nothing(visit, tmp_path):
    def unlock(tab):
        tab.type(tab.page.get_by_label("API key"), "sesame")
        tab.page.keyboard.press("Enter")
        return tab.ready()

    with running_actor(tmp_path, key="sesame") as stage:
        user = unlock(visit(stage))
        user.send("one")
        other = user.new_tab()
        expect(other.page.get_by_label("API key")).to_be_visible()
        user.send("two")
        expect(unlock(other).questions).to_have_text(["one", "two"])
        expect(other.page.locator(".markdown p:not(.plain)")).to_have_count(2)
        other.button("New chat").click()
        expect(user.reload().questions).to_have_text(["one", "two"])


def test_tabs_share_a_chat_without_locks_as_over_plain_http(browser, visit, stage):
    context = browser.new_context(locale="en-GB")
    context.add_init_script("delete Navigator.prototype.locks")
    user = visit(stage, context=context)
    user.send("hold", wait=False)
    other = user.new_tab()
    expect(other.texts).to_have_text(HALF)
    other.start(other.button("Retry"), wait=False)
    stage.release()
    other.idle()
    expect(user.texts).to_contain_text("whole")
    other.button("Earlier version").click()
    expect(other.texts).to_have_text(user.texts.inner_text())
    assert [contents(row)[-1].endswith("whole") for row in user.reload().download_chats()] == [True, True]


def test_a_chat_that_cannot_be_stored_is_listed_and_downloaded(user):
    limit_storage(user.page, user.url, 1)
    user.send("unsaved")
    answer = user.texts.inner_text()
    expect(user.banner).to_contain_text("storage is full")
    user.button("New chat").click()
    expect(user.page.locator("#chats li")).to_contain_text("not saved")
    assert [contents(row) for row in user.download_chats()] == [["unsaved", answer]]
    questions = []
    user.page.on("dialog", lambda dialog: questions.append(dialog.type))
    expect(user.reload().chats).to_have_text(["unsaved"])
    assert questions == ["beforeunload"]

    limit_storage(user.page, user.url, 1 << 30)
    expect(user.reload().banner).to_be_hidden()
    wait_until_stored(user, has=[answer], lacks=["llmctl.unsaved"])


def test_a_picture_that_cannot_be_stored_is_sent_shared_and_downloaded(user, tmp_path):
    limit_storage(user.page, user.url, 200_000)
    other = user.new_tab().ready()
    Image.frombytes("RGB", (400, 400), os.urandom(480_000)).save(tmp_path / "noise.png")
    user.attach(tmp_path / "noise.png")
    expect(user.banner).to_contain_text("storage is full")
    user.send("look")
    expect(user.page.locator("#chats li")).to_contain_text("not saved")
    other.chats.click()
    expect(other.page.locator(".question img")).to_have_js_property("naturalWidth", 400)
    assert user.download_chats()[0]["images"] == [contents(user.sent()[0])[0][0]["image_url"]["url"]]
    user.button("Delete: look").click()
    expect(user.banner).to_be_hidden()


def test_chats_that_are_not_kept_are_nowhere_in_storage(user, picture_file):
    user.attach(picture_file)
    expect(user.page.locator("#attached img")).to_have_count(1)
    user.send("secret one")
    other = user.new_tab().ready()
    other.type(other.box, "secret draft")
    user.switch(KEEP)
    expect(other.page.get_by_label(KEEP)).not_to_be_checked()
    user.send("secret two")
    expect(other.texts).to_have_text(user.texts.inner_text())
    for tab in (user, other):
        wait_until_stored(tab, lacks=["secret", "base64"])
    (row,) = other.download_chats()
    assert (contents(row)[::2], len(row["images"])) == (["<image>secret one", "secret two"], 1)
    expect(other.reload().chats).to_have_count(0)
    wait_until_stored(other, lacks=["secret"])

    other.switch(KEEP)
    wait_until_stored(other, has=["secret two", "base64"])
    assert user.reload().download_chats() == [row]
