"""Reads a Training's quantisation, RoPE scaling, loss and image size from what its model and trainer were given.

Each function returns None for what is not certain.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from llmctl.adapters.scripts.libraries import models, trainers
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.prompt import ScriptPrompt
from llmctl.adapters.scripts.python import operators
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    UNKNOWN,
    AbstractDict,
    LibraryObject,
    SpecialToken,
    SymbolicText,
    Value,
    is_kind,
    known_items,
    known_strings,
    unwrap_optional,
)
from llmctl.adapters.trainers import trl
from llmctl.adapters.trainers.common import bitsandbytes_precision
from llmctl.bases import names
from llmctl.core.precision import Precision
from llmctl.core.training import LossSettings, Resize, RopeScaling

_ScoredTokens = Literal["all", "answers"]

_EVAL_BATCH_SIZE = 8  # TrainingArguments' default.
_BITSANDBYTES_SWITCHES = ("load_in_4bit", "load_in_8bit", "bnb_4bit_use_double_quant")
_SIDES: dict[Value, Literal["width", "height", "longer", "shorter"]]
_SIDES = {0: "width", 1: "height", "max": "longer", "min": "shorter"}
# The families that Unsloth stretches and whose context is short, by their names. It leaves Llama 3.1 and later alone.
_NATIVE_LENGTHS = {
    r"tinyllama": 2048,
    r"llama-2-\d|phi-3-\w+-4k": 4096,
    r"llama-3-(8|70)b(-instruct)?(-bnb-4bit)?$|gemma-(1\.1-|2-)?\d+b|smollm2": 8192,
}


def _switch(options: AbstractDict, name: str, default: bool = False) -> bool | None:
    """Return whether a boolean option is on, or None if that is not known."""
    return operators.truth(options.get(name, default))


def precision_of(training: Training) -> Precision | str | None:
    """Return the precision that the base was loaded in, or the name of its quantiser if that is not bitsandbytes."""
    options = training.model_options
    config = options.get("quantization_config", None)
    if is_kind(config, "other_quantiser"):
        method = config.attributes.get("method")
        return method if isinstance(method, str) else None
    if is_kind(config, "bitsandbytes") or isinstance(config, AbstractDict):  # A plain dict is taken as one.
        precision = _bitsandbytes(config.attributes if isinstance(config, LibraryObject) else config)
        is_left_to_unsloth = training.loaded_by_unsloth and precision == Precision()
        return None if is_left_to_unsloth else precision
    if config is not None or not isinstance(training.model.get(models.LOADER), str):
        return None
    return _unsloth_precision(training, options) if training.loaded_by_unsloth else _bitsandbytes(options)


def _bitsandbytes(options: AbstractDict) -> Precision | None:
    """Return the precision that a BitsAndBytesConfig's arguments give, or None if one that matters is unknown.

    `from_pretrained` used to take the same arguments itself.
    """
    values: dict[str, Any] = {name: _switch(options, name) for name in _BITSANDBYTES_SWITCHES}
    if values["load_in_4bit"] is False and values["load_in_8bit"] is False:
        return Precision()
    skipped = options.get("llm_int8_skip_modules", None)
    values["llm_int8_skip_modules"] = known_strings(skipped)
    if skipped is not None and known_strings(skipped) is None:
        return None
    if values["load_in_8bit"]:
        return bitsandbytes_precision(values | {"load_in_4bit": False})
    values["bnb_4bit_quant_type"] = options.get("bnb_4bit_quant_type", "fp4")
    is_known = values["bnb_4bit_quant_type"] in ("nf4", "fp4") and values["bnb_4bit_use_double_quant"] is not None
    return bitsandbytes_precision(values) if values["load_in_4bit"] and is_known else None


def _unsloth_precision(training: Training, options: AbstractDict) -> Precision | str | None:
    """Return the precision that Unsloth loads a base in with these options, or "FP8", or None if it is not certain.

    Unless it is told otherwise, that is NF4 with double quantisation.
    """
    name = training.model.get(models.NAME)
    if _switch(options, "full_finetuning") or (isinstance(name, str) and name.lower().endswith("-bf16")):
        return Precision()
    in_fp8 = _switch(options, "load_in_fp8")
    in_8bit = _switch(options, "load_in_8bit")
    in_4bit = _switch(options, "load_in_4bit", default=True)
    if in_fp8:
        return "FP8"
    if in_8bit:
        return Precision(quant="int8")
    if None in (in_fp8, in_8bit, in_4bit):
        return None
    if not in_4bit:
        return Precision()
    # With load_in_16bit and no word on load_in_4bit, what Unsloth does depends on its release and on the model.
    return Precision(quant="nf4") if _switch(options, "load_in_16bit") is False else None


def rope_of(training: Training) -> RopeScaling | None:
    """Return the linear RoPE scaling with which FastLanguageModel stretches a model to a longer max_seq_length.

    None means that it does not stretch this model, or that this is not certain.
    """
    options = training.model_options
    name = training.model.get(models.NAME)
    length = options.get("max_seq_length", None)
    if training.model.get(models.LOADER) != "FastLanguageModel" or not isinstance(name, str) or type(length) is not int:
        return None
    if options.get("rope_scaling", None) is not None or _switch(options, "load_in_8bit") is not False:
        return None
    model = names.model_name(name).lower()
    matching = (native for family, native in _NATIVE_LENGTHS.items() if re.match(f"(meta-)?({family})", model))
    native = next(matching, None)
    if not native or length <= native:
        return None
    return RopeScaling(parameters={"rope_type": "linear", "factor": length / native}, length=length)


@dataclass(frozen=True)
class _Collator:
    """The data collator that a trainer was given."""

    name: Value  # That of a library's class, None if the trainer makes its own, or UNKNOWN.
    options: AbstractDict


def _collator_of(training: Training) -> _Collator:
    """Return the class and the arguments of a trainer's data collator."""
    collator = unwrap_optional(training.settings.get("data_collator", None))
    if is_kind(collator, "collator"):
        return _Collator(collator.attributes.get(trainers.CLASS), collator.attributes)
    return _Collator(None if collator is None else UNKNOWN, AbstractDict())


