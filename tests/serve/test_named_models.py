"""Several models, one in memory at a time."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.server import PARROT, running_server, wait_for


@pytest.fixture
def box(tiny_base, tiny_adapter, tmp_path):
    for name in ("first", "second", "broken"):
        shutil.copytree(tiny_base, tmp_path / name)
    (tmp_path / "broken" / "fail").touch()
    (tmp_path / "empty").mkdir()
    tables = [f'[models.{name}]\nmodel = "./{name}"' for name in ("first", "second", "broken", "empty", "gone")]
    tuned = f"[models.tuned]\nadapter = '{tiny_adapter}'\nstop = 'k'"
    (tmp_path / "llmctl.toml").write_text("\n".join(["max-tokens = 40000", *tables, tuned]), encoding="utf-8")
    return tmp_path


def switch(server, name):
    return server.post("/v1/switch-model", name=name)


def active(server):
    return server.http.get("/v1/active-model").json()


def assert_loading(server):
    assert [server.http.get(path).json()["status"] for path in ("/health", "/v1/health")] == ["loading"] * 2
    refused = server.chat("hi")
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "2")


def test_loading_and_switching(box, holding):
    (box / "first" / "hold").touch()
    with running_server(program=PARROT, cwd=box, wait=False) as server, ThreadPoolExecutor() as pool:
        assert_loading(server)
        (box / "first" / "hold").unlink()
        server.wait_for_log("Ready at")

        with holding(box):
            running = pool.submit(server.chat, "[[a~b]]")
            wait_for(lambda: server.metric("num_requests_running"))
            switching = pool.submit(switch, server, "second")
            wait_for(lambda: not active(server)["ready"])
            assert_loading(server)
            assert not switching.done()
        reply = running.result().json()
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("first", "ab")
        assert switching.result().json() == {"ok": True, "message": "Switched to second.", "model": "second"}

        # A fault that shows beforehand costs no reload; one that shows in the load is followed by one.
        for name, status, loads in [("nobody", 400, 2), ("gone", 404, 2), ("empty", 500, 2), ("broken", 500, 3)]:
            response = switch(server, name)
            assert (response.status_code, server.log.count("Ready at")) == (status, loads)
            assert "secret" not in response.text and server.chat("hi").json()["model"] == "second"

        assert switch(server, "tuned").status_code == 200
        assert [model.id for model in server.openai.models.list()] == ["tuned", "lora", "base"]
        assert server.chat("[[ok]]").json()["choices"][0]["message"]["content"] == "o"


def test_a_failed_first_load_leaves_the_server_up(box):
    with running_server("-m", "broken", program=PARROT, cwd=box, wait=False) as server:
        health = wait_for(lambda: (reply := server.http.get("/v1/health").json()).get("error") and reply)
        assert (health["ready"], health["model"]["name"]) == (False, "broken")
        assert server.http.get("/health").json()["status"] == "error" and server.chat("hi").status_code == 503
        assert switch(server, "first").status_code == server.chat("hi").status_code == 200


def test_the_server_can_be_stopped_while_it_loads(box):
    (box / "first" / "hold").touch()
    with running_server(program=PARROT, cwd=box, wait=False) as server:
        assert_loading(server)
        server.process.terminate()
        server.process.wait(60)
        assert "Traceback" not in server.log
