"""Stand-ins for the models of transformers, peft and Unsloth, with their quantisation and their LoRA."""

import re

from llmctl.adapters.scripts.libraries import tokenizers
from llmctl.adapters.scripts.libraries.standard import Handler, unchanged
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    UNKNOWN,
    AbstractDict,
    CallArguments,
    LibraryObject,
    Value,
    is_kind,
    unwrap_optional,
)

_UNSLOTH_CLASS = re.compile(r"Fast\w*Model")
_TOKENIZER_CLASS = re.compile(r"\w*(Tokenizer(Fast)?|Processor)")
_MODEL_CLASS = re.compile(r"AutoModel\w*|\w+For[A-Z]\w+|\w+LMHeadModel")
_UNSLOTH_PARAMETERS = ("model_name", "max_seq_length", "dtype", "load_in_4bit", "load_in_8bit")
_PEFT_LORA_DEFAULTS = {"r": 8, "lora_alpha": 8}
_UNSLOTH_LORA_DEFAULTS = {"r": 16, "lora_alpha": 16}
_RETURNS_ITSELF = {"to", "cuda", "cpu", "half", "float", "bfloat16", "train", "eval", "requires_grad_"}
# The keys of llmctl's own notes among a model's attributes. They are no identifiers, so no script sets them.
NAME = "<name>"
LOADER = "<loader>"  # The name of the class that loaded it.
OPTIONS = "<options>"  # The arguments of `from_pretrained`.
LORA = "<lora>"  # Its LoraConfig, or None if it has none.
LOADED_ADAPTER = "<loaded adapter>"  # The name of the saved adapter that was loaded into it.
MERGED = "<merged adapters>"  # A tuple of the names of those that were merged into it.


def new_model(name: Value, loader: str, options: AbstractDict) -> LibraryObject:
    """Return a model with no adapter, as the class named `loader` loads it with these options."""
    name = texts.as_text(name) if name is not None else UNKNOWN
    return LibraryObject("model", AbstractDict({NAME: name, LOADER: loader, OPTIONS: options, LORA: None, MERGED: ()}))


def loaded_by_unsloth(model: LibraryObject) -> bool:
    """Return whether one of Unsloth's classes, such as FastLanguageModel, loaded a model."""
    loader = model.attributes.get(LOADER)
    return isinstance(loader, str) and bool(_UNSLOTH_CLASS.fullmatch(loader))


def is_merged(model: LibraryObject) -> bool:
    """Return whether a model's adapters have all been merged into it, so that saving it writes no adapter."""
    return model.attributes.get(LORA) is None and model.attributes.get(MERGED) != ()


def writes_text(attributes: AbstractDict) -> bool:
    """Return whether the model with these attributes continues its prompt, as far as is known.

    A classifier or an encoder-decoder model does not, so the text of its rows holds no answer.
    """
    loader = attributes.get(LOADER)
    return not (isinstance(loader, str) and loader.endswith(("Classification", "Seq2SeqLM")))


def call_class_method(interpreter: Interpreter, owner: str, method: str, arguments: CallArguments) -> Value:
    """Return the result of a call such as `AutoModelForCausalLM.from_pretrained(...)`, where `owner` names the class.

    It is a model or a tokenizer, or UNKNOWN for any other call.
    """
    if _UNSLOTH_CLASS.fullmatch(owner):
        return _call_unsloth(interpreter, owner, method, arguments)
    if method != "from_pretrained":
        return UNKNOWN
    if owner.startswith("PeftModel"):  # An adapter that is trained further, or merged first.
        return _with_adapter(interpreter, arguments.get(0, "model"), arguments.get(1, "model_id"))
    name = arguments.get(0, "pretrained_model_name_or_path", UNKNOWN)
    if _TOKENIZER_CLASS.fullmatch(owner):
        tokenizer = tokenizers.new_tokenizer(texts.as_text(name))
        for option in arguments.keywords.content.keys() & {"chat_template", "truncation_side"}:
            tokenizer.attributes.content[option] = arguments.keywords.get(option)
        return tokenizer
    if owner.startswith("AutoPeftModel"):
        return _with_lora(interpreter, new_model(UNKNOWN, owner, arguments.keywords), UNKNOWN)
    return new_model(name, owner, arguments.keywords) if _MODEL_CLASS.fullmatch(owner) else UNKNOWN


