"""The packed weights on disk: never stale, never half written."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmctl.api.open import open_engine
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request, Sampling
from llmctl.runners.fast.cpu import pack_file, weight_cache
from llmctl.settings import Settings
from support.cli import COMMAND, invoke
from support.tiny import make_base


class Warnings(Reporter):
    def __init__(self):
        self.said = []

    def warn(self, text):
        self.said.append(text)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMCTL_CACHE", str(tmp_path / "缓存 cache"))
    return tmp_path / "缓存 cache" / "weights"


@pytest.fixture
def builds(monkeypatch):
    made, write = [], pack_file.write
    monkeypatch.setattr(pack_file, "write", lambda *args: (made.append(1), write(*args)))
    return made


def answer(base, quant="none", reporter=None):
    with open_engine(Settings(model=str(base), quant=quant, runner="fast"), reporter or Reporter()) as engine:
        request = Request(prompt=list(range(3, 259)), sampling=Sampling(max_tokens=0), score_prompt=True)
        return engine.submit(request).result().prompt_scores


def test_built_once_for_each_precision(tiny_base, builds):
    first = [answer(tiny_base, quant) for quant in ("none", "nf4", "int8")]
    assert [answer(tiny_base, quant) for quant in ("none", "nf4", "int8")] == first
    assert len(builds) == 3 and first[0] != first[1] != first[2]


def test_new_weights_or_a_new_format_replace_the_old_file(tmp_path, folder, builds, monkeypatch):
    before = answer(make_base(tmp_path / "base", seed=0))
    after = answer(make_base(tmp_path / "base", seed=1))
    monkeypatch.setattr(weight_cache, "FORMAT", weight_cache.FORMAT + 1)
    assert before != after == answer(tmp_path / "base")
    assert len(builds) == 3 and len(list(folder.glob("*.pack"))) == 1


@pytest.mark.parametrize("damage", ["empty", "cut", "first byte", "middle", "index", "trailer"])
def test_damage_is_found_and_mended(tiny_base, folder, damage):
    wanted = answer(tiny_base)
    [path] = folder.glob("*.pack")
    data = bytearray(path.read_bytes())
    if damage in ("empty", "cut"):
        del data[(damage == "cut") * len(data) // 2 :]
    else:
        data[{"first byte": 0, "middle": len(data) // 2, "index": -100, "trailer": -20}[damage]] ^= 0x40
    path.unlink()
    path.write_bytes(data)
    reporter = Warnings()
    assert answer(tiny_base, reporter=reporter) == wanted
    assert "damaged" in reporter.said[0]


def test_two_loads_at_once_build_one_file(tiny_base, builds):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(answer, [tiny_base] * 2)
    assert first == second and len(builds) == 1


def test_runs_without_a_cache_folder_that_it_can_write(tiny_base, folder):
    wanted = answer(tiny_base)
    shutil.rmtree(folder.parent)
    folder.parent.write_text("A file in the way stops even root.", encoding="utf-8")
    reporter = Warnings()
    assert answer(tiny_base, reporter=reporter) == wanted
    assert "LLMCTL_CACHE" in reporter.said[0]


def test_a_full_disk_is_named_and_leaves_nothing(tiny_base, folder, monkeypatch):
    def fill(file, about, entries):
        file.write(b"the start")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(pack_file, "write", fill)
    with pytest.raises(LlmctlError, match="No space left") as refusal:
        answer(tiny_base)
    assert refusal.value.code == "cache_unwritable" and "LLMCTL_CACHE" in refusal.value.fix
    assert not weight_cache.list_packed()


@pytest.mark.slow
def test_a_build_that_is_killed_is_never_used(tmp_path, folder):
    base = make_base(tmp_path / "base", num_hidden_layers=24, hidden_size=256, intermediate_size=1024)
    wanted, chance, interrupted = answer(base, "int8"), random.Random(0), 0
    for _ in range(20):
        shutil.rmtree(folder)
        command = [*COMMAND, "generate", "-m", base, "--quant", "int8", "--max-tokens", "1", "hi"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            size = chance.randrange(20_000_000)
            while process.poll() is None and not any(item.size > size for item in weight_cache.list_packed()):
                time.sleep(0.002)
            process.kill()
        interrupted += bool(list(folder.glob("*.part")))
        reporter = Warnings()
        assert answer(base, "int8", reporter) == wanted and not reporter.said
        assert not list(folder.glob("*.part"))
    assert interrupted >= 10


def test_past_its_size_it_drops_the_least_recently_used_and_never_one_in_use(tiny_base, tmp_path, monkeypatch):
    def kept():
        return {os.path.basename(item.base) for item in weight_cache.list_packed()}

    def load(name):
        answer(tmp_path / name)

    for name in "abcde":
        shutil.copytree(tiny_base, tmp_path / name)
    with open_engine(Settings(model=str(tmp_path / "a"), runner="fast")):
        monkeypatch.setenv("LLMCTL_CACHE_GB", str(3.5 * weight_cache.list_packed()[0].size / 1e9))
        for name in "bcbd":
            load(name)
        assert kept() == {"a", "b", "d"}
    load("e")
    assert kept() == {"b", "d", "e"}
    monkeypatch.setenv("LLMCTL_CACHE_GB", "0")
    load("c")
    assert kept() == {"c"}


def test_the_cache_command_states_the_size():
    assert "20.0 GB" in invoke("cache").stderr
    assert "2.5 GB" in invoke("cache", env={"LLMCTL_CACHE_GB": 2.5}).stderr
    assert [invoke("cache", env={"LLMCTL_CACHE_GB": size}).returncode for size in ("lots", -1, "inf", "nan")] == [2] * 4


def test_the_cache_command_lists_and_clears(tmp_path, tiny_base):
    answer(tiny_base), answer(make_base(tmp_path / "[red]another"), "int8")
    assert "[red]another" in invoke("cache", env={"COLUMNS": 300}).stdout
    assert invoke("cache", "clear", "mistyped").returncode == 1
    assert invoke("cache", "clear", "ANOTHER").returncode == 0
    [left] = json.loads(invoke("cache", "list", "--json").stdout)
    assert (left["base"], left["quant"], left["bytes"]) == (str(tiny_base), "none", os.path.getsize(left["path"]))
    assert invoke("cache", "clear").returncode == 0
    assert json.loads(invoke("cache", "--json").stdout) == []


@pytest.mark.slow
@pytest.mark.parametrize("child", ["works", "fails"])
def test_the_tokenizer_is_built_beside_the_first_load(tiny_base, tmp_path, child):
    script = "import sys; from llmctl.cli.main import run; from llmctl.runners.fast.cpu import weight_cache as own; "
    script += "from llmctl.prompts import tokenizer; tokenizer._BUILD = 'exit(1)'; " * (child == "fails")
    script += "own.SLOW_TO_PACK = 0; print(run(sys.argv[1:]), 'transformers' in sys.modules)"
    command = [sys.executable, "-c", script, "generate", "-m", str(tiny_base), "--max-tokens", "1", "Hi"]
    done = subprocess.run(command, env=os.environ | {"LLMCTL_CACHE": str(tmp_path)}, capture_output=True, check=True)
    assert done.stdout.split()[-2:] == [b"0", str(child == "fails").encode()]
