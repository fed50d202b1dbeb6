"""A fingerprint changes with what changes answers, and with nothing else."""

import shutil
from dataclasses import field, make_dataclass, replace
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file, save_file

from llmctl import loader
from llmctl.core.digest import digest
from llmctl.core.precision import Precision
from llmctl.core.request import BASE, Sampling
from llmctl.engine.base import ModelInfo, OldFingerprints
from llmctl.fingerprint import v1, v1_templates
from llmctl.fingerprint.batch import can_resume
from llmctl.fingerprint.model import model_fingerprint, weight_digests
from llmctl.prompts import formats
from llmctl.settings.begun import Begun
from support.cli import invoke
from support.echo import EchoEngine
from support.families import make_family
from support.folders import copy_adapter, copy_base, edit_json, plan_for, write_json


def today(plan):
    return model_fingerprint(plan, plan.default_name, weight_digests(plan.base))


def as_released(plan):
    return v1.plan_fingerprint(plan, weight_digests(plan.base))


def test_the_form_of_a_digest_is_fixed():
    """They are stored. The expected value is the start of `echo -n '[{"a": 1, "b": 2}, {"top_k": 5}]' | sha256sum`."""
    assert digest({"b": 2, "a": 1}, Sampling(top_k=5)) == "065c9cfd11037454e44b8db5b41f54de"


@pytest.mark.parametrize("fingerprint", [today, as_released])
def test_a_new_field_counts_only_once_it_is_used(tiny_adapter, fingerprint):
    added = [("group", int, field(default=64)), ("why", str, field(default="", compare=False))]
    later = make_dataclass("Precision", added, bases=(Precision,), frozen=True, kw_only=True)
    plan = plan_for(tiny_adapter, dtype="fp32")
    assert fingerprint(replace(plan, precision=later(dtype="fp32", why="A guess."))) == fingerprint(plan)
    assert fingerprint(replace(plan, precision=later(dtype="fp32", group=32))) != fingerprint(plan)


@pytest.mark.parametrize("fingerprint", [today, as_released])
def test_a_built_in_template_counts_by_its_prompts(tiny_adapter, fingerprint, monkeypatch):
    plan = plan_for(tiny_adapter, template="chatml")
    before, source = fingerprint(plan), plan.models["lora"].prompt.template

    def rewritten(text):
        monkeypatch.setattr(formats, "FORMATS", {"chatml": SimpleNamespace(template=text)})
        changed = plan
        for name, model in plan.models.items():
            changed = changed.with_model(name, prompt=replace(model.prompt, template=text))
        return changed

    assert fingerprint(rewritten("{#- Reworded. -#}" + source)) == before
    assert fingerprint(rewritten(source.replace("im_start|>user", "im_start|>human"))) != before


