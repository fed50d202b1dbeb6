"""The budget against published shapes: what a plan promises, the runners' own tensors must leave room for.

The fast runner is loaded on torch's meta device, where its tensors are counted. transformers sizes its own models.
"""

from collections import Counter
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from transformers.integrations.accelerate import compute_module_sizes
from transformers.quantizers.auto import get_hf_quantizer

from llmctl.bases.base import Base
from llmctl.core import limits
from llmctl.core.precision import Precision
from llmctl.core.reporter import SILENT
from llmctl.core.request import Sampling
from llmctl.models.families import describe
from llmctl.models.shape import shape_of
from llmctl.plan import Plan
from llmctl.planning.placement import place
from llmctl.runners import budget, memory, sizes
from llmctl.runners.base import Draw, Work
from llmctl.runners.config import RunnerConfig
from llmctl.runners.device_sampler import DeviceSampler
from llmctl.runners.fast import checkpoint
from llmctl.runners.fast.gpu import attention, operations, weights
from llmctl.runners.fast.gpu.runner import GpuRunner
from llmctl.runners.hf import model as loading
from llmctl.runners.hf.device_map import spread_over_cards
from llmctl.settings import Settings
from llmctl.settings.intent import with_intent
from llmctl.system import hardware, libraries
from llmctl.system.hardware import Gpu
from support.meta_device import MetaCard
from support.published import CONFIGS, lora_for, weights_of

MIB = 1 << 20
NF4 = Precision(quant="nf4", double_quant=True, dtype="bf16")
NF4_PLAIN_SCALES = replace(NF4, double_quant=False)
FLOATS = Precision(dtype="bf16")
CARDS = [(6,), (8,), (12,), (16,), (24, 24)]  # In GiB.
DESKTOP_BYTES = 892 * MIB  # What other programs hold. It leaves 7,300 MiB of 8 GiB.


def expanding_matmul(x, codes, state, bias=None):
    """Takes the memory that bitsandbytes takes on a card, where it expands the matrix for more than four rows."""
    if len(x) <= 4:
        return x.new_empty(len(x), state.shape[0])
    scales = x.new_empty(2 * state.absmax.numel() * state.nested, dtype=torch.float32)
    result = torch.nn.functional.linear(x, x.new_empty(state.shape), bias)
    del scales
    return result


def fused_attention(queries, keys, values, mask, scale):
    """Takes the memory of SDPA's fused kernels. On the meta device torch would hold every score."""
    return queries.new_empty(*queries.shape[:-1], values.shape[-1])


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr("bitsandbytes.functional.name2qmap", {})  # It keeps a table on the last device that it used.
    monkeypatch.setattr(checkpoint, "open_weights", lambda base: weights_of(base.config))
    monkeypatch.setattr(weights, "matmul_4bit", expanding_matmul)
    for module in (attention, operations):
        monkeypatch.setattr(module, "scaled_dot_product_attention", fused_attention)
    return MetaCard()


def config_for(name, precision, use_dora=False, **fields):
    adapters = (lora_for(CONFIGS[name], use_dora=use_dora),)
    return RunnerConfig(
        base=Base(config=CONFIGS[name]), precision=precision, adapters=adapters, device="meta", **fields
    )


def weight_bytes(card, config):
    """Returns the bytes that the fast runner's weights hold once they are loaded."""
    before = card.held
    with card:
        loaded = weights.GpuWeights(replace(config, device="meta"), describe(config.base.config), SILENT)
        held = card.held - before
    del loaded
    return held


def load_within(card, monkeypatch, config, room):
    """Returns the fast runner on a card with `room` bytes for tensors, and the working memory of adding its adapter."""
    monkeypatch.setattr(memory, "usable_bytes", lambda device: room - card.held)
    runner = GpuRunner(config)
    return runner, card.working_bytes(partial(runner.add_adapter, "lora", config.adapters[0]))


def sampled(seq, tokens):
    draw = Draw(Sampling(temperature=0.7, top_p=0.9, top_k=20), np.random.default_rng(0), (), 0)
    return Work(seq, tokens, "lora", draw, top=5)


