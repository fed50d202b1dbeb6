"""compare computes no answer twice, and never uses a stale one."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from unittest import mock

import PIL.Image
import pytest

from llmctl import loader
from llmctl.core.errors import EngineGone, GenerationError
from llmctl.core.request import Request, Sampling
from llmctl.engine.base import ModelInfo
from llmctl.engine.local import LocalEngine
from llmctl.evaluate import answer_cache
from llmctl.evaluate.answer_cache import AnswerCache
from llmctl.evaluate.caching_engine import CachingEngine
from llmctl.files.images import Image
from llmctl.fingerprint import answer_key
from llmctl.settings import cache_folder
from support.cli import invoke, refusal
from support.echo import EchoEngine
from support.tiny import make_adapter

pytestmark = pytest.mark.usefixtures("cached_answers")

ROWS = [{"question": f"Question {n}", "answer": f"Answer {n}"} for n in range(3)]
NO_CACHE = {answer_cache.SIZE_VARIABLE: 0}


def cache_file():
    return cache_folder() / "answers" / "answers.sqlite"


def compare(adapter, *flags, rows=ROWS, env=None):
    """Runs compare. The result also has its JSON, its count of loads and the requests that were computed."""
    text = "".join(json.dumps(row) + "\n" for row in rows)
    with (
        mock.patch.object(loader, "load", wraps=loader.load) as load,
        mock.patch.object(LocalEngine, "submit", autospec=True, side_effect=LocalEngine.submit) as submit,
    ):
        done = invoke("compare", "-i", "-", "-a", adapter, "--json", "--max-tokens", 4, *flags, input=text, env=env)
    assert done.returncode == 0, done.stderr
    done.json = json.loads(done.stdout)
    done.loads = load.call_count
    done.computed = [call.args[1] for call in submit.call_args_list]
    return done


def test_a_second_compare_loads_nothing_and_a_new_row_is_all_that_a_third_computes(tiny_adapter, tmp_path):
    first = compare(tiny_adapter, "--report", tmp_path / "first.html")
    second = compare(tiny_adapter, "--report", tmp_path / "second.html")
    assert (first.loads, second.loads) == (1, 0)
    assert second.json == first.json
    assert (tmp_path / "second.html").read_bytes() == (tmp_path / "first.html").read_bytes()

    moved = shutil.copytree(tiny_adapter, tmp_path / "moved")
    third = compare(moved, rows=[{"question": "New", "answer": "Row"}, *ROWS])
    assert [request.messages[-1]["content"] for request in third.computed] == ["New"] * 4
    longer = compare(tiny_adapter, "--max-tokens", 5)
    assert [request.reference for request in longer.computed] == [None] * 6  # The losses still hold.


def test_whatever_changes_gives_the_result_of_an_empty_cache(tiny_base, tmp_path):
    adapter = make_adapter(tmp_path / "lora", tiny_base, seed=1)
    before = compare(adapter)
    for flags in (["--system", "Be brief."], ["--quant", "nf4"], ["--template", "alpaca"], ["--choices", "a,b"]):
        assert compare(adapter, *flags).json == compare(adapter, *flags, env=NO_CACHE).json != before.json
    make_adapter(adapter, tiny_base, seed=2)
    assert compare(adapter).json == compare(adapter, env=NO_CACHE).json != before.json


def test_other_code_another_day_or_a_rewritten_base_is_computed_again(tiny_base, tmp_path):
    base = shutil.copytree(tiny_base, tmp_path / "base")
    adapter = make_adapter(tmp_path / "lora", base)
    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%d %b') }}{% for m in messages %}{{ m.content }}\n{% endfor %}")

    def computed():
        return len(compare(adapter, "--loss-only", "--template", template).computed)

    assert [computed(), computed()] == [6, 0]
    with mock.patch.object(answer_key, "_installation", return_value="another"):
        assert computed() == 6
    with mock.patch.object(answer_key, "time", strftime=lambda pattern: pattern and "tomorrow"):
        assert computed() == 6
    os.utime(base / "model.safetensors", (1, 1))
    assert computed() == 6


@pytest.mark.slow
def test_a_changed_picture_or_size_is_answered_again(seeing, tmp_path):
    adapter = seeing("qwen3.5")[1]
    rows = [{"prompt": "?", "image": str(tmp_path / "a.png"), "answer": "A"}]

    def loss_of(colour, *flags):
        PIL.Image.new("RGB", (200, 200), colour).save(tmp_path / "a.png")
        done = compare(adapter, "--loss-only", *flags, rows=rows)
        return done.json["models"][0]["loss"], done.loads

    red, blue, small = loss_of("red"), loss_of("blue"), loss_of("red", "--max-pixels", 4096)
    assert red[1] == blue[1] == small[1] == 1 and red[0] != blue[0]
    assert loss_of("red") == (red[0], 0)


@pytest.fixture
def cache(cached_answers):
    with closing(AnswerCache()) as cache:
        yield cache


def echo(key="known", **options):
    engine = EchoEngine(**options)
    engine._info = replace(engine.info, models={"lora": ModelInfo(Sampling(temperature=0), answer_key=key)})
    return engine


def asking(content, **fields):
    return Request(messages=[{"role": "user", "content": content}], **fields)


@pytest.mark.parametrize(
    ("key", "first", "second", "computed"),
    [
        ("known", asking("a"), asking("a"), 1),
        ("", asking("a"), asking("a"), 2),
        ("known", *[asking("a", sampling=Sampling(temperature=1))] * 2, 2),
        ("known", *[asking("a", sampling=Sampling(temperature=1, seed=0))] * 2, 1),
        ("known", *[asking("a", sampling=Sampling(temperature=1, seed=seed)) for seed in (0, 1)], 2),
        ("known", asking("a", schema={"a": 1, "b": 2}), asking("a", schema={"b": 2, "a": 1}), 2),
        ("known", asking("long"), asking("long"), 2),  # It was cut off by a context that the key does not cover.
    ],
)
def test_only_an_answer_that_must_come_again_is_used_again(cache, key, first, second, computed):
    with echo(key) as engine:
        caching = CachingEngine(engine, cache)
        assert caching.submit(first).result().text == caching.submit(second).result().text != ""
        assert engine.submitted == computed


def test_an_image_counts_by_its_content(cache, tmp_path):
    path = tmp_path / "picture.png"
    seen = {"role": "user", "content": [{"type": "image", "image": Image(path=path)}]}
    request = Request(messages=[seen, {"role": "user", "content": "What is it?"}])
    counts = []
    with echo() as engine:
        for colour in ("red", "red", "blue"):
            PIL.Image.new("RGB", (4, 4), colour).save(path)
            CachingEngine(engine, cache).submit(request).result()
            counts.append(engine.submitted)
    assert counts == [1, 1, 2]


def test_a_failure_or_the_answer_of_a_replaced_model_is_not_cached(cache):
    with echo(held=["held"], lasts=3) as engine:
        caching = CachingEngine(engine, cache)
        stream = caching.submit(asking("held"))
        engine.holding[0].stale = True
        engine.release()
        assert stream.result().text == "HELD" and stream.stale
        for _ in range(2):
            with pytest.raises(GenerationError):
                caching.submit(asking("fail")).result()
        with pytest.raises(EngineGone):
            caching.submit(asking("held")).result()


WRITER = """
import os, sys
from llmctl.evaluate.answer_cache import AnswerCache
cache = AnswerCache()
for n in range(200):
    cache.put(f"{sys.argv[1]}{n}", b"%d" % n)
