"""A batch's order, errors and resuming, on an engine without a model."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from llmctl.batch.jobs import converse
from llmctl.batch.output import Output
from llmctl.batch.window import in_order
from llmctl.core import limits
from llmctl.core.request import Request
from support import echo
from support.cli import invoke
from support.echo import EchoEngine

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and limits")


def write_rows(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def numbered(count):
    return [{"id": index, "prompt": f"row {index} 猫"} for index in range(count)]


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def wait_for(condition):
    while not condition():
        time.sleep(0.002)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "in.out.jsonl"


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Runs `generate -i in.jsonl`. An `engine` of None fails the test if a model is loaded."""

    def generate(rows, *args, engine=True):
        if rows is not None:
            write_rows(tmp_path / "in.jsonl", rows)
        opened = EchoEngine() if engine is True else engine
        monkeypatch.setattr("llmctl.api.open.open_engine", lambda *_: opened or pytest.fail("The model was loaded."))
        return invoke("generate", "-i", "in.jsonl", *args, cwd=tmp_path)

    return generate


def test_bad_rows_get_error_lines_and_the_rest_go_on(generate, out):
    rows = [{"prompt": "a", "output": "mine"}, "", "{broken", {"prompt": "refuse"}, {"prompt": "fail"}, {"x": 1}]
    done = generate([*rows, {"prompt": "long", "error": "theirs"}])
    first, *errors, last = lines_of(out)
    assert (done.returncode, done.stdout) == (1, "")
    assert (first["output"], first["generation"]["text"]) == ("mine", "A")
    assert [(line["error"]["line"], line["error"]["code"]) for line in errors] == [
        (3, "invalid_row"),
        (4, "context_length_exceeded"),
        (5, "generation_failed"),
        (6, "invalid_row"),
    ]
    assert last["input_error"] == "theirs" and "error" not in last
    assert "2 answered, 4 failed, 1 cut off" in done.stderr
    again = generate(None)
    assert again.returncode == 1 and "already has all 6 rows: 2 answered, 4 failed, 1 cut off" in again.stderr


@pytest.mark.parametrize(("rows", "message"), [([], "no rows"), ([{"title": "a"}], "line 1: .*'title'")])
def test_a_useless_file_loads_no_model(generate, tmp_path, rows, message):
    done = generate(rows, engine=None)
    assert done.returncode == 1 and re.search(message, done.stderr)
    assert os.listdir(tmp_path) == ["in.jsonl"]


def test_pipes(monkeypatch, tmp_path):
    monkeypatch.setattr("llmctl.api.open.open_engine", lambda *_: EchoEngine())
    done = invoke("generate", "-i", "-", input="prompt;id\r\n猫 a;1\r\n".encode("utf-16"), cwd=tmp_path)
    assert json.loads(done.stdout)["generation"]["text"] == "猫 A"
    assert done.returncode == 0 and not os.listdir(tmp_path)


def test_rows_choose_their_adapter(generate, out):
    names = [{"adapter": "b"}, {"adapter": "out/b"}, {"model": "base"}, {}, {"adapter": "c"}, {"model": "gpt-4o"}]
    rows = [{"prompt": "a"} | name for name in names]

    def answered():
        return [line["generation"]["model"] if "generation" in line else None for line in lines_of(out)]

    generate(rows, engine=EchoEngine(("a", "b")))
    assert answered() == ["b", "b", "base", "a", None, None]
    done = generate(rows, "--overwrite", engine=EchoEngine(("b",)))
    assert answered() == ["b", "b", "base", "b", None, "b"] and "'gpt-4o', which is not loaded" in done.stderr


def test_mt_bench_turns_see_the_answers_before_them(generate, out):
    engine = EchoEngine()
    generate([{"question_id": 1, "turns": ["one", "two"]}], engine=engine)
    assert [message["content"] for message in engine.requests[1].messages] == ["one", "ONE", "two"]
    assert lines_of(out)[0]["choices"] == [{"index": 0, "turns": ["ONE", "TWO"]}]


