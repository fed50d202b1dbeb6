"""llmctl and its peers on one CPU, taking turns, with the same threads."""

import argparse
import os
import shutil
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import ceilings
import gguf_files
import models
import numpy as np
import ours
import peer_ik_llama
from cases import run_cases
from child import Child
from report import (
    DECODE,
    FIRST,
    FIRST_MEMORY,
    IK_LLAMA,
    LLAMA,
    MEMORY,
    MEMORY_TOKENS,
    MISTRAL,
    OURS,
    OUTSIDE,
    PLAIN,
    PREFILL,
    RELEASE,
    STEP,
    STREAMS,
    TRANSFORMERS,
    WARM,
    Report,
    Verdicts,
)
from tokenizers import Tokenizer

from llmctl.system import hardware

TEXT = "The lighthouse keeper climbed the stairs, trimmed the wick and looked out to sea."
SLOW_SECONDS = 4  # What a contender that runs on transformers gets for one measurement.
SPEED_ROWS = ("memory", "decode", "prefill", "streams")
ALL_ROWS = (
    *SPEED_ROWS,
    "transformers",
    "step",
    "outside",
    "adapters",
    "long",
    "start",
    "first",
    "plain",
    "http",
    "reuse",
    "mistralrs",
)


@dataclass(frozen=True)
class Case:
    shape: str
    quant: str
    tokens: int  # Decoded in one measurement.
    rows: set[str]
    is_new_family: bool = False  # ik_llama.cpp cannot load our GGUF files of these.


_NEW_ROWS, _OLD_ROWS = {*SPEED_ROWS, "transformers"}, set(ALL_ROWS) - {"transformers"}
CASES = {
    "smol": Case("smol", "nf4", 128, _OLD_ROWS),
    "3b": Case("3b", "nf4", 32, _OLD_ROWS - {"http"}),
    "qwen3.5": Case("qwen3.5", "none", 32, _NEW_ROWS, is_new_family=True),
    "qwen3.5-nf4": Case("qwen3.5", "nf4", 64, _NEW_ROWS, is_new_family=True),
    "gemma4": Case("gemma4", "none", 16, _NEW_ROWS, is_new_family=True),
    "gemma4-nf4": Case("gemma4", "nf4", 32, _NEW_ROWS, is_new_family=True),
    "tiny": Case("tiny", "nf4", 128, set(ALL_ROWS), is_new_family=True),
}


