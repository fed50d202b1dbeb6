"""What a trainer's names and settings mean for the prompt. tests/trainers compares them with the trainers' own ids."""

import json
import re
from dataclasses import replace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from llmctl.core.request import Request
from llmctl.fingerprint.v1_templates import template_as_in_0_1
from llmctl.prompts import formats, sample
from llmctl.prompts.choose import choose_prompt
from llmctl.prompts.formats import catalog
from llmctl.settings.intent import LoadSettings
from support.prompting import chat, joined, make_prompter, read, record_of, write_byte_level
from support.trainers import ARGUMENTS, CHATS, TOOLS

OPENER = "<|im_start|>assistant\n"
EMPTY = "<think>\n\n</think>\n\n"
THOUGHT = "<think>\nHm.\n</think>\n\n"
TURNS = ("Q1", ("assistant", "A1"), "Q2")
# Their markers are given as ids, which the corpus's tokenizer lacks. swift's own chat leaves its raw format unused.
NOT_COMPARABLE = {"llamafactory:chatglm3", "llamafactory:yuan", "swift:dummy", "swift:_all"}


def swift(template="qwen3", **fields):
    return record_of(trainer="ms-swift", template=template, **fields)


def choose(folder, record, adapter=None, **settings):
    return choose_prompt(LoadSettings(**settings), adapter, folder, record)


def ending(folder, record, thinking=None, **settings):
    return make_prompter(folder, record, **settings).render(chat("Q", thinking=thinking)).text.partition(OPENER)[2]


def undated(text):
    return re.sub(r"\d\d \w+ \d{4}|\d{4}-\d\d-\d\d", "DATE", text)


@pytest.mark.parametrize(("trainer", "file"), [("llamafactory", "llamafactory-0.9.5"), ("swift", "ms-swift-4.6.0")])
def test_every_prompt_of_the_corpus(corpus, tmp_path, trainer, file):
    prompter = make_prompter(write_byte_level(tmp_path, bos_token="<|im_start|>", eos_token="<|im_end|>"))
    for name, texts in json.loads((corpus / "trainer-prompts" / f"{file}.json").read_bytes()).items():
        if (key := f"{trainer}:{name}") in NOT_COMPARABLE:
            continue
        for kind, turns in (("nosys", TURNS), ("sys", (("system", "SYS"), *TURNS))):
            prompt, (expected, *answer) = prompter.render(chat(*turns, template=key, reference="A2")), texts[kind]
            assert undated(prompt.text) == undated(expected), key
            scored = prompter.decode(prompt.reference_ids)
            assert "A2" in scored and all(f"{text}<|im_end|>".startswith(scored) for text in answer), key


def test_every_name_that_is_suggested_is_built_in():
    for trainer in catalog.TRAINERS:
        assert [key for key in formats.candidates(trainer) if key not in formats.FORMATS] == []


@pytest.mark.parametrize(
    ("given", "trainer", "key"),
    [
        ("llamafactory:qwen", None, "llamafactory:qwen"),
        ("LLaMA-Factory:qwen", "ms-swift", "llamafactory:qwen"),
        ("ms-swift:qwen", None, "swift:qwen"),
        ("qwen", "ms-swift", "swift:qwen"),
        ("qwen", "TRL", "qwen"),
        ("qwen3_5_nothink", None, "llamafactory:qwen3_5_nothink"),
        ("qwen3_coder", None, "swift:qwen3_coder"),
        ("alpaca:chat", None, "axolotl:alpaca:chat"),
        ("swift:qwen3_5_nothink", None, None),
        ("nobody:qwen", None, None),
    ],
)
def test_names(given, trainer, key):
    assert formats.find(given, trainer) == key


def test_a_recorded_name_is_never_another_trainers(byte_level):
    problems = choose(byte_level, swift("llava"))[2]
    assert [problem.code for problem in problems] == ["unknown_template", "no_template"]


