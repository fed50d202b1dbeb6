"""Each protocol through its official SDK, with a model that says what it is told to."""

import json

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from llmctl.core.events import Finish, Prompt, Text, Usage
from llmctl.engine.stream import Stream
from llmctl.serve import generation
from llmctl.serve.anthropic import _MessageWriter
from llmctl.serve.host import ResolvedModel
from llmctl.serve.responses import _ResponseWriter
from support.server import frames

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK's word on /v1/completions.
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather.", "parameters": SCHEMA}}]
FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"]}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "The weather.", "input_schema": SCHEMA}]
CALLS = "".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>' for city in ("北京", "Oslo")
)
RICH = f"[[<think>想一想</think>\n\nLooking 🙂{CALLS}]]"
CITIES = [{"city": "北京"}, {"city": "Oslo"}]


def user(text):
    return [{"role": "user", "content": text}]


def shown(text):
    """The prompt that a parrot reported."""
    return bytes.fromhex(text).decode()


@pytest.mark.parametrize("streamed", [False, True])
def test_chat_has_reasoning_text_and_calls(parrot, streamed):
    options = {"model": "any", "messages": user(RICH), "tools": TOOLS, "n": 2}
    if streamed:
        with parrot.openai.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            reply = stream.get_final_completion()
    else:
        reply = parrot.openai.chat.completions.create(**options)
    assert [choice.index for choice in reply.choices] == [0, 1]
    for choice in reply.choices:
        message = choice.message
        assert (message.role, message.content, choice.finish_reason) == ("assistant", "Looking 🙂", "tool_calls")
        assert message.reasoning_content == message.reasoning == "想一想"
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
    assert reply.model == "any"
    assert reply.usage.completion_tokens == 2 * (len(RICH[2:-2].encode()) + 1)
    assert reply.usage.prompt_tokens == parrot.post("/tokenize", messages=user(RICH), tools=TOOLS).json()["count"]


def test_chat_frames_come_in_order_and_fit_the_sdks_types(parrot):
    response = parrot.chat(RICH, tools=TOOLS, stream=True, stream_options={"include_usage": True})
    *chunks, usage, done = frames(response)
    assert (
        done == "[DONE]" and usage["choices"] == [] and usage["usage"]["completion_tokens_details"]["reasoning_tokens"]
    )
    assert len({(chunk["id"], chunk["created"]) for chunk in [*chunks, usage]}) == 1
    choices = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in chunks]
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["tool_calls"]
    assert all(choice.delta.content is not None for choice in choices)
    assert [call.index for choice in choices for call in choice.delta.tool_calls or []] == [0, 1]
    ChatCompletion.model_validate(parrot.chat(RICH, tools=TOOLS).json())


def test_unicode_line_breaks_do_not_split_a_frame(parrot):
    *chunks, _ = frames(parrot.chat("[[a\u2028b\x85c\r\nd]]", stream=True))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "a\u2028b\x85c\r\nd"


def test_stops_limits_and_tool_choice(parrot):
    def choice(text, **body):
        found = parrot.chat(text, **body).json()["choices"][0]
        return found["message"]["content"], found["finish_reason"]

    assert choice("[[one two]]", stop=" tw") == ("one", "stop")
    assert choice("[[one two]]", max_completion_tokens=2, max_tokens=5) == ("on", "length")
    assert choice("[[one]]", max_tokens=10**9, stop=None, temperature=None, user="me", novel=1) == ("one", "stop")
    assert choice(f"[[{CALLS}]]", tools=TOOLS) == (None, "tool_calls")
    assert choice(f"[[{CALLS}]]", tools=TOOLS, tool_choice="none") == (CALLS, "stop")


@pytest.mark.parametrize("streamed", [False, True])
def test_completions_place_each_prompts_choices(parrot, streamed):
    options = {"stream": True, "stream_options": {"include_usage": True}} if streamed else {}
    reply = parrot.openai.completions.create(model="m", prompt=["[[a]]", "[[bb]]"], n=2, echo=True, **options)
    chunks = list(reply) if streamed else [reply]
    texts = [""] * 4
    for chunk in chunks:
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    assert texts == ["[[a]]a", "[[a]]a", "[[bb]]bb", "[[bb]]bb"]
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (11, 10)


def test_tokens_go_round(parrot):
    reply = parrot.post("/tokenize", prompt="[[hi 你]]", return_token_strs=True).json()
    assert (reply["count"], reply["max_model_len"], reply["token_strs"][2]) == (10, 50_000, "h")
    assert parrot.post("/detokenize", tokens=reply["tokens"]).json() == {"prompt": "[[hi 你]]"}
    assert parrot.openai.completions.create(model="m", prompt=reply["tokens"]).choices[0].text == "hi 你"
    assert parrot.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_has_an_item_for_each_part(parrot, streamed):
    options = {"model": "m", "input": RICH, "tools": [*FLAT_TOOLS, {"type": "web_search"}]}
    if streamed:
        with parrot.openai.responses.stream(**options) as stream:
            assert "".join(e.delta for e in stream if e.type == "response.output_text.delta") == "Looking 🙂"
            reply = stream.get_final_response()
    else:
        reply = parrot.openai.responses.create(**options)
    assert [item.type for item in reply.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (reply.status, reply.output_text, reply.output[0].content[0].text) == ("completed", "Looking 🙂", "想一想")
    assert [json.loads(item.arguments) for item in reply.output[2:]] == CITIES
    assert reply.usage.output_tokens == len(RICH[2:-2].encode()) + 1


def test_responses_events_fit_the_sdks_types(parrot):
    response = parrot.post("/v1/responses", input=RICH, tools=FLAT_TOOLS, stream=True)
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(frames(response))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [line[7:] for line in response.text.splitlines() if line.startswith("event: ")] == [e.type for e in events]
    assert [e.item for e in events if e.type == "response.output_item.done"] == events[-1].response.output
    cut = Response.model_validate(parrot.post("/v1/responses", input="[[abc]]", max_output_tokens=2).json())
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "ab")


