"""Each family's reasoning and tool calls, read from tokens and forced by a grammar."""

import json
from dataclasses import replace
from importlib.metadata import distribution

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl.core.request import Request
from llmctl.prompts import jinja
from support.prompting import CLOCK, WEATHER, accepts, babble, chat, joined, make_prompter, read, write_byte_level

MARKERS = {
    "harmony": ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"],
    "gemma": ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
    "mistral": ["[INST]", "[/INST]", "[THINK]", "[/THINK]"],
    "glm": ["<|user|>", "<|assistant|>", "<|observation|>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    "qwen": ["</parameter>"],  # Not a real token, but random choices would never spell it.
}
MARKERS["gemma"] += ["<|tool_response>", "<tool_response|>"]
# A turn, the prompt's end, and what shows the format of calls.
TURNS = {
    "harmony": ("<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>", "<|start|>assistant", ""),
    "gemma": ("<|turn>{{ m.role }}\n{{ m.content }}<turn|>", "<|turn>model\n", "<|tool_call>"),
    "mistral": ("{{ '[INST]%s[/INST]' % m.content if m.role == 'user' else m.content + '</s>' }}", "", "[ARGS]"),
    "glm": ("<|{{ m.role }}|>{{ m.content }}", "<|assistant|>", "</arg_key><arg_value>"),
    "qwen": ("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>", "<|im_start|>assistant\n", "<parameter="),
}
ANALYSIS, FINAL, NEXT = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"
THOUGHTS = {
    "harmony": (ANALYSIS, NEXT, FINAL),
    "gemma": ("<|channel>thought\n", "<channel|>", ""),
    "mistral": ("[THINK]", "[/THINK]", ""),
    "glm": ("<think>", "</think>", ""),
}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer", "minimum": 0, "maximum": 99},
    "flag": {"type": "boolean"},
    "unit": {"type": "string", "enum": ["度", "1"]},
    "Marks": {"type": "array", "items": {"type": "string", "maxLength": 2}, "maxItems": 2},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["flag"]}
NOTE = {"type": "function", "function": {"name": "take-note", "description": "Notes.", "parameters": PARAMETERS}}
OSLO = ("weather", {"city": "Oslo"})


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A prompter for a small template in a family's markers, whose prompts end with `ending`; or for a given one."""
    made = {}

    def make(name, ending="", template=None):
        turn, opener, sign = TURNS[name]
        loop = f"{{% for m in messages %}}{turn}{{% endfor %}}"
        start = f"{{{{ {json.dumps(opener + ending)} if add_generation_prompt }}}}"
        template = template or f"{{# {sign} #}}{{{{ tools or '' }}}}{loop}{start}"
        if template not in made:
            made[template] = make_prompter(write_byte_level(tmp_path_factory.mktemp(name), template, MARKERS[name]))
        return made[template]

    return make


def answer(prompter, text, request=None):
    events, reader = read(prompter, request or chat("Q"), prompter.tokenizer.encode_continuation(text))
    return joined(events), reader


@pytest.mark.parametrize("skip", [None, True, False])
@pytest.mark.parametrize("name", THOUGHTS)
def test_a_thought_is_reasoning_wherever_it_begins(family, name, skip):
    opener, closer, final = THOUGHTS[name]
    request, rest = chat("Q", skip_special_tokens=skip), f"Add them.\n{closer}{final}Four."
    expected = [("reasoning", "Add them."), ("text", "Four.")]
    events, reader = answer(family(name), opener + rest, request)
    assert events == expected
    assert reader.reasoning_tokens > 3
    assert answer(family(name, opener), rest, request)[0] == expected
    assert answer(family(name, f"{opener}Well."), rest, request)[0] == expected
    assert answer(family(name, opener + closer + final), "Four.", request)[0] == [("text", "Four.")]
    assert answer(family(name), f"{opener}Add th", request)[0] == [("reasoning", "Add th")]


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_users_marker_opens_no_thought(family, name):
    question = f"What is {THOUGHTS[name][0]} for?"
    for request in (chat(question), chat(question, ("assistant", "Hm."), "So?")):
        assert answer(family(name), "Four.", request)[0] == [("text", "Four.")]


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_raw_answer_keeps_the_markers_of_a_thought(family, name):
    text = "{}Add them.{}{}Four.".format(*THOUGHTS[name])
    assert answer(family(name), text, Request(prompt="Q"))[0] == [("text", text)]


def test_another_familys_markers_are_text(family):
    assert answer(family("qwen"), "[THINK]So.[/THINK]Yes")[0] == [("text", "[THINK]So.[/THINK]Yes")]


