"""How near an answer is to its reference, from 0 to 1, in any script."""

import re
import unicodedata
from collections import defaultdict
from functools import cache
from typing import Any

from llmctl.data.answer_kinds import without_thought

# Scripts without spaces: Thai, Lao, Burmese, Khmer, kana and Han.
_UNSPACED = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af])")


def measure(answer: str, reference: str) -> dict[str, float]:
    """Returns the exact match, ROUGE-L and chrF of an answer. The reference's reasoning is left out."""
    answer = _normalise(answer)
    reference = _normalise(without_thought(reference))
    if answer == reference:  # Also when there is no word to count, as in an emoji.
        return {"exact_match": 1.0, "rouge_l": 1.0, "chrf": 1.0}
    return {
        "exact_match": 0.0,
        "rouge_l": _rouge_l(words_of(answer), words_of(reference)),
        "chrf": _chrf().sentence_score(answer, [reference]).score / 100,
    }


def words_of(text: str) -> list[str]:
    """Splits a text into words, or into characters where its script has no spaces."""
    text = unicodedata.normalize("NFKC", text).casefold()
    letters = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in text)
    return _UNSPACED.sub(r" \1 ", letters).split()


def _normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _rouge_l(answer: list[str], reference: list[str]) -> float:
    """Returns the F-measure of the longest common subsequence."""
    common = _common_length(*sorted([answer, reference], key=len))
    return 2 * common / (len(answer) + len(reference)) if common else 0.0


def _common_length(shorter: list[str], longer: list[str]) -> int:
    """Returns the length of the longest common subsequence, by the bit-parallel method.

    The usual table takes seconds for a few thousand words. Here one integer is a whole row of it: a bit is 0 where
    the row steps up by one.
    """
    places: dict[str, int] = defaultdict(int)
    for place, word in enumerate(shorter):
        places[word] |= 1 << place
    all_ones = (1 << len(shorter)) - 1
    row = all_ones
    for word in longer:
        matches = row & places.get(word, 0)
        row = ((row + matches) | (row - matches)) & all_ones
    return len(shorter) - row.bit_count()


@cache
def _chrf() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()