def resize_of(training: Training) -> Resize | None:
    """Return how UnslothVisionDataCollator was told to resize images. None leaves it to the collator's default."""
    collator = _collator_of(training)
    if collator.name != "UnslothVisionDataCollator":
        return None
    size = collator.options.get("resize", "min")
    resize = Resize(filter="lanczos")
    if size == "max":  # Images keep their size.
        return resize
    width_and_height = known_items(size) or []
    if len(width_and_height) == 2 and all(map(_positive_int, width_and_height)):
        return replace(resize, size=tuple(width_and_height))
    side = collator.options.get("resize_dimension", 0)
    is_known_side = isinstance(side, int | str) and side in _SIDES
    if _positive_int(size) and is_known_side and _switch(collator.options, "snap_to_patch_size") is False:
        return replace(resize, max_side=size, side=_SIDES[side])
    return None


def _positive_int(value: Value) -> int | None:
    """Return a value that is a positive integer as it is, and None for any other."""
    return value if type(value) is int and value > 0 else None


def loss_of(training: Training, prompt: ScriptPrompt) -> LossSettings | None:
    """Return the settings with which a supervised trainer computed its loss, or None if none of them is known."""
    if training.trainer not in trainers.SFT_TRAINERS + trainers.PLAIN_TRAINERS:
        return None
    has_usual_loss = not training.is_subclass and training.settings.content.get("compute_loss_func") is None
    trainer_tokenises = training.trainer in trainers.SFT_TRAINERS and "input_ids" not in training.row.known()
    loss = LossSettings(
        tokens=_scored_tokens(training, prompt) if has_usual_loss else None,
        eval_batch_size=_eval_batch_size(training),
        max_length=_max_length(training) if trainer_tokenises else None,
        packing=_packing(training, prompt),
    )
    return None if loss == LossSettings() else loss


