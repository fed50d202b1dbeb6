"""Side by side, picks and blind votes."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import contents

pytestmark = pytest.mark.slow

GOES_ON = "the chat goes on from this"


@pytest.fixture
def voter(user):
    user.switch("Blind")
    return user


def answer_with(user, text, turn=-1):
    return user.turns.nth(turn).locator(".answer").filter(has=user.page.locator(".markdown", has_text=text)).first


def vote_for(user, text, turn=-1):
    user.button("This is best", answer_with(user, text, turn)).click()


def tally(user):
    """Returns each model's wins, ties and losses."""
    user.button("Votes").click()
    lines = [row.locator("th, td.right").all_inner_texts() for row in user.dialog.locator("tbody tr").all()]
    user.page.keyboard.press("Escape")
    return {name.removesuffix(" · tiny"): tuple(map(int, counts)) for name, *counts in lines}


def test_a_late_vote_changes_nothing_that_was_sent(voter):
    voter.send("one")
    voter.send("two")
    sent = contents(voter.sent()[-1])
    first_turn = voter.turns.first.locator(".answer")
    voter.button("This is best", first_turn.nth(1)).click()
    vote_for(voter, "mine")
    expect(first_turn.nth(0)).to_contain_text(GOES_ON)
    expect(first_turn.nth(1)).to_contain_text("your vote")
    assert [contents(body) for body in voter.shown_requests(voter.answers.first)] == [sent]
    assert [contents(row, "prompt") for row in voter.download_votes()] == [["one"], sent]
    (row,) = voter.download_chats()
    assert contents(row)[:-1] == sent
    assert [other["index"] for other in row["other_answers"]] == [1, 1, 3, 3]


def test_failed_stopped_and_identical_answers_lose_no_vote(voter):
    voter.send("break:other")
    expect(voter.button("This is best")).to_have_count(2)
    vote_for(voter, "mine")
    assert tally(voter) == {"mine": (1, 0, 0), "Base": (0, 0, 1)}

    voter.send("hold:other", wait=False)
    expect(voter.texts.filter(has_text="whole")).to_have_count(2)
    expect(voter.answers.and_(voter.page.locator('[aria-busy="true"]'))).to_have_count(1)
    voter.page.keyboard.press("Escape")
    vote_for(voter, "base")
    assert tally(voter) == {"mine": (1, 0, 1), "Base": (1, 0, 1)}

    voter.send("same:mine,other")
    vote_for(voter, "the same")
    assert tally(voter) == {"mine": (2, 0, 1), "other": (1, 0, 0), "Base": (1, 0, 2)}

    voter.send("same")
    vote_for(voter, "the same")
    assert tally(voter) == {"mine": (2, 1, 1), "other": (1, 1, 0), "Base": (1, 1, 2)}

    rows = voter.download_votes()
    pairs = [(contents(row, "chosen")[0].split()[0], contents(row, "rejected")[0].split()[0]) for row in rows]
    assert pairs == [("mine", "base"), ("base", "mine"), ("the", "base")]
    assert all(row.keys() == {"prompt", "chosen", "rejected"} for row in rows)


def test_a_prompt_is_one_row_and_a_vote_can_be_changed(voter):
    voter.send("one")
    vote_for(voter, "mine")
    vote_for(voter, "base")
    assert tally(voter) == {"Base": (1, 0, 0), "mine": (0, 0, 1), "other": (0, 0, 1)}
    voter.start(voter.button("Retry"))
    vote_for(voter, "other")
    (row,) = voter.download_votes()
    assert [contents(pair, "chosen")[0].split()[0] for pair in [row, *row["other_pairs"]]] == ["other"] * 2 + [
        "base"
    ] * 2
    voter.button("Take back the vote").click()
    voter.button("Earlier version").click()
    voter.button("No difference").click()
    assert tally(voter) == dict.fromkeys(["Base", "mine", "other"], (0, 1, 0))


def test_a_second_vote_on_the_same_texts_takes_the_place_of_the_first(voter):
    voter.send("named")
    vote_for(voter, "mine")
    voter.button("New chat").click()
    voter.send("named")
    vote_for(voter, "base")
    (row,) = voter.download_votes()
    pairs = [(*contents(pair, "chosen"), *contents(pair, "rejected")) for pair in [row, *row["other_pairs"]]]
    assert sorted(pairs) == [("base", "mine"), ("base", "other"), ("mine", "other")]


def test_blind_shuffles_hides_the_names_even_in_errors_and_keeps_two_models(voter):
    voter.switch("No history")
    places = set()
    while len(places) < 2:
        voter.send("same:mine,other")
        places.add(answer_with(voter, "base").locator("h2").inner_text())
        assert voter.turns.count() < 20
    voter.send("refuse:other fail:base same:mine")
    assert not re.search("mine|other|[Bb]ase|tokens|Request", "".join(voter.answers.all_inner_texts()))
    expect(voter.button("This is best", voter.turns.last)).to_have_count(0)
    voter.button("Show the names", voter.turns.last).click()
    expect(voter.turns.last).to_contain_text("The template of other refused")
    assert tally(voter) == {}
    voter.button("other").click()
    voter.button("mine").click()
    expect(voter.banner).to_contain_text("at least two models")
    expect(voter.page.locator('.chip[aria-pressed="true"]')).to_have_text(["mine", "Base · tiny"])


def test_the_chat_goes_on_from_an_answer_that_did_not_fail(user):
    user.switch("Side by side")
    user.send("fail:mine break:base")
    expect(user.answers.filter(has_text=GOES_ON).locator("h2")).to_contain_text("other")
    answer = user.texts.last.inner_text()
    user.send("next")
    assert contents(user.sent()[-1]) == ["fail:mine break:base", answer, "next"]
    expect(user.answers.filter(has_text=GOES_ON).locator("h2")).to_contain_text("mine")


def test_the_pick_is_offered_after_a_tie_and_with_no_history_and_is_remembered(voter):
    voter.switch("No history")
    voter.send("one")
    voter.button("No difference").click()
    expect(voter.button("Go on from this")).to_have_count(2)
    voter.switch("Blind")
    voter.button("Go on from this").first.click()
    picked = voter.answers.filter(has_text=GOES_ON).locator(".markdown").inner_text()
    voter.switch("No history")
    voter.switch("Side by side")
    voter.send("two")
    assert (voter.sent()[-1]["model"], contents(voter.sent()[-1])) == (picked.split()[0], ["one", picked, "two"])
