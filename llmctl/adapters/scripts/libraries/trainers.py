"""Stand-ins for the trainers of transformers, TRL and Unsloth, and for their settings and collators."""

import re
from dataclasses import dataclass, field

from llmctl.adapters.scripts.libraries import datasets, files, models
from llmctl.adapters.scripts.libraries.labels import LabelNumbering
from llmctl.adapters.scripts.libraries.standard import Handler
from llmctl.adapters.scripts.python import operators, texts
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    BATCH_ORIGIN,
    EXTERNAL_INPUT,
    ROW_INDEX,
    UNKNOWN,
    UNKNOWN_ORIGIN,
    AbstractDict,
    AbstractList,
    CallArguments,
    Dataset,
    FilePath,
    LibraryObject,
    Partial,
    Repeated,
    ScriptFunction,
    ScriptObject,
    SymbolicText,
    Value,
    is_kind,
    unwrap_optional,
)

TRAINER_CLASS = re.compile(r"(Seq2Seq|Unsloth|(Online|Async)?[A-Z]{3,5}|Reward|NashMD|Distillation)?Trainer")
SETTINGS_CLASS = re.compile(r"\w*TrainingArguments|((Online|Async)?(SFT|GKD|BCO|KTO|RLOO|[A-Z]{1,3}PO)|Reward)Config")
COLLATOR_CLASS = re.compile(r"\w*DataCollator\w*")
SFT_TRAINERS = ("SFTTrainer", "UnslothTrainer")
PLAIN_TRAINERS = ("Trainer", "Seq2SeqTrainer")  # transformers' own, which take rows that are already tokenised.
# The keys of llmctl's own notes among a trainer's attributes. They are no identifiers, so no script sets them.
CLASS = "<class>"
IS_SUBCLASS = "<is subclass>"
RESPONSES_ONLY = "<responses only>"
_DEFAULT_OUTPUT = "trainer_output"
_PARAMETERS = ("model", "args", "data_collator", "train_dataset", "eval_dataset", "processing_class")
_PARAMETERS_WITH_REFERENCE = ("model", "ref_model", "args")
_PARAMETERS_WITH_REWARDS = ("model", "reward_funcs", "args")


@dataclass
class Training:
    """What a script had set up at the moment when it started to train."""

    trainer: Value  # The name of the trainer's class. None for a loop of the script's own.
    is_subclass: bool = False
    loaded_by_unsloth: bool = False  # Unsloth loaded the model, or the trainer is its own.
    imports_unsloth: bool = False
    model: AbstractDict = field(default_factory=AbstractDict)  # The model's attributes, under the keys in `models`.
    lora: Value = UNKNOWN  # None if the whole model is trained.
    settings: AbstractDict = field(default_factory=AbstractDict)  # The trainer's arguments, over those of its config.
    tokenizer: AbstractDict | None = None
    rows: Dataset | None = None
    validation: Dataset | None = None
    changed_columns: frozenset[str] = frozenset()  # The columns whose lists the script has changed in place.
    edits_token_ids: bool = False  # Whether the script has overwritten some token ids, as it does to mask labels.
    label_numbering: LabelNumbering = field(default_factory=LabelNumbering)
    output_folders: list[Value] = field(default_factory=list)  # The folders that it saves in, also afterwards.

    @property
    def model_options(self) -> AbstractDict:
        """The arguments that the model's `from_pretrained` was given."""
        options = self.model.get(models.OPTIONS)
        return options if isinstance(options, AbstractDict) else AbstractDict.unknown()

    @property
    def row(self) -> AbstractDict:
        """The symbolic row that the trainer is given. It is an unknown dict if the rows are not known."""
        if self.rows and isinstance(self.rows.row, AbstractDict):
            return self.rows.row
        return AbstractDict.unknown()


def new_trainer(name: str, arguments: CallArguments, *, is_subclass: bool = False) -> LibraryObject:
    """Return a new trainer of the class `name`, with its arguments as its attributes.

    A TRL trainer that is given a model's name loads that model itself.
    """
    given = arguments.by_name(*_parameters_of(name))
    given.content |= {CLASS: name, IS_SUBCLASS: is_subclass}
    model = unwrap_optional(given.get("model", UNKNOWN))
    is_name = isinstance(model, str | SymbolicText | FilePath) or model is EXTERNAL_INPUT
    if is_name or (model is UNKNOWN and _loads_by_name(given)):
        given.content["model"] = models.new_model(model, "AutoModelForCausalLM", _loading_options(given))
    return LibraryObject("trainer", given)


def _parameters_of(trainer_class: str) -> tuple[str, ...]:
    """Return the names of a trainer's first parameters, in order."""
    if trainer_class in ("GRPOTrainer", "RLOOTrainer"):
        return _PARAMETERS_WITH_REWARDS
    return _PARAMETERS if trainer_class in SFT_TRAINERS + PLAIN_TRAINERS else _PARAMETERS_WITH_REFERENCE


def _loading_options(given: AbstractDict) -> AbstractDict:
    """Return the options that a trainer with these arguments passes to `from_pretrained`."""
    options = operators.as_keywords(_config(given).get("model_init_kwargs", None))
    options = operators.merged(options, given.content.get("model_init_kwargs") or AbstractDict())
    if (quantisation := given.get("quantization_config", None)) is not None:
        options.content["quantization_config"] = quantisation
    return options


def _loads_by_name(given: AbstractDict) -> bool:
    """Return whether a trainer's arguments include options for loading a model, which TRL takes only with its name."""
    options = [
        _config(given).content.get("model_init_kwargs"),
        given.content.get("model_init_kwargs"),
        given.content.get("quantization_config"),
    ]
    return any(isinstance(each, AbstractDict | LibraryObject) for each in options)


