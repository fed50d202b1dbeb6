"""Reads the values of `compare --against`, and refuses the options that cannot go with it."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from llmctl.api.row_files import AnyPath
from llmctl.core.errors import UsageError
from llmctl.evaluate.against.saved import SavedAnswers
from llmctl.evaluate.against.server import RunningServer, StartedServer
from llmctl.evaluate.against.target import Target
from llmctl.evaluate.workflow import CompareOptions
from llmctl.files.folders import not_found
from llmctl.settings import URL_KEY_VARIABLE, Settings

_SCHEME = re.compile(r"\s*https?://", re.IGNORECASE)
_HOST_AND_PORT = re.compile(r"(\[[0-9a-fA-F:]+\]|[\w.-]+):[0-9]+(/.*)?")
_GGUF_START = b"GGUF"


def read_targets(
    against: AnyPath | Sequence[AnyPath], settings: Settings, options: CompareOptions, encoding: str | None
) -> list[Target]:
    """Returns the deployed copies that the values name. Each value is [NAME=]TARGET."""
    values = [against] if isinstance(against, str | Path) else against
    targets = [_read_target(str(value), settings, encoding) for value in values]
    _check_options(targets, settings, options)
    _check_key(targets, settings)
    names = [target.name for target in targets]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        fix = "Give each its own name, as in --against NAME=TARGET."
        raise UsageError(f"Two values of --against are named {repeated}.", fix, code="invalid_value")
    return targets


def _read_target(value: str, settings: Settings, encoding: str | None) -> Target:
    name = None
    place = value
    if "=" in value and not _SCHEME.match(value) and not os.path.exists(os.path.expanduser(value)):
        name, _, place = value.partition("=")
        name = name.strip()
    if name == "" or not place.strip():
        raise UsageError(
            f"--against cannot be {value!r:.80}.", "Write it as TARGET or NAME=TARGET.", code="invalid_value"
        )
    path = Path(os.path.expanduser(place))
    if _SCHEME.match(place) or (_HOST_AND_PORT.fullmatch(place) and not os.path.exists(path)):
        return RunningServer(name, place, settings.api_key)
    if not os.path.exists(path):
        fix = "--against takes an address such as http://localhost:11434, a GGUF file, or a file of saved answers."
        raise not_found("file", place, fix)
    if _is_gguf(path):
        return _gguf_target(name or path.name, path, settings)
    return SavedAnswers(name or path.name, path, encoding)


def _is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(_GGUF_START)) == _GGUF_START


def _gguf_target(name: str, path: Path, settings: Settings) -> Target:
    from llmctl.export.gguf.serving import program_for_gguf, serving
    from llmctl.system.hardware import cpu_threads

    program = program_for_gguf(f"Running {path}")
    return StartedServer(name, program, partial(serving, path, program, settings.threads or cpu_threads()))


def _check_options(targets: list[Target], settings: Settings, options: CompareOptions) -> None:
    """Refuses the options with which the two sides could not be asked alike."""

    def conflict(message: str, fix: str) -> UsageError:
        return UsageError(message, fix, code="conflicting_options")

    if settings.url:
        message = "--against cannot apply with --url: it needs a model that llmctl loads, to try faults on."
        raise conflict(message, "Name the adapter with --adapter, and the server with --against.")
    if options.loss_only:
        raise conflict("--against needs answers, and --loss-only generates none.", "Leave out --loss-only.")
    if options.temperature:
        raise conflict("--against compares greedy answers.", "Leave out --temperature.")
    if options.form.choices and not all(isinstance(target, SavedAnswers) for target in targets):
        raise conflict("--choices cannot be sent to a deployed copy.", "Leave it out, or use --task label.")


def _check_key(targets: list[Target], settings: Settings) -> None:
    """Refuses to send one server's key to another."""
    servers = {target.root for target in targets if isinstance(target, RunningServer)}
    if settings.api_key and len(servers) > 1:
        message = f"--against names {len(servers)} servers, and the key would go to them all."
        fix = f"Compare them one at a time, or leave out --api-key and {URL_KEY_VARIABLE}."
        raise UsageError(message, fix, code="conflicting_options")
