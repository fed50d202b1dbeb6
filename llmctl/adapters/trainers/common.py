"""What the readers of every trainer share: a config file, the paths in it, and quantisation."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from llmctl.core import limits
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.facts import Fact, Status
from llmctl.core.precision import Precision
from llmctl.core.training import RowFile, TrainingRecord
from llmctl.files.folders import ROW_SUFFIXES, as_path, children, read_json, read_text, shards_of

T = TypeVar("T")
Values = Mapping[str, Any]


@dataclass(frozen=True)
class Config:
    """A trainer's settings, as one file holds them."""

    values: Values
    file: Path  # Absolute.
    source: str  # The file, as messages name it.
    status: Status = "recorded"
    run: Path | None = None  # Where its output folder is now, if that is known.

    def fact(self, value: T) -> Fact[T]:
        return Fact(value, self.status, self.source)

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def text(self, name: str) -> str | None:
        return text_of(self.values.get(name))

    def said(self, name: str) -> Fact[str] | None:
        """A setting that is text, if the file has it."""
        return self.fact(text) if (text := self.text(name)) else None

    def places(self, written: str) -> Iterator[Path]:
        """What a path in the file may stand for: the trainer's working folder is not recorded."""
        path = as_path(written)
        if path.is_absolute():
            yield path
        output = as_path(self.text("output_dir") or "")
        if self.run and output.name and output.is_absolute() == path.is_absolute():  # The project may have moved.
            yield Path(os.path.normpath(self.run / os.path.relpath(path, output)))
        if not path.is_absolute():
            yield from (Path(os.path.normpath(folder / path)) for folder in (*self.file.parents, Path.cwd()))

    def find(self, written: str) -> Path | None:
        return next((place for place in self.places(written) if os.path.exists(place)), None)

    def rows(self, written: str, **layout: Any) -> list[RowFile]:
        """The files of a data set. In a folder they are those of its train split, if it names one."""
        path = self.find(written)
        if path and os.path.isfile(path / "state.json") and shards_of(path):
            files = [path]
        elif path and os.path.isfile(path / "dataset_dict.json") and os.path.isdir(path / "train"):
            files = [path / "train"]
        elif path and os.path.isdir(path):
            inside = (*children(path), *children(path / "data"))
            files = [file for file in inside if file.suffix in ROW_SUFFIXES and os.path.isfile(file)]
            files = [file for file in files if "train" in file.name] or files
        else:
            files = [path] if path and os.path.isfile(path) else []
        return [RowFile(name=written, path=file, **layout) for file in files] or [RowFile(name=written, **layout)]


def read_values(file: Path) -> Values:
    """A JSON or YAML file that holds a mapping."""
    return read_json(file) if file.suffix.lower() == ".json" else parse_yaml(read_text(file), file)


def parse_yaml(text: str, file: Path) -> Values:
    import yaml

    def refuse(cause: str) -> LlmctlError:
        return LlmctlError(f"{file} {cause}.", "Mend it, or copy it again.", code="bad_config")

    if len(text) > limits.SETTINGS_FILE_BYTES:
        raise refuse("is too large to be a trainer's config")
    try:
        # Aliases of aliases double at each step, so count what they stand for before building it.
        nodes = [yaml.compose(text, yaml.SafeLoader)]
        for node in nodes:
            if isinstance(node, yaml.CollectionNode):
                nodes += [item[1] if isinstance(item, tuple) else item for item in node.value]
            if len(nodes) > limits.YAML_VALUES:
                raise refuse("holds too many values")
        values = yaml.safe_load(text) or {}
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise refuse("is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")) from error
    if not isinstance(values, dict):
        raise refuse("does not hold settings by name")
    return values


def text_of(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def listed(value: Any) -> list[str]:
    """Names, from a list or from text with commas."""
    names = value.split(",") if isinstance(value, str) else value or []
    return [name.strip() for name in names if name.strip()]


def is_on(value: Any) -> bool:
    """A switch, which the trainers' argument parsers also take as text."""
    return bool(re.fullmatch("true|t|yes|y|1", str(value), re.I))


def switch(value: Any, default: bool | None = None) -> bool | None:
    return default if value is None else is_on(value)


def thought_keeping(config: Config) -> dict[str, bool]:
    """The template variable that keeps the thoughts of earlier answers, if the config sets it."""
    value = config.get("preserve_thinking")
    return {} if value is None else {"preserve_thinking": is_on(value)}


def precision_of(bits: Any, kind: Any = None, double: Any = None) -> Precision:
    if bits in (4, "4"):
        return Precision(quant="fp4" if kind == "fp4" else "nf4", double_quant=double is None or is_on(double))
    return Precision(quant="int8" if bits in (8, "8") else "none")


def bitsandbytes_precision(quantization: Any) -> Precision | None:
    """From a saved BitsAndBytesConfig, whose defaults are FP4 and single quantisation."""
    if not isinstance(quantization, dict):
        return None
    skipped = quantization.get("llm_int8_skip_modules")
    skip_modules = tuple(map(str, skipped)) if isinstance(skipped, list) else None
    if quantization.get("load_in_4bit") or quantization.get("_load_in_4bit"):
        return Precision(
            quant="nf4" if quantization.get("bnb_4bit_quant_type") == "nf4" else "fp4",
            double_quant=bool(quantization.get("bnb_4bit_use_double_quant")),
            skip_modules=skip_modules,
        )
    if quantization.get("load_in_8bit") or quantization.get("_load_in_8bit"):
        return Precision(quant="int8", skip_modules=skip_modules)
    return None


def quantised_by(method: Any, precision: Precision, config: Config) -> TrainingRecord:
    """The precision, or a warning if another library than bitsandbytes made it."""
    if method in (None, "bnb", "bitsandbytes"):
        return TrainingRecord(precision=config.fact(precision))
    message = f"Training quantised the base with {method}, which llmctl does not redo, so answers may differ a little."
    return TrainingRecord(problems=(Problem("warning", "other_quantiser", message),))
