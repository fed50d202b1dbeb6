"""Spoilt input for each parser that llmctl has of its own. Anything but a LlmctlError is a fault."""

import csv
import gzip
import io
import json
import os
import shutil
import traceback
from contextlib import chdir, suppress

import openpyxl
import pyarrow.feather
import pyarrow.parquet
import pytest
import yaml
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from llmctl.adapters import saved, scripts
from llmctl.batch.preview import check_rows
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import SILENT
from llmctl.data.answer_kinds import guess_kind
from llmctl.data.conversations import Answer
from llmctl.data.input_file import InputFile
from llmctl.data.rows import rows_of
from llmctl.evaluate.tasks import make_task
from llmctl.files.tensors import open_tensors
from llmctl.planning import inspection
from llmctl.prompts.answers.calls.parser import CallParser
from llmctl.prompts.answers.reader import AnswerParser
from llmctl.prompts.answers.reasoning import THINK, ThoughtParser
from llmctl.prompts.messages import Tools
from llmctl.settings import Settings, chain
from support.scripts import notebook, write_run
from support.server import running_server

from . import mutations, samples

SEED, SCALE = int(os.environ.get("FUZZ_SEED", 0)), int(os.environ.get("FUZZ_SCALE", 1))


def fuzz(inputs, parse, count):
    """Goes on after a fault, and reports the shortest input for each place that fails."""
    faults = {}

    @seed(SEED)
    @settings(max_examples=count * SCALE, deadline=None, database=None, phases=[Phase.generate])
    @given(inputs)
    def attempt(given):
        try:
            with suppress(LlmctlError):
                parse(given)
        except Exception as error:
            ours = [at for at in traceback.extract_tb(error.__traceback__) if "site-packages" not in at.filename]
            place = f"{type(error).__name__} at " + " < ".join(f"{at.name}:{at.lineno}" for at in ours[:-4:-1])
            told = f"{error!s:.200}: {given!a}"
            faults[place] = min(faults.get(place, told), told, key=len)

    attempt()
    assert not faults, "\n".join(f"{place}\n    {given:.600}" for place, given in faults.items())


settings.register_profile("fuzz", suppress_health_check=list(HealthCheck))
settings.load_profile("fuzz")


def test_a_safetensors_header(tmp_path):
    def parse(header):
        (file := tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(28))
        for tensor in open_tensors(file).values():
            assert tensor.read().shape == tensor.shape

    fuzz(mutations.files(samples.HEADER, json.dumps), parse, 2000)


@pytest.mark.parametrize("name", samples.ADAPTER_FILES)
def test_an_adapters_files(tiny, seeing, tmp_path, name):
    lora, base = (tiny.adapters[0], tiny.base) if name == "adapter_config.json" else (seeing, seeing.parent / "base")
    folder = shutil.copytree(lora, tmp_path / "lora")
    card = samples.CARD if name == "README.md" else "{}"
    dump = json.dumps if name.endswith(".json") else lambda value: card.format(yaml.safe_dump(value))

    def parse(content):
        (folder / name).write_bytes(content)
        plan = inspection.inspect_plan(Settings(adapters=(str(folder),), model=str(base), device="cpu"))
        json.dumps(inspection.describe(plan), allow_nan=False)

    fuzz(mutations.files(samples.ADAPTER_FILES[name], dump), parse, 600 if name == "adapter_config.json" else 200)


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def written(write):
    write(file := io.BytesIO())
    return mutations.data(file.getvalue())


def workbook(file):
    book = openpyxl.Workbook()
    for row in csv.reader(io.StringIO(samples.TABLE)):
        book.active.append(row)
    book.save(file)


