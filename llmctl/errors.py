"""Errors whose text is written for users. Any other exception is a bug, and its text stays out of replies."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


class LlmctlError(Exception):
    """A failure with a named cause and, where there is one, a fix."""

    def __init__(self, message: str, fix: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.code = code

    def __str__(self) -> str:
        return f"{self.message} {self.fix}" if self.fix else self.message


class UsageError(LlmctlError):
    """Options that are malformed or contradict each other."""


class RequestError(LlmctlError):
    """One request is refused, before any of it runs. `param` names the field at fault."""

    def __init__(
        self, message: str, fix: str | None = None, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, fix, code=code)
        self.param = param


class GenerationError(LlmctlError):
    """A request failed after it was accepted. The engine lives on."""


class EngineGone(GenerationError):
    """The engine was closed or its connection lost. The request was not at fault, so it may be tried again."""


@dataclass(frozen=True)
class Problem:
    """Something wrong with an adapter, a base or the settings. One of severity "error" stops a load."""

    severity: Literal["error", "warning", "note"]
    code: str
    message: str
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.message} {self.fix}" if self.fix else self.message


def has_errors(problems: Iterable[Problem]) -> bool:
    return any(problem.severity == "error" for problem in problems)


def raise_errors(problems: Iterable[Problem]) -> None:
    """Raises every error among the problems as one."""
    if errors := [problem for problem in problems if problem.severity == "error"]:
        *earlier, last = errors
        raise LlmctlError("\n".join([*map(str, earlier), last.message]), last.fix, code=errors[0].code)


def as_problem(error: LlmctlError) -> Problem:
    return Problem("error", error.code or "error", error.message, error.fix)
