"""Compares two greedy answers, and tells whether they part at a near tie that rounding may flip."""

import re
from dataclasses import dataclass

from llmctl.core.events import Generation, TokenScore
from llmctl.core.sequences import shared_length
from llmctl.evaluate.answers import Prediction, to_prediction

NEAR_TIE_NATS = 0.5  # The two tokens' probabilities are within a factor of 1.65.
_END_OF_TURN = re.compile(rb"\s*(<[^<>]+>)?")
_HALF_CHARACTER = "\ufffd"


def is_same(ours: Prediction, theirs: Prediction) -> bool:
    """Returns whether two answers are the same, but for the space around them and where a token limit cut both off."""
    our_text = trimmed(ours.text)
    their_text = trimmed(theirs.text)
    if ours.answer.calls or theirs.answer.calls:  # The order of the arguments does not matter.
        return ours.answer.calls == theirs.answer.calls and trimmed(ours.answer.text) == trimmed(theirs.answer.text)
    if ours.cut_off and theirs.cut_off and our_text and their_text:
        return our_text.startswith(their_text) or their_text.startswith(our_text)
    return our_text == their_text


def trimmed(text: str | None) -> str:
    """Returns an answer without the space around it, or the half character at which it may have been cut off."""
    return (text or "").rstrip(_HALF_CHARACTER).strip()


def shared_bytes(ours: Prediction, theirs: Prediction) -> int:
    """Returns how many bytes at the start of two answers are the same."""
    return shared_length(_encoded(ours.text), _encoded(theirs.text))


def _encoded(text: str | None) -> bytes:
    return trimmed(text).encode(errors="replace")


@dataclass(frozen=True)
class Parting:
    """How a local answer relates to the deployed one."""

    is_same: bool  # As far as the local answer was generated.
    is_near_tie: bool = False
    shared_bytes: int = 0


def find_parting(generation: Generation, theirs: Prediction, is_shortened: bool) -> Parting:
    """Finds where a local answer, with its tokens' likeliest alternatives, parts from the deployed one.

    `is_shortened` says that the local answer had a lower token limit than the deployed one.
    """
    ours = to_prediction(None, generation)
    our_part = _encoded(ours.text)
    their_part = _encoded(theirs.text)
    is_start_of_theirs = is_shortened and ours.cut_off and bool(our_part) and their_part.startswith(our_part)
    if is_start_of_theirs or is_same(ours, theirs):
        return Parting(is_same=True)
    written = b"".join(score.piece for score in generation.scores)
    start = written.rfind(our_part)
    if ours.reasoning and theirs.reasoning and _encoded(ours.reasoning) != _encoded(theirs.reasoning):
        our_part = _encoded(ours.reasoning)
        their_part = _encoded(theirs.reasoning)
        start = written.find(our_part)
    elif not ours.reasoning:
        start = written.find(our_part)
    if start < 0:  # The text is not as it was written, as with a tool call or half a character.
        start = len(written) - len(written.lstrip())
        our_part = written[start:]
    place = start + shared_length(our_part, their_part)
    is_near_tie = _has_close_rival(generation.scores, written[:start] + their_part, place)
    return Parting(is_same=False, is_near_tie=is_near_tie, shared_bytes=shared_bytes(ours, theirs))


def _has_close_rival(scores: list[TokenScore], theirs: bytes, place: int) -> bool:
    """Returns whether a token that leads to the deployed text was nearly as likely as the one that was taken.

    The two texts differ from the byte at `place`. The deployed copy may have taken a longer token a little earlier.
    """
    start = 0
    for score in scores:
        end = start + len(score.piece)
        holds_place = end > place or score is scores[-1]
        for rival in score.top:
            is_close = abs((score.logprob or 0) - (rival.logprob or 0)) <= NEAR_TIE_NATS
            reaches_place = holds_place or start + len(rival.piece) > place
            if rival.id != score.id and is_close and reaches_place and _continues(rival.piece, theirs, start):
                return True
        if holds_place:
            break
        start = end
    return False


def _continues(piece: bytes, text: bytes, start: int) -> bool:
    """Returns whether a token can come at this place of a text, which has lost the space around it."""
    rest = text[start:]
    if not rest:
        return bool(_END_OF_TURN.fullmatch(piece))
    if not text[:start].strip():
        piece = piece.lstrip()
        rest = rest.lstrip()
    return bool(piece) and rest.startswith(piece)
