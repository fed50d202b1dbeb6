"""The self-check's child: python -m llmctl.planning.selfcheck.child FOLDER RUNG..."""

from llmctl.system.quiet import quiet_libraries

quiet_libraries()

import json
import sys
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np

from llmctl.adapters.adapter import Adapter
from llmctl.adapters.find import CONFIG
from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError, summary
from llmctl.core.precision import Precision
from llmctl.core.reporter import Reporter
from llmctl.core.request import Sampling
from llmctl.files.folders import read_json
from llmctl.files.tensors import open_tensors
from llmctl.planning.selfcheck import reference
from llmctl.planning.selfcheck.reference import ADAPTERS, LAST, SEQUENCES
from llmctl.planning.selfcheck.trial import CONTEXT, VOCABULARY, Trial
from llmctl.planning.selfcheck.verdict import GRAPHS, TRANSFORMERS, Result
from llmctl.runners import memory
from llmctl.runners.base import Draw, Outcome, Runner, Score, Work
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast.gpu.runner import GpuRunner
from llmctl.runners.hf.runner import TransformersRunner

# About three times what rounding alone gives, and well under what a wrong mask or another adapter does.
MOST_ERROR = {"bf16": 0.1, "fp16": 0.03, "fp32": 0.03}
_TOGETHER = 3  # Steps in each shape of batch: one that records a graph, and some that replay it.
_TIMED_STEPS = 12


class _Fault(Exception):
    """A rung's numbers are wrong in a way that needs no reference to see."""


class _Warnings(Reporter):
    def __init__(self) -> None:
        self.said: list[str] = []

    def warn(self, text: str) -> None:
        self.said.append(text)


def main() -> None:
    folder, rungs = Path(sys.argv[1]), sys.argv[2:]
    fields = read_json(folder / "trial.json")
    trial = Trial(fields["device"], fields["config"], Precision(**fields["precision"]))
    if not (folder / "expected.npy").exists():
        reference.write(trial, folder)
    print("\n{}", flush=True)
    for rung in rungs:
        print(f"\n{json.dumps(asdict(try_rung(rung, trial, folder)))}", flush=True)


def try_rung(rung: str, trial: Trial, folder: Path) -> Result:
    warnings = _Warnings()
    try:
        with closing(_open(rung, trial, folder, warnings)) as runner:
            error = _distance(_logprobs(runner), np.load(folder / "expected.npy"))
            step_ms = _time(runner)
    except _Fault as fault:
        return Result(str(fault), is_wrong=True)
    except Exception as failure:
        if memory.is_out_of_memory(failure) or (isinstance(failure, LlmctlError) and failure.code == "out_of_memory"):
            return Result("ran out of memory", may_pass=True)
        return Result(f"failed ({summary(failure)})")
    if rung == GRAPHS and warnings.said:
        return Result(
            f"lost them ({warnings.said[0].partition(': ')[2].rstrip('.')})", may_pass="full" in warnings.said[0]
        )
    if not error <= MOST_ERROR[trial.precision.dtype]:
        return Result("gave wrong numbers", error, is_wrong=True)
    return Result(None, error, step_ms)


def _open(rung: str, trial: Trial, folder: Path, reporter: Reporter) -> Runner:
    runner_config = RunnerConfig(
        max_batch=len(SEQUENCES),
        base=Base(resolved="the trial", folder=folder / "base", config=trial.config),
        precision=trial.precision,
        device=trial.device,
        graphs=rung == GRAPHS,
        context=CONTEXT,
    )
    runner = (TransformersRunner if rung == TRANSFORMERS else GpuRunner)(runner_config, reporter)
    for name in ADAPTERS:
        config, tensors = read_json(folder / name / CONFIG), open_tensors(folder / name / "adapter_model.safetensors")
        runner.add_adapter(
            name, Adapter(name=name, path=folder, format="peft", config=config, tensors=tensors, digest="")
        )
    return runner


def _logprobs(runner: Runner) -> np.ndarray:
    """Prompts together; then a token at a time, in a mixed batch and alone, both the long sequence and short ones."""
    everyone, rows = range(len(SEQUENCES)), [list[np.ndarray]() for _ in SEQUENCES]
    held = [0] * len(SEQUENCES)

    def step(ends: dict[int, int], draws: bool = True) -> None:
        works = [_work(seq, SEQUENCES[seq][1][held[seq] : end], draws) for seq, end in ends.items()]
        for work, outcome in zip(works, _run(runner, works), strict=True):
            held[work.seq] += len(work.tokens)
            rows[work.seq] += [_row(score) for score in (*outcome.target_scores, outcome.score) if score]

    step({0: 400}, draws=False)
    step({seq: len(SEQUENCES[seq][1]) - LAST + 1 for seq in everyone})
    for batch in (everyone, [0], [1], [2, 3]):
        for _ in range(_TOGETHER):
            step({seq: held[seq] + 1 for seq in batch})
    step({seq: len(SEQUENCES[seq][1]) for seq in everyone})
    return np.array(rows)


def _work(seq: int, tokens: list[int], draws: bool) -> Work:
    """A draw from a nucleus of one token goes through all of the sampler, and must give the likeliest."""
    draw = Draw(Sampling(temperature=0.7, top_p=1e-6), np.random.default_rng(0), (), 0) if draws else None
    work = Work(seq, tokens, SEQUENCES[seq][0], draw, top=VOCABULARY)
    if SEQUENCES[seq][1][-len(tokens) :] == tokens:  # Its end is scored, as `compare` would.
        work.targets = tokens[1:]
    return work


def _run(runner: Runner, works: list[Work]) -> list[Outcome]:
    outcomes = runner.step(works)
    if any(outcome.out_of_memory for outcome in outcomes):
        raise MemoryError
    if any(outcome.error for outcome in outcomes):
        raise _Fault("gave NaN")
    if any(o.score and o.score.logprob < o.score.top[0][1] - 1e-4 for o in outcomes):
        raise _Fault("drew a wrong token")
    return outcomes


def _row(score: Score) -> np.ndarray:
    return np.array([logprob for _, logprob in sorted(score.top)])


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    actual, expected = (rows - rows.mean(-1, keepdims=True) for rows in (actual, expected))
    return float((np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max())


def _time(runner: Runner) -> float:
    """The quickest step, since noise only ever adds."""
    seconds = []
    for _ in range(_TIMED_STEPS):
        draw = Draw(Sampling(temperature=0), np.random.default_rng(0), (), 0)
        started = time.perf_counter()
        _run(runner, [Work(1, [0], SEQUENCES[1][0], draw)])
        seconds.append(time.perf_counter() - started)
    return 1000 * min(seconds)


if __name__ == "__main__":
    main()