def working_bytes_of_steps(card, runner):
    """Runs the largest steps that a runner's limits allow.

    Returns the most working memory of a decode pass, which its graph keeps, and the most of all other work.
    """
    model = runner.model
    in_graphs = []
    outside = []

    def run(run_pass, works, peaks):
        logits = []
        peaks.append(card.working_bytes(lambda: logits.append(run_pass(works))))
        outside.append(card.working_bytes(lambda: DeviceSampler().add(works, logits.pop())))

    # One sequence fills the context. Its last prefill is scored throughout.
    tokens = [0] * runner.step_tokens
    model.cache.extend(0, runner.context - len(tokens) - 1)
    run(model.prefill, [replace(sampled(0, tokens), targets=tokens)], outside)
    run(model.decode, [sampled(0, [0])], in_graphs)
    model.free(0)

    # The largest batch, whose table is as wide as one sequence can make it.
    batch = runner.max_batch
    while batch * runner.footprint(2) > runner.capacity:
        batch -= 1
    model.cache.extend(0, min(runner.context, runner.capacity - batch) - 1)
    run(model.decode, [sampled(seq, [0]) for seq in range(batch)], in_graphs)
    return max(in_graphs), max(outside)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision", "fields", "least_context"),
    [
        ("Llama-3.1-8B", NF4, {}, 8192),
        ("Qwen3-8B", NF4, {}, 8192),
        ("Llama-3.1-8B", NF4_PLAIN_SCALES, {}, 8192),
        ("Qwen3-8B", NF4_PLAIN_SCALES, {}, 8192),
        ("Qwen3-8B", NF4, {"one_user": True}, 8192),
        ("Qwen2.5-7B", NF4, {"use_dora": True}, 8192),
        ("Qwen3.5-4B", NF4, {}, 8192),
        ("gemma-3-4b", replace(NF4, dtype="fp32"), {"one_user": True}, 2048),
        ("gemma-4-E2B", FLOATS, {}, 8192),
    ],
)
def test_on_8_gb_the_largest_steps_fit_beside_the_context(card, monkeypatch, name, precision, fields, least_context):
    room = 7300 * MIB - limits.GPU_DRIVER_BYTES - limits.GPU_SPARE_BYTES
    shared_out = []

    def share_out(*arguments):
        shared_out.append(budget.share_out(*arguments))
        return shared_out[0]

    monkeypatch.setattr("llmctl.runners.fast.gpu.runner.share_out", share_out)
    with card, torch.inference_mode():
        runner, adding = load_within(card, monkeypatch, config_for(name, precision, **fields), room)
        held = card.held + shared_out[0].image_bytes  # A vision tower comes with the first image.
        in_graphs, outside = working_bytes_of_steps(card, runner)
    peak = held + in_graphs + max(outside, adding)
    print(f"{runner.context:,} tokens, {runner.max_batch} requests; {peak // MIB:,} of {room // MIB:,} MiB at peak")
    assert runner.context >= least_context
    assert peak <= room
    if runner.context < limits.GPU_CONTEXT:  # Then memory that was set aside for nothing cost context.
        assert peak > room - 250 * MIB


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("Llama-3.2-1B", replace(NF4, skip_modules=("lm_head", "model.layers.1.mlp", "k_proj"))),
        ("Qwen3.5-0.8B", replace(NF4_PLAIN_SCALES, skip_modules=("model.language_model.layers.2",))),
    ],
)
def test_skipped_modules_are_counted(card, name, precision):
    config = config_for(name, precision)
    measured = weight_bytes(card, config)
    assert sizes.fast_weight_bytes(config, describe(CONFIGS[name])) == pytest.approx(measured, rel=0.002)
    assert measured > 1.02 * sizes.fast_weight_bytes(config_for(name, NF4_PLAIN_SCALES), describe(CONFIGS[name]))


def test_one_user_gets_the_memory_of_a_crowds_states():
    architecture = describe(CONFIGS["Qwen3.5-4B"])
    crowd, alone = (
        budget.share_out(config_for("Qwen3.5-4B", NF4, one_user=one_user), architecture, 2000 * MIB)
        for one_user in (False, True)
    )
    assert alone.max_batch == 2 < crowd.max_batch  # The base and the adapter may answer side by side.
    assert alone.states < crowd.states and alone.context > crowd.context


def test_room_is_left_for_the_vision_tower_unless_a_short_chat_would_not_fit():
    config = replace(config_for("Qwen3.5-4B", NF4), plain_towers=True)
    architecture = describe(config.base.config)
    tower_bytes = transformers_sizes("Qwen3.5-4B", NF4)["model.visual"]
    on_8_gb = budget.share_out(config, architecture, 3600 * MIB)
    assert tower_bytes < on_8_gb.image_bytes < 1.1 * tower_bytes + limits.GPU_IMAGE_BYTES
    assert on_8_gb.context >= 8192

    need = budget.fast_need(config, architecture)
    just_enough = budget.share_out(config, architecture, need.running + need.images)
    too_little = budget.share_out(config, architecture, need.running + need.images - 1)
    assert (just_enough.image_bytes, too_little.image_bytes) == (need.images, 0)
    assert limits.GPU_SHORT_CONTEXT <= just_enough.context < too_little.context


# The table


def transformers_parts(name, precision):
    config = config_for(name, precision)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "_has_towers", lambda config: True)
        model_config, model_class = loading._config_and_class(config)
    return model_class, model_config, loading._quantisation(precision, model_config, plain_towers=True)


