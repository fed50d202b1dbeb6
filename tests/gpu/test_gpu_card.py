"""What only a card can show, for both runners. Other files' tests run there too, through the `device` fixture."""

import json
import runpy
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from llmctl import loader
from llmctl.api.open import open_engine
from llmctl.core.events import TokenScore
from llmctl.core.precision import Precision
from llmctl.core.request import Request, Sampling
from llmctl.planning.selfcheck import child, reference
from llmctl.planning.selfcheck.spec import CheckSpec, miniature
from llmctl.planning.selfcheck.verdict import BACKENDS
from llmctl.runners import memory
from llmctl.runners.base import Draw, Work
from llmctl.runners.fast.gpu import operations
from llmctl.system import hardware
from support.cli import run
from support.folders import plan_for, reference_scores, scores, settings_for
from support.gpu import NoWarnings, open_runner
from support.hf import greedy, random_ids
from support.tiny import make_adapter, make_base, reference_logprobs, reference_model

pytestmark = pytest.mark.gpu

IDS = random_ids(40)
# The mean error of a log-probability, in nats.
CASES = {("none", "fp32"): 1e-3, ("none", "fp16"): 0.01, ("none", "bf16"): 0.06}
CASES |= {("nf4", "fp16"): 0.02, ("nf4", "bf16"): 0.1, ("fp4", "fp16"): 0.02}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for the kernels that real models get."""
    folder = tmp_path_factory.mktemp("wide")
    shape = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4}
    base = make_base(folder / "base", "qwen2", dtype=torch.float16, **shape)
    # Values that bf16 and fp16 both hold, so that every dtype quantises the same weights.
    reference_model(base).bfloat16().half().save_pretrained(base)
    return base, make_adapter(folder / "lora", base, lora_alpha=1)


def assert_follows(engine, model, most):
    """Scores a prompt, then decodes five answers at once and holds each token's score to the reference's."""
    assert np.abs(scores(engine, IDS) - reference_scores(model, IDS)).mean() < most
    prompts, sampling = [IDS[n:] for n in range(5)], Sampling(max_tokens=12, ignore_eos=True, seed=0)
    for ids, stream in [(ids, engine.submit(Request(prompt=ids, sampling=sampling, logprobs=0))) for ids in prompts]:
        tokens, logprobs = zip(*[(e.id, e.logprob) for e in stream if isinstance(e, TokenScore)], strict=True)
        expected = reference_logprobs(model, [*ids, *tokens])[np.arange(len(tokens)) + len(ids) - 1, list(tokens)]
        assert np.abs(logprobs - expected).mean() < most


@pytest.mark.parametrize("runner", ["fast", "transformers"])
@pytest.mark.parametrize(("quant", "dtype"), CASES)
def test_precisions(wide, runner, quant, dtype):
    if dtype == "bf16" and not hardware.gpus()[0].has_bf16:
        pytest.skip("this card has no bf16")
    settings = settings_for(wide[1], device="cuda:0", runner=runner, quant=quant, dtype=dtype)
    with open_engine(settings, NoWarnings()) as engine:
        assert (engine.info.runner, engine.info.device) == (runner, "cuda:0")
        assert_follows(engine, reference_model(*wide, quant=quant), CASES[quant, dtype])


@pytest.mark.parametrize("quant", ["nf4", "none"])
@pytest.mark.parametrize("shape", ["3b", "qwen3.5", "gemma4"])
def test_real_shapes(shape, quant, tmp_path):
    """The self-check's own steps, at widths and in types that reach the tensor cores."""
    config = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "models.py"))["SHAPES"][shape]
    dtype = "bf16" if hardware.gpus()[0].has_bf16 else "fp16"
    spec = CheckSpec("cuda:0", miniature(config), Precision(quant=quant, dtype=dtype))
    reference.write(spec, tmp_path)
    results = {backend: child.check_backend(backend, spec, tmp_path) for backend in BACKENDS}
    print(results)
    assert not any(result.fault or result.graph_fault for result in results.values())


def test_a_step_really_waits_once(wide):
    runner = open_runner(*wide, device="cuda:0", quant="nf4", dtype="fp16")
    draw = Draw(Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.1), np.random.default_rng(0), IDS, 3)
    runner.step([Work(0, IDS, "lora"), Work(1, IDS)])
    for seq in (2, 3):
        with warnings.catch_warnings(record=True, action="always") as waits:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                runner.step([Work(0, [5], "lora", draw), greedy(1, [6]), greedy(seq, IDS)])
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert len([wait for wait in waits if "called a synchronizing" in str(wait.message)]) == 1


def test_auto_and_doctor_find_that_the_fast_path_works(wide):
    done = run("generate", "-a", wide[1], "--quant", "nf4", "--max-tokens", "8", "Hello")
    assert done.returncode == 0 and "Running on the fast runner with CUDA graphs" in done.stderr
    check = json.loads(run("doctor", "--json").stdout)["gpus"][0]["self_check"]
    assert check["best"] == "fast" and not check["results"]["fast"]["graph_fault"]


def test_int8(wide):
    with open_engine(settings_for(wide[1], device="cuda:0", quant="int8", dtype="fp16")) as engine:
        assert engine.info.runner == "transformers"
        assert_follows(engine, reference_model(*wide), 0.1)


@pytest.mark.parametrize(
    ("runner", "device"), [("fast", "cuda:1"), ("transformers", "cuda:1"), ("transformers", "cuda")]
)
def test_a_second_card(wide, runner, device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    plan = replace(plan_for(wide[1], device="cuda:1", runner=runner, dtype="fp32"), device=device)
    before = torch.cuda.memory_allocated(1)
    with loader.load(plan, NoWarnings()) as engine:
        assert torch.cuda.memory_allocated(1) > before
        assert_follows(engine, reference_model(*wide), 1e-3)


@pytest.mark.parametrize("runner", ["fast", "transformers"])
def test_unloading_returns_the_memory(wide, runner):
    def reserved():
        torch._C._cuda_clearCublasWorkspaces()  # torch keeps one for each thread and stream.
        memory.give_back()
        return torch.cuda.memory_reserved(0)

    before = reserved()
    with open_engine(settings_for(wide[1], device="cuda:0", runner=runner, dtype="fp32")) as engine:
        assert_follows(engine, reference_model(*wide), 1e-3)
        assert torch.cuda.memory_reserved(0) > before
    assert reserved() <= before


def test_really_running_out_of_memory(wide, monkeypatch):
    runner = open_runner(wide[0], device="cuda:0")
    expected = runner.step([greedy(0, IDS)])[0].token
    with monkeypatch.context() as patch:
        patch.setattr(operations.Prefill, "_attend", lambda _, queries, *others: queries.new_empty(1 << 42))
        assert runner.step([greedy(1, IDS)])[0].out_of_memory
    runner.step([Work(1, IDS[:-1])])
    assert runner.step([greedy(1, IDS[-1:])])[0].token == expected


def test_the_command(wide):
    options = ["generate", "-a", str(wide[1]), "--device", "cuda", "--dtype", "fp32", "--quant", "nf4", "--json"]
    options += ["--temperature", "0", "--max-tokens", "8", "Hello"]
    fast, plain = (run(*options, "--runner", runner) for runner in ("fast", "transformers"))
    assert json.loads(fast.stdout) == json.loads(plain.stdout)
    assert "without CUDA graphs" not in fast.stderr