TABLE = pyarrow.table({"question": ["Hi", "好"], "label": [0, 1], "image": [{"bytes": b"\x89PNG"}, None]})
BATCHES = {
    "rows.parquet": written(lambda file: pyarrow.parquet.write_table(TABLE, file)),
    "rows.arrow": written(lambda file: pyarrow.feather.write_feather(TABLE, file, "uncompressed")),
    "rows.xlsx": written(workbook),
    "rows.jsonl.gz": mutations.data(gzip.compress(lines(samples.ROWS).encode())),
    "rows.jsonl": mutations.files(samples.ROWS, lines),
    "rows.json": mutations.files(samples.ROWS, lambda rows: json.dumps(rows, indent=1)),
    "openai.jsonl": mutations.files(samples.OPENAI_BATCH, lines),
    "rows.csv": mutations.data(samples.TABLE.encode()),
    "rows.tsv": mutations.data(samples.TABLE.replace(",", "\t").encode("utf-16")),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_file(tmp_path, name):
    def parse(content):
        (tmp_path / name).write_bytes(content)
        with InputFile.open(tmp_path / name) as source:
            check_rows(rows_of(source), name, SILENT)

    fuzz(BATCHES[name], parse, 800)


def toml(table):
    def written(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {written(item)}" for key, item in value.items()) + "}"
        return f"[{', '.join(map(written, value))}]" if isinstance(value, list) else json.dumps(value).lower()

    return "".join(f"{key} = {written(value)}\n" for key, value in table.items())


def dotenv(table):
    return "".join(f'{key}="{value}"\n' for key, value in table.items())


@pytest.mark.parametrize(
    ("name", "good", "dump"), [("llmctl.toml", samples.TOML, toml), (".env.tune", samples.TUNE, dotenv)]
)
def test_a_settings_file(tmp_path, name, good, dump):
    def parse(content):
        (tmp_path / name).write_bytes(content)
        chain.named_models(chain.apply_files(Settings()), chain.read_files())

    with chdir(tmp_path):
        fuzz(mutations.files(good, dump), parse, 1500)


@pytest.mark.parametrize("suffix", [".py", ".ipynb"])
@pytest.mark.parametrize("name", samples.SCRIPTS)
def test_a_training_script(tmp_path, name, suffix):
    good = samples.SCRIPTS[name] + "open('ran', 'w')\n"
    file = tmp_path / f"train{suffix}"

    def parse(content):
        file.write_bytes(content)
        assert saved.is_storable(scripts.read_given(file, run))
        assert not (tmp_path / "ran").exists()

    if suffix == ".py":
        inputs = mutations.programs(good).map(str.encode) | mutations.data(good.encode())
    else:
        inputs = mutations.files(json.loads(notebook("!pip install trl", *good.split("\n\n"))), json.dumps)
    with chdir(tmp_path):
        run = write_run(base_model_name_or_path="a/b")
        fuzz(inputs, parse, 1000)


def test_answers_are_marked():
    def parse(given):
        reference, answer = (Answer(content.decode(errors="replace")) for content in given)
        guess_kind([reference] * 3)
        for name in ("label", "json", "number"):
            task = make_task(name, [reference])
            if (mark := task.mark(reference, answer)).scores:
                task.summarise([mark])

    good = ['```json\n{"a": [1, {"b": 2.5}]}\n```', "So \\boxed{\\frac{1}{2}}", "#### -1,234.5e3", "<think>a</think>12"]
    texts = st.one_of(mutations.data(text.encode()) for text in good)
    fuzz(st.tuples(texts, texts), parse, 3000)


def test_tags_and_tool_calls():
    def parse(given):
        content, schema, step, opened, parallel, ended = given
        text = content.decode(errors="replace")
        thoughts = ThoughtParser([THINK], THINK if opened else None)
        parser = AnswerParser(thoughts, CallParser(Tools([], {"f": schema}, parallel=parallel)))
        for start in range(0, len(text), step):
            if not parser.calls.done:
                parser.feed(text[start : start + step])
        parser.close(ended)

    texts = st.one_of(mutations.data(text.encode()) for text in samples.ANSWERS)
    fuzz(st.tuples(texts, mutations.values(samples.SCHEMA), st.integers(1, 200), *[st.booleans()] * 3), parse, 3000)


@pytest.fixture(scope="module")
def server(seeing):
    options = ("--runner", "fast", "--device", "cpu", "--template", "chatml", "--max-tokens", 2, "--max-seq", 1024)
    with running_server("-a", f"lora0={seeing}", *options) as running:
        yield running


BODIES = {path: (path, body) for path, body in samples.BODIES.items()} | samples.OTHER_BODIES


@pytest.mark.parametrize(("path", "body"), BODIES.values(), ids=BODIES)
def test_a_request_body(server, path, body):
    def parse(content):
        logged = len(server.log)
        reply = server.http.post(path, content=content, headers={"Content-Type": "application/json"})
        assert reply.status_code < 500 and "Traceback" not in server.log[logged:], server.log.splitlines()[-2]

    assert server.post(path, **body).status_code == 200
    fuzz(mutations.files(body, json.dumps), parse, 600)
