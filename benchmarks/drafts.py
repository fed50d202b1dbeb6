"""What drafts gain, on real answers that the drafter has not seen, replayed through a model's real steps."""

import argparse
import json
import os
import queue
import statistics
import threading
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import gguf_files
import models
import numpy as np
import ours
from child import Child
from report import cell, ratios
from tokenizers import Tokenizer

from llmctl import Finish, Request, Settings, Stream, open_engine
from llmctl.runners import sampler
from llmctl.runners.base import Draw
from llmctl.system import hardware

TASKS = {"sql": "Text to SQL", "json": "JSON extraction", "calls": "Tool calls", "chat": "Open chat"}
HELD_OUT = 48  # Of each file's rows. The rest stand for the training rows.
ANSWER_TOKENS, ROWS_IN_ROUND, STREAMS = 64, 4, 16
ON, OFF, LLAMA = "llmctl", "--no-draft", "llama.cpp with drafts"
ACCEPTED = "Accepted, of guesses and of tokens"
Turn = tuple[list[int], list[int]]  # A prompt, and its answer.


class Replay:
    """llmctl, made to write given answers: each token is drawn as ever, from logits in which it has been raised."""

    def __init__(self, model: models.Model, threads: int, tokenizer: Path, training: Path, draft: bool) -> None:
        self._answers: list[list[int]] = []  # By seed.
        sampler.adjust = self._raise
        given = {"adapters": (str(model.adapters[0]),), "tokenizer": str(tokenizer), "trained_with": (str(training),)}
        self._engine = open_engine(Settings(**given, quant="nf4", threads=threads, device="cpu", draft=draft))
        self._finishes: list[Finish] = []

    def seconds(self, turn: Turn) -> float:
        """From the answer's first token to its last."""
        self._finishes.append(self._submit([turn])[0].result().finish)
        return self._finishes[-1].timing.decode

    def start_crowd(self, turns: list[Turn]) -> None:
        """With only each prompt's end, so that the steps go on answers. From here on, each waits to be called for."""
        stepper, self._turn, self._steps = self._engine._stepper, threading.Semaphore(0), queue.SimpleQueue()
        step = stepper._run_batch

        def gated(scheduled) -> None:
            self._turn.acquire()
            crowd = list(stepper._requests)
            tokens, started = sum(len(seq.tokens) for seq in crowd), time.perf_counter()
            step(scheduled)
            seconds = time.perf_counter() - started
            self._steps.put((sum(len(seq.tokens) for seq in crowd) - tokens, seconds, len(stepper._requests)))

        stepper._run_batch = gated
        self._submit([(prompt[-7:], answer) for prompt, answer in turns])

    def step(self) -> tuple[int, float, int]:
        """The tokens written, the seconds taken, and the requests left."""
        self._turn.release()
        return self._steps.get()

    def acceptance(self) -> str:
        return acceptance(self._finishes)

    def _submit(self, turns: list[Turn]) -> list[Stream]:
        self._answers = [answer for _, answer in turns]
        samplings = [replace(ours.SAMPLING, seed=n, max_tokens=len(answer)) for n, answer in enumerate(self._answers)]
        requests = [Request(prompt=turn[0], sampling=how) for turn, how in zip(turns, samplings, strict=True)]
        return self._engine.submit_all(requests)

    def _raise(self, logits: np.ndarray, draw: Draw) -> bool:
        logits[self._answers[draw.sampling.seed][len(draw.history) - draw.prompt_length]] += 1000
        return False


def acceptance(finishes: list[Finish]) -> str:
    """The share of the guesses that were right, and of the tokens that came from them."""
    accepted, drafted = sum(f.timing.accepted_tokens for f in finishes), sum(f.timing.drafted_tokens for f in finishes)
    return f"{accepted / max(drafted, 1):.0%}, {accepted / sum(f.usage.completion_tokens for f in finishes):.0%}"


def lines_of(task: str) -> list[bytes]:
    return (Path(__file__).parent / "answers" / f"{task}.jsonl").read_bytes().splitlines(keepends=True)


def read_task(task: str, tokenizer: Path, training: Path) -> list[Turn]:
    """Also writes the training rows."""
    lines = lines_of(task)
    training.write_bytes(b"".join(lines[HELD_OUT:]))
    encode, turns = Tokenizer.from_file(str(tokenizer / "tokenizer.json")).encode, []
    for row in map(json.loads, lines):
        prompt = f"<|im_start|>user\n{row['instruction']}<|im_end|>\n<|im_start|>assistant\n"
        turns.append((encode(prompt).ids, encode(f"{row['output']}<|im_end|>").ids))
    return turns


