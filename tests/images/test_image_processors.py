"""llmctl's own image processors, held to those of transformers, and what --max-pixels makes of each."""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image as Pillow

from llmctl import GenerationError, Request, RequestError, Sampling
from llmctl.core import limits
from llmctl.files.images import Image, Size
from llmctl.prompts.messages import IMAGE
from llmctl.prompts.pixels.choose import choose_processor
from llmctl.prompts.pixels.stock import StockProcessor
from llmctl.prompts.processor import Processor
from llmctl.prompts.tokenizer import load_tokenizer
from support.cli import invoke
from support.folders import codes, open_exact, plan_for, write_json
from support.tiny import make_tokenizer
from support.vision import as_openai, encoded, picture, turn

TILES = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 64},
    "max_image_size": {"longest_edge": 16},
}
OLDER_QWEN = {"min_pixels": 900, "max_pixels": 20_000, "image_mean": [0.1, 0.5, 0.3], "resample": 2}
# By name: the tiny model, changes to its image processor's settings, and the trainer's options for the processor.
CASES = {
    "qwen2.5-vl": ("qwen2.5-vl", OLDER_QWEN, {}),
    "qwen3-vl": ("qwen3-vl", {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 16}, {}),
    "qwen3.5": ("qwen3.5", {}, {}),
    "gemma3": ("gemma3", {}, {}),
    "gemma3 with crops": ("gemma3", {"do_pan_and_scan": None}, {"do_pan_and_scan": True}),
    "gemma4": ("gemma4 small", {}, {}),
    "gemma4 normalised": ("gemma4 small", {"max_soft_tokens": 140, "do_normalize": True, "image_std": [1, 2, 3]}, {}),
    "smolvlm": ("tiles", TILES, {}),
    "smolvlm with part of a tile": ("tiles", TILES | {"size": {"longest_edge": 57}}, {}),
    "smolvlm unsplit": ("tiles", TILES | {"do_image_splitting": False}, {}),
}


@pytest.fixture
def spec_of(seeing, tmp_path):
    """Gives the PromptSpec of a tiny model whose processor's settings are changed."""

    def make(name, changes=None, options=None, **settings):
        is_tiling = name == "tiles"
        folder = shutil.copytree(seeing("gemma3" if is_tiling else name)[0], tmp_path / "base", dirs_exist_ok=True)
        saved = {} if is_tiling else json.loads((folder / "preprocessor_config.json").read_bytes())
        write_json(folder / "preprocessor_config.json", saved | (changes or {}))
        spec = plan_for(model=folder, **settings).models["base"].prompt
        images = replace(spec.images, resize=replace(spec.images.resize, options=options or {}))
        if not is_tiling:
            return replace(spec, images=images)
        write_json(folder / "processor_config.json", {"image_seq_len": 4})
        tokenizer = make_tokenizer("")
        tokenizer.add_tokens(["<image>", "<fake_token_around_image>"], special_tokens=True)
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        return replace(spec, tokenizer=tmp_path / "tokenizer", images=replace(images, model_type="idefics3"))

    return make


def sizes(count):
    """Yields sizes from 4 to 1,500 pixels a side, of every shape, with some squares and round numbers."""
    rng = random.Random(0)
    yield from [(16, 16), (64, 48), (512, 256), (256, 307), (256, 308), (1000, 5), (4, 800), (4, 801)]
    for _ in range(count):
        longest = rng.choice([40, 300, 1500])
        yield rng.randrange(4, longest), rng.randrange(4, rng.choice([40, longest]))


def processor_for(spec):
    return Processor(spec, load_tokenizer(spec.tokenizer), False)


def placed(spec, processor, image):
    return processor.place(load_tokenizer(spec.tokenizer).encode(processor.expand(IMAGE, [image]), False), [image])[0]


