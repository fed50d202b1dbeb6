"""Two ways to run a step: all sequences packed in one forward pass, or each alone on the model's own cache."""

import copy
import inspect
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from llmctl.runners.hf.adapters import AdaptedModel, LoraMatrices
from llmctl.runners.hf.attention import AttentionMetadata, packed_attention
from llmctl.runners.hf.kv_cache import SLACK, KVCacheManager

_ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
# Given several tokens at once, some recurrent models (Mamba) start from an empty state. These go on from their cache's.
_RESUMING = {"mamba2", "falcon_h1", "lfm2", "minimax", "nemotron_h", "olmo_hybrid", "qwen3_next", "rwkv"}
_RESUMING |= {"qwen3_5_text", "qwen3_5_moe_text"}


@dataclass(frozen=True)
class Chunk:
    """The new tokens of one sequence in one forward pass."""

    seq: int
    adapted: AdaptedModel
    tokens: Sequence[int]
    cached: int = 0  # How many earlier tokens the sequence's cache holds, virtual ones aside.
    logits_at: Sequence[int] = ()  # The indices into `tokens` whose logits are needed.
    image_inputs: dict[str, Any] = field(default_factory=dict)  # A chunk with an image has a pass to itself.
    rope: torch.Tensor | None = None  # [3, tokens], where an image has made RoPE's positions differ from `positions`.

    @property
    def soft_prompt_length(self) -> int:
        """The number of prompt tuning's rows that go in before the tokens. Only a sequence's first chunk has any."""
        if self.cached or self.adapted.prompt is None:
            return 0
        return self.adapted.virtual_tokens

    @property
    def positions(self) -> range:
        """The positions in the sequence of all rows that go in, those of a soft prompt included."""
        first = self.adapted.virtual_tokens + self.cached
        return range(first - self.soft_prompt_length, first + len(self.tokens))


class Passes(ABC):
    """Runs forward passes, and keeps each sequence's cache between them. Lengths count virtual tokens."""

    @abstractmethod
    def run(self, chunks: Sequence[Chunk]) -> list[torch.Tensor]:
        """Returns the logits that each chunk asks for. The chunks must share one transformers model."""

    def can_extend(self, chunk: Chunk) -> bool:
        """Returns whether the sequence's cache can take the chunk. If not, it has to be run again from its start."""
        return True

    @abstractmethod
    def can_truncate(self, seq: int) -> bool:
        """Returns whether `fork` may be given less than the whole sequence."""

    @abstractmethod
    def fork(self, source: int, seq: int, adapted: AdaptedModel, length: int) -> None:
        """Makes `seq`, which may be `source` itself, the first `length` tokens of `source`."""

    @abstractmethod
    def free(self, seq: int) -> None: ...

    @abstractmethod
    def token_bytes(self, seq: int) -> float:
        """Returns the memory that one more token may take, judged by a sequence that has run."""


