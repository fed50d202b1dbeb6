"""Each broken folder gets one named cause, before the base is touched."""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from llmctl import loader
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.files.tensors import open_tensors
from llmctl.planning import planner
from support.folders import (
    Q_PROJ,
    WEIGHTS,
    codes,
    copy_adapter,
    copy_base,
    edit_json,
    only_error,
    plan_for,
    renamed,
    write_json,
)
from support.tiny import make_base

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
LINEARS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
A, B = f"{Q_PROJ}.lora_A.weight", f"{Q_PROJ}.lora_B.weight"


@pytest.fixture
def folder(tiny_adapter):
    """Its base is on the Hub and out of reach, so a fault must show without it."""
    return copy_adapter(tiny_adapter, Path("lora"), base_model_name_or_path="Qwen/Qwen3-8B")


@pytest.mark.parametrize(
    "file, damage, code",
    [
        (WEIGHTS, lambda data: POINTER, "lfs_pointer"),
        ("adapter_config.json", lambda data: POINTER, "lfs_pointer"),
        (WEIGHTS, lambda data: b"", "empty_file"),
        (WEIGHTS, lambda data: data[:-10], "truncated"),
        (WEIGHTS, lambda data: data[:100], "truncated"),
        (WEIGHTS, lambda data: b"<!DOCTYPE html><html>Not found</html>", "damaged"),
        (WEIGHTS, lambda data: data.replace(b"[4,64]", b"[4,65]"), "damaged"),
        ("adapter_config.json", lambda data: data[:-10], "bad_config"),
        ("adapter_config.json", lambda data: b"[]", "bad_config"),
        ("adapter_config.json", lambda data: b"{}", "bad_config"),
        ("adapter_config.json", lambda data: b'{"config": {}, "model_name": "x", "model_class": "Y"}', "other_library"),
    ],
)
def test_damaged_files(folder, file, damage, code):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    plan = plan_for(folder)
    assert only_error(plan).code == code and only_error(plan).fix
    with pytest.raises(LlmctlError) as raised:
        loader.load(plan)
    assert raised.value.code == code


def with_value(value, dtype):
    def plant(tensors):
        tensors = {key: array.astype(dtype) for key, array in tensors.items()}
        tensors[B][3, 1] = value
        return tensors

    return plant


@pytest.mark.parametrize(
    "change, code, named",
    [
        (lambda t: {}, "empty_weights", "empty"),
        (lambda t: t | {A: np.zeros(0, "f4")}, "ungathered", "q_proj.lora_A"),
        (lambda t: t | {A: t[A].reshape(-1)}, "ungathered", "ZeRO-3"),
        (with_value(np.nan, np.float32), "not_finite", "q_proj.lora_B"),
        (with_value(-np.inf, np.float16), "not_finite", "q_proj.lora_B"),
        (with_value(np.nan, ml_dtypes.bfloat16), "not_finite", "q_proj.lora_B"),
        (lambda t: {k: v for k, v in t.items() if k != B}, "missing_tensor", "q_proj.lora_B"),
        (lambda t: t | {"base_model.model.qa_outputs.weight": t[A]}, "classifier", "classify"),
        (lambda t: t | {A.replace("lora_A", "lora_A.other"): t[A]}, "duplicate_tensor", "several adapters"),
    ],
)
def test_bad_tensors(folder, change, code, named):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)
    error = only_error(plan_for(folder))
    assert error.code == code and named in error.message


@pytest.mark.parametrize(
    "changes, code, named",
    [
        ({"modules_to_save": ["lm_head"]}, "missing_tensor", "lm_head.weight"),
        ({"use_dora": True}, "missing_tensor", "lora_magnitude_vector"),
        ({"r": 8}, "rank_mismatch", "rank 4"),
        ({"target_modules": ["q_proj"]}, "untargeted_tensor", "down_proj"),
        ({"layers_to_transform": [0], "target_modules": LINEARS}, "untargeted_tensor", "layers.1"),
        ({"init_lora_weights": "corda"}, "needs_conversion", "corda"),
        ({"peft_type": "MAGIC"}, "bad_config", "MAGIC"),
        ({"peft_type": ""}, "bad_config", "no method"),
        ({"r": 0}, "bad_config", "r in"),
        ({"lora_alpha": "16"}, "bad_config", "lora_alpha"),
        ({"target_modules": "("}, "bad_config", "target_modules"),
        ({"target_parameters": True}, "bad_config", "target_parameters"),
        ({"rank_pattern": {"q_proj": None}}, "bad_config", "rank_pattern"),
    ],
)
def test_configs_that_do_not_fit_their_tensors(folder, changes, code, named):
    edit_json(folder / "adapter_config.json", **changes)
    error = only_error(plan_for(folder))
    assert error.code == code and named in error.message


