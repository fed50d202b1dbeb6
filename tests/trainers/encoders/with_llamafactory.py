"""Reads [tokenizer folder, [[name, thinking, chat], ...]], and prints LLaMA-Factory's prompt and answer ids.

With the argument `rows`, it prints the ids of each whole chat as supervised training encodes it.
"""

import json
import sys
from dataclasses import replace

from llamafactory.data.converter import OpenAIDatasetConverter
from llamafactory.data.parser import DatasetAttr
from llamafactory.data.template import TEMPLATES
from llamafactory.hparams import DataArguments
from transformers import AutoTokenizer

TAGS = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
LAYOUT = DatasetAttr("file", "chats", "openai", messages="messages", tools="tools", observation_tag="tool", **TAGS)


def encode(tokenizer, name, thinking, chat):
    template = replace(TEMPLATES[name], enable_thinking=thinking is not False)
    row = OpenAIDatasetConverter(LAYOUT, DataArguments())(chat | {"tools": json.dumps(chat.get("tools", []))})
    tools = json.dumps(chat["tools"]) if "tools" in chat else ""
    # The converter adds words about tools to the system text, for some rows; the format is what is compared here.
    system = next((message["content"] for message in chat["messages"] if message["role"] == "system"), "")
    try:
        if "rows" in sys.argv:
            pairs = template.encode_multiturn(tokenizer, row["_prompt"] + row["_response"], system, tools)
            return [token for pair in pairs for part in pair for token in part]
        prompt, answer = template.encode_oneturn(tokenizer, row["_prompt"] + row["_response"], system, tools)
    except ValueError:  # GLM-4 takes no parallel calls.
        return None
    return prompt, answer + [tokenizer.eos_token_id] * template.efficient_eos


folder, cases = json.load(sys.stdin)
tokenizer = AutoTokenizer.from_pretrained(folder)
print("\n" + json.dumps([encode(tokenizer, *case) for case in cases]))