def test_a_tokenizer_counts_by_its_content(tiny_base, tiny_adapter, tmp_path):
    here, there = (shutil.copytree(tiny_base, tmp_path / name) for name in ("here", "there"))
    before = today(plan_for(tiny_adapter, tokenizer=str(here)))
    assert today(plan_for(tiny_adapter, tokenizer=str(there))) == before
    edit_json(here / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert today(plan_for(tiny_adapter, tokenizer=str(here))) != before


def test_folders_and_neighbours_do_not_count(tiny_base, tiny_adapter, tmp_path):
    base = copy_base(tiny_base, tmp_path / "moved")
    adapter = copy_adapter(tiny_adapter, tmp_path / "copy", base_model_name_or_path=str(base))
    other = copy_adapter(adapter, tmp_path / "other", lora_alpha=3)
    assert today(plan_for(adapter, other)) == today(plan_for(tiny_adapter)) != today(plan_for(other))


def test_a_format_that_now_writes_tools_differently_is_as_released_without_them(tiny_adapter):
    released, today = (
        plan_for(tiny_adapter, template=name).models["lora"].prompt for name in ("qwen", "llamafactory:qwen")
    )
    assert v1_templates.template_as_in_0_1(today) == v1_templates.template_as_in_0_1(released) != today.template
    assert (v1_templates.writes_tools_as_in_0_1(released), v1_templates.writes_tools_as_in_0_1(today)) == (True, False)


@pytest.mark.parametrize(
    ("tools", "resumes"), [(None, True), ([{"type": "function", "function": {"name": "f"}}], False)]
)
def test_such_a_batch_resumes_only_without_tools(tmp_path, monkeypatch, tools, resumes):
    engine = EchoEngine()
    engine._info = replace(engine.info, models={"lora": ModelInfo(Sampling(), "new")})
    engine.old_fingerprints = lambda model: OldFingerprints(v1="old", v1_holds_with_tools=False)
    monkeypatch.setattr("llmctl.api.open.open_engine", lambda *_: engine)
    write_json(tmp_path / "rows.jsonl", {"messages": [{"role": "user", "content": "Hi"}], "tools": tools})
    command = ("generate", "-m", "any", "-i", tmp_path / "rows.jsonl")
    assert invoke(*command).returncode == 0
    edit_json(tmp_path / "rows.out.jsonl.resume", engine="old", facts=None)
    assert ("already has all" in invoke(*command).stderr) == resumes


def test_old_fingerprints_are_asked_for_only_by_an_old_batch():
    info = EchoEngine().info
    asked = []

    def old_fingerprints(model):
        asked.append(model)
        return OldFingerprints(v1="old")

    assert not can_resume(Begun(fingerprint="old", facts={}), info, old_fingerprints)
    assert asked == []
    assert can_resume(Begun(fingerprint="old"), info, old_fingerprints)


def test_a_base_that_changed_after_the_load_has_no_old_fingerprints(tiny_base, tmp_path):
    base = copy_base(tiny_base, tmp_path / "base")
    with loader.load(plan_for(model=base)) as engine:
        assert engine.old_fingerprints(BASE).v2
        tensors = load_file(base / "model.safetensors")
        save_file({key: tensor + 1 for key, tensor in tensors.items()}, tmp_path / "new", {"format": "pt"})
        (tmp_path / "new").replace(base / "model.safetensors")
        assert engine.old_fingerprints(BASE) == OldFingerprints()


def test_rope_scaling_counts_in_a_multimodal_config(tmp_path):
    base = make_family(tmp_path / "base", "qwen3.5", multimodal=True)
    plain, scaled = (plan_for(model=base, max_seq=256, rope_scaling=kind) for kind in (None, "yarn:2"))
    assert model_fingerprint(plain, BASE, []) != model_fingerprint(scaled, BASE, [])


def test_how_a_prompt_was_encoded_counts(tiny_adapter):
    plan = plan_for(tiny_adapter)
    assert today(plan.with_model("lora", prompt=replace(plan.models["lora"].prompt, whole_rows=True))) != today(plan)


def test_a_change_to_one_kind_of_matrix_counts(tiny_base, tmp_path):
    merged = copy_base(tiny_base, tmp_path / "merged")
    tensors = load_file(merged / "model.safetensors")
    before = weight_digests(plan_for(model=merged).base)
    for layer in range(2):
        key = f"model.layers.{layer}.self_attn.v_proj.weight"
        save_file(tensors | {key: tensors[key] + 1}, merged / "model.safetensors", {"format": "pt"})
        assert weight_digests(plan_for(model=merged).base) != before
    save_file(tensors, merged / "model.safetensors", {"format": "pt"})
    assert weight_digests(plan_for(model=merged).base) == before


def test_a_whole_number_counts_the_same_with_a_decimal_point(tiny_adapter):
    def of(**sampling):
        return today(plan_for(tiny_adapter, sampling=Sampling(**sampling)))

    assert of(temperature=0, top_p=1) == of(temperature=0.0, top_p=1.0) != of(temperature=1, top_p=1)


def test_a_batch_that_was_greedy_by_default_resumes_with_a_temperature_of_zero(tiny_adapter, tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\n", encoding="utf-8")
    command = ["generate", "-a", tiny_adapter, "-i", "in.txt", "--max-tokens", 2, "--min-confidence", 0.5]
    assert invoke(*command, cwd=tmp_path).returncode == 0
    output = tmp_path / "in.out.jsonl"
    whole = output.read_bytes()
    output.write_bytes(whole.splitlines(keepends=True)[0])
    assert invoke(*command, "--temperature", 0, cwd=tmp_path).returncode == 0
    assert output.read_bytes() == whole
