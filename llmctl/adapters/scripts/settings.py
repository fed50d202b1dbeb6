"""What a script's model and trainer were given: the quantisation, the RoPE scaling, the loss and the images' size."""

import re
from dataclasses import replace
from typing import Any, Literal

from llmctl.adapters.scripts.libraries import models, trainers
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.prompt import Prompting
from llmctl.adapters.scripts.python import operators
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    UNKNOWN,
    Table,
    Text,
    Thing,
    Token,
    Value,
    elements,
    is_kind,
    present,
    strings,
)
from llmctl.adapters.trainers.common import bitsandbytes_precision
from llmctl.bases import names
from llmctl.core.precision import Precision
from llmctl.core.training import LossSettings, Resize, RopeScaling

_TRL_MAX_LENGTH = 1024
_EVAL_BATCH_SIZE = 8
_BITSANDBYTES_SWITCHES = ("load_in_4bit", "load_in_8bit", "bnb_4bit_use_double_quant")
_SIDES: dict[Value, Literal["width", "height", "longer", "shorter"]]
_SIDES = {0: "width", 1: "height", "max": "longer", "min": "shorter"}
# The families that Unsloth stretches and whose context is short, by their names. It leaves Llama 3.1 and later alone.
_NATIVE_LENGTHS = {
    r"tinyllama": 2048,
    r"llama-2-\d|phi-3-\w+-4k": 4096,
    r"llama-3-(8|70)b(-instruct)?(-bnb-4bit)?$|gemma-(1\.1-|2-)?\d+b|smollm2": 8192,
}


def _options(training: Training) -> Table:
    options = training.model.get(models.OPTIONS)
    return options if isinstance(options, Table) else Table.open("unknown")


def _switch(options: Table, name: str, default: bool = False) -> bool | None:
    return operators.truth(options.get(name, default))


def precision_of(training: Training) -> Precision | str | None:
    """Returns the base's precision, or the name of another library than bitsandbytes that quantised it."""
    options = _options(training)
    config = options.get("quantization_config", None)
    if is_kind(config, "other quantiser"):
        method = config.attributes.get("method")
        return method if isinstance(method, str) else None
    if is_kind(config, "bitsandbytes") or isinstance(config, Table):
        precision = _bitsandbytes(config.attributes if isinstance(config, Thing) else config)
        is_left_to_unsloth = training.is_unsloths and precision == Precision()
        return None if is_left_to_unsloth else precision
    if config is not None or not isinstance(training.model.get(models.LOADER), str):
        return None
    return _unsloths(training, options) if training.is_unsloths else _bitsandbytes(options)


def _bitsandbytes(options: Table) -> Precision | None:
    """Reads a BitsAndBytesConfig's arguments, which from_pretrained used to take too."""
    values: dict[str, Any] = {name: _switch(options, name) for name in _BITSANDBYTES_SWITCHES}
    if values["load_in_4bit"] is False and values["load_in_8bit"] is False:
        return Precision()
    skipped = options.get("llm_int8_skip_modules", None)
    values["llm_int8_skip_modules"] = strings(skipped)
    if skipped is not None and strings(skipped) is None:
        return None
    if values["load_in_8bit"]:
        return bitsandbytes_precision(values | {"load_in_4bit": False})
    values["bnb_4bit_quant_type"] = options.get("bnb_4bit_quant_type", "fp4")
    is_known = values["bnb_4bit_quant_type"] in ("nf4", "fp4") and values["bnb_4bit_use_double_quant"] is not None
    return bitsandbytes_precision(values) if values["load_in_4bit"] and is_known else None


def _unsloths(training: Training, options: Table) -> Precision | str | None:
    """Unsloth loads in NF4, with double quantisation, unless it is told otherwise."""
    name = training.model.get(models.NAME)
    if _switch(options, "full_finetuning") or (isinstance(name, str) and name.lower().endswith("-bf16")):
        return Precision()
    if _switch(options, "load_in_fp8"):
        return "FP8"
    four = _switch(options, "load_in_4bit", default=True)
    eight = _switch(options, "load_in_8bit")
    if eight:
        return Precision(quant="int8")
    if four is None or eight is None or _switch(options, "load_in_fp8") is None:
        return None
    if not four:
        return Precision()
    # With load_in_16bit and no word on load_in_4bit, what Unsloth does depends on its release and on the model.
    return Precision(quant="nf4") if _switch(options, "load_in_16bit") is False else None


def rope_of(training: Training) -> RopeScaling | None:
    """Returns the linear scaling with which FastLanguageModel stretches a model to a longer max_seq_length."""
    options = _options(training)
    name = training.model.get(models.NAME)
    length = options.get("max_seq_length", None)
    if training.model.get(models.LOADER) != "FastLanguageModel" or not isinstance(name, str) or type(length) is not int:
        return None
    if options.get("rope_scaling", None) is not None or _switch(options, "load_in_8bit") is not False:
        return None
    model = names.model_name(name).lower()
    native = next((native for start, native in _NATIVE_LENGTHS.items() if re.match(f"(meta-)?({start})", model)), None)
    if not native or length <= native:
        return None
    return RopeScaling(parameters={"rope_type": "linear", "factor": length / native}, length=length)


