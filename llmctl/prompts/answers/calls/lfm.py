"""LFM2: <|tool_call_start|>[f(a=1)]<|tool_call_end|>"""

from llmctl.prompts.answers.calls import llama
from llmctl.prompts.answers.calls.base import CallFormat, CallSyntax

_START = "<|tool_call_start|>"
_END = "<|tool_call_end|>"

FORMAT = CallFormat(
    sign=_START,
    opener=_START,
    read=llama.read_untagged,
    closer=_END,
    markers=(_START, _END),
    syntax=CallSyntax(before=f"{_START}[", between=", ", after=f"]{_END}"),
)
