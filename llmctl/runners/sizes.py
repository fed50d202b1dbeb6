"""The bytes that a base's weights, its towers and its adapters take on a card. Only configs and shapes are read."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.convert import vision_keys
from llmctl.core import limits
from llmctl.core.precision import Precision
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Parameter, Projection
from llmctl.models.names import EMBEDDING, HEAD, text_name
from llmctl.models.shape import Shape, first_count, text_config
from llmctl.runners.config import RunnerConfig
from llmctl.runners.quantised import quantisation_rule

FP32_BYTES = 4
# The bytes for each weight, with its share of the scales. A block of 64 weights has a scale of 4 bytes. Double
# quantisation makes that 1 byte, and adds 4 bytes for each 256 scales.
_FOUR_BIT_BYTES = 0.5 + 4 / 64
_DOUBLY_QUANTISED_BYTES = 0.5 + (1 + 4 / 256) / 64
_INT8_BYTES = 1.03
_MERGED_PATCHES = 4  # The most patches that a projector joins into one token.
_AUDIO_LAYER_SQUARES = 24  # A conformer layer's weights, in squares of its width.


class MatrixSize(NamedTuple):
    """A matrix that one launch multiplies by."""

    weights: int
    bytes: int
    is_quantised: bool


def float_bytes(precision: Precision) -> int:
    """Returns the size of a number in the type that the model computes in."""
    return 2 if precision.dtype in ("bf16", "fp16") else FP32_BYTES


def fast_weight_bytes(config: RunnerConfig, architecture: Architecture) -> int:
    """Returns the bytes that the fast runner's weights take on the card. Embeddings stay on the host, unless tied."""
    parameters = sum(math.prod(parameter.shape) for parameter in architecture.find(Parameter))
    biases = sum(projection.rows for projection in architecture.projections if projection.has_bias)
    small = (parameters + biases) * FP32_BYTES
    return small + sum(matrix.bytes for matrix in fast_matrices(config, architecture))


def fast_matrices(config: RunnerConfig, architecture: Architecture) -> list[MatrixSize]:
    """Returns the matrices of the fast runner, which fuses most projections' modules. The head is the last."""
    is_quantised = quantisation_rule(config.base, architecture, config.precision)
    projections = [*architecture.projections, architecture.head]
    return [matrix for projection in projections for matrix in _matrices(projection, config.precision, is_quantised)]


def _matrices(projection: Projection, precision: Precision, is_quantised: Callable[[str], bool]) -> list[MatrixSize]:
    """Returns a projection's modules as one matrix or as several, as `GpuWeights` holds them."""
    modules = []
    for name, rows in projection.modules.items():
        weights = rows * projection.columns
        quantised = is_quantised(name)
        bytes_each = _quantised_bytes(precision) if quantised else float_bytes(precision)
        modules.append(MatrixSize(weights, int(weights * bytes_each), quantised))
    if len(modules) == 1 or len({module.is_quantised for module in modules}) > 1:
        return modules
    weights = projection.rows * projection.columns
    if not modules[0].is_quantised:
        return [MatrixSize(weights, weights * float_bytes(precision), False)]
    if all(module.weights >= limits.GPU_UNFUSED_WEIGHTS for module in modules):
        return modules
    return [MatrixSize(weights, int(weights * _FOUR_BIT_BYTES), True)]


def transformers_weight_bytes(config: RunnerConfig, shape: Shape) -> int:
    """Returns the bytes of the language model's weights in transformers, which has all its tables on the card."""
    precision = config.precision
    quantised = _quantised_weights(config, shape)
    floats = shape.parameters - quantised + _unlisted_table_weights(config, shape)
    return int(quantised * _quantised_bytes(precision)) + floats * float_bytes(precision)


def _quantised_weights(config: RunnerConfig, shape: Shape) -> int:
    """Returns how many of the linear layers' weights transformers holds quantised."""
    stored = (config.base.config or {}).get("quantization_config")
    if isinstance(stored, dict) and stored.get("bits") == 4:  # GPTQ and AWQ, which are loaded as they are.
        return shape.linear_parameters
    if not shape.architecture:
        return 0 if config.precision.quant == "none" else shape.linear_parameters
    is_quantised = quantisation_rule(config.base, shape.architecture, config.precision)
    return sum(rows * columns for name, (rows, columns) in shape.architecture.linears.items() if is_quantised(name))


