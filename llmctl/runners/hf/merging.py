"""Merges an adapter into its base's weights with peft, and saves the model."""

import errno
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from llmctl.core.errors import LlmctlError, summary
from llmctl.core.reporter import Reporter
from llmctl.core.wording import some
from llmctl.files.folders import check_room
from llmctl.runners import memory
from llmctl.runners.config import RunnerConfig
from llmctl.runners.hf.adapters import apply_adapter
from llmctl.runners.hf.classifier import put_head
from llmctl.runners.hf.model import dequantise, load_base, load_with_gaps, own_progress
from llmctl.runners.hf.unloaded import add_tensors, unloaded_tensors


@torch.no_grad()
def save_merged(
    runner_config: RunnerConfig, folder: Path, reporter: Reporter, before_merging: Callable[[Any], None] | None = None
) -> None:
    """Saves the plan's base with its adapter merged in. `before_merging` is shown the model while they are apart."""
    try:
        if runner_config.base.is_classifier:  # What only writing needs, such as lm_head, is left out.
            model, missing = load_with_gaps(runner_config, reporter)
            put_head(model, runner_config.adapters[0], missing)
            unloaded = {}
        else:
            model = load_base(runner_config, reporter)
            unloaded = unloaded_tensors(model, runner_config.base)
        model = _merged(model, runner_config, reporter, before_merging or (lambda _: None))
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        fix = "Merging needs room for the whole unquantised model."
        raise LlmctlError(f"The {runner_config.device} device ran out of memory.", fix, code="out_of_memory") from error
    check_room(folder, sum(weight.nbytes for weight in (*model.parameters(), *unloaded.values())))
    try:
        with reporter.task("Writing the model"), own_progress(reporter):
            model.save_pretrained(folder, max_shard_size="5GB")
            if unloaded:
                add_tensors(folder, unloaded)
    except SafetensorError as error:
        raise OSError(errno.EIO, summary(error)) from error
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", file)  # safetensors writes for its owner alone, whatever the umask.


def _merged(model: Any, runner_config: RunnerConfig, reporter: Reporter, before_merging: Callable[[Any], None]) -> Any:
    """Returns the model with each adapter merged into its unquantised weights, in turn."""
    if getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False):
        dequantise(model, reporter)  # Rounding the sum to codes again would lose much of the adapter.
    elif getattr(model, "is_quantized", False):
        message = "This base is quantised in a format that an adapter cannot be merged into."
        raise LlmctlError(message, "Name its unquantised original with --model.", code="not_mergeable")
    if not runner_config.adapters:
        before_merging(model)
    for adapter in runner_config.adapters:
        tuned = apply_adapter(model, adapter, runner_config, reporter)
        if not hasattr(tuned, "merge_and_unload"):
            raise _unmergeable(f"{adapter.config['peft_type']} does not work by changing weights.")
        before_merging(tuned)
        _untie(model)
        try:
            with reporter.task("Merging"):
                model = tuned.merge_and_unload(safe_merge=True)
        except (RuntimeError, TypeError, ValueError) as error:
            if memory.is_out_of_memory(error):
                raise
            raise _unmergeable(f"peft says: {summary(error)}.") from error
        if not runner_config.base.is_classifier:
            _tie_if_equal(model)
        _check_fits_config(model)
    return model


def _untie(model: Any) -> None:
    """Gives each tied weight its own memory, so that a change to the embedding does not reach the head."""
    seen = set()
    for module in model.modules():
        weight = module._parameters.get("weight")
        if weight is None:
            continue
        if weight.data_ptr() in seen:
            module.weight = torch.nn.Parameter(weight.data.clone(), requires_grad=False)
        else:
            seen.add(weight.data_ptr())


def _tie_if_equal(model: Any) -> None:
    """Ties the head to the embedding if their values are equal, and has the config say whether they are tied."""
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    is_tied = head.weight.shape == embedding.weight.shape and torch.equal(head.weight.cpu(), embedding.weight.cpu())
    if is_tied:
        head.weight = embedding.weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _check_fits_config(model: Any) -> None:
    """Raises if the architecture has no place for a tensor, which transformers would drop with only a warning."""
    with torch.device("meta"):
        places = type(model)(model.config).state_dict()
    extra = [
        key for key, tensor in model.state_dict().items() if key not in places or places[key].shape != tensor.shape
    ]
    if extra:
        raise _unmergeable(f"The architecture has no place for {some(extra)}.")


def _unmergeable(detail: str) -> LlmctlError:
    fix = "Run the adapter as it is, with `llmctl serve`."
    return LlmctlError(f"This adapter cannot be merged. {detail}", fix, code="not_mergeable")
