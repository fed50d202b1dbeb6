"""What only a card can show, for both runners. Other files' tests run there too, through the `device` fixture."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from llmctl import hardware, loader
from llmctl.errors import GenerationError
from llmctl.events import TokenScore
from llmctl.open import open_engine
from llmctl.request import Request, Sampling
from llmctl.runners import memory
from llmctl.runners.base import Work
from llmctl.runners.fast.gpu import operations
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
    with monkeypatch.context() as patch, pytest.raises(GenerationError, match="ran out of memory"):
        patch.setattr(operations.Prefill, "_attend", lambda _, queries, *others: queries.new_empty(1 << 42))
        runner.step([greedy(1, IDS)])
    runner.step([Work(1, IDS[:-1])])
    assert runner.step([greedy(1, IDS[-1:])])[0].token == expected


def test_the_command(wide):
    options = ["generate", "-a", str(wide[1]), "--device", "cuda", "--dtype", "fp32", "--quant", "nf4", "--json"]
    options += ["--temperature", "0", "--max-tokens", "8", "Hello"]
    fast, plain = (run(*options, "--runner", runner) for runner in ("fast", "transformers"))
    assert json.loads(fast.stdout) == json.loads(plain.stdout)
    assert "without CUDA graphs" not in fast.stderr