@pytest.mark.parametrize("case", CASES)
def test_tokens_and_pixels_equal_those_of_transformers(spec_of, case):
    spec = spec_of(*CASES[case])
    ours = choose_processor(spec, load_tokenizer(spec.tokenizer), False)
    theirs = StockProcessor(spec, False)
    assert not isinstance(ours, StockProcessor)
    assert (ours.placeholder, ours.token) == (theirs.placeholder, theirs.token)
    noise = picture(size=(1500, 1500))
    for size in sizes(60):
        photo = noise.crop((0, 0, *size))
        try:
            expected = theirs.process(photo)
        except ValueError:
            with pytest.raises(ValueError):
                ours.layout(Size(*size))
            continue
        processed = ours.process(photo)
        assert ours.layout(Size(*size)) == processed.layout == expected.layout, size
        inputs = processed.inputs()
        assert inputs.keys() == expected.inputs().keys()
        for name, value in expected.inputs().items():
            assert np.array_equal(inputs[name], value.numpy()), (size, name)


@pytest.mark.parametrize("changes", [{"do_resize": False}, {"image_processor_type": "GotOcr2ImageProcessor"}])
def test_settings_that_llmctl_does_not_know_go_to_transformers(spec_of, changes):
    spec = spec_of("gemma3", changes)
    assert isinstance(choose_processor(spec, load_tokenizer(spec.tokenizer), False), StockProcessor)


@pytest.fixture
def decoded(monkeypatch):
    """Lists each image whose pixels are decoded."""
    images = []
    decode = Image.decode
    monkeypatch.setattr(Image, "decode", lambda image, **how: images.append(image) or decode(image, **how))
    return images


@pytest.mark.parametrize("changes", [{}, {"do_pan_and_scan": True}], ids=["llmctl", "transformers"])
def test_an_image_is_processed_once_and_again_only_for_another_tower(spec_of, decoded, changes):
    spec = spec_of("gemma3", changes)
    processor = processor_for(spec)
    first, second = (placed(spec, processor, Image(encoded(picture()))) for _ in range(2))
    pixels = second.inputs()["pixel_values"]
    assert len(decoded) == 1
    assert np.array_equal(first.inputs()["pixel_values"], pixels) and len(decoded) == 2


def test_waiting_images_take_bounded_memory(spec_of, decoded, monkeypatch):
    monkeypatch.setattr(limits, "WAITING_IMAGE_BYTES", 10_000)  # Each takes 48 x 48 x 3.
    spec = spec_of("gemma3")
    processor = processor_for(spec)
    images = [Image(encoded(picture(seed))) for seed in range(4)]
    for each in [placed(spec, processor, image) for image in images]:
        each.inputs()
    assert decoded == images + images[2:]


def test_a_prompt_that_cannot_fit_decodes_nothing(seeing, decoded):
    with open_exact(seeing("qwen3.5")[1], max_seq=64) as engine, pytest.raises(RequestError) as raised:
        engine.submit(Request(messages=as_openai([turn(picture(size=(200, 200)), "What?")])))
    assert raised.value.code == "context_length_exceeded" and "--max-pixels" in raised.value.fix
    assert not decoded


def test_a_damaged_image_is_refused_before_it_is_queued(spec_of):
    spec = spec_of("qwen3.5")
    processor = processor_for(spec)
    for _ in range(2):
        with pytest.raises(RequestError) as raised:
            placed(spec, processor, Image(encoded(picture())[:300]))
        assert raised.value.subcode == "damaged_image"


def test_the_first_image_needs_neither_torch_nor_transformers(seeing, tmp_path):
    base = seeing("qwen3.5")[0]
    load_tokenizer(base)
    picture().save(tmp_path / "a.png")
    script = """
import sys, pathlib
from llmctl.core.request import Request
from llmctl.files.images import Image
from llmctl.planning.planner import make_plan
from llmctl.prompts.messages import image_part, read_chat
from llmctl.prompts.prompter import Prompter
from llmctl.settings.intent import LoadSettings
prompter = Prompter(make_plan(LoadSettings(model=sys.argv[1], device="cpu")).models["base"].prompt)
chat = read_chat(Request(messages=[{"role": "user", "content": [image_part(Image(path=pathlib.Path(sys.argv[2])))]}]))
print(*prompter.images(chat, prompter.render(chat))[0].inputs(), *sys.modules.keys() & {"torch", "transformers"})
"""
    done = subprocess.run([sys.executable, "-c", script, base, tmp_path / "a.png"], capture_output=True, text=True)
    assert done.stdout.split() == ["pixel_values", "image_grid_thw"], done.stderr


# --max-pixels


