"""What the 4-bit draft model gains for open chat with 16-bit weights, against --no-draft and against llama.cpp.

SmolLM2-360M writes its own answers. A shape with random weights is then made to guess as well as that model did.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import gguf_files
import models
import numpy as np
import ours
from child import Child
from drafts import ACCEPTED, OFF, ON, acceptance, lines_of
from report import LLAMA, cell, ratios
from tokenizers import Tokenizer

from llmctl import Finish, Request, Settings, open_engine
from llmctl.engine.active_request import ActiveRequest
from llmctl.engine.drafts.guesser import Guess
from llmctl.engine.drafts.model_guesser import ModelGuesser
from llmctl.runners import sampler
from llmctl.runners.base import Draw, Score
from llmctl.system import hardware

REAL = "smol360"
TITLES = {REAL: "SmolLM2-360M", "qwen3.5": "Qwen3.5-0.8B's shape", "gemma4": "Gemma 4 E2B's shape"}
TEMPERATURES = {"greedy": 0, "sampled": 0.7}
ANSWER_TOKENS = 96
PROMPT_TOKENS = 128  # At most, so that llama.cpp's context holds the answer too.
ROWS_IN_ROUND = 3
TARGETS = {OFF: 1.5, LLAMA: 2}


class Mark(NamedTuple):
    """How the draft model did at one token."""

    logprob: float  # Its own, of the token that it guessed.
    is_right: bool


class Chat:
    """llmctl with a 16-bit model, writing its own answers. It keeps how the draft model did."""

    def __init__(self, model: models.Model, threads: int, draft: bool) -> None:
        settings = Settings(adapters=(str(model.adapters[0]),), quant="none", threads=threads, device="cpu")
        self._engine = open_engine(replace(settings, draft=draft))
        self._finishes: list[Finish] = []
        self._guessed: list[tuple[list[int], int, list[int], float]] = []  # A sequence, its length, and the guesses.
        rated = ModelGuesser._rated
        ModelGuesser._rated = lambda guesser, *given: rated(guesser, given[0], self._on_guess(*given), given[2])

    def answer(self, prompt: list[int], temperature: float, seed: int) -> tuple[int, float]:
        """Returns the tokens after an answer's first, and the seconds that they took."""
        sampling = replace(ours.SAMPLING, temperature=temperature, seed=seed, max_tokens=ANSWER_TOKENS, ignore_eos=None)
        finish = self._engine.submit(Request(prompt=prompt, sampling=sampling)).result().finish
        self._finishes.append(finish)
        return finish.usage.completion_tokens - 1, finish.timing.decode

    def acceptance(self) -> str:
        return acceptance(self._finishes)

    def marks(self) -> list[Mark]:
        """Returns a mark for each of the draft model's guesses that followed only right ones."""
        marks = []
        for tokens, length, guesses, logprob in self._guessed:
            written = tokens[length : length + len(guesses)]
            if len(written) == len(guesses) and written[:-1] == guesses[:-1]:
                marks.append(Mark(logprob, written[-1] == guesses[-1]))
        return marks

    def _on_guess(self, active: ActiveRequest, score: Score, earlier: list[Guess]) -> Score:
        guesses = [*(guess.token for guess in earlier), score.token]
        self._guessed.append((active.seq.tokens, len(active.seq.tokens), guesses, score.logprob))
        return score


class Replay(Chat):
    """llmctl made to write tokens that never repeat, with a draft model that is sure and right where a real one was.

    Every step of both models is really computed.
    """

    def __init__(self, model: models.Model, threads: int, draft: bool, marks: list[Mark]) -> None:
        super().__init__(model, threads, draft)
        self._marks = marks
        sampler.adjust = self._raise

    def _raise(self, logits: np.ndarray, draw: Draw) -> bool:
        logits[_token_at(draw.sampling.seed, len(draw.history) - draw.prompt_length)] += 1000
        return False

    def _on_guess(self, active: ActiveRequest, score: Score, earlier: list[Guess]) -> Score:
        mark = self._marks[score.token % len(self._marks)]  # The tokens count up, so the marks come in their order.
        return Score(score.token if mark.is_right else _WRONG_TOKEN, mark.logprob)


_WRONG_TOKEN = 999


def _token_at(seed: int, position: int) -> int:
    return _WRONG_TOKEN + 1 + seed * ANSWER_TOKENS + position


