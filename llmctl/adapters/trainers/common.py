"""Holds what the readers of all trainers share: a config file, the paths in it, switches and quantisation."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from llmctl.core import limits
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.facts import Fact, Status
from llmctl.core.precision import Precision
from llmctl.core.training import Resize, RopeScaling, RowFile, TrainingRecord
from llmctl.files.folders import ROW_SUFFIXES, as_path, children, read_json, read_text, shards_of

T = TypeVar("T")
Values = Mapping[str, Any]  # The settings in a config file, by name.

MODEL_CARD = "README.md"
_LARGEST_COUNT = 2**63 - 1


@dataclass(frozen=True)
class Config:
    """A trainer's settings, as one file holds them."""

    values: Values
    file: Path  # The file's absolute path.
    source: str  # The file, as messages name it.
    status: Status = "recorded"  # How the facts in this file are known.
    run: Path | None = None  # Where the config's output folder is now, if that is known.

    def fact(self, value: T) -> Fact[T]:
        """Returns a value as a fact of training that is known from this file."""
        return Fact(value, self.status, self.source)

    def get(self, name: str) -> Any:
        """Returns a setting as the file has it, of whatever type, or None if it is not there."""
        return self.values.get(name)

    def text(self, name: str) -> str | None:
        """Returns a setting if it is a string and not empty, or else None."""
        return text_of(self.values.get(name))

    def text_fact(self, name: str) -> Fact[str] | None:
        """Returns a setting as a fact known from this file, or None if the setting is missing, empty or no string."""
        text = self.text(name)
        return self.fact(text) if text else None

    def places(self, written: str) -> Iterator[Path]:
        """Yields the absolute paths that a path written in this config may stand for, the likeliest first.

        The trainer's working folder is not recorded. So a relative path is tried from each folder above the config,
        and from today's working folder. Any path is also tried where it would be if it moved along with the run.
        """
        path = as_path(written)
        if path.is_absolute():
            yield path
        output_dir = as_path(self.text("output_dir") or "")
        if self.run and output_dir.name and output_dir.is_absolute() == path.is_absolute():
            yield Path(os.path.normpath(self.run / os.path.relpath(path, output_dir)))
        if not path.is_absolute():
            yield from (Path(os.path.normpath(folder / path)) for folder in (*self.file.parents, Path.cwd()))

    def find(self, written: str) -> Path | None:
        """Returns the existing file or folder that a path written in this config stands for, or None."""
        return next((place for place in self.places(written) if os.path.exists(place)), None)

    def rows(self, written: str, **layout: Any) -> list[RowFile]:
        """Returns a RowFile for each training file of a data set that this config names.

        `layout` holds RowFile's other fields, such as `columns`; a name there that is no string raises TypeError.
        A data set that is not on this machine gives one RowFile with no path.
        """
        names = [*layout.get("columns", {}).values(), *layout.get("tags", {}).values()]
        if not all(name is None or isinstance(name, str) for name in names):
            raise TypeError("a column's or a tag's name must be text")
        path = self.find(written)
        files = _training_files(path) if path else []
        if not files:
            return [RowFile(name=written, **layout)]
        return [RowFile(name=written, path=file, **layout) for file in files]


Reader = Callable[[Config], TrainingRecord]


@dataclass(frozen=True)
class SideFile:
    """A file that a trainer leaves in its run, and the function that reads what it says of training."""

    name: str
    read: Reader
    in_any_parent: bool = True  # Whether it also counts in the folder above an adapter that is no checkpoint.


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """How to tell a trainer's configs and runs from others, and how to read them."""

    name: str
    recognises: Callable[[Values], bool] | None = None  # Tells whether a config file's settings are this trainer's.
    read: Reader | None = None  # Reads such a config.
    side_files: tuple[SideFile, ...] = ()  # Where these disagree, the earlier wins.
    marker_file: str | None = None  # Only this trainer leaves a file of this name in a run.
    card_tag: str | None = None  # Its tag in the model card that it writes.


def _training_files(path: Path) -> list[Path]:
    """Returns the files that hold a data set's training rows. A folder that `datasets` saved counts as one file.

    In any other folder they are the files of rows, and only those with "train" in their names if there are such.
    """
    if os.path.isfile(path / "state.json") and shards_of(path):
        return [path]
    if os.path.isfile(path / "dataset_dict.json") and os.path.isdir(path / "train"):
        return [path / "train"]
    if os.path.isdir(path):
        inside = (*children(path), *children(path / "data"))
        files = [file for file in inside if file.suffix in ROW_SUFFIXES and os.path.isfile(file)]
        return [file for file in files if "train" in file.name] or files
    return [path] if os.path.isfile(path) else []


def read_values(file: Path) -> Values:
    """Returns the settings in a JSON or YAML file. Raises LlmctlError if the file does not hold a mapping."""
    return read_json(file) if file.suffix.lower() == ".json" else parse_yaml(read_text(file), file)


