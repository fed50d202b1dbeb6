"""Connects the interpreter to the libraries' stand-ins, and records each training that a script starts."""

import builtins
import re
import sys
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

from llmctl.adapters.scripts.libraries import datasets, files, inputs, models, standard, tokenizers, trainers
from llmctl.adapters.scripts.libraries.labels import LabelNumbering
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.project_files import ProjectFiles
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.heap import PathEnds, StepBudget
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    EXTERNAL_INPUT,
    UNKNOWN,
    AbstractDict,
    AbstractList,
    Assumptions,
    CallArguments,
    Dataset,
    FilePath,
    ImportedName,
    LibraryObject,
    LimitExceeded,
    ScriptClass,
    ScriptFunction,
    ScriptObject,
    Value,
    derived_from,
    is_kind,
    unwrap_optional,
)
from llmctl.adapters.scripts.source import CodeCell

_TRAININGS = 64  # A script that starts more stops the interpreter.
# These libraries offer a name from several modules, and are imported with a star, so only the name's end counts.
_MODULE_PREFIX = re.compile(r"(transformers|trl|peft|unsloth|unsloth_zoo|datasets|modelscope)(\.[a-z_0-9]+)*\.(?=\w)")
# The modules and built-in functions that are trusted not to change their arguments, unless a stand-in says so.
_READ_ONLY = {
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


def _without_module(dotted: str) -> str:
    """Return a dotted name without its training library's module: "trl.trainer.SFTConfig" gives "SFTConfig"."""
    prefix = _MODULE_PREFIX.match(dotted)
    return dotted[prefix.end() :] if prefix else dotted


class ScriptReader(Interpreter):
    """The interpreter, with the libraries' stand-ins. One object makes one pass over one script."""

    def __init__(self, project_files: ProjectFiles, assumptions: Assumptions, budget: StepBudget) -> None:
        super().__init__(project_files, assumptions, budget)
        self.trainings: list[Training] = []
        self._label_numbering = LabelNumbering()
        self._latest_model: Value = None  # It is the one that a training loop of the script's own is taken to train.

    def read(self, file: Path, cells: list[CodeCell]) -> None:
        """Interpret a script, and leave the trainings that it starts in `trainings`. Raises LimitExceeded.

        If its top level starts none, its uncalled functions are tried, the last first. A launcher, a decorator or
        another script may call one of those.
        """
        variables = self.run_module(file, cells, "__main__")
        self.scopes = (variables,)
        functions = [value for value in variables.known().values() if isinstance(value, ScriptFunction)]
        for function in reversed(functions):
            is_defined_here = variables in function.scopes
            if is_defined_here and not self.trainings and function.node not in self.called:
                with suppress(PathEnds):
                    self.call(function, inputs.UNKNOWN_ARGUMENTS)

    def library_value(self, name: str) -> Value:
        """Return the value of a library's dotted name. All but `sys.argv` just stand for themselves."""
        return inputs.argv(self) if name == "sys.argv" else ImportedName(name)

    def call_library(self, name: str, arguments: CallArguments) -> Value:
        """Return the result of calling an imported or built-in function, and remember it if it is a model."""
        self._label_numbering.note_call(self, None, name, arguments)
        result = self._call_stand_in(name, arguments)
        if is_kind(result, "model"):
            self._latest_model = result
        return result

    def _call_stand_in(self, dotted: str, arguments: CallArguments) -> Value:
        """Find the stand-in for a function, by its name or by a pattern for it, and return its result."""
        name = _without_module(dotted)
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](self, arguments)
        if trainers.TRAINER_CLASS.fullmatch(name):
            return trainers.new_trainer(name, arguments)
        if name.endswith("Trainer") and "train_dataset" in arguments.keywords.content:  # It extends transformers'.
            return trainers.new_trainer("Trainer", arguments, is_subclass=True)
        if trainers.SETTINGS_CLASS.fullmatch(name):
            return trainers.new_settings(arguments)
        if trainers.COLLATOR_CLASS.fullmatch(name):
            return trainers.new_collator(name, arguments)
        if name == "unsloth_train":
            return self.call_method(unwrap_optional(arguments.first), "train", CallArguments())
        class_name, _, method = name.rpartition(".")
        result = models.call_class_method(self, class_name, method, arguments)
        if result is not UNKNOWN:
            return result
        result = derived_from(arguments.all())
        self._forget_what_it_may_change(dotted, arguments)
        return result

    def _forget_what_it_may_change(self, function: str, arguments: CallArguments) -> None:
        """Make unknown whatever a function with no stand-in may have changed in its arguments.

        That is a model's quantisation if the function's name speaks of it, and any list, dict or object of settings.
        """
        may_quantise = re.search("quant|bnb", _without_module(function), re.I)
        may_mutate = function.partition(".")[0] not in _READ_ONLY
        for given in map(unwrap_optional, arguments.all()):
            if may_quantise and is_kind(given, "model"):
                models.forget_quantisation(self, given)
            elif may_mutate and (isinstance(given, ScriptObject) or is_kind(given, "namespace")):
                self.heap.forget(given.attributes)
            elif may_mutate and isinstance(given, AbstractDict | AbstractList):
                self.heap.forget(given)

    def library_subclass(self, subclass: ScriptClass, arguments: CallArguments) -> Value:
        """Return a new object of a script's subclass of a trainer or of TrainingArguments, or ABSENT for any other
        class.
        """
        for name in map(_without_module, subclass.library_bases):
            if trainers.TRAINER_CLASS.fullmatch(name):
                return trainers.new_trainer(name, arguments, is_subclass=True)
            if trainers.SETTINGS_CLASS.fullmatch(name):
                settings = trainers.new_settings(arguments)
                if not arguments.keywords.other_keys or self.assume_default():
                    defaults = {field: subclass.find(field) for field in subclass.fields}
                    settings.attributes.content = defaults | settings.attributes.content
                return settings
        return ABSENT

    def call_method(self, owner: Value, name: str, arguments: CallArguments) -> Value:
        """Return the result of `owner.name(...)`, and note what it shows of the labels."""
        self._label_numbering.note_call(self, owner, name, arguments)
        return super().call_method(owner, name, arguments)

    def call_library_method(self, owner: Value, name: str, arguments: CallArguments) -> Value:
        """Return the result of a method of a library's object. Calls that train or save are recorded in `trainings`."""
        match owner:
            case LibraryObject(kind="trainer") if name == "train":
                self._record_training(trainers.training_of(self, owner))
            case LibraryObject(kind="trainer") if name == "save_model":
                self._record_output_folder(arguments.get(0, "output_dir"))
            case LibraryObject(kind="model") if name in ("save_pretrained", "save_lora"):
                if not models.is_merged(owner):
                    self._record_output_folder(arguments.first)
            case LibraryObject(kind="model"):
                return models.call_model_method(self, owner, name, arguments)
            case LibraryObject() if owner.kind in _METHODS:
                return _METHODS[owner.kind](self, owner, name, arguments)
            case Dataset():
                return datasets.call_dataset_method(self, owner, name, arguments)
            case FilePath():
                return standard.call_path_method(self, owner, name, arguments)
            case AbstractList():
                return files.call_series_method(self, owner, name, arguments)
            case _ if name == "backward" and not self.trainings and self._latest_model:  # A loop of the script's own.
                self._record_training(trainers.training_of_model(self._latest_model))
            case _ if name == "save_pretrained" and owner is UNKNOWN:
                self._record_output_folder(arguments.first)
            case _ if name in ("prepare", "unwrap_model") and arguments.positional:  # Accelerate returns what it gets.
                return arguments.positional if len(arguments.positional) > 1 else arguments.first
        return derived_from(arguments.all())

    def _record_training(self, training: Training) -> None:
        """Add a training to `trainings`, with what the interpreter has noticed of the script so far."""
        if len(self.trainings) >= _TRAININGS:
            raise LimitExceeded
        training.imports_unsloth = "unsloth" in self.libraries
        training.changed_columns = frozenset(self.changed_columns)
        training.edits_token_ids = self.edits_token_ids
        training.label_numbering = deepcopy(self._label_numbering)
        self.trainings.append(training)

    def _record_output_folder(self, folder: Value) -> None:
        """Note a folder that the script saves in as an output of its latest training."""
        if self.trainings and folder is not None:
            self.trainings[-1].output_folders.append(texts.as_text(folder))

    def attribute(self, owner: Value, name: str) -> Value:
        """Return `owner.name`, where the owner may also be a tokenizer."""
        if is_kind(owner, "tokenizer"):
            return tokenizers.tokenizer_attribute(owner, name)
        return super().attribute(owner, name)

    def library_attribute(self, owner: Value, name: str) -> Value:
        """Return an attribute of a pandas object, a model or a path. Any other is UNKNOWN."""
        match owner:
            case AbstractList() if name == "values":  # A DataFrame's column is held as a list.
                return owner
            case LibraryObject(kind="frame"):
                return files.frame_attribute(self, owner, name)
            case LibraryObject(kind="model") if name == "module":  # The model inside DataParallel.
                return owner
            case FilePath():
                return standard.path_attribute(owner, name)
        return UNKNOWN

    def item(self, owner: Value, key: Value) -> Value:
        """Return `owner[key]`, where the owner may also be the environment, a data set or a DataFrame."""
        self._label_numbering.note_lookup(self, owner, key)
        match owner:
            case ImportedName() if owner is EXTERNAL_INPUT or owner.dotted == "os.environ":
                return EXTERNAL_INPUT
            case Dataset():
                return datasets.dataset_item(owner, key)
            case LibraryObject(kind="splits"):
                return datasets.split_of(owner, key)
            case LibraryObject(kind="frame"):
                return files.frame_item(files.rows_of(self, owner), key)
            case LibraryObject(kind="indexer"):
                return files.indexed(self, owner, key)
        return super().item(owner, key)

    def iterate(self, value: Value) -> list[Value]:
        """Return the items that a loop over a value gets, where the value may also be a data set or an open file."""
        value = datasets.as_dataset(value)
        if isinstance(value, Dataset):
            return [files.each_row(value)]
        return files.lines_of(value) if is_kind(value, "file") else super().iterate(value)

    def store_item(self, owner: Value, key: Value, value: Value) -> None:
        """Carry out `owner[key] = value`, where the owner may also be a DatasetDict or a DataFrame."""
        match owner:
            case LibraryObject(kind="splits"):
                super().store_item(owner.attributes, key, value)
            case LibraryObject(kind="frame" | "indexer"):
                files.store_in_frame(self, owner, key, value)
            case _:
                super().store_item(owner, key, value)