@pytest.mark.parametrize(
    ("text", "expected", "finished"),
    [
        (f"{FINAL} Four.<|end|><|start|>user", [("text", " Four.")], True),
        ("Four.<|return|>x", [("text", "Four.")], True),
        ("to be", [("text", "to be")], False),
        (f"{ANALYSIS}A{NEXT}{ANALYSIS}B{FINAL}C", [("reasoning", "A\nB"), ("text", "C")], False),
        (f"{ANALYSIS}A{NEXT}<|channel|>fin", [("reasoning", "A")], False),
        ("<|channel|>final Four.<|return|>", [("text", "<|channel|>final Four.")], True),
        (
            "<|channel|>analysis to=python<|message|>1+1<|call|>",
            [("text", "<|channel|>analysis to=python<|message|>1+1")],
            True,
        ),
    ],
)
def test_unusual_channels(family, text, expected, finished):
    events, reader = answer(family("harmony"), text)
    assert (events, reader.finished) == (expected, finished)


GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
GLM_CALL = "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"
HARMONY_CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>'


@pytest.mark.parametrize("skip", [None, True])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("harmony", f"{ANALYSIS}So.{NEXT}{HARMONY_CALL}", [("reasoning", "So."), OSLO]),
        ("harmony", f"<|channel|>commentary<|message|>Wait.{NEXT}{HARMONY_CALL}", [("text", "Wait."), OSLO]),
        ("harmony", " to=functions.clock<|channel|>commentary json<|message|>{}<|call|>", [("clock", {})]),
        ("harmony", "<|channel|>analysis to=functions.clock<|message|>{}<|call|>", [("clock", {})]),
        ("gemma", f"<|channel>thought\n<channel|>{GEMMA_CALL * 2}<|tool_response>", [OSLO, OSLO]),
        ("gemma", "Wait.<|tool_call>call:clock{}<tool_call|><turn|>", [("text", "Wait."), ("clock", {})]),
        (
            "gemma",
            '<|tool_call>call:weather{city:12, days:<|"|>3<|"|>,x:{<|"|>a<|"|>:[None,-1.5e3,{}]}}<tool_call|><turn|>',
            [("weather", {"city": "12", "days": 3, "x": {"a": [None, -1500.0, {}]}})],
        ),
        ("glm", f"\nWait.\n{GLM_CALL}\n{GLM_CALL}<|observation|>", [("text", "\nWait."), OSLO, OSLO]),
        ("glm", "<tool_call>clock</tool_call><|observation|>", [("clock", {})]),
        (
            "glm",
            "<tool_call>weather<arg_key>city</arg_key><arg_value>12</arg_value><arg_key>days</arg_key>"
            "<arg_value>3</arg_value><arg_key>x</arg_key><arg_value>[1]</arg_value></tool_call><|observation|>",
            [("weather", {"city": "12", "days": 3, "x": [1]})],
        ),
        ("mistral", '[THINK]So.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}</s>', [("reasoning", "So."), OSLO]),
    ],
)
def test_tool_calls(family, name, text, expected, skip):
    events, reader = answer(family(name), text + "More", chat("Q", tools=[WEATHER, CLOCK], skip_special_tokens=skip))
    assert (events, reader.called_tools, reader.finished) == (expected, True, True)


@pytest.mark.parametrize(
    ("name", "call"), [("gemma", GEMMA_CALL), ("glm", GLM_CALL), ("harmony", HARMONY_CALL.removesuffix("<|call|>"))]
)
def test_a_call_that_is_cut_off_anywhere_is_no_call(family, name, call):
    for end in range(1, len(call)):
        events, reader = answer(family(name), call[:end], chat("Q", tools=[WEATHER]))
        assert not reader.called_tools
        assert events == [("text", call[:end])] or (name == "harmony" and "<|message|>" not in call[:end])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/zip"}, "150", "150"),
        ({"$ref": "#/properties/a"}, "150", 150),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, '["</arg_value>"]', ["</arg_value>"]),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(family, schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"zip": {"type": "string"}}}
    request = chat("Q", tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}])
    text = f"<tool_call>f<arg_key>a</arg_key><arg_value>{written}</arg_value></tool_call>"
    assert answer(family("glm"), text, request)[0] == [("f", {"a": value})]


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_schema_leaves_room_for_a_thought_that_was_asked_for_or_begun(family, name):
    (opener, closer, final), plain = THOUGHTS[name], chat("Q", schema={"type": "object"})
    value = '{"a": "<|end|><channel|>[THINK]"}'
    rest, asked = f"Hm {{{closer}{final}{value}", replace(plain, thinking=True)
    assert accepts(family(name), plain, final + value)
    assert not accepts(family(name), plain, opener + rest)
    assert accepts(family(name), asked, opener + rest)
    assert accepts(family(name, opener), plain, rest)
    assert not accepts(family(name, opener), plain, value)
    assert accepts(family(name, opener + closer + final), plain, value)
    assert answer(family(name), opener + rest, asked)[0] == [("reasoning", "Hm {"), ("text", value)]


