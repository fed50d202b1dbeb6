"""llmctl, llama.cpp and the plain script on one CPU, taking turns, with the same threads.

python benchmarks/cpu.py [--shapes smol 3b] [--rounds 3] [--skip plain long]
"""

import argparse
import importlib
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import models
import numpy as np
import ours
from models import Model
from tokenizers import Tokenizer

from llmctl import hardware
from llmctl.models.families import read_architecture

OURS, LLAMA, PLAIN = "llmctl", "llama.cpp", "plain script"
TEXT = "The lighthouse keeper climbed the stairs, trimmed the wick and looked out to sea."
_contender: Any = None  # In a child process: what it holds.


class Child(ExitStack):
    """A contender in a process of its own, so that its memory is its own. `child.method(...)` runs there."""

    def __init__(self, class_path: str, *arguments: object) -> None:
        super().__init__()
        started = time.perf_counter()
        self._pool = self.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        self._pool.submit(_create, class_path, arguments).result()
        self.load_seconds = time.perf_counter() - started

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._pool.submit(_call, method, arguments).result()

    def peak_gb(self) -> float:
        return self._pool.submit(_peak_gb).result()


def _create(class_path: str, arguments: tuple[object, ...]) -> None:
    global _contender
    module, name = class_path.split(".")
    _contender = getattr(importlib.import_module(module), name)(*arguments)


def _call(method: str, arguments: tuple[object, ...]) -> Any:
    return getattr(_contender, method)(*arguments)


