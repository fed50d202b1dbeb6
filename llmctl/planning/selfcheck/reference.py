"""A trial's model with random weights and two LoRAs, and what transformers + peft make of it in fp32 on the CPU."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from bitsandbytes import functional
from transformers import AutoConfig, AutoModelForCausalLM

from llmctl.core.reporter import SILENT
from llmctl.models.blocks import Attention
from llmctl.models.families import describe
from llmctl.planning.selfcheck.trial import VOCABULARY, Trial
from llmctl.runners.device import DTYPES
from llmctl.runners.hf.model import own_progress

ADAPTERS = ("first", "second")
LONG = 560  # Past the width where attention is split, and past one step's tokens.
LAST = 12  # The positions of each sequence that are compared.
# Each sequence's adapter and tokens. Enough of them to reach the kernels that batches get.
SEQUENCES = [
    ((*ADAPTERS, None)[n % 3], np.random.default_rng(n).integers(VOCABULARY, size=LAST + n if n else LONG).tolist())
    for n in range(9)
]
_RANK = 16


@torch.no_grad()
def write(trial: Trial, folder: Path) -> None:
    """Leaves the base, each adapter and, last, expected.npy: [sequences, LAST, vocabulary] log-probabilities."""
    torch.manual_seed(0)
    model = _random_model(trial)
    stored = {key: value.to(DTYPES[trial.precision.dtype]) for key, value in model.state_dict().items()}
    model.load_state_dict(stored)
    with own_progress(SILENT):
        model.save_pretrained(folder / "base", state_dict=stored)
    linears = {name: x for name, x in model.named_modules() if isinstance(x, torch.nn.Linear) and name != "lm_head"}
    if (quant := trial.precision.quant) != "none":
        for module in linears.values():
            codes = functional.quantize_4bit(
                module.weight, quant_type=quant, compress_statistics=trial.precision.double_quant
            )
            module.weight.copy_(functional.dequantize_4bit(*codes).view_as(module.weight))
    tuned = _with_loras(model, list(linears))
    tuned.save_pretrained(folder, save_embedding_layers=False)
    np.save(folder / "expected.npy", [_logprobs(tuned, *sequence) for sequence in SEQUENCES])


def _random_model(trial: Trial) -> Any:
    """Scaled so that every block matters to the logits, and attention is neither flat nor all on one token."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(trial.config)), dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.mul_(module.in_features**-0.5 / module.weight.std())
            if module.bias is not None:
                module.bias.normal_(std=0.3)
    for block in describe(trial.config).find(Attention):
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
    return logits[0, -LAST:].log_softmax(-1).numpy()
