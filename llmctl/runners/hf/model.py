"""Loads the planned base through transformers."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import BitsAndBytesConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.pytorch_utils import Conv1D

from llmctl.adapters.convert import TOWER_KEYS
from llmctl.bases.weights import open_weights
from llmctl.core.errors import LlmctlError, summary
from llmctl.core.precision import Precision
from llmctl.core.reporter import Reporter
from llmctl.core.wording import size_text, some
from llmctl.files.tensors import Tensor, to_torch
from llmctl.files.text import is_utf8
from llmctl.models.names import HEAD
from llmctl.runners import memory
from llmctl.runners.config import RunnerConfig
from llmctl.runners.device import DTYPES, open_cards
from llmctl.runners.hf.device_map import spread_over_cards
from llmctl.system.broken_imports import naming_broken_package

_TOWERS = r"model\.(?!language_model|text_model)\w+"  # A multimodal model's modules beside its language model.
_EXPANSION_SHARE = 0.75  # The most of the free memory that expanded 4-bit weights may take.


def load_base(runner_config: RunnerConfig, reporter: Reporter) -> Any:
    """Returns the base at the planned precision on the planned device, with every weight read from its files."""
    model, unfilled = load_with_gaps(runner_config, reporter)
    if unfilled:
        name = runner_config.base.resolved or runner_config.base.folder
        message = f"The weights of {name} do not fit its config.json. Missing or misshapen: {some(unfilled)}."
        raise LlmctlError(message, "Download or save the model again.", code="base_incomplete")
    return model


def load_with_gaps(runner_config: RunnerConfig, reporter: Reporter) -> tuple[Any, list[str]]:
    """Returns the base, and the names of the weights that its files did not fill, which are random."""
    name = runner_config.base.resolved or runner_config.base.folder
    try:
        with own_progress(reporter), naming_broken_package():
            model, report = _from_pretrained(runner_config)
    except LlmctlError:
        raise
    except Exception as error:
        if memory.is_out_of_memory(error):
            raise _too_large(runner_config) from error
        raise LlmctlError(f"transformers could not load {name}: {summary(error)}", code="base_unloadable") from error
    misshapen = [key for key, *_shapes in report["mismatched_keys"]]
    return model.eval().requires_grad_(False), sorted([*report["missing_keys"], *misshapen])


def _from_pretrained(runner_config: RunnerConfig) -> tuple[Any, dict[str, Any]]:
    """Returns the model, and transformers' report of the weights that were missing or misshapen."""
    config, model_class = _config_and_class(runner_config)
    quantisation = _quantisation(runner_config.precision, config, runner_config.plain_towers)
    options = {
        "config": config,
        "generation_config": transformers.GenerationConfig(),  # The plan has read it; transformers may refuse it.
        "dtype": DTYPES[runner_config.precision.dtype],
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # So that they come back by name.
        "use_kernels": False,
        "device_map": _device_map(runner_config, model_class, config, quantisation),
    }
    if quantisation:
        options["quantization_config"] = quantisation
    base = runner_config.base
    if base.checkpoint or base.mlx_quantisation or not _is_safe_for_transformers(base.folder):
        return model_class.from_pretrained(None, state_dict=read_tensors(open_weights(base)), **options)
    return model_class.from_pretrained(str(base.folder), weights_only=True, **options)


def _is_safe_for_transformers(folder: Path | None) -> bool:
    """Returns whether transformers may read a base's folder itself.

    It would also load an adapter that lies beside the weights, and it reads an index only in plain UTF-8.
    """
    if folder is None or (folder / "adapter_config.json").exists():
        return False
    return all(map(is_utf8, folder.glob("*.index.json")))


