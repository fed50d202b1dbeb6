"""The source of peft, transformers and torch is a short cut: however it looks, a sound adapter runs."""

import ast
import json
import subprocess
import sys
from dataclasses import fields

import peft
import pytest
import torch

from llmctl.api.open import open_engine
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request, Sampling
from llmctl.settings import Settings
from llmctl.system import hardware, libraries
from support.folders import copy_adapter, copy_base, edit_json, only_error, plan_for

REWRITES = {
    "as installed": lambda text: text,
    "reformatted": lambda text: ast.unparse(ast.parse(text)).replace("    ", "\t"),  # Single quotes, too.
    "split up": lambda text: text.replace("LoraConfig(PeftConfig)", "LoraConfig(Scaling, PeftConfig)").replace(
        "    use_rslora: ", "    moved_away: "
    ),
    "missing": lambda text: "",
}


@pytest.fixture(params=REWRITES)
def rewritten(request, monkeypatch):
    read = libraries._source
    monkeypatch.setattr(libraries, "_source", lambda *place: REWRITES[request.param](read(*place)))
    libraries.lora_config_fields.cache_clear()
    yield request.param
    libraries.lora_config_fields.cache_clear()


def test_the_fields_of_lora_are_exact_or_unknown(rewritten):
    exact = {field.name for field in fields(peft.LoraConfig)}
    assert libraries.lora_config_fields() == (None if rewritten in ("split up", "missing") else exact)


def test_every_method_and_model_is_found(rewritten):
    assert all(libraries.peft_has_method(kind.value) for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING)
    assert libraries.transformers_has_model("gpt_neox")
    assert not libraries.peft_has_method("HOMEMADE") and not libraries.transformers_has_model("homemade")


def test_the_build_of_torch_is_known(rewritten):
    assert hardware.torch_build.__wrapped__() == (
        "cuda" if torch.version.cuda else "hip" if torch.version.hip else "cpu"
    )


def test_an_adapter_keeps_its_settings(rewritten, tiny_adapter, tmp_path):
    plan = plan_for(copy_adapter(tiny_adapter, tmp_path / "a", use_rslora=True))
    assert not plan.problems and plan.adapters[0].config["use_rslora"] is True
    assert only_error(plan_for(copy_adapter(tiny_adapter, tmp_path / "b", peft_type="HOMEMADE"))).code == "bad_config"


@pytest.mark.parametrize("rewritten", ["missing"], indirect=True)
def test_a_setting_that_peft_lacks_is_named_by_the_runner(rewritten, tiny_adapter, tmp_path):
    def answer(adapter):
        reporter, said = Reporter(), []
        reporter.warn = said.append
        with open_engine(Settings(adapters=(str(adapter),), runner="transformers", dtype="fp32"), reporter) as engine:
            request = Request(prompt="Hi", sampling=Sampling(temperature=0, max_tokens=4))
            return engine.submit(request).result().text, " ".join(said)

    text, said = answer(copy_adapter(tiny_adapter, tmp_path / "a", future_trick=3, enable_lora=None))
    assert text == answer(tiny_adapter)[0] and "ignored: future_trick." in said


def test_planning_imports_no_library_even_without_their_source(tiny_base, tiny_adapter, tmp_path):
    base = copy_base(tiny_base, tmp_path / "base")
    edit_json(base / "config.json", auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
    script = (
        "import json, sys; from llmctl import Settings; from llmctl.system import libraries\n"
        "from llmctl.planning.planner import make_plan\n"
        "libraries._source = lambda *_: ''\n"
        "plan = make_plan(Settings(adapters=(sys.argv[1],), model=sys.argv[2], device='cpu'))\n"
        "print(json.dumps([[p.code for p in plan.problems if p.severity == 'error'], list(sys.modules)]))"
    )
    errors, modules = json.loads(subprocess.check_output([sys.executable, "-c", script, tiny_adapter, base]))
    assert not errors and not {"torch", "transformers", "peft"} & set(modules)
