"""A model that picks at random among the allowed tokens is the hardest one to keep in line."""

import json
import re

import jsonschema
import pytest

from llmctl.core import limits
from llmctl.core.errors import RequestError
from llmctl.core.request import Request, Sampling
from support.prompting import CLOCK, WEATHER, accepts, babble, chat, make_prompter, write_byte_level

SCHEMA = {
    "type": "object",
    "properties": {
        "名字": {"type": "string", "maxLength": 5},
        "kind": {"$ref": "#/$defs/kind"},
        "marks": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
    },
    "required": ["名字", "kind", "marks"],
    "additionalProperties": False,
    "$defs": {"kind": {"enum": ["the weather", "🙂", "</s>"]}},
}


@pytest.fixture(scope="module")
def prompter(either):
    return make_prompter(either, template="qwen3")


@pytest.mark.parametrize("request_", [chat("Q", schema=SCHEMA), Request(prompt="Q", schema=SCHEMA)])
def test_any_allowed_answer_fits_the_schema(prompter, request_):
    for seed in range(25):
        ((kind, text),) = babble(prompter, request_, seed)
        assert kind == "text"
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_tagged_union_as_pydantic_writes_it(prompter):
    options = [{"type": "object", "properties": {"pet": {"const": pet}}, "required": ["pet"]} for pet in ("cat", "dog")]
    request = chat("Q", schema={"oneOf": options, "discriminator": {"propertyName": "pet"}})
    assert [accepts(prompter, request, f'{{"pet": "{pet}"}}') for pet in ("cat", "dog", "eel")] == [True, True, False]


def test_a_real_vocabulary(smol):
    ((_, text),) = babble(make_prompter(smol), chat("Q", schema=SCHEMA, sampling=Sampling(ignore_eos=True)), 0)
    jsonschema.validate(json.loads(text), SCHEMA)


def test_json_object_takes_any_object_with_bounded_whitespace(prompter):
    request, value = chat("Q", schema={"type": "object"}), {"a": [1, {"b": None}], "好": "x y"}
    for options in ({}, {"indent": 4}, {"separators": (",", ":")}):
        assert accepts(prompter, request, json.dumps(value, ensure_ascii=False, **options))
    for text in (
        "[1]",
        '{"a": 1',
        "```json\n{}",
        "{} ",
        "{  }",
        "{\n\n}",
        "{\n" + " " * (limits.JSON_INDENT + 2) + "}",
    ):
        assert not accepts(prompter, request, text), text


def test_thinking_comes_before_the_json_only_when_asked_for(prompter):
    schema = {"type": "object"}
    assert prompter.render(chat("Q", schema=schema)).text.endswith("</think>\n\n")
    assert not accepts(prompter, chat("Q", schema=schema), "<think>Hmm</think>\n\n{}")
    assert accepts(prompter, chat("Q", schema=schema, thinking=True), "<think>Hmm</think>\n\n{}")
    opened = chat("Q", schema=schema, thinking=True, template="qwen3_thinking")
    assert accepts(prompter, opened, "Hmm {\n</think>\n\n{}")
    assert not accepts(prompter, opened, "Hmm</think>No</think>{}")
    assert not accepts(prompter, opened, "{}")


@pytest.mark.parametrize("form", ["<tool_call>", "ipython", "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]", "<|tool_call|>"])
def test_a_forced_call_is_always_a_valid_call(tmp_path, form):
    prompter = make_prompter(write_byte_level(tmp_path, f"{{# {form} #}}{{{{ tools }}}}{{{{ messages }}}}"))
    named = {"type": "function", "function": {"name": "weather"}}
    seen = set()
    for seed in range(12):
        for name, arguments in babble(prompter, chat("Q", tools=[WEATHER, CLOCK], tool_choice="required"), seed):
            seen.add(name)
            jsonschema.validate(arguments, WEATHER["function"]["parameters"] if name == "weather" else {"const": {}})
        ((name, _),) = babble(prompter, chat("Q", tools=[WEATHER, CLOCK], tool_choice=named), seed)
        assert name == "weather"
    assert seen == {"weather", "clock"}


def test_with_a_schema_and_tools_the_model_may_give_either(prompter):
    request = chat("Q", schema=SCHEMA, tools=[WEATHER], parallel_tool_calls=False)
    assert {kind for seed in range(20) for kind, _ in babble(prompter, request, seed)} == {"text", "weather"}


def test_json_that_looks_like_a_call_or_a_marker_is_still_the_answer(either):
    value = {"name": "weather", "arguments": {"city": "<tool_call> <|user|>"}}
    request = chat("Q", schema={"const": value})
    assert json.loads(babble(make_prompter(either, template="markers"), request, 0)[0][1]) == value
    request = chat("Q", schema={"const": value}, tools=[WEATHER])
    answers = [babble(make_prompter(either, template="chatml"), request, seed) for seed in range(12)]
    assert value in [json.loads(text) for answer in answers for kind, text in answer if kind == "text"]


def test_plain_requests_have_no_constraint(prompter):
    request = chat("Q", tools=[WEATHER])
    assert prompter.constraint(request, prompter.render(request)) is None


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "banana"},
        {"type": "string", "pattern": "("},
        {"$ref": "#/nowhere"},
        {"oneOf": [{"type": "object"}, {"type": "object", "required": ["a"]}]},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"type": "array", "uniqueItems": True},
        {"const": float("nan")},
        {"description": "x" * limits.SCHEMA_CHARS},
        [],
    ],
)
def test_a_bad_schema_is_refused_in_a_line(prompter, schema):
    request = chat("Q", schema=schema)
    with pytest.raises(RequestError) as caught:
        prompter.constraint(request, prompter.render(request))
    assert caught.value.param == "response_format"
    assert re.fullmatch(r"The JSON schema cannot be used: .{9,300}", str(caught.value))


def test_a_bad_tool_schema_names_the_tools(prompter):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": 5}}}}}
    request = chat("Q", tools=[tool], tool_choice="required")
    with pytest.raises(RequestError) as caught:
        prompter.constraint(request, prompter.render(request))
    assert caught.value.param == "tools"
