"""Turns the table of options into Typer's parameters, and their values back into settings."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Annotated, Any, get_type_hints

import typer

from llmctl.api.command_settings import command_settings
from llmctl.cli.console import ConsoleReporter
from llmctl.settings import MODEL, RAY, SAMPLING, SSH, URL, chain
from llmctl.settings.exposure import server_values
from llmctl.settings.options import Option, Values

OptionGroup = tuple[Option, ...]

_REMOTES = {"URL options": URL, "SSH options": SSH, "Ray options": RAY}


def with_settings(
    command: Callable[..., Any] | None = None,
    *,
    model: bool = True,
    sampling: bool = True,
    remote: tuple[OptionGroup, ...] = (),
    server: Iterable[Option] = (),
) -> Any:
    """Decorates a command so that it takes the shared options, and gets them as its `settings` parameter.

    `model` and `sampling` switch those groups on, and `remote` lists the groups for other machines. The options
    in `server` arrive as the command's `server` parameter.
    """
    if command is None:
        return partial(with_settings, model=model, sampling=sampling, remote=remote, server=server)
    groups = _option_groups(model, sampling, remote)
    shared_options = [option for group in groups.values() for option in group]
    takes_context = "context" in inspect.signature(command).parameters

    @wraps(command)
    def run(**values: Any) -> Any:
        context = values["context"] if takes_context else values.pop("context")
        if server:
            flags, variables = _take_options(values, server, context)
            values["server"] = server_values(chain.read_files().serve, variables | flags, ConsoleReporter())
        flags, variables = _take_options(values, shared_options, context)
        settings = command_settings(
            context.command.name,
            flags,
            variables,
            ConsoleReporter(),
            reads_files=model,
            has_other_server=bool(values.get("against")),
        )
        return command(settings=settings, **values)

    # Typer builds its parser from a function's signature, so `run` is given one that has every option.
    parameters = [inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)]
    parameters += _own_parameters(command)
    parameters += [_parameter(option, "Server options") for option in server]
    parameters += [_parameter(option, title) for title, options in groups.items() for option in options]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _option_groups(model: bool, sampling: bool, remote: tuple[OptionGroup, ...]) -> dict[str, OptionGroup]:
    """Returns the groups of shared options that a command takes, by their titles in the help."""
    groups: dict[str, OptionGroup] = {}
    if model:
        groups["Model options"] = MODEL
    if sampling:
        groups["Sampling options"] = SAMPLING
    return groups | {title: options for title, options in _REMOTES.items() if options in remote}


def _own_parameters(command: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the parameters that a command declares for itself, as keywords with their annotations evaluated."""
    hints = get_type_hints(command, include_extras=True)
    return [
        parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints.get(name, parameter.annotation))
        for name, parameter in inspect.signature(command).parameters.items()
        if name not in ("settings", "server", "context")
    ]


def is_from_variable(context: typer.Context, name: str) -> bool:
    """Returns whether an environment variable gave the named parameter its value."""
    source = context.get_parameter_source(name)
    return source is not None and source.name == "ENVIRONMENT"


def flagged_temperature(context: typer.Context) -> float | None:
    """Returns the temperature that the command line sets. One from a settings file or a variable does not count."""
    return None if is_from_variable(context, "temperature") else context.params["temperature"]


def _parameter(option: Option, title: str) -> inspect.Parameter:
    """Returns the function parameter from which Typer builds an option, in the help's group `title`."""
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


def _take_options(values: Values, options: Iterable[Option], context: typer.Context) -> tuple[Values, Values]:
    """Removes these options from a command's values. Returns those that flags set, and those that variables set."""
    flags: Values = {}
    variables: Values = {}
    for option in options:
        value = values.pop(option.name)
        if value is None:
            continue
        if is_from_variable(context, option.name):  # Typer would split a list at spaces, which paths hold.
            variables[option.name] = option.from_variable() if isinstance(value, list) else value
        else:
            flags[option.name] = tuple(value) if isinstance(value, list) else value
    return flags, variables
