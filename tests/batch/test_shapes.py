"""Each trainer's rows give the right prompt, and their answers stay out of it."""

import json

import pytest

from llmctl.data.examples import example_of
from llmctl.errors import RequestError
from llmctl.prompts.messages import read_messages
from llmctl.request import Sampling


def said(role, content):
    return {"role": role, "content": content}


PARTS = [{"type": "text", "text": "Translate this"}, {"type": "text", "text": "Good morning"}]
SYSTEM, ASK, ANSWER = said("system", "Be brief."), said("user", "2+2?"), said("assistant", "four")
EARLIER = [said("user", "Hi"), said("assistant", "Hello")]
HUMAN, GPT = {"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "four"}
ALPACA = ASK | {"alpaca": {"instruction": "2+2?", "input": ""}}
WITH_INPUT = said("user", "Add.\n2+2") | {"alpaca": {"instruction": "Add.", "input": "2+2"}}

SHAPES = {
    "alpaca": ({"instruction": "Add.", "input": "2+2", "output": "four"}, [WITH_INPUT]),
    "alpaca without input": ({"instruction": "2+2?", "input": None, "output": "four"}, [ALPACA]),
    "alpaca beside its rendering": ({"text": "2+2? four", "instruction": "2+2?", "output": "four"}, [ALPACA]),
    "alpaca with history": (
        {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "2+2?", "output": "four"},
        [SYSTEM, *EARLIER, ALPACA],
    ),
    "dolly": ({"instruction": "Add.", "context": "2+2", "response": "four"}, [WITH_INPUT]),
    "sharegpt": ({"conversations": [{"from": "system", "value": "Be brief."}, HUMAN, GPT]}, [SYSTEM, ASK]),
    "sharegpt system column": ({"system": "Be brief.", "conversations": [HUMAN, GPT]}, [SYSTEM, ASK]),
    "sharegpt preference": ({"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "5"}}, [ASK]),
    "minimind": ({"conversations": [ASK, ANSWER]}, [ASK]),
    "messages": ({"messages": [*EARLIER, ASK, ANSWER]}, [*EARLIER, ASK]),
    "messages in a cell": ({"messages": json.dumps([ASK, ANSWER])}, [ASK]),
    "parts": ({"messages": [said("user", PARTS), ANSWER]}, [said("user", "Translate this\nGood morning")]),
    "text pair": ({"prompt": "2+2?", "completion": "four"}, [ASK]),
    "chat pair": ({"prompt": [ASK], "completion": [ANSWER]}, [ASK]),
    "preference": ({"prompt": "2+2?", "chosen": "four", "rejected": "five"}, [ASK]),
    "whole preference": ({"prompt": "2+2?", "chosen": [ASK, ANSWER], "rejected": [ASK]}, [ASK]),
    "implicit preference": ({"chosen": [ASK, ANSWER], "rejected": [ASK, said("assistant", "five")]}, [ASK]),
    "identical preference": ({"chosen": [ASK, ANSWER], "rejected": [ASK, ANSWER]}, [ASK]),
    "swift": ({"system": "Be brief.", "query": "2+2?", "response": "four"}, [SYSTEM, ASK]),
    "problem": ({"Problem": "2+2?", "Solution": "four"}, [ASK]),
    "input": ({"input": "2+2?", "target": "four"}, [ASK]),
    "mt-bench": ({"turns": ["2+2?", "Double it."], "reference": ["four", "eight"]}, [ASK]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shape(name):
    row, messages = SHAPES[name]
    example = example_of(row)
    assert (example.request.messages, example.reference) == (messages, "four")


def test_a_text_preference_splits_between_words():
    example = example_of({"chosen": "Q: 2+2?\nA: four", "rejected": "Q: 2+2?\nA: five"})
    assert (example.request.prompt, example.reference) == ("Q: 2+2?\nA:", " four")


def test_text_only_is_raw_and_warned_of_unless_it_is_named():
    example = example_of({"text": "Q: 2+2?"})
    assert example.request.prompt == "Q: 2+2?" and "answer inside" in example.caveat
    named = example_of({"text": "2+2?", "label": 0}, "text")
    assert (named.request.messages, named.reference, named.caveat) == ([ASK], "0", None)


def test_a_column_that_is_not_sent_is_named():
    assert '"context" is not sent' in example_of({"question": "Who?", "context": "Ann did."}).caveat


def test_sharegpt_tools():
    call = {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 2}}'}
    row = {"conversations": [HUMAN, call, {"from": "observation", "value": "4"}, GPT], "tools": '[{"name": "add"}]'}
    request = example_of(row).request
    assert request.tools == [{"type": "function", "function": {"name": "add"}}]
    assert request.messages[1]["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 2}'}
    assert request.messages[2] == said("tool", "4")
    ends_in_call = example_of({"conversations": [HUMAN, call]})
    assert (ends_in_call.request.messages, ends_in_call.reference) == ([ASK], None)


def test_raw():
    assert example_of({"prompt": "Grass is", "completion": " green."}).as_raw().request.prompt == "Grass is"
    with pytest.raises(RequestError, match="--raw"):
        example_of({"messages": [SYSTEM, ASK]}).as_raw()


def test_settings_as_a_spreadsheet_has_them():
    row = {"prompt": "Hi", "Max Tokens": "64.0", "temperature": "0,5", "top_p": "", "stop": "42", "adapter": "b"}
    request = example_of(row).request
    assert (request.sampling, request.model) == (Sampling(max_tokens=64, temperature=0.5, stop=("42",)), "b")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"title": "a", "body": "b"}, "'title', 'body'.*--prompt-field"),
        ({"prompt": " "}, '"prompt" is empty'),
        ({"prompt": {"a": 1}}, "must be text"),
        ({"messages": [ANSWER]}, "no message to answer"),
        ({"messages": [said("narrator", "Hi")]}, "narrator"),
        ({"messages": [said("user", [{"type": "image_url"}])]}, "image_url"),
        ({"messages": [ASK], "images": ["a.png"]}, '"images"'),
        ({"prompt": "Hi", "temperature": "warm"}, "temperature must be"),
        ({"prompt": "Hi", "max_tokens": "1,000"}, "max_tokens must be"),
        ({"chosen": "same", "rejected": "same"}, "do not show"),
    ],
)
def test_bad_rows(row, message):
    with pytest.raises(RequestError, match=message):
        example_of(row)


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_a_row_and_a_request_with_the_same_messages_are_one_chat(key):
    messages = [said("developer", PARTS), said("user", PARTS), said("assistant", PARTS) | {key: "Hm."}, ASK]
    assert read_messages(example_of({"messages": messages}).request.messages) == read_messages(messages)