class Run:
    """One case's measurements."""

    def __init__(self, case: Case, options: argparse.Namespace) -> None:
        self.case, self.options, self.threads, self.tokens = case, options, options.threads, case.tokens
        self.rows = set(options.rows or case.rows) - set(options.skip)
        self.model = models.build(case.shape, options.folder)
        self.folder: Path = options.folder.absolute() / case.shape
        self.gguf = gguf_files.build(self.model, case.quant, self.folder)
        self.report = Report(self.model, case.quant)
        self.record = self.report.record
        self.pythons = {OURS: sys.executable}
        if options.release:
            self.pythons[RELEASE] = os.path.abspath(options.release)
        self.ik_llama = None
        if not case.is_new_family and not options.no_ik_llama:
            self.ik_llama = ik_llama_library(options.ik_llama, options.folder)
            if not self.ik_llama:
                self.report.notes.append(f"PyPI has no {IK_LLAMA} for this CPU. Build it, and give --ik-llama.")
        self._random = np.random.default_rng(0)

    def prompt(self, length: int) -> list[int]:
        """New each time, so that no prefix cache helps."""
        return self._random.integers(3, self.model.config["vocab_size"], length).tolist()

    def prepare(self) -> None:
        """Fills the weight caches, in processes whose memory is not the one that is measured."""
        for who in self.pythons:
            if "first" in self.rows:
                shutil.rmtree(self._use_cache(who), ignore_errors=True)
            with self._llmctl(who) as child:
                if "first" in self.rows:
                    self.record(FIRST, who, child.load_seconds)
                    child.decode([self.prompt(8)], self.tokens)
                    self.record(FIRST_MEMORY, who, child.peak_gb())

    def measure(self) -> None:
        with ExitStack() as stack:
            self.children = {who: stack.enter_context(self._llmctl(who)) for who in self.pythons}
            self.children[LLAMA] = stack.enter_context(self._llama())
            if self.ik_llama:
                ik_llama = Child("peer_ik_llama.IkLlama", *self.gguf, self.threads, self.ik_llama)
                self.children[IK_LLAMA] = stack.enter_context(ik_llama)
            self.report.notes += [f"{who}: {child.about()}" for who, child in self.children.items()]
            self._long_context()
            self.plain = self._load_plain(stack) if "plain" in self.rows else {}
            if "http" in self.rows:
                self.port = stack.enter_context(ours.server([*self._command("serve", OURS), "--no-draft"]))
            for _ in self._rounds():
                self.report.ceilings.append(ceilings.measure(self.options.folder, self.threads, ours.kernels()))
                self._one_stream()
                self._batches()
                self._start()
            if self.plain:
                self.record(FIRST_MEMORY, PLAIN, self.plain["nf4"].peak_gb())
            if "reuse" in self.rows:
                self._reuse(self.children[OURS])
        if "transformers" in self.rows:  # Alone, since it may need most of the memory.
            with Child("ours.Llmctl", self.model, self.case.quant, self.threads, "transformers") as child:
                self.record(STREAMS, TRANSFORMERS, child.decode_for([self.prompt(4) for _ in range(16)], SLOW_SECONDS))
        if "mistralrs" in self.rows:
            self._mistral()

    def verdicts(self) -> Verdicts:
        if self.case.is_new_family:
            yield from self.report.family_targets()
        if self.case.shape == "3b":
            yield from self.report.step_targets(ours.has_vnni())
            yield from self.report.peer_targets()
        yield from self.report.start_targets()
        yield from self.report.regressions()

    def _use_cache(self, who: str) -> Path:
        folder = self.folder / f"cache-{self.case.quant}{'-release' * (who == RELEASE)}"
        os.environ["LLMCTL_CACHE"] = str(folder)
        return folder

    def _llmctl(self, who: str) -> Child:
        self._use_cache(who)
        return Child("ours.Llmctl", self.model, self.case.quant, self.threads, python=self.pythons[who])

    def _command(self, name: str, who: str) -> list[str]:
        self._use_cache(who)
        return ours.command(name, self.model, self.case.quant, self.threads, self.pythons[who])

    def _llama(self) -> Child:
        return Child("peer_llama.LlamaCpp", *self.gguf, self.threads)

    def _load_plain(self, stack: ExitStack) -> dict[str, Child]:
        kinds = ["nf4", "fp32"] if "http" in self.rows else ["nf4"]  # fp32 is a small model's fastest form.
        plain = {
            kind: stack.enter_context(Child("peer_plain.PlainScript", self.model, self.threads, kind == "nf4"))
            for kind in kinds
        }
        self.record(FIRST, PLAIN, plain["nf4"].load_seconds)
        return plain

    def _rounds(self) -> Iterator[None]:
        """Each reverses the order of the turns, so that a drift in the machine's speed favours nobody."""
        for _ in range(self.options.rounds):
            yield
            self.children = dict(reversed(self.children.items()))

    def _long_context(self) -> None:
        prompt = self.prompt(4096)
        for who in self.pythons if "memory" in self.rows else ():
            self.children[who].decode_long(prompt[:MEMORY_TOKENS], 1)
            self.record(MEMORY, who, self.children[who].peak_gb())
        for _ in self._rounds() if "long" in self.rows else ():
            for who, child in self.children.items():
                self.record("Decode at 4,096 tokens, tokens/s", who, child.decode_long(prompt, self.tokens))

    def _one_stream(self) -> None:
        prompts = [self.prompt(8)]
        if "decode" in self.rows:
            for who, child in self.children.items():
                self.record(DECODE, who, child.decode(prompts, self.tokens))
            if self.plain:
                self.record(DECODE, PLAIN, self.plain["nf4"].decode(prompts, self.tokens, SLOW_SECONDS))
        for who in self.pythons if "outside" in self.rows else ():
            self.record(OUTSIDE, who, 100 * self.children[who].share_outside_kernels(self.prompt(8), self.tokens))
        if "http" in self.rows:
            row = "Decode through HTTP (peers without, plain in fp32), tokens/s"
            self.record(row, OURS, ours.decode_over_http(self.port, self.tokens))
            self.record(row, LLAMA, self.children[LLAMA].decode(prompts, self.tokens))
            if self.plain:
                self.record(row, PLAIN, self.plain["fp32"].decode(prompts, self.tokens, SLOW_SECONDS))

    def _batches(self) -> None:
        prompt, prompts, tokens = self.prompt(512), [self.prompt(4) for _ in range(16)], self.tokens // 2
        for who, child in self.children.items() if "prefill" in self.rows else ():
            self.record(PREFILL, who, child.prefill(prompt))
        for who, child in self.children.items() if "streams" in self.rows else ():
            self.record(STREAMS, who, child.decode(prompts, tokens))
        for who in self.pythons if "step" in self.rows else ():
            self.record(STEP, who, statistics.median(self._step_cost(self.children[who]) for _ in range(5)))
        for who, child in self.children.items() if "adapters" in self.rows else ():
            if who in self.pythons:
                self.record("16 streams over 4 adapters, tokens/s", who, child.decode(prompts, tokens, 4))

    def _step_cost(self, us: Child) -> float:
        """As in a draft, each token needs its logits. Both runs are short, so that the machine is the same for both."""
        one, four = (us.decode([self.prompt(1) for _ in range(streams)], 3) for streams in (1, 4))
        return 4 * one / four

    def _start(self) -> None:
        if "start" not in self.rows:
            return
        for who in self.pythons:
            self.record(WARM, who, ours.first_token(self._command("generate", who), TEXT))
        ids = Tokenizer.from_file(str(self.model.base / "tokenizer.json")).encode(TEXT).ids
        with self._llama() as llama:
            self.record(WARM, LLAMA, llama.first_token(ids))

    def _mistral(self) -> None:
        """Alone, since its load takes 8 GB for the 3B shape. It reads prompts too slowly to be given a long one."""
        with Child("peer_mistralrs.MistralRs", self.model, self.threads) as child:
            self.report.notes.append(f"{MISTRAL}: {child.about()}, on a prompt of 64 tokens")
            for _ in range(self.options.rounds):
                self.record(DECODE, MISTRAL, child.decode([self.prompt(8)], self.tokens))
            self.record(PREFILL, MISTRAL, child.prefill(self.prompt(64)))

    def _reuse(self, us: Child) -> None:
        notes = self.report.notes
        if self.case.shape == "smol":  # A random model's answers do not tokenise back to the ids that it wrote.
            notes.append("Tenth turn of a chat: {} prompt tokens, {} computed".format(*us.tenth_turn()))
        counts = us.shared_prefix(self.prompt(100), [self.prompt(4) for _ in range(16)])
        notes.append("16 prompts of 100 shared tokens and 4 of their own: {} tokens, {} computed".format(*counts))


