"""Trainers, their settings and their collators, in transformers, TRL and Unsloth."""

import re
from dataclasses import dataclass, field

from llmctl.adapters.scripts.libraries import datasets, files, models
from llmctl.adapters.scripts.libraries.standard import Handler
from llmctl.adapters.scripts.python import operators, texts
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    BATCH,
    GIVEN,
    NOWHERE,
    POSITION,
    UNKNOWN,
    Arguments,
    Dataset,
    Each,
    FilePath,
    Function,
    Instance,
    Items,
    Partial,
    Table,
    Text,
    Thing,
    Value,
    is_kind,
    present,
)

TRAINER_CLASS = re.compile(r"(Seq2Seq|Unsloth|(Online|Async)?[A-Z]{3,5}|Reward|NashMD|Distillation)?Trainer")
SETTINGS_CLASS = re.compile(r"\w*TrainingArguments|((Online|Async)?(SFT|GKD|BCO|KTO|RLOO|[A-Z]{1,3}PO)|Reward)Config")
COLLATOR_CLASS = re.compile(r"\w*DataCollator\w*")
SUPERVISED = ("SFTTrainer", "UnslothTrainer")
PLAIN = ("Trainer", "Seq2SeqTrainer")
# The trainer's attributes that say what it is. No script sets one of these names.
CLASS = "its class"
IS_SUBCLASS = "is a subclass"
RESPONSES_ONLY = "trains on responses only"
_DEFAULT_OUTPUT = "trainer_output"
_PARAMETERS = ("model", "args", "data_collator", "train_dataset", "eval_dataset", "processing_class")
_PARAMETERS_WITH_REFERENCE = ("model", "ref_model", "args")


@dataclass
class Training:
    """What a script had set up at the moment when it started to train."""

    trainer: Value  # The name of the trainer's class. None for a loop of the script's own.
    is_subclass: bool = False
    is_unsloths: bool = False  # Unsloth loaded the model.
    imports_unsloth: bool = False
    model: Table = field(default_factory=Table)  # Its attributes, as `models.new_model` names them.
    lora: Value = UNKNOWN  # None if the whole model is trained.
    settings: Table = field(default_factory=Table)  # The trainer's arguments, over those of its config.
    tokenizer: Table | None = None
    rows: Dataset | None = None
    validation: Dataset | None = None
    changed_columns: frozenset[str] = frozenset()  # Whose lists the script has changed in place.
    edits_token_ids: bool = False  # Whether it has overwritten some of a row's, as it does to mask labels.
    outputs: list[Value] = field(default_factory=list)  # The folders that it saves in, also afterwards.

    @property
    def row(self) -> Table:
        """What stands for each of its training rows."""
        return self.rows.row if self.rows and isinstance(self.rows.row, Table) else Table.open("unknown")


def new_trainer(name: str, arguments: Arguments, *, is_subclass: bool = False) -> Thing:
    given = arguments.named(*(_PARAMETERS if name in SUPERVISED + PLAIN else _PARAMETERS_WITH_REFERENCE))
    if name in ("GRPOTrainer", "RLOOTrainer"):
        given = arguments.named("model", "reward_funcs", "args")
    given.content |= {CLASS: name, IS_SUBCLASS: is_subclass}
    model = present(given.get("model", UNKNOWN))
    if isinstance(model, str | Text | FilePath) or model is GIVEN or (model is UNKNOWN and _loads_by_name(given)):
        options = operators.merged(Table(), _config(given).get("model_init_kwargs", None) or Table())
        options = operators.merged(options, given.content.get("model_init_kwargs") or Table())
        if (quantisation := given.get("quantization_config", None)) is not None:
            options.content["quantization_config"] = quantisation
        given.content["model"] = models.new_model(model, "AutoModelForCausalLM", options)
    return Thing("trainer", given)


def _loads_by_name(given: Table) -> bool:
    """Whether a trainer has options for loading a model, which it takes only with a model's name."""
    options = [
        _config(given).content.get("model_init_kwargs"),
        given.content.get("model_init_kwargs"),
        given.content.get("quantization_config"),
    ]
    return any(isinstance(each, Table | Thing) for each in options)


def _config(given: Table) -> Table:
    config = present(given.get("args", None))
    if config is None:
        return Table()
    return config.attributes if is_kind(config, "settings") else Table.open("unknown")


