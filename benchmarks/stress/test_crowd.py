"""Many clients, and an operator who will not leave the server alone."""

import itertools
import json
import random
import shutil
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.server import running_server, wait_for
from support.vision import data_url, picture

from ..models import build
from .measure import memory, timed

REQUESTS, CLIENTS, CHANGE_EVERY = 2000, 64, 50
WEIGHTS = "adapter_model.safetensors"
NAMES = ("one", "two", "hot", "base")
MODELS = {"exact": "none", "rounded": "int8"}
# Half share a long start, so that the prefix cache is in play.
PROMPTS = ["The same long start. " * 8 * (n % 2) + f"Question {n}: " + "why? " * 3 * n for n in range(12)]
SAMPLING = {"temperature": 0.3, "ignore_eos": True}
# Each protocol's route, its name for the length, and the text in one of its frames.
PROTOCOLS = [
    ("/v1/chat/completions", "messages", "max_tokens", lambda frame: frame["choices"][0]["delta"]["content"]),
    ("/v1/messages", "messages", "max_tokens", lambda frame: frame.get("delta", {}).get("text", "")),
    ("/v1/responses", "input", "max_output_tokens", lambda frame: frame.get("delta", "")),
]


class Operator:
    """`states` lists each (model, which weights "hot" has) so far. From `settled` on, any may be answering."""

    def __init__(self, server, tiny, folder):
        self.server, self._tiny, self._folder = server, tiny, folder
        self.states, self.settled = [("exact", 2)], 0

    def overwrite(self, version):
        """In place, as a trainer saves."""
        shutil.copyfile(self._tiny.adapters[version] / WEIGHTS, self._folder / "hot" / WEIGHTS)

    def change(self, model, version):
        self.overwrite(version)
        switching = model != self.states[-1][0]
        self.states.append((model, version))
        if switching:
            reply = self.server.post("/v1/switch-model", name=model)
        else:
            reply = self.server.post("/v1/load_lora_adapter", lora_name="hot", lora_path="hot", load_inplace=True)
        assert reply.status_code == 200, reply.text
        self.settled = len(self.states) - 1
        self.overwrite(5 - version)  # Until the next change, the file is not what is served.


@pytest.fixture(params=["tiny", "recurrent"])
def operator(request, tmp_path):
    tiny = request.getfixturevalue(request.param)
    shutil.copytree(tiny.adapters[2], tmp_path / "hot")
    adapters = json.dumps([f"one={tiny.adapters[0]}", f"two={tiny.adapters[1]}", "hot=hot"])
    tables = (f'[models.{name}]\nadapter = {adapters}\nquant = "{quant}"\n' for name, quant in MODELS.items())
    (tmp_path / "llmctl.toml").write_text("".join(tables), encoding="utf-8")
    with running_server("--adapter-dir", ".", "--runner", "fast", "--device", "cpu", "--draft", cwd=tmp_path) as server:
        yield Operator(server, tiny, tmp_path)
        assert "Traceback" not in server.log and " 500 " not in server.log


def ask(server, name, prompt, protocol=PROTOCOLS[0], leave_after=None, pause=0.0):
    """The text, or None if the server is between models."""
    path, turns, length, text_of = protocol
    body = {"model": name, turns: [{"role": "user", "content": PROMPTS[prompt]}], length: 40, "seed": prompt}
    with server.http.stream("POST", path, json=body | SAMPLING | {"stream": True}) as reply:
        if reply.status_code == 503 and "Retry-After" in reply.headers:
            return None
        assert reply.status_code == 200, reply.read()
        text = ""
        for line in itertools.islice((line for line in reply.iter_lines() if line.startswith("data: {")), leave_after):
            frame = json.loads(line[6:])
            assert "error" not in frame, frame
            text += text_of(frame)
            time.sleep(pause)
        return text


def answers_alone(operator):
    alone = {}
    for state in [("exact", 3), ("rounded", 3), ("rounded", 2), ("exact", 2)]:
        operator.change(*state)
        for name, prompt in itertools.product(NAMES, range(len(PROMPTS))):
            alone[state, name, prompt] = ask(operator.server, name, prompt)
    # A crossed answer could not be seen if two adapters, or two prompts, gave the same one.
    distinct = {text for ((model, _), _, _), text in alone.items() if model == "exact"}
    assert len(distinct) == (len(NAMES) + 1) * len(PROMPTS)
    return alone


