from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl.core.events import Text
from llmctl.core.request import Request, Sampling
from llmctl.prompts.answers.calls.parser import CallParser
from llmctl.prompts.answers.channels import ChannelParser
from llmctl.prompts.answers.reader import AnswerParser
from llmctl.prompts.answers.reasoning import GEMMA, MISTRAL, THINK, ThoughtParser
from llmctl.prompts.messages import Tools
from support.prompting import CLOCK, WEATHER, chat, joined, make_prompter, read

OSLO = ("weather", {"city": "Oslo"})
JSON = '{"name": "weather", "arguments": {"city": "Oslo"}}'
HERMES = f"<tool_call>\n{JSON}\n</tool_call>"
XML = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n{}</function>\n</tool_call>"


@pytest.fixture(scope="module")
def prompter(either):
    return make_prompter(either, template="chatml")


def answer(prompter, text, request=None):
    events, reader = read(prompter, request or chat("Q"), prompter.tokenizer.encode_continuation(text))
    return joined(events), reader


def text_of(events):
    return "".join(event.text for event in events)


@settings(deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="▁<[")))
def test_streaming_gives_the_text_back_in_whole_characters(prompter, text):
    assert text_of(read(prompter, Request(prompt="Q"), prompter.tokenizer.encode_continuation(text))[0]) == text


@settings(deadline=None)
@given(st.lists(st.integers(0, 290), max_size=30))
def test_any_ids_stream_as_the_tokenizer_decodes_them(byte_level, ids):
    prompter = make_prompter(byte_level, template="chatml")
    assert text_of(read(prompter, Request(prompt="Q"), ids)[0]) == prompter.decode(ids)


def test_a_character_is_sent_as_soon_as_it_is_whole(prompter):
    request = Request(prompt="Q")
    reader = prompter.reader(request, prompter.render(request), Sampling(stop=("ab",)))
    steps = [reader.push(token) for token in prompter.tokenizer.encode_continuation("🙂ax")]
    assert steps == [[], [], [], [Text("🙂")], [], [Text("ax")]]


