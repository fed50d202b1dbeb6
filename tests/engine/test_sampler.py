"""The sampler against transformers' logits processors, with numpy, with the kernel and as on a GPU."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from llmctl.core.request import Sampling
from llmctl.runners import device_sampler, logit_row, sampler
from llmctl.runners.base import Draw, Work
from llmctl.runners.device_sampler import DeviceSampler
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.cpu import runner as cpu_runner
from llmctl.runners.sampler import NOT_FINITE, NOTHING_ALLOWED, conclude, draw_from

LOGITS = np.random.default_rng(0).standard_normal(700, np.float32) * 3


def on_device(works, logits):
    step = DeviceSampler()
    step.add([replace(work, seq=n) for n, work in enumerate(works)], lambda rows: torch.from_numpy(logits(rows)))
    return list(step.outcomes().values())


def with_kernel(works, logits):
    return conclude(
        works, logits, partial(cpu_runner.block_masses, _kernels.processor(cpu_runner.instruction_set(), 2))
    )


@pytest.fixture(params=[conclude, with_kernel, on_device])
def run(request):
    def run(works, logits=LOGITS):
        table = np.broadcast_to(logits, (len(works), logits.shape[-1]))
        return request.param(works, lambda rows: table[[i for i, _ in rows]])

    return run


def work(seed=0, history=(), prompt_length=0, allowed=None, top=None, **sampling):
    draw = Draw(Sampling(**sampling), np.random.default_rng(seed), history, prompt_length, allowed)
    return Work(0, [0], draw=draw, top=top)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.5},
        {"temperature": 2.0, "top_p": 0.3},
        {"temperature": 3.0, "top_k": 7},
        {"temperature": 1.0, "min_p": 0.05},
        {"temperature": 2.5, "top_k": 40, "top_p": 0.7, "min_p": 0.2},
        {"temperature": 1.0, "top_p": 0.0},
    ],
    ids=str,
)
def test_draws_follow_the_reference_distribution(run, settings):
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    scores = torch.from_numpy(LOGITS)[None]
    for name in [name for name in warpers if name in settings]:
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(settings[name])(None, scores)
    wanted, count = scores.softmax(-1)[0].numpy(), 6000

    drawn = np.bincount([outcome.token for outcome in run([work(n, **settings) for n in range(count)])], minlength=700)

    assert not drawn[wanted == 0].any()
    assert np.all(np.abs(drawn - count * wanted) <= 4.5 * np.sqrt(count * wanted) + 2)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"top_k": 20}], ids=str)
def test_two_models_that_nearly_agree_nearly_always_draw_the_same_token(settings):
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((200, 20_000), np.float32)
    rival = logits + 0.1 * random.standard_normal(logits.shape, np.float32)

    def tokens(table):
        works = [work(n, temperature=1, **settings) for n in range(200)]
        return np.array([outcome.token for outcome in conclude(works, lambda rows: table[[i for i, _ in rows]])])

    assert (tokens(logits) == tokens(rival)).mean() > 0.82


def test_a_seeded_draw_does_not_depend_on_its_neighbours(run):
    def works():
        return [
            work(n, temperature=n % 3, top_p=[0.2, 1][n % 2], top_k=n % 5 * 20, min_p=n % 7 / 50) for n in range(70)
        ]

    assert [outcome.token for outcome in run(works())] == [run([alone])[0].token for alone in works()]


@pytest.mark.parametrize("size", [70_001, 1 << 18])
def test_top_k_draws_what_banning_the_other_tokens_does(size):
    logits = np.random.default_rng(size).standard_normal((12, size), np.float32)
    logits[:4, -3:] = 5  # A tie, in a last block that may be short.

    def tokens(array, top_ks):
        works = [work(n, temperature=0.8, top_k=k, top_p=[1, 0.5][n % 2]) for n, k in enumerate(top_ks)]
        return [outcome.token for outcome in conclude(works, lambda rows: array)]

    top_ks = [2, 20, 0] * 4
    cut_by_hand = logits.copy()
    for row, k in zip(cut_by_hand, top_ks, strict=True):
        if k:
            row[row < np.sort(row)[-k]] = -np.inf
    assert tokens(logits, top_ks) == tokens(cut_by_hand, [0] * 12)


@pytest.mark.parametrize("size", [1, 15, 256, 257, 50_001])
def test_every_instruction_set_sums_the_weights_as_numpy_does(size):
    logits = 3 * np.random.default_rng(size).standard_normal(size, np.float32)
    logits[1::7] = -np.inf
    for temperature, floor in ((1, -np.inf), (0.7, float(logits[0])), (1.5, 8)):
        arguments = (logits, float(logits.max()), temperature, floor)
        processors = [_kernels.processor(name, 2) for name in _kernels.instruction_sets()]
        first, *others = (cpu_runner.block_masses(processor, *arguments) for processor in processors)
        np.testing.assert_allclose(first, logit_row.block_masses(*arguments), rtol=1e-5, atol=0)
        assert all(np.array_equal(first, other) for other in others)


def test_penalties_and_biases(run):
    logits = np.float32([4, 3.5, 3, -1, -1.2])

    def best(**settings):
        return run([work(temperature=0, history=[0, 1, 1, 3], **settings)], logits)[0].token

    assert best() == 0
    assert best(repetition_penalty=1.3) == 0  # Once for each token, however often it was seen.
    assert best(repetition_penalty=1.4) == 2
    assert best(repetition_penalty=1.4, allowed=np.array([0, 0, 0, 1, 1], bool)) == 4
    assert best(presence_penalty=2, prompt_length=1) == 0  # The prompt does not count.
    assert best(frequency_penalty=-0.3, prompt_length=1) == 1
    assert best(presence_penalty=-0.3, prompt_length=1) == 0
    assert best(logit_bias={3: 5.5}) == 3
    assert best(allowed=np.array([0, 0, 1], bool), logit_bias={4: 100}) == 2


def test_scores_are_those_before_any_setting(run):
    wanted = torch.from_numpy(LOGITS).log_softmax(-1)
    scoring = Work(0, [0], targets=[9], top=20)
    biased, greedy, scored = run(
        [work(temperature=0.1, logit_bias={5: 100}, top=3), work(temperature=0, top=1), scoring]
    )
    assert (biased.token, biased.score.logprob) == (5, pytest.approx(wanted[5].item(), abs=1e-5))
    assert [token for token, _ in biased.score.top] == wanted.topk(3).indices.tolist()
    assert greedy.score.top == ((greedy.token, greedy.score.logprob),)
    assert scored.target_scores[0].logprob == pytest.approx(wanted[9].item(), abs=1e-5)
    assert [value for _, value in scored.target_scores[0].top] == pytest.approx(
        wanted.topk(20).values.tolist(), abs=1e-5
    )


def test_a_bad_row_fails_alone(run):
    logits = np.stack([LOGITS] * 4)
    logits[0, 3], logits[1, 3] = np.nan, np.inf
    works = [
        work(temperature=1),
        work(temperature=0),
        work(temperature=1, allowed=np.zeros(700, bool)),
        work(temperature=0),
    ]
    outcomes = run(works, logits)
    assert [outcome.error for outcome in outcomes] == [NOT_FINITE, NOT_FINITE, NOTHING_ALLOWED, None]
    assert outcomes[3].token == LOGITS.argmax()


def test_an_overflow_on_a_card_without_bf16_does_not_advise_it(monkeypatch):
    monkeypatch.setattr(device_sampler, "lacks_bf16", lambda device: True)
    works = [work(temperature=1), Work(0, [0], targets=[9])]
    for outcome in on_device(works, lambda rows: np.full((len(rows), 700), np.nan, np.float32)):
        assert outcome.error == sampler.NOT_FINITE_WITHOUT_BF16 and "--dtype bf16" not in outcome.error


def test_the_logits_after_a_draft_can_be_drawn_from(run):
    (outcome,) = run([replace(work(temperature=0), tokens=[0, 1, 2], drafted=2)])
    later = [draw_from(logits, work(temperature=0).draw, None).token for logits in outcome.after_drafted]
    assert [outcome.token, *later] == [LOGITS.argmax()] * 3
