"""--help explains the options that a newcomer needs, and names the others. --help-all explains them all."""

import copy
import textwrap
from collections import defaultdict
from typing import Any

from typer.core import TyperOption

HELP_ALL = "--help-all"
# The shared options that the short help explains. A command's own options are always explained.
_EVERYDAY = {"--adapter", "--model", "--system", "--max-tokens", "--temperature", "--host", "--port"}
_LEFT_OUT = {"--debug", "--help"}  # The short help explains neither, and names --debug on a line of its own.


def write_all(parameters: list[Any], context: Any, formatter: Any) -> None:
    """Writes the long help, which explains every parameter under the title of its group."""
    sections = defaultdict(list)
    for parameter in parameters:
        if record := parameter.get_help_record(context):
            sections[_group_title(parameter) or _kind_title(parameter)].append(record)
    _write(sections, formatter)


def write_everyday(parameters: list[Any], context: Any, formatter: Any) -> None:
    """Writes the short help, which explains a command's own and everyday options, and lists the other flags."""
    explained = defaultdict(list)
    only_named: dict[str, list[str]] = defaultdict(list)
    for parameter in sorted(parameters, key=_short_help_order):
        without_variable = copy.copy(parameter)
        without_variable.show_envvar = False
        record = without_variable.get_help_record(context)
        flags = set(parameter.opts)
        if not record or flags & _LEFT_OUT:
            continue
        if not _group_title(parameter) or flags & _EVERYDAY:
            explained[_kind_title(parameter)].append(record)
        else:
            group = _group_title(parameter).removesuffix(" options")
            only_named[group] += [parameter.opts[0], *parameter.secondary_opts]
    only_named["Errors"] = ["--debug"]
    _write(explained, formatter)
    with formatter.section(f"More options, which {HELP_ALL} explains"):
        for group, names in only_named.items():
            formatter.write("".join(f"  {line}\n" for line in _wrap_flags(group, names, formatter.width - 2)))


def _short_help_order(parameter: Any) -> tuple[bool, bool]:
    """Returns a sort key that puts the arguments first, and --adapter first among the options."""
    return isinstance(parameter, TyperOption), "--adapter" not in parameter.opts


def _wrap_flags(group: str, flags: list[str], width: int) -> list[str]:
    start = f"{group:<10}"
    return textwrap.wrap(
        " ".join(flags), width, initial_indent=start, subsequent_indent=" " * len(start), break_on_hyphens=False
    )


def _group_title(parameter: Any) -> str:
    """Returns the title of a shared option's group, such as "Model options", or "" for a command's own parameter."""
    return getattr(parameter, "rich_help_panel", None) or ""


def _kind_title(parameter: Any) -> str:
    return "Options" if isinstance(parameter, TyperOption) else "Arguments"


def _write(sections: dict[str, list[tuple[str, str]]], formatter: Any) -> None:
    for title, records in sections.items():
        with formatter.section(title):
            formatter.write_dl(records)
