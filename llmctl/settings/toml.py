"""Reads llmctl.toml, whose keys are the names of the flags."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmctl.core.errors import RequestError, UsageError
from llmctl.core.request import Sampling
from llmctl.settings import MODEL, OPTIONS, REMOTE_FIELDS
from llmctl.settings.files import SAMPLING_FIELDS, Files, choice_in, read_text
from llmctl.settings.options import Option, Values
from llmctl.settings.server import SERVER

# A downloaded model's folder could bring its own llmctl.toml, so no file may allow remote code or name another machine.
_MODEL_KEYS = {option.key: option for option in MODEL if option.name != "trust_remote_code"}
_BACKSLASH_FIX = r"Put a Windows path in single quotes: 'C:\models\my-model'."


def read_toml(path: Path, files: Files) -> None:
    """Reads llmctl.toml into `files`, overruling what .env.tune has put there. Raises UsageError for any fault."""
    import tomllib

    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        fix = _BACKSLASH_FIX if re.search(r"hex value|[Uu]nescaped|Unicode", str(error)) else None
        raise UsageError(f"{path} is not valid TOML: {error}.", fix) from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path} has a number that is too long, or is nested too deeply.") from None
    files.serve |= _checked_table(table.pop("serve", {}), SERVER, f"{path}, [serve]")
    models = table.pop("models", {})
    if not isinstance(models, dict):
        raise UsageError(f"{path}: models must be tables.", "Write [models.NAME], and the model's keys under it.")
    named = {name.strip().lower(): _model_values(own, f"{path}, [models.{name}]") for name, own in models.items()}
    if empty := [name for name, own in named.items() if not choice_in(own)]:
        raise UsageError(f"{path}: [models.{empty[0]}] names no model.", "Give it a model or an adapter.")
    values = _model_values(table, str(path))
    if named or choice_in(values):
        files.values.pop("model", None)
        files.origin = str(path)
    if "max_seq" in values:
        files.max_prompt = None
    files.values |= values
    files.models = named | {name: own for name, own in files.models.items() if name not in named}


def _model_values(table: Any, place: str) -> Values:
    """Returns the model and sampling options of a TOML table, checked. `place` names the table in errors."""
    values = _checked_table(table, _MODEL_KEYS | dict.fromkeys(SAMPLING_FIELDS), place)
    try:
        Sampling(**{key: values[key] for key in SAMPLING_FIELDS if key in values})
    except RequestError as error:
        raise UsageError(f"{place}: {error}") from None
    return values


def _checked_table(table: Any, options: Mapping[str, Option | None], place: str) -> Values:
    """Returns a TOML table's values by option name. Raises for an unknown key or a bad value.

    The value of a key whose option is None is left for the caller to check.
    """
    if not isinstance(table, dict):
        raise UsageError(f"{place} must be a table of keys.")
    values: Values = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in options:
            raise UsageError(f"{place}: unknown key {written!r}.", _key_hint(key, list(options)))
        option = options[key]
        if option:
            values[option.name] = _checked_value(option, value, place, written)
        else:
            values[key] = value
    return values


def _checked_value(option: Option, value: Any, place: str, written: str) -> Any:
    """Returns a TOML value as its option holds it, or raises. `written` is the key as the user spelled it."""
    if option.type == list[str] and isinstance(value, str):
        value = [value]
    if wanted := option.mismatch(value):
        raise UsageError(f"{place}: {written} must be {wanted}, not {value!r:.60}.")
    if re.search("PATH|FILE|DIR", option.metavar or ""):
        if "" in (value if isinstance(value, list) else [value]):
            raise UsageError(f"{place}: {written} must be a name or a path, not empty.")
        if re.search(r"[\x00-\x1f]", "".join(value)):
            raise UsageError(f"{place}: a backslash in {written} was read as an escape.", _BACKSLASH_FIX)
    return tuple(value) if isinstance(value, list) else value


def _key_hint(key: str, known: list[str]) -> str:
    """Returns the fix for an unknown key: why no file may set it, where it belongs, or the nearest known key."""
    if key == "trust_remote_code":
        return "No file can allow that: pass --trust-remote-code, or set LLMCTL_TRUST_REMOTE_CODE."
    if key in REMOTE_FIELDS and key not in SERVER:
        return f"No file can send prompts elsewhere: pass {OPTIONS[key].flag}, or set {OPTIONS[key].variable}."
    if key in SERVER:
        return "It belongs under [serve]."
    if key in (*_MODEL_KEYS, *SAMPLING_FIELDS):
        return "It belongs at the top of the file, before any [table]."
    close = difflib.get_close_matches(key.lower(), [*known, "serve", "models"], n=1)
    return f"Did you mean {close[0].replace('_', '-')}?" if close else "Keys have the names of the flags."
