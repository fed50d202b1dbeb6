"""Requests with images in the fast runner's steps: chunks, crowds, drafts, preemption, and the tower's slices."""

import json
import shutil
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from llmctl import GenerationError
from llmctl.core.reporter import SILENT
from llmctl.runners.base import ImageRun
from llmctl.runners.fast.cpu.runner import CpuRunner
from llmctl.runners.tower.tower import Tower
from support.hf import assert_close, distributions, plain_config, scoring
from support.seeing import LATER, ONE, OTHER, SAMPLING, ask, check, opened, request
from support.tiny import reference_model
from support.towers import make_tower_base
from support.vision import AUTO, picture, turn

TEXT = [turn("Hi")]
LARGE = [turn(picture(5, (64, 64)), "What is this?")]
PATIENCE = 60  # Seconds. Only a failing test waits so long.


def record_works(engine):
    """Returns a list that gets the works of every step from now on."""
    runner = engine._stepper.runner
    works = []
    step = runner.step
    runner.step = lambda step_works: works.extend(step_works) or step(step_works)
    return works


def limit_steps(engine, tokens):
    engine._stepper.runner.step_tokens = engine._stepper.scheduler._step_tokens = tokens


@pytest.mark.parametrize("runner", ["fast", "gpu"])
@pytest.mark.parametrize(
    ("name", "is_causal"),
    [("qwen3-vl", True), ("qwen3.5", True), ("smolvlm", True), ("gemma4 small", True), ("gemma4 large", False)],
)
def test_a_causal_decoder_reads_an_image_in_chunks_and_any_other_whole(seeing, name, is_causal, runner):
    base, lora = seeing(name)
    with opened(base, lora, runner=runner) as engine:
        limit_steps(engine, 3)
        works = record_works(engine)
        streams = engine.submit_all([request(LATER), request(OTHER, model="base")])
        check(streams[0], LATER, base, lora)
        check(streams[1], OTHER, base)
        limit_steps(engine, 1)  # On a card, a step of one token would otherwise go through a graph.
        check(ask(engine, OTHER), OTHER, base, lora)
    assert (max(len(work.tokens) for work in works) <= 3) == is_causal
    assert any(len(work.tokens) == 1 and work.image_runs for work in works) == is_causal


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl", "qwen3.5", "gemma3", "gemma4 small", "smolvlm"])
def test_the_bits_are_the_same_alone_in_a_crowd_from_the_cache_and_with_drafts(seeing, name):
    base, lora = seeing(name)
    sampling = replace(SAMPLING, max_tokens=24, logit_bias=SAMPLING.logit_bias | {70: 100})  # It repeats itself.
    requests = [
        request(messages, model=model, sampling=sampling)
        for messages, model in [(LATER, "lora"), (ONE, "base"), (TEXT, "lora"), (ONE, "lora"), (OTHER, "lora")]
    ]
    with opened(base, lora, dtype="auto", draft=False) as engine:
        alone = [engine.submit(replace(each, cache_salt=str(n))).result() for n, each in enumerate(requests)]
    with opened(base, lora, dtype="auto") as engine:
        limit_steps(engine, 29)
        crowded = [stream.result() for stream in engine.submit_all(requests)]
        cached = [engine.submit(each).result() for each in requests]
    for results in (crowded, cached):
        assert [result.scores for result in results] == [result.scores for result in alone]
    assert cached[0].finish.usage.cached_tokens > 0
    assert any(result.finish.timing.accepted_tokens for result in crowded + cached)


@pytest.mark.parametrize("name", ["qwen3.5", "smolvlm"])
def test_a_clients_next_question_about_an_image_starts_from_a_block_inside_it(seeing, name):
    base, lora = seeing(name)
    first, second = ([turn(picture(5, (64, 64)), question)] for question in ("Who?", "A cat?"))
    with opened(base, lora) as engine:
        ask(engine, first, from_client=True).result()
        works = record_works(engine)
        answer = check(ask(engine, second, from_client=True), second, base, lora)
    span = works[0].images[0].span
    assert span.start < answer.finish.usage.cached_tokens < span.stop


def test_a_preempted_request_reads_its_images_again(seeing):
    base, lora = seeing("qwen3-vl")
    sampling = replace(SAMPLING, max_tokens=60)
    with opened(base, lora, draft=False) as engine:
        lengths = [len(engine.render(request(messages)).ids) for messages in (ONE, OTHER)]
        engine._stepper.runner.capacity = sum(lengths) + 40  # Both prompts fit, and both answers do not.
        works = record_works(engine)
        streams = engine.submit_all([request(ONE, sampling=sampling), request(OTHER, sampling=sampling)])
        check(streams[0], ONE, base, lora)
        check(streams[1], OTHER, base, lora)
    image_tokens = sum(len(run.embeddings) for work in works for run in work.image_runs)
    assert image_tokens == 3 * len(works[0].images[0].span)


