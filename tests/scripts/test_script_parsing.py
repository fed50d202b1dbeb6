"""Scripts and notebooks as they are saved, scripts that are hostile, and random ones."""

import ast
import itertools
import random
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest

from llmctl.adapters import saved, scripts
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.precision import Precision
from support.scripts import BASE, NF4, notebook, read, script, unsloth_script, write, write_run

TRAIN = "Trainer(AutoModelForCausalLM.from_pretrained(name)).train()"


def base_in(*cells, **options):
    fact = read(notebook(*cells, TRAIN, **options), "train.ipynb").base
    return fact and fact.value


@pytest.mark.parametrize(
    "cell",
    [
        "%%capture\n!pip install -q trl 'peft>=0.1' \\\n    bitsandbytes\nname = 'a/b'",
        "# @title Setup\n%%time\nimport os\nif 'COLAB' in os.environ:\n    %pip install unsloth\nname = 'a/b'",
        "cards = !nvidia-smi\n%cd /content\npip install trl\ntokenizer?\nname = 'a/b'",
        "name = '''\n!a\n%b'''.replace('\\n!', '').replace('\\n%', '/')\n!echo it's done",
        "%%writefile train.py\nname = 'a/b'",
    ],
)
def test_ipythons_own_lines_are_passed_over(cell):
    assert base_in(cell, "%%bash\nname='c/d'", "this is ( not Python") == "a/b"


def test_what_a_broken_cell_assigns_is_unknown():
    assert base_in("name = 'a/b'", "name = 'c/d'\nprint(") is None


def test_a_cell_that_may_not_have_run_leaves_its_variables_open():
    assert base_in("name = 'a/b'", "name = 'c/d'", counts=[1, None, 2]) is None
    assert base_in("name = 'a/b'", "name = 'c/d'", counts=[1, 2, 3]) == "c/d"


def test_a_loop_may_have_had_no_turn():
    assert base_in("name = 'a/b'\nfor line in unknown:\n    name = 'c/d'") is None


def test_a_notebook_with_megabytes_of_outputs_is_found():
    write("train.ipynb", notebook(script(load=f"quantization_config={NF4}"), output="loss 0.1\n" * 1_000_000))
    assert scripts.read_nearby(write_run()).precision.value == Precision(quant="nf4")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030"])
def test_a_script_is_read_however_it_was_saved(encoding):
    name = "模型/通义千问的对话模型"
    Path("train.py").write_bytes(f"# 训练一个对话模型\r\nname = {name!r}\r\n{TRAIN}\r\n".encode(encoding))
    assert scripts.read_given(Path("train.py"), None).base.value == name


@pytest.mark.parametrize(
    ("name", "text", "code"),
    [
        ("a.py", "def f(:\n", "bad_script"),
        ("a.py", "x = " + "(" * 5000, "bad_script"),
        ("a.py", "x = " + "-" * 100_000 + "1", "bad_script"),
        ("a.py", "x = 1\n" * limits.SCRIPT_BYTES, "bad_script"),
        ("a.py", "!ls\n" * 20_000, "bad_script"),
        ("a.py", "model = AutoModelForCausalLM.from_pretrained('a/b')\nmodel.train()", "trains_nothing"),
        ("a.py", f"if False:\n    {TRAIN}", "trains_nothing"),
        ("a.ipynb", '{"cells": [', "bad_script"),
        ("a.ipynb", '{"worksheets": []}', "bad_script"),
        ("a.ipynb", '{"cells": [1, {"cell_type": "code", "source": 2}]}', "trains_nothing"),
    ],
    ids=range(10),
)
def test_a_file_that_tells_nothing_is_refused(name, text, code):
    with pytest.raises(LlmctlError) as caught:
        read(text, name)
    assert caught.value.code == code


def test_nothing_in_a_script_or_its_modules_is_run():
    write("helper.py", "open('ran', 'w').write('x')")
    before = "import helper\nos.mkdir('ran')\nPath('ran').write_text('x')\neval(\"os.mkdir('ran')\")"
    record = read(script(before, base="'{0.__class__}'.format(1)"))
    assert record.base is None
    assert not Path("ran").exists()


def test_a_function_may_change_the_data_set_that_it_is_mapped_over():
    before = "parts = load_dataset('a/b')\ndef grow(row):\n    parts['more'] = row\nparts.map(grow)"
    assert read(script(before)).base.value == BASE


DOUBLING_CALLS = "".join(f"def f{n}():\n" + f"    f{n + 1}()\n" * 9 for n in range(11))


@pytest.mark.parametrize(
    "hostile",
    [
        "name = 'a' * 10**12",
        "name = 9 ** 9 ** 9 ** 9",
        "name = f'{1:>99999999999}' + '%99999999999d' % 1 + '{:.99999999999f}'.format(1.0)",
        "name = 'ab'\n" + "name = name + name\n" * 60,
        "name = 'aa'\n" + "name = name.replace('a', name)\n" * 20,
        "name = [1]\n" + "name += name\nname.extend(name)\nname = [*name, *name]\n" * 40,
        "name = 'a' * 90000\nname = name.join(list(range(30)) * 600)",
        "a = b = 1\n" + "a = (a, a)\nb = (b, b)\n" * 80 + "name = a if a == b or a < b or unknown else b",
        "a = b = 1\n" + "a = (a, a)\nb = (b, b)\n" * 80 + "name = [a] in [b], {a: 1}, range(a), str(a), a in ('', b)",
        "name = []\nname.append(name)\nother = []\nother.append(other)\nname = name if unknown else other",
        "while True:\n    name = name + 'a'",
        "for a in range(10**18):\n    for b in range(10**18):\n        name = a",
        "def f(n):\n    return f(n + 1) + f(n + 2)\nname = f(0)",
        "class A:\n    pass\n" + "class A(A, A):\n    pass\n" * 60 + "name = A().missing",
        DOUBLING_CALLS + "name = f0()",
    ],
    ids=range(15),
)
def test_a_hostile_script_takes_little_memory_and_comes_to_an_end(hostile, monkeypatch):
    monkeypatch.setattr(limits, "SCRIPT_STEPS", 20_000)
    read(f"name = 'a/b'\n{TRAIN}")  # Its imports are not measured.
    tracemalloc.start()
    try:
        outcome = read(f"{hostile}\n{TRAIN}").base
    except LlmctlError as error:
        outcome = error.code
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outcome in (None, "bad_script")
    assert peak < 20_000_000


