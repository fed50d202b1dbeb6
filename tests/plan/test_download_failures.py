"""A failed download names its true cause, and a download counts each byte once. The Hub is a mock on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import close_session, file_download
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

from llmctl.bases import hub
from llmctl.bases.names import HubName
from llmctl.core.errors import LlmctlError
from support.folders import Listener

COMMIT = "7683fea62db869066ddaff6a41d032262c490d4f"
WEIGHTS = bytes(1000)


class Hub(BaseHTTPRequestHandler):
    """One repository with one file. `server.listing` and `server.file` are the status and headers of their replies."""

    def do_GET(self):
        if "xet-read-token" in self.path:
            return self.reply(404, {}, b"{}")
        if self.path.startswith("/api/models/"):
            siblings = [{"rfilename": "model.safetensors", "size": len(WEIGHTS)}]
            return self.reply(
                *self.server.listing, json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode()
            )
        return self.reply(*self.server.file, WEIGHTS)

    do_HEAD = do_GET

    def reply(self, status, headers, body):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": "e" * 64} | headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


class Counter(Listener):
    done = 0

    @contextmanager
    def task(self, label, total=None, unit=""):
        yield lambda count: setattr(self, "done", self.done + count)


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as running:
        running.listing = running.file = (200, {})
        running.url = f"http://127.0.0.1:{running.server_port}"
        running.xet = {"X-Xet-Hash": "a" * 64, "X-Xet-Refresh-Route": f"{running.url}/api/xet-read-token/{COMMIT}"}
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


def download(reporter=None):
    return hub.download(HubName("a/b"), hub.model_files, reporter or Listener())


def failure(reporter=None):
    with pytest.raises(LlmctlError) as caught:
        download(reporter)
    return caught.value


@pytest.mark.parametrize(
    ("route", "status", "headers", "code", "named"),
    [
        ("listing", 404, {}, "not_on_hub", "spelling"),
        ("listing", 401, {}, "not_on_hub", "HF_TOKEN"),
        (
            "listing",
            401,
            {"X-Error-Message": "Invalid credentials in Authorization header"},
            "download_failed",
            "token",
        ),
        ("file", 401, {"X-Error-Code": "GatedRepo"}, "gated", "licence"),
        ("file", 403, {}, "download_failed", "fine-grained token"),
        ("file", 404, {}, "download_failed", "HTTP 404"),
        ("file", 200, {"X-Repo-Commit": None}, "download_failed", "X-Repo-Commit"),
    ],
)
def test_a_refusal_is_named(server, route, status, headers, code, named):
    setattr(server, route, (status, headers))
    error = failure()
    assert error.code == code and named in str(error) and "connection" not in str(error)


def test_a_mirror_with_xets_headers_and_no_token_route(server, monkeypatch):
    server.file = (200, server.xet)
    error = failure()
    assert error.code == "download_failed" and "HF_HUB_DISABLE_XET=1" in error.fix
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    assert (download() / "model.safetensors").read_bytes() == WEIGHTS


def test_a_socks_proxy_that_cannot_be_used(server, monkeypatch):
    monkeypatch.setenv("all_proxy", f"socks://127.0.0.1:{server.server_port}")
    close_session()  # The library reads the variables when it makes its client.
    assert "SOCKS" in failure().message


def fake_xet(then=None):
    """Reports through the library's own class, as Xet does: bytes are written some time after they arrive."""

    def xet_get(*, incomplete_path, expected_size, tqdm_class, **_):
        options = {"reconstruction_desc": "", "total": expected_size, "log_level": 0, "tqdm_class": tqdm_class}
        with XetDownloadProgressReporter(**options) as bars:
            for received, written in ((400, 0), (900, 500), (1010, 1000)):
                report = {"total_transfer_bytes_completed": received, "total_bytes_completed": written}
                rates = dict.fromkeys(("total_bytes_completion_rate", "total_transfer_bytes_completion_rate"), 1.0)
                bars.update_progress(SimpleNamespace(total_bytes=expected_size, **report, **rates))
                if then:
                    raise then
        incomplete_path.write_bytes(WEIGHTS)

    return xet_get


@pytest.mark.parametrize("by_xet", [False, True])
def test_each_byte_is_counted_once(server, monkeypatch, by_xet):
    server.file = (200, server.xet if by_xet else {})
    monkeypatch.setattr(file_download, "xet_get", fake_xet())
    counter = Counter()
    download(counter)
    assert counter.done == len(WEIGHTS)


@pytest.mark.parametrize(("cut", "raised"), [(RuntimeError(), LlmctlError), (KeyboardInterrupt(), KeyboardInterrupt)])
def test_a_download_that_is_cut_off_says_what_is_lost(server, monkeypatch, cut, raised):
    server.file = (200, server.xet)
    monkeypatch.setattr(file_download, "xet_get", fake_xet(then=cut))
    counter = Counter()
    with pytest.raises(raised):
        download(counter)
    assert counter.done == 400 and "from its beginning" in counter.said[-1]
