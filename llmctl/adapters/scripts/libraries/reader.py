"""Reads a script with all the libraries' functions, and notes each training that it starts."""

import re
from contextlib import suppress
from pathlib import Path

from llmctl.adapters.scripts.libraries import datasets, files, inputs, models, standard, tokenizers, trainers
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.interpreter import Interpreter, ModuleFinder
from llmctl.adapters.scripts.python.memory import PathEnds
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    UNKNOWN,
    Arguments,
    Class,
    Dataset,
    Each,
    FilePath,
    Function,
    Items,
    Name,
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

    def __init__(self, find_module: ModuleFinder, *, uses_defaults: bool, has_optional_columns: bool) -> None:
        super().__init__(find_module, uses_defaults=uses_defaults, has_optional_columns=has_optional_columns)
        self.trainings: list[Training] = []
        self._latest_model: Value = None

    def read(self, file: Path, cells: list[Cell]) -> list[Training]:
        """Returns the trainings that a script starts. Raises TooLong."""
        variables = self.run_module(file, cells, "__main__")
        self.scopes = (variables,)
        # Another program may call its function: a launcher, a decorator, or a script that imports it.
        own = [each for each in variables.known().values() if isinstance(each, Function) and variables in each.scopes]
        for function in reversed(own):
            if not self.trainings and function.node not in self.called:
                with suppress(PathEnds):
                    self.call(function, inputs.UNKNOWN_ARGUMENTS)
        return self.trainings

    def library_value(self, name: str) -> Value:
        return inputs.argv(self) if name == "sys.argv" else Name(name)

    def call_library(self, name: str, arguments: Arguments) -> Value:
        name = _short(name)
        owner, _, method = name.rpartition(".")
        if name in _FUNCTIONS:
            result = _FUNCTIONS[name](self, arguments)
        elif trainers.TRAINER_CLASS.fullmatch(name):
            result = trainers.new_trainer(name, arguments)
        elif trainers.SETTINGS_CLASS.fullmatch(name):
            result = trainers.new_settings(arguments)
        elif trainers.COLLATOR_CLASS.fullmatch(name):
            result = trainers.new_collator(name, arguments)
        elif name == "unsloth_train":
            result = self.call_method(present(arguments.first), "train", Arguments())
        elif (result := models.call_class_method(self, owner, method, arguments)) is UNKNOWN:
            result = derived(arguments.all())
        if is_kind(result, "model"):
            self._latest_model = result
        return result

    def library_subclass(self, subclass: Class, arguments: Arguments) -> Value:
        for name in map(_short, subclass.library_bases()):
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
                self._save(arguments.first)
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
        self.trainings.append(training)

    def _save(self, folder: Value) -> None:
        if self.trainings and folder is not None:
            self.trainings[-1].outputs.append(texts.concatenated([folder]))

    def library_attribute(self, owner: Value, name: str) -> Value:
        match owner:
            case Thing(kind="tokenizer"):
                return tokenizers.tokenizer_attribute(owner, name)
            case Thing(kind="frame"):
                return files.frame_attribute(self, owner, name)
            case Thing(kind="model") if name == "module":
                return owner
            case FilePath():
                return standard.path_attribute(owner, name)
        return UNKNOWN

    def item(self, owner: Value, key: Value) -> Value:
        match owner:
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
