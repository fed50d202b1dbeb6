"""Errors whose text is written for users. Any other exception is a bug, and its text stays out of replies."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llmctl.core.safe_text import safe

_TYPES = {str: "a string", bool: "true or false", int: "a whole number", list: "a list", dict: "an object"}
_FLAG = re.compile(r"(?<!\S)--(?!no-)([a-z][a-z-]+)")


class LlmctlError(Exception):
    """A failure with a named cause and, where there is one, a fix.

    `code` is public. A translation is found by `subcode`, or without one by `code`, and is filled in with `values`.
    """

    def __init__(
        self,
        message: str,
        fix: str | None = None,
        *,
        code: str | None = None,
        subcode: str | None = None,
        values: Sequence[Any] = (),
    ) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.code = code
        self.subcode = subcode
        self.values = values

    def __str__(self) -> str:
        return f"{self.message} {self.fix}" if self.fix else self.message

    def _render_traceback_(self) -> list[str]:
        """Returns what a notebook shows: the line that called llmctl and the error, without llmctl's own frames."""
        import traceback

        calling = None
        for frame, line_number in traceback.walk_tb(self.__traceback__):
            if frame.f_globals.get("__name__", "").startswith("llmctl."):
                break
            calling = traceback.FrameSummary(frame.f_code.co_filename, line_number, frame.f_code.co_name)
        lines = [f"Line {calling.lineno}: {calling.line}"] if calling else []
        lines.append(f"{type(self).__name__}: {self}")
        if flag := _FLAG.search(str(self)):
            lines.append(f"In Python, a flag such as {flag[0]} is a keyword: {flag[1].replace('-', '_')}.")
        return [safe(line) for line in lines]


class UsageError(LlmctlError):
    """Options that are malformed or contradict each other."""


class RequestError(LlmctlError):
    """One request is refused, before any of it runs. `param` names the field at fault."""

    def __init__(self, message: str, fix: str | None = None, *, param: str | None = None, **details: Any) -> None:
        super().__init__(message, fix, **details)
        self.param = param


def invalid(param: str, wanted: str, *, subcode: str = "must_be", values: Sequence[Any] = ()) -> RequestError:
    """Returns the error for a request's field with a bad value. `wanted` completes "PARAM must be …"."""
    values = [wanted] if subcode == "must_be" else values
    return RequestError(f"{param} must be {wanted}.", param=param, code="invalid_value", subcode=subcode, values=values)


def wrong_type(param: str, *kinds: type) -> RequestError:
    """Returns the error for a request's field whose value has none of these types."""
    wanted = " or ".join(_TYPES[kind] for kind in kinds)
    return invalid(param, wanted, subcode="wrong_type", values=[param, [kind.__name__ for kind in kinds]])


def unknown_model(name: str, known: Iterable[str]) -> RequestError:
    """Returns the error for a request that names a model which is not among the known ones."""
    shown = f"{name!r:.80}"
    names = ", ".join(known)
    message = f"No model is named {shown}."
    code = "model_not_found"
    if not names:
        fix = "No settings file names any."
        return RequestError(message, fix, param="model", code=code, subcode="no_models", values=[shown])
    fix = f"Use: {names}."
    return RequestError(message, fix, param="model", code=code, subcode="unknown_model", values=[shown, names])


def too_long(
    limit: int, length: int, param: str, *, from_env_tune: bool = False, has_images: bool = False
) -> RequestError:
    """Returns the error for a prompt longer than the context. Clients recognise its words, which are OpenAI's."""
    message = f"This model's maximum context length is {limit} tokens, and the prompt has {length}."
    code = "context_length_exceeded"
    if has_images:
        context_option = "MAX_SEQ" if from_env_tune else "--max-seq"
        fix = f"Make the images smaller with --max-pixels, shorten the prompt, or raise {context_option}."
        values = [limit, length, context_option]
        return RequestError(message, fix, param=param, code=code, subcode="too_long_with_images", values=values)
    if from_env_tune:
        fix = "Shorten the prompt, or raise MAX_SEQ."
        return RequestError(message, fix, param=param, code=code, subcode="over_max_seq", values=[limit, length])
    fix = "Shorten the prompt, or raise --max-seq if the model allows more."
    return RequestError(message, fix, param=param, code="context_length_exceeded", values=[limit, length])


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
    """Raises one LlmctlError that lists every error among the problems, if there is any. It has the first's code."""
    if errors := [problem for problem in problems if problem.severity == "error"]:
        *earlier, last = errors
        raise LlmctlError("\n".join([*map(str, earlier), last.message]), last.fix, code=errors[0].code)


def as_problem(error: LlmctlError) -> Problem:
    return Problem("error", error.code or "error", error.message, error.fix)


def summary(error: BaseException) -> str:
    """Returns the message of another library's exception, shortened to one line with no full stop."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
