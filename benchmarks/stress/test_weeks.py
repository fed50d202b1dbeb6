"""What weeks of serving bring, at the real limits."""

import resource
import time
from contextlib import ExitStack

from llmctl.core import limits
from support.cli import COMMAND
from support.server import HEAD, connect, running_server

from .measure import memory, timed

FAST = ("--runner", "fast", "--device", "cpu", "--quant", "none", "--threads", "1")
HALF = HEAD % 99 + b"{"


def test_idle_connections_past_the_limit_on_files(tiny, say):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    program = ["sh", "-c", 'ulimit -n 1024; exec "$@"', "sh", *COMMAND]
    with running_server("-m", tiny.base, *FAST, program=program) as server, ExitStack() as stack:
        clients = [connect(stack, server, HALF * (n % 2)) for n in range(1100)]
        began, (reply, seconds) = time.monotonic(), timed(server.chat, "Hi", max_tokens=1)
        assert reply.status_code == 200 and seconds < 3 and "which is the limit" in server.log
        assert clients[-1].recv(99).startswith(b"HTTP/1.1 408")
        upload = time.monotonic() - began
        assert clients[-2].recv(99) == b""
        idle = time.monotonic() - began
        say(f"1,100 stalled: answered in {seconds:.2f} s; uploads closed after {upload:.0f} s, idle ones {idle:.0f} s")
        assert abs(upload - limits.UPLOAD_SECONDS) < 5 and abs(idle - limits.IDLE_SECONDS) < 5
        assert "Traceback" not in server.log


def test_stopping_with_a_half_sent_request(tiny, say):
    with running_server("-m", tiny.base, *FAST) as server, ExitStack() as stack:
        connect(stack, server, HALF)
        assert server.http.get("/health").status_code == 200
        server.process.terminate()
        code, seconds = timed(server.process.wait)
        say(f"SIGTERM with a half-sent request: {seconds:.1f} s")
        assert code == 0 and seconds < 3 and "Traceback" not in server.log


def test_adapters_that_come_and_go(tiny, say):
    sizes, adapter = [], tiny.adapters[0]
    with running_server("-m", tiny.base, *FAST, "--adapter-dir", adapter.parent) as server:
        for step in range(1, 201):
            name = f"checkpoint-{step}"
            assert server.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(adapter)).status_code == 200
            assert server.chat("Hi", model=name, max_tokens=2).status_code == 200
            assert server.post("/v1/unload_lora_adapter", lora_name=name).status_code == 200
            sizes += [(len(server.http.get("/metrics").content), memory(server.process))] * (step % 100 == 0)
    say("after 100 and 200 adapters: " + ", ".join(f"/metrics {size:,} bytes in {mib:.0f} MiB" for size, mib in sizes))
    assert sizes[1][0] < 1.1 * sizes[0][0] and sizes[1][1] < 1.1 * sizes[0][1]
