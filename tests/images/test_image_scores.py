"""Answers about images, held to transformers + peft."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from llmctl import GenerationError, LlmctlError, RequestError, Sampling
from llmctl.core import limits
from llmctl.runners.features import ImageCache
from llmctl.runners.tower.tower import Tower
from support.errors import raises_code
from support.seeing import LATER, ONE, OTHER, RUNNERS, ask, check, opened
from support.tiny import make_adapter, reference_model
from support.vision import AUTO, SEEING, make_seeing_adapter, picture, turn


@pytest.fixture
def towers(monkeypatch):
    """One entry for each time that a vision tower runs."""
    runs = []
    put = ImageCache.put
    monkeypatch.setattr(ImageCache, "put", lambda *args: runs.append(1) or put(*args))
    return runs


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", SEEING)
def test_each_family_scores_as_peft_does(seeing, name, runner, towers):
    base, lora = seeing(name)
    with opened(base, lora, runner=runner) as engine:
        first = check(ask(engine, ONE), ONE, base, lora)
        assert len(towers) == 1
        check(ask(engine, LATER), LATER, base, lora)
        assert len(towers) == 3  # The first turn's image is not encoded again.
        # The same ids, and another image. They run together with the base's answer, and with text.
        streams = [ask(engine, OTHER), ask(engine, ONE, model="base"), ask(engine, ONE), ask(engine, [turn("Hi")])]
        other = check(streams[0], OTHER, base, lora)
        check(streams[1], ONE, base)
        assert check(streams[2], ONE, base, lora).text == first.text
        assert other.finish.usage.cached_tokens < 70 and other.scores != first.scores
        assert streams[3].result().finish.usage.completion_tokens == 6
        check(ask(engine, LATER, reference="Two dogs."), LATER, base, lora)


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3.5", "gemma3"])
def test_steps_that_are_shorter_than_an_image_do_not_cut_it(seeing, name, monkeypatch):
    monkeypatch.setattr("llmctl.core.limits.HF_CPU_STEP_TOKENS", 7)
    base, lora = seeing(name)
    with opened(base, lora, runner="transformers", max_batch=2) as engine:
        streams = [ask(engine, LATER), ask(engine, OTHER), ask(engine, LATER)]
        for stream, messages in zip(streams, (LATER, OTHER, LATER), strict=True):
            check(stream, messages, base, lora)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_later_turn_starts_from_the_cache_past_its_image(seeing, runner):
    base, lora = seeing("qwen3-vl")
    with opened(base, lora, runner=runner) as engine:
        first = ask(engine, ONE).result()
        later = check(ask(engine, LATER), LATER, base, lora)
        assert later.finish.usage.cached_tokens >= first.finish.usage.prompt_tokens


@pytest.mark.parametrize("runner", ["fast", "transformers"])
def test_a_clients_blocks_do_not_cut_an_image(seeing, runner):
    base, lora = seeing("gemma3")  # An image's tokens see each other, so half of one would give other scores.
    with opened(base, lora, runner=runner) as engine:
        for padding in range(0, 16, 3):
            first, second = ([turn("x" * padding, picture(1), question)] for question in ("Who?", "A cat?"))
            ask(engine, first, from_client=True).result()
            answer = check(ask(engine, second, from_client=True), second, base, lora)
            assert answer.finish.usage.cached_tokens % 16 == 0


def test_a_sequence_that_starts_again_gets_all_of_its_images(seeing, monkeypatch):
    base, lora = seeing("qwen3-vl")

    def full(*_):
        raise MemoryError

    with opened(base, lora, runner="transformers") as engine:
        ask(engine, LATER).result()
        monkeypatch.setattr("llmctl.runners.hf.passes.PackedPasses.fork", full)
        check(ask(engine, LATER), LATER, base, lora)


@pytest.mark.parametrize("lora", [{"use_dora": True}, {"modules_to_save": ["merger"], "target_modules": ["q_proj"]}])
@pytest.mark.parametrize("runner", ["fast", "transformers"])
def test_dora_and_a_projector_that_was_trained_whole(seeing, tmp_path, lora, runner):
    base, _ = seeing("qwen2.5-vl")
    adapter = make_seeing_adapter(tmp_path / "lora", base, **lora)
    with opened(base, adapter, runner=runner) as engine:
        check(ask(engine, LATER), LATER, base, adapter)


@pytest.mark.parametrize("runner", ["fast", "transformers"])
def test_adapters_that_leave_the_tower_alone_share_its_work(seeing, tmp_path, towers, runner):
    base, _ = seeing("qwen2.5-vl")
    adapter = make_seeing_adapter(tmp_path / "lora", base, target_modules=["q_proj"])
    with opened(base, adapter, runner=runner) as engine:
        check(ask(engine, ONE), ONE, base, adapter)
        check(ask(engine, ONE, model="base"), ONE, base)
    assert len(towers) == 1


@pytest.mark.parametrize(
    ("name", "renames"),
    [
        ("qwen2.5-vl", {"model.model.visual": "model.visual", "model.language_model.": "model."}),
        (
            "gemma3",
            {
                "model.model.vision_tower": "model.vision_tower.vision_model",
                "model.language_model": "language_model.model",
            },
        ),
    ],
)
@pytest.mark.parametrize("runner", ["fast", "transformers"])
def test_an_adapter_with_older_module_names_keeps_its_tower(seeing, tmp_path, name, renames, runner):
    base, lora = seeing(name)
    old = shutil.copytree(lora, tmp_path / "old")
    tensors = load_file(old / "adapter_model.safetensors")
    for ours, theirs in renames.items():
        assert any(ours in key for key in tensors)
        tensors = {key.replace(ours, theirs): tensor for key, tensor in tensors.items()}
    save_file(tensors, old / "adapter_model.safetensors")
    config = json.loads((old / "adapter_config.json").read_bytes())
    config["target_modules"] = sorted({key.removeprefix("base_model.model.").split(".lora_")[0] for key in tensors})
    (old / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    with opened(base, old, runner=runner) as engine:
        check(ask(engine, ONE), ONE, base, lora)


@pytest.mark.parametrize("trainer", ["peft", "swift"])
@pytest.mark.parametrize("runner", ["gpu", "transformers"])  # The CPU's 4-bit kernels round their inputs.
def test_the_tower_is_quantised_if_training_quantised_it(seeing, tmp_path, trainer, runner):
    base, lora = seeing("qwen3-vl")
    adapter, plain = shutil.copytree(lora, tmp_path / "run"), reference_model(base, auto=AUTO)
    model = reference_model(base, lora, quant="nf4", auto=AUTO)
    if trainer == "swift":
        arguments = {"swift_version": "4", "template": "qwen3_vl", "template_backend": "jinja", "system": None}
        (adapter / "args.json").write_text(json.dumps(arguments), encoding="utf-8")
        for name, weight in plain.model.visual.named_parameters():
            module = model.base_model.model.model.visual.get_submodule(name.rpartition(".")[0])
            getattr(getattr(module, "base_layer", module), name.rpartition(".")[2]).data = weight.data
    with opened(base, adapter, quant="nf4", runner=runner) as engine:
        check(ask(engine, ONE), ONE, base, model=model)


def test_the_tower_loads_once_at_the_first_image_and_text_keeps_its_answers(seeing, monkeypatch):
    base, lora = seeing("qwen3.5")
    loads = []
    load = Tower.__init__
    monkeypatch.setattr(Tower, "__init__", lambda *args: loads.append(1) or load(*args))
    with opened(base, lora, runner="auto") as engine:
        before = ask(engine, [turn("Hi")]).result()
        assert engine.info.runner == "fast" and not loads
        with ThreadPoolExecutor(3) as pool:
            streams = list(pool.map(lambda _: ask(engine, ONE), range(3)))
        assert ask(engine, [turn("Hi")]).result().scores == before.scores
        for stream in streams:
            check(stream, ONE, base, lora)
        assert len(loads) == 1


def test_an_image_request_is_cancelled_and_its_adapter_replaced(seeing, tmp_path):
    base, lora = seeing("qwen3.5")
    newer = make_seeing_adapter(tmp_path / "newer", base, seed=5)
    with opened(base, lora) as engine:
        stream = ask(engine, ONE, sampling=Sampling(max_tokens=1500, ignore_eos=True))
        next(iter(stream))
        engine.load_adapter("lora", str(newer))
        stream.cancel()
        assert stream.result().finish.reason == "cancelled"
        check(ask(engine, ONE), ONE, base, newer)
        encoder = engine._stepper.encoder
        assert len(engine._stepper._adapters) == 1
        assert encoder._applied == encoder._adapters.keys() == engine._stepper._adapters


def test_a_tower_that_does_not_fit_fails_only_images_and_is_not_tried_for_each(seeing, monkeypatch):
    base, lora = seeing("qwen3.5")
    tries = []

    def too_large(*_):
        tries.append(1)
        raise MemoryError

    with opened(base, lora) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(Tower, "__init__", too_large)
            for _ in range(2):
                with pytest.raises(GenerationError) as raised:
                    ask(engine, ONE)
                assert raised.value.code == "out_of_memory"
        assert len(tries) == 1 and ask(engine, [turn("Hi")]).result().scores
        engine._tower_loader._next_try -= limits.IMAGE_RETRY_SECONDS  # As if that long had passed.
        check(ask(engine, ONE), ONE, base, lora)


def test_tensors_that_do_not_fit_the_tower_are_named(seeing, tmp_path):
    base, lora = seeing("qwen3-vl")
    broken = shutil.copytree(lora, tmp_path / "broken")
    tensors = load_file(broken / "adapter_model.safetensors")
    key = next(key for key in tensors if key.endswith("blocks.1.attn.qkv.lora_B.weight"))
    save_file(tensors | {key: tensors[key][:-1].clone()}, broken / "adapter_model.safetensors")
    for runner in ("auto", "fast"):
        with pytest.raises(LlmctlError, match=r"blocks\.1\.attn\.qkv"), opened(base, broken, runner=runner):
            pass
    with opened(base, lora) as engine:  # An adapter that joins a running engine.
        with pytest.raises(LlmctlError, match=r"blocks\.1\.attn\.qkv"):
            engine.load_adapter("broken", str(broken))
            ask(engine, ONE, model="broken")
        check(ask(engine, ONE), ONE, base, lora)


@pytest.mark.parametrize("runner", ["fast", "transformers"])
def test_an_adapter_of_the_text_half_answers_about_images(seeing, tmp_path, runner):
    base, _ = seeing("qwen3.5")
    adapter = make_adapter(tmp_path / "text", base, target_modules=["down_proj"])
    model = reference_model(base, auto=AUTO)
    model.model.language_model = reference_model(base, adapter).base_model.model.model
    with opened(base, adapter, runner=runner) as engine:
        check(ask(engine, ONE), ONE, base, model=model)


def test_what_cannot_be_shown_is_refused_by_name(seeing, tiny_base):
    with opened(tiny_base) as engine, raises_code("text_only", kind=RequestError):
        ask(engine, ONE)
    with opened(seeing("qwen3-vl")[0], max_seq=100) as engine:
        for messages, code, named in [
            ([turn(picture(), "<|image_pad|>")], "invalid_image", "image tokens"),
            ([turn(picture(), role="system"), turn("Hi")], "misplaced_image", "content[0]"),
            ([turn(picture(size=(900, 4)))], "invalid_image", "900 x 4"),
            ([turn(*[picture()] * 33)], "too_many_images", "32"),
            ([turn(*[picture()] * 8)], "context_length_exceeded", "100"),
        ]:
            with raises_code(code, named, kind=RequestError):
                ask(engine, messages)
