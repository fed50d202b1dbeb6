"""The page in the system's own Chromium, which is kept from every address but loopback."""

import json
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

# The headless shell has no window to build for each test, which halves their time.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")
LONGEST_TYPED = 30

expect.set_options(timeout=120_000)  # It only keeps a failure from hanging.


@contextmanager
def chromium():
    if not (program := next(filter(None, map(shutil.which, PROGRAMS)), None)):
        pytest.skip("Chromium is not installed")
    arguments = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=arguments) as browser,
    ):
        yield browser


class Visitor:
    """One tab. It finds things by their roles and words, and clicks before it types, as a user does."""

    def __init__(self, browser, url, context=None, **options):
        self.url = url
        self.context = context or browser.new_context(**{"locale": "en-GB", "reduced_motion": "reduce"} | options)
        self.page = page = self.context.new_page()
        self.errors = []
        self.requests = []
        self.other_tabs = []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda said: "Content Security" in said.text and self.errors.append(said.text))
        page.on("request", lambda request: self.requests.append(request))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        self.box = page.locator("#message")
        self.banner = page.locator("#banner")
        self.dialog = page.locator("dialog")
        self.chats = page.locator("#chats .title")
        self.turns = page.locator(".turn")
        self.questions = page.locator(".bubble")
        self.answers = page.locator(".turn:last-child .answer")
        self.texts = self.answers.locator(".markdown")

    def new_tab(self):
        """Opens the page again in the same browser. That tab's errors are counted with this one's."""
        tab = Visitor(None, self.url, self.context)
        self.other_tabs.append(tab)
        return tab

    def all_errors(self):
        return self.errors + [error for tab in self.other_tabs for error in tab.all_errors()]

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def switch(self, label):
        self.page.get_by_label(label, exact=True).click()

    def ready(self):
        expect(self.page.locator(".chip").first).to_be_attached()
        return self

    def reload(self):
        self.page.reload()
        return self.ready()

    def type(self, box, text):
        """Clicks a box, and types over what it holds. A long text is entered at once, as a paste is."""
        box.click()
        keyboard = self.page.keyboard
        if box.input_value():
            keyboard.press("ControlOrMeta+A")
            keyboard.press("Backspace")
        if len(text) > LONGEST_TYPED or "\n" in text:
            keyboard.insert_text(text)
        else:
            keyboard.type(text)

    def send(self, text, wait=True):
        self.ready().type(self.box, text)
        self.page.keyboard.press("Enter")
        expect(self.box).to_have_value("")
        if wait:
            self.idle()

    def idle(self):
        expect(self.page.locator('.turn:last-child [data-action="retry"]')).to_be_visible()
        expect(self.page.locator('.markdown[aria-busy="true"]')).to_have_count(0)

    def start(self, button, wait=True):
        """Clicks a button that sends a request, such as Retry."""
        with self.page.expect_request("**/chat/completions"):
            button.click()
        if wait:
            self.idle()

    def edit(self, index, text):
        self.button("Edit", self.turns.nth(index)).click()
        self.type(self.page.get_by_label("Edited message"), text)
        self.start(self.button("Send", self.page.locator(".editor")))

    def set(self, **values):
        self.button("Settings").click()
        for label, value in values.items():
            self.type(self.dialog.get_by_label(label.replace("_", " ")), str(value))
        self.page.keyboard.press("Escape")

    def attach(self, *paths):
        with self.page.expect_file_chooser() as chooser:
            self.button("Add an image").click()
        chooser.value.set_files(paths)

    def sent(self):
        return [each.post_data_json for each in self.requests if each.url.endswith("/chat/completions")]

    def shown_requests(self, answer):
        """Returns the body of each curl line that an answer's Request shows."""
        self.button("Request", answer).click()
        lines = self.dialog.locator("figure", has=self.page.get_by_text("curl", exact=True)).locator("pre")
        expect(lines.first).to_be_visible()
        bodies = [json.loads(shlex.split(line)[-1]) for line in lines.all_text_contents()]
        self.page.keyboard.press("Escape")
        return bodies

    def download(self, button):
        with self.page.expect_download() as started:
            button.click()
        return [json.loads(line) for line in Path(started.value.path()).read_bytes().splitlines()]

    def download_chats(self):
        return self.download(self.button("Download all as JSONL"))

    def download_votes(self):
        self.button("Votes").click()
        rows = self.download(self.dialog.get_by_role("button", name="Download preference rows"))
        self.page.keyboard.press("Escape")
        return rows

    def with_answer(self, text):
        """Reloads with this as the last answer, for a text that the model cannot be made to write."""
        script = """async text => {
            const { shownPath } = await import("./page/open_chat.js");
            const { answersOf } = await import("./page/tree.js");
            const { save } = await import("./page/store.js");
            save(Object.assign(answersOf(shownPath().at(-1)).at(-1), { content: text }));
        }"""
        self.page.evaluate(script, text)
        self.reload()


def contents(row, key="messages"):
    """Returns the texts of a request's or a row's messages."""
    return [message["content"] for message in row[key]]


def limit_storage(page, origin, size):
    """Sets the browser's real quota, in bytes. After a write, Chromium goes by the room that it was last told of."""
    session = page.context.new_cdp_session(page)
    session.send("Storage.overrideQuotaForOrigin", {"origin": origin, "quotaSize": size})
