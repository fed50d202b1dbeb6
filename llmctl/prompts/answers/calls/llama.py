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
_LEAD = re.compile(r"[\s;]*(```(?:json)?)?(?=(\[\s*[\w.]+\s*\()?)")
_NAME_LINE = re.compile(r"\s*([\w.-]+)\n")  # As GLM-4 calls.
_PYTHON_END = re.compile(r"\)\s*\]")


def untagged_starts(schemas: Schemas) -> tuple[str, ...]:
    """How an answer of untagged calls begins, less its whitespace."""
    return (*_JSON_STARTS, *(f"[{name}(" for name in schemas), *(name + "{" for name in schemas))


def read_untagged(text: str, start: int, schemas: Schemas) -> Parsed:
    """Only the name of an offered tool tells a call from ordinary JSON."""
    if (named := _NAME_LINE.match(text, start)) and named[1] in schemas:
        return read_named_call(_NAME_LINE, text, start, schemas)
    lead = match_at(_LEAD, text, start)
    value, end = (_python_at if lead[2] else json_at)(text, lead.end())
    calls = calls_of(value)
    if any(call.name not in schemas for call in calls):
        raise ValueError("ordinary JSON")
    return calls, expect(text, end, "```") if lead[1] else end


class _JsonWords(ast.NodeTransformer):
    """LFM2 spells true, false and null as JSON does."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def _python_at(text: str, start: int) -> tuple[Any, int]:
    """It is parsed, never run."""
    for close in _PYTHON_END.finditer(text, start):
        try:
            tree = ast.parse(text[start : close.end()], mode="eval").body
        except (SyntaxError, MemoryError):  # The bracket was inside a string.
            continue
        calls = []
        for call in tree.elts if isinstance(tree, ast.List) else [tree]:
            if not isinstance(call, ast.Call) or call.args or not all(word.arg for word in call.keywords):
                raise ValueError("not a call with named arguments")
            arguments = {word.arg: ast.literal_eval(_JsonWords().visit(word.value)) for word in call.keywords}
            calls.append({"name": ast.unparse(call.func), "arguments": arguments})
        return calls, close.end()
    raise ValueError("no end")
