"""The self-check's child process: it runs one backend on the card, and compares its numbers with the reference."""

from llmctl.system.quiet import quiet_libraries

quiet_libraries()

import json
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from llmctl.adapters.adapter import Adapter
from llmctl.adapters.find import CONFIG
from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError, summary
from llmctl.core.precision import Precision
from llmctl.core.request import Sampling
from llmctl.files.folders import read_json
from llmctl.files.tensors import open_tensors
from llmctl.planning.selfcheck import reference
from llmctl.planning.selfcheck.reference import ADAPTERS, COMPARED_POSITIONS, SEQUENCES
from llmctl.planning.selfcheck.spec import CONTEXT, VOCABULARY, CheckSpec
from llmctl.planning.selfcheck.verdict import BackendResult
from llmctl.runners import memory
from llmctl.runners.base import Draw, Outcome, Runner, Score, Work
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast.gpu.runner import GpuRunner
from llmctl.runners.hf.runner import TransformersRunner

# About three times what rounding alone gives, and well under what a wrong mask or another adapter does.
MOST_ERROR = {"bf16": 0.1, "fp16": 0.03, "fp32": 0.03}
_STEPS_PER_SHAPE = 3  # Steps in each shape of batch: one that records a graph, and some that replay it.
_FIRST_CHUNK = 400  # The long sequence's prompt is read in two steps, and the first has this many tokens.


class _WrongNumbers(Exception):
    """A backend's numbers are wrong in a way that needs no reference to see."""


def main() -> None:
    """Checks the backend that the command line names, and writes the replies that the supervisor waits for."""
    folder = Path(sys.argv[1])
    fields = read_json(folder / "spec.json")
    spec = CheckSpec(fields["device"], fields["config"], Precision(**fields["precision"]))
    if not (folder / "expected.npy").exists():
        reference.write(spec, folder)
    _reply({})
    _reply(asdict(check_backend(sys.argv[2], spec, folder)))


def _reply(fields: dict[str, Any]) -> None:
    print("\n" + json.dumps(fields), flush=True)  # A library may have left a line unfinished.


def check_backend(backend: str, spec: CheckSpec, folder: Path) -> BackendResult:
    """Runs a backend on the model that `reference.write` left in `folder`."""
    try:
        with closing(_open_runner(backend, spec, folder)) as runner:
            error = _distance(_logprobs(runner), np.load(folder / "expected.npy"))
            graph_loss = getattr(runner, "graph_loss", None)  # Each graph is checked as it is recorded, in any load.
    except _WrongNumbers as fault:
        return BackendResult("wrong", str(fault))
    except Exception as failure:
        if memory.is_out_of_memory(failure) or (isinstance(failure, LlmctlError) and failure.code == "out_of_memory"):
            return BackendResult("unchecked", "ran out of memory")
        return BackendResult("failed", f"failed ({summary(failure)})")
    if error <= MOST_ERROR[spec.precision.dtype]:
        return BackendResult("passed", error=error, graph_fault=graph_loss.reason if graph_loss else None)
    return BackendResult("wrong", "gave wrong numbers", error=error)


def _open_runner(backend: str, spec: CheckSpec, folder: Path) -> Runner:
    runner_config = RunnerConfig(
        max_batch=len(SEQUENCES),
        base=Base(resolved="the self-check's model", folder=folder / "base", config=spec.config),
        precision=spec.precision,
        device=spec.device,
        context=CONTEXT,
    )
    runner = GpuRunner(runner_config) if backend == "fast" else TransformersRunner(runner_config)
    for name in ADAPTERS:
        config = read_json(folder / name / CONFIG)
        tensors = open_tensors(folder / name / "adapter_model.safetensors")
        adapter = Adapter(name=name, path=folder, format="peft", config=config, tensors=tensors, digest="")
        runner.add_adapter(name, adapter)
    return runner


def _logprobs(runner: Runner) -> np.ndarray:
    """Returns the runner's version of expected.npy, computed in steps of every kind that an engine takes.

    The prompts run together. Then single tokens run in a mixed batch, in the long sequence alone, in a short one alone
    and in a pair. What is left of each sequence is scored in one last step.
    """
    every_seq = range(len(SEQUENCES))
    rows = [list[np.ndarray]() for _ in every_seq]
    computed = [0 for _ in every_seq]

    def run_until(ends: dict[int, int], draws: bool = True) -> None:
        works = [_work(seq, SEQUENCES[seq].tokens[computed[seq] : end], draws) for seq, end in ends.items()]
        for work, outcome in zip(works, _step(runner, works), strict=True):
            computed[work.seq] += len(work.tokens)
            rows[work.seq] += [_distribution(score) for score in (*outcome.target_scores, outcome.score) if score]

    run_until({0: _FIRST_CHUNK}, draws=False)
    run_until({seq: len(SEQUENCES[seq].tokens) - COMPARED_POSITIONS + 1 for seq in every_seq})
    for batch in (every_seq, [0], [1], [2, 3]):
        for _ in range(_STEPS_PER_SHAPE):
            run_until({seq: computed[seq] + 1 for seq in batch})
    run_until({seq: len(SEQUENCES[seq].tokens) for seq in every_seq})
    return np.array(rows)


def _work(seq: int, tokens: list[int], draws: bool) -> Work:
    """Returns a work that asks for whole distributions."""
    work = Work(seq, tokens, SEQUENCES[seq].adapter, top=VOCABULARY)
    if draws:  # A draw from a nucleus of one token goes through all of the sampler, and must give the likeliest.
        work.draw = Draw(Sampling(temperature=0.7, top_p=1e-6), np.random.default_rng(0), (), 0)
    if SEQUENCES[seq].tokens[-len(tokens) :] == tokens:  # The sequence's end is scored, as `compare` would.
        work.targets = tokens[1:]
    return work


def _step(runner: Runner, works: list[Work]) -> list[Outcome]:
    """Runs one step, and raises if any of its outcomes is plainly wrong."""
    outcomes = runner.step(works)
    if any(outcome.out_of_memory for outcome in outcomes):
        raise MemoryError
    if any(outcome.error for outcome in outcomes):
        raise _WrongNumbers("gave NaN")
    for score in filter(None, (outcome.score for outcome in outcomes)):
        _, likeliest_logprob = score.top[0]
        if score.logprob < likeliest_logprob - 1e-4:
            raise _WrongNumbers("drew a wrong token")
    return outcomes


def _distribution(score: Score) -> np.ndarray:
    """Returns a score's log-probabilities in the order of their token ids."""
    return np.array([logprob for _, logprob in sorted(score.top)])


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest distance between two rows, as a share of the expected row's norm. Means are removed first."""
    actual = actual - actual.mean(-1, keepdims=True)
    expected = expected - expected.mean(-1, keepdims=True)
    return float((np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max())
