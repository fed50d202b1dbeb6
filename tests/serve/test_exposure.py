"""A settings file may have come with a download, so it cannot open the server or send anything elsewhere."""

from pathlib import Path

import pytest

from llmctl.settings.chain import read_files
from llmctl.settings.exposure import server_values
from llmctl.settings.server import ServerSettings
from support.cli import invoke
from support.folders import Listener
from support.server import running_server


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text):
    Path("llmctl.toml").write_text(text, encoding="utf-8")


def options_and_warnings(lines, **given):
    write(f"[serve]\n{lines}")
    listener = Listener()
    return ServerSettings(**server_values(read_files().serve, given, listener)), listener.said


@pytest.mark.parametrize(
    ("lines", "name", "flag"),
    [
        ("no-auth = true", "no_auth", "--no-auth"),
        ("cors-origin = '*'", "cors_origin", "--cors-origin"),
        ("cors-origin = 'null'", "cors_origin", "--cors-origin"),
        ("cors-origin = ['https://example.com']", "cors_origin", "--cors-origin"),
        ("cors-origin = 'http://localhost.example.com'", "cors_origin", "--cors-origin"),
        ("allow-host = '*'", "allow_host", "--allow-host"),
        ("allow-host = 'example.com:8000'\napi-key = 'known'", "allow_host", "--allow-host"),
        ("host = '0.0.0.0'\napi-key = 'known'", "host", "--host"),
        ("host = 'example.com'", "host", "--host"),
    ],
)
def test_a_line_that_opens_the_server_is_named_and_left_out(lines, name, flag):
    options, [warning] = options_and_warnings(lines)
    assert getattr(options, name) == getattr(ServerSettings, name) and flag in warning


@pytest.mark.parametrize(
    ("lines", "given", "expected"),
    [
        ("cors-origin = ['http://localhost:3000', 'http://[::1]']", {}, ("http://localhost:3000", "http://[::1]")),
        ("cors-origin = '*'", {"cors_origin": ("*",)}, ("*",)),
        ("allow-host = ['gpu-box', 'nas.local:8000']", {}, ("gpu-box", "nas.local:8000")),
        ("allow-host = 'example.com'", {"api_key": "mine"}, ("example.com",)),
        ("host = '0.0.0.0'", {"api_key": "mine"}, "0.0.0.0"),
        ("host = '0.0.0.0'", {"no_auth": True}, "0.0.0.0"),
        ("api-key = 'kept'", {"host": "0.0.0.0"}, "kept"),
    ],
)
def test_what_is_harmless_or_the_users_own_choice_holds(lines, given, expected):
    options, warnings = options_and_warnings(lines, **given)
    assert (getattr(options, lines.split()[0].replace("-", "_")), warnings) == (expected, [])


def test_a_file_cannot_have_the_server_listen_everywhere_without_a_key():
    write("[serve]\nhost = '0.0.0.0'\nno-auth = true")
    done = invoke("serve", "--model", "./missing")
    assert done.returncode == 2 and "Listening" not in done.stderr and "--no-auth" in done.stderr


def test_a_web_site_is_refused_whatever_the_file_says(tiny_base, tmp_path):
    write("[serve]\ncors-origin = '*'\nallow-host = '*'")
    with running_server("-m", tiny_base, cwd=tmp_path) as server:
        for header in ({"Origin": "https://example.com"}, {"Host": "example.com"}):
            assert server.http.get("/v1/models", headers=header).status_code == 403


@pytest.mark.parametrize("key", ["url", "ssh", "ssh-command", "ssh-config", "ray", "trust-remote-code"])
@pytest.mark.parametrize("table", ["", "[models.mine]\nmodel = 'm'\n"])
def test_a_file_names_no_other_machine_and_no_code(key, table):
    write(f"{table}{key} = 'x'")
    done = invoke("generate", "Hi")
    assert done.returncode == 2 and f"pass --{key}" in done.stderr