@cache
def ik_llama_library(installed: Path | None, folder: Path) -> Path | None:
    """Returns our calls into the user's ik_llama.cpp, or else into PyPI's, if that suits the kernels in use."""
    if not installed and ours.kernels() == peer_ik_llama.BINDING_KERNELS:
        installed = peer_ik_llama.install(folder)
    return peer_ik_llama.link(installed, folder) if installed else None


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=[name for name in CASES if name != "tiny"], choices=CASES)
    parser.add_argument("--rows", nargs="+", choices=ALL_ROWS, help="measure these, in place of each case's own")
    parser.add_argument("--skip", nargs="+", default=[], choices=ALL_ROWS, help="leave these rows out")
    parser.add_argument("--release", metavar="PYTHON", help="also measure the llmctl that this Python has installed")
    parser.add_argument(
        "--ik-llama", type=Path, metavar="FOLDER", help="where ik_llama.cpp is built, in place of PyPI's"
    )
    parser.add_argument("--no-ik-llama", action="store_true", help="leave ik_llama.cpp out")
    parser.add_argument("--prepare", action="store_true", help="build the models and their caches, and stop")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=hardware.cpu_threads())
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="for the models; reused")
    options = parser.parse_args()
    options.skip += ["first"] * options.prepare
    return options


def main() -> None:
    options = read_options()
    run_cases({name: partial(Run, CASES[name], options) for name in options.cases}, options)


if __name__ == "__main__":
    main()