class PackedPasses(Passes):
    """Runs all sequences end to end in one row."""

    def __init__(self) -> None:
        self._caches = KVCacheManager()

    @staticmethod
    def suits(model: Any) -> bool:
        """Returns whether a model's tokens meet only in attention, and are told their place only by position ids."""
        if not model.is_backend_compatible() or "position_ids" not in forward_arguments(model.__class__):
            return False
        config = model.config.get_text_config()
        if config._attn_implementation not in ("sdpa", "eager") or getattr(config, "attention_chunk_size", None):
            return False
        return _has_only_layers(DynamicCache(config=config), _ATTENTION_LAYERS)

    def run(self, chunks: Sequence[Chunk]) -> list[torch.Tensor]:
        model = chunks[0].adapted.model
        ordered = sorted(chunks, key=lambda chunk: id(chunk.adapted))  # Each adapter's tokens are then one slice.
        spans = _spans_in_row(ordered)
        logits_at = [spans[chunk.seq][chunk.soft_prompt_length + at] for chunk in chunks for at in chunk.logits_at]
        positions = torch.tensor([[position for chunk in ordered for position in chunk.positions]], device=model.device)
        # With no mask, transformers would read the jumps in the positions and add a rule of its own.
        options = {"position_ids": positions, "attention_mask": torch.ones_like(positions), "use_cache": False}
        if any(chunk.rope is not None for chunk in chunks):
            ropes = [torch.tensor([chunk.positions] * 3) if chunk.rope is None else chunk.rope for chunk in ordered]
            options["position_ids"] = torch.cat(ropes, 1)[:, None].to(model.device)
        self._reserve(chunks)
        with packed_attention(model, self._attention_calls(chunks, spans)), _mixed_loras(ordered, spans):
            logits, _ = _forward(model, ordered, logits_at, options)
        return list(logits.split([len(chunk.logits_at) for chunk in chunks]))

    def _reserve(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            self._caches.reserve(chunk.seq, chunk.adapted.model, chunk.positions.stop)
            if chunk.adapted.prefix is not None and not chunk.cached:
                self._write_prefix(chunk)

    def _attention_calls(self, chunks: Sequence[Chunk], spans: dict[int, range]) -> list[AttentionMetadata]:
        """Returns one call of attention for all the decoding sequences of each cache, and one for each prompt."""
        decoding = defaultdict(list)  # By cache.
        prompts = []
        for chunk in chunks:
            if len(chunk.positions) > 1:
                prompts.append([chunk])
            else:
                decoding[self._caches.cache_of(chunk.seq)].append(chunk)
        positions_of = {chunk.seq: chunk.positions for chunk in chunks}
        calls = []
        for group in (*decoding.values(), *prompts):  # Lining up the decoding rows moves others, so it comes first.
            kv = self._caches.cache_of(group[0].seq)
            rows = kv.line_up([chunk.seq for chunk in group])
            tokens = torch.tensor([spans[seq] for seq in kv.seqs[rows]])
            positions = torch.tensor([positions_of[seq] for seq in kv.seqs[rows]])
            calls.append(AttentionMetadata(kv, rows, tokens, positions))
        return calls

    def _write_prefix(self, chunk: Chunk) -> None:
        """Copies prefix tuning's keys and values to the start of a sequence's row."""
        kv = self._caches.cache_of(chunk.seq)
        row = kv.seqs.index(chunk.seq)
        end = chunk.adapted.virtual_tokens
        tensors = [tensor for layer in chunk.adapted.prefix.layers for tensor in (layer.keys, layer.values)]
        for index, tensor in enumerate(tensors):
            tensor = tensor.to(chunk.adapted.model.dtype)
            kv.tensor(index, tensor)[row, :, end - tensor.shape[2] : end] = tensor[0]

    def can_truncate(self, seq: int) -> bool:
        return True

    def fork(self, source: int, seq: int, adapted: AdaptedModel, length: int) -> None:
        self._caches.reserve(seq, adapted.model, length, source)

    def free(self, seq: int) -> None:
        self._caches.free(seq)

    def token_bytes(self, seq: int) -> float:
        return SLACK * sum(tensor[0, :, 0].nbytes for tensor in self._caches.cache_of(seq).tensors.values())


class SeparatePasses(Passes):
    """Runs one sequence at a time: recurrent state cannot be padded, nor a model's own attention code replaced."""

    def __init__(self) -> None:
        self._caches: dict[int, Any] = {}

    def run(self, chunks: Sequence[Chunk]) -> list[torch.Tensor]:
        return [self._run(chunk) for chunk in chunks]

    def _run(self, chunk: Chunk) -> torch.Tensor:
        model = chunk.adapted.model
        arguments = forward_arguments(model.__class__)
        cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), "cache")
        past = self._caches[chunk.seq] if chunk.cached else copy.deepcopy(chunk.adapted.prefix)
        options = {cache_argument: past, "use_cache": True}
        if _is_remote_code(model):  # It may count on what `generate` passes.
            options["attention_mask"] = torch.ones(1, chunk.positions.stop, dtype=torch.long, device=model.device)
            if "position_ids" in arguments:
                options["position_ids"] = torch.tensor([chunk.positions], device=model.device)
        if chunk.rope is not None:
            options["position_ids"] = chunk.rope[:, None].to(model.device)
        logits_at = [chunk.soft_prompt_length + at for at in chunk.logits_at]
        logits, output = _forward(model, [chunk], logits_at, options)
        self._caches[chunk.seq] = next((output[name] for name in _CACHE_ARGUMENTS if name in output), None)
        return logits

    def can_extend(self, chunk: Chunk) -> bool:
        past = self._caches[chunk.seq]
        model = chunk.adapted.model
        if past is None:
            return False
        if len(chunk.tokens) == 1:
            return True
        if chunk.adapted.stepwise or _is_remote_code(model):
            return False
        # A DummyLayer stands for a layer that reads another layer's keys and values.
        has_no_recurrent_state = _has_only_layers(past, (*_ATTENTION_LAYERS, DummyLayer))
        return has_no_recurrent_state or model.config.get_text_config().model_type in _RESUMING

    def can_truncate(self, seq: int) -> bool:
        return _has_only_layers(self._caches[seq], (DynamicLayer,))

    def fork(self, source: int, seq: int, adapted: AdaptedModel, length: int) -> None:
        if seq != source:
            self._caches[seq] = copy.deepcopy(self._caches[source])
        if self.can_truncate(seq):
            self._caches[seq].crop(length - self._caches[seq].get_seq_length())

    def free(self, seq: int) -> None:
        self._caches.pop(seq, None)

    def token_bytes(self, seq: int) -> float:
        layers = getattr(self._caches[seq], "layers", ())
        tensors = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        return sum(tensor.nbytes / tensor.shape[-2] for tensor in tensors if tensor is not None and tensor.numel())


