"""Bad requests, the security checks and the limits."""

import json
import re
import socket

import httpx2
import openai
import pytest

from llmctl.core import limits

HI = [{"role": "user", "content": "hi"}]
CHAT, COMPLETE, RESPOND, MESSAGE = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
JSON = {"Content-Type": "application/json"}
GOOD = {
    CHAT: {"messages": HI},
    COMPLETE: {"prompt": "hi"},
    RESPOND: {"input": "hi"},
    MESSAGE: {"messages": HI, "max_tokens": 5},
    "/tokenize": {"prompt": "hi"},
    "/detokenize": {"tokens": [5]},
}
FIELDS = """model stream n tools tool_choice response_format logprobs echo stop seed logit_bias messages prompt input
    system thinking reasoning text instructions stop_sequences output_config chat_template_kwargs tokens
    json_schema guided_json structured_outputs continue_final_message include n_predict mirostat"""
BAD = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["hi"]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "wizard", "content": "hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
    (CHAT, {"messages": [{"role": "user", "content": "\ud83d"}]}, "messages"),
    (CHAT, {"model": 5}, "model"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"top_p": "high"}, "top_p"),
    (CHAT, {"max_completion_tokens": -2}, "max_completion_tokens"),
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": limits.CHOICES + 1}, "n"),
    (CHAT, {"stop": ["x"] * (limits.STOP_STRINGS + 1)}, "stop"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"logit_bias": {"9999": 1}}, "logit_bias"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, {"chat_template_kwargs": {"eos_token": "x"}}, "chat_template_kwargs"),
    (CHAT, {"guided_regex": "(a"}, "guided_regex"),
    (CHAT, {"guided_regex": 5}, "guided_regex"),
    (CHAT, {"guided_json": "{"}, "guided_json"),
    (CHAT, {"guided_regex": "a", "json_schema": {}}, "json_schema"),
    (CHAT, {"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs.grammar"),
    (CHAT, {"continue_final_message": True}, "continue_final_message"),
    (CHAT, {"messages": [*HI, {"role": "assistant", "content": "{", "prefix": True}], "json_schema": {}}, "messages"),
    (CHAT, {"mirostat": 2}, "mirostat"),
    (CHAT, {"stream_options": 5}, "stream_options"),
    (COMPLETE, {"prompt": []}, "prompt"),
    (COMPLETE, {"prompt": ""}, "prompt"),
    (COMPLETE, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETE, {"prompt": [[5], [99999]]}, "prompt"),
    (COMPLETE, {"prompt": ["a"] * 5, "n": limits.CHOICES}, "n"),
    (COMPLETE, {"suffix": "x"}, "suffix"),
    (RESPOND, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPOND, {"input": []}, "input"),
    (RESPOND, {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
    (RESPOND, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
    ("/tokenize", {"messages": HI, "chat_template": "{{ 1 }}"}, "chat_template"),
    ("/detokenize", {"tokens": [-1]}, "tokens"),
]


@pytest.mark.parametrize(("path", "fields", "param"), BAD)
def test_a_bad_field_is_named_before_any_stream_and_in_either_language(parrot, path, fields, param):
    body = json.dumps(GOOD[path] | fields | {"stream": True})
    response = parrot.http.post(path, content=body, headers=JSON)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert response.json()["detail"] == error["message"]
    chinese = parrot.http.post(path, content=body, headers=JSON | {"Accept-Language": "zh-CN,zh;q=0.9,en;q=0.8"})
    assert re.search("[一-鿿]", text := chinese.json()["detail"]) and "无效：" not in text, text


@pytest.mark.parametrize("path", GOOD)
def test_no_field_of_any_type_is_a_server_error(parrot, path):
    for field in FIELDS.split():
        for value in (1.5, "x", [[]], [{"type": [], "role": {}}], {"type": {}, "format": {}}):
            response = parrot.post(path, **GOOD[path] | {field: value})
            assert response.status_code in (200, 400), (field, value, response.text)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"a": NaN}', b"[" * 10**5, '{"a": "你"}'.encode("gbk")], ids=len)
def test_a_body_that_is_no_json_object_is_refused(parrot, body):
    response = parrot.http.post(CHAT, content=body, headers=JSON)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_on_windows_is_read(parrot, encoding):
    response = parrot.http.post(COMPLETE, content='{"prompt": "[[你]]"}\r\n'.encode(encoding), headers=JSON)
    assert response.json()["choices"][0]["text"] == "你"


def test_a_long_prompt_is_refused_in_the_words_that_clients_look_for(parrot):
    messages = [{"role": "user", "content": "a" * 50_000}]
    with pytest.raises(openai.BadRequestError) as caught:
        parrot.openai.chat.completions.create(model="m", messages=messages, stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert caught.value.body["message"].startswith("This model's maximum context length is 50000")
    reply = parrot.post(MESSAGE, messages=messages, max_tokens=1).json()
    assert reply["type"] == "error" and reply["error"]["message"].startswith("prompt is too long")


def test_messages_names_its_own_fields(parrot):
    for fields, name in [
        ({"stop_sequences": [1]}, "stop_sequences"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "messages[0].content[0].type"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "url"}}]}]},
            "messages[0].content[0].source.type",
        ),
    ]:
        error = parrot.post(MESSAGE, **GOOD[MESSAGE] | fields).json()["error"]
        assert error["type"] == "invalid_request_error" and error["message"].startswith(f"{name} must")


