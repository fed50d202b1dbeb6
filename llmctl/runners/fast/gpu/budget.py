"""How the memory that is free after loading is shared out."""

from dataclasses import dataclass

import torch

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.wording import size_text
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast.gpu.kv_cache import token_bytes
from llmctl.runners.fast.gpu.states import RESERVED, state_bytes
from llmctl.runners.sampler import ROWS_AT_ONCE


@dataclass(frozen=True)
class Budget:
    context: int
    capacity: int
    max_batch: int
    step_tokens: int
    states: int = 0  # Slots for the recurrent layers.


def share_out(runner_config: RunnerConfig, architecture: Architecture, dtype: torch.dtype, free: int) -> Budget:
    """The KV cache holds one whole context, or a full batch of short ones if that is more and there is room."""
    context = runner_config.context or architecture.context
    step_tokens = max(limits.GPU_STEP_TOKENS, runner_config.max_batch or 0)
    cached = token_bytes(architecture, dtype)
    # Attention gathers a layer's keys and values, both inside graphs and outside, and masks them for each new token.
    gathered = max(2 * block.kv_heads * block.head_size for block in architecture.find(Attention)) * dtype.itemsize
    scores = 10 * max(block.heads for block in architecture.find(Attention))  # Twice in fp32, and once more.
    each = cached + 2 * gathered + scores + step_tokens * (dtype.itemsize + 2)
    spare = free - _working_bytes(runner_config, architecture, dtype, step_tokens)
    states = _state_slots(architecture, runner_config.max_batch or limits.GPU_BATCH, spare)
    room = max(0, spare - (states + RESERVED) * state_bytes(architecture)) // each
    if room < (context if runner_config.max_seq else min(context, limits.GPU_SLOT_TOKENS)):
        device = runner_config.device
        message = f"The weights leave {size_text(free)} free on {device}, which holds {room:,} tokens of context."
        fixes = ["Free some of its memory"]
        fixes += [f"pass --max-seq {room}"] if room else []
        fixes += ["pass --quant nf4"] if runner_config.precision.quant == "none" else []
        raise LlmctlError(message, f"{', or '.join(fixes)}.", code="out_of_memory")
    if not runner_config.max_seq:  # Many models allow more than anyone means to set memory aside for.
        context = min(context, room, limits.GPU_CONTEXT)
    slot = min(context, limits.GPU_SLOT_TOKENS)
    max_batch = runner_config.max_batch or min(limits.GPU_BATCH, room // slot)
    return Budget(context, min(room, max(context, max_batch * slot)), max_batch, step_tokens, states)


def _state_slots(architecture: Architecture, max_batch: int, spare: int) -> int:
    """Two and a snapshot for each place in the batch, in up to half the memory; and at least one sequence's."""
    size = state_bytes(architecture)
    return size and max(2 + limits.SNAPSHOTS, min(3 * max_batch + limits.SNAPSHOTS, spare // 2 // size))


def _working_bytes(
    runner_config: RunnerConfig, architecture: Architecture, dtype: torch.dtype, step_tokens: int
) -> int:
    widest = max(architecture.projections, key=lambda projection: projection.rows * projection.columns)
    activations = step_tokens * (3 * widest.rows + 8 * architecture.hidden_size)
    # For many tokens bitsandbytes expands a matrix before it multiplies. Graphs keep their own room for that.
    expanded = 0 if runner_config.precision.quant == "none" else 2 * widest.rows * widest.columns
    # Fusing adds zeros, and the stacks are built anew beside the old ones.
    adapters = 3 * sum(tensor.size for adapter in runner_config.adapters for tensor in adapter.tensors.values())
    sampling = 5 * ROWS_AT_ONCE * architecture.vocab_size * 4
    return (activations + expanded + adapters) * dtype.itemsize + sampling + limits.GPU_SPARE_BYTES