def _collator(training: Training) -> tuple[Value, Table]:
    """Returns the class of a library's collator, and its arguments. The class is None if the trainer made its own."""
    collator = present(training.settings.get("data_collator", None))
    if is_kind(collator, "collator"):
        return collator.attributes.get(trainers.CLASS), collator.attributes
    return (None if collator is None else UNKNOWN), Table()


def resize_of(training: Training) -> Resize | None:
    """Returns what UnslothVisionDataCollator was told to do to images. None leaves it to the collator's default."""
    kind, options = _collator(training)
    if kind != "UnslothVisionDataCollator":
        return None
    size = options.get("resize", "min")
    side = options.get("resize_dimension", 0)
    resize = Resize(filter="lanczos")
    if size == "max":
        return resize
    sides = elements(size) or []
    if len(sides) == 2 and all(map(_count, sides)):
        return replace(resize, size=tuple(sides))
    is_known = isinstance(side, int | str) and side in _SIDES and _switch(options, "snap_to_patch_size") is False
    return replace(resize, max_side=size, side=_SIDES[side]) if _count(size) and is_known else None


def _count(value: Value) -> int | None:
    return value if type(value) is int and value > 0 else None


def loss_of(training: Training, prompting: Prompting) -> LossSettings | None:
    """Returns how a trainer that learns from whole answers worked out its loss."""
    if training.trainer not in trainers.SUPERVISED + trainers.PLAIN:
        return None
    settings = training.settings
    is_usual = not training.is_subclass and settings.content.get("compute_loss_func") is None
    is_plain = training.trainer in trainers.PLAIN
    loss = LossSettings(
        tokens=_scored_tokens(training, prompting) if is_usual else None,
        eval_batch_size=_eval_batch_size(training),
        max_length=None if is_plain or "input_ids" in training.row.known() else _max_length(training),
        packing=_packing(training, prompting),
    )
    return None if loss == LossSettings() else loss


def _packing(training: Training, prompting: Prompting) -> bool | None:
    if training.trainer in trainers.PLAIN:  # It joins no rows, though the script may have.
        return False if training.rows and training.rows.origin.sources and prompting != Prompting() else None
    packing = _switch(training.settings, "packing")
    in_validation = training.settings.get("eval_packing", None)
    return packing if in_validation is None or in_validation is packing else None


def _eval_batch_size(training: Training) -> int | None:
    """Unsloth has a default of its own, which it then lowers to the size of a training batch."""
    return _count(
        training.settings.get("per_device_eval_batch_size", None if training.is_unsloths else _EVAL_BATCH_SIZE)
    )


def _max_length(training: Training) -> int | None:
    given = [training.settings.get(name) for name in ("max_seq_length", "max_length")]
    if training.is_unsloths:  # It may put the model's length in the place of the trainer's.
        given.append(_options(training).get("max_seq_length"))
    lengths = [length for length in given if length is not ABSENT]
    if not lengths:
        return None if training.is_unsloths else _TRL_MAX_LENGTH
    if training.settings.rest and not training.is_unsloths:
        lengths = [length for length in lengths if length is not UNKNOWN]
    return _count(lengths[0]) if lengths and all(length == lengths[0] for length in lengths) else None


def _scored_tokens(training: Training, prompting: Prompting) -> Literal["all", "answers"] | None:
    settings = training.settings
    collator, options = _collator(training)
    if settings.content.get(trainers.RESPONSES_ONLY) is True or collator == "DataCollatorForCompletionOnlyLM":
        return "answers"
    if collator is UNKNOWN or trainers.RESPONSES_ONLY in settings.content:
        return None
    if collator == "UnslothVisionDataCollator":
        only_answers = _switch(options, "train_on_responses_only")
        return "answers" if only_answers else "all" if only_answers is False and prompting.is_pair is False else None
    if collator == "DataCollatorForLanguageModeling":
        return "all" if training.trainer in trainers.PLAIN else None
    row = training.row
    if "labels" in row.known():
        labels = row.get("labels")
        if isinstance(labels, Text) and labels.parts[:1] == (Token.MASKED,):
            return "answers"
        return (
            "all"
            if isinstance(labels, Text) and labels == row.get("input_ids") and not training.edits_token_ids
            else None
        )
    if training.trainer in trainers.PLAIN:
        return None
    only_assistant = _switch(settings, "assistant_only_loss")
    only_completion = settings.get("completion_only_loss", None)
    if only_assistant or (prompting.is_pair and (only_completion is True or only_completion is None)):
        return "answers"
    if only_assistant is False and (prompting.is_pair is False or only_completion is False):
        return "all"
    return "answers" if only_completion is True and prompting.is_pair is None else None
