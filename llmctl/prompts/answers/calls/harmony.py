"""gpt-oss: <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>"""

import re
from functools import partial

from llmctl.prompts.answers.calls.base import CallFormat, CallSyntax, read_named_call

# The model writes the first, and its template the second. ChannelParser rewrites every such header as the first.
HEADS = (
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    " to=functions.NAME<|channel|>commentary json<|message|>",
)
_OPENER, _, _AFTER_NAME = HEADS[0].partition("NAME")
_HEAD = re.compile(rf"([^\s<]+){re.escape(_AFTER_NAME)}")

FORMAT = CallFormat(
    sign="to=assistant<|channel|>",  # In the header of a tool's result.
    opener=_OPENER,
    read=partial(read_named_call, _HEAD),
    markers=("<|channel|>", "<|constrain|>", "<|message|>"),
    turn_end="<|call|>",
    syntax=CallSyntax(heads=HEADS, tail="", between=None),
)
