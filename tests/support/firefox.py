"""The system's own Firefox, driven over WebDriver BiDi. Playwright drives only the Firefox that it builds itself."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from support.server import wait_for

ENTER = "\ue007"
# The centre of the last visible element that matches a selector and has a text, after scrolling to it.
_CENTRE = """(selector, text) => {
    const element = [...document.querySelectorAll(selector)]
        .findLast((each) => each.checkVisibility() && each.textContent.includes(text));
    element?.scrollIntoView({ block: "nearest" });
    const box = element?.getBoundingClientRect();
    return box && [Math.round(box.x + box.width / 2), Math.round(box.y + box.height / 2)];
}"""


@contextmanager
def firefox(folder):
    """Yields a Firefox with a new profile, which saves its downloads in `folder`."""
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not installed")
    from websockets.sync.client import connect

    profile = folder / "profile"
    profile.mkdir()
    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(folder),
        "browser.download.alwaysOpenPanel": False,
        "intl.accept_languages": "en",
        "network.proxy.type": 0,
        "network.dns.disabled": True,  # It can then look up no host, and the page is at 127.0.0.1.
    }
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items()]
    (profile / "user.js").write_text("".join(lines), encoding="utf-8")
    log = folder / "firefox.log"
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            address = wait_for(lambda: re.search(rb"BiDi listening on (\S+)", log.read_bytes()))[1].decode()
            with connect(f"{address}/session", proxy=None, max_size=None, open_timeout=240) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()


class Firefox:
    def __init__(self, socket):
        self._socket = socket
        self._count = 0
        self.errors = []
        self.command("session.new", capabilities={"alwaysMatch": {"unhandledPromptBehavior": "accept"}})
        self.command("session.subscribe", events=["log.entryAdded"])

    def command(self, method, **params):
        self._count += 1
        self._socket.send(json.dumps({"id": self._count, "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv(240))).get("id") != self._count:
            if reply["params"].get("type") == "javascript" and reply["params"]["level"] == "error":
                self.errors.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def open(self, url):
        tab = Tab(self, self.command("browsingContext.create", type="window")["context"])
        tab.command("browsingContext.navigate", url=url, wait="complete")
        tab.wait_for(".chip")
        return tab


class Tab:
    def __init__(self, browser, context):
        self._browser = browser
        self._context = context

    def command(self, method, **params):
        return self._browser.command(method, context=self._context, **params)

    def call(self, function, *arguments):
        expression = f"JSON.stringify(({function})(...{json.dumps(arguments)}) ?? null)"
        target = {"context": self._context}
        reply = self._browser.command("script.evaluate", expression=expression, target=target, awaitPromise=False)
        return json.loads(reply["result"]["value"])

    def texts(self, selector):
        return self.call("(selector) => [...document.querySelectorAll(selector)].map((x) => x.textContent)", selector)

    def wait_for(self, selector, text=""):
        return wait_for(lambda: self.call(_CENTRE, selector, text))

    def click(self, selector, text=""):
        x, y = self.wait_for(selector, text)
        press = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._perform("pointer", [{"type": "pointerMove", "x": x, "y": y}, *press])

    def type(self, text):
        self._perform("key", [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")])

    def reload(self):
        self.command("browsingContext.reload", wait="complete")
        self.wait_for(".chip")

    def _perform(self, device, actions):
        self.command("input.performActions", actions=[{"type": device, "id": device, "actions": actions}])
