"""What other local servers, or the SDKs' types, take from a client."""

import csv
import json
import re

import pytest
from transformers import AutoTokenizer

from support.cli import invoke
from support.server import running_server

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"n": {"const": 42}}, "required": ["n"], "additionalProperties": False}
SHOW = "[[{prompt}]]"


def function(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}


def calling(name, **arguments):
    return f"[[<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>]]"


def prompt_of(server, messages, **fields):
    reply = server.post("/tokenize", messages=messages, return_prompt=True, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["prompt"]


@pytest.fixture(scope="module")
def real(tiny_adapter):
    with running_server("-a", tiny_adapter, "--threads", 1, "--temperature", 0, "--max-tokens", 40) as server:
        yield server


def said(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"json_schema": SCHEMA},
        {"guided_json": json.dumps(SCHEMA), "response_format": {"type": "json_object"}},
        {"structured_outputs": {"json": SCHEMA, "regex": None, "disable_any_whitespace": False}},
    ],
)
def test_a_schema_holds_however_it_is_spelled(real, fields):
    assert json.loads(said(real.chat("Hi", **fields | {"max_tokens": 200}))) == {"n": 42}


@pytest.mark.parametrize("pattern", [r"[0-9]{3}/(猫|狗)", r"^a\.b+?c$", 'x"\\n/', "(?i)yes|no"])
def test_a_regex_holds_the_whole_answer(real, pattern):
    bias = {"logit_bias": {str(real.post("/tokenize", prompt="c").json()["tokens"][0]): 10}}
    for fields in ({"guided_regex": pattern}, {"structured_outputs": {"regex": pattern}}):
        assert re.fullmatch(pattern, said(real.chat("Hi", **fields, **bias)))
    assert re.fullmatch(
        pattern, real.post("/v1/completions", prompt="a", guided_regex=pattern, **bias).json()["choices"][0]["text"]
    )


def test_structured_choices(real):
    assert said(real.chat("Hi", structured_outputs={"choice": ["red", "blue"]})) in ("red", "blue")


def test_a_begun_answer_goes_on_as_it_would_have(real, tiny_base):
    messages = [*HI, {"role": "assistant", "content": "The capital is "}]
    ids = AutoTokenizer.from_pretrained(tiny_base).apply_chat_template(messages, continue_final_message=True)[
        "input_ids"
    ]
    wanted = real.post("/v1/completions", prompt=ids).json()["choices"][0]["text"]
    marked = [*HI, messages[1] | {"prefix": True}]
    assert real.post("/tokenize", messages=marked).json()["tokens"] == ids
    assert said(real.post("/v1/chat/completions", messages=marked)) == wanted
    vllm = {"continue_final_message": True, "add_generation_prompt": False}
    assert said(real.post("/v1/chat/completions", messages=messages, **vllm)) == wanted
    assert real.anthropic.messages.create(model="lora", messages=messages, max_tokens=40).content[0].text == wanted
    assert prompt_of(real, messages).endswith("is <|im_end|>\n<|im_start|>assistant\n")
    assert prompt_of(real, [*marked, *HI]) == prompt_of(real, [*messages, *HI])


def test_minus_one_tokens_is_the_rest_of_the_context(real):
    for key in ("max_tokens", "n_predict"):
        assert real.chat("Hi", ignore_eos=True, **{key: -1}).json()["usage"]["total_tokens"] == 512


def test_llama_cpps_samplers_pass_while_they_are_off(parrot):
    reply = parrot.chat("[[{sampling}]]", repeat_penalty=1.25, mirostat=0, typical_p=1.0, top_n_sigma=-1, lora=[])
    assert json.loads(said(reply))["repetition_penalty"] == 1.25


def test_broken_arguments_of_an_earlier_call_reach_the_prompt(parrot):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"city": "Par'}}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Bad JSON"}]
    assert json.dumps({"raw_arguments": '{"city": "Par'}) in prompt_of(parrot, messages, tools=[function("f")])


def test_refusals_and_old_style_calls_stay_in_the_history(parrot):
    def history(**answer):
        return prompt_of(parrot, [*HI, {"role": "assistant", **answer}, *HI])

    assert history(refusal="No.") == history(content=[{"type": "refusal", "refusal": "No."}]) == history(content="No.")
    assert history(function_call={"name": "f", "arguments": "{}"}) == history(tool_calls=[function("f")])
    earlier = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    reply = parrot.openai.responses.create(model="m", input=[*HI, earlier, {"role": "user", "content": SHOW}])
    assert "assistant\nNo.<|im_end|>" in bytes.fromhex(reply.output_text).decode()


