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

from llmctl.runners.hf.adapters import AdaptedModel
from llmctl.runners.hf.attention import AttentionMetadata, packed_attention
from llmctl.runners.hf.kv_cache import SLACK, KVCacheManager

_ATTENTION = (DynamicLayer, DynamicSlidingWindowLayer)
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# Given several tokens at once, some recurrent models (Mamba) start from an empty state. These go on from their cache's.
_RESUMING = {"mamba2", "falcon_h1", "lfm2", "minimax", "nemotron_h", "olmo_hybrid", "qwen3_next", "rwkv"}
_RESUMING |= {"qwen3_5_text", "qwen3_5_moe_text"}


@dataclass(frozen=True)
class Piece:
    """New tokens for one sequence."""

    seq: int
    adapted: AdaptedModel
    tokens: Sequence[int]
    held: int = 0  # Tokens that it has already, virtual ones aside.
    wanted: Sequence[int] = ()  # Indices into `tokens` whose logits are needed.
    inputs: dict[str, Any] = field(default_factory=dict)  # For an image among them. It then has a pass to itself.
    rope: torch.Tensor | None = None  # [3, tokens], where an image has made those differ from `positions`.

    @property
    def lead(self) -> int:
        """Soft-prompt rows that go in before the tokens."""
        return 0 if self.held or self.adapted.prompt is None else self.adapted.virtual_tokens

    @property
    def positions(self) -> range:
        first = self.adapted.virtual_tokens + self.held
        return range(first - self.lead, first + len(self.tokens))


