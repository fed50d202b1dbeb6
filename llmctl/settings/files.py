"""llmctl.toml and .env.tune, which fill in what flags and the environment left unset."""

import difflib
import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from llmctl import limits
from llmctl.errors import LlmctlError, RequestError, UsageError
from llmctl.request import Sampling
from llmctl.settings import Dtype, Quant, RunnerName, Settings
from llmctl.text import decode

Values = dict[str, Any]  # By the name of a field of Settings or Sampling.

_SAMPLING = [f.name for f in fields(Sampling)]
# What each key of llmctl.toml takes: a type, choices, a range or a pattern. Sampling checks its own values.
_MODEL_KEYS: dict[str, Any] = {
    "adapter": list,
    "model": str,
    "tokenizer": str,
    "trained_with": list,
    "quant": get_args(Quant),
    "dtype": get_args(Dtype),
    "device": re.compile(r"auto|cpu|mps|cuda(:[0-9]+)?"),
    "runner": get_args(RunnerName),
    "template": str,
    "system": str,
    "strip_system": bool,
    "think": bool,
    "max_seq": range(1, 1 << 31),
    "max_batch": range(1, 1 << 31),
    "threads": range(1, 1 << 31),
    "rope_scaling": str,
} | dict.fromkeys(_SAMPLING, object)
_SERVE_KEYS: dict[str, Any] = {
    "host": str,
    "port": range(65536),
    "api_key": str,
    "no_auth": bool,
    "allow_host": list,
    "cors_origin": list,
    "adapter_dir": list,
    "stream": bool,
    "lang": ("en", "zh"),
    "max_queue": range(1 << 31),
}
_PATH_KEYS = ("adapter", "model", "tokenizer", "trained_with", "template", "adapter_dir")
_BACKSLASH_FIX = r"Put a Windows path in single quotes: 'C:\models\my-model'."

_TUNE_LABELS = ("SIZE_TIER", "GPU_NAME", "GPU_MEM_GB", "GPU_DRIVER_VERSION", "GPU_CUDA_VERSION")
_TUNE_KEYS = (
    *("BNB_LOAD_IN_4BIT", "BNB_LOAD_IN_8BIT", "QUANT", "TORCH_DTYPE", "MAX_BATCH", "MAX_SEQ"),
    *("INFER_HOST", "INFER_PORT", "DEFAULT_ACTIVE_MODEL", "MOTHER_MODEL_PATH", "CODER_MODEL_PATH", *_TUNE_LABELS),
)
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_QUANTS = {"int4": "nf4", "int8": "int8", "fp16": "none", "bf16": "none", "fp32": "none"}
_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"} | {name: name for name in get_args(Dtype)}
_ANSWER_ROOM = 1024  # MAX_SEQ caps the prompt alone, so the context adds an answer of the default length.


@dataclass
class Files:
    """What the two files say together. llmctl.toml overrules .env.tune."""

    values: Values = field(default_factory=dict)
    models: dict[str, Values] = field(default_factory=dict)  # By lower-case name.
    serve: dict[str, Any] = field(default_factory=dict)
    origin: str | None = None  # The file that chose the model.
    labels: dict[str, str] = field(default_factory=dict)  # For the health reply, by their keys in .env.tune.
    max_prompt: int | None = None
    unused: list[str] = field(default_factory=list)  # Keys of .env.tune, which other programs may share.


def apply_files(settings: Settings) -> Settings:
    """Fill in what is unset. `settings.given` says what is set; without it, whatever differs from the default."""
    files = read_files()
    return _combine(settings, files, _chosen_name(settings, files))


def named_models(settings: Settings, files: Files) -> dict[str, Settings]:
    """Every named model's settings, the chosen one first. Empty if the chosen model is not a named one."""
    first = _chosen_name(settings, files)
    return {name: _combine(settings, files, name) for name in [first, *files.models]} if first else {}


def read_files() -> Files:
    files, root = Files(), os.environ.get("INFER_ROOT")
    tune, toml = Path(root or "", ".env.tune").expanduser(), Path("llmctl.toml")
    if root or tune.is_file():
        _read_tune(tune, files)
    if toml.is_file():
        _read_toml(toml, files)
    return files


def _given(settings: Settings) -> Values:
    values = {f.name: getattr(settings, f.name) for f in fields(settings)} | settings.sampling.given()
    names = {name for name, value in values.items() if value != getattr(Settings, name, None)}
    if settings.given is not None:
        names = set(settings.given)
    return {name: values[name] for name in names - {"sampling", "given", "origin", "named"} if name in values}


