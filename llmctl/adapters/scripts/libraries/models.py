"""Models, their quantisation and their LoRA, in transformers, peft and Unsloth."""

import re

from llmctl.adapters.scripts.libraries import tokenizers
from llmctl.adapters.scripts.libraries.standard import Handler, unchanged
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import UNKNOWN, Arguments, Table, Thing, Value, is_kind, present

_UNSLOTH_CLASS = re.compile(r"Fast\w*Model")
_TOKENIZER_CLASS = re.compile(r"\w*(Tokenizer(Fast)?|Processor)")
_MODEL_CLASS = re.compile(r"AutoModel\w*|\w+For[A-Z]\w+|\w+LMHeadModel")
_UNSLOTH_PARAMETERS = ("model_name", "max_seq_length", "dtype", "load_in_4bit", "load_in_8bit")
_PEFT_LORA_DEFAULTS = {"r": 8, "lora_alpha": 8}
_UNSLOTH_LORA_DEFAULTS = {"r": 16, "lora_alpha": 16}
_RETURNS_ITSELF = {"to", "cuda", "cpu", "half", "float", "bfloat16", "train", "eval", "requires_grad_"}
# The model's attributes that say how it was loaded. No script sets one of these names.
NAME = "its name"
LOADER = "the class that loaded it"
OPTIONS = "the options that it was loaded with"
LORA = "its LoRA"  # None if it has none.
LOADED_ADAPTER = "the adapter that was loaded into it"
MERGED = "the adapters that were merged into it"


def new_model(name: Value, loader: str, options: Table) -> Thing:
    name = texts.concatenated([name]) if name is not None else UNKNOWN
    return Thing("model", Table({NAME: name, LOADER: loader, OPTIONS: options, LORA: None, MERGED: ()}))


def is_unsloths(model: Thing) -> bool:
    loader = model.attributes.get(LOADER)
    return isinstance(loader, str) and bool(_UNSLOTH_CLASS.fullmatch(loader))


def writes_text(attributes: Table) -> bool:
    """Whether a model continues its prompt, as far as is known. A classifier's rows hold no answer in their text."""
    loader = attributes.get(LOADER)
    return not (isinstance(loader, str) and loader.endswith(("Classification", "Seq2SeqLM")))


def call_class_method(python: Interpreter, owner: str, method: str, arguments: Arguments) -> Value:
    """Returns the result of a call such as AutoModelForCausalLM.from_pretrained(...)."""
    if _UNSLOTH_CLASS.fullmatch(owner):
        return _call_unsloth(python, owner, method, arguments)
    if method != "from_pretrained":
        return UNKNOWN
    if owner.startswith("PeftModel"):  # An adapter that is trained further, or merged first.
        return _with_adapter(python, arguments.get(0, "model"), arguments.get(1, "model_id"))
    name = arguments.get(0, "pretrained_model_name_or_path", UNKNOWN)
    if _TOKENIZER_CLASS.fullmatch(owner):
        tokenizer = tokenizers.new_tokenizer(texts.concatenated([name]))
        if "chat_template" in arguments.keywords.content:
            tokenizer.attributes.content["chat_template"] = arguments.keywords.get("chat_template")
        return tokenizer
    if owner.startswith("AutoPeftModel"):
        return _with_lora(python, new_model(UNKNOWN, owner, arguments.keywords), UNKNOWN)
    return new_model(name, owner, arguments.keywords) if _MODEL_CLASS.fullmatch(owner) else UNKNOWN


def _call_unsloth(python: Interpreter, owner: str, method: str, arguments: Arguments) -> Value:
    if method == "from_pretrained":
        options = arguments.named(*_UNSLOTH_PARAMETERS)
        model = new_model(options.get("model_name", UNKNOWN), owner, options)
        if options.get("full_finetuning", False) is False:
            model.attributes.content[LORA] = UNKNOWN  # Its name may be an adapter's, which is then trained further.
        return model, tokenizers.new_tokenizer(model.attributes.get(NAME))
    if method == "get_peft_model":
        lora = _lora(arguments.named("model", "r", "target_modules", "lora_alpha"), _UNSLOTH_LORA_DEFAULTS)
        return _with_lora(python, arguments.get(0, "model"), lora)
    return arguments.first if method in ("for_training", "for_inference") else UNKNOWN


def _lora(given: Table, defaults: dict[str, int]) -> Thing:
    settings = {name: given.get(name, defaults.get(name)) for name in ("r", "lora_alpha", "target_modules")}
    return Thing("lora", Table(settings))


def _with_lora(python: Interpreter, model: Value, lora: Value) -> Value:
    model = present(model)
    if not is_kind(model, "model"):
        model = new_model(UNKNOWN, "", Table.open("unknown"))
    python.memory.store(model.attributes, LORA, present(lora))
    return model


def _with_adapter(python: Interpreter, model: Value, adapter: Value) -> Value:
    model = _with_lora(python, model, UNKNOWN)
    python.memory.store(model.attributes, LOADED_ADAPTER, texts.concatenated([adapter]))
    return model


def _merged(model: Thing) -> Thing:
    before = model.attributes.get(MERGED)
    adapter = model.attributes.get(LOADED_ADAPTER, UNKNOWN)
    merged = (*before, adapter) if isinstance(before, tuple) else UNKNOWN
    return Thing("model", Table(model.attributes.content | {LORA: None, LOADED_ADAPTER: UNKNOWN, MERGED: merged}))


def forget_quantisation(python: Interpreter, model: Thing) -> None:
    python.memory.store(model.attributes, OPTIONS, Table.open("unknown"))


def _snapshot_download(python: Interpreter, arguments: Arguments) -> Value:
    """A folder in a cache stands for the model's id."""
    return arguments.keywords.content.get("local_dir") or arguments.first


def call_model_method(python: Interpreter, model: Thing, name: str, arguments: Arguments) -> Value:
    if name == "add_adapter":
        lora = next((each for each in arguments.all() if is_kind(present(each), "lora")), UNKNOWN)
        return _with_lora(python, model, lora)
    if name == "merge_and_unload":
        return _merged(model)
    if name == "load_adapter":
        return _with_adapter(python, model, arguments.first)
    if name in ("quantize", "dequantize"):
        forget_quantisation(python, model)
        return model
    return model if name in _RETURNS_ITSELF else UNKNOWN


def _other_quantiser(method: str) -> Handler:
    return lambda python, arguments: Thing("other quantiser", Table({"method": method}))


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(("prepare_model_for_kbit_training", "prepare_model_for_int8_training", "torch.compile"), unchanged),
    **{f"{method}Config": _other_quantiser(method) for method in ("Hqq", "Quanto", "TorchAo", "Eetq")},
    **dict.fromkeys(("snapshot_download", "huggingface_hub.snapshot_download"), _snapshot_download),
    "BitsAndBytesConfig": lambda python, arguments: Thing(
        "bitsandbytes", arguments.named("load_in_8bit", "load_in_4bit")
    ),
    "LoraConfig": lambda python, arguments: _lora(arguments.keywords, _PEFT_LORA_DEFAULTS),
    "get_peft_model": lambda python, arguments: _with_lora(
        python, arguments.get(0, "model"), arguments.get(1, "peft_config")
    ),
}
