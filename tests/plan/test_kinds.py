"""Whatever the kind of adapter and however it was saved, llmctl scores text as transformers + peft do."""

import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from llmctl.core.errors import LlmctlError
from support.folders import (
    WEIGHTS,
    codes,
    copy_adapter,
    only_error,
    open_exact,
    plan_for,
    reference_scores,
    renamed,
    scores,
    write_json,
)
from support.tiny import make_adapter, make_base, reference_model

CAUSAL = {"task_type": "CAUSAL_LM"}
FAST = {
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"q_proj": 2, r"1\.mlp\.up_proj": 8}, "alpha_pattern": {"v_proj": 32}},
    "dora": {"use_dora": True},
    "saved": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "regex": {"target_modules": r".*\.1\.self_attn\.(q|v)_proj"},
    "first layer": {"target_modules": ["q_proj"], "layers_to_transform": [0]},
}
OTHERS = {
    "embedding": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "tokens": {"trainable_token_indices": [7, 40]},
    "bias": {"lora_bias": True},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "ia3": {"config": peft.IA3Config(**CAUSAL)},
    "adalora": {"config": peft.AdaLoraConfig(init_r=4, target_r=2, total_step=10, **CAUSAL)},
    "prompt": {"config": peft.PromptTuningConfig(num_virtual_tokens=3, **CAUSAL)},
    "prefix": {"config": peft.PrefixTuningConfig(num_virtual_tokens=3, **CAUSAL)},
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")


def assert_as_reference(folder, reference, base, **options):
    expected = reference_scores(reference)
    assert np.abs(expected - reference_scores(reference_model(base))).max() > 0.01
    with open_exact(folder, **options) as engine:
        np.testing.assert_allclose(scores(engine), expected, atol=2e-3)


@pytest.mark.parametrize("kind", FAST | OTHERS)
def test_kinds(tiny_base, kind):
    folder = make_adapter(Path("adapter"), tiny_base, **(FAST | OTHERS)[kind])
    plan = plan_for(folder)
    assert not plan.problems
    assert plan.adapters[0].rewrites_base == (kind in ("pissa", "olora"))
    runner = "fast" if kind in FAST else "auto"
    assert_as_reference(folder, reference_model(tiny_base, folder), tiny_base, runner=runner)


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: key.replace("base_model.model.", "base_model.model._orig_mod."),
        lambda key: f"module.{key}",
        lambda key: f"base_model.model.{key}",
        lambda key: key.removeprefix("base_model.model."),
        lambda key: key.replace(".weight", ".default.weight"),
        lambda key: key.replace(".self_attn", "._fsdp_wrapped_module.self_attn"),
        lambda key: key.replace("model.layers", "model.language_model.layers"),
        lambda key: key.replace("model.layers", "language_model.model.layers"),
    ],
)
def test_mangled_keys(tiny_base, tiny_adapter, rename):
    folder = copy_adapter(tiny_adapter, Path("adapter"), renamed(rename))
    assert_as_reference(folder, reference_model(tiny_base, tiny_adapter), tiny_base)


def test_a_raw_state_dict_with_dora_and_a_saved_head(tiny_base):
    clean = make_adapter(Path("clean"), tiny_base, use_dora=True, modules_to_save=["lm_head"])
    model = reference_model(tiny_base, clean)
    state = {key: value.numpy() for key, value in model.state_dict().items() if "lora_" in key or "lm_head" in key}
    folder = copy_adapter(clean, Path("raw"), lambda _: state, use_dora=False)  # torchtune leaves the flag out.
    assert codes(plan_for(folder)) == ["dora_inferred"]
    assert_as_reference(folder, model, tiny_base)


def test_a_multimodal_adapter_on_the_text_model_reports_what_it_drops(tiny_base, tiny_adapter):
    def multimodal(tensors):
        vision = "base_model.model.model.visual.blocks.7.attn.q_proj.lora_{}.weight"
        tensors = renamed(lambda key: key.replace("model.layers", "model.language_model.layers"))(tensors)
        return tensors | {vision.format("A"): np.ones((4, 9), "f4"), vision.format("B"): np.ones((9, 4), "f4")}

    folder = copy_adapter(tiny_adapter, Path("a"), multimodal, target_modules=r".*(language_model|visual).*_proj")
    assert codes(plan_for(folder)) == ["vision_dropped"]
    assert_as_reference(folder, reference_model(tiny_base, tiny_adapter), tiny_base)


@pytest.mark.parametrize("task", [None, "SEQ_2_SEQ_LM", "SEQ_CLS"])
def test_a_wrong_task_type_does_not_matter(tiny_base, tiny_adapter, task):
    folder = copy_adapter(tiny_adapter, Path("adapter"), task_type=task)
    assert_as_reference(folder, reference_model(tiny_base, tiny_adapter), tiny_base, runner="transformers")


def train(model, folder, **lora):
    torch.manual_seed(3)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], **CAUSAL | lora))
    if str(lora.get("init_lora_weights")).startswith("pissa"):
        model.save_pretrained(folder / "pissa_init")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("rows", [262, 200])
@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"]])
def test_a_resized_vocabulary(tiny_base, rows, saved):
    model = AutoModelForCausalLM.from_pretrained(tiny_base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    model = train(model, Path("adapter"), modules_to_save=saved)
    plan = plan_for("adapter")
    assert not plan.problems and plan.adapters[0].rewrites_base
    assert_as_reference("adapter", model, tiny_base)


@pytest.mark.parametrize(
    "lora", [{"modules_to_save": ["lm_head"]}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}]
)
def test_a_saved_table_on_a_tied_base(lora):
    base = make_base(Path("tied").absolute(), tie_word_embeddings=True)
    model = train(AutoModelForCausalLM.from_pretrained(base), Path("adapter"), **lora)
    assert not plan_for("adapter").adapters[0].rewrites_base
    assert_as_reference("adapter", model, base)