def test_an_untrained_adapter_is_a_warning(tiny_adapter):
    folder = copy_adapter(tiny_adapter, Path("lora"), lambda t: {k: v * ("lora_B" not in k) for k, v in t.items()})
    assert codes(plan_for(folder)) == codes(plan_for(folder), "warning") == ["untrained"]


def test_an_empty_pickle_points_to_a_checkpoint_with_weights(folder, tiny_adapter):
    (folder / WEIGHTS).unlink()
    torch.save({}, folder / "adapter_model.bin")
    copy_adapter(tiny_adapter, folder / "checkpoint-5")
    copy_adapter(tiny_adapter, folder / "checkpoint-6", lambda t: {})
    error = only_error(plan_for(folder))
    assert error.code == "empty_weights" and "checkpoint-5" in error.fix


class MakesAFolder:
    def __reduce__(self):
        import os

        return os.mkdir, ("ran",)


def test_pickles(folder, tiny_adapter):
    clean = load_file(folder / WEIGHTS)
    pickle = folder / "adapter_model.bin"
    torch.save({key: torch.from_numpy(2 * value).bfloat16() for key, value in clean.items()}, pickle)
    assert np.array_equal(plan_for(folder).adapters[0].tensors[A].read(), clean[A])  # safetensors wins.
    (folder / WEIGHTS).unlink()
    assert np.array_equal(plan_for(folder).adapters[0].tensors[A].read(), (2 * clean[A]).astype(ml_dtypes.bfloat16))
    pickle.write_bytes(pickle.read_bytes()[:-50])
    assert only_error(plan_for(folder)).code == "truncated"
    torch.save({A: MakesAFolder()}, pickle)
    assert only_error(plan_for(folder)).code == "unsafe_pickle" and not Path("ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_a_windows_editor_is_ordinary(tiny_adapter, encoding):
    file = copy_adapter(tiny_adapter, Path("lora")) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()), indent=2), encoding=encoding, newline="\r\n")
    plan = plan_for("lora")
    assert not plan.problems and plan.adapters[0].digest == plan_for(tiny_adapter).adapters[0].digest


def test_settings_of_other_peft_versions(tiny_adapter):
    plan = plan_for(copy_adapter(tiny_adapter, Path("a"), enable_lora=None, merge_weights=False, future_trick=3))
    (warning,) = plan.problems
    assert warning.message.endswith("ignored: future_trick.")
    assert plan.adapters[0].config == plan_for(tiny_adapter).adapters[0].config


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"hidden_size": 32}, r"\b64\b.*\b32\b"),
        ({"num_hidden_layers": 1}, "2 layers.* 1"),
        ({"num_hidden_layers": 3}, "2 layers.* 3"),
        ({"num_key_value_heads": 4}, "k_proj.* 32 x 64.* 64 x 64"),
        ({"model_type": "phi3"}, "Unsloth"),
    ],
)
def test_the_wrong_base(tiny_base, tiny_adapter, changes, cause):
    folder = copy_adapter(tiny_adapter, Path("lora"), target_modules=LINEARS)
    error = only_error(plan_for(folder, model=copy_base(tiny_base, Path("base"), **changes)))
    assert error.code == "wrong_base" and re.search(cause, error.message)


def test_another_base_of_the_same_shape_is_a_warning(tiny_base, tiny_adapter):
    assert codes(plan_for(tiny_adapter, model=make_base(Path("base-instruct"), seed=1)), "warning") == ["other_base"]
    assert not plan_for(tiny_adapter, model=tiny_base).problems


def test_a_targeted_module_without_tensors(tiny_adapter):
    folder = copy_adapter(tiny_adapter, Path("a"), lambda t: {k: v for k, v in t.items() if k not in (A, B)})
    error = only_error(plan_for(folder))
    assert error.code == "missing_tensor" and "layers.0.self_attn.q_proj" in error.message


def test_a_module_that_the_base_lacks(tiny_adapter):
    folder = copy_adapter(tiny_adapter, Path("a"), renamed(lambda k: k.replace("q_proj", "wq")), target_modules=None)
    assert "has no model.layers.0.self_attn.wq" in only_error(plan_for(folder)).message


