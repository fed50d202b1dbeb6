"""--help explains the options that a newcomer needs, and names the others. --help-all explains them all."""

import copy
import textwrap
from collections import defaultdict
from typing import Any

from typer.core import TyperOption

HELP_ALL = "--help-all"
# Of the options that commands share. A command's own are always explained.
_EVERYDAY = ("--adapter", "--model", "--system", "--max-tokens", "--temperature", "--host", "--port")
_LAST = ("--debug", "--help")


def write_all(parameters: list[Any], context: Any, formatter: Any) -> None:
    sections = defaultdict(list)
    for parameter in parameters:
        if record := parameter.get_help_record(context):
            sections[_title(parameter)].append(record)
    _write(sections, formatter)


def write_everyday(parameters: list[Any], context: Any, formatter: Any) -> None:
    sections, named = defaultdict(list), defaultdict[str, list[str]](list)
    for parameter in sorted(parameters, key=lambda each: (isinstance(each, TyperOption), "--adapter" not in each.opts)):
        plain = copy.copy(parameter)
        plain.show_envvar = False
        if not (record := plain.get_help_record(context)) or set(_LAST) & set(parameter.opts):
            continue
        if _title(parameter) in ("Arguments", "Options") or set(_EVERYDAY) & set(parameter.opts):
            sections["Options" if isinstance(parameter, TyperOption) else "Arguments"].append(record)
        else:
            named[_title(parameter).removesuffix(" options")] += [parameter.opts[0], *parameter.secondary_opts]
    _write(sections, formatter)
    with formatter.section(f"More options, which {HELP_ALL} explains"):
        for title, flags in (named | {"Errors": ["--debug"]}).items():
            formatter.write("".join(f"  {line}\n" for line in _wrapped(title, flags, formatter.width - 2)))


def _wrapped(title: str, flags: list[str], width: int) -> list[str]:
    start = f"{title:<10}"
    return textwrap.wrap(
        " ".join(flags), width, initial_indent=start, subsequent_indent=" " * len(start), break_on_hyphens=False
    )


def _title(parameter: Any) -> str:
    return getattr(parameter, "rich_help_panel", None) or (
        "Options" if isinstance(parameter, TyperOption) else "Arguments"
    )


def _write(sections: dict[str, list[tuple[str, str]]], formatter: Any) -> None:
    for title, records in sections.items():
        with formatter.section(title):
            formatter.write_dl(records)