def parse_yaml(text: str, file: Path) -> Values:
    """Parses YAML text that must hold a mapping. Raises LlmctlError that names `file` if it is invalid or too large."""
    import yaml

    def bad_config(cause: str) -> LlmctlError:
        return LlmctlError(f"{file} {cause}.", "Mend it, or copy it again.", code="bad_config")

    if len(text) > limits.SETTINGS_FILE_BYTES:
        raise bad_config("is too large to be a trainer's config")
    try:
        # Aliases of aliases double at each step, so count what they stand for before building it.
        nodes = [yaml.compose(text, yaml.SafeLoader)]
        for node in nodes:  # The list grows as it is walked. A mapping's items are pairs of a key and a value.
            if isinstance(node, yaml.CollectionNode):
                nodes += [item[1] if isinstance(item, tuple) else item for item in node.value]
            if len(nodes) > limits.YAML_VALUES:
                raise bad_config("holds too many values")
        values = yaml.safe_load(text) or {}
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise bad_config(f"is not valid YAML{where}") from error
    if not isinstance(values, dict):
        raise bad_config("does not hold settings by name")
    return values


def text_of(value: Any) -> str | None:
    """Returns a setting's value if it is a string and not empty, or else None."""
    return value if isinstance(value, str) and value else None


def name_list(value: Any) -> list[str]:
    """Returns the names in a setting, which may be a list or a string with commas between them."""
    names = value.split(",") if isinstance(value, str) else value or []
    return [name.strip() for name in names if name.strip()]


def is_on(value: Any) -> bool:
    """Returns whether a setting is switched on. The trainers' argument parsers also take text such as "yes" or "1"."""
    return bool(re.fullmatch("true|t|yes|y|1", str(value), re.I))


def switch_or_default(value: Any, default: bool | None = None) -> bool | None:
    """Returns whether a setting is switched on, or `default` if the setting is missing."""
    return default if value is None else is_on(value)


def preserve_thinking_args(config: Config) -> dict[str, bool]:
    """Returns the template variable that keeps the thoughts of earlier answers, or {} if the config does not set it."""
    value = config.get("preserve_thinking")
    return {} if value is None else {"preserve_thinking": is_on(value)}


def rope_scaling_of(parameters: Values, length: Any) -> RopeScaling | None:
    """Returns the RoPE scaling that a config's parameters give for `length` tokens, or None if they scale nothing.

    The kind of scaling may be under "rope_type", or under its older name, "type".
    """
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind == "default":
        return None
    if length is not None and type(length) is not int:
        raise TypeError("a context's length must be a whole number")
    others = {name: value for name, value in parameters.items() if name not in ("rope_type", "type")}
    return RopeScaling(parameters={"rope_type": kind} | others, length=length)


def resize_fact(config: Config, resize: Resize) -> Fact[Resize]:
    """Returns a config's resizing of images as a fact. Raises ValueError for a size or a filter that cannot be used."""
    sides = resize.size or ()
    sizes_and_limits = [
        (resize.min_pixels, limits.IMAGE_PIXELS),
        *((count, _LARGEST_COUNT) for count in (resize.max_pixels, *resize.qwen_bounds.values())),
        *((side, math.isqrt(limits.IMAGE_PIXELS)) for side in sides),
    ]
    is_in_range = all(size is None or 0 < size <= limit for size, limit in sizes_and_limits)
    if not is_in_range or len(sides) > 2 or resize.filter not in ("bilinear", "bicubic", "lanczos"):
        raise ValueError("images cannot be resized so")
    return config.fact(resize)


def precision_of(bits: Any, quant_type: Any = None, double_quant: Any = None) -> Precision:
    """Returns the precision that a trainer's settings for bitsandbytes stand for.

    Unless the settings say otherwise, 4 bits means NF4 with double quantisation. Bits other than 4 or 8 mean none.
    """
    if bits in (4, "4"):
        quant: Literal["fp4", "nf4"] = "fp4" if quant_type == "fp4" else "nf4"
        return Precision(quant=quant, double_quant=double_quant is None or is_on(double_quant))
    return Precision(quant="int8" if bits in (8, "8") else "none")


def loaded_bits(config: Config) -> int | None:
    """Returns 4 or 8 if the config switches on load_in_4bit or load_in_8bit, and None if it switches on neither."""
    if is_on(config.get("load_in_4bit")):
        return 4
    return 8 if is_on(config.get("load_in_8bit")) else None


def bitsandbytes_precision(quantization: Any) -> Precision | None:
    """Returns the precision in a saved BitsAndBytesConfig, or None if `quantization` is not one that quantises.

    That class's defaults are FP4 and single quantisation.
    """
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
    """Returns a record with this precision if bitsandbytes, or nothing, quantised the base in training.

    For any other `method`, which llmctl cannot repeat, the record has a warning instead.
    """
    if method in (None, "bnb", "bitsandbytes"):
        return TrainingRecord(precision=config.fact(precision))
    message = f"Training quantised the base with {method}, which llmctl does not redo, so answers may differ a little."
    return TrainingRecord(problems=(Problem("warning", "other_quantiser", message),))