def _packing(training: Training, prompt: ScriptPrompt) -> bool | None:
    """Return whether rows were packed into longer sequences. None means unknown, or not the same in validation."""
    if training.trainer in trainers.PLAIN_TRAINERS:  # It packs no rows, but a script that was not understood may have.
        rows_are_understood = training.rows and training.rows.origin.sources and prompt != ScriptPrompt()
        return False if rows_are_understood else None
    packing = _switch(training.settings, "packing")
    in_validation = training.settings.get("eval_packing", None)
    return packing if in_validation is None or in_validation is packing else None


def _eval_batch_size(training: Training) -> int | None:
    """Return the size of a validation batch, or None if it is not known.

    Unsloth's default is not known: it has one of its own, which it then lowers to the size of a training batch.
    """
    default = None if training.loaded_by_unsloth else _EVAL_BATCH_SIZE
    return _positive_int(training.settings.get("per_device_eval_batch_size", default))


def _max_length(training: Training) -> int | None:
    """Return the length in tokens at which the trainer cut rows, or None unless all the settings for it agree."""
    given = [training.settings.get(name) for name in ("max_seq_length", "max_length")]
    if training.loaded_by_unsloth:  # It may put the model's length in the place of the trainer's.
        given.append(training.model_options.get("max_seq_length"))
    lengths = [length for length in given if length is not ABSENT]
    if not lengths:
        return None if training.loaded_by_unsloth else trl.MAX_LENGTH
    if training.settings.other_keys and not training.loaded_by_unsloth:  # Only one of the two names can be in use.
        lengths = [length for length in lengths if length is not UNKNOWN]
    return _positive_int(lengths[0]) if lengths and all(length == lengths[0] for length in lengths) else None


def _scored_tokens(training: Training, prompt: ScriptPrompt) -> _ScoredTokens | None:
    """Return which tokens the loss counted, or None if that is not certain.

    The collator decides first, then the labels that the script made, and last TRL's settings.
    """
    settings = training.settings
    collator = _collator_of(training)
    if settings.content.get(trainers.RESPONSES_ONLY) is True or collator.name == "DataCollatorForCompletionOnlyLM":
        return "answers"
    if collator.name is UNKNOWN or trainers.RESPONSES_ONLY in settings.content:  # The mark is set on only some paths.
        return None
    if collator.name == "UnslothVisionDataCollator":
        only_answers = _switch(collator.options, "train_on_responses_only")
        if only_answers:
            return "answers"
        return "all" if only_answers is False and prompt.is_pair is False else None
    if collator.name == "DataCollatorForLanguageModeling":
        return "all" if training.trainer in trainers.PLAIN_TRAINERS else None
    if "labels" in training.row.known():
        return _tokens_scored_by_labels(training)
    return None if training.trainer in trainers.PLAIN_TRAINERS else _tokens_scored_by_trl(settings, prompt)


def _tokens_scored_by_labels(training: Training) -> _ScoredTokens | None:
    """Return which tokens the script's own labels count: the answers if they start masked, all if they copy the ids."""
    labels = training.row.get("labels")
    if not isinstance(labels, SymbolicText):
        return None
    if labels.parts[:1] == (SpecialToken.MASKED,):
        return "answers"
    return "all" if labels == training.row.get("input_ids") and not training.edits_token_ids else None


def _tokens_scored_by_trl(settings: AbstractDict, prompt: ScriptPrompt) -> _ScoredTokens | None:
    """Return which tokens SFTTrainer counts. By default that is the completion of a pair, and all of any other row."""
    only_assistant = _switch(settings, "assistant_only_loss")
    only_completion = settings.get("completion_only_loss", None)
    if only_assistant or (prompt.is_pair and (only_completion is True or only_completion is None)):
        return "answers"
    if only_assistant is False and (prompt.is_pair is False or only_completion is False):
        return "all"
    return "answers" if only_completion is True and prompt.is_pair is None else None
