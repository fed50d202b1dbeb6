"""The reasoning effort that a template is given, and what a template leaves out."""

import subprocess
import sys

import pytest

from llmctl.prompts.messages import read_chat
from support.prompting import chat, make_prompter, write_byte_level

SHOWS = "{{ messages[0].content }} {{ reasoning_effort }}"
ONLY_TWO = "{% if reasoning_effort | default('none') not in ('none', 'high') %}{{ raise_exception('No') }}{% endif %}"


@pytest.mark.parametrize(
    ("start", "given"),
    [
        ("", {"none": "none", "minimal": "minimal", "max": "max", "deep": "deep"}),
        ("<|channel|>", {"none": "low", "minimal": "low", "medium": "medium", "xhigh": "high"}),
        (ONLY_TWO, {"none": "none", "low": "high", "max": "high"}),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_knows(tmp_path, start, given):
    prompter = make_prompter(write_byte_level(tmp_path, start + SHOWS))
    assert {asked: prompter.render(chat("Q", reasoning_effort=asked)).text.split()[-1] for asked in given} == given


def test_a_template_variable_is_passed_as_it_is_and_comes_first(tmp_path):
    prompter = make_prompter(write_byte_level(tmp_path, "<|channel|>" + SHOWS))
    request = chat("Q", reasoning_effort="low", template_args={"reasoning_effort": "max"})
    assert prompter.render(request).text.endswith("Q max")


LOSES_TEXT = """
{%- for m in messages %}
{%- if loop.previtem and loop.previtem.role == m.role %}{{ raise_exception("Roles must alternate") }}{% endif %}
{{- m.tool_calls | tojson if m.tool_calls else m.content }}
{%- endfor %}"""
CALL = {"role": "assistant", "content": "Let me look.", "tool_calls": [{"name": "weather"}]}


def test_text_that_is_left_out_is_a_warning_and_the_library_prints_nothing(tmp_path):
    prompter = make_prompter(write_byte_level(tmp_path, LOSES_TEXT))
    assert prompter.warning(read_chat(chat("Q", CALL, ("tool", "Rain"))))
    assert not prompter.warning(read_chat(chat("Q", CALL | {"content": ""}, ("tool", "Rain"))))

    program = f"""
from llmctl.plan import PromptSpec
from llmctl.prompts.template import ChatTemplate
from llmctl.core.request import Request
template = ChatTemplate(PromptSpec(tokenizer=None, template_name="base", template={LOSES_TEXT!r}), {{}})
print(template.render(Request(messages={chat("Q", CALL, ("tool", "Rain")).messages!r})))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == ""
    assert "Rain" in done.stdout and "Let me look." not in done.stdout