def _config_and_class(runner_config: RunnerConfig) -> tuple[Any, Any]:
    """Returns transformers' config and model class. They follow the plan's config, which carries --rope-scaling."""
    fields = transformers.PreTrainedConfig._decode_special_floats(copy.deepcopy(runner_config.base.config or {}))
    model_type = fields.get("model_type")
    is_known = model_type in transformers.CONFIG_MAPPING
    if remote_class := (fields.get("auto_map") or {}).get("AutoModelForCausalLM"):
        # A model's own code is often for an older transformers, so a stock class of the same name comes first.
        has_stock_class = is_known and hasattr(transformers, remote_class.split(".")[-1])
        if not has_stock_class:
            model_class = _import_remote_class(remote_class, model_type, runner_config)
            return model_class.config_class.from_dict(fields), model_class
    if not is_known:
        message = f"transformers {transformers.__version__} does not know the architecture {model_type!r}."
        raise LlmctlError(message, "Try `pip install --upgrade transformers`.", code="unknown_architecture")
    config = transformers.CONFIG_MAPPING[model_type].from_dict(fields)
    if runner_config.base.is_classifier:
        return config, _classifier_class(config)
    with_towers = hasattr(config, "vision_config") and _has_towers(runner_config)
    model_class = _model_class(config, with_towers)
    text_config = config.get_text_config()
    if model_class.config_class is not type(text_config):
        return config, model_class
    if hasattr(config, "quantization_config"):  # The class may be just the text half, whose config lacks this.
        text_config.quantization_config = config.quantization_config
    return text_config, model_class


def _import_remote_class(name: str, model_type: str | None, runner_config: RunnerConfig) -> Any:
    """Imports a class from the Python files in the base's folder, if the user has allowed that."""
    if not runner_config.trust_remote_code:
        fix = "Read its .py files, then pass --trust-remote-code."
        raise LlmctlError(f"This {model_type} model runs only with its own Python code.", fix, code="remote_code")
    model_class = get_class_from_dynamic_module(name, str(runner_config.base.folder))
    model_class.register_for_auto_class("AutoModelForCausalLM")  # So that a merged model gets the code too.
    return model_class


def _has_towers(runner_config: RunnerConfig) -> bool:
    """Returns whether the base has a tower's weights. Some have the whole model's config and only the text half's."""
    return any(map(TOWER_KEYS.search, open_weights(runner_config.base)))


def _model_class(config: Any, with_towers: bool) -> Any:
    """Returns the class for a config. Unless `with_towers`, a multimodal model's lighter text class comes first."""
    mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    for classes in reversed(mappings) if with_towers else mappings:
        if type(config) in classes and not getattr(config, "is_encoder_decoder", False):
            return classes[type(config)]
    message = f"llmctl runs causal language models and classifiers, and a {config.model_type} model is neither."
    raise LlmctlError(message, code="not_causal")


def _classifier_class(config: Any) -> Any:
    classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if type(config) not in classes:
        raise LlmctlError(f"transformers has no classifier for a {config.model_type} model.", code="classifier")
    return classes[type(config)]


def _device_map(runner_config: RunnerConfig, model_class: Any, config: Any, quantisation: Any) -> Mapping[str, Any]:
    """Returns the device of each module. The name "" stands for the whole model."""
    device = runner_config.device
    cards = [card.index for card in runner_config.cards]
    if device.startswith("cuda"):
        open_cards(cards)
    if device != "cuda":
        return {"": device}
    cards = cards or list(range(torch.cuda.device_count()))
    if len(cards) <= 1:
        return {"": "cuda:0"}
    free_bytes = {card: memory.free_bytes([torch.device("cuda", card)]) for card in cards}
    dtype = DTYPES[runner_config.precision.dtype]
    device_map = spread_over_cards(model_class, config, dtype, quantisation, free_bytes)
    if device_map is None:
        raise _too_large(runner_config)
    return device_map


def _quantisation(precision: Precision, config: Any, plain_towers: bool) -> BitsAndBytesConfig | None:
    """Returns how to quantise while loading, or None. A base that is stored quantised gets its dtype in `config`."""
    dtype = DTYPES[precision.dtype]
    if precision.prequantised:
        config.quantization_config["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    if precision.prequantised or precision.quant == "none":
        return None
    skipped = None if precision.skip_modules is None else list(precision.skip_modules)
    if plain_towers and hasattr(config, "vision_config"):
        skipped = [*(skipped or [HEAD]), _TOWERS]
    if precision.quant == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=precision.quant,
        bnb_4bit_use_double_quant=precision.double_quant,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )


def _too_large(runner_config: RunnerConfig) -> LlmctlError:
    can_shrink = runner_config.precision.quant in ("none", "int8")
    can_shrink &= not (runner_config.base.config or {}).get("quantization_config")  # Then --quant would be refused.
    fix = "Free some memory, or pass --quant nf4." if can_shrink else "Free some memory."
    return LlmctlError(f"The model does not fit in the memory of {runner_config.device}.", fix, code="out_of_memory")