def _peak_gb() -> float:
    """Resident memory, mapped files included."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(encoding="ascii"))[1]) * 1024 / 1e9


class Run:
    """One shape's measurements."""

    def __init__(self, shape: str, options: argparse.Namespace) -> None:
        self.options, self.threads, self.is_small = options, options.threads, shape != "3b"
        self.model: Model = models.build(shape, options.folder)
        self.folder: Path = options.folder / shape
        self.tokens = 128 if self.is_small else 32
        self.rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.notes: list[str] = []
        self._random = np.random.default_rng(0)

    def record(self, row: str, who: str, value: float) -> None:
        self.rows[row][who].append(value)
        print(f"  {row}: {who} {value:.2f}", file=sys.stderr, flush=True)

    def prompt(self, length: int) -> list[int]:
        """New each time, so that no prefix cache helps."""
        return self._random.integers(3, self.model.config["vocab_size"], length).tolist()

    def measure(self) -> None:
        from peer_llama import write_gguf

        write_gguf(self.model, self.folder)
        os.environ["LLMCTL_CACHE"] = str(self.folder / "cache")
        if "first" not in self.options.skip:
            self._first_load()
        with ExitStack() as stack:
            us = stack.enter_context(Child("ours.Llmctl", self.model, self.threads))
            llama = stack.enter_context(Child("peer_llama.LlamaCpp", self.folder, self.threads))
            self.notes += [f"llmctl: {us.about()}", f"llama.cpp: {llama.about()}"]
            if "long" not in self.options.skip:
                self._long_context(us, llama)
            plain = None if "plain" in self.options.skip else self._load_plain(stack)
            port = stack.enter_context(ours.server(self.model, self.threads)) if self.is_small else None
            for _ in range(self.options.rounds):
                self._one_stream(us, llama, plain, port)
                self._batches(us, llama)
                self._start()
            if plain:
                self.record("Peak memory with the first load, GB", PLAIN, plain.peak_gb())
            self._reuse(us)

    def _first_load(self) -> None:
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        with Child("ours.Llmctl", self.model, self.threads) as us:
            self.record("First load, s", OURS, us.load_seconds)
            us.decode([self.prompt(8)], self.tokens)
            self.record("Peak memory with the first load, GB", OURS, us.peak_gb())

    def _load_plain(self, stack: ExitStack) -> Child:
        if self.is_small:  # Its fastest form, beside which the 135M target is set.
            self._fp32 = stack.enter_context(Child("peer_plain.PlainScript", self.model, self.threads, False))
        plain = stack.enter_context(Child("peer_plain.PlainScript", self.model, self.threads, True))
        self.record("First load, s", PLAIN, plain.load_seconds)
        return plain

    def _long_context(self, us: Child, llama: Child) -> None:
        prompt = self.prompt(4096)
        us.decode_long(prompt[:2048], 1)
        self.record("Peak memory at 2,048 tokens, GB", OURS, us.peak_gb())
        for _ in range(self.options.rounds):
            for who, child in ((OURS, us), (LLAMA, llama)):
                self.record("Decode at 4,096 tokens, tokens/s", who, child.decode_long(prompt, self.tokens))

    def _one_stream(self, us: Child, llama: Child, plain: Child | None, port: int | None) -> None:
        row, prompts = "Decode, one stream, tokens/s", [self.prompt(8)]
        self.record("Memory bandwidth, GB/s", "machine", bandwidth(self.options.folder, self.threads))
        self.record(row, OURS, us.decode(prompts, self.tokens))
        self.record(row, LLAMA, llama.decode(prompts, self.tokens))
        if plain:
            self.record(row, PLAIN, plain.decode(prompts, self.tokens, 5))
        if port:
            row = "Decode through HTTP (peers without, plain in fp32), tokens/s"
            self.record(row, OURS, ours.decode_over_http(port, self.tokens))
            self.record(row, LLAMA, llama.decode(prompts, self.tokens))
            if plain:
                self.record(row, PLAIN, self._fp32.decode(prompts, self.tokens, 5))

    def _batches(self, us: Child, llama: Child) -> None:
        prompt, prompts, tokens = self.prompt(512), [self.prompt(4) for _ in range(16)], self.tokens // 2
        for who, child in ((OURS, us), (LLAMA, llama)):
            self.record("Prefill, 512 tokens, tokens/s", who, child.prefill(prompt))
        for who, child in ((LLAMA, llama), (OURS, us)):
            self.record("16 streams, tokens/s", who, child.decode(prompts, tokens))
        self.record("16 streams over 4 adapters, tokens/s", OURS, us.decode(prompts, tokens, 4))

    def _start(self) -> None:
        row, ids = (
            "Start to first token, warm, s",
            Tokenizer.from_file(str(self.model.base / "tokenizer.json")).encode(TEXT).ids,
        )
        self.record(row, OURS, ours.first_token(self.model, self.threads, TEXT))
        with Child("peer_llama.LlamaCpp", self.folder, self.threads) as llama:
            self.record(row, LLAMA, llama.first_token(ids))

    def _reuse(self, us: Child) -> None:
        if self.is_small:  # A random model's answers do not tokenise back to the ids that it wrote.
            self.notes.append("Tenth turn of a chat: {} prompt tokens, {} computed".format(*us.tenth_turn()))
        counts = us.shared_prefix(self.prompt(100), [self.prompt(4) for _ in range(16)])
        self.notes.append("16 prompts of 100 shared tokens and 4 of their own: {} tokens, {} computed".format(*counts))

    def report(self) -> str:
        lines = [f"| | {OURS} | {LLAMA} | {PLAIN} | llmctl / llama.cpp |", "|---|---|---|---|---|"]
        ceiling = statistics.median(self.rows.pop("Memory bandwidth, GB/s")["machine"])
        for row, values in self.rows.items():
            ratios = [a / b for a, b in zip(values[OURS], values[LLAMA], strict=False)]
            lines.append(
                f"| {row} | {' | '.join(_cell(v) for v in (values[OURS], values[LLAMA], values[PLAIN], ratios))} |"
            )
        read = statistics.median(self.rows["Decode, one stream, tokens/s"][OURS]) * token_gb(self.model)
        share = f"One stream reads {token_gb(self.model):.2f} GB a token: {read / ceiling:.0%} of {ceiling:.1f} GB/s"
        return "\n".join([*lines, "", *(f"- {note}" for note in (share, *self.notes))])


def _cell(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(f"{value:.3g}" for value in values)
    return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"


def token_gb(model: Model) -> float:
    """4-bit layers and an 8-bit head, each with a 16-bit scale for 64 weights; and the 16-bit LoRA."""
    shape = read_architecture(model.config)
    layers = sum(p.rows * p.columns for p in shape.projections) * 4.25 / 8
    lora = sum(rows + p.columns for p in shape.projections for rows in p.modules.values()) * models.RANK * 2
    return (layers + lora + shape.vocab_size * shape.hidden_size * 8.25 / 8) / 1e9


def bandwidth(folder: Path, threads: int) -> float:
    program, source = folder / "bandwidth", Path(__file__).with_name("bandwidth.c")
    subprocess.run(["cc", "-O2", "-fopenmp", source, "-o", program], check=True)
    return float(subprocess.run([program, str(threads)], check=True, capture_output=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["smol", "3b"], choices=["smol", *models.SHAPES])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=hardware.cpu_threads())
    parser.add_argument("--skip", nargs="*", default=[], choices=["plain", "long", "first"])
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="for the models; 3b takes 11 GB")
    options = parser.parse_args()
    for shape in options.shapes:
        run = Run(shape, options)
        run.measure()
        print(f"\n### {shape}, {options.threads} threads\n\n{run.report()}", flush=True)


if __name__ == "__main__":
    main()
