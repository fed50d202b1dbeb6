"""A batch that an earlier release began goes on if its rows read as they did, and is refused if they do not."""

import hashlib
import json

import pytest

from llmctl.batch.output import Output
from llmctl.batch.run import RowBatch
from llmctl.core.errors import LlmctlError
from llmctl.data.input_file import InputFile
from support.echo import EchoEngine

ANSWERED = {"generation": {"text": "Earlier", "finish_reason": "stop"}}


def resume(folder, name, text, first_line, options):
    """Resumes after one line, with the record that a release writes for these options."""
    (folder / name).write_text(text, encoding="utf-8")
    (folder / "out.jsonl").write_text(json.dumps(first_line) + "\n", encoding="utf-8")
    record = {
        "version": 1,
        "input": hashlib.sha256((folder / name).read_bytes()).hexdigest(),
        "options": hashlib.sha256(json.dumps(options).encode()).hexdigest(),
        "engine": "one",
    }
    (folder / "out.jsonl.resume").write_text(json.dumps(record), encoding="utf-8")
    with InputFile.open(folder / name) as source:
        batch = RowBatch(source)
        batch.run(EchoEngine, Output(folder / "out.jsonl"))
    return batch.tally


def resume_rows(folder, row, options):
    return resume(folder, "a.jsonl", (json.dumps(row) + "\n") * 2, row | ANSWERED, options)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "Hi", "temperature": 0.5}, {}),
        ({"prompt": "Hi", "reward_model": {"ground_truth": "1"}}, {}),
        ({"question": "Q\nA. x\nB. y", "choices": ["x", "y"], "answer": 1}, {}),
        ({"text": "Fine", "label": "good"}, {"corrected": True}),
    ],
)
def test_rows_that_read_as_before_resume(tmp_path, row, options):
    tally = resume_rows(tmp_path, row, options)
    assert (tally.resumed, tally.answered) == (1, 1)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"question": "Fever?", "temperature": 38.5, "answer": "yes"}, {}),
        ({"text": "Fever", "temperature": 38.5, "label": "flu"}, {"corrected": True}),
        ({"prompt": "Hi", "sampling": {"seed": 1}}, {}),
        ({"question": "Q", "A": "x", "B": "y"}, {}),
        ({"question": "Who?", "context": "Ann did."}, {}),
        ({"text": "[INST] Hi [/INST] Hello"}, {}),
        ({"text": "Fine", "label": "good"}, {}),
    ],
)
def test_rows_that_make_other_requests_now_are_refused(tmp_path, row, options):
    with pytest.raises(LlmctlError) as caught:
        resume_rows(tmp_path, row, options)
    assert (caught.value.code, caught.value.subcode) == ("cannot_resume", "other_reading")


@pytest.mark.parametrize(
    ("text", "first_line"),
    [
        ("Input,,Expected\nid,question,answer\n1,Q,A\n", {"input": "id", "column_2": "question"} | ANSWERED),
        (
            "question,History\nQ,Asthma\n",
            {"question": "Q", "history": "Asthma", "error": {"line": 2, "code": "invalid_row"}},
        ),
    ],
)
def test_a_finished_line_of_a_table_that_is_cut_up_otherwise_now_is_refused(tmp_path, text, first_line):
    with pytest.raises(LlmctlError) as caught:
        resume(tmp_path, "a.csv", text, first_line, {})
    assert (caught.value.code, caught.value.subcode) == ("cannot_resume", "other_line")