def _choice(values: Values) -> Values:
    """The adapters and the model come from one source, never half from each."""
    return {key: values[key] for key in ("adapters", "model") if values.get(key)}


def _chosen_name(settings: Settings, files: Files) -> str | None:
    if settings.named:
        return settings.named
    choice = _choice(_given(settings)) or _choice(files.values)
    if not choice:
        return next(iter(files.models), None)
    name = choice.get("model", "").strip().lower()
    return name if name in files.models and "adapters" not in choice else None


def _combine(settings: Settings, files: Files, name: str | None) -> Settings:
    given, own = _given(settings), files.models[name] if name else {}
    choice = _choice(own) or _choice(given) or _choice(files.values)
    values: Values = files.values | own | given | {"adapters": (), "model": None} | choice
    sampling = Sampling(**{key: values.pop(key) for key in _SAMPLING if key in values})
    origin = settings.origin if _choice(given) or not choice else files.origin
    return Settings(**values, named=name, sampling=sampling, origin=origin, given=tuple(sorted(given)))


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > limits.SETTINGS_FILE_BYTES:
            raise UsageError(f"{path} is too large to be a settings file.")
        return decode(path.read_bytes(), path).replace("\r", "\n")
    except LlmctlError as error:
        raise UsageError(error.message, error.fix) from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _read_toml(path: Path, files: Files) -> None:
    import tomllib

    text = _read_text(path)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        fix = _BACKSLASH_FIX if re.search(r"hex value|[Uu]nescaped|Unicode", str(error)) else None
        raise UsageError(f"{path} is not valid TOML: {error}.", fix) from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path} has a number that is too long, or is nested too deeply.") from None
    files.serve |= _checked(table.pop("serve", {}), _SERVE_KEYS, f"{path}, [serve]")
    models = table.pop("models", {})
    if not isinstance(models, dict):
        raise UsageError(f"{path}: models must be tables.", "Write [models.NAME], and the model's keys under it.")
    named = {name.strip().lower(): _model_values(own, f"{path}, [models.{name}]") for name, own in models.items()}
    if empty := [name for name, own in named.items() if not _choice(own)]:
        raise UsageError(f"{path}: [models.{empty[0]}] names no model.", "Give it a model or an adapter.")
    values = _model_values(table, str(path))
    if named or _choice(values):
        files.values.pop("model", None)
        files.origin = str(path)
    if "max_seq" in values:
        files.max_prompt = None
    files.values |= values
    files.models = named | {name: own for name, own in files.models.items() if name not in named}


def _model_values(table: Any, place: str) -> Values:
    values = _checked(table, _MODEL_KEYS, place)
    if "adapter" in values:
        values["adapters"] = values.pop("adapter")
    try:
        Sampling(**{key: values[key] for key in _SAMPLING if key in values})
    except RequestError as error:
        raise UsageError(f"{place}: {error}") from None
    return values


def _checked(table: Any, kinds: Mapping[str, Any], place: str) -> Values:
    if not isinstance(table, dict):
        raise UsageError(f"{place} must be a table of keys.")
    values = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in kinds:
            raise UsageError(f"{place}: unknown key {written!r}.", _key_hint(key, kinds))
        if kinds[key] is list and isinstance(value, str):
            value = [value]
        if wanted := _mismatch(value, kinds[key]):
            raise UsageError(f"{place}: {written} must be {wanted}, not {value!r:.60}.")
        if key in _PATH_KEYS and "" in (value if isinstance(value, list) else [value]):
            raise UsageError(f"{place}: {written} must be a name or a path, not empty.")
        if key in _PATH_KEYS and re.search(r"[\x00-\x1f]", "".join(value)):
            raise UsageError(f"{place}: a backslash in {written} was read as an escape.", _BACKSLASH_FIX)
        values[key] = tuple(value) if kinds[key] is list else value
    return values


def _key_hint(key: str, kinds: Mapping[str, Any]) -> str:
    if key == "trust_remote_code":  # A downloaded model's folder could bring its own llmctl.toml.
        return "No file can allow that: pass --trust-remote-code, or set LLMCTL_TRUST_REMOTE_CODE."
    if key in _SERVE_KEYS:
        return "It belongs under [serve]."
    if key in _MODEL_KEYS:
        return "It belongs at the top of the file, before any [table]."
    close = difflib.get_close_matches(key.lower(), [*kinds, "serve", "models"], n=1)
    return f"Did you mean {close[0].replace('_', '-')}?" if close else "Keys have the names of the flags."


