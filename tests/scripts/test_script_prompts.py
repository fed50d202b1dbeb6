"""What a script says of its rows and of how they were prompted."""

import json
import textwrap

import pytest

from llmctl.core.training import Split
from llmctl.data.training import examples_of
from llmctl.prompts import jinja
from support.scripts import BASE, IMPORTS, read, said, script, unsloth_script, write, write_run

LOAD = "rows = load_dataset('json', data_files='train.jsonl', split='train')\n"
TOKENS = {"bos_token": "<B>", "eos_token": "<E>", "add_bos_token": True}


def with_function(body, rows="rows.map(build)", **pieces):
    """Return the record of a script that builds each row with a function of this body."""
    function = "def build(row):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    return read(script(LOAD + function, rows=rows, **pieces))


def chat(*turns):
    listed = ", ".join(f"{{'role': {role!r}, 'content': {content}}}" for role, content in turns)
    return f"[{listed}]"


QUESTION = ("user", "row['text']")
ANSWER = ("assistant", "str(row['label'])")
WORDED_QUESTION = ("user", "'Intent: ' + row['text']")
NAMED_ANSWER = ("assistant", "NAMES[row['label']]")


def test_rows_are_read_by_the_columns_that_the_script_took():
    write("train.jsonl", json.dumps({"text": "Lost my card", "label": 3, "context": "unused", "system": "unused"}))
    record = with_function(f"return {{'messages': {chat(('system', repr('Classify.')), QUESTION, ANSWER)}}}")
    assert (said(record.template), said(record.system)) == (({}, "given"), ("Classify.", "given"))
    [example] = examples_of(record.rows.value[0])
    assert [message["content"] for message in example.request.messages] == ["Lost my card"]
    assert example.reference == "3"


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (chat(QUESTION, ANSWER), (None, "given")),
        (chat(("system", "'你是' + 'ab'[0].upper() + '。'"), QUESTION, ANSWER), ("你是A。", "given")),
        (chat(("system", "'Be brief.'")) + " + row['turns']", ("Be brief.", "given")),
        (chat(("system", "os.getenv('SYSTEM', 'Be brief.')"), QUESTION), ("Be brief.", "guessed")),
        (chat(("system", "row['system']"), QUESTION, ANSWER), "unknown"),
        (chat(("system", "f'Labels: {labels}'"), QUESTION, ANSWER), "unknown"),
        ("row['turns']", "unknown"),
        (f"({chat(('system', 'repr(1)'))} if random.random() > 0.5 else []) + {chat(QUESTION)}", "unknown"),
    ],
)
def test_the_system_prompt_is_a_constant_or_none_or_unknown(messages, expected):
    assert said(with_function(f"return {{'messages': {messages}}}").system) == expected


def test_a_system_prompt_is_read_from_a_file_beside_the_script():
    write("prompts/system.txt", "Answer in JSON.\n")
    system = "(Path(__file__).parent / 'prompts' / 'system.txt').read_text().strip()"
    assert (
        with_function(f"return {{'messages': {chat(('system', system), QUESTION)}}}").system.value == "Answer in JSON."
    )


def test_a_column_of_system_prompts_that_may_be_empty_is_named():
    record = with_function(f"""
        messages = []
        if row.get('system'):
            messages.append({{'role': 'system', 'content': row['system']}})
        messages += {chat(QUESTION, ANSWER)}
        return {{'messages': messages}}
    """)
    assert record.system is None
    assert record.rows.value[0].columns["system"] == "system"


@pytest.mark.parametrize(
    "body",
    [
        "row['messages'].insert(0, {'role': 'system', 'content': 'Hi'})\nreturn row",
        "for message in row['messages']:\n    message['content'] = message['content'].lower()\nreturn row",
        f"return {{'messages': {chat(QUESTION, NAMED_ANSWER)}}}",
        "return helpers.build(row)",
    ],
)
def test_rows_that_the_script_changed_are_a_guess_and_validate_nothing(body):
    record = with_function(body, trainer="eval_dataset=rows.map(build)")
    assert (record.rows.value[0].name, record.rows.status, record.validation) == ("train.jsonl", "guessed", None)