@pytest.mark.parametrize(
    ("trainer", "base", "model_type", "key"),
    [
        ("LLaMA-Factory", "Qwen3-4B-Instruct-2507", "qwen3", "llamafactory:qwen3_nothink"),
        ("LLaMA-Factory", "Qwen3-8B", "qwen3", "llamafactory:qwen3"),
        ("LLaMA-Factory", "DeepSeek-R1-Distill-Qwen-7B", "qwen2", "llamafactory:deepseekr1"),
        ("LLaMA-Factory", "my-model", "qwen2", "llamafactory:qwen"),
        ("ms-swift", "Meta-Llama-3.1-8B-Instruct", "llama", "swift:llama3_2"),
        ("ms-swift", "my-model", "llama", None),
        ("TRL", "Qwen3-8B", "qwen3", None),
    ],
)
def test_the_likely_format(trainer, base, model_type, key):
    assert formats.likely(trainer, base, model_type) == key


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (swift(empty_thought=True), EMPTY),
        (swift(empty_thought=False), ""),
        (swift(empty_thought=True, thinking=True), ""),
        (swift("qwen3_5", empty_thought=True, thinking=True), "<think>\n"),
        (swift(empty_thought=True, response_prefix=""), ""),
        (swift(empty_thought=True, thinking=False, response_prefix="Well,"), "Well,"),
        (swift("qwen3_thinking", empty_thought=False), "<think>\n"),
        (record_of(trainer="LLaMA-Factory", template="qwen3_5", thinking=True), ""),
        (record_of(trainer="LLaMA-Factory", template="qwen3_5", thinking=False), EMPTY),
    ],
)
def test_what_an_answer_is_made_to_start_with(byte_level, record, expected):
    assert ending(byte_level, record) == expected


def test_the_request_wins_over_think_which_wins_over_the_record(byte_level):
    assert ending(byte_level, swift("qwen3_5", thinking=False), think=True) == "<think>\n"
    assert ending(byte_level, swift("qwen3_5", thinking=True), think=False) == EMPTY
    assert ending(byte_level, swift("qwen3_5"), thinking=True, think=False) == "<think>\n"
    assert sample(choose(byte_level, swift("qwen3_5"), think=True)[0]).endswith("<think>\n")


def test_no_think_closes_a_thought_that_has_no_switch(tmp_path):
    folder = write_byte_level(tmp_path, "{{ messages[-1].content }}" + OPENER + "<think>\n\n")
    assert (ending(folder, None, think=False), choose(folder, None, think=False)[2]) == (EMPTY, [])


def test_think_without_a_switch_is_a_warning(byte_level):
    (problem,) = choose(byte_level, None, template="chatml", think=True)[2]
    assert (problem.code, problem.severity) == ("no_thinking_switch", "warning")
    assert choose(byte_level, None, template="qwen3", think=True)[2] == []


def test_earlier_thoughts_are_kept_unless_training_dropped_them(byte_level):
    inline, apart = ("assistant", "<think>\nHm.\n</think>\n\nA"), {"role": "assistant", "content": "A"}
    for answer in (inline, apart | {"reasoning_content": "Hm."}):
        for arguments, expected in (({"preserve_thinking": False}, "A"), ({}, inline[1])):
            text = make_prompter(byte_level, swift(template_args=arguments)).render(chat("Q", answer, "R")).text
            assert f"{OPENER}{expected}<|im_end|>" in text


def factory(**fields):
    return record_of(trainer="LLaMA-Factory", template="qwen3", **fields)


@pytest.mark.parametrize(
    ("record", "answer", "written"),
    [
        (factory(thinking=False), "A", EMPTY + "A"),
        (factory(thinking=False), THOUGHT + "A", EMPTY + "A"),
        (factory(thinking=True), "A", EMPTY + "A"),
        (factory(thinking=True, template_args={"preserve_thinking": False}), THOUGHT + "A", THOUGHT + "A"),
        (swift(empty_thought=True), "A", EMPTY + "A"),
        (swift(empty_thought=False), "A", "A"),
        (factory(thinking=True, last_answer_only=True), THOUGHT + "A", "A"),
        (swift(empty_thought=True, last_answer_only=True), "A", "A"),
    ],
)
def test_an_earlier_answer_is_written_as_in_a_training_row(byte_level, record, answer, written):
    text = make_prompter(byte_level, record).render(chat("Q", ("assistant", answer), "R")).text
    assert f"Q<|im_end|>\n{OPENER}{written}<|im_end|>" in text


