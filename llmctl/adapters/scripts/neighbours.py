"""The other files of a project that a script reads: its own modules, its settings, and its prompts."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llmctl.adapters.scripts.source import Cell, read_cells
from llmctl.adapters.trainers.common import read_values
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import as_path, read_text

_SETTINGS_SUFFIXES = (".yaml", ".yml", ".json")
_TEXT_SUFFIXES = (".txt", ".md", ".jinja", ".j2")


class Neighbours:
    """Finds and reads them, each once. Only those in the script's folder or in the one above it are looked at."""

    def __init__(self, script: Path) -> None:
        self._script = script
        self._contents: dict[Path, Any] = {}
        self._files: dict[tuple[Path, ...], Path | None] = {}

    @property
    def files(self) -> list[Path]:
        return [file for file, content in self._contents.items() if content]

    def module(self, importer: Path, name: str) -> tuple[Path, list[Cell]] | None:
        """Returns the file and the code of a module of the user's own."""
        *packages, last = name.lstrip(".").split(".")
        folders = [importer.parent] if name.startswith(".") else [importer.parent, importer.parent.parent]
        places = (folder.joinpath(*packages, f"{last}.py") for folder in folders)
        file = self._first_of(*(place for place in places if place != importer))
        return (file, self._read(file, read_cells) or []) if file else None

    def settings(self, written: str) -> dict[Any, Any] | None:
        """Returns what a small YAML or JSON file holds, if that is a mapping."""
        file = self._find(written, _SETTINGS_SUFFIXES)
        return self._read(file, read_values) if file else None

    def text(self, written: str) -> str | None:
        """Returns the text of a small file, such as a system prompt or a template."""
        file = self._find(written, _TEXT_SUFFIXES)
        return self._read(file, read_text) if file else None

    def _find(self, written: str, suffixes: tuple[str, ...]) -> Path | None:
        path = as_path(written) if written.lower().endswith(suffixes) and "\0" not in written else None
        return path and self._first_of(self._script.parent / path, self._script.parent.parent / path)

    def _first_of(self, *places: Path) -> Path | None:
        if places not in self._files:
            self._files[places] = next((place for place in places if self._may_read(place)), None)
        return self._files[places]

    def _may_read(self, file: Path) -> bool:
        """A script may have come with a download, so it does not get to bring hidden or distant files into a prompt."""
        if not os.path.isfile(file) or os.path.getsize(file) > limits.SCRIPT_NEIGHBOUR_BYTES:
            return False
        real = Path(os.path.realpath(file))
        project = Path(os.path.realpath(self._script.parent.parent))
        return real.is_relative_to(project) and not any(part[0] == "." for part in real.relative_to(project).parts)

    def _read(self, file: Path, reader: Callable[[Path], Any]) -> Any:
        if file not in self._contents and len(self._contents) < limits.SCRIPT_NEIGHBOURS:
            try:
                self._contents[file] = reader(file)
            except (LlmctlError, OSError):
                self._contents[file] = None
        return self._contents.get(file)