def test_merged_weights_are_never_the_base_of_their_own_adapter(tiny_base, tiny_adapter):
    folder = copy_adapter(tiny_adapter, copy_base(tiny_base, Path("epoch_0")))
    assert plan_for(folder).base.folder == tiny_base
    assert only_error(plan_for(folder, model=folder)).code == "merged_base"
    assert only_error(plan_for(folder, model=copy_base(tiny_base, Path("merged")))).code == "merged_base"
    assert not plan_for(model=folder).adapters


@pytest.mark.parametrize(
    "changes, code",
    [
        ({"model_type": "bert"}, "not_causal"),
        ({"is_encoder_decoder": True}, "not_causal"),
        ({"quantization": {"group_size": 32, "bits": 4, "mode": "mxfp4"}}, "mlx_base"),
        ({"model_type": "olmo2", "quantization": {"group_size": 64, "bits": 4}}, "mlx_base"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "x.Y"}}, "remote_code"),
    ],
)
def test_bases_that_cannot_run(tiny_base, changes, code):
    assert only_error(plan_for(model=copy_base(tiny_base, Path("base"), **changes))).code == code


def test_incomplete_bases(tiny_base):
    base = copy_base(tiny_base, Path("base"), auto_map={"AutoConfig": "x.Y"})
    assert not plan_for(model=base).problems  # transformers has a class of its own for it.
    (base / "model.safetensors").write_bytes(POINTER)
    assert only_error(plan_for(model=base)).code == "lfs_pointer"
    (base / "model.safetensors").rename(base / "one.safetensors")
    write_json(base / "model.safetensors.index.json", {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})
    assert "lacks two.safetensors" in only_error(plan_for(model=base)).message
    (base / "config.json").unlink()
    assert only_error(plan_for(model=base)).code == "not_a_model"


def test_a_file_that_is_rewritten_while_loading_is_noticed(folder):
    tensors = open_tensors(folder / WEIGHTS)
    save_file({A: np.ones((4, 64), "f4")}, folder / WEIGHTS)
    with pytest.raises(LlmctlError) as raised:
        tensors[A].read()
    assert raised.value.code == "file_changed"


def test_a_save_that_begins_in_the_middle_of_a_read_is_noticed(folder, monkeypatch):
    tensor, empty = open_tensors(folder / WEIGHTS)[A], np.empty
    monkeypatch.setattr(np, "empty", lambda *args: ((folder / WEIGHTS).write_bytes(b""), empty(*args))[1])
    with pytest.raises(LlmctlError) as raised:
        tensor.read()
    assert raised.value.code == "file_changed"


@pytest.mark.parametrize("shape", ["[0, false]", "[0.0]", f"[0, {2**70}]", str([0] * 100), "[" * 5000], ids=len)
def test_an_absurd_shape_is_damage(folder, shape):
    header = f'{{"a": {{"dtype": "U8", "data_offsets": [0, 0], "shape": {shape}}}}}'.encode()
    (folder / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(LlmctlError) as raised:
        open_tensors(folder / WEIGHTS)
    assert raised.value.code == "damaged"


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "{a: " * 600,
        "#" * (limits.SETTINGS_FILE_BYTES + 1),
        "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)),
        "a: &a [*a]",
    ],
    ids=len,
)
def test_a_side_file_that_is_too_much_for_its_reader_is_passed_over(tiny_adapter, text):
    folder = copy_adapter(tiny_adapter, Path("lora"))
    (folder / "torchtune_config.yaml").write_text(text, encoding="utf-8")
    assert codes(plan_for(folder)) == ["bad_side_file"]


def test_an_adapter_loaded_later_gets_the_same_checks(tiny_base, tiny_adapter):
    plan = plan_for(model=tiny_base)
    late = planner.plan_adapter(plan, "late", str(tiny_adapter))
    assert (late.adapters[0].name, late.models["late"].prompt.tokenizer) == ("late", tiny_base)
    broken = copy_adapter(tiny_adapter, Path("nan"), with_value(np.nan, "f4"))
    narrow = plan_for(model=copy_base(tiny_base, Path("narrow"), hidden_size=32))
    for running, path, code in (plan, broken, "not_finite"), (narrow, tiny_adapter, "wrong_base"):
        with pytest.raises(LlmctlError) as raised:
            planner.plan_adapter(running, "late", path)
        assert raised.value.code == code
