"""`compare --against` a file of saved answers, which are matched to the rows by content or id."""

import csv
import json
import random

import pytest

from support.cli import invoke, refusal
from support.deployment import CHAT, QUESTIONS, WITH_SYSTEM, write_lines


def shuffled(lines, seed=0):
    return random.Random(seed).sample(lines, len(lines))


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def batch_line(custom_id, text):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "length"}
    response = {"status_code": 200, "request_id": "vllm-batch-1", "body": {"choices": [choice]}}
    return {"id": "vllm-1", "custom_id": custom_id, "response": response, "error": None}


def test_every_kind_of_file_is_matched_in_any_order(deployment, tmp_path):
    own = tmp_path / "own.jsonl"
    table = tmp_path / "own.csv"
    invoke("generate", "-i", deployment.rows, *deployment.flags, "--temperature", 0, "-o", own, "--table", table)
    write_lines(own, shuffled([json.loads(line) for line in own.read_text(encoding="utf-8").splitlines()]))
    answers = shuffled([(f"t{n}", text, deployment.right[text]) for n, text in enumerate(QUESTIONS)])
    rendered = [{"id": id, "prompt": WITH_SYSTEM.format(text), "predict": answer} for id, text, answer in answers]
    files = [
        own,
        table,
        write_lines(tmp_path / "vllm.jsonl", [batch_line(id, answer) for id, _, answer in answers]),
        write_csv(tmp_path / "by_id.csv", [("ID", "Prediction"), *((id, answer) for id, _, answer in answers)]),
        write_csv(tmp_path / "by_text.csv", [("prompt", "output"), *(answer[1:] for answer in answers)]),
        write_lines(tmp_path / "rendered.jsonl", rendered),
    ]
    done, models = deployment.compare(*(word for file in files for word in ("--against", file)))
    assert done.returncode == 0, done.stderr
    assert [models[file.name]["agreement"] for file in files] == [1] * len(files)


def test_saved_answers_are_diagnosed_and_their_column_may_have_the_references_name(deployment, tmp_path):
    lines = [{"question": text, "answer": answer} for text, answer in deployment.answers(prompt=CHAT).items()]
    _, models = deployment.compare("--against", f"old={write_lines(tmp_path / 'old.jsonl', lines)}")
    assert models["old"]["likely_cause"] == "system_prompt"


def test_a_row_with_no_answer_or_two_is_left_out_for_all(deployment, tmp_path):
    lines = [batch_line(f"t{n}", deployment.right[text]) for n, text in enumerate(QUESTIONS)]
    lines[0] |= {"response": {"status_code": 400, "body": None}, "error": {"message": "Too long."}}
    lines[1] = batch_line("t2", "another answer")
    done, models = deployment.compare("--against", write_lines(tmp_path / "part.jsonl", lines))
    result = json.loads(done.stdout)
    assert (done.returncode, result["rows"], result["rows_skipped"], models["part.jsonl"]["agreement"]) == (1, 5, 3, 1)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (lambda n, text: {"prediction": text}, "answers_unmatched"),
        (lambda n, text: batch_line(f"request-{n}", text), "answers_unmatched"),
        (
            lambda n, text: {"id": f"t{n}", "question": f"Another file's row {n}", "prediction": text},
            "answers_unmatched",
        ),
        (lambda n, text: {"id": f"t{n}", "question": QUESTIONS[n], "answer": text}, "no_answers"),
        (lambda n, text: {"id": f"t{n}", "score": 1}, "no_answers"),
    ],
    ids=["only a position", "other ids", "other rows with the same ids", "the references", "no answers"],
)
def test_a_file_that_cannot_be_matched_is_refused(deployment, tmp_path, line, code):
    file = write_lines(tmp_path / "a.jsonl", [line(n, deployment.right[text]) for n, text in enumerate(QUESTIONS)])
    assert refusal("compare", "-i", deployment.rows, *deployment.flags, "--against", file)[0] == code


def test_rows_that_differ_only_in_their_system_prompt_get_their_own_answers(deployment, tmp_path):
    chats = [[{"role": "system", "content": text}, {"role": "user", "content": "Sum up."}] for text in QUESTIONS]
    rows = write_lines(tmp_path / "rows.jsonl", [{"messages": chat, "answer": str(n)} for n, chat in enumerate(chats)])
    saved = [{"messages": chat, "prediction": str(n)} for n, chat in enumerate(chats)]
    _, models = deployment.compare("-i", rows, "--against", write_lines(tmp_path / "a.jsonl", shuffled(saved)))
    assert models["a.jsonl"]["exact_match"] == 1
