"""A frozen head whose end-of-turn row equals other rows: the model writes any of them to end its turn."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llmctl.api.cache import clear_cache
from llmctl.api.open import open_engine
from llmctl.bases.untrained import tokens_with_same_row
from llmctl.core.request import Request, Sampling
from llmctl.files.tensors import Tensor, open_tensors
from support.folders import codes, copy_adapter, copy_base, plan_for, settings_for
from support.kinds import make_resized
from support.tiny import VOCAB, make_adapter, make_base

END, SAME_AS_END = 2, [0, 130]  # One lies beside it, and one far off.


def with_copies_of_end_row(table):
    table[SAME_AS_END] = table[END] * 1.001
    return table


def untrain(folder, name):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: with_copies_of_end_row(tensors[name])}, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def base(tiny_base):
    return untrain(copy_base(tiny_base, Path("base").absolute()), "lm_head.weight")


@pytest.mark.parametrize("runner", ["fast", "transformers"])
def test_an_answer_stops_at_a_token_with_the_same_row(base, tiny_adapter, runner):
    with open_engine(settings_for(tiny_adapter, model=base, runner=runner, dtype="fp32")) as engine:
        for token in SAME_AS_END:
            sampling = Sampling(max_tokens=4, temperature=0, logit_bias={token: 100})
            answer = engine.submit(Request(messages=[{"role": "user", "content": "Hi"}], sampling=sampling)).result()
            assert (answer.text, answer.finish.reason, answer.finish.usage.completion_tokens) == ("", "stop", 1)


def test_the_plan_names_the_fault(base, tiny_adapter):
    for plan in (plan_for(tiny_adapter, model=base), plan_for(model=base)):
        [problem] = [each for each in plan.problems if each.code != "other_base"]
        assert (problem.code, problem.severity) == ("untrained_turn_end", "warning")
        assert "<|im_end|>" in problem.message and "2 other tokens" in problem.message


@pytest.mark.parametrize(
    ("tied", "lora", "untrained"),
    [
        (False, {"modules_to_save": ["lm_head"]}, False),
        (False, {"target_modules": ["lm_head"]}, False),
        (False, {"modules_to_save": ["embed_tokens"]}, True),
        (True, {}, True),
        (True, {"modules_to_save": ["embed_tokens"]}, True),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, False),
        (True, {"trainable_token_indices": [END]}, False),
    ],
)
def test_only_training_the_head_mends_it(tied, lora, untrained):
    base = make_base(Path("base").absolute(), tie_word_embeddings=tied)
    untrain(base, "model.embed_tokens.weight" if tied else "lm_head.weight")
    assert ("untrained_turn_end" in codes(plan_for(make_adapter(Path("lora"), base, **lora)))) == untrained


def test_a_frozen_head_that_the_adapter_saved_after_resizing(tiny_base):
    resized = make_resized(Path("resized"), tiny_base, VOCAB + 5)
    assert "untrained_turn_end" not in codes(plan_for(resized))
    folder = copy_adapter(
        resized, Path("lora"), lambda t: {k: with_copies_of_end_row(v) if "lm_head" in k else v for k, v in t.items()}
    )
    assert set(SAME_AS_END) <= set(plan_for(folder).models["lora"].prompt.stop_ids)


def test_a_sound_head_costs_a_few_rows_and_another_is_scanned_once():
    table, read = np.random.default_rng(0).standard_normal((9000, 8), np.float32), []

    def read_rows(start, stop):
        read.append(len(table[start:stop]))
        return table[start:stop]

    head = Tensor(table.shape, table.dtype, None, read_rows)
    assert (tokens_with_same_row(50, head), sum(read) < 100) == ([], True)
    table[[5000, 8999]] = table[50]
    assert tokens_with_same_row(50, head) == [5000, 8999]
    read.clear()
    assert (tokens_with_same_row(50, head), sum(read) < 100) == ([5000, 8999], True)
    clear_cache()
    assert (tokens_with_same_row(50, head), sum(read) > len(table)) == ([5000, 8999], True)


def test_a_real_chat_model_tells_its_turn_end_from_other_tokens_but_not_a_spare_one(smol):
    head = open_tensors(smol / "model.safetensors")["model.embed_tokens.weight"]
    assert tokens_with_same_row(END, head) == []
    assert 9 in tokens_with_same_row(5, head)  # <gh_stars> and <issue_comment>, which its training never used.
