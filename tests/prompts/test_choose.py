import json

import pytest

from llmctl.prompts import sample
from llmctl.prompts.choose import choose_prompt
from llmctl.settings.intent import LoadSettings
from support.prompting import WEATHER, chat, make_prompter, record_of, write_byte_level


def tagged(tag):
    return "{% for m in messages %}" + tag + ":{{ m.content }}<|end|>\n{% endfor %}"


@pytest.fixture
def base(tmp_path):
    return write_byte_level(tmp_path / "base", tagged("base"))


@pytest.fixture
def adapter(tmp_path):
    return write_byte_level(tmp_path / "adapter", tagged("adapter"), eos_token={"content": "<|im_end|>"})


def choose(adapter, base, record=None, **settings):
    return choose_prompt(LoadSettings(**settings), adapter, base, record)


def test_the_order_is_flag_record_adapter_base(adapter, base, tmp_path):
    record = record_of(source="args.json", template="phi4_mini")
    assert sample(choose(adapter, base, record, template="markers")[0]) == "<|user|>\nHello\n<|assistant|>\n"
    spec, reasons, problems = choose(adapter, base, record)
    assert (sample(spec), problems) == ("<|user|>Hello<|end|><|assistant|>", [])
    assert reasons["template"] == "recorded in args.json, which overrules the adapter's tokenizer_config.json"
    assert sample(choose(adapter, base)[0]) == "adapter:Hello<|end|>\n"
    assert sample(choose(tmp_path, base)[0]) == "base:Hello<|end|>\n"


def test_the_tokenizer_is_the_flags_then_the_adapters_then_the_bases(adapter, base, tmp_path, byte_level):
    assert choose(adapter, base, tokenizer=str(byte_level / "tokenizer.json"))[0].tokenizer == byte_level
    assert choose(adapter, base)[0].tokenizer == adapter
    (adapter / "tokenizer.json").unlink()
    assert choose(adapter, base)[0].tokenizer == base
    assert [problem.code for problem in choose(adapter, tmp_path, template="chatml")[2]] == ["no_tokenizer"]
    [problem] = choose(adapter, base, tokenizer="./nowhere")[2]
    assert problem.code == "no_tokenizer" and "./nowhere was not found" in problem.message


def test_stops_are_the_union_of_every_source(adapter, base):
    (base / "generation_config.json").write_text('{"eos_token_id": [7, 9]}', encoding="utf-8")
    spec, reasons, _ = choose(adapter, base, record_of(stop_tokens=("<eot>",)))
    assert (spec.stop_tokens, spec.stop_ids) == (("<|end|>", "<eot>", "<|im_end|>", "</s>"), (7, 9))
    assert "<|im_end|> (the adapter's EOS)" in reasons["stops"]


def test_a_plain_text_template_stops_where_the_next_turn_begins(tmp_path):
    template = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}### assistant:\n"
    assert choose(None, write_byte_level(tmp_path, template))[0].stop_tokens == ("\n### user:", "</s>")


def test_a_tag_that_ends_only_earlier_answers_is_no_stop(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}{% endfor %}"
    assert choose(None, write_byte_level(tmp_path, template))[0].stop_tokens == ("<|return|>", "</s>")


def test_corpus_templates_give_their_turn_end(corpus, tmp_path):
    sources = (corpus / "templates" / "SOURCES.md").read_text(encoding="utf-8")
    for name, facts in json.loads(sources.split("```json")[1].split("```")[0]).items():
        folder = write_byte_level(tmp_path / name, bos_token=facts["bos_token"], eos_token=facts["eos_token"])
        spec, _, problems = choose(None, folder, template=str(corpus / "templates" / f"{name}.jinja"))
        assert (set(spec.stop_tokens), problems) == ({facts["turn_end"], facts["eos_token"]}, []), name


def test_a_saved_template_that_agrees_with_the_record_is_kept(corpus, tmp_path):
    source = (corpus / "templates" / "qwen3.5.jinja").read_text(encoding="utf-8")
    spec, reasons, _ = choose(None, write_byte_level(tmp_path, source), record_of(template="qwen3_thinking"))
    assert (spec.template_name, spec.template) == ("qwen3_thinking", source)
    assert reasons["template"].endswith("agrees")


def test_the_separate_file_wins_and_a_tool_template_is_used_for_tools(base):
    named = [{"name": "tool_use", "template": "{{ tools[0].function.name }}\n"}]
    write_byte_level(base, [*named, {"name": "default", "template": tagged("listed")}])
    prompter = make_prompter(base)
    assert prompter.render(chat("Hi")).text == "listed:Hi<|end|>\n"
    assert prompter.render(chat("Hi", tools=[WEATHER])).text == "weather"
    (base / "chat_template.jinja").write_text(tagged("file"), encoding="utf-8")
    assert sample(choose(None, base)[0]) == "file:Hello<|end|>\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_jinja_file_reads_the_same_however_it_was_saved(base, tmp_path, encoding, newline):
    path = tmp_path / "我的 template.jinja"
    path.write_text(tagged("问") + "\n", encoding=encoding, newline=newline)
    assert sample(choose(None, base, template=str(path))[0]) == "问:Hello<|end|>\n"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"{% for m in messages %}\n{{ m.content ", "line 2"),
        (b"### Instruction: {instruction}", "leaves out the user's message"),
        (b"", "leaves out the user's message"),
        ("{{ messages }}问".encode()[:-1], "line 1, has bytes"),
        (b"{{ messages.append(1) }}", "sandbox"),
        (b"{% set ns = namespace(_hidden=1) %}", "sandbox"),
    ],
)
def test_a_bad_template_file_is_an_error_with_its_cause(base, tmp_path, content, said):
    (tmp_path / "bad.jinja").write_bytes(content)
    (problem,) = choose(None, base, template=str(tmp_path / "bad.jinja"))[2]
    assert (problem.severity, problem.code) == ("error", "bad_template")
    assert said in problem.message


def test_a_mistyped_name_gets_a_suggestion(base):
    (problem,) = choose(None, base, template="alpacca")[2]
    assert (problem.severity, problem.fix) == ("error", "Did you mean alpaca?")


def test_an_unknown_recorded_name_is_a_warning(base):
    spec, _, (problem,) = choose(None, base, record_of(template="baichuan2"))
    assert (spec.template_name, problem.severity) == ("base", "warning")


def test_no_template_falls_back_to_markers_and_says_so(byte_level):
    spec, _, (problem,) = choose(None, byte_level)
    assert (spec.template_name, problem.severity) == ("markers", "warning")
    assert "markers" in problem.message


def test_a_base_out_of_reach_is_unknown_and_no_fault(tmp_path):
    spec, _, problems = choose(tmp_path, None)
    assert (spec.tokenizer, spec.template, problems, sample(spec)) == (None, None, [], None)


def test_the_recorded_system_prompt_yields_to_the_flag_and_the_request(base):
    record = record_of(system="recorded")
    assert make_prompter(base, record).render(chat("Hi")).text.startswith("base:recorded")
    prompter = make_prompter(base, record, system="flag")
    assert prompter.render(chat("Hi")).text.startswith("base:flag")
    assert prompter.render(chat(("system", "own"), "Hi")).text == "base:own<|end|>\nbase:Hi<|end|>\n"


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking"])
def test_a_response_prefix_is_written_once(byte_level, template):
    spec = choose(None, byte_level, record_of(template=template, response_prefix="<think>\n"))[0]
    assert sample(spec).endswith("<|im_start|>assistant\n<think>\n")