def test_swifts_jinja_backend_keeps_its_default_system_prompt_and_switch(tmp_path):
    folder = write_byte_level(tmp_path, "{{ messages | map(attribute='content') | join('/') }}:{{ enable_thinking }}")
    assert sample(choose(folder, swift("qwen", saved_template=True))[0]) == "You are a helpful assistant./Hello:"
    assert sample(choose(folder, swift("qwen3", saved_template=True))[0]) == "Hello:False"


@pytest.mark.parametrize("name", ["gemma4", "alpaca", "falcon_h1"])
def test_axolotls_saved_template_is_the_one_that_it_names(byte_level, tmp_path, name):
    adapter = write_byte_level(tmp_path, "{{ tone }}: {{ messages[-1].content }}")
    record = record_of(trainer="Axolotl", template=name, saved_template=True, template_args={"tone": "dry"})
    spec, _, problems = choose(byte_level, record, adapter)
    assert (sample(spec), problems) == ("dry: Hello", [])


def test_an_axolotl_mapping_is_text_and_never_a_template(byte_level):
    given = {"format": "{{bos}} {{{{ 7 }}}} {instruction}/{input}=", "system_prompt": "{eos} "}
    prompter = make_prompter(byte_level, record_of(trainer="Axolotl", instruction_format=given))
    row = {"role": "user", "content": "Add\n1", "alpaca": {"instruction": "Add", "input": "1"}}
    assert prompter.render(chat(row)).text == "{eos} {bos} {{ 7 }} Add/1="
    assert prompter.render(chat("Add")).text == "{eos} {bos} {{ 7 }} Add/="


@pytest.mark.parametrize("piece", ["{question}", "{instruction", "{instruction.__class__}"])
def test_an_axolotl_mapping_with_a_bad_slot_is_a_warning(byte_level, piece):
    record = record_of(trainer="Axolotl", instruction_format={"no_input_format": piece})
    assert choose(byte_level, record)[2][0].code == "unknown_template"


@pytest.mark.parametrize("given", ["", "1 and 2"])
def test_unsloths_alpaca_always_has_an_input(byte_level, given):
    row = {"role": "user", "content": "Add", "alpaca": {"instruction": "Add", "input": given}} if given else "Add"
    prompter = make_prompter(byte_level, record_of(trainer="Unsloth", template="unsloth:alpaca"))
    opening, rest = prompter.render(chat(row)).text.split("\n\n", 1)
    assert "paired with an input" in opening
    assert rest == f"### Instruction:\nAdd\n\n### Input:\n{given}\n\n### Response:\n"
    assert "unsloth:alpaca" in formats.candidates("Unsloth")


def test_pretraining_is_raw_text(byte_level):
    prompter = make_prompter(byte_level, record_of(trainer="LLaMA-Factory", template="completion"))
    assert prompter.render(chat("Once upon")).text == "Once upon"


def test_a_recorded_tool_format_replaces_the_formats_own(byte_level):
    text = make_prompter(byte_level, swift(tool_format="qwen3_coder")).render(chat("Q", tools=TOOLS)).text
    assert "<name>weather</name>" in text
    assert [problem.code for problem in choose(byte_level, swift(tool_format="toolbench"))[2]] == [
        "unknown_tool_format"
    ]


