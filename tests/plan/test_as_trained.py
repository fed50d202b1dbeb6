"""The weights as training had them: earlier adapters, RoPE scaling, and each trainer's own layouts."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from llmctl.bases import hub
from llmctl.core.errors import LlmctlError
from llmctl.planning import planner
from llmctl.planning.planner import make_plan
from llmctl.remote.cluster.artifacts import Artifacts
from support.cli import invoke
from support.folders import (
    Q_PROJ,
    codes,
    copy_adapter,
    copy_base,
    edit_json,
    only_error,
    open_exact,
    plan_for,
    reference_scores,
    renamed,
    scores,
    write_json,
    write_yaml,
)
from support.tiny import make_adapter, make_base, reference_model

RUNNERS = ("fast", "transformers")
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def web_ui(folder, **values):
    write_yaml(Path(folder, "training_args.yaml"), {"stage": "dpo", "output_dir": str(folder)} | values)
    return Path(folder)


def assert_runs_as(model, *adapters, runners=RUNNERS, **options):
    for runner in runners:
        with open_exact(*adapters, runner=runner, **options) as engine:
            np.testing.assert_allclose(scores(engine), reference_scores(model), atol=0.01, err_msg=runner)


@pytest.mark.parametrize(
    "first, last",
    [
        ({"target_modules": ["q_proj", "up_proj"], "use_rslora": True}, {"r": 2, "alpha_pattern": {"q_proj": 20}}),
        ({"modules_to_save": ["lm_head"]}, {"target_modules": ["v_proj"], "layers_to_transform": [1]}),
        ({"rank_pattern": {"k_proj": 7}}, {"use_dora": True}),
    ],
)
def test_an_adapter_runs_on_those_that_it_was_trained_on(tiny_base, first, last):
    model = reference_model(tiny_base, make_adapter(Path("saves/sft"), tiny_base, **first)).merge_and_unload()
    model = PeftModel.from_pretrained(model, make_adapter(Path("saves/dpo"), tiny_base, seed=2, **last))
    run = web_ui("saves/dpo", adapter_name_or_path="saves/sft", create_new_adapter=True)
    assert codes(plan_for(run)) == ["stacked"]
    assert_runs_as(model, run)
    assert invoke("merge", "-a", run, "-o", "merged").returncode == 0
    np.testing.assert_allclose(reference_scores(reference_model("merged")), reference_scores(model), atol=1e-3)


@pytest.fixture
def saves(tiny_adapter):
    for name in ("a", "b", "run"):
        copy_adapter(tiny_adapter, Path("saves", name))
    write_json(Path("ds.json"), {"zero_optimization": {"stage": 3}})


@pytest.mark.parametrize(
    "values, rank",
    [
        ({"adapter_name_or_path": "saves/a, saves/b", "create_new_adapter": True}, 12),
        ({"adapter_name_or_path": "saves/a,saves/b"}, 8),
        ({"adapter_name_or_path": "saves/a"}, 4),
        ({"adapter_name_or_path": "/root/autodl-tmp/saves/a", "create_new_adapter": True}, 8),
        ({"adapter_name_or_path": "saves/a", "create_new_adapter": True, "quantization_bit": 4}, 4),
        ({"adapter_name_or_path": "saves/a", "create_new_adapter": True, "use_unsloth": True}, 4),
        ({"adapter_name_or_path": "saves/a", "create_new_adapter": True, "deepspeed": "ds.json"}, 4),
    ],
)
def test_llama_factory_s_rules_for_earlier_adapters(saves, values, rank):
    assert plan_for(web_ui("saves/run", **values)).adapters[0].config["r"] == rank


def test_earlier_adapters_go_to_a_late_load_and_to_a_cluster(saves, tiny_base, tmp_path):
    run = web_ui("saves/run", adapter_name_or_path="saves/a", create_new_adapter=True)
    plan = plan_for(run)
    digest = plan.adapters[0].digest
    assert digest != plan_for("saves/b").adapters[0].digest
    assert planner.plan_adapter(plan_for(model=tiny_base), "late", run).adapters[0].digest == digest
    artifacts = Artifacts.pack(plan, plan.settings)
    shutil.rmtree("saves")
    assert make_plan(artifacts.unpack(tmp_path / "worker")).adapters[0].digest == digest


def test_an_earlier_adapter_that_cannot_be_applied_is_named(saves, tiny_base):
    run = web_ui("saves/run", adapter_name_or_path="saves/a", create_new_adapter=True)
    plan = plan_for(run, model=make_base(Path("with-a-merged"), seed=1))
    assert plan.adapters[0].config["r"] == 4 and "earlier_not_applied" in codes(plan, "warning")
    shutil.rmtree("saves/a")
    error = only_error(plan_for(run))
    assert error.code == "earlier_missing" and "saves/a" in error.message
    make_adapter(Path("saves/a"), tiny_base, use_dora=True)
    error = only_error(plan_for(run))
    assert error.code == "earlier_not_stackable" and "llmctl merge --adapter" in error.fix
    web_ui(run, adapter_name_or_path="saves/run", create_new_adapter=True)
    error = only_error(plan_for(run))
    assert error.code == "earlier_missing" and "overwritten" in error.message


YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    "file, values, rope, context",
    [
        ("training_args.yaml", {"rope_scaling": "yarn", "cutoff_len": 1025}, YARN, 1536),
        ("training_args.yaml", {"rope_scaling": "linear"}, {"rope_type": "linear", "factor": 4.0}, 2048),
        ("training_args.yaml", {"rope_scaling": "yarn", "cutoff_len": 512}, {"rope_type": "default"}, 512),
        ("args.json", {"rope_scaling": {"type": "yarn", "factor": 3.0}, "max_model_len": 1536}, YARN, 1536),
    ],
)
def test_rope_scaling(tiny_base, tiny_adapter, file, values, rope, context):
    run = copy_adapter(tiny_adapter, Path("run"))
    write_yaml(run / file, {"stage": "sft"} | values) if "yaml" in file else write_json(
        run / file, {"tuner_type": "lora"} | values
    )
    plan = plan_for(run)
    assert (plan.context, plan.problems) == (context, ())
    stretched = copy_base(
        tiny_base, Path("b"), rope_parameters=rope | {"rope_theta": 1e4}, max_position_embeddings=context
    )
    assert_runs_as(reference_model(stretched, run), run)
    assert plan_for(run, rope_scaling="none").context == 512


def test_adapters_that_need_different_rope_scaling(saves):
    long, short = web_ui("saves/a", rope_scaling="yarn"), web_ui("saves/b")
    assert only_error(plan_for(long, short)).code == "rope_conflict"
    for first, late in ((short, long), (long, short)):
        with pytest.raises(LlmctlError) as caught:
            planner.plan_adapter(plan_for(first), "late", late)
        assert caught.value.code == "rope_differs"
        assert codes(planner.plan_adapter(plan_for(first, rope_scaling="none"), "late", late)) == []
    assert codes(planner.plan_adapter(plan_for(long), "late", long)) == []
    assert codes(plan_for(web_ui("saves/a", rope_scaling="sideways")), "error") == ["rope_not_applied"]


def listed():
    return [row["id"] for row in json.loads(invoke("adapters", "--json").stdout)]


def test_trl_s_reference_copy_is_not_the_newest_adapter(tiny_adapter):
    for name in ("outputs/dpo", "outputs/dpo/checkpoint-1", "outputs/dpo/checkpoint-1/ref", "outputs/dpo/ref"):
        copy_adapter(tiny_adapter, Path(name))
    assert (
        listed() == ["dpo"] and plan_for().adapters[0].path.name == plan_for("outputs").adapters[0].path.name == "dpo"
    )
    assert codes(plan_for("outputs/dpo/ref")) == ["reference_copy"]


def test_a_copied_swift_run_is_one_adapter_on_a_base_with_a_name(tiny_base, tiny_adapter):
    base = copy_base(tiny_base, Path("/".join([".hf/models--Owner--Tiny/snapshots", "a" * 40])))
    run = Path("output/v0-20260101-120000")
    for name in ("checkpoint-1", "checkpoint-2", "last-checkpoint", "best"):
        copy_adapter(tiny_adapter, run / name, base_model_name_or_path=str(base.absolute()))
        write_json(run / name / "args.json", {"template": "chatml"})
    assert listed() == [run.name] and "Owner/Tiny" in invoke("adapters").stdout
    for plan in (plan_for("output"), plan_for()):
        assert (plan.adapters[0].path.name, plan.base.resolved) == ("checkpoint-2", "Owner/Tiny") and not plan.problems


@pytest.mark.parametrize("kept", ["converted/default", "initial_model"])
def test_lora_ga_runs_on_the_base_that_it_changed(tiny_base, tiny_adapter, kept, tmp_path):
    run = Path("output/v0-20260101-120000")
    start = make_adapter(run / "initial_model", tiny_base, seed=3)
    checkpoint = copy_adapter(tiny_adapter, run / "checkpoint-1", init_lora_weights="lora-ga")
    less_start = copy_adapter(start, Path(".less"), lora_alpha=-8)
    model = PeftModel.from_pretrained(reference_model(tiny_base, less_start).merge_and_unload(), tiny_adapter)
    if kept == "converted/default":
        trained = reference_model(tiny_base, tiny_adapter)
        trained.peft_config["default"].init_lora_weights = "olora"  # peft converts only the kinds that it knows.
        trained.save_pretrained(checkpoint / kept, path_initial_model_for_weight_conversion=str(start))
        shutil.rmtree(start)
    assert listed() == [run.name]
    assert_runs_as(model, "output", runners=["fast"])
    plan = plan_for("output")
    assert codes(make_plan(Artifacts.pack(plan, plan.settings).unpack(tmp_path / ".worker"))) == ["converted"]
    shutil.rmtree(start if start.exists() else checkpoint / "converted")
    assert only_error(plan_for("output")).code == "needs_conversion"


def test_tinker_s_name_for_the_head(tiny_base):
    made = make_adapter(Path("made"), tiny_base, target_modules=["q_proj", "lm_head"])

    def as_tinker(tensors):
        return {key.replace("lm_head", "model.unembed_tokens"): t for key, t in tensors.items() if "lora_" in key}

    assert_runs_as(
        reference_model(tiny_base, made), copy_adapter(made, Path("t"), as_tinker, target_modules="all-linear")
    )


def test_unsloth_studio_records_its_precision(tiny_adapter):
    plan = plan_for(copy_adapter(tiny_adapter, Path("run"), unsloth_training_method="qlora"), system="")
    assert plan.precision.quant == "nf4" and not plan.problems


def test_a_float_base_skips_what_unsloth_s_upload_skips(tiny_base, tiny_adapter):
    run = copy_adapter(tiny_adapter, Path("run"), base_model_name_or_path="unsloth/base-unsloth-bnb-4bit")
    assert codes(plan_for(run, model=tiny_base)) == ["skipped_modules_unknown"]
    skipped = ["lm_head", "model.layers.1.mlp"]
    stored = NF4 | {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": skipped}
    write_json(
        Path(".hf/models--unsloth--base-unsloth-bnb-4bit/snapshots/a/config.json"), {"quantization_config": stored}
    )
    model = reference_model(tiny_base, quant="nf4")
    model.model.layers[1].mlp = AutoModelForCausalLM.from_pretrained(tiny_base).model.layers[1].mlp
    with open_exact(run, model=tiny_base, runner="transformers") as engine:
        np.testing.assert_allclose(scores(engine), reference_scores(PeftModel.from_pretrained(model, run)), atol=1e-3)


def test_unsloth_s_4_bit_gpt_oss_is_refused(tiny_adapter):
    run = copy_adapter(tiny_adapter, Path("run"), base_model_name_or_path="unsloth/gpt-oss-20b-unsloth-bnb-4bit")
    error = only_error(plan_for(run))
    assert error.code == "unsloth_experts" and "--model openai/gpt-oss-20b" in error.fix
    experts = renamed(lambda key: key.replace(Q_PROJ, Q_PROJ.replace("self_attn.q_proj", "mlp.experts.down_projs.0")))
    copy_adapter(tiny_adapter, run, experts)
    edit_json(run / "adapter_config.json", base_model_name_or_path="unsloth/gpt-oss-20b-unsloth-bnb-4bit")
    error = only_error(plan_for(run))
    assert error.code == "unsloth_experts" and "save_pretrained_merged" in error.fix


def test_a_modelscope_revision_is_kept(tiny_base, tiny_adapter):
    run = copy_adapter(tiny_adapter, Path("run"), base_model_name_or_path="/far/models/Qwen--Tiny/snapshots/v1.1")
    copy_base(tiny_base, Path(".modelscope/models/Qwen--Tiny/snapshots/master"))
    assert (plan_for(run).base.revision, plan_for(run).base.folder) == ("v1.1", None)
    wanted = copy_base(tiny_base, Path(".modelscope/models/Qwen--Tiny/snapshots/v1.1"))
    assert plan_for(run).base.folder == wanted.absolute()


def test_a_model_s_other_templates_are_downloaded():
    files = ["config.json", "additional_chat_templates/tool_use.jinja", "onnx/config.json"]
    assert hub.small_files(files) == files[:2]
