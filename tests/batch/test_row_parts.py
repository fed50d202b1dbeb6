"""Options, contexts, nested columns, cells of messages and pairs reach the prompt or the reference, or are named."""

import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl.core.errors import RequestError
from llmctl.data.columns import Chosen
from llmctl.data.conversations import structured
from llmctl.data.input_file import InputFile
from llmctl.data.layouts import example_of
from llmctl.data.rows import rows_of
from support.errors import raises_code


def said(role, content):
    return {"role": role, "content": content}


SYSTEM = said("system", "Be brief.")
ASK = said("user", "2+2?")
ANSWER = said("assistant", "four")
SHIPS = ["tug", "yacht", "ferry"]
LETTERED = "Which sails?\nA. tug\nB. yacht\nC. ferry"

OPTIONS = {
    "c-eval": dict(zip("ABC", SHIPS, strict=True)) | {"answer": "B"},
    "option_a": {f"Option {letter}": text for letter, text in zip("ABC", SHIPS, strict=True)} | {"answer": "B"},
    "numbered columns": {f"choice{n}": text for n, text in enumerate(SHIPS, 1)} | {"answer": "B"},
    "chinese": {f"选项{letter}": text for letter, text in zip("ABC", SHIPS, strict=True)} | {"答案": "B"},
    "mmlu": {"choices": SHIPS, "answer": 1},
    "mmlu in a csv": {"choices": "['tug' 'yacht'\n 'ferry']", "answer": "1"},
    "medqa": {"options": dict(zip("ABC", SHIPS, strict=True)), "answer": "B"},
    "arc": {"choices": {"text": SHIPS, "label": ["A", "B", "C"]}, "answerKey": "B"},
    "objects": {"options": [{"key": k, "value": v} for k, v in zip("ABC", SHIPS, strict=True)], "answer": "B"},
    "already lettered": {"options": ["A. tug", "B. yacht", "C. ferry"], "answer": "B"},
    "already asked": {"question": LETTERED, "choices": SHIPS, "answer": "B"},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_are_sent_once(name):
    example = example_of({"question": "Which sails?"} | OPTIONS[name])
    assert (example.question, example.reference) == (LETTERED, "B")
    assert not example.is_incomplete and example.keys.unused == ()


def test_a_blank_option_does_not_end_the_options():
    example = example_of({"question": "Q", "A": "x", "B": "y", "C": "", "D": "z", "answer": "D"})
    assert example.question == "Q\nA. x\nB. y\nD. z"


def test_a_number_is_an_index_unless_it_is_an_option():
    assert example_of({"question": "2+1?", "choices": ["1", "2", "3"], "answer": 2}).reference == "C"
    assert example_of({"question": "1+1?", "choices": [1, 2, 3], "answer": 2}).reference == "2"
    assert example_of({"question": "Q", "choices": SHIPS, "answer": 3}).is_incomplete


def test_the_terms_of_a_sum_are_no_options():
    example = example_of({"question": "What is 3 + 4?", "a": 3, "b": 4, "answer": 7})
    assert (example.question, example.caveats) == ("What is 3 + 4?", ())
    assert example_of({"question": "What is 3 + 4?", "a": 3, "b": 4}).question == "What is 3 + 4?"


def test_options_that_cannot_be_sent_are_all_in_the_advice():
    example = example_of({"instruction": "Pick.", "input": "", "A": "x", "B": "y", "C": "z", "output": "B"})
    assert example.is_incomplete and r'"{instruction}\nA. {a}\nB. {b}\nC. {c}"' in example.caveat


def test_a_context_is_sent_and_its_wording_is_called_a_guess():
    row = {"question": "Who?", "contexts": ["Ann did.", "Bob did not."], "answer": "Ann"}
    example = example_of(row)
    assert example.question == "Ann did.\n\nBob did not.\n\nWho?"
    assert example.has_caveat("wording_guessed") and example.is_incomplete


def test_an_instruction_with_no_input_gets_the_question_beside_it():
    example = example_of({"instruction": "Pick one.", "question": "Which sails?", "options": SHIPS, "output": "B"})
    [message] = example.request.messages
    assert message["content"] == f"Pick one.\n\n{LETTERED}"
    assert message["alpaca"] == {"instruction": "Pick one.", "input": LETTERED}
    assert r'"{instruction}\n{question}\n{options}"' in example.caveat


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [SYSTEM, ASK], "question": "What is two and two?", "answer": "four"},
        {"prompt": "Use this: Ann did.\nWho?", "question": "Who?", "context": "Ann  did.", "answer": "Ann"},
        {"instruction": "Add.", "input": "2+2", "prompt": "### Instruction:\nAdd.\n### Input:\n2+2", "output": "4"},
    ],
)
def test_a_copy_of_the_prompt_is_not_missed(row):
    assert example_of(row).caveats == ()


@pytest.mark.parametrize(
    "data",
    [
        {"History": "Asthma since 2019"},
        {"History": "[urgent] fell twice"},
        {"Tools": "hammer, saw"},
        {"tools": ["hammer", "saw"]},
        {"Messages": "12"},
        {"Turns": 3},
    ],
)
def test_plain_data_under_a_name_of_ours_is_data(data):
    example = example_of(data | {"question": "2+2?", "answer": "four"}, is_table=True)
    assert (example.request.messages, example.request.tools) == ([ASK], None)
    assert example.keys.unused == tuple(map(str.lower, data))