def _has_only_layers(past: Any, kinds: tuple[type, ...]) -> bool:
    """Returns whether `past` is transformers' standard cache, and each of its layers is of one of these classes."""
    return type(past) is DynamicCache and all(type(layer) in kinds for layer in past.layers)


def _is_remote_code(model: Any) -> bool:
    return not type(model).__module__.startswith("transformers.")


@cache
def forward_arguments(model_class: Any) -> frozenset[str]:
    return frozenset(inspect.signature(model_class.forward).parameters)


def _spans_in_row(chunks: Sequence[Chunk]) -> dict[int, range]:
    """Returns, by sequence, where each chunk lies when all are laid end to end."""
    spans = {}
    start = 0
    for chunk in chunks:
        spans[chunk.seq] = range(start, start + len(chunk.positions))
        start += len(chunk.positions)
    return spans


def _forward(model: Any, chunks: Sequence[Chunk], logits_at: list[int], options: dict[str, Any]) -> tuple[Any, Any]:
    """Runs the chunks as one row. Returns the logits at some places in that row, and the model's whole output.

    For an adapter with a head, the last hidden states stand in for the logits.
    """
    options = options | chunks[0].image_inputs | _token_inputs(model, chunks)
    if chunks[0].adapted.head:
        output = model.base_model(**options, return_dict=True)
        return output.last_hidden_state[0, logits_at], output
    if "logits_to_keep" not in forward_arguments(model.__class__):
        output = model(**options, return_dict=True)
        return output.logits[0, logits_at], output
    # A list, since accelerate would move a tensor to the first card, and the last layer may be on another.
    output = model(**options, logits_to_keep=logits_at or [0])
    return output.logits[0, : len(logits_at)], output


def _token_inputs(model: Any, chunks: Sequence[Chunk]) -> dict[str, torch.Tensor]:
    """Returns the chunks' ids as an argument for the model, or their embeddings if a soft prompt goes among them."""
    if not any(chunk.soft_prompt_length for chunk in chunks):
        ids = torch.cat([torch.tensor(chunk.tokens) for chunk in chunks])
        return {"input_ids": ids[None].to(model.device)}
    embed = model.get_input_embeddings()
    soft_prompt = chunks[0].adapted.prompt
    assert soft_prompt is not None
    rows = []
    for chunk in chunks:
        rows.append(soft_prompt[: chunk.soft_prompt_length].to(model.device))
        rows.append(embed(torch.tensor(chunk.tokens, device=model.device)).to(model.device))
    return {"inputs_embeds": torch.cat(rows)[None]}


@contextmanager
def _mixed_loras(chunks: Sequence[Chunk], spans: dict[int, range]) -> Iterator[None]:
    """Has each adapted layer of the base add every adapter's LoRA to that adapter's own tokens, for one pass."""
    terms_by_module = defaultdict(list)
    for adapted, group in itertools.groupby(chunks, key=lambda chunk: chunk.adapted):
        group_spans = [spans[chunk.seq] for chunk in group]
        tokens = slice(group_spans[0].start, group_spans[-1].stop)
        for module, lora in adapted.loras.items():
            terms_by_module[module].append((tokens, lora))
    with ExitStack() as hooks:
        for module, terms in terms_by_module.items():
            hooks.enter_context(module.register_forward_hook(partial(_add_terms, terms)))
        yield


def _add_terms(
    terms: list[tuple[slice, LoraMatrices]], _module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
) -> torch.Tensor:
    input_rows = inputs[0].flatten(0, -2)
    output_rows = output.flatten(0, -2)
    for tokens, lora in terms:
        output_rows[tokens] += (input_rows[tokens].to(lora.down) @ lora.down @ lora.up).to(output_rows.device)
    return output_rows.view_as(output)
