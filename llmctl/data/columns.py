"""The names under which trainers keep prompts, answers and settings. Earlier names win."""

import re
from dataclasses import fields

from llmctl.request import Sampling

CONVERSATION = ("messages", "conversations", "conversation")
QUESTION = ("instruction", "prompt", "query", "question", "problem", "input", "问题", "指令")
PROMPT = (*CONVERSATION, "turns", *QUESTION, "text")
REFERENCE = (
    *("completion", "output", "response", "answer", "target", "solution", "chosen", "reference"),
    *("answers", "targets", "label", "答案", "回答"),
)
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
SAMPLING = {field.name: field.name for field in fields(Sampling)}
SAMPLING |= {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens"}
KNOWN = {*PROMPT, *REFERENCE, *SAMPLING, "system", "history", "context", "tools", "rejected", "adapter", "model"}


def plain(name: str) -> str:
    """A name without regard to case and spacing: " Max Tokens" is max_tokens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
