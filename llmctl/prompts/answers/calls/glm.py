"""GLM: <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>. GLM-4.5 puts each part on a line."""

import re
from dataclasses import replace

from llmctl.prompts.answers.calls import hermes, llama
from llmctl.prompts.answers.calls.arguments import argument_types, value_until
from llmctl.prompts.answers.calls.base import (
    ArgumentSyntax,
    CallFormat,
    CallSyntax,
    Parsed,
    Schemas,
    make_call,
    match_at,
)

_NAME = re.compile(r"\s*([\w.-]+)")
_KEY = re.compile(r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>")


def _read(text: str, start: int, schemas: Schemas) -> Parsed:
    name = match_at(_NAME, text, start)
    arguments = {}
    end = name.end()
    while key := _KEY.match(text, end):
        types = argument_types(schemas.get(name[1], {}), key[1])
        arguments[key[1]], end = value_until(text, key.end(), "</arg_value>", types)
    if not arguments and name[1] not in schemas:
        raise ValueError("a word in tags")
    return [make_call(name[1], arguments)], end


def _format(sign: str, gap: str) -> CallFormat:
    """Returns GLM's format with `gap` between the parts of a call."""
    around = ("<arg_value>", f"</arg_value>{gap}")
    native = ArgumentSyntax(
        head=f"<tool_call>NAME{gap}",
        key=f"<arg_key>KEY</arg_key>{gap}",
        string=around,
        other=around,
        tail="</tool_call>",
    )
    return replace(
        hermes.FORMAT,
        sign=sign,
        read=_read,
        markers=(*hermes.FORMAT.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        turn_end="<|observation|>",
        syntax=replace(hermes.FORMAT.syntax, before=gap, between=gap, native=native),
    )


ON_ONE_LINE = _format("</arg_key><arg_value>", gap="")
ON_LINES = _format("<arg_key>", gap="\n")
# GLM-4 writes the tool's name on a line, and then JSON.
UNTAGGED = replace(llama.FORMAT, sign="# 可用工具", syntax=CallSyntax(heads=("NAME\n",), tail="", between=None))
