"""Opens the other files of a project that a script refers to: the user's own modules, settings and prompts."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llmctl.adapters.scripts.source import CodeCell, read_cells
from llmctl.adapters.trainers.common import read_values
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import as_path, read_text

_SETTINGS_SUFFIXES = (".yaml", ".yml", ".json")
_TEXT_SUFFIXES = (".txt", ".md", ".jinja", ".j2")


class ProjectFiles:
    """Finds and reads the files that one script refers to, each once.

    Only small files within the parent of the script's folder are read, and only a limited number.
    """

    def __init__(self, script: Path) -> None:
        self._script = script
        self._contents: dict[Path, Any] = {}
        self._found: dict[tuple[Path, ...], Path | None] = {}  # The results of `_first_readable`.

    @property
    def files(self) -> list[Path]:
        """The files that have been read and were not empty."""
        return [file for file, content in self._contents.items() if content]

    def find_module(self, importer: Path, name: str) -> Path | None:
        """Return the file of the user's own module that `importer` imports by this name, or None if there is none."""
        *packages, last = name.lstrip(".").split(".")
        folders = [importer.parent] if name.startswith(".") else [importer.parent, importer.parent.parent]
        places = (folder.joinpath(*packages, f"{last}.py") for folder in folders)
        return self._first_readable(*(place for place in places if place != importer))

    def code(self, module: Path) -> list[CodeCell]:
        """Return the parsed code of a module that `find_module` found. It is empty if the file cannot be parsed."""
        return self._read(module, read_cells) or []

    def settings(self, written: str) -> dict[Any, Any] | None:
        """Return the mapping in a YAML or JSON file, given by its path as the script wrote it, or else None."""
        file = self._find(written, _SETTINGS_SUFFIXES)
        return self._read(file, read_values) if file else None

    def text(self, written: str) -> str | None:
        """Return the text of a file such as a system prompt, given by its path as the script wrote it, or else None."""
        file = self._find(written, _TEXT_SUFFIXES)
        return self._read(file, read_text) if file else None

    def _find(self, written: str, suffixes: tuple[str, ...]) -> Path | None:
        """Return the file that a path names, from the script's folder or its parent, if it has one of the suffixes."""
        if not written.lower().endswith(suffixes) or "\0" in written:
            return None
        path = as_path(written)
        return self._first_readable(self._script.parent / path, self._script.parent.parent / path)

    def _first_readable(self, *places: Path) -> Path | None:
        """Return the first of these paths that is a file which may be read. The answer is remembered."""
        if places not in self._found:
            self._found[places] = next((place for place in places if self._may_read(place)), None)
        return self._found[places]

    def _may_read(self, file: Path) -> bool:
        """Return whether a path is a small file inside the project, and neither hidden nor in a hidden folder.

        A script may have come with a download, so it must not be able to bring the user's other files into a prompt.
        """
        if not os.path.isfile(file) or os.path.getsize(file) > limits.SCRIPT_PROJECT_FILE_BYTES:
            return False
        real = Path(os.path.realpath(file))
        project = Path(os.path.realpath(self._script.parent.parent))
        return real.is_relative_to(project) and not any(part[0] == "." for part in real.relative_to(project).parts)

    def _read(self, file: Path, reader: Callable[[Path], Any]) -> Any:
        """Return what `reader` makes of a file, reading it once.

        That is None if it fails, or too many files were read.
        """
        if file not in self._contents and len(self._contents) < limits.SCRIPT_PROJECT_FILES:
            try:
                self._contents[file] = reader(file)
            except (LlmctlError, OSError):
                self._contents[file] = None
        return self._contents.get(file)
