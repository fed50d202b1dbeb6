"""A real `llmctl serve` process on a free loopback port."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx2
import pytest

from support.cli import COMMAND

PARROT = [sys.executable, str(Path(__file__).with_name("parrot.py"))]
HEAD = (
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)


def wait_for(condition, seconds=240):
    """The condition's first true value. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail("Gave up waiting.")
        time.sleep(0.02)
    return value


def connect(stack, server, sent=b""):
    """A bare socket, which `stack` closes."""
    client = stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port), 200))
    client.sendall(sent)
    return client


def frames(response):
    """The JSON of each `data:` line, and "[DONE]" as it is."""
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


class Server:
    def __init__(self, process, log_path, key):
        self.process, self._log_path, self.key = process, log_path, key
        self.url = self.wait_for_log(r"Listening on (\S+)")[1]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=240, trust_env=False, verify=False)

    @property
    def log(self):
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    def wait_for_log(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return wait_for(found)

    def post(self, path, headers=None, **body):
        return self.http.post(path, json=body, headers=headers)

    def chat(self, text, headers=None, **body):
        return self.post("/v1/chat/completions", headers, messages=[{"role": "user", "content": text}], **body)

    def metric(self, name):
        """The sum over its labels."""
        values = re.findall(rf"^llmctl:{name}(?:{{.*}})? (\S+)$", self.http.get("/metrics").text, re.M)
        return sum(map(float, values))

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=self.key or "none", max_retries=0)


@contextmanager
def running_server(*args, program=COMMAND, cwd=None, env=None, key=None, wait=True):
    """Yields a Server: once its model is ready, or with `wait` false once its port is open."""
    with tempfile.TemporaryDirectory() as scratch, (log_path := Path(scratch, "log")).open("wb") as log:
        command = [*program, "serve", "--port", "0", *map(str, args), *(["--api-key", key] if key else [])]
        variables = os.environ | {name: str(value) for name, value in (env or {}).items()}
        process = subprocess.Popen(command, cwd=cwd or scratch, env=variables, stdin=subprocess.DEVNULL, stderr=log)
        try:
            server = Server(process, log_path, key)
            if wait:
                server.wait_for_log("Ready at")
            with server.http:
                yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
