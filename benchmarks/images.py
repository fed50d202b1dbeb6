"""A question about a picture, put to llmctl and its peers on one CPU. They take turns, with the same threads."""

import argparse
import io
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import models
import numpy as np
from cases import run_cases
from child import Child
from PIL import Image
from report import (
    AFTER_PICTURE,
    FIRST_PICTURE,
    LLAMA,
    OURS,
    PICTURE,
    PICTURE_MEMORY,
    RELEASE,
    TEXT_ALONE,
    Report,
    Verdicts,
)

from llmctl.system import hardware

CASES = {"smolvlm": "smolvlm", "qwen3.5": "qwen3.5-images", "tiny": "tiny-images"}  # Each one's name in `models`.
PICTURE_SIZE = (1024, 768)
QUESTION = "What does this picture show?"
QUANT = "none"
TOKENS = 32  # Decoded in one measurement.
ONLY_FOR_IMAGES = ["torch", "transformers", "PIL", "llmctl.runners.tower.tower"]  # Text alone must import none.


class ImageRun:
    """One case's measurements."""

    def __init__(self, shape: str, options: argparse.Namespace) -> None:
        self.options = options
        self.model = models.build(shape, options.folder)
        self.folder: Path = options.folder.absolute() / shape
        self.gguf = self.folder / "merged.gguf"
        self.report = Report(self.model, QUANT)
        self.pythons = {OURS: sys.executable}
        if options.release:
            self.pythons[RELEASE] = os.path.abspath(options.release)
        self._imported_by_text: list[str] = []
        self._random = np.random.default_rng(0)

    def prepare(self) -> None:
        """Writes llama.cpp's files and fills the weight caches, in processes whose memory is not measured."""
        if not self.options.no_llama and not self.gguf.exists():
            export = [sys.executable, "-P", "-m", "llmctl", "export", "--adapter", str(self.model.adapters[0])]
            options = ["--quant", QUANT, "--type", "BF16", "--no-check", "--overwrite", "-o", str(self.gguf)]
            subprocess.run([*export, *options], check=True, stdout=sys.stderr)
        for who in self.pythons:
            with self._llmctl(who):
                pass

    def measure(self) -> None:
        with ExitStack() as stack:
            children = {who: stack.enter_context(self._llmctl(who)) for who in self.pythons}
            for child in children.values():
                child.decode([self._text(8)], 1)
            self._imported_by_text = children[OURS].imported(ONLY_FOR_IMAGES)
            if not self.options.no_llama:
                children[LLAMA] = stack.enter_context(self._llama())
            text = self._text(self._first_picture(children))
            for _ in range(self.options.rounds):
                children = dict(reversed(children.items()))  # So that a drift in the machine's speed favours nobody.
                self._round(children, text)
            for who, child in children.items():
                self.report.record(PICTURE_MEMORY, who, child.peak_gb())

    def verdicts(self) -> Verdicts:
        yield from self.report.image_targets()
        imported = ", ".join(self._imported_by_text) or "none"
        yield not self._imported_by_text, f"text alone imports nothing that only images need: {imported}"

    def _first_picture(self, children: dict[str, Child]) -> int:
        """Times the picture that makes each program load its tower, and returns the length of llmctl's prompt."""
        picture = self._picture()
        lengths = {}
        for who, child in children.items():
            timing = child.answer_picture(picture, QUESTION, 1)
            self.report.record(FIRST_PICTURE, who, timing.first_token_seconds)
            self.report.notes.append(f"{who}: {child.about()}; the prompt has {timing.prompt_tokens} tokens")
            lengths[who] = timing.prompt_tokens
        return lengths[OURS]

    def _round(self, children: dict[str, Child], text: list[int]) -> None:
        picture = self._picture()
        for who, child in children.items():
            timing = child.answer_picture(picture, QUESTION, TOKENS)
            self.report.record(PICTURE, who, timing.first_token_seconds)
            self.report.record(AFTER_PICTURE, who, timing.tokens_per_second)
            if who != LLAMA:
                self.report.record(TEXT_ALONE, who, child.decode_long(text, TOKENS))

    def _text(self, length: int) -> list[int]:
        """Returns a prompt of ordinary tokens. Those that stand for images lie at either end of a vocabulary."""
        return self._random.integers(100, 1000, length).tolist()

    def _picture(self) -> bytes:
        """Returns a PNG of soft colours. It is new each time, so that no cache helps."""
        small = Image.fromarray(self._random.integers(0, 256, (24, 32, 3), np.uint8))
        file = io.BytesIO()
        small.resize(PICTURE_SIZE).save(file, "PNG")
        return file.getvalue()

    def _llmctl(self, who: str) -> Child:
        """Starts an llmctl that chooses its own runner, as it does for users."""
        os.environ["LLMCTL_CACHE"] = str(self.folder / ("cache-release" if who == RELEASE else "cache"))
        return Child("ours.Llmctl", self.model, QUANT, self.options.threads, "auto", python=self.pythons[who])

    def _llama(self) -> Child:
        mmproj = self.gguf.with_suffix(".mmproj.gguf")
        return Child("peer_llama_images.LlamaCppWithTower", self.gguf, mmproj, self.options.threads)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=[name for name in CASES if name != "tiny"], choices=CASES)
    parser.add_argument("--release", metavar="PYTHON", help="also measure the llmctl that this Python has installed")
    parser.add_argument("--no-llama", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--prepare", action="store_true", help="build the models, their files and caches, and stop")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=hardware.cpu_threads())
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="for the models; reused")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def main() -> None:
    options = read_options()
    run_cases({f"images on {name}": partial(ImageRun, CASES[name], options) for name in options.cases}, options)


if __name__ == "__main__":
    main()
