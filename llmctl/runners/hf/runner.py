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
from llmctl.runners.hf.passes import Alone, Packed, Passes, Piece
from llmctl.runners.hf.vision import Vision
from llmctl.system import hardware
from llmctl.system.quiet import quiet_libraries


@dataclass
class _Sequence:
    adapted: AdaptedModel
    tokens: list[int] = field(default_factory=list)
    held: int = 0  # How many of them the cache holds: all, unless they are waiting to be run again.
    is_long: bool = False  # Whether they were run with RoPE's frequencies for long sequences.


class TransformersRunner(Runner):
    def __init__(self, runner_config: RunnerConfig, reporter: Reporter = SILENT) -> None:
        quiet_libraries()  # Again, since importing a library resets its logger.
        torch.set_num_threads(runner_config.threads or min(torch.get_num_threads(), hardware.cpu_threads()))
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length, which is every step.
        self._config, self._reporter = runner_config, reporter
        memory.give_back()  # What another runner left.
        model = load_base(runner_config, reporter)
        self.parameters = model.num_parameters()
        expand_once(model, reporter)
        packs, token_bytes = _try_out(model)
        self._models: dict[str | None, AdaptedModel] = {None: AdaptedModel(model, packs)}
        self._sequences: dict[int, _Sequence] = {}
        self._packed, self._alone = Packed(), Alone()
        self._vision = Vision(model) if Vision.suits(model) else None
        self.reads_images = self._vision is not None

        on_cpu = model.device.type == "cpu"
        config = model.config.get_text_config()
        self._rope_type, self._short = _rope_switch(config)
        self.context = (
            runner_config.context or getattr(config, "max_position_embeddings", None) or limits.UNKNOWN_CONTEXT
        )
        self.max_batch = runner_config.max_batch or (limits.CPU_BATCH if on_cpu else limits.HF_GPU_BATCH)
        self.step_tokens = max(self.max_batch, limits.HF_CPU_STEP_TOKENS if on_cpu else limits.HF_GPU_STEP_TOKENS)
        # The rest is for activations and logits, and on a CPU for other programs.
        room = (0.5 if on_cpu else 0.8) * memory.free_bytes(weight.device for weight in model.parameters())
        self.capacity = max(1, min(int(room / max(token_bytes, 1)), self.context * self.max_batch))

    @torch.no_grad()
    def step(self, works: Sequence[Work]) -> list[Outcome]:
        outcomes = None
        try:
            outcomes = memory.if_it_fits(lambda: self._step(works))
        finally:
            for work in () if outcomes else works:
                self.free(work.seq)
        return outcomes or [Outcome(out_of_memory=True) for _ in works]

    def _step(self, works: Sequence[Work]) -> list[Outcome]:
        wanted: dict[int, dict[int, int]] = defaultdict(dict)  # By work: position -> row of its logits.
        for index, position in sampler.needed_rows(works):
            wanted[index].setdefault(position, len(wanted[index]))
        passes, logits = defaultdict[bool, list[Piece]](list), dict[int, torch.Tensor]()
        for index, work in enumerate(works):
            if not (piece := self._piece(work, list(wanted[index]))):
                continue
            parts = self._with_images(piece, work)
            if parts[0].inputs:
                logits[work.seq] = self._run_in_turn(parts)
            else:
                passes[self._sequences[work.seq].is_long] += parts
        for pieces in passes.values():
            results = self._passes(pieces[0].seq).run(pieces)
            logits |= dict(zip((piece.seq for piece in pieces), results, strict=True))

        def stacked(rows: list[sampler.Row]) -> torch.Tensor:
            return torch.stack([logits[works[i].seq][wanted[i][at]] for i, at in rows]).float()

        if self._config.device == "cpu":
            return sampler.conclude(works, lambda rows: stacked(rows).numpy())
        (on_device := DeviceSampler()).add(works, stacked)
        return list(on_device.outcomes().values())

    def _with_images(self, piece: Piece, work: Work) -> list[Piece]:
        if not (work.images and self._vision):
            return [piece]
        return list(self._vision.pieces(piece, self._sequences[work.seq].tokens, work.images))

    def _run_in_turn(self, parts: list[Piece]) -> torch.Tensor:
        passes, rows = self._passes(parts[0].seq), list[torch.Tensor]()
        for part in parts:
            if rows and not passes.can_extend(part):
                raise LlmctlError("With this model and adapter, a prompt can hold only one image.")
            rows += passes.run([part])
        return torch.cat(rows)

    def _piece(self, work: Work, wanted: list[int]) -> Piece | None:
        """What to run for a work. A sequence that must start again waits until some logits are wanted of it."""
        sequence = self._sequences.setdefault(work.seq, _Sequence(self._models[work.adapter]))
        before, was_long = len(sequence.tokens), sequence.is_long
        piece = Piece(work.seq, sequence.adapted, work.tokens, before, wanted)
        sequence.tokens.extend(work.tokens)
        sequence.is_long = piece.positions.stop > self._short
        is_stale = sequence.held < before or (self._rope_type == "longrope" and sequence.is_long != was_long)
        if before and (is_stale or not self._passes(work.seq).can_extend(piece)):
            self._passes(work.seq).free(work.seq)
            sequence.held = 0
            if not wanted:
                return None
            piece = replace(piece, tokens=sequence.tokens, held=0, wanted=[before + index for index in wanted])
        sequence.held = len(sequence.tokens)
        return piece

    def _passes(self, seq: int) -> Passes:
        return self._packed if self._sequences[seq].adapted.packs else self._alone

    def vocab_size(self, adapter: str | None) -> int:
        return fitting.vocabulary(self._models[adapter].model)

    @torch.no_grad()
    def add_adapter(self, key: str, adapter: Adapter) -> None:
        self._models[key] = adapt(self._models[None], adapter, self._config, self._reporter)

    def remove_adapter(self, key: str) -> None:
        self._models.pop(key, None)
        if self._vision:
            self._vision.forget()
        memory.give_back()

    @torch.no_grad()
    def free(self, seq: int) -> None:
        if seq in self._sequences:
            self._passes(seq).free(seq)
            del self._sequences[seq]

    def close(self) -> None:
        self._packed, self._alone = Packed(), Alone()
        self._sequences.clear()
        self._models.clear()
        self._vision = None
        memory.give_back()

    def reusable(self, seq: int, length: int) -> int:
        held = self._sequences[seq].held if seq in self._sequences else 0
        if length >= held:
            return held
        return length if self._passes(seq).can_cut(seq) else 0

    @torch.no_grad()
    def fork(self, source: int, seq: int, length: int) -> None:
        if not length:
            self.free(seq)
            return
        origin = self._sequences[source]
        try:
            self._passes(source).keep(source, seq, origin.adapted, origin.adapted.virtual_tokens + length)
            held = length
        except (MemoryError, RuntimeError) as error:
            if not memory.is_out_of_memory(error):
                raise
            self._passes(source).free(seq)
            held = 0  # Its next step runs it again, and can fail it properly.
        self._sequences[seq] = replace(origin, tokens=origin.tokens[:length], held=held)

    def truncate(self, seq: int, length: int) -> None:
        self.fork(seq, seq, length)

    def group(self, adapter: str | None) -> Hashable:
        return None if self._models[adapter].model is self._models[None].model else adapter

    def virtual_tokens(self, adapter: str | None) -> int:
        return self._models[adapter].virtual_tokens


def _rope_switch(config: Any) -> tuple[str | None, float]:
    """Some kinds of RoPE change frequencies for a whole pass once any position in it is past a limit."""
    rope = getattr(config, "rope_parameters", None) or {}
    kind = rope.get("rope_type")
    if kind == "longrope":
        return kind, rope["original_max_position_embeddings"]
    return kind, config.max_position_embeddings if kind == "dynamic" else math.inf


@torch.no_grad()
def _try_out(model: Any) -> tuple[bool, float]:
    """Run two tokens, to learn whether sequences can be packed and what a token's cache weighs."""

    def weigh(passes: Passes) -> float:
        passes.run([Piece(0, AdaptedModel(model, isinstance(passes, Packed)), [0, 0])])
        return passes.token_bytes(0)

    if Packed.suits(model):
        with suppress(AttributeError, LookupError, RuntimeError, TypeError):  # It works on its mask by itself, say.
            return True, weigh(Packed())
    try:
        return False, weigh(Alone())
    except Exception as error:
        message = f"The model loads, but does not run on transformers {transformers.__version__}: {summary(error)}"
        raise LlmctlError(message, code="base_unrunnable") from error
