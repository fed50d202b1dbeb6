"""The server on real weights, against transformers + peft."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pytest
from pydantic import BaseModel

from support.server import frames, running_server
from support.tiny import make_tokenizer, reference_logprobs, reference_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK's word on /v1/completions.
HI = [{"role": "user", "content": "hi"}]
TOKENIZER = make_tokenizer()
IDS = TOKENIZER.encode("Hello, 世界")


class Verdict(BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


@pytest.fixture(scope="module")
def roomy_base(tiny_base, tmp_path_factory):
    """tiny_base, with room for a list of tools at one token a byte."""
    folder = shutil.copytree(tiny_base, tmp_path_factory.mktemp("roomy") / "tiny")
    config = json.loads((folder / "config.json").read_bytes()) | {"max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


@pytest.fixture(scope="module", params=["fast", "transformers"])
def server(request, tiny_adapter, other_adapter, roomy_base):
    options = (
        "-m",
        roomy_base,
        "--runner",
        request.param,
        "--dtype",
        "auto" if request.param == "fast" else "fp32",  # The fast runner's auto is the same on every CPU.
        "--device",
        "cpu",
        "--quant",
        "none",
        "--template",
        "chatml",
    )
    with running_server("-a", f"one={tiny_adapter}", "-a", f"two={other_adapter}", *options) as running:
        yield running


@pytest.fixture(scope="module")
def expected(tiny_base, tiny_adapter, other_adapter):
    adapters = {"base": None, "one": tiny_adapter, "two": other_adapter}
    return {name: reference_logprobs(reference_model(tiny_base, path), IDS) for name, path in adapters.items()}


def test_each_name_scores_a_prompt_as_its_reference_does_while_all_run_at_once(server, expected):
    def score(name):
        options = {"echo": True, "max_tokens": 1, "logprobs": 1, "temperature": 0, "seed": 1234}  # As lm-eval asks.
        return server.openai.completions.create(model=name, prompt=[IDS], **options).choices[0]

    with ThreadPoolExecutor() as pool:
        choices = dict(zip(expected, pool.map(score, expected), strict=True))
    for name, choice in choices.items():
        scores, rows = choice.logprobs, expected[name]
        wanted = [*rows[np.arange(len(IDS) - 1), IDS[1:]], rows[-1].max()]
        assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(wanted, abs=0.1)
        assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())
        assert choice.text.startswith("Hello, 世界") and scores.text_offset == [*range(7), 7, 7, 7, 8, 8, 8, 9]
    assert np.abs(expected["one"] - expected["two"]).mean() > 0.3 < np.abs(expected["one"] - expected["base"]).mean()


def test_an_end_of_turn_token_is_scored_too(server):
    body = {"prompt": IDS, "echo": True, "max_tokens": 1, "logprobs": 1, "logit_bias": {"2": 100}}
    choice = server.post("/v1/completions", **body).json()["choices"][0]
    assert (choice["finish_reason"], len(choice["logprobs"]["token_logprobs"])) == ("stop", len(IDS) + 1)
    longer = server.post("/v1/completions", **body | {"max_tokens": 4, "ignore_eos": True}).json()
    assert (longer["choices"][0]["finish_reason"], longer["usage"]["completion_tokens"]) == ("length", 4)


def test_streamed_scores_are_the_plain_ones(server):
    body = {"prompt": IDS, "echo": True, "max_tokens": 12, "logprobs": 2, "temperature": 0}
    plain = server.post("/v1/completions", **body).json()["choices"][0]
    pieces = [chunk["choices"][0] for chunk in frames(server.post("/v1/completions", **body, stream=True))[:-1]]
    assert "".join(piece["text"] for piece in pieces) == plain["text"]
    for key in ("tokens", "text_offset"):
        assert [x for piece in pieces if piece["logprobs"] for x in piece["logprobs"][key]] == plain["logprobs"][key]

    options = {"model": "one", "messages": HI, "max_tokens": 12, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    reply = server.openai.chat.completions.create(**options)
    chunks = [chunk.choices[0].logprobs for chunk in server.openai.chat.completions.create(**options, stream=True)]
    whole, streamed = reply.choices[0].logprobs.content, [s for chunk in chunks if chunk for s in chunk.content]
    assert len(whole) == reply.usage.completion_tokens and [s.bytes for s in whole] == [s.bytes for s in streamed]
    assert all(len(s.top_logprobs) == 3 and s.top_logprobs[0].logprob == s.logprob for s in whole)


def test_a_seed_repeats_and_its_choices_differ(server):
    def texts():
        reply = server.chat("hi", n=3, seed=7, temperature=1, max_tokens=12, ignore_eos=True).json()
        return [choice["message"]["content"] for choice in reply["choices"]]

    assert (first := texts()) == texts() and len(set(first)) == 3


def test_penalties_act_on_biased_tokens(server):
    def text(**options):
        bias = {str(token): 100 for token in TOKENIZER.encode("abcdefgh")}
        body = {"prompt": IDS, "max_tokens": 24, "temperature": 0, "logit_bias": bias}
        return server.post("/v1/completions", **body, **options).json()["choices"][0]["text"]

    assert set(text()) <= set("abcdefgh")
    assert len(set(text(frequency_penalty=2, presence_penalty=2))) > len(set(text(frequency_penalty=-2)))


def test_the_sdks_parse_helpers_get_their_type_from_a_random_model(server):
    chat = {"model": "one", "messages": HI}
    assert isinstance(
        server.openai.chat.completions.parse(**chat, response_format=Verdict).choices[0].message.parsed, Verdict
    )
    with server.openai.chat.completions.stream(**chat, response_format=Verdict) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Verdict)
    assert isinstance(
        server.openai.responses.parse(model="two", input="hi", text_format=Verdict).output_parsed, Verdict
    )
    with server.openai.responses.stream(model="two", input="hi", text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)
    assert isinstance(
        server.anthropic.messages.parse(**chat, max_tokens=300, output_format=Verdict).parsed_output, Verdict
    )


def test_json_object_is_enforced(server):
    closing = {str(TOKENIZER.encode("}")[0]): 100}
    reply = server.chat("hi", response_format={"type": "json_object"}, logit_bias=closing).json()
    assert json.loads(reply["choices"][0]["message"]["content"]) == {}


def test_models_are_listed_and_an_unknown_name_lists_them(server):
    models = {model.id: model.parent for model in server.openai.models.list()}
    assert models == {"one": "base", "two": "base", "base": None}
    assert (
        server.openai.models.retrieve("two").max_model_len
        == server.post("/tokenize", prompt="").json()["max_model_len"]
    )
    assert server.chat("hi", max_tokens=1).json()["model"] == "one"
    with pytest.raises(openai.NotFoundError, match="one, two, base"):
        server.openai.chat.completions.create(model="three", messages=HI)


def test_a_named_tool_is_forced_in_each_protocol(server):
    schema = Verdict.model_json_schema() | {"additionalProperties": False}
    function = {"name": "judge", "parameters": schema}
    options = {"model": "one", "parallel_tool_calls": False}
    chat = server.openai.chat.completions.create(
        **options, messages=HI, tools=[{"type": "function", "function": function}], tool_choice="required"
    )
    Verdict.model_validate_json(chat.choices[0].message.tool_calls[0].function.arguments)
    response = server.openai.responses.create(
        **options,
        input="hi",
        tools=[{"type": "function", **function}],
        tool_choice={"type": "function", "name": "judge"},
    )
    Verdict.model_validate_json(response.output[0].arguments)
    choice = {"type": "tool", "name": "judge", "disable_parallel_tool_use": True}
    message = server.anthropic.messages.create(
        model="one", messages=HI, max_tokens=300, tools=[{"name": "judge", "input_schema": schema}], tool_choice=choice
    )
    Verdict.model_validate(message.content[0].input)
