"""Splits the answer off a row that is one finished text, where a well-known template marks its start."""

import re
from dataclasses import replace

from llmctl.data.conversations import Answer
from llmctl.data.examples import Example, ReadingVersion

_ANSWER_START = re.compile(
    r"<\|im_start\|>assistant\n"  # ChatML
    r"|<\|im_start\|>assistant<\|im_sep\|>"  # Phi-4
    r"|<\|start_header_id\|>assistant<\|end_header_id\|>\n\n"  # Llama 3
    r"|<start_of_turn>model\n"  # Gemma
    r"|<\|assistant\|>\n?"  # Zephyr, Phi-3 and GLM
    r"|<｜Assistant｜>"  # DeepSeek
    r"|\[/INST\]"  # Llama 2 and Mistral
    r"|### (?:Response|Assistant):\n?"  # Alpaca and Guanaco
)
_TURN_END = re.compile(
    r"<\|(?:im_end|eot_id|end|end_of_text|endoftext|user)\|>|<end_of_turn>|<eos>|</s>|<｜end▁of▁sentence｜>|### Human:"
)


def with_answer_split_off(example: Example) -> Example:
    """Ends a text-only row's prompt where its last answer starts. A text with no known marker is left whole."""
    text = example.request.prompt
    assert isinstance(text, str)
    starts = [marker.end() for marker in _ANSWER_START.finditer(text)]
    if not starts:
        return example
    prompt = text[: starts[-1]]
    rest = text[starts[-1] :]
    example = example.without_caveat("text_only")
    if not rest.strip():
        return example
    if answer := _TURN_END.split(rest, maxsplit=1)[0].rstrip():
        example = replace(example, answer=Answer(answer), keys=replace(example.keys, reference="text"))
    return replace(example, request=replace(example.request, prompt=prompt)).read_since(ReadingVersion.THIRD)