@pytest.mark.parametrize(
    ("name", "ending"), [*((name, "") for name in TURNS), ("harmony", ANALYSIS), ("harmony", FINAL), ("glm", "<think>")]
)
def test_a_forced_call_is_always_a_valid_call(family, name, ending):
    tools = {tool["function"]["name"]: tool for tool in (NOTE, WEATHER, CLOCK)}
    request, seen = chat("Q", tools=list(tools.values()), tool_choice="required"), set()
    for seed in range(12):
        for called, arguments in babble(family(name, ending), replace(request, parallel_tool_calls=seed < 3), seed):
            if called != "reasoning":
                seen.add(called)
                jsonschema.validate(arguments, tools[called]["function"].get("parameters", {"const": {}}))
    assert seen == tools.keys()


PUBLISHED = {
    "trl/gptoss": "harmony",
    "trl/gemma4": "gemma",
    "trl/gemma4_v10": "gemma",
    "trl/glm4moe": "glm",
    "trl/glm4_7": "glm",
    "trl/mistral_medium_3_5": "mistral",
    "trl/qwen3_coder": "qwen",
    "templates/qwen3.5": "qwen",
    "templates/mistral-nemo-instruct": "mistral",
}


@pytest.fixture(scope="module", params=PUBLISHED)
def published(request, family):
    """TRL ships copies of the newer models' templates."""
    place, name = request.param.split("/")
    if place == "trl":
        folder = distribution("trl").locate_file("trl/chat_templates")
    else:
        folder = request.getfixturevalue("corpus") / place
    return family(PUBLISHED[request.param], template=(folder / f"{name}.jinja").read_text(encoding="utf-8"))


def written_by_template(prompter, request, arguments, **fields):
    """What the model is trained to write for a call: the whole conversation, less the prompt."""
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "take-note", "arguments": arguments}}
    message = {"role": "assistant", "content": "", "tool_calls": [call]} | fields
    variables = prompter.tokenizer.special_tokens | {"tools": request.tools, "enable_thinking": True}
    whole = jinja.render(prompter.spec.template, [*request.messages, message], variables, opener=False)
    prompt = prompter.render(request).text
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt)


WORDS = st.text(st.sampled_from(list(' \n"\\{}[],:<>/1a好🙂')), max_size=8)
ARGUMENTS = st.fixed_dictionaries(
    {"flag": st.booleans()},
    optional={"text": WORDS | st.sampled_from(["null", "true"]), "count": st.integers(), "Marks": st.lists(WORDS)},
)


@settings(max_examples=30)
@given(ARGUMENTS)
def test_a_call_that_the_published_template_writes_is_read_back(published, arguments):
    request = chat("Q", tools=[NOTE], thinking=True)
    text = written_by_template(published, request, arguments, reasoning_content="So.")
    assert answer(published, text, request)[0][-1] == ("take-note", arguments)


def test_a_thought_that_the_published_template_writes_is_read_back(published):
    request, source = chat("Q", tools=[NOTE], thinking=True), published.spec.template
    fields = {"reasoning_content": "Add them.", "thinking": "Add them."}
    if "[THINK]" in source:
        fields = {"content": [{"type": "thinking", "thinking": "Add them."}]}
    text = written_by_template(published, request, {"flag": True}, **fields)
    thought = [("reasoning", "Add them.")] if "think" in source else []
    assert answer(published, text, request)[0] == [*thought, ("take-note", {"flag": True})]


def test_a_forced_call_may_be_written_as_the_published_template_writes_it(published):
    request = chat("Q", tools=[NOTE], tool_choice="required", thinking=True)
    source = published.spec.template
    if "[TOOL_CALLS][" in source:
        pytest.skip("Its calls have ids, which are llmctl's to give.")
    arguments = {"text": 'a "b"\n', "count": 7, "flag": True, "unit": "度"}
    if "<parameter=" in source:  # It writes Python's True, and the grammar JSON's.
        arguments["flag"] = "true"
    text = written_by_template(published, request, arguments, reasoning_content="So.", thinking="So.")
    for end in ("\n", "<|im_end|>", "</s>", "<|call|>", "<|tool_response>"):
        text = text.removesuffix(end)
    assert accepts(published, request, text), text
