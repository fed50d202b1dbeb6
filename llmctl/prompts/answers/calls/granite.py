"""Granite 3: <|tool_call|>[{"name": "f", "arguments": {"a": 1}}]"""

from llmctl.prompts.answers.calls.base import CallFormat, CallSyntax, read_json_calls

FORMAT = CallFormat(
    sign="<|tool_call|>",
    opener="<|tool_call|>",
    read=read_json_calls,
    markers=("<|tool_call|>",),
    syntax=CallSyntax(before="<|tool_call|>[", between=", ", after="]"),
)
