"""Each trainer's rows give the right prompt, and their answers stay out of it."""

import json

import pytest

from llmctl.core.errors import RequestError
from llmctl.core.request import Sampling
from llmctl.data.columns import Chosen
from llmctl.data.examples import ReadingVersion
from llmctl.data.layouts import example_of
from llmctl.prompts.messages import read_messages
from support.errors import raises_code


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
    named = example_of({"text": "2+2?", "label": 0}, Chosen("text"))
    assert (named.request.messages, named.reference, named.caveat) == ([ASK], "0", None)


def test_a_column_that_is_not_sent_is_named():
    assert '"context" is not sent' in example_of({"prompt": "Who?", "context": "Ann did."}).caveat


def test_sharegpt_tools():
    call = {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 2}}'}
    row = {"conversations": [HUMAN, call, {"from": "observation", "value": "4"}, GPT], "tools": '[{"name": "add"}]'}
    request = example_of(row).request
    assert request.tools == [{"type": "function", "function": {"name": "add"}}]
    assert request.messages[1]["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 2}'}
    assert request.messages[2] == said("tool", "4")
    ends_in_call = example_of({"conversations": [HUMAN, call]})
    assert ends_in_call.request.messages == [ASK]
    assert ends_in_call.answer.calls == ({"name": "add", "arguments": {"a": 2}},)


def test_raw():
    assert example_of({"prompt": "Grass is", "completion": " green."}).as_raw().request.prompt == "Grass is"
    with raises_code("invalid_row", "--raw", kind=RequestError):
        example_of({"messages": [SYSTEM, ASK]}).as_raw()


def test_settings_as_a_spreadsheet_has_them():
    row = {"prompt": "Hi", "Max Tokens": "64.0", "temperature": "0,5", "top_p": "", "stop": "42", "adapter": "b"}
    request = example_of(row).request
    assert (request.sampling, request.model) == (Sampling(max_tokens=64, temperature=0.5, stop=("42",)), "b")


@pytest.mark.parametrize(
    ("row", "code", "named"),
    [
        ({"title": "a", "body": "b"}, "invalid_row", ["'title', 'body'", "--prompt-field"]),
        ({"prompt": " "}, "invalid_row", ['"prompt"', "empty"]),
        ({"prompt": {"a": 1}}, "invalid_row", ["prompt", "text"]),
        ({"messages": [ANSWER]}, "invalid_row", ["message"]),
        ({"messages": [said("narrator", "Hi")]}, "invalid_row", ["narrator"]),
        ({"messages": [said("user", [{"type": "input_audio"}])]}, "invalid_row", ["input_audio"]),
        ({"messages": [said("user", [{"type": "image_url"}])]}, "invalid_row", ["1 image"]),
        ({"messages": [ASK], "videos": ["a.mp4"]}, "invalid_row", ['"videos"']),
        ({"prompt": "Hi", "temperature": "warm"}, "invalid_value", ["temperature"]),
        ({"prompt": "Hi", "max_tokens": "1,000"}, "invalid_value", ["max_tokens"]),
        ({"chosen": "same", "rejected": "same"}, "invalid_row", ['"chosen"', '"rejected"']),
    ],
)
def test_bad_rows(row, code, named):
    with raises_code(code, *named, kind=RequestError):
        example_of(row)


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_a_row_and_a_request_with_the_same_messages_are_one_chat(key):
    messages = [said("developer", PARTS), said("user", PARTS), said("assistant", PARTS) | {key: "Hm."}, ASK]
    assert read_messages(example_of({"messages": messages}).request.messages) == read_messages(messages)


# The keys of well-known public sets, with made-up values: each row, its user's turn, its reference and what is left.
PUBLIC = {
    "spider": ({"db_id": "d", "query": "SELECT 1", "question": "Q"}, "Q", "SELECT 1", ["db_id"]),
    "metamath": ({"query": "Q", "question": "q", "response": "A"}, "Q", "A", ["question"]),
    "sql-create-context": ({"question": "Q", "context": "T", "answer": "A"}, "T\n\nQ", "A", []),
    "gretel": ({"sql_prompt": "Q", "sql_context": "T", "sql": "A"}, "T\n\nQ", "A", []),
    "ag_news": ({"text": "Q", "label": 0}, "Q", "0", []),
    "setfit": ({"text": "Q", "label": 0, "label_text": "A"}, "Q", "A", ["label"]),
    "a passage with no label yet": ({"text": "Q", "label": ""}, "Q", None, []),
    "banking77": ({"text": "Q", "category": "A"}, "Q", "A", []),
    "billsum": ({"text": "Q", "summary": "A", "title": "t"}, "Q", "A", ["title"]),
    "sst2": ({"idx": 1, "sentence": "Q", "label": 1}, "Q", "1", ["idx"]),
    "chnsenticorp": ({"label": "1", "review": "Q"}, "Q", "1", []),
    "flan": ({"inputs": "Q", "targets": "A"}, "Q", "A", []),
    "squad": (
        {"context": "T", "question": "Q", "answers": {"text": ["A"], "answer_start": [0]}},
        "T\n\nQ",
        "A",
        [],
    ),
    "squad 2": ({"question": "Q", "answers": {"text": [], "answer_start": []}}, "Q", None, []),
    "triviaqa": ({"question": "Q", "answer": {"value": "A", "aliases": ["a"]}}, "Q", "A", []),
    "arc": ({"question": "Q", "choices": {"text": ["x"]}, "answerKey": "A"}, "Q", "A", ["choices"]),
    "ceval": ({"question": "Q", "A": "x", "B": "y", "answer": "A"}, "Q\nA. x\nB. y", "A", []),
    "medical-o1": ({"Question": "Q", "Complex_CoT": "hm", "Response": "A"}, "Q", "A", ["complex_cot"]),
    "dolly without an answer": ({"instruction": "Q", "category": "qa"}, "Q", None, ["category"]),
    "kto, to learn": ({"prompt": [said("user", "Q")], "completion": "A", "label": True}, "Q", "A", []),
    "kto, to avoid": ({"prompt": "Q", "completion": "bad", "label": False}, "Q", None, []),
    "kto_tag": ({"messages": [said("user", "Q"), said("assistant", "bad")], "kto_tag": False}, "Q", None, []),
    "boolq": ({"question": "Q", "label": False}, "Q", "false", []),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_sets_are_read_right_and_the_rest_is_named(name):
    row, question, reference, unused = PUBLIC[name]
    example = example_of(row)
    assert [message["content"] for message in example.request.messages] == [question]
    assert (example.reference, list(example.keys.unused)) == (reference, unused)
    is_needed = {"context", "sql_context", "choices", "a", "question"}.intersection(unused)
    assert bool(example.caveat and "is not sent" in example.caveat) == bool(is_needed)


def test_a_system_prompt_under_another_name_is_sent():
    example = example_of({"system_prompt": "Be brief.", "question": "2+2?", "response": "four"})
    assert example.request.messages == [SYSTEM, ASK] and example.reading == ReadingVersion.SECOND


def test_a_whole_row_beside_its_answer_stays_raw():
    assert example_of({"text": "Q: 2+2?\nA: four</s>", "output": "four"}).request.prompt


def test_flags_name_the_reference_and_put_a_prompt_together():
    row = {"Context": "Ann did. {question}", "question": "Who?", "n": [1], "query": "Ann", "answer": "no"}
    example = example_of(row, Chosen(r"{context}\n{question} {n}", "Query"))
    assert (example.request.messages, example.reference) == ([said("user", "Ann did. {question}\nWho? [1]")], "Ann")
    assert example.keys.unused == ("answer",) and example.caveat is None
    assert (
        example_of({"query": "x", "prompt": "2+2?"}, Chosen(reference="prompt")).request.messages[0]["content"] == "x"
    )
    for chosen in (Chosen(reference="gold"), Chosen("{question} {gold}")):
        with raises_code("invalid_row", "'gold'", "'Context', 'question'", kind=RequestError):
            example_of(row, chosen)


def test_each_closing_turn_is_part_of_the_answer():
    calls = [said("tool_call", json.dumps({"name": name, "arguments": {}})) for name in "ab"]
    answer = example_of({"messages": [ASK, said("assistant", "Looking."), *calls]}).answer
    assert (answer.text, [call["name"] for call in answer.calls]) == ("Looking.", ["a", "b"])


@pytest.mark.parametrize(
    ("row", "is_incomplete"),
    [
        ({"question": "Who?", "context": "Ann did.", "answer": "Ann"}, True),
        ({"text": "Q: 2+2?\nA: four"}, True),
        ({"question": "What is <image>?", "answer": "A cat"}, True),
        ({"prompt": "2+2?", "completion": "four"}, False),
        ({"prompt": "2+2?", "completion": "five", "label": False}, False),
        ({"question": "2+2?", "answer": "four", "source": "a book"}, False),
    ],
)
def test_a_prompt_is_incomplete_when_it_lacks_a_part_or_holds_its_answer(row, is_incomplete):
    assert example_of(row).is_incomplete == is_incomplete


def test_saying_how_to_ask_makes_a_prompt_complete():
    whole = example_of({"text": "Q: 2+2?\nA: four"}).as_raw()
    assert whole.is_text_only and not whole.is_incomplete
    assert not example_of({"question": "Who?", "context": "Ann did."}, Chosen("question")).is_incomplete
