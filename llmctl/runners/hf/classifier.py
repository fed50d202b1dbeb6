"""The Runner for transformers' own classifiers: encoders such as BERT, and models that were saved with a head."""

from collections.abc import Sequence
from typing import Any

import torch

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.head import not_saved
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.wording import some
from llmctl.runners import memory
from llmctl.runners.base import Outcome, Runner, Work
from llmctl.runners.config import RunnerConfig
from llmctl.runners.head import head_outcome
from llmctl.runners.hf import fitting
from llmctl.runners.hf.adapters import apply_adapter, shallow_copy
from llmctl.runners.hf.model import expand_once, load_with_gaps, read_tensors
from llmctl.system import hardware
from llmctl.system.quiet import quiet_libraries


class ClassifierRunner(Runner):
    """Runs each text whole and by itself, since an encoder's tokens see those after them. It keeps no KV cache."""

    def __init__(self, runner_config: RunnerConfig, reporter: Reporter = SILENT) -> None:
        quiet_libraries()
        torch.set_num_threads(runner_config.threads or min(torch.get_num_threads(), hardware.cpu_threads()))
        self._config = runner_config
        self._reporter = reporter
        model, self._missing = load_with_gaps(runner_config, reporter)
        if runner_config.base.has_head and self._missing:
            raise not_saved(f"{runner_config.base.resolved} lacks {some(self._missing)}", "Save the model again.")
        self.parameters = model.num_parameters()
        expand_once(model, reporter)
        self._models: dict[str | None, Any] = {None: model}
        self._tokens: dict[int, list[int]] = {}  # Of each sequence, until the last of them has come.
        self.context = _longest_text(model, runner_config.context)
        self.max_batch = runner_config.max_batch or limits.CPU_BATCH
        self.step_tokens = max(self.max_batch, limits.HF_CPU_STEP_TOKENS)
        self.capacity = self.context * self.max_batch

    @torch.no_grad()
    def step(self, works: Sequence[Work]) -> list[Outcome]:
        return [self._run(work) for work in works]

    def _run(self, work: Work) -> Outcome:
        tokens = self._tokens.setdefault(work.seq, [])
        tokens.extend(work.tokens)
        if not work.pools:
            return Outcome()
        self.free(work.seq)
        model = self._models[work.adapter]
        ids = torch.tensor([tokens], device=model.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if work.token_types and getattr(model.config, "type_vocab_size", 0) > max(work.token_types):
            inputs["token_type_ids"] = torch.tensor([work.token_types], device=model.device)
        output = memory.if_it_fits(lambda: model(**inputs))
        return head_outcome(output.logits[0].float().cpu().numpy()) if output else Outcome(out_of_memory=True)

    def vocab_size(self, adapter: str | None) -> int:
        return fitting.vocab_size(self._models[adapter])

    @torch.no_grad()
    def add_adapter(self, key: str, adapter: Adapter) -> None:
        model = shallow_copy(self._models[None], adapter)
        put_head(model, adapter, self._missing)
        self._models[key] = apply_adapter(model, adapter, self._config, self._reporter).get_base_model()

    def remove_adapter(self, key: str) -> None:
        self._models.pop(key, None)
        memory.give_back()

    def free(self, seq: int) -> None:
        self._tokens.pop(seq, None)

    def close(self) -> None:
        self._models.clear()
        self._tokens.clear()
        memory.give_back()


def put_head(model: Any, adapter: Adapter, missing: list[str]) -> None:
    """Gives a classifier an adapter's head. Raises LlmctlError unless the adapter has all the `missing` weights."""
    saved = {*adapter.head, *(key.removeprefix(keys.PREFIX) for key in adapter.tensors)}
    if unsaved := [name for name in missing if name not in saved]:
        modules = list(dict.fromkeys(name.rpartition(".")[0] for name in unsaved))
        cause = f"Neither {adapter.name} nor its base has weights for {some(modules)}"
        raise not_saved(cause, "Train again, with that in LoraConfig's modules_to_save.")
    layers = dict(model.named_modules())
    for name, tensor in read_tensors(adapter.head).items():
        module, _, part = name.rpartition(".")
        layer = layers.get(module)
        fits = isinstance(layer, torch.nn.Linear) and getattr(layer, part) is not None
        if layer is None or not fits or (part == "weight" and tensor.shape[1:] != (layer.in_features,)):
            message = f"The adapter {adapter.name} does not fit the base, which has no place for {name}."
            raise LlmctlError(message, "Name the base that it was trained on with --model.", code="adapter_mismatch")
        if type(layer) is not torch.nn.Linear:  # Loading quantised it, and training did not.
            layers[module] = torch.nn.Linear(layer.in_features, 1, bias=layer.bias is not None)
            model.set_submodule(module, layers[module])
        value = tensor.to(layer.weight.device, model.dtype)
        setattr(layers[module], part, torch.nn.Parameter(value, requires_grad=False))
        layers[module].out_features = len(value)


def _longest_text(model: Any, planned: int | None) -> int:
    """Returns the most tokens that a text may have. RoBERTa's positions start after its pad token's id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    context = planned or limits.UNKNOWN_CONTEXT
    if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
        return min(context, table.num_embeddings - table.padding_idx - 1)
    return context