@cache
def transformers_sizes(name, precision):
    """Returns the bytes of every module by transformers' own count. The name "" stands for the whole model."""
    model_class, config, quantisation = transformers_parts(name, precision)
    quantizer, config, _ = get_hf_quantizer(config, quantisation, None, True, {})
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=torch.bfloat16)
        if quantizer:
            quantizer.preprocess_model(model, dtype=torch.bfloat16, device_map=None, checkpoint_files=None)
    return compute_module_sizes(model, quantizer, only_modules=False)[0]


def plan_on(monkeypatch, free_bytes, name, precision):
    """Returns the placement of a published model with a LoRA on cards with so much free, and its runner's config."""
    cards = [Gpu(index, "RTX", free + DESKTOP_BYTES, free, (8, 9)) for index, free in enumerate(free_bytes)]
    monkeypatch.setattr(hardware, "gpus", lambda: cards)
    monkeypatch.setattr(hardware, "torch_build", lambda: "cuda")
    monkeypatch.setattr(libraries, "torch_version", lambda: {"__version__": "2.13.0+cu130", "cuda": "13.0"})
    settings = with_intent(Settings())
    base = Base(config=CONFIGS[name])
    adapters = (lora_for(CONFIGS[name]),)
    placement = place(settings, base, adapters, precision)
    plan = Plan(settings=settings, base=base, precision=placement.precision, runner=placement.runner)
    return placement, replace(plan.runner_config(), adapters=adapters, cards=tuple(placement.cards))


def transformers_context(name, config):
    """Returns the tokens that the transformers runner's KV cache would hold, from transformers' own device map."""
    module_bytes = transformers_sizes(name, config.precision)
    free = {card.index: card.free_memory - limits.GPU_DRIVER_BYTES for card in config.cards}
    device_map = {"": config.cards[0].index}
    if len(free) > 1:
        model_class, model_config, quantisation = transformers_parts(name, config.precision)
        device_map = spread_over_cards(model_class, model_config, torch.bfloat16, quantisation, free)
        assert device_map is not None
    taken = Counter()
    for module, index in device_map.items():
        taken[index] += module_bytes[module]
    adapter_bytes = 4 * sum(tensor.size for tensor in config.adapters[0].tensors.values())
    left = len(free) * min(free[index] - taken[index] for index in free) - adapter_bytes
    return 0.8 * left / budget.cached_token_bytes(describe(CONFIGS[name]), 2)


# The smallest of CARDS on which each must be planned as fitting: in NF4, and unquantised.
SMALLEST_CARDS = {
    "Qwen3.5-0.8B": ((6,), (6,)),
    "Llama-3.2-1B": ((6,), (6,)),
    "gemma-4-E2B": ((6,), (8,)),
    "Qwen2.5-3B": ((6,), (8,)),
    "Phi-4-mini": ((6,), (12,)),
    "Qwen3.5-4B": ((6,), (12,)),
    "gemma-3-4b": ((6,), (12,)),
    "Qwen2.5-7B": ((8,), (16,)),
    "Llama-3.1-8B": ((8,), (24, 24)),
    "Qwen3-8B": ((8,), (24, 24)),
    "Qwen3.5-9B": ((8,), (24, 24)),
    "gemma-3-12b": ((12,), (24, 24)),
    "Qwen3-14B": ((12,), (24, 24)),
    "Qwen3-30B-A3B": (None, None),  # bitsandbytes leaves experts unquantised.
    "Qwen3-32B": ((24, 24), None),
    "Llama-3.3-70B": ((24, 24), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_what_is_planned_as_fitting_gets_its_device_map_and_its_context(card, monkeypatch, name):
    smallest = []
    for precision in (NF4, FLOATS):
        fitting = []
        measured = None
        for gigabytes in CARDS:
            free_bytes = [size * 1024 * MIB - DESKTOP_BYTES for size in gigabytes]
            placement, config = plan_on(monkeypatch, free_bytes, name, precision)
            if not placement.fits:
                continue
            fitting.append(gigabytes)
            if placement.runner == "fast":
                measured = measured or weight_bytes(card, config)
                # The least room on which the plan would say that it fits, which is no more than this card has.
                context = budget.share_out(config, describe(CONFIGS[name]), placement.needed - measured).context
            else:
                context = transformers_context(name, config)
            assert context >= limits.GPU_SHORT_CONTEXT, (precision, gigabytes)
        smallest.append(fitting[0] if fitting else None)
    assert tuple(smallest) == SMALLEST_CARDS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5-4B", "gemma-3-4b", "Qwen3-30B-A3B"])
def test_the_transformers_runners_weights_are_counted_with_their_towers(name):
    need = budget.transformers_need(config_for(name, NF4), shape_of(CONFIGS[name]))
    counted = transformers_sizes(name, NF4)[""]  # It leaves out the scales, which are 3% of the codes.
    assert counted < need.weights < 1.06 * counted