def _unlisted_table_weights(config: RunnerConfig, shape: Shape) -> int:
    """Returns the weights of per-layer embeddings that the shape of an unknown family leaves out, as Gemma 3n's."""
    if shape.architecture:
        return 0
    text = text_config(config.base.config or {})
    rows = first_count(text, "vocab_size_per_layer_input")
    return rows * shape.layers * first_count(text, "hidden_size_per_layer_input")


def _quantised_bytes(precision: Precision) -> float:
    if precision.quant == "int8":
        return _INT8_BYTES
    return _DOUBLY_QUANTISED_BYTES if precision.double_quant else _FOUR_BIT_BYTES


def fast_adapter_bytes(adapter: Adapter, architecture: Architecture, precision: Precision) -> int:
    """Returns the bytes that an adapter takes on the card under the fast runner.

    The LoRAs of a projection's modules are fused, so each rank takes a value for every row of the whole projection.
    """
    ranks = {text_name(module): rank for module, rank in keys.lora_ranks(adapter.tensors).items()}
    values = ranks.get(EMBEDDING, 0) * (architecture.vocab_size + architecture.hidden_size)
    for projection in (*architecture.projections, architecture.head):
        if rank := sum(ranks.get(module, 0) for module in projection.modules):
            rank += -rank % limits.GPU_RANK_MULTIPLE
            values += rank * (projection.rows + projection.columns)
            if adapter.config.get("use_dora") or adapter.config.get("lora_bias"):
                values += 4 * projection.rows  # A gain and a shift, for the adapter and for the bare base.
    return values * float_bytes(precision)


def saved_head_bytes(adapter: Adapter, architecture: Architecture, precision: Precision) -> int:
    """Returns the bytes of a whole head that an adapter saved. A saved embedding counts only if it may be the head."""
    heads = (HEAD, EMBEDDING) if architecture.tied else (HEAD,)
    sizes = [0]
    for key, tensor in adapter.tensors.items():
        module, part = keys.split(key)
        if text_name(module) in heads and part in ("weight", "base_layer.weight"):
            sizes.append(tensor.size)
    return max(sizes) * float_bytes(precision)


def transformers_adapter_bytes(adapter: Adapter, precision: Precision) -> int:
    """Returns the bytes that an adapter takes under peft, which keeps LoRAs in fp32 and saved modules as the base's."""
    return sum(
        tensor.size * (FP32_BYTES if "lora_" in key else float_bytes(precision))
        for key, tensor in adapter.tensors.items()
    )


def fast_tower_bytes(config: RunnerConfig) -> int:
    """Returns about how many bytes the vision tower takes beside the fast runner, with the adapters' tensors for it.

    A list of modules that stay unquantised is taken to name the tower, as nearly all such lists do.
    """
    precision = config.precision
    is_quantised = precision.is_four_bit and precision.skip_modules is None and not config.plain_towers
    bytes_each = _FOUR_BIT_BYTES if is_quantised else float_bytes(precision)
    trained = sum(adapter.tensors[key].size for adapter in config.adapters for key in vision_keys(adapter.tensors))
    return math.ceil(vision_tower_weights(config.base.config or {}) * bytes_each) + trained * float_bytes(precision)


def vision_tower_weights(config: Mapping[str, Any]) -> int:
    """Returns about how many weights a base's vision tower and its projector have, or 0 if it has no tower."""
    tower = config.get("vision_config")
    if not isinstance(tower, dict):
        return 0
    width = first_count(tower, "embed_dim", "hidden_size")
    layers = first_count(tower, "depth", "num_hidden_layers")
    mlp_width = first_count(tower, "intermediate_size") or 4 * width
    is_gated = tower.get("hidden_act") == "silu" or str(tower.get("model_type")).startswith(("pixtral", "gemma4"))
    layer = 4 * width * width + (3 if is_gated else 2) * width * mlp_width
    merged = _MERGED_PATCHES * width
    return layers * layer + merged * (merged + first_count(text_config(config), "hidden_size"))


def audio_tower_weights(config: Mapping[str, Any]) -> int:
    """Returns about how many weights a base's audio tower has. transformers loads it with the rest of the model."""
    tower = config.get("audio_config")
    if not isinstance(tower, dict):
        return 0
    layers = first_count(tower, "num_hidden_layers", "conf_num_hidden_layers")
    return layers * _AUDIO_LAYER_SQUARES * first_count(tower, "hidden_size") ** 2