@settings(deadline=None, max_examples=300)
@given(st.text("the 好\n", max_size=24), st.lists(st.text("the 好\n", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_string(prompter, text, stops):
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    end = next(ends, None)
    stop = None if end is None else max((stop for stop in stops if text[:end].endswith(stop)), key=len)
    request = Request(prompt="Q", sampling=Sampling(stop=tuple(stops)))
    events, reader = read(prompter, request, prompter.tokenizer.encode_continuation(text))
    assert text_of(events) == (text[:end].removesuffix(stop) if stop else text)
    assert (reader.stop_string, reader.finished) == (stop, stop is not None)


@pytest.mark.parametrize("end", ["<|im_end|>", "</s>"])
def test_every_end_of_turn_token_stops_unless_ignored(prompter, end):
    events, reader = answer(prompter, f"Hi{end}\nmore")
    assert (events, reader.finished, reader.stop_string) == ([("text", "Hi")], True, None)
    events, reader = answer(prompter, f"Hi{end}\nmore", chat("Q", sampling=Sampling(ignore_eos=True)))
    assert (events, reader.finished) == ([("text", "Hi\nmore")], False)


def test_a_token_that_frames_a_turn_writes_nothing_but_can_be_a_stop_string(prompter):
    assert answer(prompter, "a<|im_start|>\nb")[0] == [("text", "a\nb")]
    assert answer(prompter, "a<|im_start|>\nb", chat("Q", sampling=Sampling(stop=("<|im_start|>",))))[0] == [
        ("text", "a")
    ]


def test_a_leading_space_continues_a_raw_prompt_but_does_not_open_an_answer(sentencepiece):
    prompter = make_prompter(sentencepiece)
    assert answer(prompter, " there ", Request(prompt="Hello"))[0] == [("text", " there ")]
    assert answer(prompter, " there", chat("Q", template="chatml"))[0] == [("text", "there")]


@pytest.mark.parametrize("request_", [chat("Q"), Request(prompt="Q")])
@pytest.mark.parametrize("marker", ["<|user|>", "<|system|>", "<|assistant|>"])
def test_a_marker_is_removed_and_the_answer_trimmed(either, request_, marker):
    prompter = make_prompter(either, template="markers")
    events, reader = answer(prompter, f" \nfine <|u \n{marker}\nNext", request_)
    assert (events, reader.finished, reader.stop_string) == ([("text", "fine <|u")], True, None)
    assert answer(prompter, " cut <|use", request_)[0] == [("text", "cut <|use")]


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        ("qwen3", "<think>\nHmm, so.\n</think>\n\nYes", [("reasoning", "Hmm, so."), ("text", "Yes")]),
        ("qwen3_thinking", "Hmm\n</think>\n\nYes", [("reasoning", "Hmm"), ("text", "Yes")]),
        ("qwen3_thinking", "<think>Hmm</think>Yes", [("reasoning", "Hmm"), ("text", "Yes")]),
        ("qwen3", "<think>\n\n</think>\n\nYes", [("text", "Yes")]),
        ("qwen3", "\n<think>cut off </thi", [("reasoning", "cut off </thi")]),
        ("qwen3", "Write <think> and </think>", [("text", "Write <think> and </think>")]),
        ("qwen3", "<thi", [("text", "<thi")]),
    ],
)
def test_reasoning(prompter, template, text, expected):
    assert answer(prompter, text, chat("Q", template=template))[0] == expected


def test_reasoning_tokens_are_counted_and_raw_prompts_are_not_parsed(byte_level):
    prompter = make_prompter(byte_level, template="chatml")
    assert answer(prompter, "<think>zz</think>Yes")[1].reasoning_tokens == 4
    assert answer(prompter, "<think>zz</think>Yes", Request(prompt="Q"))[0] == [("text", "<think>zz</think>Yes")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HERMES, [OSLO]),
        (f"I'll look.\n{HERMES}\n{HERMES}\n\nDone.\n", [("text", "I'll look."), OSLO, OSLO, ("text", "\n\n\nDone.")]),
        (f"<think>{HERMES}</think>\n{HERMES}", [("reasoning", HERMES), OSLO]),
        ('<tool_call>{"arguments": "{\\"city\\": \\"Oslo\\"}", "name": "weather"}</tool_call>', [OSLO]),
        (HERMES.replace("Oslo", "</tool_call>北京"), [("weather", {"city": "</tool_call>北京"})]),
        ('<tool_call>{"name": "clock"}</tool_call>', [("clock", {})]),
        (f"<tool_call>\n{JSON}<|im_end|>", [OSLO]),
        (f"<tool_call>oops</tool_call>{HERMES}", [("text", "<tool_call>oops</tool_call>"), OSLO]),
        (XML.format("12", "<parameter=days>\n3\n</parameter>\n"), [("weather", {"city": "12", "days": 3})]),
        (XML.format(" a\nb", ""), [("weather", {"city": " a\nb"})]),
        ('{"name": "weather", "parameters": {"city": "Oslo"}}', [OSLO]),
        ('<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}', [OSLO]),
        (f"{JSON}; {JSON}", [OSLO, OSLO]),
        (f"```json\n{JSON}\n```", [OSLO]),
        ('[weather(city="Oslo"), clock()]', [OSLO, ("clock", {})]),
        (f'[TOOL_CALLS][{JSON[:-1]}, "id": "abcdefghi"}}, {JSON}]', [OSLO, OSLO]),
        ('[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{"city": "Oslo"}[TOOL_CALLS]clock[ARGS]{}', [OSLO, ("clock", {})]),
        (f"<|tool_call|>[{JSON}]", [OSLO]),
    ],
)
def test_tool_calls(prompter, text, expected):
    events, reader = answer(prompter, text, chat("Q", tools=[WEATHER, CLOCK]))
    assert (events, reader.called_tools) == (expected, True)