class Passes(ABC):
    """Runs forward passes, and keeps each sequence's cache between them. Lengths count virtual tokens."""

    @abstractmethod
    def run(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        """The wanted logits of each piece. They share one transformers model."""

    def can_extend(self, piece: Piece) -> bool:
        """Whether the sequence's cache can take the piece. If not, it has to be run again from its start."""
        return True

    @abstractmethod
    def can_cut(self, seq: int) -> bool:
        """Whether `keep` may be given less than the whole sequence."""

    @abstractmethod
    def keep(self, source: int, seq: int, adapted: AdaptedModel, length: int) -> None:
        """Make `seq`, which may be `source` itself, the first `length` tokens of `source`."""

    @abstractmethod
    def free(self, seq: int) -> None: ...

    @abstractmethod
    def token_bytes(self, seq: int) -> float:
        """The memory that one more token may take, judged by a sequence that has run."""


class Packed(Passes):
    """Runs all sequences end to end in one row."""

    def __init__(self) -> None:
        self._caches = KVCacheManager()

    @staticmethod
    def suits(model: Any) -> bool:
        """Whether tokens meet only in attention, and are told their place only by position ids."""
        if not model.is_backend_compatible() or "position_ids" not in forward_arguments(model.__class__):
            return False
        config = model.config.get_text_config()
        if config._attn_implementation not in ("sdpa", "eager") or getattr(config, "attention_chunk_size", None):
            return False
        return _holds_only(DynamicCache(config=config), _ATTENTION)

    def run(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        model = pieces[0].adapted.model
        ordered = sorted(pieces, key=lambda piece: id(piece.adapted))  # Each adapter's tokens are then one slice.
        ends = itertools.accumulate(len(piece.positions) for piece in ordered)
        spans = {piece.seq: range(end - len(piece.positions), end) for piece, end in zip(ordered, ends, strict=True)}
        positions = torch.tensor([[position for piece in ordered for position in piece.positions]], device=model.device)
        wanted = [spans[piece.seq][piece.lead + index] for piece in pieces for index in piece.wanted]
        # With no mask, transformers would read the jumps in the positions and add a rule of its own.
        options = {"position_ids": positions, "attention_mask": torch.ones_like(positions), "use_cache": False}
        if any(piece.rope is not None for piece in pieces):
            ropes = [torch.tensor([x.positions] * 3) if x.rope is None else x.rope for x in ordered]
            options["position_ids"] = torch.cat(ropes, 1)[:, None].to(model.device)
        with packed_attention(model, self._metadata(pieces, spans)), _mixed_loras(ordered, spans):
            logits, _ = _forward(model, ordered, wanted, options)
        return list(logits.split([len(piece.wanted) for piece in pieces]))

    def _metadata(self, pieces: Sequence[Piece], spans: dict[int, range]) -> list[AttentionMetadata]:
        for piece in pieces:
            self._caches.reserve(piece.seq, piece.adapted.model, piece.positions.stop)
            if piece.adapted.prefix is not None and not piece.held:
                self._write_prefix(piece)
        together: dict[Any, dict[int, Piece]] = defaultdict(dict)
        for piece in pieces:
            together[self._caches.of(piece.seq), piece.seq if len(piece.positions) > 1 else None][piece.seq] = piece
        groups = []
        # Lining up the decoding rows moves others, so it comes first.
        for (kv, _), members in sorted(together.items(), key=lambda item: item[0][1] is not None):
            rows = kv.line_up(list(members))
            tokens = torch.tensor([spans[seq] for seq in kv.seqs[rows]])
            groups.append(
                AttentionMetadata(kv, rows, tokens, torch.tensor([members[seq].positions for seq in kv.seqs[rows]]))
            )
        return groups

    def _write_prefix(self, piece: Piece) -> None:
        kv, end = self._caches.of(piece.seq), piece.adapted.virtual_tokens
        tensors = [tensor for layer in piece.adapted.prefix.layers for tensor in (layer.keys, layer.values)]
        for index, tensor in enumerate(tensors):
            tensor = tensor.to(piece.adapted.model.dtype)
            kv.tensor(index, tensor)[kv.seqs.index(piece.seq), :, end - tensor.shape[2] : end] = tensor[0]

    def can_cut(self, seq: int) -> bool:
        return True

    def keep(self, source: int, seq: int, adapted: AdaptedModel, length: int) -> None:
        self._caches.reserve(seq, adapted.model, length, source)

    def free(self, seq: int) -> None:
        self._caches.free(seq)

    def token_bytes(self, seq: int) -> float:
        return SLACK * sum(tensor[0, :, 0].nbytes for tensor in self._caches.of(seq).tensors.values())


class Alone(Passes):
    """Runs one sequence at a time: recurrent state cannot be padded, nor a model's own attention code replaced."""

    def __init__(self) -> None:
        self._caches: dict[int, Any] = {}

    def run(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        return [self._run(piece) for piece in pieces]

    def _run(self, piece: Piece) -> torch.Tensor:
        model = piece.adapted.model
        arguments = forward_arguments(model.__class__)
        name = next((name for name in _CACHE_NAMES if name in arguments), "cache")
        held = self._caches[piece.seq] if piece.held else copy.deepcopy(piece.adapted.prefix)
        wanted = [piece.lead + index for index in piece.wanted]
        options = {name: held, "use_cache": True}
        if _is_own_code(model):  # It may count on what `generate` passes.
            options["attention_mask"] = torch.ones(1, piece.positions.stop, dtype=torch.long, device=model.device)
            if "position_ids" in arguments:
                options["position_ids"] = torch.tensor([piece.positions], device=model.device)
        if piece.rope is not None:
            options["position_ids"] = piece.rope[:, None].to(model.device)
        logits, output = _forward(model, [piece], wanted, options)
        self._caches[piece.seq] = next((output[name] for name in _CACHE_NAMES if name in output), None)
        return logits

    def can_extend(self, piece: Piece) -> bool:
        held, model = self._caches[piece.seq], piece.adapted.model
        if held is None or len(piece.tokens) == 1:
            return held is not None
        if piece.adapted.stepwise or _is_own_code(model):
            return False
        is_stateless = _holds_only(held, (*_ATTENTION, DummyLayer))  # Which stands for a layer that reads another's.
        return is_stateless or model.config.get_text_config().model_type in _RESUMING

    def can_cut(self, seq: int) -> bool:
        return _holds_only(self._caches[seq], (DynamicLayer,))

    def keep(self, source: int, seq: int, adapted: AdaptedModel, length: int) -> None:
        if seq != source:
            self._caches[seq] = copy.deepcopy(self._caches[source])
        if self.can_cut(seq):
            self._caches[seq].crop(length - self._caches[seq].get_seq_length())

    def free(self, seq: int) -> None:
        self._caches.pop(seq, None)

    def token_bytes(self, seq: int) -> float:
        layers = getattr(self._caches[seq], "layers", ())
        tensors = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        return sum(tensor.nbytes / tensor.shape[-2] for tensor in tensors if tensor is not None and tensor.numel())


def _holds_only(held: Any, kinds: tuple[type, ...]) -> bool:
    return type(held) is DynamicCache and all(type(layer) in kinds for layer in held.layers)


def _is_own_code(model: Any) -> bool:
    return not type(model).__module__.startswith("transformers.")


@cache
def forward_arguments(model_class: Any) -> frozenset[str]:
    return frozenset(inspect.signature(model_class.forward).parameters)


def _forward(model: Any, pieces: Sequence[Piece], wanted: list[int], options: dict[str, Any]) -> tuple[Any, Any]:
    """Run the pieces as one row, and the head on the wanted positions only."""
    ids, options = [torch.tensor(piece.tokens) for piece in pieces], options | pieces[0].inputs
    if any(piece.lead for piece in pieces):
        embed, prompt = model.get_input_embeddings(), pieces[0].adapted.prompt
        assert prompt is not None
        rows = [(prompt[: piece.lead], embed(own.to(model.device))) for piece, own in zip(pieces, ids, strict=True)]
        options["inputs_embeds"] = torch.cat([part.to(model.device) for row in rows for part in row])[None]
    else:
        options["input_ids"] = torch.cat(ids)[None].to(model.device)
    if "logits_to_keep" not in forward_arguments(model.__class__):
        output = model(**options, return_dict=True)
        return output.logits[0, wanted], output
    # A list, since accelerate would move a tensor to the first card, and the last layer may be on another.
    output = model(**options, logits_to_keep=wanted or [0])
    return output.logits[0, : len(wanted)], output


@contextmanager
def _mixed_loras(pieces: Sequence[Piece], spans: dict[int, range]) -> Iterator[None]:
    """While this is open, each adapted layer of the base adds every adapter's term to that adapter's own tokens."""
    terms = defaultdict(list)
    for adapted, members in itertools.groupby(pieces, key=lambda piece: piece.adapted):
        own = [spans[piece.seq] for piece in members]
        for module, (down, up) in adapted.loras.items():
            terms[module].append((slice(own[0].start, own[-1].stop), down, up))
    with ExitStack() as hooks:
        for module, own_terms in terms.items():
            hooks.enter_context(module.register_forward_hook(partial(_add_terms, own_terms)))
        yield


def _add_terms(terms: list[Any], _module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    given, result = inputs[0].flatten(0, -2), output.flatten(0, -2)
    for tokens, down, up in terms:
        result[tokens] += (given[tokens].to(down) @ down @ up).to(result.device)
    return result.view_as(output)
