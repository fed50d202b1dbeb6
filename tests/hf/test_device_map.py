"""Published shapes on made-up cards. transformers itself sizes the model and checks the map, on the meta device."""

from collections import Counter

import pytest
import torch
import transformers
from accelerate.utils import check_device_map
from transformers.integrations.accelerate import compute_module_sizes

from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError
from llmctl.core.precision import Precision
from llmctl.core.reporter import SILENT
from llmctl.runners import memory
from llmctl.runners.config import RunnerConfig
from llmctl.runners.hf import model as loading
from llmctl.system.hardware import Gpu

FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "llama-70b": ("llama", (128256, 8192, 28672, 80, 64)),
    "qwen3-32b": ("qwen3", (151936, 5120, 25600, 64, 64)),
    "qwen3-14b": ("qwen3", (151936, 5120, 17408, 40, 40)),
    "qwen3-4b": ("qwen3", (151936, 2560, 9728, 36, 32)),
}


class Mapped(BaseException):
    """Stops a load at the point where it would read the weights."""


def shares_of_cards(monkeypatch, folder, shape, quant, gigabytes):
    """Returns the share of each card's free memory that the weights would take."""
    free = [(size * 1024 - 600) << 20 for size in gigabytes]
    shares = Counter()
    real_map = transformers.modeling_utils._get_device_map

    def stop_at_the_map(model, device_map, max_memory, quantizer):
        device_map = real_map(model, device_map, max_memory, quantizer)
        check_device_map(model, device_map)
        sizes, _ = compute_module_sizes(model, quantizer, only_modules=False)
        for name, card in device_map.items():
            shares[card] += sizes[name] / free[card]
        if model.config.tie_word_embeddings:
            assert device_map["lm_head"] == device_map["model.embed_tokens"]
        raise Mapped

    monkeypatch.setattr(transformers.modeling_utils, "_get_device_map", stop_at_the_map)
    monkeypatch.setattr(loading, "open_cards", lambda cards: None)
    monkeypatch.setattr(memory, "free_bytes", lambda devices: free[devices[0].index])
    kind, sizes = SHAPES[shape]
    config = dict(zip(FIELDS, sizes, strict=True)) | {"model_type": kind, "num_key_value_heads": 8, "head_dim": 128}
    config["tie_word_embeddings"] = shape == "qwen3-4b"
    torch.save({}, folder / "pytorch_model.bin")
    runner_config = RunnerConfig(
        base=Base(resolved=shape, folder=folder, config=config),
        precision=Precision(quant=quant, dtype="bf16"),
        device="cuda",
        cards=tuple(Gpu(index, "RTX", size, size, (8, 6)) for index, size in enumerate(free)),
    )
    with pytest.raises(Mapped):
        loading.load_base(runner_config, SILENT)
    return shares


@pytest.mark.parametrize(
    ("shape", "quant", "gigabytes"),
    [
        ("llama-70b", "nf4", (24, 24)),
        ("qwen3-32b", "nf4", (12, 12)),
        ("qwen3-14b", "none", (16, 16)),
        ("qwen3-14b", "none", (24, 8)),
        ("qwen3-14b", "int8", (8, 12)),
        ("qwen3-4b", "none", (4, 4, 4)),
    ],
)
def test_a_model_that_fits_fills_every_card_about_alike(monkeypatch, tmp_path, shape, quant, gigabytes):
    shares = shares_of_cards(monkeypatch, tmp_path, shape, quant, gigabytes)
    assert sorted(shares) == list(range(len(gigabytes)))
    assert max(shares.values()) < 0.95
    assert max(shares.values()) - min(shares.values()) < 0.12


def test_a_model_that_does_not_fit_is_refused_before_it_is_read(monkeypatch, tmp_path):
    with pytest.raises(LlmctlError) as caught:
        shares_of_cards(monkeypatch, tmp_path, "qwen3-32b", "nf4", (8, 8))
    assert caught.value.code == "out_of_memory"