def test_everything_but_health_needs_the_key(parrot):
    with httpx2.Client(base_url=parrot.url, trust_env=False) as stranger:
        assert stranger.get("/health").status_code == 200
        for path in ("/v1/models", "/metrics", "/v1/health", "/tokenizer_info", "/health/", "/nowhere"):
            assert stranger.get(path).status_code == 401
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "sesame"}, {"x-api-key": b"\xff"}):
            assert stranger.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code == 401
        assert stranger.get("/v1/models", headers={"x-api-key": "sesame"}).status_code == 200
    assert "sesame" not in parrot.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Host": "BOX.lan"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "localhost/health?"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Cookie": "a" * limits.HEADER_BYTES}, 431),
    ],
)
def test_headers_are_checked(parrot, headers, status):
    response = parrot.chat("hi", headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers and response.headers["x-request-id"]


def test_a_large_body_is_refused_with_or_without_its_length(parrot):
    data = b" " * (limits.BODY_BYTES + 1)
    for content in (data, iter([data])):
        assert parrot.http.post(CHAT, content=content, headers=JSON).status_code == 413


def test_headers_that_never_end_are_not_buffered(parrot):
    with socket.create_connection(("127.0.0.1", parrot.http.base_url.port), 60) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nCookie: ")
        with pytest.raises(ConnectionError):
            for _ in range(64):
                client.sendall(b"a" * limits.MIB)


@pytest.mark.parametrize(("depth", "status"), [(limits.BODY_DEPTH, 200), (limits.BODY_DEPTH + 1, 400)])
def test_nesting_is_limited(parrot, depth, status):
    body = '{"prompt": "a", "unknown": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
    assert parrot.http.post("/tokenize", content=body, headers=JSON).status_code == status


@pytest.mark.parametrize(("path", "unit"), [(COMPLETE, "a b"), (COMPLETE, [5, 6]), ("/tokenize", "a b")])
def test_a_huge_text_is_refused_before_it_is_tokenized_whole(parrot, path, unit):
    error = parrot.post(path, {"Accept-Language": "zh"}, prompt=unit * limits.TEXT_TOKENS).json()["error"]
    assert error["code"] == "context_length_exceeded" and f"超过 {limits.TEXT_TOKENS} " in error["message"]


def test_unknown_routes_and_methods_get_the_error_body(parrot):
    assert parrot.http.get("/chat/completions").json()["error"]["code"] == "route_not_found"
    assert parrot.http.get(CHAT).json()["error"]["code"] == "method_not_allowed"


def test_adapters_cannot_be_changed_unless_asked_for(parrot, tiny_adapter):
    response = parrot.post("/v1/load_lora_adapter", lora_name="x", lora_path=str(tiny_adapter))
    assert response.status_code == 403 and "--adapter-dir" in response.text
    assert parrot.post("/v1/unload_lora_adapter", lora_name="x").status_code == 403
