"""The Runner on transformers, peft and bitsandbytes."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers

from llmctl.adapters.adapter import Adapter
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, summary
from llmctl.core.reporter import SILENT, Reporter
from llmctl.runners import memory, sampler
from llmctl.runners.base import Outcome, Runner, Work
from llmctl.runners.config import RunnerConfig
from llmctl.runners.device_sampler import DeviceSampler
from llmctl.runners.hf import fitting
from llmctl.runners.hf.adapters import AdaptedModel, adapt
from llmctl.runners.hf.model import expand_once, load_base
from llmctl.runners.hf.passes import Chunk, PackedPasses, Passes, SeparatePasses
from llmctl.runners.hf.vision import Vision
from llmctl.system import hardware
from llmctl.system.quiet import quiet_libraries


@dataclass
class _Sequence:
    adapted: AdaptedModel
    tokens: list[int] = field(default_factory=list)
    cached: int = 0  # How many of the tokens the cache holds: all, unless they are waiting to be run again.
    is_long: bool = False  # Whether they were run with RoPE's frequencies for long sequences.


class TransformersRunner(Runner):
    """Runs any causal model that transformers has, with any PEFT method, on any device."""

    def __init__(self, runner_config: RunnerConfig, reporter: Reporter = SILENT) -> None:
        quiet_libraries()  # Again, since importing a library resets its logger.
        torch.set_num_threads(runner_config.threads or min(torch.get_num_threads(), hardware.cpu_threads()))
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length, which is every step.
        self._config = runner_config
        self._reporter = reporter
        memory.give_back()  # An earlier runner may have left some in the allocator.
        model = load_base(runner_config, reporter)
        self.parameters = model.num_parameters()
        expand_once(model, reporter)
        can_pack, token_bytes = _trial_run(model)
        self._models: dict[str | None, AdaptedModel] = {None: AdaptedModel(model, can_pack)}
        self._sequences: dict[int, _Sequence] = {}
        self._packed = PackedPasses()
        self._separate = SeparatePasses()
        self._vision = Vision(model) if Vision.suits(model) else None
        self.has_tower = self._vision is not None
        self._rope_type, self._longest_short = _rope_switch(model.config.get_text_config())
        self._set_limits(model, token_bytes)

    def _set_limits(self, model: Any, token_bytes: float) -> None:
        on_cpu = model.device.type == "cpu"
        trained_context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.context = self._config.context or trained_context or limits.UNKNOWN_CONTEXT
        self.max_batch = self._config.max_batch or (limits.CPU_BATCH if on_cpu else limits.HF_GPU_BATCH)
        self.step_tokens = max(self.max_batch, limits.HF_CPU_STEP_TOKENS if on_cpu else limits.HF_GPU_STEP_TOKENS)
        share = limits.HF_CPU_KV_SHARE if on_cpu else limits.HF_GPU_KV_SHARE
        cache_bytes = share * memory.free_bytes(weight.device for weight in model.parameters())
        tokens_that_fit = int(cache_bytes / max(token_bytes, 1))
        self.capacity = max(1, min(tokens_that_fit, self.context * self.max_batch))

    @torch.no_grad()
    def step(self, works: Sequence[Work]) -> list[Outcome]:
        outcomes = None
        try:
            outcomes = memory.if_it_fits(lambda: self._step(works))
        finally:
            if not outcomes:
                for work in works:
                    self.free(work.seq)
        return outcomes or [Outcome(out_of_memory=True) for _ in works]

    def _step(self, works: Sequence[Work]) -> list[Outcome]:
        # For each work, the positions whose logits are needed, each with its row in that work's logits.
        logit_rows: list[dict[int, int]] = [{} for _ in works]
        for index, position in sampler.needed_rows(works):
            logit_rows[index].setdefault(position, len(logit_rows[index]))
        logits = self._run_model(works, [list(rows) for rows in logit_rows])

        def stacked(rows: list[sampler.Row]) -> torch.Tensor:
            chosen = [logits[works[index].seq][logit_rows[index][position]] for index, position in rows]
            return torch.stack(chosen).float()

        if head := self._models[works[0].adapter].head:  # Such an adapter is a group of its own.
            pooled = {row[0]: head.outcome(stacked([row])[0].cpu().numpy()) for row in sampler.pooled_rows(works)}
            return [pooled.get(index, Outcome()) for index in range(len(works))]
        if self._config.device == "cpu":
            return sampler.conclude(works, lambda rows: stacked(rows).numpy())
        device_sampler = DeviceSampler()
        device_sampler.add(works, stacked)
        return list(device_sampler.outcomes().values())

    def _run_model(self, works: Sequence[Work], positions: list[list[int]]) -> dict[int, torch.Tensor]:
        """Runs the works in as few passes as can be. Returns, by sequence, the logits at each work's `positions`."""
        logits = {}
        text_chunks = defaultdict[bool, list[Chunk]](list)  # By `is_long`, since a pass has one set of frequencies.
        for work, logits_at in zip(works, positions, strict=True):
            chunk = self._next_chunk(work, logits_at)
            if not chunk:
                continue
            parts = self._split_at_images(chunk, work)
            if parts[0].image_inputs:
                logits[work.seq] = self._run_in_turn(parts)
            else:
                text_chunks[self._sequences[work.seq].is_long] += parts
        for chunks in text_chunks.values():
            results = self._passes(chunks[0].seq).run(chunks)
            logits |= {chunk.seq: result for chunk, result in zip(chunks, results, strict=True)}
        return logits

    def _split_at_images(self, chunk: Chunk, work: Work) -> list[Chunk]:
        if not (work.images and self._vision):
            return [chunk]
        return list(self._vision.split(chunk, self._sequences[work.seq].tokens, work.images))

    def _run_in_turn(self, parts: list[Chunk]) -> torch.Tensor:
        """Runs the parts of one sequence, each in a pass of its own, and returns all their logits."""
        passes = self._passes(parts[0].seq)
        logits: list[torch.Tensor] = []
        for part in parts:
            if logits and not passes.can_extend(part):
                raise LlmctlError("With this model and adapter, a prompt can hold only one image.")
            logits += passes.run([part])
        return torch.cat(logits)

    def _next_chunk(self, work: Work, logits_at: list[int]) -> Chunk | None:
        """Adds a work's tokens to its sequence, and returns the chunk to run for them.

        If the cache cannot be extended, the chunk is the whole sequence. That is put off, and None is returned, until
        some logits are needed.
        """
        sequence = self._sequences.setdefault(work.seq, _Sequence(self._models[work.adapter]))
        passes = self._passes(work.seq)
        old_length = len(sequence.tokens)
        was_long = sequence.is_long
        chunk = Chunk(work.seq, sequence.adapted, work.tokens, old_length, logits_at)
        sequence.tokens.extend(work.tokens)
        sequence.is_long = chunk.positions.stop > self._longest_short
        keys_have_changed = self._rope_type == "longrope" and sequence.is_long != was_long
        is_stale = sequence.cached < old_length or keys_have_changed
        if old_length and (is_stale or not passes.can_extend(chunk)):
            passes.free(work.seq)
            sequence.cached = 0
            if not logits_at:
                return None
            chunk = replace(chunk, tokens=sequence.tokens, cached=0, logits_at=[old_length + at for at in logits_at])
        sequence.cached = len(sequence.tokens)
        return chunk

    def _passes(self, seq: int) -> Passes:
        return self._packed if self._sequences[seq].adapted.can_pack else self._separate

    def vocab_size(self, adapter: str | None) -> int:
        return fitting.vocab_size(self._models[adapter].model)

    @torch.no_grad()
    def add_adapter(self, key: str, adapter: Adapter) -> None:
        self._models[key] = adapt(self._models[None], adapter, self._config, self._reporter)

    def remove_adapter(self, key: str) -> None:
        self._models.pop(key, None)
        if self._vision:
            self._vision.clear_cache()
        memory.give_back()

    @torch.no_grad()
    def free(self, seq: int) -> None:
        if seq in self._sequences:
            self._passes(seq).free(seq)
            del self._sequences[seq]

    def close(self) -> None:
        self._packed = PackedPasses()
        self._separate = SeparatePasses()
        self._sequences.clear()
        self._models.clear()
        self._vision = None
        memory.give_back()

    def reusable(self, seq: int, length: int) -> int:
        cached = self._sequences[seq].cached if seq in self._sequences else 0
        if length >= cached:
            return cached
        return length if self._passes(seq).can_truncate(seq) else 0

    @torch.no_grad()
    def fork(self, source: int, seq: int, length: int) -> None:
        if not length:
            self.free(seq)
            return
        origin = self._sequences[source]
        try:
            self._passes(source).fork(source, seq, origin.adapted, origin.adapted.virtual_tokens + length)
            cached = length
        except (MemoryError, RuntimeError) as error:
            if not memory.is_out_of_memory(error):
                raise
            self._passes(source).free(seq)
            cached = 0  # The sequence's next step computes it again, and can report a lack of memory.
        self._sequences[seq] = replace(origin, tokens=origin.tokens[:length], cached=cached)

    def truncate(self, seq: int, length: int) -> None:
        self.fork(seq, seq, length)

    def group(self, adapter: str | None) -> Hashable:
        adapted = self._models[adapter]
        return None if adapted.model is self._models[None].model and not adapted.head else adapter

    def virtual_tokens(self, adapter: str | None) -> int:
        return self._models[adapter].virtual_tokens


def _rope_switch(config: Any) -> tuple[str | None, float]:
    """Returns the kind of RoPE, and the length past which it changes its frequencies for a whole pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    kind = rope.get("rope_type")
    if kind == "longrope":
        return kind, rope["original_max_position_embeddings"]
    if kind == "dynamic":
        return kind, config.max_position_embeddings
    return kind, math.inf


@torch.no_grad()
def _trial_run(model: Any) -> tuple[bool, float]:
    """Runs two tokens. Returns whether the model's sequences can be packed, and the bytes of cache for a token."""

    def token_bytes(passes: Passes) -> float:
        adapted = AdaptedModel(model, can_pack=isinstance(passes, PackedPasses))
        passes.run([Chunk(0, adapted, [0, 0])])
        return passes.token_bytes(0)

    if PackedPasses.suits(model):
        # Packing fails in a model that works on its mask by itself, for example.
        with suppress(AttributeError, LookupError, RuntimeError, TypeError):
            return True, token_bytes(PackedPasses())
    try:
        return False, token_bytes(SeparatePasses())
    except Exception as error:
        message = f"The model loads, but does not run on transformers {transformers.__version__}: {summary(error)}"
        raise LlmctlError(message, code="base_unrunnable") from error
