"""Loads and calls the file of --scorer: the user's own `score(answer, reference, row) -> float`."""

import copy
import math
import sys
import traceback
import types
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.files.folders import not_found, read_text

_FIX = "It must define score(answer, reference, row), and return a number."
_MESSAGE_CHARS = 200


class Scorer:
    """The user's scoring function. What it prints goes to stderr, and what it raises becomes an LlmctlError."""

    def __init__(self, path: Path, remembers: bool = False) -> None:
        """Loads the file. With `remembers`, an answer that is marked again is not scored again, which may be costly."""
        if not path.is_file():
            raise not_found("scorer", str(path), _FIX)
        self._path = path
        module = types.ModuleType("llmctl_scorer")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        sys.path.append(str(path.absolute().parent))  # As for a script, its neighbours can be imported.
        source = read_text(path)
        try:
            with redirect_stdout(sys.stderr):
                exec(compile(source, path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise LlmctlError(f"{path} cannot be loaded: {self._describe(error)}.", code="bad_scorer") from error
        if not callable(getattr(module, "score", None)):
            raise UsageError(f"{path} has no function named score.", _FIX, code="bad_scorer")
        self._score = module.score
        self._scores: dict[str, float] | None = {} if remembers else None

    def __call__(self, answer: str, reference: str | None, row: dict[str, Any]) -> float:
        if self._scores is None:
            return self._call(answer, reference, row)
        key = digest(repr((answer, reference, row)))
        if key not in self._scores:
            self._scores[key] = self._call(answer, reference, row)
        return self._scores[key]

    def _call(self, answer: str, reference: str | None, row: dict[str, Any]) -> float:
        try:
            with redirect_stdout(sys.stderr):
                value = self._score(answer, reference, copy.deepcopy(row))
        except (Exception, SystemExit) as error:
            raise LlmctlError(f"{self._path} raised {self._describe(error)}.", code="bad_scorer") from error
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, str) and math.isfinite(float(value)):
                return float(value)
        raise LlmctlError(f"{self._path} returned {value!r:.60}, which is no finite number.", code="bad_scorer")

    def _describe(self, error: BaseException) -> str:
        """Returns an error's type and message, with the last line of the scorer's file that it passed through."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self._path)]
        where = f" at its line {lines[-1]}" if lines else ""
        message = str(error)[:_MESSAGE_CHARS].rstrip(".")
        return f"{type(error).__name__}{where}: {message}"
