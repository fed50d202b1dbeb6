"""Turns any exception into an error that is worded for the user."""

import typer

from llmctl.core.errors import LlmctlError, UsageError

USAGE_EXIT_CODE = 2
INTERRUPTED_EXIT_CODE = 130  # After Ctrl-C.


def explain(error: Exception) -> LlmctlError:
    """Returns the error to show in place of a traceback. A mistake in the options becomes a UsageError."""
    if isinstance(error, LlmctlError):
        return error
    if isinstance(error, typer.TyperException):
        return _explain_parser_error(error)
    if isinstance(error, MemoryError):
        return LlmctlError("Out of memory.", "Try --quant nf4, or a smaller --max-seq or --max-batch.")
    if isinstance(error, OSError) and error.strerror:
        return LlmctlError(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}.")
    cause = str(error).strip().partition("\n")[0]
    return LlmctlError(f"Unexpected {type(error).__name__}: {cause}", "Run it again with --debug for the traceback.")


def _explain_parser_error(error: typer.TyperException) -> LlmctlError:
    """Rewords one of Typer's errors. A bad value is blamed on the flag or the variable that really gave it."""
    if isinstance(error, typer.BadParameter) and error.ctx and error.param and error.param.name and error.message:
        source = error.ctx.get_parameter_source(error.param.name)
        is_from_variable = source is not None and source.name == "ENVIRONMENT"
        name = error.param.envvar if is_from_variable else max(error.param.opts, key=len)
        cause = error.message.removeprefix("Value error, ").rstrip(".")
        return UsageError(f"Invalid value for {name}: {cause}.", f"See '{error.ctx.command_path} --help'.")
    command_path = getattr(getattr(error, "ctx", None), "command_path", "llmctl")
    error_type = UsageError if error.exit_code == USAGE_EXIT_CODE else LlmctlError
    return error_type(error.format_message(), f"See '{command_path} --help'.")