def _call_unsloth(interpreter: Interpreter, owner: str, method: str, arguments: CallArguments) -> Value:
    """Return the result of a class method of FastLanguageModel or its kin. `from_pretrained` gives a tokenizer too."""
    if method == "from_pretrained":
        options = arguments.by_name(*_UNSLOTH_PARAMETERS)
        model = new_model(options.get("model_name", UNKNOWN), owner, options)
        if options.get("full_finetuning", False) is False:
            model.attributes.content[LORA] = UNKNOWN  # Its name may be an adapter's, which is then trained further.
        return model, tokenizers.new_tokenizer(model.attributes.get(NAME))
    if method == "get_peft_model":
        lora = _lora(arguments.by_name("model", "r", "target_modules", "lora_alpha"), _UNSLOTH_LORA_DEFAULTS)
        return _with_lora(interpreter, arguments.get(0, "model"), lora)
    return arguments.first if method in ("for_training", "for_inference") else UNKNOWN


def _lora(given: AbstractDict, defaults: dict[str, int]) -> LibraryObject:
    """Return a LoraConfig with the rank, alpha and target modules among these arguments, or else their defaults."""
    settings = {name: given.get(name, defaults.get(name)) for name in ("r", "lora_alpha", "target_modules")}
    return LibraryObject("lora", AbstractDict(settings))


def _with_lora(interpreter: Interpreter, model: Value, lora: Value) -> Value:
    """Give a model a LoRA, in place, and return it. A value that is not known to be a model becomes an unknown one."""
    model = unwrap_optional(model)
    if not is_kind(model, "model"):
        model = new_model(UNKNOWN, "", AbstractDict.unknown())
    interpreter.heap.store(model.attributes, LORA, unwrap_optional(lora))
    return model


def _with_adapter(interpreter: Interpreter, model: Value, adapter: Value) -> Value:
    """Load a saved adapter into a model, in place, and return the model. That adapter's LoRA settings are unknown."""
    model = _with_lora(interpreter, model, UNKNOWN)
    interpreter.heap.store(model.attributes, LOADED_ADAPTER, texts.as_text(adapter))
    return model


def _merged(model: LibraryObject) -> LibraryObject:
    """Return `model.merge_and_unload()`: a model with no LoRA, which lists its loaded adapter as merged."""
    before = model.attributes.get(MERGED)
    adapter = model.attributes.get(LOADED_ADAPTER, UNKNOWN)
    merged = (*before, adapter) if isinstance(before, tuple) else UNKNOWN
    return LibraryObject(
        "model", AbstractDict(model.attributes.content | {LORA: None, LOADED_ADAPTER: UNKNOWN, MERGED: merged})
    )


def forget_quantisation(interpreter: Interpreter, model: LibraryObject) -> None:
    """Make a model's loading options unknown, since something may have changed its quantisation."""
    interpreter.heap.store(model.attributes, OPTIONS, AbstractDict.unknown())


def _snapshot_download(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return what `snapshot_download` fills: its `local_dir`, or else the model's id for its cache folder."""
    return arguments.keywords.content.get("local_dir") or arguments.first


def call_model_method(interpreter: Interpreter, model: LibraryObject, name: str, arguments: CallArguments) -> Value:
    """Apply one of a model's methods, and return its result. One that is not modelled gives UNKNOWN."""
    if name == "add_adapter":
        lora = next((each for each in arguments.all() if is_kind(unwrap_optional(each), "lora")), UNKNOWN)
        return _with_lora(interpreter, model, lora)
    if name == "merge_and_unload":
        return _merged(model)
    if name == "load_adapter":
        return _with_adapter(interpreter, model, arguments.first)
    if name in ("quantize", "dequantize"):
        forget_quantisation(interpreter, model)
        return model
    return model if name in _RETURNS_ITSELF else UNKNOWN


def _other_quantiser(method: str) -> Handler:
    """Return a stand-in for the config class of a quantiser other than bitsandbytes, which records only its name."""
    return lambda interpreter, arguments: LibraryObject("other_quantiser", AbstractDict({"method": method}))


def _bitsandbytes_config(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return a new BitsAndBytesConfig, with its arguments as its attributes."""
    return LibraryObject("bitsandbytes", arguments.by_name("load_in_8bit", "load_in_4bit"))


def _get_peft_model(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of peft's `get_peft_model(model, peft_config)`: the model with that LoRA."""
    return _with_lora(interpreter, arguments.get(0, "model"), arguments.get(1, "peft_config"))


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(("prepare_model_for_kbit_training", "prepare_model_for_int8_training", "torch.compile"), unchanged),
    **{f"{method}Config": _other_quantiser(method) for method in ("Hqq", "Quanto", "TorchAo", "Eetq")},
    **dict.fromkeys(("snapshot_download", "huggingface_hub.snapshot_download"), _snapshot_download),
    "BitsAndBytesConfig": _bitsandbytes_config,
    "LoraConfig": lambda interpreter, arguments: _lora(arguments.keywords, _PEFT_LORA_DEFAULTS),
    "get_peft_model": _get_peft_model,
}
