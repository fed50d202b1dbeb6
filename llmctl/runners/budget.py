"""The one budget of a card's memory. The plan and the fast runner both go by it.

It imports no torch. A card's free memory, less CUDA's own and GPU_SPARE_BYTES, goes in this order to the weights, the
adapters and a step's working memory, a short context, the vision tower, and then to more states and context.
"""

import math
from dataclasses import dataclass

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.wording import size_text
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Attention, DeltaNet, Recurrent, ShortConvolution
from llmctl.models.shape import Shape, first_count, text_config
from llmctl.runners import sizes
from llmctl.runners.config import RunnerConfig
from llmctl.runners.sizes import FP32_BYTES, float_bytes

STATES_IN_A_STEP = 2  # A prefill reads one of a sequence's recurrent states and writes another.
_LEAST_STATES = STATES_IN_A_STEP + limits.SNAPSHOTS  # What one sequence may hold.
_ALLOCATED_SHARE = 1.02  # What the weights take in torch's allocator, which rounds its blocks up.
_ROWS_NEVER_EXPANDED = 4  # Up to this many, bitsandbytes multiplies by the codes themselves on every card.

# A pass's tensors for each token. tests/gpu/test_gpu_budget.py holds all these figures to what steps really take.
_WIDEST_OUTPUTS = 2.5  # The widest projection's output, its parts before they are joined, and its activation.
_HIDDEN_STATES = 8
_LAYER_INPUTS = 5  # Copies of the per-layer embeddings.
_DELTA_NET_BYTES = 32  # For each output of its projection. The convolution is done in fp32, on every tap at once.
# The sampler's bytes for each logit of a row.
_SCORING_BYTES = 16  # The logits, their copy in fp32, their log-softmax, and the last chunk's logits.
_SORTING_BYTES = 48  # The sorted values and their ids, the running sums, and the sort's own buffers on a card.
# Attention's bytes for each token of the context.
_SCORE_BYTES = 10  # For each head: its score twice in fp32, and once more in 16 bits.
_MASK_FLAGS = 2  # For each token of a prefill: the booleans that its mask is made from.
_TABLE_BYTES = 26  # For each row of a batch: the token's slot three times in int64, and its mask.


@dataclass(frozen=True)
class CardBudget:
    """The limits that the fast runner keeps to on a card."""

    context: int  # The longest sequence, in tokens.
    capacity: int  # The tokens that the KV cache holds.
    max_batch: int
    step_tokens: int
    states: int = 0  # Slots for the recurrent layers.
    image_bytes: int = 0  # What is left free for the vision tower, which the first image loads.


@dataclass(frozen=True)
class MemoryNeed:
    """The bytes that a model needs of its cards."""

    weights: int
    running: int  # The adapters, a step's working memory, and the promised context.
    images: int = 0  # What must be free beyond those for an image to be answered. It is 0 with no vision tower.

    @property
    def for_text(self) -> int:
        return self.weights + self.running


@dataclass(frozen=True)
class _RunningNeed:
    """The bytes that the fast runner holds beyond its weights and states, during one kind of work."""

    fixed: int
    for_each_token: int  # Of the KV cache's capacity.

    def bytes_for(self, tokens: int) -> int:
        return self.fixed + tokens * self.for_each_token

    def tokens_within(self, available_bytes: int) -> int:
        return (available_bytes - self.fixed) // self.for_each_token


def promised_context(config: RunnerConfig, longest: int | None = None) -> int:
    """Returns the context that a model must get to count as fitting: --max-seq, or enough for a short chat."""
    longest = config.context or longest or limits.UNKNOWN_CONTEXT
    return longest if config.max_seq else min(longest, limits.GPU_SHORT_CONTEXT)


def fast_need(config: RunnerConfig, architecture: Architecture) -> MemoryNeed:
    """Returns what the fast runner needs. With that much, `share_out` gives at least the promised context."""
    weights = math.ceil(_ALLOCATED_SHARE * sizes.fast_weight_bytes(config, architecture))
    return MemoryNeed(weights, _promised_bytes(config, architecture), _tower_bytes(config))


