"""Reads the keywords with which a Python program gives a command's shared flags."""

import difflib
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from llmctl.api.command_settings import command_settings
from llmctl.core.errors import UsageError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Sampling
from llmctl.settings import MODEL, OPTIONS, SAMPLING, Settings
from llmctl.settings.files import SAMPLING_FIELDS
from llmctl.settings.intent import LoadSettings, with_intent
from llmctl.settings.options import Option, Values, plain_value, wrong_value

# The words that the command line takes in the variable of a switch.
_SWITCH_WORDS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_SWITCH_WORDS |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)


def settings_for(
    command: str,
    keywords: Values,
    reporter: Reporter,
    *,
    given: Settings | None = None,
    remote: Iterable[Option] = (),
    has_other_server: bool = False,
) -> LoadSettings:
    """Returns the `given` settings, or else those that the command would have with these keywords as its flags.

    A keyword that is None counts as left out. `remote` has the command's options for other machines.
    `has_other_server` is as in `command_settings`.
    """
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if given is not None:
        if not isinstance(given, Settings):
            raise wrong_value("settings", "a Settings", f"{given!r:.60}")
        if keywords:
            raise UsageError(f"Give settings or {next(iter(keywords))}, not both.", code="invalid_value")
        return with_intent(given)
    options = (*MODEL, *SAMPLING, *remote)
    flags = _as_flags(keywords, options)
    variables = {each.name: _variable_value(each) for each in options if _is_left_to_variable(each, flags)}
    return command_settings(command, flags, variables, reporter, has_other_server=has_other_server)


def sampling_from(keywords: Values) -> Sampling:
    """Returns the Sampling that the keywords give. Raises for an unknown keyword or a wrong value."""
    for name in keywords:
        if name in OPTIONS and name not in SAMPLING_FIELDS:
            raise UsageError(f"{name} is set for the whole model.", "Give it to llmctl.load.", code="unknown_option")
        if name not in SAMPLING_FIELDS:
            raise _unknown_keyword(name, SAMPLING_FIELDS)
    return Sampling(**{name: plain_value(value) for name, value in keywords.items()})


def checked(name: str, value: Any, kind: Any, low: int | None = None, high: int | None = None) -> Any:
    """Returns the value of one of a command's own keywords, or raises unless it is None or is of this kind."""
    return None if value is None else Option(name, kind, None, "", min=low, max=high).checked(value)


def check_switches(**switches: object) -> None:
    """Raises unless each keyword is True or False. The string "false" would otherwise count as true."""
    for name, value in switches.items():
        checked(name, value, bool)


def _as_flags(keywords: Values, options: tuple[Option, ...]) -> Values:
    """Returns the keywords' checked values by option name. `adapter` may also be spelled `adapters`."""
    by_keyword = {each.key: each for each in options} | {each.name: each for each in options}
    flags: Values = {}
    for keyword, value in keywords.items():
        option = by_keyword.get(keyword)
        if not option:
            raise _unknown_keyword(keyword, list(by_keyword))
        if option.name in flags:
            raise UsageError(f"{option.key} is given twice.", "For several, give one list.", code="invalid_value")
        if option in SAMPLING:
            flags[option.name] = getattr(sampling_from({option.name: value}), option.name)
        else:
            flags[option.name] = option.checked(value, keyword)
    return flags


def _is_left_to_variable(option: Option, flags: Values) -> bool:
    return option.name not in flags and bool(os.environ.get(option.variable))


def _variable_value(option: Option) -> Any:
    """Returns the checked value of an option's environment variable, which is set."""
    text = os.environ[option.variable]
    value: Any = text  # A text that cannot be converted stays as it is, and the check then refuses it.
    if option.type == list[str]:
        value = option.from_variable()
    elif option.type is bool:
        value = _SWITCH_WORDS.get(text.strip().lower(), text)
    elif option.type in (int, float):
        with suppress(ValueError):
            value = option.type(text)
    return value if option in SAMPLING else option.checked(value, option.variable)  # Sampling checks its own.


def _unknown_keyword(name: str, known: list[str]) -> UsageError:
    close = difflib.get_close_matches(name, known, n=1)
    fix = f"Did you mean {close[0]}?" if close else "Keywords have the names of the flags, as max_seq for --max-seq."
    return UsageError(f"There is no option {name!r} here.", fix, code="unknown_option", values=[name])
