"""Reads a script with all the libraries' functions, and notes each training that it starts."""

import builtins
import re
import sys
from contextlib import suppress
from pathlib import Path

from llmctl.adapters.scripts.libraries import datasets, files, inputs, models, standard, tokenizers, trainers
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.neighbours import Neighbours
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.memory import Budget, PathEnds
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    GIVEN,
    UNKNOWN,
    Arguments,
    Assumptions,
    Class,
    Dataset,
    Each,
    FilePath,
    Function,
    Instance,
    Items,
    Name,
    Table,
    Thing,
    TooLong,
    Value,
    derived,
    is_kind,
    present,
)
from llmctl.adapters.scripts.source import Cell

_TRAININGS = 64  # That one script may start.
# These offer one name from several modules, and scripts import them with a star, so only the name's end counts.
_MODULE_PREFIX = re.compile(r"(transformers|trl|peft|unsloth|unsloth_zoo|datasets|modelscope)(\.[a-z_0-9]+)*\.(?=\w)")
# Modules and built-in functions that leave alone what they are given, but for the functions that are followed.
_HARMLESS = {
    *sys.stdlib_module_names,
    *dir(builtins),
    *("transformers", "trl", "peft", "unsloth", "datasets", "torch", "numpy", "pandas", "sklearn", "yaml"),
    *("wandb", "swanlab", "mlflow", "matplotlib", "loguru", "rich", "tqdm", "IPython", "display"),
}
_FUNCTIONS = {
    name: handler
    for module in (standard, inputs, files, datasets, tokenizers, models, trainers)
    for name, handler in module.FUNCTIONS.items()
}
_METHODS = inputs.METHODS | files.METHODS | datasets.METHODS | tokenizers.METHODS


def _short(dotted: str) -> str:
    prefix = _MODULE_PREFIX.match(dotted)
    return dotted[prefix.end() :] if prefix else dotted


