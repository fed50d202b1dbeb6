"""Holds what llmctl.toml and .env.tune say, once they are read."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from llmctl.core import limits
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.request import Sampling
from llmctl.files import folders
from llmctl.settings.options import Values

CHOICE = ("adapters", "model")  # The options that choose what to load. Both always come from one source.
SAMPLING_FIELDS = [f.name for f in fields(Sampling)]


@dataclass
class Files:
    """What the two files say together. llmctl.toml overrules .env.tune."""

    values: Values = field(default_factory=dict)  # The options for every model.
    models: dict[str, Values] = field(default_factory=dict)  # Each named model's own options, by lower-case name.
    serve: Values = field(default_factory=dict)  # The options of the server.
    origin: str | None = None  # The file that chose the model.
    labels: dict[str, str] = field(default_factory=dict)  # For the health reply, by their keys in .env.tune.
    max_prompt: int | None = None  # MAX_SEQ of .env.tune, which limits the prompt alone.
    unused: list[str] = field(default_factory=list)  # Keys of .env.tune that llmctl does not read.


def choice_in(values: Values) -> Values:
    """Returns those of the values that choose what to load: the adapters and the model, if they are set."""
    return {key: values[key] for key in CHOICE if values.get(key)}


def read_text(path: Path) -> str:
    """Returns the text of a settings file. A fault in it counts as a wrong option."""
    try:
        return folders.read_text(path, most=limits.SETTINGS_FILE_BYTES, may_be_empty=True).replace("\r", "\n")
    except LlmctlError as error:
        raise UsageError(error.message, error.fix) from None
