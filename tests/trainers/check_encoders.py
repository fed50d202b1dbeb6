"""Every one of a trainer's formats gives the ids that the installed trainer's own encoder gives."""

from itertools import takewhile

import pytest

from llmctl.core.request import Request
from llmctl.prompts import formats
from support import prompting
from support.trainers import CHATS, cases_of, differences, run_encoder, their_ids

LAST = [{"role": "user", "content": "Is that all?"}, {"role": "assistant", "content": "It is."}]


@pytest.fixture(params=["byte level", "sentencepiece"])
def tokenizer(request, smol, tmp_path, monkeypatch):
    monkeypatch.setattr(prompting, "SAMPLE", [*prompting.SAMPLE, "a a a"])  # swift needs "a" to be one token.
    return smol if request.param == "byte level" else prompting.write_sentencepiece(tmp_path)


@pytest.mark.parametrize("trainer", ["llamafactory", "swift"])
def test_each_format_gives_the_trainers_ids(trainer, tokenizer):
    cases = list(cases_of(trainer))
    encoded = {case: ids for case, ids in zip(cases, their_ids(trainer, tokenizer, cases), strict=True) if ids}
    assert len(encoded) > 0.95 * len(cases)
    assert differences(trainer, tokenizer, encoded) == []


def earlier_turns(trainer):
    """Yields chats that go on after each of the usual ones, and after an answer with a thought."""
    for name, thinking, title in cases_of(trainer):
        chat, thought = CHATS[title], formats.FORMATS[f"{trainer}:{name}"].thought
        if title != "question":
            yield name, thinking, chat | {"messages": [*chat["messages"], *LAST]}
        if title == "turns" and thought:
            question, answer, *rest = chat["messages"]
            answer = answer | {"content": thought.format(text="Hm.") + answer["content"]}
            yield name, thinking, {"messages": [question, answer, *rest, *LAST]}


@pytest.mark.parametrize("trainer", ["llamafactory", "swift"])
def test_a_runs_earlier_turns_have_the_ids_of_its_training_rows(trainer, tokenizer):
    cases = list(earlier_turns(trainer))
    rows = run_encoder(trainer, tokenizer, cases, "rows")
    assert sum(map(bool, rows)) > 0.95 * len(cases)
    prompters, different = {}, []
    for (name, thinking, chat), row in zip(cases, rows, strict=True):
        if name not in prompters:
            prompters[name] = prompting.make_prompter(tokenizer, prompting.record_of(trainer=trainer, template=name))
        prompter = prompters[name]
        ours = prompter.render(Request(messages=chat["messages"][:-1], tools=chat.get("tools"), thinking=thinking)).ids
        pairs = zip(ours, row or ours, strict=False)
        shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        if LAST[0]["content"][:-1] not in prompter.decode(shared):
            different.append((name, thinking, prompter.decode(ours), prompter.decode(row)))
    assert different == []