@contextmanager
def own_progress(reporter: Reporter) -> Iterator[None]:
    """Shows transformers' progress in loading weights through the reporter, and hides its other bars."""

    def follow(items: Any, label: str) -> Iterator[Any]:
        with reporter.task(label, len(items), "tensors") as advance:
            for item in items:
                yield item
                advance(1)

    def hook(factory: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if args and options.get("desc") == "Loading weights":
            return follow(args[0], options["desc"])
        return factory(*args, **options | {"disable": True})

    previous = transformers.logging.set_tqdm_hook(hook)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)


def expand_once(model: Any, reporter: Reporter) -> None:
    """Expands 4-bit weights if memory allows, on a CPU or a Mac, where bitsandbytes would do so for each token."""
    if model.device.type not in ("cpu", "mps") or not getattr(model, "is_loaded_in_4bit", False):
        return
    layers = [module for module in model.modules() if hasattr(module, "support_avx512bf16_for_cpu")]
    needed = sum(layer.in_features * layer.out_features for layer in layers) * model.dtype.itemsize
    if needed < _EXPANSION_SHARE * memory.free_bytes([model.device]):
        layers.clear()  # So that each layer is freed as soon as it is replaced.
        dequantise(model, reporter)
        return
    reporter.warn(f"Answers will be slow: expanding the 4-bit weights once needs {size_text(needed)} of free memory.")
    for layer in layers:
        layer.support_avx512bf16_for_cpu = False  # That layout is for a Hub kernel, and peft cannot read it.
    _expand_misread_layers(model)


def _expand_misread_layers(model: Any) -> None:
    """Expands those 4-bit layers that bitsandbytes itself would compute wrongly, however short memory is."""
    from bitsandbytes.nn import Linear4bit

    from llmctl.runners.four_bit import is_misread

    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear4bit) and is_misread(layer.weight, layer.weight.quant_state):
            model.set_submodule(name, _plain_layer(layer, model.dtype))


def dequantise(model: Any, reporter: Reporter) -> None:
    """Replaces bitsandbytes' layers by plain ones that hold the values that its codes stand for."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    dtype = model.dtype
    names = [name for name, module in model.named_modules() if isinstance(module, Linear4bit | Linear8bitLt)]
    with reporter.task("Expanding quantised weights", len(names), "tensors") as advance:
        for name in names:
            model.set_submodule(name, _plain_layer(model.get_submodule(name), dtype))
            advance(1)
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit", "is_quantized", "hf_quantizer", "quantization_method"):
        vars(model).pop(flag, None)
    vars(model.config).pop("quantization_config", None)
    # Saving undoes each conversion of the load, and the one that read stored codes cannot be undone.
    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [each for each in conversions if not _reads_codes(each)]


def _reads_codes(conversion: Any) -> bool:
    return any(type(step).__module__.endswith(".bitsandbytes") for step in getattr(conversion, "operations", ()))


def _plain_layer(layer: Any, dtype: torch.dtype) -> torch.nn.Module:
    """Returns an unquantised layer with the values of one of bitsandbytes' layers, which loses its weight."""
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    from llmctl.runners import four_bit

    if (state := getattr(layer.weight, "quant_state", None)) is not None:
        weight = four_bit.expand(layer.weight.data, state)
    else:
        weight = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
    weight = weight.to(dtype).reshape(layer.out_features, layer.in_features)
    with torch.device("meta"):
        if issubclass(layer.source_cls, Conv1D):
            plain = Conv1D(layer.out_features, layer.in_features)
            weight = weight.T.contiguous()
        else:
            plain = torch.nn.Linear(layer.in_features, layer.out_features)
    plain.weight = torch.nn.Parameter(weight, requires_grad=False)
    plain.bias = layer.bias
    del layer.weight  # It points back at the layer, which would keep both alive.
    return plain.eval()


def read_tensors(tensors: Mapping[str, Tensor]) -> dict[str, torch.Tensor]:
    return {key: to_torch(np.require(tensor.read(), requirements=["C", "W"])) for key, tensor in tensors.items()}
