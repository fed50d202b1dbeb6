"""Adapters that cannot change their model. peft's own logits say which those are."""

from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from llmctl.adapters.effect import check_effect
from llmctl.adapters.read import read_adapter
from support.folders import IDS, Q_PROJ, codes, copy_adapter, plan_for, renamed
from support.kinds import KINDS, MERGEABLE
from support.tiny import make_adapter, reference_logprobs, reference_model

ON_V = {"target_modules": ["v_proj"], "task_type": "CAUSAL_LM"}
METHODS = MERGEABLE | {
    "loha": partial(peft.LoHaConfig, **ON_V),
    "lokr": partial(peft.LoKrConfig, **ON_V),
    "vera": partial(peft.VeraConfig, r=4, **ON_V),
    "oft": partial(peft.OFTConfig, **ON_V),
    "norms": partial(peft.LNTuningConfig, **ON_V | {"target_modules": ["input_layernorm"]}),
}


def changes_the_model(base, adapter):
    plain, adapted = (reference_logprobs(reference_model(base, folder), IDS) for folder in (None, adapter))
    return not np.allclose(plain, adapted, atol=1e-4)


def warning(folder):
    [problem] = plan_for(folder).problems
    assert problem.severity == "warning" and problem.code in ("untrained", "no_effect")
    return problem.message


@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_saved_before_training_is_told_from_a_trained_one(tiny_base, method):
    model = AutoModelForCausalLM.from_pretrained(str(tiny_base), dtype=torch.float32)
    peft.get_peft_model(model, METHODS[method]()).save_pretrained("fresh")
    assert not changes_the_model(tiny_base, "fresh")
    assert warning("fresh").startswith("fresh ")
    assert codes(plan_for(make_adapter(Path("trained"), tiny_base, METHODS[method]()))) == []


def zeroed(wanted):
    return lambda tensors: {key: value * (not wanted(key)) for key, value in tensors.items()}


def cancelling(tensors):
    """Two ranks, and the same two again with the opposite sign."""
    return {
        key: np.vstack([value[:2], value[:2]]) if "lora_A" in key else np.hstack([value[:, :2], -value[:, :2]])
        for key, value in tensors.items()
    }


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"tensors": zeroed(lambda key: "lora_A" in key)}, "lora_A is zero"),
        ({"tensors": cancelling}, "product"),
        ({"lora_alpha": 0}, "lora_alpha is 0"),
        ({"alpha_pattern": {".*_proj": 0}}, "alpha_pattern is 0"),
        (
            {"tensors": zeroed(lambda key: "mlp" in key), "alpha_pattern": {"self_attn.*": 0}},
            "lora_B is zero; its alpha_pattern is 0",
        ),
    ],
)
def test_the_reason_is_named(tiny_base, tiny_adapter, changes, named):
    folder = copy_adapter(tiny_adapter, Path("lora"), **changes)
    assert not changes_the_model(tiny_base, folder)
    assert named in warning(folder)


@pytest.mark.parametrize(
    "changes",
    [{"tensors": zeroed(lambda key: Q_PROJ not in key)}, {"lora_alpha": 0, "alpha_pattern": {"layers.1.*up_proj": 8}}],
)
def test_one_live_module_is_enough(tiny_base, tiny_adapter, changes):
    folder = copy_adapter(tiny_adapter, Path("lora"), **changes)
    assert changes_the_model(tiny_base, folder)
    assert codes(plan_for(folder)) == []


@pytest.mark.parametrize("kind", ["saved_head", "dora"])
def test_an_untrained_lora_beside_trained_tensors(tiny_base, kind):
    trained = make_adapter(Path("trained"), tiny_base, KINDS[kind]())
    folder = copy_adapter(trained, Path("lora"), zeroed(lambda key: "lora_B" in key))
    assert changes_the_model(tiny_base, folder)
    assert warning(folder).startswith("Apart from ")


@pytest.mark.parametrize("part", ["vision_tower", "visual", "audio_tower", "mtp"])
def test_layers_that_text_never_runs(tiny_adapter, part):
    folder = copy_adapter(tiny_adapter, Path("lora"), renamed(lambda key: key.replace("layers", f"{part}.layers")))
    [problem] = check_effect(read_adapter("lora", folder).adapter, lambda name: None)
    assert problem.code == "no_effect" and part in problem.message
