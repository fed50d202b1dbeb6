"""Whether two answers part at a near tie."""

import pytest

from llmctl.core.events import Finish, Generation, TokenScore, Usage
from llmctl.data.conversations import Answer
from llmctl.evaluate.against.ties import find_parting, is_same
from llmctl.evaluate.answers import Prediction

END = "<|im_end|>"


def token(text, **rivals):
    """Returns a token, with rivals given as near= or far=."""
    taken = TokenScore(0, text.encode(), -0.7)
    others = [TokenScore(1, piece.encode(), -0.9 if how == "near" else -3) for how, piece in rivals.items()]
    return TokenScore(0, taken.piece, taken.logprob, (taken, *others))


def answer(text, cut_off=False):
    return Prediction(None, Answer(text), cut_off=cut_off)


@pytest.mark.parametrize(
    ("tokens", "theirs", "is_near_tie"),
    [
        ([token("card"), token("_lost", near="_stolen")], "card_stolen", True),
        ([token("card"), token("_lost", far="_stolen")], "card_stolen", False),
        ([token("card"), token("_lost", near="_found")], "card_stolen", False),
        ([token("card", near="c"), token("_lost")], "card_stolen", False),
        ([token("card", near="cards"), token("_lost")], "cards", True),
        ([token(" yes", near=" no")], "no", True),
        ([token("卡"), token("丢", near="坏")], "卡坏了", True),
        ([token("card"), token("_lost", near=END)], "card", True),
        ([token("card"), token("_lost", far=END)], "card", False),
        ([token("card"), token(END, near="_lost")], "card_lost", True),
        ([token("card"), token(END)], "card_lost", False),
    ],
)
def test_a_near_tie_needs_a_close_rival_that_leads_to_the_deployed_text(tokens, theirs, is_near_tie):
    text = b"".join(each.piece for each in tokens).decode().removesuffix(END)
    generation = Generation("run", "", text, None, [], Finish("stop", Usage()), tokens, [])
    parting = find_parting(generation, answer(theirs), is_shortened=False)
    assert (parting.is_same, parting.is_near_tie) == (False, is_near_tie)


def test_an_answer_that_runs_on_is_not_the_same():
    assert is_same(answer(" card\n"), answer("card"))
    assert is_same(answer("one tw", cut_off=True), answer("one two\ufffd", cut_off=True))
    assert not is_same(answer("card"), answer("card card card", cut_off=True))
    assert not is_same(answer("", cut_off=True), answer("card", cut_off=True))
