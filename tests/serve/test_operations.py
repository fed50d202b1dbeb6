"""Starting, stopping, queueing, logs and metrics."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.cli import invoke, run
from support.server import PARROT, frames, running_server, wait_for

HELD = {"messages": [{"role": "user", "content": "[[a~b]]"}], "max_tokens": 40_000}


def idle(server):
    return server.metric("num_requests_running") + server.metric("num_requests_waiting") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_within_a_step(parrot, holding, stream):
    body = json.dumps({"prompt": "[[a^bcdefgh]]", "stream": stream})
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nx-api-key: sesame\r\nContent-Type: application/json"
    start = len(parrot.log)
    with holding(parrot.folder):
        with socket.create_connection(("127.0.0.1", parrot.http.base_url.port)) as client:
            client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            wait_for((parrot.folder / "hold").read_bytes)
        for _ in range(3):  # Health answers in the middle of a step, and by then the server has seen the client go.
            assert parrot.http.get("/health").status_code == 200
    assert "output=2 finish=cancelled" in wait_for(lambda: re.search(r".* 499 .*", parrot.log[start:]))[0]
    assert idle(parrot)


def test_a_full_queue_is_429_while_health_and_models_still_answer(parrot, holding):
    with ThreadPoolExecutor(3) as pool:
        with holding(parrot.folder):
            held = [pool.submit(parrot.post, "/v1/chat/completions", **HELD) for _ in range(3)]
            wait_for(lambda: (parrot.metric("num_requests_running"), parrot.metric("num_requests_waiting")) == (2, 1))
            refused = parrot.chat("hi")
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "2")
            assert parrot.http.get("/health").json() == {"status": "ok", "model": "tiny"}
            assert [model.id for model in parrot.openai.models.list()] == ["tiny"]
        assert [future.result().json()["choices"][0]["message"]["content"] for future in held] == ["ab"] * 3
    assert parrot.chat("hi", n=3).status_code == 200


def test_a_refused_prompt_takes_the_rest_of_its_request_with_it(parrot, holding):
    with holding(parrot.folder):
        assert parrot.post("/v1/completions", prompt=["[[~]]", ""], max_tokens=40_000).status_code == 400
        wait_for(lambda: idle(parrot))


def test_metrics_and_the_log_count_a_request_and_hold_none_of_its_text(parrot):
    names = ["prompt_tokens_total", "generation_tokens_total", "request_success_total"]
    names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count", "request_prompt_tokens_sum"]
    before = [parrot.metric(name) for name in names]
    response = parrot.post("/v1/completions", prompt="[[hush]]")
    assert [parrot.metric(name) - old for name, old in zip(names, before, strict=True)] == [8, 5, 1, 1, 3, 8]
    line = parrot.wait_for_log(f".*id={response.headers['x-request-id']}")[0]
    assert re.search(r"POST /v1/completions 200 model=tiny prompt=8 cached=0 output=5 finish=stop queue=[\d.]+s", line)
    assert "hush" not in parrot.log


def test_the_banners_curl_line_works(parrot):
    assert f"Ready at {parrot.url}/v1" in parrot.log and "1,234,567 parameters" in parrot.log
    if not shutil.which("curl") or os.name == "nt":
        pytest.skip("needs curl and a POSIX shell's quoting")
    command = shlex.split(re.search(r"curl .*", parrot.log)[0].replace("YOUR_KEY", parrot.key))
    reply = subprocess.run([*command, "--noproxy", "*"], capture_output=True, check=True).stdout
    assert json.loads(reply)["choices"][0]["message"]["content"] == "ok"


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
@pytest.mark.parametrize("twice", [False, True])
def test_a_signal_lets_requests_finish_and_a_second_ends_them(tiny_base, tmp_path, twice):
    (tmp_path / "hold").touch()
    with running_server("-m", tiny_base, program=PARROT, cwd=tmp_path) as server, ThreadPoolExecutor() as pool:
        held = pool.submit(server.post, "/v1/chat/completions", **HELD, stream=True)
        wait_for(lambda: server.metric("num_requests_running"))
        server.process.terminate()
        server.wait_for_log("Stopping")
        server.process.send_signal(signal.SIGINT) if twice else (tmp_path / "hold").unlink()
        assert frames(held.result())[-2]["choices"][0]["finish_reason"] == ("error" if twice else "stop")
        assert server.process.wait() == (130 if twice else 0)
        assert "Traceback" not in server.log


def test_a_port_in_use_is_reported_before_any_load(parrot, tmp_path):
    port = parrot.http.base_url.port
    result = invoke("serve", "-m", tmp_path / "missing", "--port", port, cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.splitlines()[0] == f"error: Port {port} on 127.0.0.1 is already in use."


def test_a_mistyped_path_ends_a_server_that_has_no_other_model(tmp_path):
    result = run("serve", "-a", tmp_path / "missing", "--port", 0, cwd=tmp_path)
    assert result.returncode == 1 and "missing" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("args", "env", "words"),
    [
        (["--host", "0.0.0.0"], {}, "--no-auth"),
        ([], {"LLMCTL_HOST": "0.0.0.0"}, "--api-key"),
        (["--api-key", ""], {}, "--api-key"),
        ([], {"LLMCTL_CORS_ORIGIN": "http://a.example; b.example"}, "'b.example'"),
        ([], {"LLMCTL_ADAPTER_DIR": "my adapters"}, "no folder at my adapters"),
        ([], {"LLMCTL_PORT": "70000"}, "LLMCTL_PORT"),
    ],
)
def test_bad_options_are_refused(tmp_path, monkeypatch, args, env, words):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("A port was opened."))
    result = invoke("serve", "-m", tmp_path / "missing", *args, cwd=tmp_path, env=env)
    assert result.returncode and words in result.stderr and "Listening" not in result.stderr


def test_without_the_extra_it_says_how_to_install_it_from_the_projects_path(tmp_path):
    program = "import sys; sys.modules['fastapi'] = None; from llmctl.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "serve"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "pip install" in result.stderr and f"{Path(__file__).resolve().parents[2]}[serve]" in result.stderr