os._exit(0)
"""


def test_processes_write_at_once_and_lose_nothing_by_dying(cache):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert all(cache.get(f"{name}{n}") == b"%d" % n for name in "ab" for n in range(200))


def test_the_least_recently_used_make_room(monkeypatch):
    monkeypatch.setenv(answer_cache.SIZE_VARIABLE, "0.2")
    with closing(AnswerCache()) as cache:
        for n in range(200):
            cache.put(str(n), os.urandom(3000))
            assert cache.get("0") and answer_cache.size_on_disk() <= 200_000
        assert cache.get("199") and not cache.get("1")


def swap_values(file):
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE answers SET value = (SELECT value FROM answers LIMIT 1)")


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b"not a database" * 100),
        lambda file: os.truncate(file, file.stat().st_size // 2),
        lambda file: file.write_bytes(file.read_bytes()[:4096].ljust(file.stat().st_size, b"\xff")),
        swap_values,
    ],
)
def test_a_damaged_cache_costs_only_time_and_mends(tiny_adapter, damage):
    sound = compare(tiny_adapter, "--loss-only")
    damage(cache_file())
    mending = compare(tiny_adapter, "--loss-only")
    assert mending.json == sound.json and mending.loads == 1
    assert compare(tiny_adapter, "--loss-only").loads == 0


def test_a_cache_that_cannot_be_written_is_still_read(tiny_adapter):
    sound = compare(tiny_adapter, "--loss-only", env=NO_CACHE)
    assert not cache_file().exists()
    compare(tiny_adapter, "--loss-only", rows=ROWS[1:])
    connect = sqlite3.connect

    def read_only(file, **options):  # Permissions would not stop root.
        if file == cache_file():
            return connect(f"{file.as_uri()}?mode=ro", uri=True, **options)
        return connect(file, **options)

    with mock.patch("sqlite3.connect", read_only):
        for _ in range(2):
            done = compare(tiny_adapter, "--loss-only")
            assert done.json == sound.json and len(done.computed) == 2


def test_the_cache_is_private_and_is_shown_and_cleared(cache):
    empty = invoke("cache").stderr
    cache.put("key", b"a customer's words")
    cache.close()
    if os.name == "posix":
        assert [path.stat().st_mode & 0o077 for path in (cache_file(), cache_file().parent)] == [0, 0]
    assert invoke("cache").stderr != empty
    assert invoke("cache", "clear").returncode == 0 and not cache_file().parent.exists()
    assert refusal("cache", env={answer_cache.SIZE_VARIABLE: "much"})
