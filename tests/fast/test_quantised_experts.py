"""--expert-quant: the arithmetic against bitsandbytes, the default, and what has to tell the two apart."""

import json

import numpy as np
import pytest
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel

from llmctl import loader
from llmctl.export.merged_weights import merge_weights
from llmctl.planning.planner import make_plan
from llmctl.runners.fast.cpu.weight_cache import list_packed
from llmctl.settings import Settings
from llmctl.settings.intent import with_intent
from llmctl.system import hardware
from support.cli import invoke
from support.families import STACKS, make_family
from support.fast import logprobs, mean_kl, open_runner
from support.tiny import make_adapter, reference_logprobs, reference_model

IDS = np.random.default_rng(0).integers(3, 259, 70).tolist()


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Every expert is chosen: a random router's near ties would tip at any rounding."""
    folder = tmp_path_factory.mktemp("mixture")
    base = make_family(folder / "base", "mixtral moe", num_experts_per_tok=6)
    return base, make_adapter(folder / "lora", base, target_parameters=STACKS)


def with_nf4_experts(base, quant="none"):
    model = reference_model(base, quant=quant)
    for layer in model.model.layers:
        experts = layer.mlp.experts
        for stack in (*experts.gate_up_proj.data.chunk(2, 1), experts.down_proj.data):
            for weight in stack:
                weight.copy_(
                    dequantize_4bit(*quantize_4bit(weight.clone(), quant_type="nf4", compress_statistics=True))
                )
    return model


def plan_of(adapter, **options):
    return make_plan(Settings(adapters=(str(adapter),), **{"quant": "none"} | options))


def codes(plan):
    return {problem.code: problem.severity for problem in plan.problems if problem.severity != "note"}


@pytest.fixture
def shrink_memory(mixture, monkeypatch):
    """Gives a function that leaves just too little memory for the unquantised experts, or `less` bytes than that."""
    from llmctl.models.shape import shape_of

    needed = shape_of(json.loads((mixture[0] / "config.json").read_bytes())).memory("none")
    return lambda less=200_000: monkeypatch.setattr(hardware, "total_memory", lambda: needed - less)


@pytest.mark.parametrize("quant", ["none", "nf4"])
def test_the_experts_have_the_codes_of_bitsandbytes_and_a_cached_file_of_their_own(mixture, quant):
    base, adapter = mixture
    wanted = reference_logprobs(PeftModel.from_pretrained(with_nf4_experts(base, quant), adapter).eval(), IDS)
    plain = logprobs(IDS, adapters=(str(adapter),), quant=quant)
    files = len(list_packed())
    near = mean_kl(wanted, logprobs(IDS, adapters=(str(adapter),), quant=quant, expert_quant="nf4"))
    assert near < 0.002 and mean_kl(wanted, plain) > 10 * near
    assert len(list_packed()) == files + 1
    assert not open_runner(model=str(base), quant=quant, expert_quant="nf4")[0].has_draft_model


@pytest.fixture(scope="module")
def from_transformers_4(mixture, tmp_path_factory):
    """A QLoRA on attention alone, whose config has no peft_version."""
    adapter = make_adapter(tmp_path_factory.mktemp("old") / "qlora", mixture[0], target_modules=["q_proj"])
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    del config["peft_version"]
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    (adapter / "llmctl.json").write_text('{"version": 1, "facts": {"precision": {"value": {"quant": "nf4"}}}}')
    return adapter


def test_a_qlora_from_transformers_4_gets_nf4_experts_and_routers(mixture, from_transformers_4):
    model = with_nf4_experts(mixture[0], "nf4")
    for layer in model.model.layers:
        router = layer.mlp.gate.weight.data
        router.copy_(dequantize_4bit(*quantize_4bit(router.clone(), quant_type="nf4", compress_statistics=True)))
    wanted = reference_logprobs(PeftModel.from_pretrained(model, from_transformers_4).eval(), IDS)
    assert mean_kl(wanted, logprobs(IDS, adapters=(str(from_transformers_4),), quant="auto")) < 0.002
    assert list_packed()[0].expert_quant == "nf4" and "nf4 experts" in invoke("cache").stdout

    assert not plan_of(from_transformers_4, quant="auto").setup.overruled
    for options in ({"expert_quant": "none"}, {"runner": "transformers"}):
        assert plan_of(from_transformers_4, quant="auto", **options).setup.overruled == ("precision",)
    assert plan_of(from_transformers_4, quant="none").precision.expert_quant == "none"
    assert plan_of(mixture[1], quant="nf4").precision.expert_quant == "none"


def test_export_merges_into_them_and_merge_refuses(mixture, tmp_path):
    base, adapter = mixture
    merged = merge_weights(loader.prepare(make_plan(Settings(model=str(base), expert_quant="nf4"))))
    wanted = with_nf4_experts(base).model.layers[1].mlp.experts.down_proj[2].detach().numpy()
    np.testing.assert_allclose(
        merged.tensors["model.layers.1.mlp.experts.2.down_proj.weight"].read(), wanted, atol=1e-6
    )
    assert invoke("merge", "-a", adapter, "--expert-quant", "nf4", "-o", tmp_path / "out").returncode == 2


def test_they_are_quantised_by_default_only_if_that_makes_them_fit(mixture, shrink_memory):
    adapter = mixture[1]
    assert plan_of(adapter).precision.expert_quant == "none" and not codes(plan_of(adapter))
    shrink_memory()
    plan = plan_of(adapter)
    assert (plan.precision.expert_quant, codes(plan)) == ("nf4", {"expert_quant": "warning"})
    assert "precision" in plan.setup.overruled and plan.setup.to_json()["expert_quant"] == "nf4"
    refused = plan_of(adapter, expert_quant="none")
    assert codes(refused) == {"too_large": "warning"} and "--expert-quant nf4" in refused.problems[0].fix
    assert "--expert-quant" not in make_plan(with_intent(refused.settings, exporting=True)).problems[0].fix
    assert plan_of(adapter, runner="transformers").precision.expert_quant == "none"
    shrink_memory(10_000_000)
    plan = plan_of(adapter)
    assert (plan.precision.expert_quant, codes(plan)) == ("none", {"too_large": "warning"})
    assert "quant" not in plan.problems[0].fix


def test_the_option_is_never_dropped_in_silence(mixture, tiny_adapter):
    assert codes(plan_of(mixture[1], expert_quant="nf4", runner="transformers")) == {"expert_quant": "error"}
    assert codes(plan_of(tiny_adapter, expert_quant="nf4")) == {"expert_quant": "warning"}


@pytest.mark.parametrize(
    "began_with", [("--expert-quant", "none"), ("--expert-quant", "nf4"), ("--runner", "transformers")]
)
def test_a_batch_goes_on_with_the_experts_that_it_began_with(mixture, shrink_memory, tmp_path, began_with):
    rows, output = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    rows.write_text('{"prompt": "a"}\n{"prompt": "b"}\n', encoding="utf-8")
    command = ("generate", "-a", mixture[1], "-i", rows, "-o", output, "--quant", "none", "--temperature", 0)
    command += ("--max-tokens", 8)

    def answers():
        return [json.loads(line)["generation"]["text"] for line in output.read_bytes().splitlines()]

    assert invoke(*command, *began_with).returncode == 0
    whole = answers()
    output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
    was_quantised = "nf4" in began_with
    if not was_quantised:
        shrink_memory()
    assert invoke(*command, "--expert-quant", "none" if was_quantised else "nf4").returncode == 1
    done = invoke(*command)
    assert done.returncode == 0 and "as it began" in done.stderr and answers() == whole
