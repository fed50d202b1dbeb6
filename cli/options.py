"""Turns the table of options into Typer's parameters, and their values back into settings."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Annotated, Any, get_type_hints

import typer

from llmctl.cli.console import ConsoleReporter
from llmctl.settings import MODEL, RAY, SAMPLING, SSH, URL, chain
from llmctl.settings.exposure import server_values
from llmctl.settings.intent import with_intent
from llmctl.settings.options import Option, Values

_REMOTES = {"URL options": URL, "SSH options": SSH, "Ray options": RAY}
# The commands that only show answers. The others measure or write a model, which must be one that the user meant.
_FIRST_TRIES = ("chat", "generate", "serve")


def with_settings(
    command: Callable[..., Any] | None = None,
    *,
    model: bool = True,
    sampling: bool = True,
    remote: tuple[tuple[Option, ...], ...] = (),
    server: Iterable[Option] = (),
) -> Any:
    """Give a command the shared options in place of its `settings` parameter, and the server's in place of `server`."""
    if command is None:
        return partial(with_settings, model=model, sampling=sampling, remote=remote, server=server)
    groups = {"Model options": MODEL * model, "Sampling options": SAMPLING * sampling}
    groups |= {title: options for title, options in _REMOTES.items() if options in remote}
    hints = get_type_hints(command, include_extras=True)
    own = [
        parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints.get(name, parameter.annotation))
        for name, parameter in inspect.signature(command).parameters.items()
        if name not in ("settings", "server", "context")
    ]

    @wraps(command)
    def run(**values: Any) -> Any:
        context = values["context"] if "context" in hints else values.pop("context")
        if server:
            flags, variables = _take(values, server, context)
            values["server"] = server_values(chain.read_files().serve, variables | flags, ConsoleReporter())
        flags, variables = _take(values, (option for group in groups.values() for option in group), context)
        settings = chain.from_flags(flags, variables, ConsoleReporter())
        name = context.command.name
        settings = with_intent(settings, allows_starter=name in _FIRST_TRIES, comparing=name == "compare")
        if model:
            settings = chain.apply_files(settings)
        if settings.ray:
            from llmctl.system.extras import require_extra

            require_extra("ray")
            settings = chain.for_ray(settings, flags, ConsoleReporter())
        return command(settings=settings, **values)

    parameters = [inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context), *own]
    parameters += [_parameter(option, "Server options") for option in server]
    parameters += [_parameter(option, title) for title, options in groups.items() for option in options]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def is_from_variable(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "ENVIRONMENT"


def flagged_temperature(context: typer.Context) -> float | None:
    """Returns the temperature that the command line sets. One from a settings file or a variable does not count."""
    return None if is_from_variable(context, "temperature") else context.params["temperature"]


def _parameter(option: Option, title: str) -> inspect.Parameter:
    declared = typer.Option(
        *option.flags.split() or [option.flag],
        metavar=option.metavar,
        help=option.help,
        envvar=option.variable,
        min=option.min,
        max=option.max,
        show_default=False,
        rich_help_panel=title,
    )
    annotation = Annotated[option.type | None, declared]  # type: ignore[name-defined]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _take(values: Values, options: Iterable[Option], context: typer.Context) -> tuple[Values, Values]:
    """Take these options out of a command's values: those that flags set, and those that variables set."""
    flags, variables = {}, {}
    for option in options:
        if (value := values.pop(option.name)) is None:
            continue
        if is_from_variable(context, option.name):  # Typer would split a list at spaces, which paths hold.
            variables[option.name] = option.from_variable() if isinstance(value, list) else value
        else:
            flags[option.name] = tuple(value) if isinstance(value, list) else value
    return flags, variables
