"""The parts of the drafter, with no model."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from llmctl.engine.drafts.corpus import END, LONGEST, Corpus
from llmctl.engine.drafts.costs import StepCosts
from llmctl.engine.drafts.drafter import _best_drafts
from llmctl.engine.drafts.guesser import DraftHistory, Guess, Guesser

texts = st.lists(st.lists(st.integers(0, 3), max_size=60), max_size=12)


@given(texts, st.lists(st.integers(0, 3), min_size=1, max_size=20), st.integers(20, 200))
def test_a_match_is_something_that_was_written_and_the_corpus_keeps_to_its_limit(texts, context, limit):
    corpus, written = Corpus(limit), []
    for text in texts:
        corpus.extend([*text, END])
        written += [*text, END]
        assert len(corpus._tokens) <= limit + LONGEST + 1
    kept = written[len(written) - len(corpus) :]
    followed = any(kept[n] == context[-1] and kept[n + 1] != END for n in range(len(kept) - 1))
    match = corpus.match(context)
    assert bool(match) == followed
    if match:
        gram = [*context[-match.length :], match.token]
        assert any(kept[n : n + len(gram)] == gram for n in range(len(kept)))


def test_a_long_match_outvotes_several_short_ones():
    assert Corpus(100, [1, 2, 3, 4, 5, 4, 6, 4, 6, 4, 6]).match([1, 2, 3, 4]).token == 5


def test_guesses_fade_when_they_keep_failing():
    memory, lengths = DraftHistory(), []
    for n in range(60):  # Each prompt invites a copy, and each answer goes another way.
        tokens = [*range(20), *range(5)]
        guesser = Guesser(memory, tokens, ())
        lengths.append(len(guesser.guess(15, 0.3, [])))
        tokens.append(100 + n)
        guesser.finish()
    assert lengths[0] > 2 and lengths[-1] == 0


def test_step_costs_are_learnt_through_noise_and_drift():
    random = np.random.default_rng(0)
    for slope in (0.03, 0.4):
        costs = StepCosts(32)
        for step in range(600):
            tokens, speed = int(random.integers(1, 9)), 1 + step / 300
            costs.observe(1, tokens, speed * (1 + slope * (tokens - 1)) * random.lognormal(0, 0.08))
        assert np.allclose(costs.relative_costs(1, 7), 1 + slope * np.arange(1, 8), rtol=0.12)


def test_drafts_shorten_as_tokens_cost_more():
    guesses = {"a": [Guess(n, 0.8 ** (n + 1), []) for n in range(10)]}
    lengths = [len(_best_drafts(guesses, 1, 1 + slope * np.arange(1, 11)).get("a", ())) for slope in (0.01, 0.3, 0.9)]
    assert lengths == [10, 3, 0]
