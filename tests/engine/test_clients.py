"""What a server's clients share in one engine, and what that lets them learn of each other."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from llmctl.adapters.adapter import Adapter
from llmctl.core.errors import RequestError
from llmctl.core.request import BASE, Request, Sampling
from llmctl.engine.base import EngineInfo, ModelInfo
from llmctl.engine.local import LoadedModel, LocalEngine
from llmctl.engine.sequence import CACHE_BLOCK
from llmctl.planning.planner import make_plan
from llmctl.prompts.prompter import Prompter
from llmctl.settings import Settings
from support.folders import open_exact
from support.ledger import LedgerRunner, alone

SECRET = list(range(10, 90))
OWN = ModelInfo(Sampling(max_tokens=1))


@pytest.fixture(scope="module")
def spec(tiny_base):
    return make_plan(Settings(model=str(tiny_base))).models[BASE].prompt


@pytest.fixture
def opened(spec):
    @contextmanager
    def open_on(runner):
        info = EngineInfo(default="tiny", base_name="tiny")
        with LocalEngine(runner, info, LoadedModel("tiny", None, spec, OWN), Prompter, None) as engine:
            yield engine

    return open_on


def ask(prompt, tokens=1, **fields):
    sampling = Sampling(max_tokens=tokens, ignore_eos=True, temperature=0)
    return Request(prompt=prompt, sampling=sampling, from_client=True, logprobs=0, **fields)


def cached(stream):
    return stream.result().finish.usage.cached_tokens


def computed(runner):
    return sum(len(work.tokens) for step in runner.steps for work in step)


def guess(known):
    """A prompt of one length, whose first `known` tokens are right."""
    return SECRET[:known] + [5] * (90 - known)


@pytest.mark.parametrize("is_running", [False, True])
def test_neither_the_count_nor_the_work_shows_how_much_of_a_block_was_guessed(opened, is_running):
    def seen(known):
        runner = LedgerRunner()
        with opened(runner) as engine:
            if is_running:  # Both wait in the inbox until this step is over, so the guess can wait on the secret.
                streams = []
                runner.before_step = lambda _: streams or streams.extend(map(engine.submit, pair(known)))
                engine.submit(ask([3])).result()
                counts = [cached(stream) for stream in streams]
            else:
                counts = [cached(engine.submit(request)) for request in pair(known)]
            counts.append(cached(engine.submit(ask(SECRET))))  # A takeover of its cache would show here.
        return counts, [[len(work.tokens) for work in step] for step in runner.steps]

    def pair(known):
        return ask(SECRET), ask(guess(known))

    for start in range(0, len(SECRET), CACHE_BLOCK):
        wrong = seen(start)
        assert all(seen(start + right) == wrong for right in (1, 2, 8, 15))
    assert seen(48)[0][1] == 48


def test_a_salt_shares_only_with_the_same_salt(opened):
    with opened(runner := LedgerRunner()) as engine:
        counts = [cached(engine.submit(ask(SECRET, cache_salt=salt))) for salt in ("a", "b", None, "a", None)]
    assert counts == [0, 0, 0, 64, 64]
    assert computed(runner) == 3 * 80 + 2 * 16


def test_prompts_with_other_salts_do_not_wait_for_each_other(opened):
    with opened(runner := LedgerRunner(step_tokens=200)) as engine:
        streams = engine.submit_all([ask(SECRET, cache_salt=salt) for salt in "ab"])
        assert [*map(cached, streams)] == [0, 0]
    assert len(runner.steps) == 1


@pytest.mark.parametrize("salt", ["", 7, "x" * 1025])
def test_a_bad_salt_is_refused(salt):
    with pytest.raises(RequestError) as refusal:
        ask(SECRET, cache_salt=salt)
    assert (refusal.value.code, refusal.value.param) == ("invalid_value", "cache_salt")


def test_the_choices_of_one_request_still_compute_its_prompt_once(opened):
    with opened(runner := LedgerRunner()) as engine:
        assert cached(engine.submit(ask(SECRET[:79], choices=list("abcdef")))) == 0
    assert computed(runner) == 78 + 6 * 3  # The prompt's last token, the choice and its end.


class WholeOnly(LedgerRunner):
    """As transformers is with recurrent layers."""

    def reusable(self, seq, length):
        return length if length == len(self.held[seq][1]) else 0


def test_a_cache_that_cannot_be_cut_is_reused_by_the_next_turn_and_by_no_part_of_it(opened):
    history = SECRET + alone(None, SECRET, 6)
    with opened(runner := WholeOnly()) as engine:
        engine.submit(ask(SECRET, 6)).result()
        assert cached(engine.submit(ask([*history[:-2], 4, 4, 4]))) == 0
        before = computed(runner)
        assert cached(engine.submit(ask([*history, 4, 4]))) == 80
    assert computed(runner) - before == 3


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_a_clients_chat_reuses_whole_blocks_and_gets_the_same_bits(family, tiny_adapter, name):
    adapter = tiny_adapter if name == "llama" else family(name)[1]
    history = SECRET[:50]
    with open_exact(adapter, runner="fast") as engine:
        for turn in range(4):
            earlier_prompt = len(history) - 9
            history = [*history, *range(100 + turn, 121 + turn)]
            answer = engine.submit(ask(history, 9)).result()
            from_nothing = engine.submit(ask(history, 9, cache_salt=str(turn))).result()
            assert answer.scores == from_nothing.scores
            history += [score.id for score in answer.scores]
    reused = answer.finish.usage.cached_tokens
    assert reused % CACHE_BLOCK == 0 and reused > earlier_prompt - 3 * CACHE_BLOCK


def test_adapters_that_differ_only_in_how_rows_were_encoded_do_not_share_a_prompter(opened, spec):
    with opened(LedgerRunner()) as engine:
        models = []
        for name, whole_rows in (("a", False), ("b", True), ("c", True)):
            adapter = Adapter(name=name, path=Path(name), format="peft", config={}, tensors={}, digest=name)
            models.append(LoadedModel(name, adapter, replace(spec, whole_rows=whole_rows), OWN))
            engine.attach(models[-1])
    assert [model.prompter.spec.whole_rows for model in models] == [False, True, True]
    assert models[1].prompter is models[2].prompter