@pytest.mark.parametrize(
    "text",
    [
        f"Well \n<tool_call>\n{JSON}",
        HERMES.replace('"}}', '"}'),
        HERMES.replace('"Oslo"', "NaN"),
        HERMES.replace("Oslo", "\\ud83d"),
        '<tool_call>{"arguments": {}}</tool_call>',
        "<tool_call>" + "[" * 2000,
        XML.format("Oslo", "<parameter=days>\n3"),
        '{"name": "Ada", "parameters": {}}',
        '{"name": "weather", "age": 3}',
        "[weather(city=oslo)]",
        "[weather('Oslo')]",
        "```python\nprint(1)\n```\n",
        "An end: <tool_",
    ],
)
def test_a_broken_or_cut_off_call_is_text(prompter, text):
    events, reader = answer(prompter, text, chat("Q", tools=[WEATHER]))
    assert (events, reader.called_tools) == ([("text", text)], False)


def test_calls_are_text_when_no_tool_may_be_called(prompter):
    assert answer(prompter, HERMES, chat("Q", tools=[WEATHER], tool_choice="none"))[0] == [("text", HERMES)]


def test_without_parallel_calls_the_first_ends_the_answer(prompter):
    events, reader = answer(prompter, HERMES * 2, chat("Q", tools=[WEATHER], parallel_tool_calls=False))
    assert (events, reader.finished) == ([OSLO], True)


def test_ordinary_text_is_streamed_though_tools_are_offered():
    assert AnswerParser(ThoughtParser([THINK]), CallParser(Tools([], {"weather": {}}))).feed("```python\n") == [
        Text("```python")
    ]


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "weather[ARGS]{}"),
    *(HERMES, JSON, XML.format("Oslo", ""), "[weather(days=1)]", "```json", "```", *"[]{};< \n好", "Hi", "<t"),
]
MARKED = [
    *("<|channel>thought\n", "<channel|>", "[THINK]", "[/THINK]", "<|tool_call>call:weather{", "}<tool_call|>"),
    *("<tool_call>weather", "<arg_key>a</arg_key><arg_value>", "</arg_value>", "</tool_call>", '<|"|>', *"a:1, \n好"),
]
HARMONY = [
    *("<|channel|>", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|message|>", "<|end|>"),
    *("<|start|>assistant", " to=functions.weather<|message|>", " to=python", "commentary", "{}", "<|", *"t \n好"),
]


def texts(fragments):
    return st.lists(st.sampled_from(fragments), max_size=9).map("".join)


def check_splits(text, data, reasoning, parallel, ended):
    def parse(cuts):
        parser, events = AnswerParser(reasoning(), CallParser(Tools([], {"weather": {}}, parallel=parallel))), []
        for start, end in pairwise([0, *sorted(cuts), len(text)]):
            events += [] if parser.calls.done else parser.feed(text[start:end])
        return joined(events + parser.close(ended))

    assert parse([]) == parse(range(len(text))) == parse(data.draw(st.lists(st.integers(0, len(text)))))


@settings(max_examples=1000)
@given(texts(FRAGMENTS) | texts(MARKED), st.data(), st.sampled_from([None, None, THINK, GEMMA]), *[st.booleans()] * 2)
def test_the_result_is_the_same_however_the_text_is_split(text, data, opened, parallel, ended):
    check_splits(text, data, lambda: ThoughtParser([THINK, GEMMA, MISTRAL], opened), parallel, ended)


@settings(max_examples=500)
@given(texts(HARMONY), st.data(), st.sampled_from(["", *HARMONY[:3]]), *[st.booleans()] * 2)
def test_channels_are_the_same_however_the_text_is_split(text, data, header, constrained, ended):
    check_splits(text, data, lambda: ChannelParser(header, constrained), True, ended)
