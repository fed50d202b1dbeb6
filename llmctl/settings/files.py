"""What llmctl.toml and .env.tune say, once read."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from llmctl.core import limits
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.request import Sampling
from llmctl.files import folders
from llmctl.settings.options import Values

CHOICE = ("adapters", "model")
SAMPLING_FIELDS = [f.name for f in fields(Sampling)]


@dataclass
class Files:
    """What the two files say together. llmctl.toml overrules .env.tune."""

    values: Values = field(default_factory=dict)
    models: dict[str, Values] = field(default_factory=dict)  # By lower-case name.
    serve: Values = field(default_factory=dict)
    origin: str | None = None  # The file that chose the model.
    labels: dict[str, str] = field(default_factory=dict)  # For the health reply, by their keys in .env.tune.
    max_prompt: int | None = None
    unused: list[str] = field(default_factory=list)  # Keys of .env.tune, which other programs may share.


def choice_in(values: Values) -> Values:
    """The adapters and the model come from one source, never half from each."""
    return {key: values[key] for key in CHOICE if values.get(key)}


def read_text(path: Path) -> str:
    """Returns the text of a settings file. A fault in it counts as a wrong option."""
    try:
        return folders.read_text(path, most=limits.SETTINGS_FILE_BYTES, may_be_empty=True).replace("\r", "\n")
    except LlmctlError as error:
        raise UsageError(error.message, error.fix) from None
