"""--scorer: the user's own `score(answer, reference, row) -> float`."""

import copy
import math
import sys
import traceback
import types
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from llmctl.core.errors import LlmctlError, UsageError
from llmctl.files.folders import not_found, read_text

_FORM = "It must define score(answer, reference, row), and return a number."


class Scorer:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise not_found("scorer", str(path), _FORM)
        self._path, module = path, types.ModuleType("llmctl_scorer")
        module.__file__, sys.modules[module.__name__] = str(path), module
        sys.path.append(str(path.absolute().parent))  # As for a script, its neighbours can be imported.
        source = read_text(path)
        try:
            with redirect_stdout(sys.stderr):
                exec(compile(source, path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise LlmctlError(f"{path} cannot be loaded: {self._told(error)}.", code="bad_scorer") from error
        if not callable(getattr(module, "score", None)):
            raise UsageError(f"{path} has no function named score.", _FORM)
        self._score = module.score

    def __call__(self, answer: str, reference: str | None, row: dict[str, Any]) -> float:
        try:
            with redirect_stdout(sys.stderr):
                value = self._score(answer, reference, copy.deepcopy(row))
        except (Exception, SystemExit) as error:
            raise LlmctlError(f"{self._path} raised {self._told(error)}.", code="bad_scorer") from error
        try:
            if not isinstance(value, str) and math.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise LlmctlError(f"{self._path} returned {value!r:.60}, which is no finite number.", code="bad_scorer")

    def _told(self, error: BaseException) -> str:
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(self._path)]
        return f"{type(error).__name__}{f' at its line {lines[-1]}' if lines else ''}: {str(error)[:200].rstrip('.')}"
