"""Past a limit, a quick refusal under a memory cap. Below it, cost in step with the job."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmctl.core import limits
from support.server import running_server, wait_for

from .measure import CAP, CAPPED, MIB, cpu, measured, memory, timed

FAST = ("--runner", "fast", "--device", "cpu", "--quant", "none", "--threads", "2")
CHAT, COMPLETE, JSON = "/v1/chat/completions", "/v1/completions", {"Content-Type": "application/json"}
HI = [{"role": "user", "content": "Hi"}]
ROOM = limits.BODY_BYTES - 200
QUICK = 3  # Seconds.


@pytest.fixture
def server(tiny):
    with running_server("-a", tiny.adapters[0], *FAST, "--template", "chatml", program=CAPPED) as running:
        yield running
        assert running.chat("Hi", max_tokens=1).status_code == 200 and "Traceback" not in running.log


def with_schema(schema):
    return {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def nested(depth):
    return "[" * depth + "]" * depth


def with_tool(parameters):
    function = f'{{"name": "f", "parameters": {{"a": {parameters}}}}}'
    return f'{{"messages": {json.dumps(HI)}, "tools": [{{"type": "function", "function": {function}}}]}}'


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {"type": "object"}}
REFUSED = {
    "body": lambda: (CHAT, (b" " * MIB for _ in range(CAP // MIB + 1)), 413),
    "nesting": lambda: (CHAT, nested(ROOM // 2), 400),
    "nesting that parses": lambda: (CHAT, with_tool(nested(900)), 400),
    "prompt": lambda: (CHAT, {"messages": [{"role": "user", "content": "a b" * (ROOM // 3)}]}, 400),
    "prompt of one word": lambda: (COMPLETE, {"prompt": "1" * ROOM}, 400),
    "prompt of ids": lambda: (COMPLETE, {"prompt": [5] * (ROOM // 3)}, 400),
    "prompt of many turns": lambda: (CHAT, {"messages": HI * (ROOM // 36)}, 400),
    "prompt to tokenize": lambda: ("/tokenize", {"prompt": "a b" * (ROOM // 3)}, 400),
    "prompt to count": lambda: ("/v1/messages/count_tokens", {"system": "1" * ROOM, "messages": HI}, 400),
    "schema": lambda: (CHAT, with_schema({"enum": [f"v{n}" for n in range(300_000)]}), 400),
    "schema that doubles": lambda: (CHAT, with_schema({"$ref": "#/$defs/d0", "$defs": DOUBLING}), (200, 400)),
    "schema that repeats": lambda: (CHAT, with_schema({"type": "array", "minItems": 10**9}), (200, 400)),
    "stop strings": lambda: (CHAT, {"messages": HI, "stop": ["a"] * 500_000}, 400),
    "completions": lambda: (COMPLETE, {"prompt": ["a"] * 500_000}, 400),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_request_past_a_limit(server, name, say):
    path, body, status = REFUSED[name]()
    content = json.dumps(body | {"max_tokens": 4}) if isinstance(body, dict) else body
    before = cpu(server.process)
    reply, seconds = server.http.post(path, content=content, headers=JSON), cpu(server.process) - before
    say(f"{name}: {reply.status_code} after {seconds:.2f} s of CPU, peak {memory(server.process, 'VmHWM'):.0f} MiB")
    assert reply.status_code in (status if isinstance(status, tuple) else [status]), reply.text[:300]
    assert seconds < QUICK


def test_a_full_queue(server, say):
    body, room = {"prompt": "Hi", "max_tokens": 30_000, "ignore_eos": True, "stream": True}, 16 + limits.QUEUE
    with (
        server.http.stream("POST", COMPLETE, json=body | {"prompt": ["Hi"] * limits.COMPLETIONS}),
        server.http.stream("POST", COMPLETE, json=body | {"n": room - limits.COMPLETIONS}) as last,
        ThreadPoolExecutor(8) as pool,
    ):
        replies = list(pool.map(lambda _: timed(server.chat, "Hi"), range(200)))
    longest = max(seconds for _, seconds in replies)
    say(f"queue: 429 in at most {longest:.2f} s, peak {memory(server.process, 'VmHWM'):.0f} MiB")
    assert last.status_code == 200 and {reply.status_code for reply, _ in replies} == {429} and longest < QUICK
    wait_for(lambda: server.metric("num_requests_running") + server.metric("num_requests_waiting") == 0)


def huge(path, start):
    """Sparse, and twice the cap."""
    path.write_bytes(start)
    os.truncate(path, 2 * CAP)


def long_line(path):
    with path.open("wb") as file:
        file.writelines([b'{"prompt": "', *[b"a" * MIB] * 1024])


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
FILES = {
    "line": ("in.jsonl", long_line, "longer than"),
    "zeros": ("in.jsonl", lambda path: huge(path, b'{"prompt": "' + b"a" * MIB), "longer than"),
    "only zeros": ("in.jsonl", lambda path: huge(path, b""), "not text"),
    "row nesting": ("in.jsonl", lambda path: path.write_text(f'{{"a": {nested(MIB)}}}', "ascii"), "nested"),
    "row's prompt": (
        "in.jsonl",
        lambda path: path.write_text(f'{{"prompt": "{"a b" * 2 * MIB}"}}', "ascii"),
        "context",
    ),
    "JSON array": ("in.jsonl", lambda path: huge(path, b"[\n" + b'{"prompt": "a"},\n' * 9999), "JSONL"),
    "tensor header": ("lora/adapter_model.safetensors", lambda path: huge(path, CAP.to_bytes(8, "little")), "damaged"),
    "adapter config": ("lora/adapter_config.json", lambda path: huge(path, b"{"), "too large"),
    "side file": ("lora/training_args.yaml", lambda path: huge(path, b"a"), "cannot be read"),
    "YAML aliases": (
        "lora/training_args.yaml",
        lambda path: path.write_text(ALIASES + "model_name_or_path: x\nquantization_bit: *a39", "ascii"),
        "cannot be read",
    ),
    "llmctl.toml": ("llmctl.toml", lambda path: huge(path, b"# a"), "too large"),
    ".env.tune": (".env.tune", lambda path: huge(path, b"# a"), "too large"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit(tiny, tmp_path, name, say):
    file, write, words = FILES[name]
    shutil.copytree(tiny.adapters[0], tmp_path / "lora")
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}', encoding="ascii")
    write(tmp_path / file)
    args = ("generate", "-a", "lora", *FAST, "--max-tokens", 1, "-i", "in.jsonl")
    run = measured(*args, cwd=tmp_path, program=["timeout", "60", *CAPPED])
    say(f"{name}: {run.cpu:.1f} s of CPU, peak {run.peak:.0f} MiB")
    assert words in run.said and "Unexpected" not in run.said and run.cpu < 5 * QUICK, run.said[:500]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_ten_times_the_rows(tiny, tmp_path, suffix, say):
    runs = []
    for count in (1000, 10_000):
        rows = [json.dumps({"prompt": f"Question {n}"}) for n in range(count)]
        table = "id,prompt\n" + "".join(f"{n},Question {n}\n" for n in range(count))
        file = tmp_path / f"{count}.{suffix}"
        file.write_text({"jsonl": "\n".join(rows), "json": f"[{','.join(rows)}]", "csv": table}[suffix], "ascii")
        runs.append(measured("generate", "-m", tiny.base, *FAST[:-1], 1, "--max-tokens", 2, "-i", file))
    small, large = runs
    say(f"{suffix}: {small.cpu:.1f} -> {large.cpu:.1f} s of CPU, {small.peak:.0f} -> {large.peak:.0f} MiB")
    assert (small.code, large.code) == (0, 0) and large.cpu < 12 * small.cpu and large.peak < 1.2 * small.peak


LONG = {"ignore_eos": True, "seed": 0, "stream": True, "messages": HI}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}], "stop": ["never said"]}
JOBS = {
    "200 tokens of answer": lambda scale: (CHAT, LONG | TOOLS | {"max_tokens": 200 * scale}),
    "300 tokens of scored prompt": lambda scale: (
        COMPLETE,
        {"prompt": [5 + n % 900 for n in range(300 * scale)], "echo": True, "logprobs": 5, "max_tokens": 0},
    ),
    "25 prompts": lambda scale: (COMPLETE, {"prompt": [f"{n}?" for n in range(25 * scale)], "max_tokens": 32}),
    "300 turns to tokenize": lambda scale: ("/tokenize", {"messages": HI * 300 * scale}),
}


@pytest.mark.parametrize("name", JOBS)
def test_ten_times_the_request(server, name, say):
    def cost(scale):
        path, body = JOBS[name](scale)
        reply, seconds = timed(server.http.post, path, json=body)
        assert reply.status_code == 200, reply.text
        return seconds, memory(server.process, "VmHWM")

    (short, low), (long, high) = min(cost(1) for _ in range(3)), min(cost(10) for _ in range(3))
    say(f"{name}: {short:.3f} -> {long:.3f} s, {low:.0f} -> {high:.0f} MiB")
    assert long < 30 * short and high < 2 * low  # Attention is quadratic; anything else that was would make it 100.
