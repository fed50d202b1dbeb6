"""Qwen3-Coder and Qwen3.5: <tool_call><function=f><parameter=a>1</parameter></function></tool_call>"""

import re
from dataclasses import replace

from llmctl.prompts.answers.calls import hermes
from llmctl.prompts.answers.calls.arguments import argument_types, value_until
from llmctl.prompts.answers.calls.base import ArgumentSyntax, Parsed, Schemas, expect, make_call, match_at

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>")


def _read(text: str, start: int, schemas: Schemas) -> Parsed:
    function = match_at(_FUNCTION, text, start)
    arguments = {}
    end = function.end()
    while key := _PARAMETER.match(text, end):
        types = argument_types(schemas.get(function[1], {}), key[1]) or {"string"}
        arguments[key[1]], end = value_until(text, key.end(), "</parameter>", types, padding="\n")
    return [make_call(function[1], arguments)], expect(text, end, "</function>")


_NATIVE = ArgumentSyntax(
    head="<tool_call>\n<function=NAME>\n",
    key="<parameter=KEY>",
    string=("\n", "\n</parameter>\n"),
    other=("\n", "\n</parameter>\n"),
    tail="</function>\n</tool_call>",
)
FORMAT = replace(hermes.FORMAT, sign="<parameter=", read=_read, syntax=replace(hermes.FORMAT.syntax, native=_NATIVE))
