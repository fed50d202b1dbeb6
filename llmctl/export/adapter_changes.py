"""Reads an adapter as the changes that a merge makes to its base."""

from dataclasses import dataclass, replace

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.peft_config import rewriting_init
from llmctl.files.tensors import Tensor
from llmctl.models import Unsupported
from llmctl.models.architecture import Architecture
from llmctl.models.names import EMBEDDING, HEAD, text_name
from llmctl.runners.fast.updates import Updates, read_updates

_TRAINABLE_TOKENS = "token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class AdapterChanges:
    """All that an adapter changes in its base."""

    updates: Updates
    whole: dict[str, Tensor]  # Norms, biases and modules that the adapter saved in place of the base's.
    tokens: dict[str, tuple[list[int], Tensor]]  # By table: the ids of the trained tokens, and their new rows.


def read_changes(adapter: Adapter, architecture: Architecture) -> AdapterChanges:
    """Sorts an adapter's tensors by what they change. Raises Unsupported for any that cannot be merged.

    Whole tensors and trained tokens, which the fast runner cannot hold, are taken out. That runner's code reads the
    rest.
    """
    config = dict(adapter.config)
    whole = {}
    tokens = {}
    rest = {}
    listed = config.pop("trainable_token_indices", None)
    for key, tensor in adapter.tensors.items():
        module, part = keys.split(key)
        name = text_name(module)
        base_key = f"{name}.{part.removeprefix('base_layer.')}"
        if part == _TRAINABLE_TOKENS and name in (EMBEDDING, HEAD):
            rows = listed if isinstance(listed, list) else _trained_token_ids(listed or {}, module)
            if tensor.shape != (len(rows), architecture.hidden_size) or max(rows) >= architecture.vocab_size:
                raise Unsupported(f"the adapter's tokens at {name} do not fit the base")
            tokens[name] = (rows, tensor)
        elif name not in (EMBEDDING, HEAD) and architecture.tensors.get(base_key) == tensor.shape:
            whole[base_key] = tensor
        else:
            rest[key.replace(".token_adapter.base_layer.", ".base_layer.")] = tensor
    rewrites = bool(rewriting_init(config))  # Trained biases count as rewriting too, and are among `whole`.
    updates = read_updates(replace(adapter, config=config, tensors=rest, rewrites_base=rewrites), architecture)
    for module, update in updates.low_rank.items():
        if update.bias and f"{module}.bias" not in architecture.tensors:
            raise Unsupported(f"the adapter sets lora_bias, and {module} has no bias to add it to")
    return AdapterChanges(updates, whole, tokens)


def _trained_token_ids(listed: dict[str, list[int]], module: str) -> list[int]:
    """Returns a module's entry in `trainable_token_indices`. A tied head has none, and takes the embedding's."""
    first_entry = next(iter(listed.values()), [])
    return next((ids for name, ids in listed.items() if module.endswith(name)), first_entry)