def replaced_tokens(spec, size):
    image = Image(encoded(Pillow.new("L", size)))
    token = load_tokenizer(spec.tokenizer).decode([placed(spec, processor := processor_for(spec), image).token])
    return processor.expand(IMAGE, [image]).count(token)


@pytest.mark.parametrize(
    ("name", "size", "max_pixels", "tokens"),
    [
        ("qwen3.5", (160, 160), None, 64),  # A token is 8 x 8 pixels.
        ("qwen3.5", (160, 160), 1024, 16),
        ("qwen3.5", (160, 160), 100_000, 400),
        ("qwen3.5", (1000, 8), 640, 10),
        ("qwen3.5", (160, 160), 1, 1),
        ("gemma3", (160, 160), 100, 36),
        ("gemma4 small", (600, 600), None, 64),  # A token is 12 x 12 pixels, and the budget is 70.
        ("gemma4 small", (600, 600), 50_000, 256),
        ("gemma4 small", (120, 120), 10**6, 121),  # A budget of 140 shows all of it.
        ("gemma4 small", (600, 600), 100, 64),
        ("tiles", (160, 120), None, 4 * (12 + 1)),  # A tile is 16 x 16 pixels, and takes 4 tokens.
        ("tiles", (160, 120), 1100, 4 * (4 + 1)),
        ("tiles", (160, 120), 300, 4),
        ("tiles", (160, 120), 10**6, 4 * (30 + 1)),
        ("tiles", (32, 24), 10**6, 4 * (12 + 1)),
    ],
)
def test_the_tokens_that_max_pixels_gives(spec_of, name, size, max_pixels, tokens):
    spec = spec_of(name, TILES if name == "tiles" else {}, max_pixels=max_pixels)
    assert replaced_tokens(spec, size) == tokens


def test_qwen_never_sees_more_than_max_pixels(spec_of):
    sizing = spec_of("qwen3.5").images.qwen_sizing
    rng = random.Random(0)
    for size in sizes(3000):
        limit = rng.randrange(64, rng.choice([500, 50_000]))
        strict = replace(sizing, min_pixels=min(400, limit), max_pixels=limit, is_strict=True)
        assert max(size) > 200 * min(size) or 0 < strict.size_for(Size(*size)).pixels <= limit, (size, limit)


def test_a_processor_with_one_size_gets_the_shrunk_picture(spec_of):
    photo = picture(size=(80, 40))
    spec = spec_of("gemma3", max_pixels=200)
    seen = placed(spec, processor_for(spec), Image(encoded(photo))).inputs()["pixel_values"]
    assert np.array_equal(seen, StockProcessor(spec, False).process(photo.resize((20, 10))).inputs()["pixel_values"])


def test_max_pixels_overrules_the_trainer_and_is_shown(seeing, tmp_path):
    lora = seeing("qwen3-vl")[1]
    config = tmp_path / "train.yaml"
    config.write_text("stage: sft\ntemplate: qwen3_vl_nothink\nimage_max_pixels: 1024", encoding="utf-8")
    request = Request(messages=as_openai([turn(picture(size=(96, 96)), "?")]), sampling=Sampling(max_tokens=1))
    tokens, digests = [], set()
    for max_pixels in (None, 96 * 96):
        with open_exact(lora, trained_with=(str(config),), max_pixels=max_pixels) as engine:
            tokens.append(engine.submit(request).result().finish.usage.prompt_tokens)
            digests.add(engine.info.model(None).images)
    assert tokens[1] - tokens[0] == 144 - 16 and len(digests) == 2
    report = json.loads(invoke("inspect-adapter", lora, "--max-pixels", "9216", "--json").stdout)
    assert report["images"]["max_pixels"] == 9216 and "9,216" in report["reasons"]["images"]


def test_max_pixels_is_named_as_unused_for_a_text_model(tiny_adapter):
    assert "max_pixels_unused" in codes(plan_for(tiny_adapter, max_pixels=1000), "note")


def test_a_lack_of_memory_advises_max_pixels(seeing, monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(Processor, "_tower_inputs", refuse)
    with open_exact(seeing("qwen3.5")[1]) as engine, pytest.raises(GenerationError) as raised:
        engine.submit(Request(messages=as_openai([turn(picture(), "What?")]))).result()
    assert raised.value.code == "out_of_memory" and "--max-pixels" in raised.value.fix
