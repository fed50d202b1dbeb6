"""Hermes, Qwen2.5 and Qwen3: <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"""

from llmctl.prompts.answers.calls.base import CallFormat, CallSyntax, read_json_calls

FORMAT = CallFormat(
    sign="<tool_call>",
    opener="<tool_call>",
    read=read_json_calls,
    closer="</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    syntax=CallSyntax(heads=('<tool_call>\n{"name": "NAME", "arguments": ',), tail="}\n</tool_call>", between="\n"),
)
