"""The sizes of images that llama-server takes only as flags.

The tower's file records them, so that whoever is handed the file can run it as `export` said.
"""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

from llmctl.export.gguf import file
from llmctl.export.gguf.kinds import Metadata

_KEY_PREFIX = "llmctl.image."


@dataclass(frozen=True)
class ImageFlags:
    """The bounds on an image's tokens, and the batch that one needs. 0 leaves a number to llama-server."""

    min_tokens: int = 0
    max_tokens: int = 0
    batch: int = 0

    @classmethod
    def read(cls, tower: Path) -> "ImageFlags":
        """Returns the flags that a tower's file records. One that another program wrote has none."""
        try:
            stored = file.read_counts(tower)
        except (OSError, ValueError, LookupError):  # llama-server will say what is wrong with the file.
            return cls()
        return cls(**{field.name: stored.get(_KEY_PREFIX + field.name, 0) for field in fields(cls)})

    @property
    def metadata(self) -> Metadata:
        return {_KEY_PREFIX + name: value for name, value in asdict(self).items() if value}

    def server_options(self, tower: Path) -> list[str]:
        """Returns the options that give llama-server a tower's file and these sizes."""
        options = ["--mmproj", str(tower)]
        if self.max_tokens:
            options += ["--image-min-tokens", str(self.min_tokens), "--image-max-tokens", str(self.max_tokens)]
        if self.batch:
            options += ["-b", str(self.batch), "-ub", str(self.batch)]
        return options
