"""--rows: a line for each row and model, with the answer and its scores."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmctl.batch.output import encode_line
from llmctl.data.pictures import shown_text
from llmctl.data.spreadsheet import write_table
from llmctl.evaluate.compare import Comparison
from llmctl.evaluate.metrics import METRICS
from llmctl.files.folders import writing_whole

START = rb'(\xef\xbb\xbf)?("line"[,\t]"model"[,\t]"prompt"|\{"line": \d+, "model": )'  # Of a file that this wrote.


def write_rows(comparison: Comparison, path: Path) -> None:
    """Writes the file whole, or leaves the earlier one."""
    if path.suffix.lower() in (".csv", ".tsv"):
        write_table(path, list(dict.fromkeys(name for line in _lines(comparison) for name in line)), _lines(comparison))
        return
    with writing_whole(path) as file:
        file.writelines(map(encode_line, _lines(comparison)))


def _lines(comparison: Comparison) -> Iterator[dict[str, Any]]:
    runs = {standing.model: standing.model for standing in comparison.standings}
    runs |= {twin: model for twin, model in comparison.twins.items() if model in runs}
    for case in comparison.cases:
        request = case.example.request
        prompt = shown_text(request.messages[-1].get("content")) if request.messages else request.prompt
        for name, model in runs.items():
            answer, mark = case.answers[model], case.marks.get(model)
            line = {"line": case.line, "model": name, "prompt": prompt, "reference": case.example.reference}
            line |= {"answer": answer.text, "cut_off": answer.cut_off} if mark else {}
            line["loss"] = answer.loss and answer.loss.mean
            line |= {metric: mark.scores[metric] for metric in METRICS if mark and metric in mark.scores}
            if mark and mark.fields:
                line["wrong_fields"] = mark.wrong_fields
            yield line | {key: value for key in ("probabilities", "reasoning") if (value := getattr(answer, key))}