def _mismatch(value: Any, kind: Any) -> str | None:
    """What the value should have been, if it is something else."""
    if isinstance(kind, tuple):
        return None if value in kind else "one of " + ", ".join(kind)
    if isinstance(kind, re.Pattern):
        return None if isinstance(value, str) and kind.fullmatch(value) else "auto, cpu, cuda, cuda:N or mps"
    if isinstance(kind, range):
        return None if type(value) is int and value in kind else f"a whole number from {kind[0]} to {kind[-1]}"
    if isinstance(value, kind) and (kind is not list or all(isinstance(item, str) for item in value)):
        return None
    return {str: "a string", bool: "true or false", list: "a string or a list of strings"}[kind]


def _read_tune(path: Path, files: Files) -> None:
    keys = _parse_tune(path) if path.is_file() else {}
    files.unused = [key for key in keys if key not in _TUNE_KEYS and not key.endswith("_MODEL_PATH")]
    keys |= {key: os.environ[key] for key in [*keys, *_TUNE_KEYS] if os.environ.get(key)}
    keys = {key: value.strip() for key, value in keys.items() if value.strip()}

    def pick(key: str, choices: Mapping[str, Any]) -> Any:
        if key in keys and keys[key].lower().removeprefix("torch.") not in choices:
            raise UsageError(f"{path}: {key} must be one of {', '.join(choices)}, not {keys[key]!r}.")
        return choices[keys[key].lower().removeprefix("torch.")] if key in keys else None

    def count(key: str, kind: range) -> int | None:
        number = int(keys[key]) if re.fullmatch(r"\d{1,18}", keys.get(key, "")) else keys.get(key)
        if number is not None and (wanted := _mismatch(number, kind)):
            raise UsageError(f"{path}: {key} must be {wanted}, not {keys[key]!r}.")
        return None if number is None else int(number)

    four, eight = pick("BNB_LOAD_IN_4BIT", _SWITCH), pick("BNB_LOAD_IN_8BIT", _SWITCH)
    switched = "nf4" if four else "int8" if eight else "none"
    files.max_prompt = count("MAX_SEQ", _MODEL_KEYS["max_seq"])
    files.models = {
        key.removesuffix("_MODEL_PATH").lower(): {"model": _tune_path(value, path.parent)}
        for key, value in keys.items()
        if key.endswith("_MODEL_PATH")
    }
    default = pick("DEFAULT_ACTIVE_MODEL", {name: name for name in files.models}) if files.models else None
    values = {
        "model": default or ("mother" if "mother" in files.models else None),
        "quant": pick("QUANT", _QUANTS) if four is None and eight is None else switched,
        "dtype": pick("TORCH_DTYPE", _DTYPES),
        "max_batch": count("MAX_BATCH", _MODEL_KEYS["max_batch"]),
        "max_seq": files.max_prompt and files.max_prompt + _ANSWER_ROOM,
    }
    serve = {"host": keys.get("INFER_HOST"), "port": count("INFER_PORT", _SERVE_KEYS["port"])}
    files.values = {key: value for key, value in values.items() if value is not None}
    files.serve = {key: value for key, value in serve.items() if value is not None}
    files.labels = {key: keys[key] for key in _TUNE_LABELS if key in keys}
    files.origin = str(path)


def _parse_tune(path: Path) -> dict[str, str]:
    from dotenv.parser import parse_stream

    # dotenv would read the \n of "D:\new" as a line break, so it never sees a backslash.
    keys = {}
    for binding in parse_stream(io.StringIO(_read_text(path).replace("\\", "\0"))):
        line = binding.original.string.strip().replace("\0", "\\")
        if binding.error and any(key in line for key in (*_TUNE_KEYS, "_MODEL_PATH")):
            raise UsageError(f"{path}: cannot read the line {line!r:.80}.", 'Write it as KEY="value".')
        if binding.key and binding.value is not None:
            keys[binding.key] = binding.value.replace("\0", "\\")
    return keys


def _tune_path(value: str, root: Path) -> str:
    """A path is relative to the file; one whose first part is not there may be a Hub id."""
    value = os.path.expanduser(os.path.expandvars(value))
    is_relative = root != Path() and os.path.exists(root / re.split(r"[/\\]", value)[0])
    return str(root / value) if is_relative else value