@pytest.mark.parametrize("data", [{"history": '[["Hi", "Hel'}, {"tools": '[{"name": '}, {"messages": '[{"role"'}])
def test_broken_json_under_a_name_of_ours_is_still_an_error(data):
    with raises_code("invalid_row", *data, "JSON", kind=RequestError):
        example_of(data | {"question": "2+2?"}, is_table=True)


def test_a_transcript_is_a_text_to_sum_up():
    example = example_of({"Conversation": "Ann: Hi\nBob: Bye", "Summary": "They part."})
    assert (example.question, example.reference) == ("Ann: Hi\nBob: Bye", "They part.")


def test_functions_are_tools():
    tools = example_of({"messages": [ASK], "functions": [{"name": "add"}]}).request.tools
    assert tools == [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "extra_info": {"answer": "2 and 2 make four"}, "reward_model": {"ground_truth": "four"}},
        {"prompt": "2+2?", "reward_model": '{"style": "rule", "ground_truth": "four"}'},
        {"prompt": "2+2?", "reward_model.ground_truth": "four"},
        {"inputs": {"question": "2+2?"}, "meta": {"Answer": "four"}},
        {"item": {"question": "2+2?", "answer": "four"}},
    ],
)
def test_a_nested_prompt_or_reference_is_found(row):
    example = example_of(row)
    assert (example.request.messages, example.reference) == ([ASK], "four")


def test_a_nested_prompt_or_reference_can_be_named(tmp_path):
    (tmp_path / "a.csv").write_text('id,Data\n1,"{""Ask"": ""2+2?"", ""gold"": [""four""]}"\n', encoding="utf-8")
    for prompt in ("data.ask", "{data.ask}"):
        with InputFile.open(tmp_path / "a.csv", Chosen(prompt, "data.gold.0")) as source:
            [[example]] = [row.examples for row in rows_of(source)]
        assert (example.request.messages, example.reference, example.keys.unused) == ([ASK], "four", ("id",))
    with raises_code("invalid_row", "data.silver", kind=RequestError):
        example_of({"prompt": "2+2?", "data": {"gold": 4}}, Chosen(reference="data.silver"))


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda turns: repr(turns).replace("}, {", "}\n {")])
def test_messages_in_a_cell_are_messages(spell):
    example = example_of({"prompt": spell([SYSTEM, ASK]), "completion": spell([ANSWER])}, is_table=True)
    assert (example.request.messages, example.reference, example.caveats) == ([SYSTEM, ASK], "four", ())


def test_messages_that_are_the_subject_stay_text():
    cell = json.dumps([ASK])
    assert example_of({"instruction": "Rate it.", "input": cell}, is_table=True).question == f"Rate it.\n{cell}"
    assert example_of({"prompt": cell}, Chosen("{prompt}"), is_table=True).question == cell
    assert example_of({"prompt": cell}).question == cell


texts = st.text(st.sampled_from("'\"\\\n []{},a猫"), max_size=8)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(texts | st.dictionaries(texts, texts, max_size=2), min_size=1, max_size=4), texts)
def test_a_cell_as_python_or_numpy_spells_it_comes_back(items, noise):
    assert structured(repr(items), "cell") == items
    assert structured("[" + "\n ".join(map(repr, items)) + "]", "cell") == items
    example_of({"prompt": "['" + noise}, is_table=True)


@pytest.mark.parametrize(
    "turns",
    [
        [{"system": "Be brief.", "human": "Hi", "assistant": "Hello"}, {"human": "2+2?", "assistant": "four"}],
        [{"system": "Be brief.", "input": "Hi", "output": "Hello"}, {"system": "", "input": "2+2?", "output": "four"}],
        [SYSTEM, ["Hi", "Hello"], ["2+2?", "four"]],
    ],
)
def test_turns_stored_as_pairs(turns):
    example = example_of({"conversation": turns})
    assert example.request.messages == [SYSTEM, said("user", "Hi"), said("assistant", "Hello"), ASK]
    assert example.reference == "four"


def test_turns_of_an_unknown_kind_are_named_by_their_keys():
    with raises_code("invalid_row", "'speaker', 'line'", kind=RequestError):
        example_of({"conversation": [{"speaker": "Ann", "line": "Hi"}]})


def read_text_row(text, raw=False):
    with InputFile.open(io.BytesIO(json.dumps({"text": text}).encode())) as source:
        return next(rows_of(source, raw)).examples[0]


@pytest.mark.parametrize(
    ("prompt", "answer", "end"),
    [
        ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "four", "<|im_end|>\n"),
        ("<s>[INST] Hi [/INST] Hello </s><s>[INST] 2+2? [/INST]", " four", " </s>"),
        ("### Instruction:\n2+2?\n\n### Response:\n", "four", "<|end_of_text|>"),
        ("<start_of_turn>user\n2+2?<end_of_turn>\n<start_of_turn>model\n", "four", "<end_of_turn>\n"),
    ],
)
def test_a_finished_text_is_split_where_its_answer_starts(prompt, answer, end):
    example = read_text_row(prompt + answer + end)
    assert (example.request.prompt, example.reference, example.caveats) == (prompt, answer, ())
    assert read_text_row(prompt).request.prompt == prompt and not read_text_row(prompt).is_incomplete
    assert read_text_row(prompt + answer + end, raw=True).request.prompt == prompt + answer + end