def test_a_saved_template_that_agrees_leaves_tools_to_the_trainer_and_old_batches_resumable(tmp_path):
    saved = formats.FORMATS["chatml"].template
    record = record_of(trainer="LLaMA-Factory", template="qwen3_5_nothink")
    prompter = make_prompter(write_byte_level(tmp_path, saved), record)
    assert "<parameter=" in prompter.render(chat("Q", tools=TOOLS)).text
    assert template_as_in_0_1(prompter.spec) == saved


@pytest.mark.parametrize(
    "key",
    [
        *(f"llamafactory:{name}" for name in ("chatml", "qwen", "qwen3_5", "llama3", "mistral", "gemma4", "lfm2")),
        *("llamafactory:glm4", "llamafactory:glm4_moe", "llama3", "llama3_2", "qwen3_5"),
        *(f"swift:{name}" for name in ("qwen", "qwen3_coder", "llama4", "gemma4", "glm4_5", "glm4_7")),
    ],
)
def test_calls_are_read_as_each_format_writes_them(byte_level, key):
    prompter, question = make_prompter(byte_level, template=key), chat("Q", tools=TOOLS, thinking=False)
    wanted = [("weather", ARGUMENTS), ("clock", {})][: 1 if key.endswith("glm4") else 2]
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in wanted]
    row = [*question.messages, {"role": "assistant", "content": "", "tool_calls": calls}]
    options = {"tools": TOOLS, "chat_template": prompter.info()["chat_template"], "bos_token": "", "eos_token": "</s>"}
    (whole,), (start,) = (render_jinja_template([part], **options)[0] for part in (row, row[:1]))
    written = whole.removeprefix(start).removeprefix(formats.FORMATS[key].opener).removeprefix("</think>")
    ids = prompter.encode(f"{written}</s>", False)  # Some trainers add the EOS themselves.
    assert joined(read(prompter, question, ids)[0]) == wanted


def test_action_is_an_ordinary_word_to_other_formats(byte_level):
    prompter, text = make_prompter(byte_level, template="chatml"), "Action: clock\nAction Input: {}"
    assert joined(read(prompter, chat("Q", tools=TOOLS), prompter.encode(text))[0]) == [("text", text)]


def test_a_row_is_tokenised_in_the_trainers_parts(sentencepiece):
    prompter = make_prompter(sentencepiece, template="llamafactory:vicuna", system="the")
    parts = ["the", "USER: Q1 ASSISTANT:", "A1</s>", "USER: Q2 ASSISTANT:"]
    prompt = prompter.render(chat(*TURNS, reference="the end"))
    assert prompt.text == "".join(parts)
    assert prompt.ids == [token for part in parts for token in prompter.encode(part, False)]
    assert prompt.ids != prompter.encode(prompt.text, False)
    assert prompt.reference_ids == prompter.encode("the end</s>", False)


def test_an_exported_template_needs_nothing_from_llmctl(sentencepiece):
    record = record_of(trainer="LLaMA-Factory", template="qwen3", thinking=False)
    messages = CHATS["system and turns"]["messages"][:-1]
    for options in ({"record": record}, {"template": "swift:chatglm4"}, {"template": "swift:qwen3_5", "think": True}):
        prompter = make_prompter(sentencepiece, **options)
        source = prompter.info()["chat_template"]
        (text,), _ = render_jinja_template([messages], chat_template=source, add_generation_prompt=True)
        assert text == prompter.render(Request(messages=messages)).text and "token_cut" not in source


def test_the_loss_has_no_end_of_turn_that_the_template_does_not_write(tmp_path):
    plain = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}\n{% endfor %}"
    plain += "{{ '<|assistant|>' if add_generation_prompt }}"
    prompter, request = make_prompter(write_byte_level(tmp_path, plain)), chat("Q", reference="A")
    assert prompter.decode(prompter.render(request).reference_ids) == "A"
    assert prompter.decode(prompter.render(replace(request, template="chatml")).reference_ids) == "A<|im_end|>"
    by_hand = Request(prompt="<|assistant|>\n", reference="A", template="markers")
    assert prompter.decode(prompter.render(by_hand).reference_ids) == "A"