def test_a_text_around_each_question_is_pointed_out():
    record = with_function(f"return {{'messages': {chat(WORDED_QUESTION, ANSWER)}}}")
    assert [problem.code for problem in record.problems] == ["questions_worded"]
    assert "Intent: {text}" in record.problems[0].message


def test_the_templates_variables_are_kept():
    arguments = "tokenize=False, enable_thinking=False, reasoning_effort='low'"
    record = with_function(f"return {{'text': tokenizer.apply_chat_template({chat(QUESTION, ANSWER)}, {arguments})}}")
    assert record.template.value == {"template_args": {"reasoning_effort": "low"}}
    assert record.thinking.value is False


def test_a_text_that_newer_trl_would_pass_over_is_not_certain():
    body = "return {'text': f\"Q: {row['prompt']} A: {row['completion']}\"}"
    assert with_function(body).template is None
    assert (
        "Q: " in with_function(body, rows="rows.map(build, remove_columns=rows.column_names)").template.value["jinja"]
    )


APPLIED = "rows = rows.map(lambda row: {'text': tokenizer.apply_chat_template(row['conversations'], tokenize=False)})"


def test_a_template_that_the_script_writes_out_is_taken():
    record = read(unsloth_script(f"tokenizer.chat_template = '{{{{ messages }}}}'\n{APPLIED}"))
    assert record.template.value == {"jinja": "{{ messages }}"}


def test_a_template_that_unsloth_set_is_known_only_by_the_saved_tokenizer():
    code = unsloth_script(f"tokenizer = get_chat_template(tokenizer, 'chatml')\n{APPLIED}")
    run = write_run("lora_model")
    record = read(code, adapter=run)
    assert said(record.template) == ({}, "guessed")
    assert [problem.code for problem in record.problems] == ["template_not_saved"]
    write("lora_model/chat_template.jinja", "{{ messages }}")
    assert said(read(code, adapter=run).template) == ({}, "given")


ALPACA = '"Do the task.\\n\\n### Instruction:\\n{}\\n\\n### Input:\\n{}\\n\\n### Response:\\n{}"'
FORMATS = {
    "format": f"return {ALPACA}.format(row['instruction'], row['input'], row['output']) + eos",
    "f-string": "return f\"### Question: {row['instruction']}\\n### Answer: {row['output']}{eos}\"",
    "percent": "return '问：%s\\n答：%s' % (row['instruction'], row['output']) + eos",
    "names": "return '[INST] {instruction} [/INST] {output}</s>'.format(**row)",
    "jinja": "return '{{ 7*7 }} {% raw %} \"\\\\n\" {#\\n' + row['instruction'] + ' #}\\n' + row['output'] + eos",
    "optional": """
        parts = ['### Task', row['instruction']]
        if row['input'].strip() != '':
            parts += ['### Input', row['input']]
        return '\\n'.join(parts + ['### Answer', row['output']]) + eos
    """,
    "chatml": """
        system = '<|im_start|>system\\nBe brief.<|im_end|>\\n'
        user = '<|im_start|>user\\n' + row['instruction'] + row['input'] + '<|im_end|>\\n'
        return system + user + '<|im_start|>assistant\\n' + row['output'] + '<|im_end|>'
    """,
}


def written(record, row, *, has_answer=True):
    """Return the text that llmctl makes of a row."""
    write("train.jsonl", json.dumps(row))
    [example] = examples_of(record.rows.value[0])
    messages = [{"role": "system", "content": record.system.value}] if record.system.value else []
    messages += example.request.messages
    messages += [{"role": "assistant", "content": example.reference}] if has_answer else []
    return jinja.render(record.template.value["jinja"], messages, TOKENS, opener=not has_answer)


