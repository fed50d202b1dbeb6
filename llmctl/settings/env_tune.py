"""Reads .env.tune, the settings file that a tuning script writes on a rented machine."""

import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from llmctl.core.errors import UsageError
from llmctl.core.precision import TORCH_DTYPES, Dtype
from llmctl.settings import OPTIONS
from llmctl.settings.files import Files, read_text
from llmctl.settings.options import Option
from llmctl.settings.server import SERVER

_LABELS = ("SIZE_TIER", "GPU_NAME", "GPU_MEM_GB", "GPU_DRIVER_VERSION", "GPU_CUDA_VERSION")
_KEYS = (
    *("BNB_LOAD_IN_4BIT", "BNB_LOAD_IN_8BIT", "QUANT", "TORCH_DTYPE", "MAX_BATCH", "MAX_SEQ"),
    *("INFER_HOST", "INFER_PORT", "DEFAULT_ACTIVE_MODEL", "MOTHER_MODEL_PATH", "CODER_MODEL_PATH", *_LABELS),
)
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_QUANTS = {"int4": "nf4", "int8": "int8", "fp16": "none", "bf16": "none", "fp32": "none"}
_DTYPES = TORCH_DTYPES | {name: name for name in get_args(Dtype)}
_ANSWER_ROOM = 1024  # MAX_SEQ caps the prompt alone, so the context adds an answer of the default length.


def read_tune(path: Path, files: Files) -> None:
    """Reads .env.tune into `files`. A variable of the same name overrules each key, and the file need not exist."""
    written = _parse(path) if path.is_file() else {}
    files.unused = [key for key in written if key not in _KEYS and not key.endswith("_MODEL_PATH")]
    from_variables = {key: os.environ[key] for key in [*written, *_KEYS] if os.environ.get(key)}
    texts = {key: text.strip() for key, text in (written | from_variables).items() if text.strip()}
    keys = _Keys(path, texts)

    quant_by_switches = _quant_by_switches(keys)
    files.max_prompt = keys.number("MAX_SEQ", OPTIONS["max_seq"])
    files.models = {
        key.removesuffix("_MODEL_PATH").lower(): {"model": _model_path(text, path.parent)}
        for key, text in texts.items()
        if key.endswith("_MODEL_PATH")
    }
    default = keys.choice("DEFAULT_ACTIVE_MODEL", {name: name for name in files.models}) if files.models else None
    values = {
        "model": default or ("mother" if "mother" in files.models else None),
        "quant": quant_by_switches or keys.choice("QUANT", _QUANTS),
        "dtype": keys.choice("TORCH_DTYPE", _DTYPES),
        "max_batch": keys.number("MAX_BATCH", OPTIONS["max_batch"]),
        "max_seq": files.max_prompt and files.max_prompt + _ANSWER_ROOM,
    }
    serve = {"host": texts.get("INFER_HOST"), "port": keys.number("INFER_PORT", SERVER["port"])}
    files.values = {key: value for key, value in values.items() if value is not None}
    files.serve = {key: value for key, value in serve.items() if value is not None}
    files.labels = {key: texts[key] for key in _LABELS if key in texts}
    files.origin = str(path)


@dataclass(frozen=True)
class _Keys:
    """The keys of a .env.tune with their text. Its methods convert one, and raise UsageError for a bad value."""

    path: Path
    texts: Mapping[str, str]

    def choice(self, key: str, choices: Mapping[str, Any]) -> Any:
        """Returns the value in `choices` for the word that a key is set to, or None if the key is unset."""
        if key not in self.texts:
            return None
        word = self.texts[key].lower().removeprefix("torch.")
        if word not in choices:
            raise UsageError(f"{self.path}: {key} must be one of {', '.join(choices)}, not {self.texts[key]!r}.")
        return choices[word]

    def number(self, key: str, option: Option) -> int | None:
        """Returns a key's whole number, which must be in the range of `option`, or None if the key is unset."""
        if key not in self.texts:
            return None
        text = self.texts[key]
        value = int(text) if re.fullmatch(r"\d{1,18}", text) else text
        if wanted := option.mismatch(value):
            raise UsageError(f"{self.path}: {key} must be {wanted}, not {text!r}.")
        return int(value)


def _quant_by_switches(keys: _Keys) -> str | None:
    """Returns the quantisation that the two BNB_LOAD_IN switches ask for, or None if neither is set."""
    is_4bit = keys.choice("BNB_LOAD_IN_4BIT", _SWITCH)
    is_8bit = keys.choice("BNB_LOAD_IN_8BIT", _SWITCH)
    if is_4bit is None and is_8bit is None:
        return None
    if is_4bit:
        return "nf4"
    return "int8" if is_8bit else "none"


def _parse(path: Path) -> dict[str, str]:
    """Returns the keys and values of a dotenv file. A malformed line is an error only if it has one of our keys."""
    from dotenv.parser import parse_stream

    # dotenv would read the \n of "D:\new" as a line break, so it never sees a backslash.
    keys = {}
    for binding in parse_stream(io.StringIO(read_text(path).replace("\\", "\0"))):
        line = binding.original.string.strip().replace("\0", "\\")
        if binding.error and any(key in line for key in (*_KEYS, "_MODEL_PATH")):
            raise UsageError(f"{path}: cannot read the line {line!r:.80}.", 'Write it as KEY="value".')
        if binding.key and binding.value is not None:
            keys[binding.key] = binding.value.replace("\0", "\\")
    return keys


def _model_path(value: str, root: Path) -> str:
    """Returns a model's path, taken as relative to `root` if its first part exists there. Else it may be a Hub id."""
    value = os.path.expanduser(os.path.expandvars(value))
    is_relative = root != Path() and os.path.exists(root / re.split(r"[/\\]", value)[0])
    return str(root / value) if is_relative else value
