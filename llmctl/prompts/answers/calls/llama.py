"""Llama 3: {"name": "f", "parameters": {"a": 1}} or [f(a=1)], mostly with no tag. Qwen2.5-Coder fences its JSON."""

import ast
import json
import re
from dataclasses import replace
from typing import Any

from llmctl.prompts.answers.calls.base import (
    CallFormat,
    CallSyntax,
    Parsed,
    Schemas,
    calls_of,
    expect,
    json_at,
    match_at,
    read_json_calls,
    read_named_call,
)

FORMAT = CallFormat(
    sign="ipython",  # The role of a tool's result.
    opener="<|python_tag|>",
    read=read_json_calls,
    markers=("<|python_tag|>",),
    syntax=CallSyntax(heads=('{"name": "NAME", "parameters": ',), between="; "),
)
WITHOUT_IPYTHON = replace(FORMAT, sign='"parameters": dictionary of argument name')

_JSON_STARTS = tuple(
    f'{fence}{bracket}{{"{key}"'
    for fence in ("", "```", "```json")
    for bracket in ("", "[")
    for key in ("name", "type", "arguments", "parameters")
)
# What may come before a call. It also looks ahead, to see whether the call is in Python's syntax.
_LEAD = re.compile(r"[\s;]*(?P<fence>```(?:json)?)?(?=(?P<python>\[\s*[\w.]+\s*\()?)")
_NAME_LINE = re.compile(r"\s*([\w.-]+)\n")  # GLM-4 starts a call with the tool's name on a line.
_PYTHON_END = re.compile(r"\)\s*\]")


def untagged_starts(schemas: Schemas) -> tuple[str, ...]:
    """Returns the ways in which an answer of untagged calls can begin, with all whitespace removed."""
    return (*_JSON_STARTS, *(f"[{name}(" for name in schemas), *(name + "{" for name in schemas))


def read_untagged(text: str, start: int, schemas: Schemas) -> Parsed:
    """Reads calls that no tag marks. Only the name of an offered tool tells such a call from ordinary JSON."""
    name_line = _NAME_LINE.match(text, start)
    if name_line and name_line[1] in schemas:
        return read_named_call(_NAME_LINE, text, start, schemas)
    lead = match_at(_LEAD, text, start)
    value, end = _python_at(text, lead.end()) if lead["python"] else json_at(text, lead.end())
    calls = calls_of(value)
    if any(call.name not in schemas for call in calls):
        raise ValueError("ordinary JSON")
    if lead["fence"]:
        end = expect(text, end, "```")
    return calls, end


class _JsonWords(ast.NodeTransformer):
    """Turns the names true, false and null into constants, since LFM2 spells them as JSON does."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def _python_at(text: str, start: int) -> tuple[Any, int]:
    """Returns a list of calls in Python's syntax as JSON values, and the index after it. It is parsed, never run."""
    for close in _PYTHON_END.finditer(text, start):
        try:
            tree = ast.parse(text[start : close.end()], mode="eval").body
        except (SyntaxError, MemoryError):  # The bracket was inside a string.
            continue
        calls = []
        for call in tree.elts if isinstance(tree, ast.List) else [tree]:
            if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError("not a call with named arguments")
            arguments = {keyword.arg: ast.literal_eval(_JsonWords().visit(keyword.value)) for keyword in call.keywords}
            calls.append({"name": ast.unparse(call.func), "arguments": arguments})
        return calls, close.end()
    raise ValueError("no end")
