"""Real models' templates, and the input that trips them."""

import copy
import logging

import pytest
from transformers import AutoTokenizer

from llmctl.core.errors import RequestError
from llmctl.core.request import Request
from support.prompting import CLOCK, WEATHER, chat, make_prompter, record_of, write_byte_level

WITH_CALLS = ["qwen2.5-instruct", "qwen3", "qwen3.5", "hermes-tool-use", "mistral-nemo-instruct", "minimind-3"]
NO_TOOLS = ["deepseek-r1-distill-qwen", "smollm3", "phi-3.5-mini-instruct"]
ALL = [*WITH_CALLS, *NO_TOOLS, "granite-3.3-instruct"]


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def tool_round(*cities):
    calls = [call(f"call_{n}_of_a_client", f'{{"city": "{city}"}}') for n, city in enumerate(cities)]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"Rain{n}"} for n, c in enumerate(calls)]
    return [("system", "Sys"), "Ask", {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.fixture
def prompter_for(corpus, byte_level):
    return lambda name, **more: make_prompter(byte_level, template=str(corpus / "templates" / f"{name}.jinja"), **more)


@pytest.mark.parametrize("name", ALL)
def test_clean_messages_render_as_in_transformers(prompter_for, byte_level, name):
    prompter, theirs = prompter_for(name), AutoTokenizer.from_pretrained(byte_level)
    requests = [chat("你好 <b>"), chat(("system", "S"), "Q", ("assistant", "A"), "R")]
    if name in WITH_CALLS:
        turn = {"role": "assistant", "content": "", "tool_calls": [call("abcdefghi", {"city": "北京"})]}
        result = {"role": "tool", "content": "Rain", "name": "weather", "tool_call_id": "abcdefghi"}
        requests.append(chat("Q", turn, result, tools=[WEATHER]))
    for request in requests:
        options = {"tools": request.tools, "chat_template": prompter.spec.template, "add_generation_prompt": True}
        prompt = prompter.render(request)
        assert prompt.text == theirs.apply_chat_template(request.messages, tokenize=False, **options)
        assert prompt.ids == theirs.apply_chat_template(request.messages, **options)["input_ids"]


def test_the_built_in_qwen_format_writes_tools_as_qwen_does(prompter_for):
    for turns in (["Q"], tool_round("北京", "Oslo")):
        request = chat(*turns, tools=[WEATHER, CLOCK])
        built_in = chat(*turns, tools=[WEATHER, CLOCK], template="qwen")
        assert prompter_for("qwen2.5-instruct").render(request) == prompter_for("qwen3").render(built_in)


@pytest.mark.parametrize("name", ALL)
def test_no_text_is_lost(prompter_for, name):
    parts = [{"type": "text", "text": "Part1"}, {"type": "text", "text": "Part2"}]
    empty_calls = {"role": "assistant", "content": "Reply", "tool_calls": []}
    turns = [("developer", "Dev"), ("system", "Sys"), ("user", parts), empty_calls, ("system", "Late"), "One", "Two"]
    request = chat(*turns, ("system", "Last"), tools=[])
    before = copy.deepcopy(request)
    text = prompter_for(name).render(request).text
    assert [
        word for word in ("Dev", "Sys", "Part1\nPart2", "Reply", "Late", "One", "Two", "Last") if word not in text
    ] == []
    assert request == before


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_tool_round_keeps_everything(prompter_for, name):
    text = prompter_for(name).render(chat(*tool_round("北京", "Oslo"), tools=[WEATHER, CLOCK])).text
    assert [word for word in ("Sys", "Ask", "北京", "Oslo", "Rain0", "Rain1", "clock") if word not in text] == []
    assert '\\"city' not in text


@pytest.mark.parametrize("name", WITH_CALLS)
def test_text_beside_a_call_is_kept_or_its_loss_logged(prompter_for, name, caplog):
    turns = tool_round("Oslo")
    turns[2]["content"] = "Let me look."
    text = prompter_for(name).render(chat(*turns, ("assistant", "Wet."), "Thanks", tools=[WEATHER])).text
    lost = [word for word in ("Let me look.", "Oslo", "Rain0", "Wet.", "Thanks") if word not in text]
    assert (lost, len(caplog.messages)) == ((["Let me look."], 1) if "mistral" in name else ([], 0))


@pytest.mark.parametrize("name", NO_TOOLS)
def test_tools_are_refused_where_they_would_be_dropped(prompter_for, name):
    with pytest.raises(RequestError) as caught:
        prompter_for(name).render(chat("Q", tools=[WEATHER]))
    assert (caught.value.subcode, caught.value.param) == ("no_tool_support", "tools")
    assert prompter_for(name).render(chat("Q", tools=[WEATHER], tool_choice="none")) == prompter_for(name).render(
        chat("Q")
    )


@pytest.mark.parametrize("name", ["smollm3", "phi-3.5-mini-instruct", "granite-3.3-instruct"])
def test_past_calls_are_refused_where_they_would_be_dropped(prompter_for, name):
    with pytest.raises(RequestError) as caught:
        prompter_for(name).render(chat(*tool_round("Oslo")))
    assert (caught.value.subcode, caught.value.param) == ("no_tool_support", "messages")


def test_deepseek_gets_arguments_as_text(prompter_for):
    assert (
        '```json\n{"city": "北京"}\n```'
        in prompter_for("deepseek-r1-distill-qwen").render(chat(*tool_round("北京"))).text
    )


def test_parallel_calls_are_retold_for_a_template_that_takes_one(tmp_path):
    template = (
        "{% for m in messages %}{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one') }}"
        "{% endif %}{{ m.content }}{{ m.tool_calls[0].function.arguments.values() | first if m.tool_calls }};"
        "{% endfor %}"
    )
    prompter = make_prompter(write_byte_level(tmp_path, template))
    assert prompter.render(chat(*tool_round("Rome", "Oslo"))).text == "Sys;Ask;Rome;Rain0;Oslo;Rain1;"


def test_a_template_with_no_system_role_gets_it_in_the_first_turn(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'system' or m.content == 'bad' %}{{ raise_exception('Not so!') }}"
        "{% endif %}{% generation %}[{{ m.content }}]{% endgeneration %}{% endfor %}"
    )
    prompter = make_prompter(write_byte_level(tmp_path, template))
    assert prompter.render(chat(("system", "S"), "Q")).text == "[S\n\nQ]"
    with pytest.raises(RequestError, match="Not so!"):
        prompter.render(chat("bad"))


@pytest.mark.parametrize("name", ["minimind-3", "qwen3", "qwen3.5", "smollm3", "deepseek-r1-distill-qwen"])
@pytest.mark.parametrize("on", [True, False])
def test_every_thinking_switch_reaches_every_template(prompter_for, name, on):
    ways = [{"thinking": on}, {"template_args": {"enable_thinking": on}}, {"template_args": {"open_thinking": on}}]
    (text,) = {prompter_for(name).render(chat("Q", **way)).text for way in ways}
    assert text.rstrip().endswith("</think>") != on


def test_the_recorded_thinking_mode_is_the_default(byte_level):
    prompter = make_prompter(byte_level, record_of(template="qwen3", thinking=False))
    assert prompter.render(chat("Q")).text.endswith("assistant\n<think>\n\n</think>\n\n")
    assert prompter.render(chat("Q", thinking=True)).text.endswith("assistant\n")


def test_old_reasoning_reaches_the_template_under_either_name(prompter_for):
    turn = {"role": "assistant", "content": "A", "reasoning": "Hmm"}
    assert "<think>\nHmm\n</think>\n\nA" in prompter_for("minimind-3").render(chat("Q", turn, "R")).text


def test_strip_system_removes_them_all_and_logs_the_count(byte_level, caplog):
    prompter = make_prompter(byte_level, template="markers", strip_system=True)
    with caplog.at_level(logging.INFO, "llmctl"):
        assert prompter.render(chat(("system", "S"), "Q", ("developer", "D"))).text == "<|user|>\nQ\n<|assistant|>\n"
    assert caplog.messages == ["Removed 2 system message(s)."]
    with pytest.raises(RequestError) as caught:
        prompter.render(chat(("system", "S")))
    assert caught.value.subcode == "only_system"


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        (chat(), "messages"),
        (Request(messages="Hi"), "messages"),
        (Request(messages=["Hi"]), "messages[0]"),
        (chat(("robot", "Hi")), "messages[0].role"),
        (chat(([], "Hi")), "messages[0].role"),
        (chat(("user", None)), "messages[0].content"),
        (chat("Hi", ("user", 5)), "messages[1].content"),
        (chat(("user", [{"type": "image_url", "image_url": {}}])), "messages[0].content[0]"),
        (chat(("user", [{"type": "text"}])), "messages[0].content[0]"),
        (chat({"role": "assistant", "tool_calls": [call("a", [1])]}), "messages[0].tool_calls[0].function.arguments"),
        (chat({"role": "assistant", "tool_calls": [5]}), "messages[0].tool_calls[0]"),
        (chat("Hi", tools={"a": 1}), "tools"),
        (chat("Hi", tools=[{"type": "web_search"}]), "tools[0]"),
        (chat("Hi", tools=[{"function": {"name": "f", "parameters": 5}}]), "tools[0].function.parameters"),
        (chat("Hi", tools=[CLOCK, CLOCK]), "tools"),
        (Request(prompt="Hi", tools=[CLOCK]), "tools"),
        (chat("Hi", tool_choice="required"), "tool_choice"),
        (chat("Hi", tools=[CLOCK], tool_choice="always"), "tool_choice"),
        (chat("Hi", tools=[CLOCK], tool_choice={"type": "function", "function": {"name": "f"}}), "tool_choice"),
        (chat("Hi", template_args={"chat_template": "{{ 1 }}"}), "chat_template_kwargs"),
        (chat("Hi", template_args={"enable_thinking": "no"}), "chat_template_kwargs"),
        (chat("Hi", template_args=[1]), "chat_template_kwargs"),
    ],
)
def test_bad_input_names_its_field(byte_level, request_, param):
    with pytest.raises(RequestError) as caught:
        make_prompter(byte_level, template="chatml").render(request_)
    assert caught.value.param == param