@pytest.mark.parametrize("extra", ["", "in {{ French }}"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_of_the_scripts_own_writes_what_python_would(name, extra):
    row = {"instruction": "Say hello", "input": extra, "output": "Bonjour"}
    function = "def text(row):\n" + textwrap.indent(textwrap.dedent(FORMATS[name]), "    ")
    variables = {"eos": "<E>"}
    exec(function, variables)
    write("train.jsonl", "{}")
    record = read(script(f"eos = tokenizer.eos_token\n{function}", trainer="formatting_func=text"))
    assert written(record, row) == "<B>" + variables["text"](row)


def test_a_space_before_the_answer_is_left_to_the_answers_first_token():
    write("train.jsonl", "{}")
    record = with_function("return {'text': 'Q: ' + row['q'] + ' A: ' + row['a']}")
    assert written(record, {"q": "2+2", "a": "four"}, has_answer=False) == "<B>Q: 2+2 A:"
    assert written(record, {"q": "2+2", "a": "four"}) == "<B>Q: 2+2 A: four<E>"


def test_a_batched_function_is_followed():
    write("train.jsonl", "{}")
    body = """
        texts = []
        for question, answer in zip(row['q'], row['a']):
            texts.append(f'Q: {question}\\nA:\\n{answer}')
        return {'text': texts}
    """
    record = with_function(body, rows="rows.map(build, batched=True)")
    assert written(record, {"q": "2+2", "a": "four"}) == "<B>Q: 2+2\nA:\nfour<E>"


def test_rows_that_the_script_tokenises_give_their_format_and_their_loss():
    write("train.jsonl", "{}")
    record = read(f"""{IMPORTS}{LOAD}
tokenizer = AutoTokenizer.from_pretrained({BASE!r})
def encode(row):
    prompt = tokenizer('用户：' + row['q'] + '\\n助手：', add_special_tokens=False)['input_ids']
    answer = tokenizer.encode(row['a'], add_special_tokens=False) + [tokenizer.eos_token_id]
    ids, labels = prompt + answer, [-100] * len(prompt) + answer
    if len(ids) > 384:
        ids, labels = ids[:384], labels[:384]
    return {{'input_ids': ids, 'labels': labels}}
model = get_peft_model(AutoModelForCausalLM.from_pretrained({BASE!r}), LoraConfig())
Trainer(model, train_dataset=rows.map(encode), data_collator=DataCollatorForSeq2Seq(tokenizer)).train()
""")
    assert written(record, {"q": "你好", "a": "嗯"}) == "用户：你好\n助手：嗯<E>"
    assert record.loss.value.tokens == "answers"


def test_a_thought_is_part_of_the_answer_and_not_an_input():
    record = with_function("return {'text': f\"Q: {row['q']}\\n<think>{row['Complex_CoT']}</think>{row['reply']}\"}")
    prompt = jinja.render(record.template.value["jinja"], [{"role": "user", "content": "2+2"}], TOKENS)
    assert prompt == "<B>Q: 2+2\n<think>"


def test_a_renamed_completion_is_still_half_of_a_pair():
    write("train.jsonl", '{"prompt": "2+2=", "reply": "4"}')
    [example] = examples_of(read(script(LOAD, rows="rows.rename_column('reply', 'completion')")).rows.value[0])
    assert (example.is_text_pair, example.reference) == (True, "4")


def test_messages_count_and_not_a_column_of_text_that_they_were_made_from():
    rows = "rows.select_columns(['text', 'label']).map(build)"
    assert with_function(f"return {{'messages': {chat(QUESTION, ANSWER)}}}", rows=rows).template.value == {}


def test_parts_of_a_column_can_fill_a_format():
    record = with_function("return {'text': f\"EN: {row['pair']['en']}\\nZH:\\n{row['pair']['zh']}\"}")
    prompt = jinja.render(record.template.value["jinja"], [{"role": "user", "content": "Hello"}], TOKENS)
    assert (prompt, record.rows.status) == ("<B>EN: Hello\nZH:\n", "guessed")


def test_plain_prompts_and_completions_get_no_template():
    record = with_function("return {'prompt': row['q'], 'completion': row['a']}")
    assert (record.template.value, record.system.value) == ({"template": "completion"}, None)


@pytest.mark.parametrize(
    "text",
    [
        "row['text']",
        "f\"{row['a']} / {row['b']} / {row['c']}\"",
        "f\"Q: {row['q'].lower()} A: {row['a']}\"",
        "f\"{random.choice(OPENERS)} {row['q']} A: {row['a']}\"",
        "('Q: ' if row['kind'] == 1 else 'Ask: ') + row['q'] + ' A: ' + row['a']",
    ],
)
def test_a_format_that_is_not_certain_is_unknown(text):
    assert with_function(f"return {{'text': {text}}}").template is None


@pytest.mark.parametrize(
    "rows",
    [
        "load_dataset('json', data_files='data/train.jsonl')['train']",
        "load_dataset('json', data_files={'train': ['data/train.jsonl']}, split='train')",
        "load_dataset('json', data_dir='data', data_files='tr*.jsonl', split='train')",
        "load_dataset('data', split='train')",
        "load_dataset('json', data_files='/content/drive/MyDrive/data/train.jsonl', split='train')",
        "load_dataset('json', data_files=r'D:\\work\\data\\train.jsonl', split='train')",
        "Dataset.from_json(os.path.join(os.path.dirname(__file__), 'data', 'train.jsonl'))",
        "Dataset.from_pandas(pd.read_json('data/train.jsonl', lines=True))",
        "Dataset.from_list([json.loads(line) for line in open('data/train.jsonl') if line.strip()])",
        "Dataset.from_list(list(map(json.loads, Path('data/train.jsonl').read_text().splitlines())))",
    ],
)
def test_a_file_of_rows_is_found_however_it_is_loaded(rows, project):
    write("data/train.jsonl", "{}")
    write("data/test.jsonl", "{}")
    record = read(script(rows=rows, trainer=f"eval_dataset={rows}"))
    assert [each.path for each in record.rows.value] == [project / "data/train.jsonl"]
    assert record.validation.value == record.rows.value


def test_the_splits_of_a_saved_data_set_are_told_apart(project):
    write("saved/dataset_dict.json", '{"splits": ["train", "dev"]}')
    for split in ("train", "dev"):
        write(f"saved/{split}/state.json", '{"_data_files": [{"filename": "data.arrow"}]}')
    record = read(script("data = load_from_disk('saved')", rows="data['train']", trainer="eval_dataset=data['dev']"))
    assert (record.rows.value[0].path, record.validation.value[0].path) == (
        project / "saved/train",
        project / "saved/dev",
    )


def test_a_data_set_on_the_hub_has_no_path():
    [rows] = read(script(rows="load_dataset('me/rows', split='train[:100]')")).rows.value
    assert (rows.name, rows.path) == ("me/rows", None)


def test_a_data_frames_columns_are_followed():
    before = """
        table = pd.read_csv('train.csv').rename(columns={'问题': 'q'})
        table['text'] = table.apply(lambda row: f"Q: {row.q} A: {row['答案']}", axis=1)
    """
    columns = read(script(before, rows="Dataset.from_pandas(table[['text']])")).rows.value[0].columns
    assert (columns["instruction"], columns["output"]) == ("问题", "答案")


def split_script(division):
    return script(f"{LOAD}parts = {division}", rows="parts['train']", trainer="eval_dataset=parts['test']")


def test_both_sides_of_a_split_are_kept():
    record = read(split_script("rows.train_test_split(0.1, seed=42)"))
    assert record.rows.value[0].split == Split(part="train", test_size=0.1, seed=42)
    assert record.validation.value[0].split == Split(part="test", test_size=0.1, seed=42)


@pytest.mark.parametrize(
    "division",
    [
        "rows.shuffle(seed=1).train_test_split(0.1, seed=42)",
        "rows.filter(is_short).train_test_split(0.1, seed=42)",
        "rows.train_test_split(0.1, seed=42).filter(is_short)",
        "rows.train_test_split(0.1, seed=42, stratify_by_column='label')",
        "rows.train_test_split(train_size=100, seed=42)",
        "{'train': rows.select(range(90)), 'test': rows.select(range(90, 100))}",
        "{'train': Dataset.from_list(list(rows)[:90]), 'test': Dataset.from_list(list(rows)[90:])}",
        "{'train': rows, 'test': Dataset.from_list([row for row in rows if row['id'] % 10 == 0])}",
    ],
)
def test_rows_that_were_picked_otherwise_are_named_and_validate_nothing(division):
    record = read(split_script(division))
    assert ([rows.name for rows in record.rows.value], record.validation) == (["train.jsonl"], None)
