"""The figures of compare, held to values worked out elsewhere."""

import random
from types import SimpleNamespace

import pytest

from llmctl.evaluate.noise import Average
from llmctl.evaluate.tasks.text import measure, words_of


@pytest.mark.parametrize(
    ("answer", "reference", "rouge_l"),
    [
        ("The cat sat.", "the cat, sat down", 2 * 3 / (3 + 4)),
        ("天空是蓝色的。", "天是蓝的", 2 * 4 / (6 + 4)),
        ("用Python写", "用 python 写", 1),
        ("Привет, мир", "привет", 2 / 3),
        ("猫", "狗", 0),
        ("", "a", 0),
    ],
)
def test_rouge_l_counts_words_or_chinese_characters(answer, reference, rouge_l):
    assert measure(answer, reference)["rouge_l"] == pytest.approx(rouge_l)


def test_rouge_l_is_rouge_scores():
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=words_of))
    chance = random.Random(0)
    pieces = [*"天空是蓝色的。", " cat ", " sat "]
    for _ in range(100):
        answer, reference = ("".join(chance.choices(pieces, k=chance.randint(1, 150))) for _ in range(2))
        expected = scorer.score(reference, answer)["rougeL"].fmeasure
        assert measure(answer, reference)["rouge_l"] == pytest.approx(expected, abs=1e-12)


def test_rouge_l_of_a_very_long_answer():
    """A table of answer by reference would have 300 million cells."""
    assert measure("天空" * 7_500, "天空是蓝" * 5_000)["rouge_l"] == pytest.approx(2 * 10_000 / 35_000)


def test_chrf_is_sacrebleus():
    from sacrebleu import sentence_chrf

    assert measure("天空是蓝色的", "天是蓝的")["chrf"] == sentence_chrf("天空是蓝色的", ["天是蓝的"]).score / 100 > 0


def test_exact_match_ignores_spacing_and_reasoning_but_not_case():
    assert measure("a  b\n", "<think>hm</think>\na b") == {"exact_match": 1, "rouge_l": 1, "chrf": 1}
    assert measure("A", "a")["exact_match"] == 0


def test_the_margin_is_students():
    """His own data on sleep, whose paired 95% interval is 1.58 ± 0.88."""
    first = Average.unweighted([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
    second = Average.unweighted([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
    assert first.margin(second) == pytest.approx(0.88, abs=0.005) and not first.within_noise(second)
    assert Average.unweighted([0]).within_noise(Average.unweighted([9]))


def test_equal_models_are_told_apart_one_time_in_twenty():
    chance = random.Random(0)

    def differ():
        weights = [chance.randint(5, 50) for _ in range(30)]
        first, second = (Average([chance.gauss(2, 1) for _ in weights], weights) for _ in range(2))
        return not first.within_noise(second)

    assert 0.03 < sum(differ() for _ in range(1000)) / 1000 < 0.08


def test_copies_of_a_row_add_no_evidence():
    ours, theirs = [2.0, 1.1, 3.5, 0.7, 1.9], [1.2, 1.3, 2.1, 0.9, 1.0]
    prompts = list("abcde") * 4
    copied = Average.unweighted(ours * 4, prompts).margin(Average.unweighted(theirs * 4, prompts))
    assert copied == pytest.approx(Average.unweighted(ours).margin(Average.unweighted(theirs)))
    assert Average.unweighted([1] * 20, prompts).within_noise(Average.unweighted([0] * 20, prompts))
    assert not Average.unweighted([1] * 20).within_noise(Average.unweighted([0] * 20))


def test_equal_models_are_told_apart_one_time_in_twenty_when_rows_share_prompts():
    chance = random.Random(0)

    def differ():
        prompts = [str(prompt) for prompt in range(20) for _ in range(chance.randint(1, 4))]

        def model():
            skill = {prompt: chance.gauss(2, 1) for prompt in prompts}
            return Average.unweighted([chance.gauss(skill[prompt], 0.2) for prompt in prompts], prompts)

        return not model().within_noise(model())

    assert 0.03 < sum(differ() for _ in range(600)) / 600 < 0.09
