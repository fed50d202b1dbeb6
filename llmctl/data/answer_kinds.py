"""Tells whether answers are labels, numbers, JSON or free text."""

import json
from collections.abc import Sequence

from llmctl.data.conversations import Answer


def guess_kind(answers: Sequence[Answer]) -> tuple[str, str]:
    texts = [answer.text or "" for answer in answers]

    def is_json(text: str) -> bool:
        try:
            return isinstance(json.loads(text), dict | list | int | float)
        except ValueError:
            return False

    if texts and sum(map(is_json, texts)) >= 0.8 * len(texts):
        return "json", ""
    if texts and len(set(texts)) <= 0.75 * len(texts) and max(map(len, texts)) <= 64:
        return "label", ""
    return "text", ""
