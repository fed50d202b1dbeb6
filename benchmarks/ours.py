"""llmctl, timed as users meet it: through its engine or its commands, sampling and detokenising included.

It keeps to the public API, so that an earlier release can run it too.
"""

import base64
import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest import mock

from models import Model
from report import PictureTiming

from llmctl import Finish, Request, Sampling, Settings, open_engine

SAMPLING = Sampling(temperature=0.7, top_p=0.9, top_k=0, repetition_penalty=1, seed=0, ignore_eos=True)


class Llmctl:
    def __init__(self, model: Model, quant: str, threads: int, runner: str = "fast") -> None:
        self._model = model
        choices = {"quant": quant, "threads": threads, "runner": runner, "device": "cpu", "max_batch": 16}
        if hasattr(Settings, "draft"):  # Random weights repeat themselves, which would flatter drafts.
            choices["draft"] = False
        if runner == "transformers":
            choices["dtype"] = "bf16"
        self._engine = open_engine(Settings(adapters=(str(model.adapters[0]),), **choices))

    def about(self) -> str:
        return f"{kernels()} kernels"

    def prefill(self, prompt: list[int]) -> float:
        started = time.perf_counter()
        usage = self._run([prompt], 1)[0].usage
        return (usage.prompt_tokens - usage.cached_tokens) / (time.perf_counter() - started)

    def decode(self, prompts: list[list[int]], tokens: int, adapters: int = 1) -> float:
        """From the first token to the last. The prompts are short enough to start in one step."""
        names = [path.name for path in self._model.adapters[:adapters]]
        for path in self._model.adapters[len(self._engine.info.adapters) : adapters]:
            self._engine.load_adapter(path.name, str(path))
        finishes = self._run(prompts, tokens + 1, names)
        return tokens * len(prompts) / max(finish.timing.decode for finish in finishes)

    def decode_for(self, prompts: list[list[int]], seconds: float) -> float:
        """As `decode`, for a runner so slow that a few steps must do. The stream that starts last is the one timed,
        so that no other's prompt is counted against it."""

        def step_seconds(steps: int) -> float:
            return min(finish.timing.decode for finish in self._run(prompts, steps + 1)) / steps

        step = step_seconds(2)
        if (steps := int(seconds / step)) > 2:
            step = min(step, step_seconds(steps))
        return len(prompts) / step

    def share_outside_kernels(self, prompt: list[int], tokens: int) -> float:
        """Returns the share of one stream's time that is not spent in a call of the C kernels."""
        from llmctl.runners.fast import _kernels

        run = _kernels.run
        calls = []  # When each began and ended.

        def timed(*arguments: object) -> None:
            started = time.perf_counter()
            run(*arguments)
            calls.append((started, time.perf_counter()))

        with mock.patch.object(_kernels, "run", timed):
            self._run([prompt], tokens)
        calls = calls[len(calls) // 4 :]  # The first ones read the prompt.
        return 1 - sum(ended - started for started, ended in calls) / (calls[-1][1] - calls[0][0])

    def decode_long(self, prompt: list[int], tokens: int) -> float:
        return self.decode([prompt], tokens)

    def answer_picture(self, png: bytes, question: str, tokens: int) -> PictureTiming:
        """Asks about a picture as a client would, with the file's bytes in the request."""
        url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        sampling = replace(SAMPLING, max_tokens=tokens + 1)
        started = time.perf_counter()
        stream = self._engine.submit(Request(messages=[{"role": "user", "content": content}], sampling=sampling))
        finish = stream.result().finish
        seconds = time.perf_counter() - started - finish.timing.decode
        return PictureTiming(seconds, tokens / finish.timing.decode, finish.usage.prompt_tokens)

    def imported(self, modules: list[str]) -> list[str]:
        """Returns those of the modules that this process has imported."""
        return [name for name in modules if name in sys.modules]

    def tenth_turn(self) -> tuple[int, int]:
        """The tokens of that turn's prompt, and how many were computed."""
        messages = []
        for turn in range(10):
            messages.append({"role": "user", "content": f"Tell me fact number {turn} about the sea."})
            sampling = Sampling(temperature=0, max_tokens=12)
            answer = self._engine.submit(Request(messages=list(messages), sampling=sampling)).result()
            messages.append({"role": "assistant", "content": answer.text})
        usage = answer.finish.usage
        return usage.prompt_tokens, usage.prompt_tokens - usage.cached_tokens

    def shared_prefix(self, prefix: list[int], tails: list[list[int]]) -> tuple[int, int]:
        """The tokens of a batch of prompts, and how many were computed."""
        usages = [finish.usage for finish in self._run([prefix + tail for tail in tails], 1)]
        return sum(u.prompt_tokens for u in usages), sum(u.prompt_tokens - u.cached_tokens for u in usages)

    def _run(self, prompts: list[list[int]], tokens: int, names: list[str] | None = None) -> list[Finish]:
        sampling = replace(SAMPLING, max_tokens=tokens)
        requests = [
            Request(prompt=prompt, model=names[n % len(names)] if names else None, sampling=replace(sampling, seed=n))
            for n, prompt in enumerate(prompts)
        ]
        streams = [self._engine.submit(request) for request in requests]
        return [stream.result().finish for stream in streams]


def kernels() -> str:
    from llmctl.runners.fast.cpu.runner import instruction_set

    return instruction_set()


def has_vnni() -> bool:
    return kernels().startswith(("avx512", "avxvnni"))


def command(name: str, model: Model, quant: str, threads: int, python: str = sys.executable) -> list[str]:
    options = ["--adapter", str(model.adapters[0]), "--quant", quant, "--threads", str(threads)]
    return [python, "-P", "-m", "llmctl", name, *options]


def first_token(generate: list[str], prompt: str) -> float:
    """Seconds from starting an `llmctl generate` command to the first byte of its answer."""
    started = time.perf_counter()
    arguments = [*generate, "--raw", "--max-tokens", "1", "--json", prompt]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        answered, seconds = process.stdout.read(1), time.perf_counter() - started
        errors = process.communicate()[1]
    if not answered:
        raise RuntimeError(errors.decode())
    return seconds


@contextmanager
def server(serve: list[str]) -> Iterator[int]:
    """Runs an `llmctl serve` command, and yields its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*serve, "--port", str(port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    if json.load(_send(port, "GET", "/health"))["status"] == "ok":
                        break
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def decode_over_http(port: int, tokens: int) -> float:
    """Tokens a second as a streaming client sees them, from the first text to the last frame."""
    body = SAMPLING.given() | {"max_tokens": tokens + 1, "stream": True, "stream_options": {"include_usage": True}}
    body["messages"] = [{"role": "user", "content": "Tell me about the sea."}]
    first = None
    for line in _send(port, "POST", "/v1/chat/completions", body):
        if line.startswith(b"data: {"):
            frame = json.loads(line[6:])
            if first is None and frame["choices"][0]["delta"].get("content"):
                first = time.perf_counter()
    return (frame["usage"]["completion_tokens"] - 1) / (time.perf_counter() - first)


def _send(port: int, method: str, path: str, body: object = None) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
    return connection.getresponse()
