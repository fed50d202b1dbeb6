"""A model that overflows fp16, on both torch runners: it goes on in fp32, and answers as transformers + peft do."""

import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file

from llmctl import loader
from llmctl.core.errors import GenerationError, LlmctlError
from llmctl.core.events import TokenScore
from llmctl.core.request import Request, Sampling
from llmctl.runners.fast.gpu.runner import GpuRunner
from llmctl.runners.hf.runner import TransformersRunner
from support.folders import Listener, copy_adapter, copy_base, plan_for, reference_scores, scores
from support.gpu import TapeRecorder
from support.hf import assert_close, random_ids
from support.tiny import reference_logprobs, reference_model

LOUD_TOKEN = 7
SAFE = [token for token in random_ids(20) if token != LOUD_TOKEN]
OVERFLOWING = [*SAFE[:9], LOUD_TOKEN, *SAFE[9:]]


@pytest.fixture(scope="module")
def base(tiny_base, tmp_path_factory):
    """Every weight fits fp16, but one token's residual passes 65,504 in the first MLP, as Gemma 3's does."""
    folder = copy_base(tiny_base, tmp_path_factory.mktemp("overflow") / "base")
    weights = load_file(folder / "model.safetensors")
    embedding = weights["model.embed_tokens.weight"]
    embedding[:, 0] = 0
    embedding[LOUD_TOKEN] = 0
    embedding[LOUD_TOKEN, 0] = 60_000
    layer = "model.layers.0"
    weights[f"{layer}.post_attention_layernorm.weight"][0] = 1
    weights[f"{layer}.mlp.gate_proj.weight"][0, 0] = 1
    weights[f"{layer}.mlp.up_proj.weight"][0, 0] = 1
    weights[f"{layer}.mlp.down_proj.weight"][0, 0] = 500
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


class Machine:
    """Loads as on a card with no bf16, but on the CPU. `adjust` may change or refuse each runner's config."""

    def __init__(self, runner, base, adapter):
        self.runner = runner
        self.base = base
        self.adapter = adapter
        self.listener = Listener()
        self.opened = []
        self.adjust = lambda config: config

    def open(self, config, reporter):
        self.opened.append(config.precision.dtype)
        config = self.adjust(config)
        if self.runner == "fast":
            return GpuRunner(config, reporter, TapeRecorder)
        return TransformersRunner(config, reporter)

    def load(self, dtype="auto"):
        plan = plan_for(self.adapter, model=self.base, device="cpu", runner="transformers", dtype="fp16", quant="none")
        return loader.load(replace(plan, settings=replace(plan.settings, dtype=dtype)), self.listener)


@pytest.fixture(params=["fast", "transformers"])
def machine(request, base, tiny_adapter, tmp_path, monkeypatch):
    machine = Machine(request.param, base, copy_adapter(tiny_adapter, tmp_path / "lora"))
    monkeypatch.setattr("llmctl.runners.hf.runner.TransformersRunner", machine.open)
    return machine


def request(ids, tokens=8, **sampling):
    sampling = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True} | sampling
    return Request(prompt=ids, sampling=Sampling(**sampling), logprobs=0)


def answer(stream):
    return [event.id for event in stream if isinstance(event, TokenScore)]


def assert_greedy(machine, prompt, tokens):
    model = reference_model(machine.base, machine.adapter)
    assert tokens == reference_logprobs(model, prompt + tokens)[len(prompt) - 1 : -1].argmax(-1).tolist()


def assert_overflows(engine):
    with pytest.raises(GenerationError, match="--dtype"):
        engine.submit(request(OVERFLOWING)).result()


def test_the_request_that_overflows_and_those_beside_it_get_their_answers(machine):
    with machine.load() as engine:
        fingerprint = engine.info.fingerprint
        engine.submit(request(SAFE, tokens=1)).result()  # The prefix cache now holds keys in fp16.
        assert machine.opened == ["fp16"]
        machine.listener.said.clear()
        prompts = [SAFE[:5], OVERFLOWING, SAFE]
        streams = engine.submit_all([request(prompt) for prompt in prompts])
        for prompt, stream in zip(prompts, streams, strict=True):
            tokens = answer(stream)
            assert len(tokens) == 8
            assert_greedy(machine, prompt, tokens)
        assert_close(
            scores(engine, OVERFLOWING), reference_scores(reference_model(machine.base, machine.adapter), OVERFLOWING)
        )
        assert engine.info.fingerprint == fingerprint  # So a batch resumes, whether or not its next rows overflow.
    assert machine.opened == ["fp16", "fp32"]
    assert sum("--dtype fp32" in text for text in machine.listener.said) == 1


def test_an_overflow_in_the_middle_of_an_answer_changes_nothing_that_a_seed_draws(machine):
    """The bias has the model soon write the loud token, and the penalty has it write others afterwards."""
    sampled = request(SAFE, tokens=12, temperature=1, seed=3, logit_bias={LOUD_TOKEN: 6}, presence_penalty=2)
    with machine.load() as engine:
        across_the_reload = answer(engine.submit(sampled))
        assert machine.opened == ["fp16", "fp32"]
        assert LOUD_TOKEN in across_the_reload[:-3]
        assert answer(engine.submit(sampled)) == across_the_reload


def test_a_dtype_that_the_user_gave_is_kept(machine):
    with machine.load(dtype="fp16") as engine:
        assert_overflows(engine)
    assert machine.opened == ["fp16"]


def test_a_shorter_context_after_the_reload_is_kept_to(machine):
    during_the_reload = []

    def shorten(config):
        during_the_reload.append(engine.submit(request(SAFE, tokens=100)))
        return replace(config, context=32)

    with machine.load() as engine:
        machine.adjust = shorten
        fits, too_long = engine.submit_all([request(OVERFLOWING, tokens=100), request(SAFE * 2)])
        assert len(answer(fits)) == 32 - len(OVERFLOWING)
        assert len(answer(during_the_reload[0])) == 32 - len(SAFE)
        with pytest.raises(LlmctlError) as in_progress:
            too_long.result()
        with pytest.raises(LlmctlError) as later:
            engine.submit(request(SAFE * 2))
        assert in_progress.value.code == later.value.code == "context_length_exceeded"
        assert engine.info.context == 32


def refuse(*dtypes):
    def adjust(config):
        if config.precision.dtype in dtypes:
            raise LlmctlError("The model does not fit.", code="out_of_memory")
        return config

    return adjust


def test_if_the_wider_model_does_not_fit_the_other_requests_go_on_in_fp16(machine):
    machine.adjust = refuse("fp32")
    with machine.load() as engine:
        for _ in range(2):
            assert_overflows(engine)
            assert engine.submit(request(SAFE, tokens=1)).result().finish.reason == "length"
    assert machine.opened == ["fp16", "fp32", "fp16"]


def test_if_no_model_can_be_loaded_again_each_request_fails_with_the_cause(machine):
    with machine.load() as engine:
        machine.adjust = refuse("fp32", "fp16")
        for ids in (OVERFLOWING, SAFE):
            with pytest.raises(GenerationError, match="does not fit") as caught:
                engine.submit(request(ids)).result()
            assert caught.value.code == "not_finite"


def test_a_runner_whose_adapter_was_deleted_is_kept(machine):
    with machine.load() as engine:
        shutil.rmtree(machine.adapter)
        assert_overflows(engine)
        assert engine.submit(request(SAFE, tokens=1)).result().finish.reason == "length"
    assert machine.opened == ["fp16"]
