"""A server that runs for weeks: clients that stall, crowds of idle ones, and adapters that come and go."""

import json
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from support.server import HEAD, PARROT, connect, running_server, wait_for


def parrot_after(statement):
    return [
        sys.executable,
        "-c",
        f"from llmctl.core import limits; import runpy; {statement}; "
        f"runpy.run_path({PARROT[1]!r}, run_name='__main__')",
    ]


def request(**body):
    data = json.dumps(body).encode()
    return HEAD % len(data) + data


def all_of(client):
    """Up to the server's closing."""
    data = b""
    with suppress(ConnectionResetError):
        while part := client.recv(65536):
            data += part
    return data


def test_stalled_connections_are_closed_and_a_slow_answer_is_not(tiny_base, tmp_path, holding):
    program = parrot_after("limits.UPLOAD_SECONDS = limits.IDLE_SECONDS = 1")
    with running_server("-m", tiny_base, program=program, cwd=tmp_path) as server, ExitStack() as stack:
        with holding(tmp_path):
            slow = connect(stack, server, request(prompt="[[a^b]]"))
            silent, in_head, in_body = (connect(stack, server, sent) for sent in (b"", HEAD[:30], HEAD % 99 + b"{"))
            assert all_of(silent) == all_of(in_head) == b""
            assert all_of(in_body).startswith(b"HTTP/1.1 408")
        assert b'"text":"ab"' in all_of(slow)
        assert "Traceback" not in server.log


def test_a_half_sent_request_does_not_hold_up_the_stop(tiny_base):
    program = parrot_after("limits.SHUTDOWN_SECONDS = limits.UPLOAD_SECONDS = 10_000")
    with running_server("-m", tiny_base, program=program) as server, ExitStack() as stack:
        client = connect(stack, server, HEAD % 99 + b"{")
        assert server.http.get("/health").status_code == 200
        server.process.terminate()
        assert all_of(client).startswith(b"HTTP/1.1 503")
        assert server.process.wait(200) == 0 and "Traceback" not in server.log


@pytest.mark.skipif(sys.platform == "win32", reason="It has no limit on open files.")
def test_more_idle_connections_than_files_lock_nobody_out(tiny_base):
    program = parrot_after(
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); limits.IDLE_SECONDS = 10_000"
    )
    with running_server("-m", tiny_base, program=program) as server, ExitStack() as stack:
        first, *_ = (connect(stack, server) for _ in range(400))
        assert server.chat("[[here]]").json()["choices"][0]["message"]["content"] == "here"
        assert all_of(first) == b"" and server.log.count("There are 64 connections, which is the limit") == 1
        assert "Traceback" not in server.log


def test_at_the_cap_a_working_connection_is_kept_and_a_new_one_is_told(tiny_base, tmp_path, holding):
    program = parrot_after("limits.CONNECTIONS = 1")
    with (
        running_server("-m", tiny_base, "--max-queue", 0, program=program, cwd=tmp_path) as server,
        ExitStack() as stack,
    ):
        with holding(tmp_path):
            working = connect(stack, server, request(prompt="[[a^b]]"))
            wait_for(Path(tmp_path, "hold").read_bytes)
            assert b"too_many_connections" in all_of(connect(stack, server))
        assert working.recv(99).startswith(b"HTTP/1.1 200")


def test_an_unloaded_adapter_leaves_the_metrics_once_its_requests_end(tiny_base, tiny_adapter, tmp_path, holding):
    options = ("-m", tiny_base, "--adapter-dir", tiny_adapter.parent)
    with running_server(*options, program=PARROT, cwd=tmp_path) as server, ExitStack() as stack:
        assert server.post("/v1/load_lora_adapter", lora_name="gone", lora_path=str(tiny_adapter)).status_code == 200
        assert server.chat("Hi", model="gone").status_code == server.chat("Hi").status_code == 200
        with holding(tmp_path):
            running = connect(stack, server, request(model="gone", prompt="[[a~b]]", max_tokens=-1))
            wait_for(lambda: server.metric("num_requests_running") == 1)
            assert server.post("/v1/unload_lora_adapter", lora_name="gone").status_code == 200
            assert 'model_name="gone"' in server.http.get("/metrics").text
        assert running.recv(99).startswith(b"HTTP/1.1 200")
        assert "gone" not in server.http.get("/metrics").text and server.metric("request_success_total") == 1
