"""Towers that were trained beside a LoRA, and images as each trainer opened and sized them."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image as Pillow
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import load_file, save_file

from llmctl import Request, Sampling
from llmctl.adapters.read import read_adapter
from llmctl.adapters.trainers import unsloth
from llmctl.core.training import Resize
from llmctl.prompts.resizing import resized
from llmctl.remote.cluster.artifacts import Artifacts
from support.cli import invoke
from support.folders import WEIGHTS, codes, copy_adapter, only_error, open_exact, plan_for, settings_for, write_json
from support.tiny import make_adapter, reference_model
from support.vision import AUTO, as_openai, data_url, picture, processor_of, reference_scores, turn

QUESTION = [turn(picture(1), "What is this?")]
SAMPLING = Sampling(max_tokens=3, temperature=0, logit_bias=dict.fromkeys([2, *range(259, 267)], -100))
UNSLOTH = {"auto_mapping": {"unsloth_fixed": True}}


def assert_answers_as(model, base, engine, name=None, sent=None, seen=QUESTION):
    request = Request(messages=sent or as_openai(seen), model=name, logprobs=0, sampling=SAMPLING)
    scores = engine.submit(request).result().scores
    expected = reference_scores(model, processor_of(base), seen, [score.id for score in scores])[1]
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=5e-4)


def train_tower(folder, base, file="vit.safetensors", seed=0):
    """Saves a LoRA on the language model, and the whole tower and projector beside it. Returns the trained model."""
    make_adapter(folder, base, auto=AUTO, target_modules=r".*language_model.*\.(q_proj|down_proj)")
    model = reference_model(base, folder, auto=AUTO)
    torch.manual_seed(seed)
    tower = {
        name: weight.data.add_(0.05 * torch.randn_like(weight))
        for name, weight in model.named_parameters()
        if "language_model" not in name and "lm_head" not in name
    }
    (save_file if file.endswith("safetensors") else torch.save)(tower, folder / file)
    return model


@pytest.mark.parametrize(("name", "file"), [("qwen3.5", "vit.safetensors"), ("gemma3", "non_lora_trainables.bin")])
def test_each_checkpoint_sees_with_its_own_tower(seeing, tmp_path, name, file):
    base = seeing(name)[0]
    models = {step: train_tower(tmp_path / step, base, file, seed) for seed, step in enumerate(["one", "two"])}
    plan = plan_for(tmp_path / "one", tmp_path / "two")
    assert plan.runner == "fast" and plan.adapters[0].digest != plan.adapters[1].digest
    with open_exact(tmp_path / "one", tmp_path / "two") as engine:
        for step, model in (models | {"base": reference_model(base, auto=AUTO)}).items():
            assert_answers_as(model, base, engine, step)


def test_a_trained_tower_is_merged_and_sent_to_workers(seeing, tmp_path):
    base, run = seeing("qwen3.5")[0], tmp_path / "run"
    model = train_tower(run, base)
    done = invoke("merge", "-a", run, "-o", tmp_path / "merged")
    assert done.returncode == 0, done.stderr
    merged, unmerged = (
        reference_scores(each, processor_of(base), QUESTION, [70, 80])[1]
        for each in (reference_model(tmp_path / "merged", auto=AUTO), model)
    )
    assert merged == pytest.approx(unmerged, abs=1e-3)
    sent = Artifacts.pack(plan_for(run), settings_for(run)).unpack(tmp_path / "worker")
    assert plan_for(*sent.adapters).adapters[0].digest == plan_for(run).adapters[0].digest


def test_a_tower_that_a_copy_left_behind_is_missed(lora, tmp_path):
    run = shutil.copytree(lora, tmp_path / "run")
    write_json(run / "args.json", {"tuner_type": "lora_llm"})
    assert only_error(plan_for(run)).code == "missing_weights_file"


@pytest.mark.parametrize(
    ("file", "key", "is_refused"),
    [
        ("projector.safetensors", "model.multi_modal_projector.linear.weight", True),
        ("extra.pt", "base_model.model.model.norm.weight", True),
        ("model-00001-of-00002.safetensors", "model.norm.weight", False),
        ("earlier_try.safetensors", "base_model.model.lm_head.lora_A.weight", False),
        ("value_head.safetensors", "v_head.summary.weight", False),
        ("cached_rows.pt", "input_ids", False),
    ],
)
def test_other_files_of_weights_are_refused_by_name(tiny_adapter, tmp_path, file, key, is_refused):
    run = shutil.copytree(tiny_adapter, tmp_path / "run")
    (save_file if file.endswith("safetensors") else torch.save)({key: torch.ones(2)}, run / file)
    problems = read_adapter("run", run).problems
    assert [(each.code, file in each.message) for each in problems] == [("unknown_weights_file", True)] * is_refused


def test_llavas_projector_is_named_on_a_base_that_reads_only_text(tiny_adapter, tmp_path):
    run = shutil.copytree(tiny_adapter, tmp_path / "run")
    torch.save({"base_model.model.model.mm_projector.0.weight": torch.ones(2, 2)}, run / "non_lora_trainables.bin")
    assert codes(plan_for(run), "warning") == ["vision_dropped"]


def test_a_tower_lora_from_a_mac(seeing, tmp_path):
    base, lora = seeing("qwen3-vl")
    tensors = {}
    for key, tensor in load_file(lora / WEIGHTS).items():
        name = key.removeprefix("base_model.model.").replace("model.visual", "vision_tower")
        name = name.replace("model.language_model", "language_model.model")
        name = name.replace("lora_A.weight", "lora_a").replace("lora_B.weight", "lora_b")
        tensors[name] = np.ascontiguousarray(tensor.numpy().T)
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "lora_parameters": {"rank": 4, "scale": 2.0}}
    write_json(tmp_path / "adapter_config.json", config)
    save_arrays(tensors, tmp_path / "adapters.safetensors")
    with open_exact(tmp_path) as engine:
        assert_answers_as(reference_model(base, lora, auto=AUTO), base, engine)


def test_unsloths_images_are_shrunk_with_no_flag(seeing, tmp_path):
    base, lora = seeing("qwen3-vl")
    photo = picture(size=(1030, 301))
    seen = [turn(photo.resize((512, 150), Pillow.Resampling.LANCZOS), "What?")]
    with open_exact(copy_adapter(lora, tmp_path, **UNSLOTH)) as engine:
        sent = as_openai([turn(photo, "What?")])
        assert_answers_as(reference_model(base, lora, auto=AUTO), base, engine, sent=sent, seen=seen)


@pytest.mark.parametrize(
    ("kind", "image_size", "is_mac", "given", "expected"),
    [
        ("qwen3_5", None, False, (4032, 3024), (512, 384)),
        ("qwen3_5", None, False, (2480, 3508), (512, 724)),
        ("qwen3_5", None, False, (500, 3000), (500, 3000)),
        ("qwen3_5", None, True, (500, 3000), (85, 512)),
        ("mistral3", 1540, False, (1920, 1080), (1540, 866)),
        ("internvl", [448, 448], False, (100, 50), (448, 448)),
        ("gemma3", 896, False, (1920, 1080), (1920, 1080)),
        ("gemma3", 896, True, (1920, 1080), (896, 504)),
        ("gemma4", None, True, (1920, 1080), (1920, 1080)),
    ],
)
def test_the_sizes_that_unsloths_collators_give(kind, image_size, is_mac, given, expected):
    resize = unsloth.default_resize({"model_type": kind, "vision_config": {"image_size": image_size}}, is_mac=is_mac)
    assert resized(Pillow.new("L", given), resize).size == expected


def test_any_side_can_set_the_size():
    sizes = [resized(picture(size=(40, 20)), Resize(max_side=10, side=side)).size for side in ("height", "shorter")]
    assert sizes == [(20, 10), (20, 10)]


FACTORY = "stage: sft\ntemplate: qwen3_vl_nothink"


@pytest.mark.parametrize(
    ("config", "ignores_exif", "drops_alpha"),
    [
        (FACTORY, True, True),
        ("tuner_type: lora\ntemplate: qwen3_vl", True, True),
        ("base_model: x\nsequence_len: 9", False, True),
        (None, False, False),
    ],
)
def test_how_each_trainer_opened_images(seeing, tmp_path, config, ignores_exif, drops_alpha):
    (file := tmp_path / "train.yaml").write_text(config or "", encoding="utf-8")
    plan = plan_for(seeing("qwen3-vl")[1], trained_with=(str(file),) if config else ())
    resize = plan.models[plan.adapters[0].name].prompt.images.resize
    assert (resize.ignores_exif, resize.drops_alpha) == (ignores_exif, drops_alpha)


def test_the_model_sees_an_image_as_its_trainer_opened_it(seeing, tmp_path):
    base, lora = seeing("qwen3-vl")
    stored = picture(size=(48, 32)).convert("RGBA")
    stored.paste((200, 0, 0, 0), (0, 0, 24, 32))
    exif = Pillow.Exif()
    exif[0x112] = 6  # A viewer turns it by a right angle.
    sent = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(stored, exif=exif)}}]}]
    (tmp_path / "train.yaml").write_text(FACTORY, encoding="utf-8")
    with open_exact(lora, trained_with=(str(tmp_path / "train.yaml"),)) as engine:
        model = reference_model(base, lora, auto=AUTO)
        assert_answers_as(model, base, engine, sent=sent, seen=[turn(stored.convert("RGB"))])
