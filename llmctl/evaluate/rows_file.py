"""Writes the file of --rows: a line for each row and model, with the answer and its scores."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmctl.batch.output import encode_line
from llmctl.data.pictures import shown_text
from llmctl.data.spreadsheet import write_table
from llmctl.evaluate.answers import Prediction
from llmctl.evaluate.compare import Comparison
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.tasks.base import Mark
from llmctl.files.folders import writing_whole

# Matches the start of a file that --rows wrote, which may be overwritten.
START = rb'(\xef\xbb\xbf)?("line"[,\t]"model"[,\t]"prompt"|\{"line": \d+, "model": )'


def write_rows(comparison: Comparison, path: Path) -> None:
    """Writes the file whole, or leaves the earlier one."""
    if path.suffix.lower() in (".csv", ".tsv"):
        columns = list(dict.fromkeys(name for line in _lines(comparison) for name in line))
        write_table(path, columns, _lines(comparison))
        return
    with writing_whole(path) as file:
        file.writelines(map(encode_line, _lines(comparison)))


def _lines(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """Yields a line for each row and model. A duplicate gets the answers of the model that it equals."""
    answered_by = {standing.model: standing.model for standing in comparison.standings}
    answered_by |= {name: model for name, model in comparison.duplicates.items() if model in answered_by}
    answered_by |= {copy.model: copy.model for copy in comparison.copies}
    changed_lines = {copy: set(agreement.changed_lines) for copy, agreement in comparison.agreements.items()}
    for case in comparison.cases:
        request = case.example.request
        prompt = shown_text(request.messages[-1].get("content")) if request.messages else request.prompt
        for name, model in answered_by.items():
            line = {"line": case.line, "model": name, "prompt": prompt, "reference": case.example_for(model).reference}
            line |= _answer_fields(case.answers[model], case.marks.get(model))
            if model in changed_lines:
                line["changed"] = case.line in changed_lines[model]
            yield line


def _answer_fields(answer: Prediction, mark: Mark | None) -> dict[str, Any]:
    """Returns an answer's columns. `mark` is None if only the loss was measured."""
    fields: dict[str, Any] = {"answer": answer.text, "cut_off": answer.cut_off} if mark else {}
    fields["loss"] = answer.loss.mean if answer.loss else None
    if mark:
        fields |= {metric: mark.scores[metric] for metric in METRICS if metric in mark.scores}
        if mark.fields:
            fields["wrong_fields"] = mark.wrong_fields
    if answer.confidence is not None:
        fields["confidence"] = answer.confidence
    if answer.probabilities:
        fields["probabilities"] = answer.probabilities
    if answer.reasoning:
        fields["reasoning"] = answer.reasoning
    return fields
