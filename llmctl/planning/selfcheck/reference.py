"""Builds the self-check's random model and two LoRAs, and runs them with transformers + peft in fp32 on the CPU."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from llmctl.core.reporter import SILENT
from llmctl.models.blocks import Attention
from llmctl.models.families import describe
from llmctl.planning.selfcheck.spec import VOCABULARY, CheckSpec
from llmctl.runners import four_bit
from llmctl.runners.device import DTYPES
from llmctl.runners.hf.model import own_progress

ADAPTERS = ("first", "second")
COMPARED_POSITIONS = 12  # At the end of each sequence.
_LONG = 560  # Past the width where attention is split, and past one step's tokens.
_SEQUENCE_COUNT = 9  # Enough to reach the kernels that batches get.
_RANK = 16


class RandomSequence(NamedTuple):
    adapter: str | None
    tokens: list[int]


def _random_sequence(index: int) -> RandomSequence:
    """Returns the same tokens in every process. Only the first sequence is long, and the models take turns."""
    models = (*ADAPTERS, None)
    length = _LONG if index == 0 else COMPARED_POSITIONS + index
    tokens = np.random.default_rng(index).integers(VOCABULARY, size=length).tolist()
    return RandomSequence(models[index % len(models)], tokens)


SEQUENCES = [_random_sequence(index) for index in range(_SEQUENCE_COUNT)]


@torch.no_grad()
def write(spec: CheckSpec, folder: Path) -> None:
    """Writes the base, each adapter and, last, expected.npy: [sequences, positions, vocabulary] log-probabilities."""
    torch.manual_seed(0)
    model = _random_model(spec)
    stored = {key: value.to(DTYPES[spec.precision.dtype]) for key, value in model.state_dict().items()}
    model.load_state_dict(stored)
    with own_progress(SILENT):
        model.save_pretrained(folder / "base", state_dict=stored)
    linears = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    del linears["lm_head"]
    if spec.precision.quant != "none":
        for module in linears.values():
            module.weight.copy_(four_bit.rounded(module.weight, spec.precision))
    tuned = _with_loras(model, list(linears))
    tuned.save_pretrained(folder, save_embedding_layers=False)
    np.save(folder / "expected.npy", [_logprobs(tuned, *sequence) for sequence in SEQUENCES])


def _random_model(spec: CheckSpec) -> Any:
    """Returns a model in which every block matters to the logits, and attention is neither flat nor on one token."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(spec.config)), dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.mul_(module.in_features**-0.5 / module.weight.std())
            if module.bias is not None:
                module.bias.normal_(std=0.3)
    for block in describe(spec.config).find(Attention):
        if norm := block.query_norm:
            model.get_parameter(norm.weight.key).fill_(block.head_size**-0.5 / block.scale - norm.weight.offset)
    return model.eval()


def _with_loras(model: Any, targets: list[str]) -> Any:
    def config() -> Any:
        return peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=targets, init_lora_weights=False)

    tuned = peft.get_peft_model(model, config(), ADAPTERS[0])
    tuned.add_adapter(ADAPTERS[1], config())
    return tuned.eval()


def _logprobs(tuned: Any, adapter: str | None, tokens: list[int]) -> np.ndarray:
    logits = tuned(torch.tensor([tokens]), adapter_names=[adapter or "__base__"], use_cache=False).logits
    return logits[0, -COMPARED_POSITIONS:].log_softmax(-1).numpy()
