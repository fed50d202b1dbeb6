"""Marks the answers of a batch that a person should check, for --min-confidence."""

from llmctl.core.request import Json


def needs_review(confidence: float | None, min_confidence: float) -> bool:
    """Returns whether an answer is below the threshold. An answer whose confidence is not known needs review too."""
    return confidence is None or confidence < min_confidence


def mark_for_review(answers: list[Json], min_confidence: float | None) -> bool:
    """Sets each answer's `needs_review`, or removes it if there is no threshold. Returns whether any has changed."""
    marks_before = [answer.get("needs_review") for answer in answers]
    for answer in answers:
        if min_confidence is None:
            answer.pop("needs_review", None)
        else:
            answer["needs_review"] = needs_review(answer.get("confidence"), min_confidence)
    return marks_before != [answer.get("needs_review") for answer in answers]