@pytest.mark.parametrize("lora", [{}, {"use_rslora": True, "rank_pattern": {r"0\.self_attn\.q_proj": 2}}])
def test_pissa_with_its_saved_start_becomes_a_plain_lora(tiny_base, lora):
    model = train(
        AutoModelForCausalLM.from_pretrained(tiny_base), Path("run"), init_lora_weights="pissa_niter_1", **lora
    )
    plan = plan_for("run")
    assert codes(plan) == ["converted"] and not plan.adapters[0].rewrites_base
    assert_as_reference("run", model, tiny_base)
    shutil.rmtree("run/pissa_init")
    assert codes(plan_for("run")) == ["approximate_base"]


def test_an_adapter_that_rewrites_its_base_runs_alone_and_unquantised(tiny_adapter):
    folder = copy_adapter(tiny_adapter, Path("pissa_qlora"), init_lora_weights="pissa")
    assert plan_for(folder).precision.quant == "none"
    assert only_error(plan_for(folder, quant="nf4")).code == "needs_float_base"
    assert only_error(plan_for(folder, tiny_adapter)).code == "runs_alone"


def as_mlx(source, base, **config):
    names = {".lora_A.weight": ".lora_a", ".lora_B.weight": ".lora_b", ".lora_magnitude_vector": ".m"}
    names |= {".lora_embedding_A": ".lora_a", ".lora_embedding_B": ".lora_b"}
    tensors = {
        key.removeprefix("base_model.model.").replace(theirs, ours): value.T.copy()
        for key, value in load_file(source / WEIGHTS).items()
        for theirs, ours in names.items()
        if key.endswith(theirs)
    }
    lora = {"rank": 4, "scale": 2.0, "alpha": 999}
    write_json(Path("mlx/adapter_config.json"), {"model": str(base), "lora_parameters": lora, "iters": 200} | config)
    save_file(tensors, "mlx/adapters.safetensors")
    return Path("mlx")


@pytest.mark.parametrize(
    "lora", [{"use_dora": True}, {"layers_to_transform": [1], "target_modules": ["v_proj"]}, OTHERS["embedding"]]
)
def test_mlx(tiny_base, lora):
    in_peft = make_adapter(Path("in_peft"), tiny_base, **lora)
    folder = as_mlx(in_peft, tiny_base, fine_tune_type="dora" if "use_dora" in lora else "lora")
    assert not plan_for(folder).problems
    assert_as_reference(folder, reference_model(tiny_base, in_peft), tiny_base)


def test_mlx_snapshots_and_full_runs(tiny_base, tiny_adapter):
    folder = as_mlx(tiny_adapter, tiny_base)
    digest = plan_for(folder).adapters[0].digest
    (folder / "adapters.safetensors").rename(folder / "0000100_adapters.safetensors")
    for path in folder, folder / "0000100_adapters.safetensors":
        assert plan_for(path).adapters[0].digest == digest
    with pytest.raises(LlmctlError) as refusal:
        plan_for()
    assert refusal.value.code == "unfinished_run"
    assert only_error(plan_for(as_mlx(tiny_adapter, tiny_base, fine_tune_type="full"))).code == "mlx_full"


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("mixtral"), "mixtral", num_local_experts=2, num_experts_per_tok=2)


@pytest.mark.parametrize("runner", ["fast", "transformers"])
def test_fused_experts(mixtral, runner):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    folder = make_adapter(Path("adapter"), mixtral, **targets)
    assert_as_reference(folder, reference_model(mixtral, folder), mixtral, runner=runner)


@pytest.mark.parametrize("runner", ["fast", "transformers"])
@pytest.mark.parametrize("trainer", ["transformers 4", "mlx-lm"])
def test_an_adapter_with_a_lora_for_each_expert(mixtral, trainer, runner):
    """The reference adds each expert's B @ A to its slice of the fused weights."""
    model, random, tensors = reference_model(mixtral), np.random.default_rng(0), {}
    for n, layer in enumerate(model.model.layers):
        block = f"model.layers.{n}.block_sparse_moe"
        fused, down = layer.mlp.experts.gate_up_proj.data, layer.mlp.experts.down_proj.data
        for old, new, weight in ("w1", "gate", fused[:, :128]), ("w3", "up", fused[:, 128:]), ("w2", "down", down):
            a, b = (0.1 * random.standard_normal(s, "f4") for s in ((2, 4, weight.shape[2]), (2, weight.shape[1], 4)))
            weight += torch.from_numpy(2 * b @ a)
            for part, values in ("A", a), ("B", b):
                if trainer == "mlx-lm":
                    tensors[f"{block}.switch_mlp.{new}_proj.lora_{part.lower()}"] = values
                else:
                    tensors |= {
                        f"base_model.model.{block}.experts.{e}.{old}.lora_{part}.weight": values[e] for e in (0, 1)
                    }
    if trainer == "mlx-lm":
        config = {"model": str(mixtral), "lora_parameters": {"rank": 4, "scale": 2.0}}
    else:
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["w1", "w2", "w3"]}
    write_json(Path("moe/adapter_config.json"), config | {"base_model_name_or_path": str(mixtral)})
    save_file(tensors, f"moe/{'adapters.safetensors' if trainer == 'mlx-lm' else WEIGHTS}")
    assert_as_reference("moe", model, mixtral, runner=runner)