def prompts(tokenizer: Path) -> Iterator[list[int]]:
    """Yields the open questions of `answers/`, in ChatML."""
    encode = Tokenizer.from_file(str(tokenizer / "tokenizer.json")).encode
    for row in map(json.loads, lines_of("chat")):
        ids = encode(f"<|im_start|>user\n{row['instruction']}<|im_end|>\n<|im_start|>assistant\n").ids
        if len(ids) <= PROMPT_TOKENS:
            yield ids


def one_round(children: dict[str, Child], rows: list[tuple[int, list[int]]], temperature: float) -> dict[str, float]:
    """Returns each contender's tokens a second on these seeds and prompts. They take turns at every answer."""
    tokens: dict[str, int] = defaultdict(int)
    seconds: dict[str, float] = defaultdict(float)
    for seed, prompt in rows:
        for who, child in list(children.items())[:: (-1) ** seed]:
            if who == LLAMA:
                count = ANSWER_TOKENS // 3
                took = count / child.decode([prompt], count)
            else:
                count, took = child.answer(prompt, temperature, seed)
            tokens[who] += count
            seconds[who] += took
    return {who: tokens[who] / seconds[who] for who in children}


def measure(
    shape: str, temperature: float, marks: list[Mark], options: argparse.Namespace
) -> tuple[dict[str, list[float]], str, list[Mark]]:
    """Returns each contender's speeds by round, how many guesses were accepted, and the draft model's marks."""
    model = models.build(shape, options.folder)
    folder = options.folder / shape
    os.environ["LLMCTL_CACHE"] = str(folder / "cache-none")
    kind, *given = ("draft_model.Chat",) if shape == REAL else ("draft_model.Replay", marks)
    arguments = {who: (kind, model, options.threads, who == ON, *given) for who in (ON, OFF)}
    if not options.no_peer:
        arguments[LLAMA] = ("peer_llama.LlamaCpp", *gguf_files.build(model, "none", folder), options.threads)
    with Child(*arguments[OFF]):  # This fills the weight cache, in a process whose memory is not measured.
        pass
    rows = enumerate(prompts(models.build(REAL, options.folder).base))
    speeds = defaultdict(list)
    with ExitStack() as stack:
        children = {who: stack.enter_context(Child(*given)) for who, given in arguments.items()}
        one_round(children, [next(rows)], temperature)  # The draft model is built during this answer.
        for _ in range(options.rounds):
            for who, speed in one_round(children, list(itertools.islice(rows, ROWS_IN_ROUND)), temperature).items():
                speeds[who].append(speed)
        print(f"  {shape}: peak GB", *(f"{who} {children[who].peak_gb():.2f}" for who in (ON, OFF)), file=sys.stderr)
        return speeds, children[ON].acceptance(), children[ON].marks()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=["qwen3.5"], choices=[name for name in TITLES if name != REAL])
    parser.add_argument("--ways", nargs="+", default=list(TEMPERATURES), choices=TEMPERATURES)
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=hardware.cpu_threads())
    parser.add_argument("--folder", type=lambda name: Path(name).absolute(), default="build/benchmarks")
    options = parser.parse_args()
    verdicts = []
    print(f"### Open chat in 16 bits, {ours.kernels()} kernels\n")
    print(f"| | Tokens/s | Times {OFF} | Times {LLAMA} | {ACCEPTED} | The draft model was right |")
    print("|---" * 6 + "|")
    for way in options.ways:
        marks: list[Mark] = []
        for shape in (REAL, *options.shapes):
            speeds, accepted, new_marks = measure(shape, TEMPERATURES[way], marks, options)
            marks = marks or new_marks
            title = f"{TITLES[shape]}, {way}"
            gains = {rival: ratios(speeds[ON], speeds[rival]) for rival in TARGETS}
            right = f"{statistics.fmean(mark.is_right for mark in marks):.0%}"
            print(f"| {' | '.join([title, *map(cell, [speeds[ON], *gains.values()]), accepted, right])} |", flush=True)
            for rival, gain in gains.items():
                if gain:
                    verdict = "Met" if (figure := statistics.median(gain)) >= TARGETS[rival] else "MISSED"
                    verdicts.append(f"- {verdict}: {title}, {TARGETS[rival]} times {rival}: {figure:.2f}")
    print("\n### Targets\n", *verdicts, sep="\n")


if __name__ == "__main__":
    main()
