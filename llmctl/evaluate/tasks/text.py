"""How near an answer is to its reference, from 0 to 1, in any script."""

import re
import unicodedata
from functools import cache
from typing import Any

from llmctl.evaluate.tasks.base import without_thought

# Scripts without spaces: Thai, Lao, Burmese, Khmer, kana and Han.
_UNSPACED = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af])")


def measure(answer: str, reference: str) -> dict[str, float]:
    """An answer comes without its reasoning, so the reference's is left out too."""
    answer, reference = _plain(answer), _plain(without_thought(reference))
    if answer == reference:  # Also when there is no word to count, as in an emoji.
        return {"exact_match": 1.0, "rouge_l": 1.0, "chrf": 1.0}
    rouge, chrf = _scorers()
    return {
        "exact_match": 0.0,
        "rouge_l": float(rouge.score(reference, answer)["rougeL"].fmeasure),
        "chrf": chrf.sentence_score(answer, [reference]).score / 100,
    }


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


class _Words:
    """rouge-score's own tokenizer keeps only a-z and digits, so that any Chinese would score zero."""

    def tokenize(self, text: str) -> list[str]:
        text = unicodedata.normalize("NFKC", text).casefold()
        letters = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in text)
        return _UNSPACED.sub(r" \1 ", letters).split()


@cache
def _scorers() -> tuple[Any, Any]:
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu.metrics import CHRF

    return RougeScorer(["rougeL"], tokenizer=_Words()), CHRF()
