"""What merge checks and keeps: the adapter, the base's other tensors, the sampling, and what was only guessed."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from peft.tuners.lora import Linear
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmctl.core.errors import LlmctlError
from llmctl.data.in_memory import RowsInMemory
from llmctl.export.merge import merge
from llmctl.export.prompt import ExportPrompting
from llmctl.runners.hf.scoring import last_logprobs
from llmctl.settings import Settings
from llmctl.system import hardware
from support.cli import invoke
from support.families import STACKS, auto_class, make_family
from support.hf import random_ids
from support.tiny import CHATML, make_adapter, make_base, reference_logprobs, reference_model

IDS = random_ids(40, below=250)


@pytest.fixture
def run(tmp_path):
    """Merges into `merged`, checking on one prompt."""

    def run(adapter, checks=True, **settings):
        rows = RowsInMemory(["Hi"], "check") if checks else None
        settings = Settings(adapters=(str(adapter),), **settings)
        return merge(settings, tmp_path / "merged", checks=checks, check_rows=rows)

    return run


def rewrite(file, change):
    save_file(change({key: tensor.clone() for key, tensor in load_file(file).items()}), file, {"format": "pt"})


def mean_kl(first, second):
    return float((np.exp(first.astype(float)) * (first - second)).sum(-1).mean())


@pytest.fixture(scope="module")
def bf16_base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("bf16"), dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def faint_adapter(bf16_base, tmp_path_factory):
    """Most of its changes are below half a step of bf16, as after DPO or GRPO at a low learning rate."""
    return make_adapter(tmp_path_factory.mktemp("faint"), bf16_base, lora_alpha=0.02)


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5 moe"])
def test_a_bf16_model_is_scored_as_its_copy_in_fp32(tmp_path, family):
    base = make_family(tmp_path / "base", family, dtype=torch.bfloat16)
    adapter = make_adapter(tmp_path / "lora", base, target_parameters=STACKS if "moe" in family else None)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter).eval()
    ours = last_logprobs(model, IDS, 10).numpy()
    assert {weight.dtype for name, weight in model.named_parameters() if "lora" not in name} == {torch.bfloat16}
    np.testing.assert_allclose(ours, reference_logprobs(model.float(), IDS)[-10:], atol=2e-4)


def test_the_kl_is_that_of_the_folder_from_peft(bf16_base, run, tmp_path):
    adapter = make_adapter(tmp_path / "lora", bf16_base)
    result = run(adapter)
    unmerged = reference_model(bf16_base, adapter)
    chat = [{"role": "user", "content": "Hi"}]
    prompt = AutoTokenizer.from_pretrained(bf16_base).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    ids = unmerged.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[0, :-1].tolist()
    first, second = (reference_logprobs(model, ids) for model in (unmerged, reference_model(tmp_path / "merged")))
    assert (result.dtype, result.checked_rows, result.prompts.same_prompts) == ("bf16", 1, 4)
    # The runner's own answer may part from this one at a near tie.
    assert result.kl == pytest.approx(mean_kl(first[len(prompt) - 1 :], second[len(prompt) - 1 :]), rel=0.3)


def test_an_adapter_that_bf16_would_lose_is_written_in_fp32(bf16_base, faint_adapter, run, tmp_path):
    assert run(faint_adapter).dtype == "fp32"
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    wanted = reference_logprobs(reference_model(bf16_base, faint_adapter), IDS)
    effect = np.abs(reference_logprobs(reference_model(bf16_base), IDS) - wanted).mean()
    assert np.abs(reference_logprobs(merged, IDS) - wanted).mean() < effect / 100


def test_with_no_memory_for_fp32_the_loss_must_be_asked_for(faint_adapter, run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(LlmctlError) as caught:
        patch.setattr(hardware, "available_memory", lambda: 400_000)
        run(faint_adapter)
    assert caught.value.code == "out_of_memory" and not (tmp_path / "merged").exists()
    assert run(faint_adapter, dtype="bf16").dtype == "bf16"


def test_a_wrong_merge_is_refused_and_leaves_nothing(tiny_adapter, run, tmp_path, monkeypatch):
    delta = Linear.get_delta_weight
    monkeypatch.setattr(Linear, "get_delta_weight", lambda *args: 0.8 * delta(*args))
    with pytest.raises(LlmctlError) as caught:
        run(tiny_adapter)
    assert caught.value.code == "wrong_merge" and not list(tmp_path.iterdir())


def test_a_wrong_template_is_refused(tiny_adapter, run, tmp_path, monkeypatch):
    monkeypatch.setattr(ExportPrompting, "template", lambda _: "Oops" + CHATML)
    with pytest.raises(LlmctlError) as caught:
        run(tiny_adapter)
    assert caught.value.code == "wrong_prompts" and not (tmp_path / "merged").exists()


def test_a_template_that_reads_only_parts_is_given_plain_text_as_parts(tiny_adapter, run, tmp_path):
    in_parts = CHATML.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    (tmp_path / "parts.jinja").write_text(in_parts, encoding="utf-8")
    trial = run(tiny_adapter, template=str(tmp_path / "parts.jinja"), system="Be kind.").prompts
    assert (trial.prompts, trial.same_prompts) == (4, 4)


def test_tensors_that_transformers_does_not_load_are_kept(run, tmp_path):
    base = make_family(tmp_path / "base", "qwen3.5 moe", multimodal=True)
    extra = {"mtp.fc.weight": torch.randn(4, 8), "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(4, 4).half()}
    adapter = make_adapter(tmp_path / "lora", base, auto=auto_class(True), target_modules=["q_proj"])
    rewrite(base / "model.safetensors", lambda tensors: tensors | extra)
    run(adapter, quant="nf4")
    index = json.loads((tmp_path / "merged" / "model.safetensors.index.json").read_text(encoding="utf-8"))["weight_map"]
    assert index.keys() == load_file(base / "model.safetensors").keys()
    kept = load_file(tmp_path / "merged" / index["mtp.fc.weight"])
    assert kept.keys() == extra.keys() and all(torch.equal(kept[key], extra[key]) for key in extra)


@pytest.mark.parametrize(
    ("own", "wanted"),
    [
        ({"do_sample": False}, {"do_sample": False, "temperature": 0, "repetition_penalty": 1}),
        (
            {"temperature": 0.3, "min_p": 0.1, "max_new_tokens": 9},
            {"do_sample": True, "temperature": 0.3, "top_p": 0.9, "top_k": 0, "min_p": 0.1}
            | {"repetition_penalty": 1, "max_new_tokens": 9},
        ),
    ],
)
def test_the_adapters_sampling_takes_the_place_of_the_bases(tiny_base, tiny_adapter, run, tmp_path, own, wanted):
    base, adapter = shutil.copytree(tiny_base, tmp_path / "base"), shutil.copytree(tiny_adapter, tmp_path / "lora")
    of_base = {"do_sample": True, "temperature": 0.8, "top_k": 20, "repetition_penalty": 1.3, "pad_token_id": 0}
    for folder, config in ((base, of_base), (adapter, own)):
        (folder / "generation_config.json").write_text(json.dumps(config), encoding="utf-8")
    run(adapter, checks=False, model=str(base))
    written = json.loads((tmp_path / "merged" / "generation_config.json").read_text(encoding="utf-8"))
    assert written == wanted | {"pad_token_id": 0, "eos_token_id": [2]}
    answer = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").generate(torch.tensor([IDS]), max_new_tokens=8)
    if not wanted["do_sample"]:
        greedy = reference_model(tiny_base, tiny_adapter).generate(torch.tensor([IDS]), max_new_tokens=8)
        assert answer.tolist() == greedy.tolist()


def test_a_guess_stays_a_guess_in_the_summary_the_folder_and_its_export(tiny_adapter, tmp_path):
    (tmp_path / "rows.csv").write_text("id,topic\n1,Hi\n", encoding="utf-8")
    check = ("--check", "rows.csv", "--prompt-field", "topic")
    done = invoke("merge", "-a", tiny_adapter, "-o", "merged", *check, cwd=tmp_path)
    assert done.stdout == "merged\n" and re.search(r"KL +0\.0000 nats a token from the unmerged model", done.stderr)
    assert all(f"\n{label} " in done.stderr for label in ("Precision", "Template", "System", "Sampling"))
    assert "guess" in (tmp_path / "merged" / "README.md").read_text(encoding="utf-8")
    exported = invoke("export", "-m", "merged", "-o", "m.gguf", "--no-check", "--json", cwd=tmp_path)
    setup = json.loads(exported.stdout)["setup"]
    assert (setup["precision"]["status"], setup["as_trained"]) == ("guessed", False)
    again = ["--quant", "nf4", "--system", "Be kind.", "--overwrite"]
    exported = invoke("export", "-m", "merged", "-o", "m.gguf", "--no-check", "--json", *again, cwd=tmp_path)
    setup = json.loads(exported.stdout)["setup"]
    assert (setup["overruled"], setup["system"]["value"]) == (["precision"], "Be kind.")