def test_allowed_tools_are_the_only_ones(parrot):
    tools = [function("first"), function("second")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    assert prompt_of(parrot, HI, tools=tools, tool_choice=choice) == prompt_of(parrot, HI, tools=tools[1:])
    flat = [{"type": "function", "name": name} for name in ("first", "second")]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": flat[1:]}
    for name, kind in (("first", "message"), ("second", "function_call")):
        assert (
            parrot.openai.responses.create(model="m", input=calling(name), tools=flat, tool_choice=choice)
            .output[0]
            .type
            == kind
        )


TOOLS = [
    {
        "type": "namespace",
        "name": "mcp__docs__",
        "description": "Manuals.",
        "tools": [{"type": "function", "name": "find"}],
    },
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}},
    {"type": "web_search"},
]


@pytest.mark.parametrize("streamed", [False, True])
def test_namespaced_and_custom_tools_are_shown_called_and_replayed(parrot, streamed):
    def ask(given):
        if not streamed:
            return parrot.openai.responses.create(model="m", input=given, tools=TOOLS, max_output_tokens=9999)
        with parrot.openai.responses.stream(model="m", input=given, tools=TOOLS, max_output_tokens=9999) as stream:
            return stream.get_final_response()

    (find,), (patch,) = ask(calling("mcp__docs__find", q="a")).output, ask(calling("patch", input="*** 改\n")).output
    assert (find.type, find.namespace, find.name, json.loads(find.arguments)) == (
        "function_call",
        "mcp__docs__",
        "find",
        {"q": "a"},
    )
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "*** 改\n")
    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": SHOW} for call in (find, patch)]
    calls = [call.model_dump(exclude_none=True, exclude={"parsed_arguments"}) for call in (find, patch)]
    reply = ask([*HI, *calls, *results])
    prompt = bytes.fromhex(reply.output_text).decode()
    assert prompt.count('"mcp__docs__find"') == prompt.count('"patch"') == 2
    assert all(text in prompt for text in ("Manuals.", "lark grammar", '{"input": "*** 改\\n"}'))
    assert "web_search" in reply.warning and "web_search" not in prompt


def test_responses_gives_the_scores_that_chat_does(real):
    held = {"extra_body": {"guided_regex": "[a-z]{5}"}, "model": "lora", "top_logprobs": 2}
    wanted = real.openai.chat.completions.create(messages=HI, logprobs=True, **held).choices[0].logprobs.content[:5]
    with real.openai.responses.stream(input=HI, include=["message.output_text.logprobs"], **held) as stream:
        streamed = [
            each.logprob for event in stream if event.type == "response.output_text.delta" for each in event.logprobs
        ]
        whole = stream.get_final_response().output[0].content[0].logprobs
    assert [each.model_dump() for each in whole] == [each.model_dump() for each in wanted]
    assert streamed == [each.logprob for each in wanted]


def test_text_documents_are_part_of_the_message(parrot):
    document = {
        "type": "document",
        "title": "Memo",
        "source": {"type": "text", "media_type": "text/plain", "data": "北京"},
    }
    found = {"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "C"}]}
    content, hosted = (
        [document, found, {"type": "text", "text": SHOW}],
        {"type": "web_search_20250305", "name": "web_search"},
    )
    reply = parrot.anthropic.messages.create(
        model="m", max_tokens=999, messages=[{"role": "user", "content": content}], tools=[hosted]
    )
    assert f"user\nMemo\n北京\nT\nS\nC\n{SHOW}" in bytes.fromhex(reply.content[0].text).decode()
    assert "web_search_20250305" in reply.warning


def test_a_batch_row_for_responses_gets_what_the_route_gives(real, tiny_adapter, tmp_path):
    body = {"input": "Hi", "max_output_tokens": 4, "temperature": 0, "guided_regex": "[a-z]{9}", "top_logprobs": 1}
    (tmp_path / "in.jsonl").write_text(
        json.dumps({"custom_id": "a", "url": "/v1/responses", "body": body}), encoding="utf-8"
    )
    done = invoke(
        "generate", "-a", tiny_adapter, "-i", "in.jsonl", "-o", "out.jsonl", "--table", "out.csv", cwd=tmp_path
    )
    ours = json.loads((tmp_path / "out.jsonl").read_text(encoding="utf-8"))["response"]["body"]
    wanted = real.post("/v1/responses", **body).json()
    assert done.returncode == 0 and (ours["status"], ours.keys()) == ("incomplete", {*wanted, "confidence"})
    assert ours["output"][0]["content"] == wanted["output"][0]["content"]
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["answer"], row["finish_reason"]) == (ours["output"][0]["content"][0]["text"], "length")