def one_by_one(children: list[tuple[str, Child]], turns: list[Turn]) -> dict[str, float]:
    """Each one's tokens a second. They take turns at every answer, since the machine's speed drifts."""
    seconds: dict[str, float] = defaultdict(float)
    for n, turn in enumerate(turns):
        for who, child in children[:: (-1) ** n]:
            seconds[who] += child.seconds(turn)
    return {who: sum(len(answer) - 1 for _, answer in turns) / total for who, total in seconds.items()}


def together(children: list[tuple[str, Child]], turns: list[Turn]) -> dict[str, list[float]]:
    """Each one's tokens a second for as long as its batch stays full. They take turns at every step."""
    full, tokens, seconds = dict(children), defaultdict(int), defaultdict(float)
    for child in full.values():
        child.start_crowd(turns)
        child.step()  # It reads the prompts.
    while full:
        who = min(full, key=lambda who: tokens[who])
        written, took, left = full[who].step()
        tokens[who] += written
        seconds[who] += took
        if left < STREAMS:
            del full[who]
    return {who: [tokens[who] / seconds[who]] for who in tokens}


def measure(task: str, options: argparse.Namespace) -> tuple[dict[str, list[float]], dict[str, list[float]], str]:
    """Each contender's speeds alone and in a crowd, and how many guesses were right."""
    model, tokenizer = models.build(options.shape, options.folder), models.build("smol", options.folder).base
    folder = options.folder / options.shape
    os.environ["LLMCTL_CACHE"] = str(folder / "cache-nf4")
    turns = read_task(task, tokenizer, training := folder / "training.jsonl")
    unseen = iter([(prompt, answer[:ANSWER_TOKENS]) for prompt, answer in turns[:HELD_OUT]])
    arguments = {who: ("drafts.Replay", model, options.threads, tokenizer, training, who == ON) for who in (ON, OFF)}
    if not options.no_peer:
        import peer_llama_drafts

        files, drafter = gguf_files.build(model, "nf4", folder), peer_llama_drafts.build(options.folder)
        arguments[LLAMA] = ("peer_llama_drafts.Replay", *files, options.threads, drafter, turns[HELD_OUT:])
    with ExitStack() as stack:
        children = [(who, stack.enter_context(Child(*given))) for who, given in arguments.items()]
        alone = {who: [] for who in arguments}
        for _ in range(4):
            for who, rate in one_by_one(children, [next(unseen) for _ in range(ROWS_IN_ROUND)]).items():
                alone[who].append(rate)
        return alone, together(children[:2], list(unseen)), children[0][1].acceptance()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--shape", default="3b", choices=["3b", "smol"])
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--threads", type=int, default=hardware.cpu_threads())
    parser.add_argument("--folder", type=lambda name: Path(name).absolute(), default="build/benchmarks")
    options, verdicts, has_vnni = parser.parse_args(), [], ours.has_vnni()
    print(f"### Drafts, {options.shape}, {ours.kernels()} kernels\n")
    print(f"| | Tokens/s | Times {OFF} | Times {LLAMA} | 16 streams, times {OFF} | {ACCEPTED} |")
    print("|---" * 6 + "|")
    for task in options.tasks:
        alone, crowd, accepted = measure(task, options)
        gains = [ratios(alone[ON], alone[OFF]), ratios(alone[ON], alone.get(LLAMA, [])), ratios(crowd[ON], crowd[OFF])]
        print(f"| {' | '.join([TASKS[task], *map(cell, [alone[ON], *gains]), accepted])} |", flush=True)
        chat, structured = ((1.1, 0), (2, 1.6)) if has_vnni else ((0.97, 0), (1.4, 1.3))
        targets = (*(chat if task == "chat" else structured), 0.97)
        for rival, gain, target in zip((OFF, LLAMA, f"{OFF} in 16 streams"), gains, targets, strict=True):
            if gain and target:
                verdict = "Met" if (figure := statistics.median(gain)) >= target else "MISSED"
                verdicts.append(f"- {verdict}: {TASKS[task]}, {target} times {rival}: {figure:.2f}")
    print("\n### Targets\n", *verdicts, sep="\n")


if __name__ == "__main__":
    main()