def test_openai_batch(generate, out):
    def row(name, url="/v1/chat/completions", **body):
        return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o"} | body}

    hello, engine = [{"role": "user", "content": "hi"}], EchoEngine()
    rows = [row("a", messages=hello, n=2, max_completion_tokens=8), row("b", "/v1/completions", prompt="long")]
    rows += [row("a", messages=hello), row("c", "/v1/embeddings"), row("d"), "{broken"]
    assert generate(rows, engine=engine).returncode == 1
    chat, text, *errors = lines = lines_of(out)
    assert [line["custom_id"] for line in lines] == ["a", "b", "a", "c", "d", None]
    assert (chat["error"], chat["response"]["status_code"], engine.requests[0].sampling.max_tokens) == (None, 200, 8)
    assert [each.message.content for each in ChatCompletion(**chat["response"]["body"]).choices] == ["HI", "HI"]
    assert Completion(**text["response"]["body"]).choices[0].text == "LONG"
    assert [(line["response"], line["error"]["line"]) for line in errors] == [(None, line) for line in (3, 4, 5, 6)]
    assert "2 answered, 4 failed, 1 cut off" in generate(None).stderr


def test_a_slow_row_holds_up_no_other_until_the_limit():
    engine, results = EchoEngine(held={"0"}), []
    ahead = limits.ROWS_AHEAD * engine.info.max_batch
    jobs = (converse(Request(prompt=str(index))) for index in range(2 * ahead))
    thread = threading.Thread(target=lambda: results.extend(in_order(engine, jobs)), daemon=True)
    thread.start()
    wait_for(lambda: engine.submitted >= ahead)
    thread.join(0.1)
    assert (engine.submitted, results) == (ahead, [])
    engine.release()
    thread.join()
    assert [answers[0].text for answers in results] == [str(index) for index in range(2 * ahead)]


def test_requests_in_flight_are_bounded_and_cancelled_on_leaving():
    engine = EchoEngine(held={"held"})
    results = in_order(engine, (converse(Request(prompt=text)) for text in ["first", *["held"] * 50]))
    next(results)
    results.close()
    assert len(engine.holding) <= 2 * engine.info.max_batch and all(stream.cancelled for stream in engine.holding)


def test_a_lost_engine_leaves_its_rows_for_the_resume(generate, out):
    done = generate(numbered(30), engine=EchoEngine(lasts=11))
    assert done.returncode == 1 and "11 of 30 rows" in done.stderr and "connection was lost" in done.stderr
    assert [line["id"] for line in lines_of(out) if "generation" in line] == list(range(11))
    engine = EchoEngine()
    assert generate(None, engine=engine).returncode == 0
    assert [line["id"] for line in lines_of(out)] == list(range(30)) and engine.submitted == 19


def test_output_cut_at_any_byte_resumes_to_the_same_bytes(generate, out):
    generate([*numbered(2), "{broken", *numbered(2)])
    whole = out.read_bytes()
    for size in [0, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 15)]:
        out.write_bytes(whole[:size])
        generate(None)
        assert out.read_bytes() == whole


@pytest.mark.parametrize("change", ["input", "option", "engine", "no record", "version", "line gone", "line added"])
def test_a_changed_run_is_refused_and_the_output_kept(generate, out, change):
    generate(numbered(5), engine=EchoEngine(lasts=3))
    state, lines = Path(f"{out}.resume"), out.read_bytes().splitlines(keepends=True)
    if change == "no record":
        state.unlink()
    elif change == "version":
        state.write_text(json.dumps(json.loads(state.read_bytes()) | {"version": 2}), encoding="utf-8")
    elif change.startswith("line"):
        out.write_bytes(b"".join(lines[1:] if change == "line gone" else [*lines, b"my note\n"]))
    before, args = out.read_bytes(), ["--raw"] * (change == "option")
    engine = EchoEngine(fingerprint="two") if change == "engine" else None
    done = generate(numbered(6) if change == "input" else None, *args, engine=engine)
    assert done.returncode == 1 and "--overwrite" in done.stderr and out.read_bytes() == before
    assert generate(None, "--overwrite").returncode == 0
    assert [line["id"] for line in lines_of(out)] == list(range(6 if change == "input" else 5))


def test_overwrite_keeps_the_output_if_the_model_does_not_load(tmp_path, out):
    write_rows(tmp_path / "in.jsonl", numbered(1))
    out.write_bytes(b"precious\n")
    done = invoke("generate", "-i", "in.jsonl", "--overwrite", "-a", "./missing", cwd=tmp_path)
    assert done.returncode == 1 and out.read_bytes() == b"precious\n"


def test_the_input_is_never_the_output(generate, tmp_path):
    assert generate(numbered(1), "-o", tmp_path / "in.jsonl", "--overwrite", engine=None).returncode == 2
    assert lines_of(tmp_path / "in.jsonl") == numbered(1)