def transformers_need(config: RunnerConfig, shape: Shape) -> MemoryNeed:
    """Returns what the transformers runner needs of all its cards together. It sets no memory aside."""
    base_config = config.base.config or {}
    weights = sizes.transformers_weight_bytes(config, shape)
    images = 0
    if config.base.has_tower:
        tower_weights = sizes.vision_tower_weights(base_config) + sizes.audio_tower_weights(base_config)
        weights += tower_weights * float_bytes(config.precision)
        images = limits.GPU_IMAGE_BYTES
    cards = max(1, len(config.cards))
    adapters = sum(sizes.transformers_adapter_bytes(adapter, config.precision) for adapter in config.adapters)
    kv_cache = math.ceil(promised_context(config) * _transformers_token_bytes(config, shape) / limits.HF_GPU_KV_SHARE)
    running = adapters + kv_cache + cards * limits.GPU_TRANSFORMERS_STEP_BYTES
    # No module is split over two cards, so each card but the last may be left with a gap nearly as large as one.
    gaps = (cards - 1) * max(shape.vocab * shape.hidden * float_bytes(config.precision), weights // shape.layers)
    return MemoryNeed(math.ceil(_ALLOCATED_SHARE * weights), max(running, gaps), images)


def share_out(config: RunnerConfig, architecture: Architecture, free: int) -> CardBudget:
    """Shares out the bytes that the fast runner's weights leave, or raises `out_of_memory` if they are too few.

    The KV cache holds one whole context, or a full batch of short ones if that is more and there is room.
    """
    longest = config.context or architecture.context
    promised_bytes = _promised_bytes(config, architecture)
    tower_bytes = _tower_bytes(config)
    image_bytes = tower_bytes if free >= promised_bytes + tower_bytes else 0
    for_text = free - image_bytes
    states = _state_slots(config, architecture, for_text - promised_bytes)
    for_tokens = for_text - _state_pool_bytes(architecture, states)
    batch = min(_wanted_batch(config), states // STATES_IN_A_STEP) if states else _wanted_batch(config)
    tokens = max(0, min(need.tokens_within(for_tokens) for need in _needs_in_turn(config, architecture, batch)))
    least = longest if config.max_seq else min(longest, limits.GPU_SLOT_TOKENS)
    if tokens < least:
        raise _too_little_memory(config, free, tokens)
    # Many models allow a longer context than anyone means to set memory aside for.
    context = longest if config.max_seq else min(longest, tokens, limits.GPU_CONTEXT)
    request_tokens = min(context, limits.GPU_SLOT_TOKENS)
    max_batch = config.max_batch or min(batch, tokens // request_tokens)
    capacity = min(tokens, max(context, max_batch * request_tokens))
    return CardBudget(context, capacity, max_batch, _step_tokens(config), states, image_bytes)


def _too_little_memory(config: RunnerConfig, free: int, tokens: int) -> LlmctlError:
    left = size_text(max(0, free))
    message = f"The weights leave {left} free on {config.device}, which holds {tokens:,} tokens of context."
    fixes = ["Free some of its memory"]
    if tokens:
        fixes.append(f"pass --max-seq {tokens}")
    if config.precision.quant == "none":
        fixes.append("pass --quant nf4")
    return LlmctlError(message, f"{', or '.join(fixes)}.", code="out_of_memory")


def _wanted_batch(config: RunnerConfig) -> int:
    """Returns how many requests should run at once. One user asks at most the base and each adapter together."""
    if config.max_batch:
        return config.max_batch
    return min(1 + len(config.adapters), limits.GPU_BATCH) if config.one_user else limits.GPU_BATCH


def _step_tokens(config: RunnerConfig) -> int:
    return max(limits.GPU_STEP_TOKENS, config.max_batch or 0)


# What images take


def _tower_bytes(config: RunnerConfig) -> int:
    """Returns the bytes that the fast runner's vision tower takes from the first image on. It is 0 with no tower."""
    if not config.base.has_tower:
        return 0
    return math.ceil(_ALLOCATED_SHARE * sizes.fast_tower_bytes(config)) + limits.GPU_IMAGE_BYTES


# What sequences take


def caching_layers(architecture: Architecture) -> list[Attention]:
    """Returns the attention blocks that write keys and values, rather than read another layer's."""
    return [block for block in architecture.find(Attention) if block.projected != "q"]


def cached_token_bytes(architecture: Architecture, bytes_each: int) -> int:
    """Returns the bytes of one token's keys and values in all layers, at `bytes_each` for a number."""
    return sum(2 * block.kv_heads * block.head_size for block in caching_layers(architecture)) * bytes_each


def state_shapes(block: Recurrent) -> tuple[tuple[int, ...], ...]:
    """Returns the shapes of one layer's recurrent state on a card: for a DeltaNet, of `DeltaState`'s fields."""
    channels, _, taps = block.convolution.shape
    if not isinstance(block, DeltaNet):
        return ((taps - 1, channels),)
    rows = (block.value_heads, block.key_size)
    return (*rows, block.value_size), (*rows, 1), (taps - 1, channels)


def state_bytes(architecture: Architecture) -> int:
    """Returns the bytes of one sequence's recurrent state in all layers."""
    return FP32_BYTES * sum(math.prod(shape) for block in architecture.find(Recurrent) for shape in state_shapes(block))


def _state_pool_bytes(architecture: Architecture, slots: int) -> int:
    return (slots + 1) * state_bytes(architecture)  # The pool also holds the state of an empty sequence.


def _state_slots(config: RunnerConfig, architecture: Architecture, unpromised_bytes: int) -> int:
    """Returns the number of recurrent states to hold, which is 0 for a model with no recurrent layers.

    Each request wants those of a step and one snapshot. Past one sequence's, they get up to half of `unpromised_bytes`.
    """
    bytes_each = state_bytes(architecture)
    if not bytes_each:
        return 0
    wanted = (STATES_IN_A_STEP + 1) * _wanted_batch(config) + limits.SNAPSHOTS
    affordable = _LEAST_STATES + max(0, unpromised_bytes) // 2 // bytes_each
    return min(wanted, affordable)


def _promised_bytes(config: RunnerConfig, architecture: Architecture) -> int:
    """Returns the bytes, beyond the weights, with which the fast runner gives one sequence the promised context."""
    tokens = promised_context(config, architecture.context)
    most = max(need.bytes_for(tokens) for need in _needs_in_turn(config, architecture, _wanted_batch(config)))
    return most + _state_pool_bytes(architecture, _LEAST_STATES)


def _transformers_token_bytes(config: RunnerConfig, shape: Shape) -> int:
    """Returns the bytes of one token's keys and values, by the usual names of their sizes if the family is unknown."""
    bytes_each = float_bytes(config.precision)
    if shape.architecture:
        return cached_token_bytes(shape.architecture, bytes_each)
    text = text_config(config.base.config or {})
    heads = first_count(text, "num_attention_heads", "n_head", "n_heads") or 1
    kv_heads = first_count(text, "num_key_value_heads") or heads
    head_size = first_count(text, "head_dim") or shape.hidden // heads
    return 2 * shape.layers * kv_heads * head_size * bytes_each


# What the fast runner takes as it works


def _needs_in_turn(config: RunnerConfig, architecture: Architecture, batch: int) -> list[_RunningNeed]:
    """Returns what must fit during each kind of work, with at most `batch` requests running.

    A prefill's attention, its recurrent layers, the sampler and the loading of an adapter take turns at the working
    memory. The adapters, the KV cache and a decode pass's memory, which its graph keeps, are held throughout.
    """
    precision = config.precision
    loras = sum(sizes.fast_adapter_bytes(adapter, architecture, precision) for adapter in config.adapters)
    heads = sum(sizes.saved_head_bytes(adapter, architecture, precision) for adapter in config.adapters)
    matrices = sizes.fast_matrices(config, architecture)
    # For more than a few tokens, bitsandbytes expands a matrix and its scales before it multiplies.
    largest_quantised = max((matrix.weights for matrix in matrices if matrix.is_quantised), default=0)
    expanded = largest_quantised * float_bytes(precision) + largest_quantised // 8
    in_projections = _projection_activation_bytes(config, architecture)
    in_recurrence = _recurrent_activation_bytes(config, architecture)

    decode = max(in_projections, in_recurrence) * (batch + 7)  # A batch is padded by up to 7 rows.
    if batch > _ROWS_NEVER_EXPANDED:
        decode += expanded
    held = loras + heads + decode
    gathered = _gathered_bytes(config, architecture)
    scores = _SCORE_BYTES * max(block.heads for block in architecture.find(Attention))
    in_decode = gathered + scores + _TABLE_BYTES * batch
    held_for_token = cached_token_bytes(architecture, float_bytes(precision)) + in_decode

    step_tokens = _step_tokens(config)
    windows = {block.window for block in architecture.find(Attention)}
    masks = step_tokens * (len(windows) * float_bytes(precision) + _MASK_FLAGS)
    sampling = _sampling_bytes(config, architecture, batch) + (expanded if matrices[-1].is_quantised else 0)
    adding = loras  # The stacks are built anew beside their parts.
    if any(adapter.config.get("use_dora") for adapter in config.adapters):
        widest = max(projection.columns for projection in architecture.projections)
        row_norms = (largest_quantised + limits.GPU_DORA_ROWS * widest) * FP32_BYTES  # Freed before the stacking.
        adding = max(adding, row_norms)
    return [
        _RunningNeed(held + expanded + in_projections * step_tokens, held_for_token + masks + gathered),
        _RunningNeed(held + expanded + in_recurrence * step_tokens, held_for_token + masks),
        _RunningNeed(held + sampling, held_for_token),
        _RunningNeed(held + adding, held_for_token),
    ]


def _gathered_bytes(config: RunnerConfig, architecture: Architecture) -> int:
    """Returns the bytes of a token's keys and values in the widest layer, which attention copies out of the cache."""
    widest = max(2 * block.kv_heads * block.head_size for block in architecture.find(Attention))
    return widest * float_bytes(config.precision)


def _projection_activation_bytes(config: RunnerConfig, architecture: Architecture) -> int:
    """Returns the most bytes that a pass holds for each of its tokens in attention or an MLP."""
    widest = max(projection.rows for projection in architecture.projections)
    return _lasting_bytes(config, architecture) + math.ceil(_WIDEST_OUTPUTS * widest) * float_bytes(config.precision)


def _recurrent_activation_bytes(config: RunnerConfig, architecture: Architecture) -> int:
    """Returns the most bytes that a pass holds for each of its tokens in a recurrent layer."""
    in_delta_net = max((block.qkvz.rows for block in architecture.find(DeltaNet)), default=0) * _DELTA_NET_BYTES
    in_convolution = max(map(_convolution_bytes, architecture.find(ShortConvolution)), default=0)
    return _lasting_bytes(config, architecture) + max(in_delta_net, in_convolution)


def _lasting_bytes(config: RunnerConfig, architecture: Architecture) -> int:
    """Returns the bytes that a pass holds for each of its tokens in every layer."""
    per_layer = architecture.layer_embedding.table.width if architecture.layer_embedding else 0
    return (_HIDDEN_STATES * architecture.hidden_size + _LAYER_INPUTS * per_layer) * float_bytes(config.precision)


def _convolution_bytes(block: ShortConvolution) -> int:
    """Returns a token's bytes in a short convolution: b, c and x twice, a product for each tap, and two results."""
    channels, _, taps = block.convolution.shape
    return (2 * block.input.rows + (taps + 2) * channels) * FP32_BYTES


def _sampling_bytes(config: RunnerConfig, architecture: Architecture, batch: int) -> int:
    """Returns the most bytes that scoring or drawing takes, with the hidden states that their logits come from."""
    scoring = limits.GPU_LOGIT_ROWS * _SCORING_BYTES
    drawing = min(batch, limits.GPU_LOGIT_ROWS) * _SCORING_BYTES + min(batch, limits.GPU_SORTED_ROWS) * _SORTING_BYTES
    for_each_token_id = max(scoring, drawing)
    hidden_states = _step_tokens(config) * architecture.hidden_size * float_bytes(config.precision)
    return architecture.vocab_size * for_each_token_id + hidden_states