def test_a_crowd(operator, say):
    server, alone, ended, refused, sizes = operator.server, answers_alone(operator), [], [], []

    def client(number):
        chance = random.Random(number)
        name, prompt, protocol = chance.choice(NAMES), chance.randrange(len(PROMPTS)), chance.choice(PROTOCOLS)
        kind = "left" if number % 5 == 0 else "slow" if number % 10 == 1 else "whole"
        habits = {"left": {"leave_after": chance.randrange(1, 20)}, "slow": {"pause": 0.05}, "whole": {}}[kind]
        try:
            while (first := operator.settled, text := ask(server, name, prompt, protocol, **habits))[1] is None:
                refused.append(number)
                time.sleep(0.2)
            wanted = [alone[state, name, prompt] for state in operator.states[first:]]
            is_right = any(each.startswith(text) if kind == "left" else each == text for each in wanted)
            return kind if is_right else "wrong"
        finally:
            ended.append(number)

    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = pool.map(client, range(REQUESTS))
        for turn, goal in enumerate(range(CHANGE_EVERY, REQUESTS, CHANGE_EVERY), 1):
            wait_for(lambda goal=goal: len(ended) >= goal)
            sizes.append(memory(server.process))
            operator.change(list(MODELS)[turn // 8 % 2], 2 + turn % 2)
        counts = Counter(outcomes)
    wait_for(lambda: server.metric("num_requests_running") + server.metric("num_requests_waiting") == 0)
    early, late = statistics.median(sizes[8:16]), statistics.median(sizes[24:32])  # The same model in both.
    say(f"{dict(counts)} in {time.perf_counter() - began:.0f} s, with {len(sizes)} reloads and switches")
    say(f"{len(refused)} retries after 503; {early:.1f} MiB after warm-up, {late:.1f} MiB 800 requests later")
    drafted, accepted = (server.metric(f"spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted"))
    say(f"{accepted:.0f} of {drafted:.0f} drafted tokens accepted, of the models that are still served")
    assert 0 < accepted < drafted
    assert not counts["wrong"] and late < early + 10


def test_twenty_switches_leak_nothing(operator, say):
    process, sizes = psutil.Process(operator.server.process.pid), []
    for turn in range(1, 25):
        operator.change(list(MODELS)[turn % 2], 2)
        assert all(ask(operator.server, name, 1) for name in NAMES)
        sizes.append((round(memory(process), 1), process.num_threads(), process.num_fds()))
    say(f"(MiB, threads, open files): {sizes[3]} after warm-up, {sizes[-1]} twenty switches later")
    assert all(late <= early + slack for early, late, slack in zip(sizes[3], sizes[-1], (5, 2, 2), strict=True))


def test_a_client_that_never_reads_holds_up_nothing(operator):
    server, wanted = operator.server, ask(operator.server, "one", 0)
    body = {"prompt": "Hi", "n": 16, "logprobs": 20, "max_tokens": 1000, "stream": True} | SAMPLING  # Over 10 MB.
    with server.http.stream("POST", "/v1/completions", json=body):
        assert ask(server, "one", 0) == wanted
        operator.change("rounded", 2)
        assert ask(server, "one", 0)


@pytest.mark.parametrize("runner", ["fast", "transformers"])
def test_an_adapter_is_overwritten_while_it_is_served(tiny, tmp_path, runner):
    file = shutil.copytree(tiny.adapters[0], tmp_path / "hot") / WEIGHTS
    options = ("--runner", runner, "--device", "cpu", "--quant", "none", "--adapter-dir", ".")
    with running_server("-a", "hot=hot", "-a", f"two={tiny.adapters[1]}", *options, cwd=tmp_path) as server:

        def reload():
            return server.post("/v1/load_lora_adapter", lora_name="hot", lora_path="hot", load_inplace=True)

        old, new, data = ask(server, "hot", 0), ask(server, "two", 0), (tiny.adapters[1] / WEIGHTS).read_bytes()
        for size in (0, 100, len(data) // 2, len(data) - 1):
            file.write_bytes(data[:size])
            assert reload().status_code == 400
            assert (ask(server, "two", 0), ask(server, "hot", 0)) == (new, old)
        file.write_bytes(data)
        assert ask(server, "hot", 0) == old != new
        assert reload().status_code == 200 and ask(server, "hot", 0) == new


def test_a_crowd_with_images_and_text(seeing, say):
    """The images are of one size, so their prompts have the same ids."""
    parts = [[{"type": "image_url", "image_url": {"url": data_url(picture(n))}}, "What?"] for n in range(12)]
    with running_server("-a", seeing, "--device", "cpu", "--dtype", "fp32") as server:

        def answer(content):
            reply = server.chat(content, max_tokens=24, temperature=0, ignore_eos=True)
            return reply.json()["choices"][0]["message"]["content"]

        contents, sizes = [*parts, *PROMPTS], []
        alone = [*map(answer, contents)]
        assert len(set(alone[: len(parts)])) == len(parts)
        with ThreadPoolExecutor(32) as pool:
            for _ in range(4):
                assert [*pool.map(answer, contents * 10)] == alone * 10
                sizes.append(memory(server.process))
    say(f"960 requests, half with an image: {sizes[1]:.0f} MiB after warm-up, {sizes[-1]:.0f} MiB 480 later")
    assert sizes[-1] < sizes[1] + 30


def test_health_answers_during_generation(tmp_path, say):
    smol, waits = build("smol", tmp_path), []
    options = ("--runner", "fast", "--device", "cpu", "--quant", "none")
    with running_server("-a", smol.adapters[0], *options) as server, ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(server.chat, f"{n}: " + "word " * 200, max_tokens=64, **SAMPLING) for n in range(8)]
        while not all(answer.done() for answer in answers):
            reply, seconds = timed(server.http.get, "/health")
            assert reply.status_code == 200
            waits.append(seconds * 1000)
            time.sleep(0.02)
        assert all(answer.result().status_code == 200 for answer in answers)
    say(f"/health, {len(waits)} times: median {statistics.median(waits):.1f} ms, longest {max(waits):.1f} ms")
    assert max(waits) < 100
