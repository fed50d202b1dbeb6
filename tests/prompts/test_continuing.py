"""An answer that the client has begun, and a template's own variables."""

import pytest
from transformers import AutoTokenizer

from llmctl.core.errors import RequestError
from llmctl.core.events import Reasoning, Text
from llmctl.core.request import Request, Sampling
from llmctl.planning.planner import make_plan
from llmctl.prompts.prompter import Prompter
from llmctl.settings import Settings

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go"}]
TEMPLATES = ["qwen2.5-instruct", "qwen3", "qwen3.5", "deepseek-r1-distill-qwen", "phi-3.5-mini-instruct", "smollm3"]


def prompter_of(base, template):
    return Prompter(make_plan(Settings(model=str(base), template=str(template))).models["base"].prompt)


def begun(content, **more):
    return Request(messages=[*CHAT, {"role": "assistant", "content": content, "prefix": True, **more}])


def read(prompter, request, text):
    reader = prompter.reader(request, prompter.render(request), Sampling())
    events = [event for token in prompter.encode(text) for event in reader.push(token)] + reader.close()
    return tuple("".join(event.text for event in events if isinstance(event, kind)) for kind in (Reasoning, Text))


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_that_of_transformers(tiny_base, corpus, name):
    path, request = corpus / "templates" / f"{name}.jinja", begun("It is 北")
    options = {"chat_template": path.read_text(encoding="utf-8"), "continue_final_message": True, "tokenize": False}
    prompter = prompter_of(tiny_base, path)
    assert prompter.render(request).text == AutoTokenizer.from_pretrained(tiny_base).apply_chat_template(
        request.messages, **options
    )
    assert read(prompter, request, " so") == ("", " so")


@pytest.mark.parametrize("name", ["alpaca", "markers", "llama3", "gemma", "chatml"])
def test_a_built_in_format_keeps_the_spaces_at_the_join(tiny_base, name):
    prompter = prompter_of(tiny_base, name)
    assert prompter.render(begun("It is: ")).text.endswith("It is: ")
    assert prompter.render(begun("")) == prompter.render(Request(messages=CHAT))
    assert read(prompter, begun("It is:"), " so") == ("", " so")


@pytest.mark.parametrize("request_", [begun("<think>\nHmm"), begun("", reasoning_content="Hmm")])
def test_a_begun_thought_goes_on(tiny_base, request_):
    prompter = prompter_of(tiny_base, "qwen3")
    assert prompter.render(request_).text.endswith("assistant\n<think>\nHmm")
    assert read(prompter, request_, "m.</think>\n\nYes") == ("m.", "Yes")


def test_a_template_gets_its_own_variables_and_keeps_ours(tiny_base, tmp_path):
    (path := tmp_path / "own.jinja").write_text(
        "{{ persona.name }}{{ messages[0].content }}{{ eos_token }}", encoding="utf-8"
    )
    prompter = prompter_of(tiny_base, path)
    given = {"persona": {"name": "{{ x }}"}, "unused": True}
    assert prompter.render(Request(messages=CHAT, template_args=given)).text == "{{ x }}Hi<|im_end|>"
    for name in (*prompter.variables, "messages", "tools", "add_generation_prompt", "token_cut", "range"):
        with pytest.raises(RequestError) as caught:
            prompter.render(Request(messages=CHAT, template_args={name: "x"}))
        assert caught.value.subcode == "reserved_key"
