"""Reads [tokenizer folder, [[name, thinking, chat], ...]], and prints ms-swift's ids for each prompt and answer.

With the argument `rows`, it prints the ids of each whole chat as supervised training encodes it.
"""

import json
import sys
from types import SimpleNamespace

from swift.template import TEMPLATE_MAPPING, StdTemplateInputs, Template
from transformers import AutoTokenizer


def ids(tokenizer, name, thinking, chat, mode):
    """As for text alone, which needs neither the family's weights nor its image processor."""
    meta = TEMPLATE_MAPPING[name]
    masks_thought = meta.is_thinking and meta.non_thinking_prefix  # As `swift sft` sets it.
    loss_scale = "default+ignore_empty_think" if masks_thought else "default"
    template = meta.template_cls(None, meta, enable_thinking=thinking, loss_scale=loss_scale)
    template.processor, template.config = tokenizer, SimpleNamespace(is_encoder_decoder=False)
    template.model_meta, template.reasoning_effort = SimpleNamespace(is_multimodal=False), "max"
    template.template_meta.init(tokenizer)
    template.set_mode(mode)
    inputs = StdTemplateInputs.from_dict(chat)
    template._preprocess_tools(inputs)
    return Template._encode(template, inputs)["input_ids"]


def encode(tokenizer, name, thinking, chat):
    question = chat | {"messages": chat["messages"][:-1]}
    is_raw = name == "dummy"  # It is trained as raw text, though `swift infer` then uses the tokenizer's template.
    if is_raw and len(question["messages"]) > 1:
        return None
    if "rows" in sys.argv:
        return ids(tokenizer, name, thinking, chat, "train")
    prompt = ids(tokenizer, name, thinking, question, "train" if is_raw else "transformers")
    row = ids(tokenizer, name, thinking, chat, "train")
    return prompt, row[len(prompt) :] if row[: len(prompt)] == prompt else None


folder, cases = json.load(sys.stdin)
tokenizer = AutoTokenizer.from_pretrained(folder)
print("\n" + json.dumps([encode(tokenizer, *case) for case in cases]))