class ScriptReader(Interpreter):
    """One reading of a script."""

    def __init__(self, neighbours: Neighbours, assumptions: Assumptions, budget: Budget) -> None:
        super().__init__(neighbours, assumptions, budget)
        self.trainings: list[Training] = []
        self._latest_model: Value = None

    def read(self, file: Path, cells: list[Cell]) -> None:
        """Follows a script, and leaves in `trainings` those that it starts. Raises TooLong."""
        variables = self.run_module(file, cells, "__main__")
        self.scopes = (variables,)
        # Another program may call its function: a launcher, a decorator, or a script that imports it.
        own = [each for each in variables.known().values() if isinstance(each, Function) and variables in each.scopes]
        for function in reversed(own):
            if not self.trainings and function.node not in self.called:
                with suppress(PathEnds):
                    self.call(function, inputs.UNKNOWN_ARGUMENTS)

    def library_value(self, name: str) -> Value:
        return inputs.argv(self) if name == "sys.argv" else Name(name)

    def call_library(self, name: str, arguments: Arguments) -> Value:
        is_harmless = name.partition(".")[0] in _HARMLESS
        name = _short(name)
        owner, _, method = name.rpartition(".")
        if name in _FUNCTIONS:
            result = _FUNCTIONS[name](self, arguments)
        elif trainers.TRAINER_CLASS.fullmatch(name):
            result = trainers.new_trainer(name, arguments)
        elif name.endswith("Trainer") and "train_dataset" in arguments.keywords.content:  # One built on transformers'.
            result = trainers.new_trainer("Trainer", arguments, is_subclass=True)
        elif trainers.SETTINGS_CLASS.fullmatch(name):
            result = trainers.new_settings(arguments)
        elif trainers.COLLATOR_CLASS.fullmatch(name):
            result = trainers.new_collator(name, arguments)
        elif name == "unsloth_train":
            result = self.call_method(present(arguments.first), "train", Arguments())
        elif (result := models.call_class_method(self, owner, method, arguments)) is UNKNOWN:
            result = derived(arguments.all())
            self._forget_what_it_may_change(name, arguments, is_harmless=is_harmless)
        if is_kind(result, "model"):
            self._latest_model = result
        return result

    def _forget_what_it_may_change(self, function: str, arguments: Arguments, *, is_harmless: bool) -> None:
        """A function that is not known may change the settings or the model that it is given."""
        for given in map(present, arguments.all()):
            if is_kind(given, "model") and re.search("quant|bnb", function, re.I):
                models.forget_quantisation(self, given)
            elif not is_harmless and (isinstance(given, Instance) or is_kind(given, "namespace")):
                self.memory.forget(given.attributes)
            elif not is_harmless and isinstance(given, Table | Items):
                self.memory.forget(given)

    def library_subclass(self, subclass: Class, arguments: Arguments) -> Value:
        for name in map(_short, subclass.library_bases):
            if trainers.TRAINER_CLASS.fullmatch(name):
                return trainers.new_trainer(name, arguments, is_subclass=True)
            if trainers.SETTINGS_CLASS.fullmatch(name):
                settings = trainers.new_settings(arguments)
                if not arguments.keywords.rest or self.takes_default():
                    own = {field: subclass.find(field) for field in subclass.fields}
                    settings.attributes.content = own | settings.attributes.content
                return settings
        return ABSENT

    def call_library_method(self, owner: Value, name: str, arguments: Arguments) -> Value:
        match owner:
            case Thing(kind="trainer") if name == "train":
                self._start(trainers.training_of(self, owner))
            case Thing(kind="trainer") if name == "save_model":
                self._save(arguments.get(0, "output_dir"))
            case Thing(kind="model") if name in ("save_pretrained", "save_lora"):
                is_adapter = owner.attributes.get(models.LORA) is not None or owner.attributes.get(models.MERGED) == ()
                self._save(arguments.first if is_adapter else None)
            case Thing(kind="model"):
                return models.call_model_method(self, owner, name, arguments)
            case Thing() if owner.kind in _METHODS:
                return _METHODS[owner.kind](self, owner, name, arguments)
            case Dataset():
                return datasets.call_dataset_method(self, owner, name, arguments)
            case FilePath():
                return standard.call_path_method(self, owner, name, arguments)
            case Items():
                return files.call_series_method(self, owner, name, arguments)
            case _ if name == "backward" and not self.trainings and self._latest_model:
                self._start(trainers.training_by_hand(self._latest_model))
            case _ if name == "save_pretrained" and owner is UNKNOWN:
                self._save(arguments.first)
            case _ if name in ("prepare", "unwrap_model") and arguments.positional:  # Accelerate's.
                return arguments.positional if len(arguments.positional) > 1 else arguments.first
        return derived(arguments.all())

    def _start(self, training: Training) -> None:
        if len(self.trainings) >= _TRAININGS:
            raise TooLong
        training.imports_unsloth = "unsloth" in self.libraries
        training.changed_columns = frozenset(self.changed_columns)
        training.edits_token_ids = self.edits_token_ids
        self.trainings.append(training)

    def _save(self, folder: Value) -> None:
        if self.trainings and folder is not None:
            self.trainings[-1].outputs.append(texts.concatenated([folder]))

    def attribute(self, owner: Value, name: str) -> Value:
        if is_kind(owner, "tokenizer"):
            return tokenizers.tokenizer_attribute(owner, name)
        return super().attribute(owner, name)

    def library_attribute(self, owner: Value, name: str) -> Value:
        match owner:
            case Items() if name == "values":  # Of a data frame's column.
                return owner
            case Thing(kind="frame"):
                return files.frame_attribute(self, owner, name)
            case Thing(kind="model") if name == "module":
                return owner
            case FilePath():
                return standard.path_attribute(owner, name)
        return UNKNOWN

    def item(self, owner: Value, key: Value) -> Value:
        match owner:
            case Name() if owner is GIVEN or owner.dotted == "os.environ":
                return GIVEN
            case Dataset():
                return datasets.dataset_item(owner, key)
            case Thing(kind="splits"):
                return datasets.split_of(owner, key)
            case Thing(kind="frame"):
                return files.frame_item(files.rows_of(self, owner), key)
            case Thing(kind="indexer"):
                return files.indexed(self, owner, key)
        return super().item(owner, key)

    def items_of(self, value: Value) -> list[Value]:
        value = datasets.as_dataset(value)
        if isinstance(value, Dataset):
            return [Each(files.fresh_row(value), value.origin)]
        return files.lines_of(value) if is_kind(value, "file") else super().items_of(value)

    def store_item(self, owner: Value, key: Value, value: Value) -> None:
        match owner:
            case Thing(kind="splits"):
                super().store_item(owner.attributes, key, value)
            case Thing(kind="frame" | "indexer"):
                files.store_in_frame(self, owner, key, value)
            case _:
                super().store_item(owner, key, value)
