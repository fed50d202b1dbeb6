"""The page in the system's own Chromium, which is kept from every address but loopback."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)  # It only keeps a failure from hanging.


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    arguments = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=arguments) as browser,
    ):
        yield browser


class Visitor:
    """Finds things by their roles and words, as a user does."""

    def __init__(self, browser, url, **options):
        self.page = page = browser.new_context(**{"locale": "en-GB"} | options).new_page()
        self.errors, self.requests = [], []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda said: "Content Security" in said.text and self.errors.append(said.text))
        page.on("request", lambda request: self.requests.append(request))
        page.goto(url)
        self.box, self.answers = page.locator("#message"), page.locator(".turn:last-child .answer")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def ready(self):
        expect(self.page.locator(".chip").first).to_be_attached()
        return self

    def send(self, text, wait=True):
        self.ready().box.fill(text)
        self.box.press("Enter")
        if wait:
            self.idle()

    def idle(self):
        expect(self.page.locator('.turn:last-child [data-action="retry"]')).to_be_visible()

    def set(self, **values):
        self.button("Settings").click()
        for label, value in values.items():
            self.page.get_by_label(label.replace("_", " ")).fill(str(value))
        self.page.keyboard.press("Escape")

    def sent(self):
        return [each.post_data_json for each in self.requests if each.url.endswith("/chat/completions")]

    def download(self, button):
        with self.page.expect_download() as started:
            button.click()
        return [json.loads(line) for line in Path(started.value.path()).read_bytes().splitlines()]

    def with_answer(self, text):
        """Reloads with this as the last answer, for a text that the model cannot be made to write."""
        script = """text => {
            const name = Object.keys(localStorage).find(name => name.startsWith("llmctl.chat."));
            const chat = JSON.parse(localStorage[name]);
            chat.turns.at(-1).tries.at(-1).answers.at(-1).content = text;
            localStorage[name] = JSON.stringify(chat);
        }"""
        self.page.evaluate(script, text)
        self.page.reload()