class StalledTower:
    """Makes the encoding of images of at least `least_tokens` go on, slice after slice, until it is released."""

    def __init__(self, monkeypatch, least_tokens):
        self.begun = threading.Event()
        self.released = threading.Event()
        self.abandoned = threading.Event()
        encode = Tower.encode

        def stalled(tower, image, adapter):
            try:
                while len(image.span) >= least_tokens and not self.released.wait(0.001):
                    self.begun.set()
                    yield
            except GeneratorExit:
                self.abandoned.set()
                raise
            return (yield from encode(tower, image, adapter))

        monkeypatch.setattr(Tower, "encode", stalled)


def test_text_and_smaller_images_are_answered_while_an_image_is_encoded(seeing, monkeypatch):
    base, lora = seeing("qwen3-vl")
    tower = StalledTower(monkeypatch, least_tokens=64)
    with opened(base, lora) as engine:
        large = ask(engine, LARGE)
        assert tower.begun.wait(PATIENCE)
        assert ask(engine, TEXT).result().finish.usage.completion_tokens == 6
        check(ask(engine, ONE), ONE, base, lora)
        tower.released.set()
        check(large, LARGE, base, lora)


def test_an_encoding_ends_when_the_last_request_for_it_is_cancelled(seeing, monkeypatch):
    base, lora = seeing("qwen3-vl")
    tower = StalledTower(monkeypatch, least_tokens=64)
    with opened(base, lora) as engine:
        first, second = engine.submit_all([request(LARGE, cache_salt=salt) for salt in "ab"])
        assert tower.begun.wait(PATIENCE)
        first.cancel()
        assert first.result().finish.reason == "cancelled"
        ask(engine, TEXT).result()
        assert not tower.abandoned.is_set()
        second.cancel()
        assert tower.abandoned.wait(PATIENCE) and second.result().finish.reason == "cancelled"
        tower.released.set()
        check(ask(engine, LARGE), LARGE, base, lora)


def test_an_image_that_runs_out_of_memory_fails_alone(seeing, monkeypatch):
    base, lora = seeing("qwen3-vl")
    encode = Tower.encode

    def only_small(tower, image, adapter):
        yield
        if len(image.span) >= 64:
            raise torch.OutOfMemoryError
        return (yield from encode(tower, image, adapter))

    monkeypatch.setattr(Tower, "encode", only_small)
    with opened(base, lora) as engine:
        large, small = engine.submit_all([request(LARGE), request(ONE)])
        check(small, ONE, base, lora)
        with pytest.raises(GenerationError) as raised:
            large.result()
    assert raised.value.code == "out_of_memory"


def test_qwen2_5_vl_runs_from_the_config_that_it_was_published_with(seeing, tmp_path):
    """That has the language model's fields at its top level, and calls its kind of RoPE "mrope"."""
    base, lora = seeing("qwen2.5-vl")
    flat = shutil.copytree(base, tmp_path / "flat")
    config = json.loads((flat / "config.json").read_bytes())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    old_rope = {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    (flat / "config.json").write_text(json.dumps(text | old_rope | config), encoding="utf-8")
    with opened(flat, lora) as engine:
        check(ask(engine, LATER), LATER, flat, lora)


@pytest.mark.parametrize("name", ["mistral3", "gemma4 unified"])
def test_decoders_whose_processors_need_torchvision_take_features_as_transformers_does(tmp_path, name):
    base = make_tower_base(tmp_path, name)
    model = reference_model(base, auto=AUTO)
    model.config.image_token_id = 5
    ids = torch.tensor([[7, 8, *[5] * 10, 9, 10]])
    features = torch.randn(10, 64)
    types = {"mm_token_type_ids": (ids == 5).long()} if name == "gemma4 unified" else {}
    with torch.no_grad():
        encoded = {"image": BaseModelOutputWithPooling(pooler_output=[features])}
        expected = model(ids, mm_encoder_outputs=encoded, **types).logits[0].log_softmax(-1)
    runner = CpuRunner(plain_config(base), SILENT)
    work = replace(scoring(runner, 0, ids[0].tolist()), image_runs=[ImageRun(2, features.numpy())])
    assert_close(distributions(runner.step([work])[0]), expected)


def test_text_alone_imports_neither_torch_nor_the_tower(seeing):
    base, _ = seeing("qwen3-vl")
    script = (
        "import sys; from llmctl import Request, Sampling, Settings, open_engine\n"
        "with open_engine(Settings(model=sys.argv[1], device='cpu')) as engine:\n"
        "    engine.submit(Request(prompt='Hi', sampling=Sampling(max_tokens=2))).result()\n"
        "print(*sys.modules)"
    )
    for _ in range(2):  # The first start fills the caches.
        done = subprocess.run([sys.executable, "-c", script, base], capture_output=True, encoding="utf-8", check=True)
    assert not {"torch", "transformers", "PIL", "llmctl.runners.tower"} & set(done.stdout.split())
