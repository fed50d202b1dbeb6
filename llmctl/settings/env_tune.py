""".env.tune, which a tuning script writes on a rented box."""

import io
import os
import re
from collections.abc import Mapping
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
    keys = _parse(path) if path.is_file() else {}
    files.unused = [key for key in keys if key not in _KEYS and not key.endswith("_MODEL_PATH")]
    keys |= {key: os.environ[key] for key in [*keys, *_KEYS] if os.environ.get(key)}
    keys = {key: value.strip() for key, value in keys.items() if value.strip()}

    def pick(key: str, choices: Mapping[str, Any]) -> Any:
        if key in keys and keys[key].lower().removeprefix("torch.") not in choices:
            raise UsageError(f"{path}: {key} must be one of {', '.join(choices)}, not {keys[key]!r}.")
        return choices[keys[key].lower().removeprefix("torch.")] if key in keys else None

    def count(key: str, option: Option) -> int | None:
        number = int(keys[key]) if re.fullmatch(r"\d{1,18}", keys.get(key, "")) else keys.get(key)
        if number is not None and (wanted := option.mismatch(number)):
            raise UsageError(f"{path}: {key} must be {wanted}, not {keys[key]!r}.")
        return None if number is None else int(number)

    four, eight = pick("BNB_LOAD_IN_4BIT", _SWITCH), pick("BNB_LOAD_IN_8BIT", _SWITCH)
    switched = "nf4" if four else "int8" if eight else "none"
    files.max_prompt = count("MAX_SEQ", OPTIONS["max_seq"])
    files.models = {
        key.removesuffix("_MODEL_PATH").lower(): {"model": _model_path(value, path.parent)}
        for key, value in keys.items()
        if key.endswith("_MODEL_PATH")
    }
    default = pick("DEFAULT_ACTIVE_MODEL", {name: name for name in files.models}) if files.models else None
    values = {
        "model": default or ("mother" if "mother" in files.models else None),
        "quant": pick("QUANT", _QUANTS) if four is None and eight is None else switched,
        "dtype": pick("TORCH_DTYPE", _DTYPES),
        "max_batch": count("MAX_BATCH", OPTIONS["max_batch"]),
        "max_seq": files.max_prompt and files.max_prompt + _ANSWER_ROOM,
    }
    serve = {"host": keys.get("INFER_HOST"), "port": count("INFER_PORT", SERVER["port"])}
    files.values = {key: value for key, value in values.items() if value is not None}
    files.serve = {key: value for key, value in serve.items() if value is not None}
    files.labels = {key: keys[key] for key in _LABELS if key in keys}
    files.origin = str(path)


def _parse(path: Path) -> dict[str, str]:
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
    """A path is relative to the file; one whose first part is not there may be a Hub id."""
    value = os.path.expanduser(os.path.expandvars(value))
    is_relative = root != Path() and os.path.exists(root / re.split(r"[/\\]", value)[0])
    return str(root / value) if is_relative else value