@pytest.mark.parametrize("streamed", [False, True])
def test_messages_has_a_block_for_each_part(parrot, streamed):
    options = {"model": "m", "messages": user(RICH), "tools": ANTHROPIC_TOOLS}
    if streamed:
        with parrot.anthropic.messages.stream(**options, max_tokens=500) as stream:
            reply = stream.get_final_message()
    else:
        reply = parrot.anthropic.messages.create(**options, max_tokens=500)
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("想一想", "Looking 🙂", "tool_use")
    assert [call.input for call in calls] == CITIES
    assert reply.usage.input_tokens == parrot.anthropic.messages.count_tokens(**options).input_tokens
    assert reply.usage.output_tokens == len(RICH[2:-2].encode()) + 1


def test_messages_names_why_it_stopped(parrot):
    def ending(**options):
        reply = parrot.anthropic.messages.create(model="m", messages=user("[[one two]]"), **options)
        return reply.content[0].text, reply.stop_reason, reply.stop_sequence

    assert ending(max_tokens=99) == ("one two", "end_turn", None)
    assert ending(max_tokens=2) == ("on", "max_tokens", None)
    assert ending(max_tokens=99, stop_sequences=["x", "one"]) == ("", "stop_sequence", "one")


def test_a_tool_round_is_one_prompt_in_all_three_protocols(parrot):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    chat = [
        {"role": "developer", "content": "Be brief."},
        *user([{"type": "text", "text": "Weather?"}]),
        {"role": "assistant", "content": "Hm.", "tool_calls": [{"id": "c1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain."},
        *user("[[{prompt}]]"),
    ]
    items = [
        *user([{"type": "input_text", "text": "Weather?"}]),
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "c1", **call},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "Rain."}]},
        *user("[[{prompt}]]"),
    ]
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "Rain."}
    turns = [
        *user("Weather?"),
        {"role": "assistant", "content": [{"type": "text", "text": "Hm."}, use]},
        *user([result, {"type": "text", "text": "[[{prompt}]]", "cache_control": {"type": "ephemeral"}}]),
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    options = {"model": "m", "max_tokens": 5000}
    first = parrot.openai.chat.completions.create(**options, messages=chat, tools=TOOLS).choices[0].message.content
    second = parrot.openai.responses.create(
        model="m", max_output_tokens=5000, instructions="Be brief.", input=items, tools=FLAT_TOOLS
    )
    third = parrot.anthropic.messages.create(**options, system=system, messages=turns, tools=ANTHROPIC_TOOLS)
    assert shown(first) == shown(second.output_text) == shown(third.content[0].text)
    assert all(text in shown(first) for text in ("Be brief.", "The weather.", "Hm.", '"Oslo"', "Rain."))


def test_a_failure_in_mid_stream_is_each_protocols_error_and_hides_its_cause(parrot):
    with pytest.raises(openai.APIError) as caught:
        list(parrot.openai.chat.completions.create(model="m", messages=user("[[ab!]]"), stream=True))
    assert caught.value.code == "generation_failed"
    with pytest.raises(anthropic.APIError) as caught:
        list(parrot.anthropic.messages.create(model="m", messages=user("[[ab!]]"), max_tokens=9, stream=True))
    assert caught.value.body["error"]["type"] == "api_error"
    streamed = parrot.post("/v1/responses", input="[[ab!]]", stream=True)
    assert frames(streamed)[-1]["type"] == "response.failed"
    plain = parrot.chat("[[ab!]]")
    assert plain.status_code == 500
    assert "secret" not in plain.text + streamed.text and "secret" in parrot.log
    assert parrot.chat("[[fine]]").json()["choices"][0]["message"]["content"] == "fine"


PIECES = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    CALLS,
    "<",
    "END",
    "EN",
    "\n",
    " ",
    "你",
    "🙂",
    '"',
    "a",
]


@settings(max_examples=40, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8), st.integers(1, 300))
def test_streamed_and_plain_replies_agree_whatever_the_model_says(parrot, pieces, limit):
    options = {"tools": TOOLS, "stop": "END", "max_tokens": limit}
    plain = parrot.chat(f"[[{''.join(pieces)}]]", **options).json()["choices"][0]
    chunks = [c["choices"][0] for c in frames(parrot.chat(f"[[{''.join(pieces)}]]", **options, stream=True))[:-1]]
    for key in ("content", "reasoning_content"):
        assert "".join(chunk["delta"].get(key, "") for chunk in chunks) == (plain["message"].get(key) or "")
    calls = [call["function"] for chunk in chunks for call in chunk["delta"].get("tool_calls", [])]
    assert calls == [call["function"] for call in plain["message"].get("tool_calls", [])]
    assert chunks[-1]["finish_reason"] == plain["finish_reason"]


@pytest.mark.parametrize("make_writer", [_MessageWriter, _ResponseWriter])
def test_a_plain_reply_encodes_no_frames(make_writer, monkeypatch):
    encoded = []
    monkeypatch.setattr(generation, "to_json", lambda data: encoded.append(data) or "")
    streams, events = [Stream("m", Prompt("Hi", [1]))], [Text("你"), Text("好"), Finish("stop", Usage(1, 2))]
    assert "你好" in str(make_writer({}).whole(ResolvedModel("m", "m"), streams, [events])) and not encoded
    assert make_writer({}).open(ResolvedModel("m", "m"), streams) and encoded