def new_settings(arguments: Arguments) -> Thing:
    return Thing("settings", arguments.named("output_dir"))


def new_collator(name: str, arguments: Arguments) -> Thing:
    given = arguments.named("model", "processor", "max_seq_length", "formatting_func", "resize")
    if name != "UnslothVisionDataCollator":
        given = arguments.named()
    given.content[CLASS] = name
    return Thing("collator", given)


def training_of(python: Interpreter, trainer: Thing) -> Training:
    """Returns what `trainer.train()` would train."""
    given = trainer.attributes
    settings = Table(_config(given).content | given.known())
    if given.rest:
        settings = Table.open("unknown", **settings.known())
    training = training_by_hand(present(given.get("model")))
    training.trainer = given.get(CLASS)
    training.is_subclass = given.get(IS_SUBCLASS) is not False
    training.is_unsloths |= training.trainer == "UnslothTrainer"
    training.settings = settings
    if training.lora is None or is_kind(present(given.get("peft_config")), "lora"):
        training.lora = present(given.get("peft_config", UNKNOWN if training.is_subclass else None))
    tokenizer = present(given.content.get("processing_class") or given.content.get("tokenizer"))
    training.tokenizer = tokenizer.attributes.copy() if is_kind(tokenizer, "tokenizer") else None
    training.rows = _prepared(python, given.get("train_dataset"), settings)
    training.validation = _prepared(python, given.get("eval_dataset"), settings)
    folder = _config(given).get("output_dir", None)
    training.outputs.append(texts.concatenated([_DEFAULT_OUTPUT if folder is None else folder]))
    return training


def training_by_hand(model: Value) -> Training:
    """Returns what a loop of the script's own would train."""
    if not is_kind(model, "model"):
        return Training(None, model=Table.open("unknown"))
    attributes = model.attributes.copy()
    return Training(None, is_unsloths=models.is_unsloths(model), model=attributes, lora=attributes.get(models.LORA))


def _prepared(python: Interpreter, given: Value, settings: Table) -> Dataset | None:
    """Returns a trainer's rows, with the text that its formatting function or its collator makes of each."""
    given = datasets.as_dataset(given)
    if given is None or given is ABSENT:
        return None
    rows = _rows_of_own_class(python, given) if isinstance(given, Instance) else files.rows_of(python, given)
    if not isinstance(rows.row, Table) or "input_ids" in rows.row.content:
        return rows
    collator = present(settings.content.get("data_collator"))
    if isinstance(collator, Function | Partial | Instance):
        batch = python.call(collator, Arguments((Items([Each(files.fresh_row(rows), BATCH)]),)))
        return Dataset(datasets.row_of_batch(python, batch)[0], rows.origin)
    formatter = settings.content.get("formatting_func")
    if formatter is None:
        return rows
    return Dataset(Table({"text": _formatted(python, formatter, rows)}), rows.origin)


def _formatted(python: Interpreter, formatter: Value, rows: Dataset) -> Value:
    """TRL gives the function a row. Its older releases, and Unsloth, give it a batch and take a list."""
    text = python.call(formatter, Arguments((files.fresh_row(rows),)))
    if not isinstance(text, Items):
        return text
    if len(text.content) == 1 and text.is_exact:
        return text.content[0]
    return python.memory.summary(
        python.items_of(python.call(formatter, Arguments((datasets.batch_of(rows.row),))))
    ).item


def _rows_of_own_class(python: Interpreter, instance: Instance) -> Dataset:
    """Returns the rows of a subclass of torch's Dataset, which keeps them in one of its attributes."""
    kept = [each for each in instance.attributes.known().values() if isinstance(each, Items | Dataset | Thing)]
    origins = {files.rows_of(python, each).origin for each in kept} - {NOWHERE}
    return Dataset(python.item(instance, POSITION), origins.pop() if len(origins) == 1 else NOWHERE)


def _train_on_responses_only(python: Interpreter, arguments: Arguments) -> Value:
    trainer = present(arguments.get(0, "trainer"))
    if is_kind(trainer, "trainer"):
        python.memory.store(trainer.attributes, RESPONSES_ONLY, True)
    return trainer


FUNCTIONS: dict[str, Handler] = {"train_on_responses_only": _train_on_responses_only}