def _config(given: AbstractDict) -> AbstractDict:
    """Return the settings in a trainer's `args`, such as an SFTConfig. They are empty if it was given none."""
    config = unwrap_optional(given.get("args", None))
    if config is None:
        return AbstractDict()
    return config.attributes if is_kind(config, "settings") else AbstractDict.unknown()


def new_settings(arguments: CallArguments) -> LibraryObject:
    """Return a new TrainingArguments, SFTConfig or the like, with its arguments as its attributes."""
    return LibraryObject("settings", arguments.by_name("output_dir"))


def new_collator(name: str, arguments: CallArguments) -> LibraryObject:
    """Return a new data collator of the class `name`, with its arguments as its attributes."""
    if name == "UnslothVisionDataCollator":
        given = arguments.by_name("model", "processor", "max_seq_length", "formatting_func", "resize")
    else:
        given = arguments.keywords.copy()
    given.content[CLASS] = name
    return LibraryObject("collator", given)


def training_of(interpreter: Interpreter, trainer: LibraryObject) -> Training:
    """Return what `trainer.train()` would train: the model, the LoRA, the settings and the rows as they are now."""
    given = trainer.attributes
    settings = AbstractDict(_config(given).content | given.known())
    if given.other_keys:
        settings = AbstractDict(AbstractDict.unknown().content | settings.known())
    training = training_of_model(unwrap_optional(given.get("model")))
    training.trainer = given.get(CLASS)
    training.is_subclass = given.get(IS_SUBCLASS) is not False
    training.loaded_by_unsloth |= training.trainer == "UnslothTrainer"
    training.settings = settings
    if training.lora is None or is_kind(unwrap_optional(given.get("peft_config")), "lora"):
        lora_if_not_given = UNKNOWN if training.is_subclass else None  # A subclass may add one by itself.
        training.lora = unwrap_optional(given.get("peft_config", lora_if_not_given))
    tokenizer = unwrap_optional(given.content.get("processing_class") or given.content.get("tokenizer"))
    training.tokenizer = tokenizer.attributes.copy() if is_kind(tokenizer, "tokenizer") else None
    training.rows = _prepared_rows(interpreter, given.get("train_dataset"), settings)
    training.validation = _prepared_rows(interpreter, given.get("eval_dataset"), settings)
    folder = _config(given).get("output_dir", None)
    training.output_folders.append(texts.as_text(_DEFAULT_OUTPUT if folder is None else folder))
    return training


def training_of_model(model: Value) -> Training:
    """Return a Training that knows only its model, as that of a training loop of the script's own does."""
    if not is_kind(model, "model"):
        return Training(None, model=AbstractDict.unknown())
    attributes = model.attributes.copy()
    return Training(
        None, loaded_by_unsloth=models.loaded_by_unsloth(model), model=attributes, lora=attributes.get(models.LORA)
    )


def _prepared_rows(interpreter: Interpreter, dataset: Value, settings: AbstractDict) -> Dataset | None:
    """Return a trainer's rows after the script's own collator or formatting function. None means it has no rows."""
    dataset = datasets.as_dataset(dataset)
    if dataset is None or dataset is ABSENT:
        return None
    if isinstance(dataset, ScriptObject):
        rows = _rows_of_own_class(interpreter, dataset)
    else:
        rows = files.rows_of(interpreter, dataset)
    if not isinstance(rows.row, AbstractDict) or "input_ids" in rows.row.content:
        return rows
    collator = unwrap_optional(settings.content.get("data_collator"))
    if isinstance(collator, ScriptFunction | Partial | ScriptObject):
        examples = AbstractList([Repeated(files.copy_of_row(rows), BATCH_ORIGIN)])
        batch = interpreter.call(collator, CallArguments((examples,)))
        return Dataset(datasets.row_of_batch(interpreter, batch).row, rows.origin)
    formatter = settings.content.get("formatting_func")
    if formatter is None:
        return rows
    return Dataset(AbstractDict({"text": _formatted_text(interpreter, formatter, rows)}), rows.origin)


def _formatted_text(interpreter: Interpreter, formatter: Value, rows: Dataset) -> Value:
    """Return the text that a trainer's `formatting_func` makes of the symbolic row.

    TRL gives the function a row. Its older releases, and Unsloth, give it a batch and expect a list.
    """
    text = interpreter.call(formatter, CallArguments((files.copy_of_row(rows),)))
    if not isinstance(text, AbstractList):
        return text
    if len(text.content) == 1 and text.has_known_length:
        return text.content[0]
    batch_texts = interpreter.call(formatter, CallArguments((datasets.batch_of(rows.row),)))
    return interpreter.any_item_of(batch_texts).item


def _rows_of_own_class(interpreter: Interpreter, instance: ScriptObject) -> Dataset:
    """Return the rows of the script's own subclass of torch's Dataset.

    The row is what its `__getitem__` returns, and the origin is that of the rows which it keeps in its attributes.
    """
    kept = [
        each
        for each in instance.attributes.known().values()
        if isinstance(each, AbstractList | Dataset | LibraryObject)
    ]
    origins = {files.rows_of(interpreter, each).origin for each in kept} - {UNKNOWN_ORIGIN}
    return Dataset(interpreter.item(instance, ROW_INDEX), origins.pop() if len(origins) == 1 else UNKNOWN_ORIGIN)


def _train_on_responses_only(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Stand in for Unsloth's `train_on_responses_only(trainer)`: mark the trainer, and return it."""
    trainer = unwrap_optional(arguments.get(0, "trainer"))
    if is_kind(trainer, "trainer"):
        interpreter.heap.store(trainer.attributes, RESPONSES_ONLY, True)
    return trainer


FUNCTIONS: dict[str, Handler] = {"train_on_responses_only": _train_on_responses_only}
