"""What the page of 7bc905b stored opens whole.

stored_by_7bc905b.json was made by using that page. Beside the browser's storage it has the requests that the page
sent, and the two files that it downloaded.
"""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.browser import contents, limit_storage

RELEASED = json.loads(Path(__file__).with_name("stored_by_7bc905b.json").read_bytes())
OLD_CHATS = [json.loads(text) for key, text in RELEASED["localStorage"].items() if key.startswith("llmctl.chat.")]
PLANT = """async ({ localStorage: items, images }) => {
    Object.assign(localStorage, items);
    const opening = indexedDB.open("llmctl", 1);
    opening.onupgradeneeded = () => {
        const store = opening.result.createObjectStore("images");
        for (const [id, url] of Object.entries(images)) store.put(url, id);
    };
    await new Promise((resolve) => (opening.onsuccess = resolve));
    window.oldDatabase = opening.result; // It stays open, as in a tab that still has the released page.
}"""
OLD_IMAGE_COUNT = """new Promise((resolve) => {
    oldDatabase.transaction("images").objectStore("images").count().onsuccess = ({ target }) => resolve(target.result);
})"""
OLD_KEYS = "Object.keys(localStorage).filter((key) => /^llmctl.(chat[.]|settings)/.test(key))"


@pytest.fixture
def blank_tab(browser, stage):
    """A tab at the server's address that has not loaded the page."""
    page = browser.new_context(locale="en-GB").new_page()
    page.goto(f"{stage.url}/health")
    return page


@pytest.fixture
def user(visit, stage, blank_tab):
    blank_tab.evaluate(PLANT, RELEASED)
    return visit(stage, context=blank_tab.context).ready()


def as_released(row):
    """Returns a row as it was written before unfinished and side-by-side answers were told apart."""
    messages = [{key: value for key, value in each.items() if key != "weight"} for each in row["messages"]]
    if unfinished := row.get("unfinished_answer"):
        messages.append({key: value for key, value in unfinished.items() if key != "reason"})
    return {"messages": messages} | {key: row[key] for key in ("images", "tools") if key in row}


def test_every_version_is_shown_with_the_request_that_was_sent(user):
    expect(user.chats).to_have_count(len(OLD_CHATS))
    sent = [request | {"stream": False} for request in RELEASED["requests"]]
    for request in sent:
        del request["stream_options"]
    for place, chat in enumerate(reversed(OLD_CHATS)):
        user.chats.nth(place).click()
        expect(user.turns).to_have_count(len(chat["turns"]))
        for index, turn in enumerate(chat["turns"]):
            answers = turn["tries"][turn["at"]]["answers"]
            expect(user.turns.nth(index).locator(".markdown")).to_have_text([each["content"] for each in answers])
        # The last request holds all the turns before it. An image's data is shortened on the screen.
        if user.button("Request", user.answers).count() and not user.page.locator(".question img").count():
            assert user.shown_requests(user.answers.last)[0] in sent
    expect(user.page.locator(".version")).to_have_text("2 / 3")
    user.button("Earlier version").click()
    expect(user.texts).to_have_text("first 猫")
    assert user.shown_requests(user.answers) == sent[:1]


def test_the_downloads_have_all_that_the_released_ones_had(user):
    rows = list(map(as_released, user.download_chats()))
    # There the released page wrote a prompt that was never sent: a late vote had changed the first answer.
    (rewritten,) = [row for row in RELEASED["chats.jsonl"] if row not in rows]
    (late,) = [row for row in rows if contents(row)[0] == contents(rewritten)[0]]
    assert (
        late["messages"][:-1]
        == next(x for x in RELEASED["requests"] if contents(x)[-1] == contents(late)[-2])["messages"]
    )
    assert contents(late)[-1] == contents(rewritten)[-1]
    pairs = [
        {"prompt": row["prompt"], "chosen": pair["chosen"], "rejected": pair["rejected"]}
        for row in user.download_votes()
        for pair in [row, *row.get("other_pairs", [])]
    ]
    assert sorted(pairs, key=json.dumps) == sorted(RELEASED["preferences.jsonl"], key=json.dumps)


def test_the_settings_draft_and_open_chat_are_kept_and_the_old_copies_go(user, blank_tab):
    expect(user.box).to_have_value("A draft 草稿")
    expect(user.page.locator("html")).to_have_attribute("data-theme", "dark")
    expect(user.page.locator("#attached img")).to_have_js_property("naturalWidth", 16)
    assert user.page.evaluate(OLD_KEYS) == []
    assert blank_tab.evaluate(OLD_IMAGE_COUNT) == 0
    blank_tab.evaluate(
        "(text) => (localStorage['llmctl.settings'] = text)", RELEASED["localStorage"]["llmctl.settings"]
    )
    user.reload()
    user.start(user.button("Send"))
    (request,) = user.sent()
    assert request.items() >= {"model": "mine", "temperature": 0, "max_tokens": 6, "top_p": 0.8}.items()
    assert request["messages"][:4] == [
        {"role": "system", "content": "Label it."},
        *RELEASED["requests"][-1]["messages"],
    ]


def test_nothing_is_removed_while_there_is_no_room_for_its_copy(visit, stage, blank_tab):
    limit_storage(blank_tab, stage.url, 1)
    items = RELEASED["localStorage"] | {"llmctl.chat.damaged": '{"version": 1, "turns": [{}]}'}
    blank_tab.evaluate("(items) => void Object.assign(localStorage, items)", items)
    user = visit(stage, context=blank_tab.context).ready()
    expect(user.banner).to_contain_text("storage is full")
    assert len(user.page.evaluate(OLD_KEYS)) == len(OLD_CHATS) + 1
    user.chats.filter(has_text="Fail").click()
    user.button("Delete: Fail [[!]]").click()
    expect(user.chats).to_have_count(len(OLD_CHATS) - 1)
    rows = user.download_chats()
    limit_storage(blank_tab, stage.url, 1 << 30)
    assert user.reload().download_chats() == rows
    assert user.page.evaluate(OLD_KEYS) == ["llmctl.chat.damaged"]
