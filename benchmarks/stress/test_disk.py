"""Kills, full disks and races over files. tests/batch and tests/fast kill batches and cache builds."""

import multiprocessing
import os
import random
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from llmctl.cli import main
from support.cli import COMMAND, run
from support.server import wait_for

ASK = ("--quant", "int8", "--device", "cpu", "--temperature", "0.3", "--seed", "1", "--max-tokens", "16")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@contextmanager
def small_disk(folder, options):
    """A tmpfs in a mount namespace of its own. Yields its path for us, and a way to run a command beside it."""
    folder.mkdir()
    script = f'mount -t tmpfs -o {options} none "$0" && echo mounted && read _'
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, folder], stdin=-1, stdout=-1) as holder:
        if not holder.stdout.readline():
            pytest.skip("Cannot mount a tmpfs here.")

        def inside(*command, **env):
            enter = ["nsenter", "-t", holder.pid, "-U", "-m", "--preserve-credentials"]
            variables = os.environ | {name: str(value) for name, value in env.items()}
            done = subprocess.run(list(map(str, [*enter, *command])), env=variables, capture_output=True, text=True)
            done.stderr = " ".join(done.stderr.split())
            return done

        yield Path(f"/proc/{holder.pid}/root{folder}"), inside


@pytest.fixture(scope="module")
def answer(tiny):
    done = run("generate", "-a", tiny.adapters[0], *ASK, "Hi")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_twenty_killed_merges(tiny, tmp_path, say):
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(
        ["llmctl.runners.hf.merging", "llmctl.export.merge", "transformers.models.qwen2.modeling_qwen2"]
    )
    output, staging, chance = tmp_path / "merged", tmp_path / ".merged.merging", random.Random(0)

    def start():
        """Returns once the merge has begun to write, whatever an earlier one left."""
        (staging / "work").mkdir(parents=True, exist_ok=True)
        (stale := staging / "work" / "stale").touch()
        merging = forks.Process(target=main.run, args=(["merge", "-a", str(tiny.adapters[0]), "-o", str(output)],))
        merging.start()
        while stale.exists() and merging.is_alive():
            time.sleep(0.001)
        return merging

    def until_written(merging):
        while merging.is_alive() and not output.exists() and not any(staging.glob("work/*")):
            time.sleep(0.0005)

    merging, began = start(), time.perf_counter()
    until_written(merging)
    loading = time.perf_counter() - began
    wait_for(output.exists)
    writing = time.perf_counter() - began - loading
    merging.join()
    wanted, half_written, whole = contents(output), 0, 0
    for turn in range(20):
        shutil.rmtree(output, ignore_errors=True)
        merging = start()
        if turn % 4:  # Most kills are aimed at the short time in which files are written.
            until_written(merging)
        time.sleep(chance.random() * (writing if turn % 4 else loading))
        merging.kill()
        merging.join()
        assert not output.exists() or contents(output) == wanted
        half_written, whole = half_written + any(staging.glob("work/*")), whole + output.exists()
    shutil.rmtree(output, ignore_errors=True)
    start().join()
    say(f"20 kills: {half_written} left a half-written draft, {whole} a whole model, the others nothing")
    assert contents(output) == wanted and os.listdir(tmp_path) == ["merged"] and half_written >= 5


def test_a_merge_on_a_full_disk(tiny, tmp_path):
    with small_disk(tmp_path / "disk", "size=1m") as (disk, inside):
        done = inside(*COMMAND, "merge", "-a", tiny.adapters[0], "-o", tmp_path / "disk" / "merged")
        assert done.returncode == 1 and "Cannot write" in done.stderr and "free" in done.stderr, done.stderr
        assert not os.listdir(disk)


def test_a_batch_on_a_full_disk(tiny, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"Question {n}\n" for n in range(300)), encoding="utf-8")
    args = ("generate", "-a", tiny.adapters[0], *ASK, "-i", tmp_path / "in.txt", "-o")
    assert run(*args, tmp_path / "out.jsonl").returncode == 0
    wanted = (tmp_path / "out.jsonl").read_bytes()
    with small_disk(tmp_path / "disk", "size=256k") as (disk, inside):
        for taken in (256, 252, 224):
            (disk / "ballast").write_bytes(bytes(taken << 10))
            done = inside(*COMMAND, *args, tmp_path / "disk" / "out.jsonl")
            assert done.returncode == 1 and "No space left" in done.stderr, done.stderr
        kept = (disk / "out.jsonl").read_bytes()
        assert kept.endswith(b"\n") and wanted.startswith(kept)
        (disk / "ballast").unlink()
        assert inside(*COMMAND, *args, tmp_path / "disk" / "out.jsonl").returncode == 0
        assert (disk / "out.jsonl").read_bytes() == wanted


@pytest.mark.parametrize("options", ["size=4k", "size=1m", "ro"])
def test_a_full_or_read_only_cache_only_costs_time(tiny, tmp_path, answer, options):
    with small_disk(tmp_path / "disk", options) as (disk, inside):
        done = inside(*COMMAND, "generate", "-a", tiny.adapters[0], *ASK, "Hi", LLMCTL_CACHE=tmp_path / "disk")
        assert (done.returncode, done.stdout) == (0, answer) and "LLMCTL_CACHE" in done.stderr, done.stderr
        left = [file for file in disk.rglob("*") if file.is_file() and file.stat().st_size]
        assert all(file.parent.name == "tokenizers" for file in left), left


def test_a_built_cache_serves_though_it_is_read_only(tiny, tmp_path, answer):
    assert (
        run("generate", "-a", tiny.adapters[0], *ASK, "Hi", env={"LLMCTL_CACHE": tmp_path / "built"}).stdout == answer
    )
    with small_disk(tmp_path / "disk", "size=64m") as (disk, inside):
        shutil.copytree(tmp_path / "built", disk, dirs_exist_ok=True)
        assert inside("mount", "-o", "remount,bind,ro", tmp_path / "disk").returncode == 0
        done = inside(*COMMAND, "generate", "-a", tiny.adapters[0], *ASK, "Hi", LLMCTL_CACHE=tmp_path / "disk")
        assert (done.returncode, done.stdout) == (0, answer) and "LLMCTL_CACHE" not in done.stderr, done.stderr


def test_four_processes_build_one_cache(tiny, tmp_path, answer):
    shutil.copytree(Path(os.environ["LLMCTL_CACHE"], "tokenizers"), tmp_path / "tokenizers")
    command, env = [*COMMAND, "generate", "-a", tiny.adapters[0], *ASK, "Hi"], os.environ | {"LLMCTL_CACHE": tmp_path}
    racers = [subprocess.Popen(command, env=env, stdout=-1, stderr=-1, text=True) for _ in range(4)]
    outputs = [racer.communicate() for racer in racers]
    assert [out for out, _ in outputs] == [answer] * 4, outputs
    assert sum("Quantising" in said for _, said in outputs) == 1, outputs
    assert sorted(file.suffix for file in (tmp_path / "weights").iterdir()) == [".lock", ".pack", ".used"]