def start(folder, pause=0.0, **options):
    command = [sys.executable, "-P", echo.__file__, "generate", "-i", "in.jsonl"]
    env = os.environ | {"ECHO_PAUSE": str(pause)}
    return subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True, **options)


def size_of(path):
    return path.stat().st_size if path.exists() else 0


def assert_whole(out, count):
    assert [(line["id"], line["generation"]["text"]) for line in lines_of(out)] == [
        (row["id"], row["prompt"].upper()) for row in numbered(count)
    ]


def test_two_runs_cannot_write_one_file(tmp_path, out):
    write_rows(tmp_path / "in.jsonl", numbered(3))
    with Output(out).locked():
        second = start(tmp_path)
        assert "Another run is writing" in second.communicate()[1] and second.returncode == 1
    assert os.listdir(tmp_path) == ["in.jsonl"]


@pytest.mark.slow
def test_twenty_kills_lose_and_double_nothing(generate, tmp_path, out):
    write_rows(tmp_path / "in.jsonl", numbered(600))
    chance = random.Random(0)
    for _ in range(20):
        goal = size_of(out) + chance.randrange(1, 2000)
        with start(tmp_path, pause=0.005) as process:
            wait_for(lambda goal=goal: size_of(out) >= goal or process.poll() is not None)
            time.sleep(chance.random() / 200)
            assert process.poll() is None
            process.kill()
    assert generate(None).returncode == 0
    assert_whole(out, 600)


@posix
def test_ctrl_c(generate, tmp_path, out):
    write_rows(tmp_path / "in.jsonl", numbered(300))
    process = start(tmp_path, pause=0.05, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    wait_for(lambda: size_of(out) > 500)
    process.send_signal(signal.SIGINT)
    assert "same command to resume" in process.communicate()[1] and process.returncode == 130
    assert generate(None).returncode == 0
    assert_whole(out, 300)


@posix
@pytest.mark.parametrize("room", [40, 3000])
def test_a_full_disk(generate, tmp_path, out, room):
    import resource

    write_rows(tmp_path / "in.jsonl", numbered(50))
    process = start(tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert "Cannot write in.out.jsonl" in process.communicate()[1] and process.returncode == 1
    assert bool(lines_of(out)) == (room == 3000)
    assert generate(None).returncode == 0
    assert_whole(out, 50)


def test_rows_that_ran_out_of_memory_are_tried_again_and_no_others(generate, out):
    rows = [*numbered(3), {"prompt": "fail"}, *numbered(8)[3:]]
    generate(rows)
    whole = out.read_bytes()
    first = generate(None, "--overwrite", engine=EchoEngine(starved=["row 1 猫", "row 4 猫"], lasts=7))
    assert first.returncode == 1 and len(lines_of(out)) == 7
    before = out.read_bytes()
    assert generate(None, engine=EchoEngine(lasts=1)).returncode == 1
    assert out.read_bytes() == before and not list(out.parent.glob("*.part"))
    second = generate(None, engine=(engine := EchoEngine(starved=["row 4 猫"])))
    assert engine.submitted == 2 + 2 and "7 answered, 2 failed" in second.stderr
    assert "1 row ran out of memory, which the same command tries again" in second.stderr
    third = generate(None, engine=(engine := EchoEngine()))
    assert engine.submitted == 1 and "8 answered, 1 failed" in third.stderr and out.read_bytes() == whole


def test_a_batch_on_a_card_asks_for_the_precision_that_it_began_with(tmp_path, out, monkeypatch):
    def open_engine(settings, reporter):
        asked.append(settings.intent.begun and (settings.intent.begun.quant or "unknown"))
        engine = EchoEngine(lasts=1)
        engine._info = replace(engine.info, device="cuda:0", quant="nf4")
        return engine

    asked, source = [], write_rows(tmp_path / "in.jsonl", numbered(5))
    monkeypatch.setattr("llmctl.api.open.open_engine", open_engine)
    for flags in ([], [], ["--overwrite"]):
        invoke("generate", "-i", source, *flags)
    record = out.with_name(f"{out.name}.resume")
    record.write_bytes(record.read_bytes().replace(b', "quant": "nf4"', b""))
    invoke("generate", "-i", source)
    assert asked == [None, "nf4", None, "unknown"] and len(lines_of(out)) == 2