class Programs:
    """Writes random programs that build a model's name. They branch on three conditions that the reader cannot know."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def text(self, depth=0):
        simple = ["x", "y", "table['k']", "box.value", "items[0]", "items[-1]", *map(repr, "abc")]
        if depth > 1 or self.random.random() < 0.5:
            return self.random.choice(simple)
        one, other = self.text(depth + 1), self.text(depth + 1)
        return self.random.choice(
            [
                f"({one} + {other})[:9]",
                f"({one} if {self.condition()} else {other})",
                f"table.get('j', {one})",
                f"'%s-{{}}'.format({one})[:9] % {other}",
                f"({one}.strip('a') or {other})",
                "'.'.join(items)[:9]",
                "str(len([item for item in items if item != 'a']))",
            ]
        )

    def condition(self):
        return self.random.choice(["c0", "c1", "not c2", "c0 and c1", "x == 'a'", "'j' in table", "len(items) > 1"])

    def block(self, depth, exits):
        return [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, exits)]

    def statement(self, depth, exits):
        def inner(more=()):
            return ["    " + line for line in self.block(depth + 1, [*exits, *more])]

        kind = self.random.randrange(10) if depth < 2 else 9
        if kind < 2:
            return [f"if {self.condition()}:", *inner(), *(["else:", *inner()] if kind else [])]
        if kind == 2:
            over = self.random.choice(["['a', 'b']", "items[:2]", "some"])
            return [f"for y in {over}:", *inner(["break", "continue"])]
        if kind == 3 and exits:
            return [f"if {self.condition()}:", "    " + self.random.choice(exits)]
        if kind == 4 and "return x" not in exits:
            return [f"y = change({self.text()})"]
        target = self.random.choice(["x", "y", "table['k']", "alias['j']", "box.value", "items[0]"])
        return [self.random.choice([f"{target} = {self.text()}"] * 3 + [f"items.append({self.text()})"])]

    def program(self):
        start = ["class Box:", "    value = 'v'", "x, y, box = 'a', 'b', Box()", "table = alias = {'k': 'k'}"]
        function = ["def change(x):", "    global y", *("    " + line for line in self.block(0, ["return x"]))]
        body = [*start, "items = ['i']", *function, "    return y", *self.block(0, []), *self.block(0, [])]
        return "\n".join([*body, f"name = 'm' + {self.text()}"])


def names_built_by(program):
    """Return every name that Python itself arrives at."""
    names = set()
    for *conditions, some in itertools.product(*[(False, True)] * 3, ([], ["p"], ["a", "q"])):
        variables = dict(zip(("c0", "c1", "c2"), conditions, strict=True), some=some)
        with suppress(TypeError, ValueError):  # A "%" that found no slot.
            exec(program, variables)
            names.add(variables["name"])
    return names


def test_what_is_read_as_certain_is_what_python_gives_on_every_path():
    certain = known = 0
    for seed in range(300):
        program = Programs(seed).program()
        names = names_built_by(program)
        base = read(f"{program}\n{TRAIN}").base
        assert base is None or names <= {base.value}, program
        certain += len(names) == 1
        known += base is not None
    assert known > 0.7 * certain > 75


def test_a_script_with_its_expressions_mixed_up_gives_a_record_or_a_clear_error():
    before = """
        table = pd.read_csv('a.csv').dropna()
        parts = load_dataset('json', data_files={'train': 'a*.jsonl'})['train'].train_test_split(0.1, seed=1)
        def build(row, system='Hi'):
            turns = [{'role': 'system', 'content': system}, {'role': 'user', 'content': f"{row['q']}:{row['input']}"}]
            text = tokenizer.apply_chat_template(turns, tokenize=False) if row['input'] else 'Q{}A{}'.format(*row)
            return {'text': text + row['a'][:9], 'messages': turns, 'ids': tokenizer(text)['input_ids'] + [-100] * 2}
        rows = parts['train'].map(build, remove_columns=['q']).rename_column('a', 'b')
    """
    samples = [script(before, load=f"quantization_config={NF4}", rows="rows"), unsloth_script(before, load="9000")]
    run = write_run(base_model_name_or_path=BASE)
    generator = random.Random(0)
    records = 0
    for _ in range(120):
        tree = ast.parse(generator.choice(samples))
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        holders = [node for node in ast.walk(tree) if isinstance(node, ast.keyword | ast.Assign | ast.Subscript)]
        spares = [ast.unparse(node.value) for node in holders] + [ast.unparse(node) for node in calls]
        spares += ["None", "-1", "''", "[]", "{}", "'\\0'", "(1, [])", "1e999", "Path('/')"]
        for _ in range(3):
            spare = ast.parse(generator.choice(spares), mode="eval").body
            if generator.random() < 0.5:
                generator.choice(holders).value = spare
            else:
                generator.choice(calls).args[:1] = [spare]
        with suppress(LlmctlError):
            assert saved.is_storable(read(ast.unparse(tree), adapter=run))
            records += 1
    assert records > 90
