"""The scheduler and the prefix cache, with no model."""

from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl.engine.scheduler import Scheduler
from llmctl.engine.sequence import Sequence
from llmctl.runners.base import Work
from support.ledger import LedgerRunner, alone


def drive(runner, arrivals):
    """Runs (step of arrival, adapter, prompt, tokens wanted) to the end, and returns the sequences."""
    scheduler = Scheduler(runner)
    wanted = {Sequence(list(prompt), adapter): (arrival, count) for arrival, adapter, prompt, count in arrivals}
    for now in range(100_000):
        for seq in [seq for seq, (arrival, _) in wanted.items() if arrival == now]:
            scheduler.add(seq)
        step = scheduler.schedule()
        assert step or not (scheduler.running or scheduler.waiting)
        if not step and all(arrival <= now for arrival, _ in wanted.values()):
            break
        works = [Work(s.id, s.tokens[s.computed : s.computed + n], s.adapter, draw=n == s.pending) for s, n in step]
        for (seq, count), outcome in zip(step, runner.step(works) if works else [], strict=True):
            seq.computed += count
            if outcome.token is not None:
                seq.tokens.append(outcome.token)
                if len(seq.tokens) == seq.prompt_length + wanted[seq][1]:
                    scheduler.remove(seq)
    assert scheduler.cache.tokens == sum(len(tokens) for _, tokens in runner.held.values())
    scheduler.cache.shrink(0)
    assert not runner.held
    return list(wanted)


prompts = st.builds(
    lambda shared, own: [7] * shared + own, st.integers(0, 40), st.lists(st.integers(3, 5), min_size=1, max_size=20)
)
arrivals = st.lists(
    st.tuples(st.integers(0, 30), st.sampled_from([None, "a", "b"]), prompts, st.integers(1, 40)), max_size=12
)
runners = st.builds(
    LedgerRunner,
    st.just(100),
    st.integers(100, 400),
    st.integers(1, 6),
    st.integers(6, 50),
    st.booleans(),
    st.booleans(),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(runners, arrivals)
def test_every_answer_is_what_it_would_be_alone_and_within_every_budget(runner, arrivals):
    for seq, (_, adapter, prompt, count) in zip(drive(runner, arrivals), arrivals, strict=True):
        assert seq.tokens == prompt + alone(adapter, prompt, count)


def computed(runner):
    return sum(len(work.tokens) for step in runner.steps for work in step)


def test_a_shared_prefix_is_computed_once():
    runner = LedgerRunner(max_batch=8, step_tokens=32)
    drive(runner, [(0, "a", [7] * 100 + [n, n], 1) for n in range(10, 30)])
    assert computed(runner) == 100 + 20 * 2


def test_a_prefix_is_not_shared_between_adapters():
    assert [
        seq.reused for seq in drive(LedgerRunner(), [(n * 20, name, [7] * 50, 1) for n, name in enumerate("aba")])
    ] == [0, 0, 49]


def test_a_later_turn_computes_only_what_is_new():
    first = [7] * 60
    second = first + alone(None, first, 10) + [8] * 5
    runner = LedgerRunner()
    drive(runner, [(0, None, first, 10), (50, None, second, 1)])
    assert computed(runner) == len(second)


def test_a_long_prompt_does_not_hold_up_an_answer_in_progress():
    runner = LedgerRunner(step_tokens=16)
    talker, _ = drive(runner, [(0, None, [3], 30), (2, None, [9] * 150, 1)])
    assert len(runner.steps) == 30 and all(step[0].seq == talker.id for step in runner.steps)


def test_groups_that_cannot_mix_take_turns():
    runner = LedgerRunner(mixes=False)
    drive(runner, [(0, "a", [3], 5), (0, "b", [4], 5), (0, "a", [5], 5)])
    assert [[work.adapter for work in step] for step in runner.steps] == [["a", "a"], ["b"]] * 5


def test_a_short_prompt_is_answered_in_its_first_step_beside_a_long_one():
    runner = LedgerRunner(step_tokens=16)
    _, short = drive(runner, [(0, None, [9] * 190, 1), (2, None, [3] * 10, 1)])
    assert [work.draw for work in runner.steps[2] if work.seq == short.id] == [True]


def test_short_prompts_do_not_starve_a_long_one():
    runner = LedgerRunner(step_tokens=16, max_batch=8)
    long, *_ = drive(runner, [(0, None, [9] * 100, 1), *((n // 2, None, [10 + n] * 12, 1) for n in range(200))])
    assert sum(any(work.seq == long.id for work in step) for step in runner.steps[:30]) in range(20, 26)
