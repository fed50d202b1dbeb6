"""Loads the planned base through transformers."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoConfig, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from llmctl.errors import LlmctlError
from llmctl.plan import Plan, Precision
from llmctl.report import Reporter
from llmctl.runners.hf import memory
from llmctl.tensors import Tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "auto": torch.float32}


def load_base(plan: Plan, reporter: Reporter) -> Any:
    """The base at the planned precision on the planned device, with every weight read from its files."""
    name = plan.base.resolved or plan.base.folder
    try:
        with _progress(reporter):
            model, report = _from_pretrained(plan)
    except LlmctlError:
        raise
    except Exception as error:
        if memory.is_out_of_memory(error) or "dispatched on the CPU or the disk" in str(error):
            raise _too_large(plan) from error
        raise LlmctlError(f"transformers could not load {name}: {summary(error)}", code="base_unloadable") from error
    if "disk" in getattr(model, "hf_device_map", {}).values():
        raise _too_large(plan)
    if unfilled := [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]:
        message = f"The weights of {name} do not fit its config.json. Missing or misshapen: {listing(unfilled)}."
        raise LlmctlError(message, "Download or save the model again.", code="base_incomplete")
    return model.eval().requires_grad_(False)


def _from_pretrained(plan: Plan) -> tuple[Any, dict[str, Any]]:
    config = _config(plan)
    options = {
        "config": config,
        "dtype": DTYPES[plan.precision.dtype],
        "output_loading_info": True,
        "use_kernels": False,
        "ignore_mismatched_sizes": True,  # So that they come back by name.
        **_placement(plan.device),
    }
    if quantisation := _quantisation(plan.precision, config):
        options["quantization_config"] = quantisation
    folder = plan.base.folder
    if _needs_own_code(plan, config):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)
    model_class = _model_class(config)
    if model_class.config_class is not type(config):  # The text half of a multimodal model.
        options["config"] = config.get_text_config()
        if hasattr(config, "quantization_config"):
            options["config"].quantization_config = config.quantization_config
    # Given a folder that also holds an adapter, transformers would load that too.
    if plan.base.checkpoint or folder is None or (folder / "adapter_config.json").exists():
        from llmctl.bases.weights import open_weights

        return model_class.from_pretrained(None, state_dict=read_tensors(open_weights(plan.base)), **options)
    return model_class.from_pretrained(str(folder), weights_only=True, **options)


def _config(plan: Plan) -> Any:
    """The plan's config rather than the file's, since it carries --rope-scaling."""
    fields = copy.deepcopy(plan.base.config or {})
    kind, remote = fields.get("model_type"), "AutoConfig" in fields.get("auto_map", {})
    if kind in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[kind].from_dict(fields)
    if remote and plan.settings.trust_remote_code:
        return type(AutoConfig.from_pretrained(plan.base.folder, trust_remote_code=True)).from_dict(fields)
    if remote:
        fix = "Read its .py files, then pass --trust-remote-code."
        raise LlmctlError(f"This {kind} model runs only with its own Python code.", fix, code="remote_code")
    message = f"transformers {transformers.__version__} does not know the architecture {kind!r}."
    raise LlmctlError(message, "Try `pip install --upgrade transformers`.", code="unknown_architecture")


def _needs_own_code(plan: Plan, config: Any) -> bool:
    """A stock class is preferred even with --trust-remote-code: a model's own code is often for an older library."""
    is_stock = type(config).__module__.startswith("transformers.")
    return plan.settings.trust_remote_code and not is_stock


def _model_class(config: Any) -> Any:
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in classes and not getattr(config, "is_encoder_decoder", False):
            return classes[type(config)]
    message = f"A {config.model_type} model is not a causal language model, the only kind that llmctl runs."
    raise LlmctlError(message, code="not_causal")


def _placement(device: str) -> dict[str, Any]:
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise LlmctlError("torch sees no CUDA device.", "Install a CUDA build of torch, or pass --device cpu.")
    if device == "cuda" and torch.cuda.device_count() > 1:
        cards = range(torch.cuda.device_count())
        return {"device_map": "auto", "max_memory": {card: torch.cuda.mem_get_info(card)[0] for card in cards}}
    return {"device_map": {"": "cuda:0" if device == "cuda" else device}}


def _quantisation(precision: Precision, config: Any) -> BitsAndBytesConfig | None:
    dtype = DTYPES[precision.dtype]
    if precision.prequantised:
        config.quantization_config["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    if precision.prequantised or precision.quant == "none":
        return None
    skipped = None if precision.skip_modules is None else list(precision.skip_modules)
    if precision.quant == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=precision.quant,
        bnb_4bit_use_double_quant=precision.double_quant,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )


def _too_large(plan: Plan) -> LlmctlError:
    fix = "Free some memory" + (", or pass --quant nf4." if plan.precision.quant in ("none", "int8") else ".")
    return LlmctlError(f"The model does not fit in the memory of {plan.device}.", fix, code="out_of_memory")


@contextmanager
def _progress(reporter: Reporter) -> Iterator[None]:
    """Turns transformers' bar into the reporter's."""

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


def speed_up_on_cpu(model: Any, reporter: Reporter) -> None:
    """bitsandbytes would expand every 4-bit matrix again for each token, so do it once if memory allows."""
    if model.device.type != "cpu" or not getattr(model, "is_loaded_in_4bit", False):
        return
    layers = [module for module in model.modules() if hasattr(module, "support_avx512bf16_for_cpu")]
    needed = sum(layer.in_features * layer.out_features for layer in layers) * model.dtype.itemsize
    if needed < 0.75 * memory.free_bytes([model.device]):
        layers.clear()
        dequantise(model, reporter)
        return
    reporter.warn(f"Answers will be slow: expanding the 4-bit weights once needs {needed / 1e9:.1f} GB of free memory.")
    for layer in layers:
        layer.support_avx512bf16_for_cpu = False  # That layout is for a Hub kernel, and peft cannot read it.


def dequantise(model: Any, reporter: Reporter) -> None:
    """Replace bitsandbytes' layers by plain ones that hold the values that its codes stand for."""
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


def _plain_layer(layer: Any, dtype: torch.dtype) -> torch.nn.Module:
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    weight = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
    weight = weight.to(dtype).reshape(layer.out_features, layer.in_features)
    with torch.device("meta"):
        if issubclass(layer.source_cls, Conv1D):
            plain, weight = Conv1D(layer.out_features, layer.in_features), weight.T.contiguous()
        else:
            plain = torch.nn.Linear(layer.in_features, layer.out_features)
    plain.weight, plain.bias = torch.nn.Parameter(weight, requires_grad=False), layer.bias
    del layer.weight  # It points back at the layer, which would keep both alive.
    return plain.eval()


def read_tensors(tensors: Mapping[str, Tensor]) -> dict[str, torch.Tensor]:
    return {key: _to_torch(tensor.read()) for key, tensor in tensors.items()}


def _to_torch(array: np.ndarray) -> torch.Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def listing(names: Iterable[str], shown: int = 4) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:shown]) + (f" and {len(ordered) - shown} more" if len(ordered) > shown else "")


def summary(error: Exception) -> str:
    """A library's message, on one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__
