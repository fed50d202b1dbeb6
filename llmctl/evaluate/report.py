"""Writes a comparison as one HTML page that needs no other file."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from llmctl.core import limits
from llmctl.core.errors import RequestError
from llmctl.core.request import BASE
from llmctl.data.pictures import images_of, shown_text
from llmctl.evaluate.answers import Prediction
from llmctl.evaluate.charts import bars_of, trends_of
from llmctl.evaluate.compare import Case, Comparison, Standing
from llmctl.evaluate.coverage_chart import coverage_charts
from llmctl.evaluate.history import History
from llmctl.evaluate.metrics import METRICS, RIGHT_OR_WRONG
from llmctl.evaluate.tables import columns_of, main_table, parts_table
from llmctl.evaluate.tasks.base import Mark
from llmctl.evaluate.tasks.labels import NO_LABEL
from llmctl.evaluate.verdict import Verdict
from llmctl.files.folders import writing_whole
from llmctl.files.images import Image

START = rb"(?s).*<title>llmctl compare"  # Matches the start of a report, which may be overwritten.
_THUMBNAIL_SIZE = (320, 180)
_MAX_MODELS = 5  # Side by side.
_MAX_LABELS = 30  # In a confusion matrix.
_MAX_PARTS = 60  # Fields or labels that are listed.
_HEADING_BYTES = 80  # If a confusion matrix's labels take more than this together, numbers head its columns.


@dataclass(frozen=True)
class _AnswerCard:
    """One answer to a row, with the models that gave it."""

    models: list[str]
    answer: Prediction
    outcome: str | None  # "right" or "wrong", where the task has such a thing.
    figure: str
    note: str


def write_report(
    path: Path,
    comparison: Comparison,
    verdict: Verdict,
    title: str,
    warnings: Sequence[str],
    history: History | None = None,
) -> None:
    """Writes the page whole, or leaves the earlier one. `warnings` are all that the terminal showed."""
    page = _render_page(comparison, verdict, title, warnings, history)
    with writing_whole(path) as file:
        file.write(page.encode(errors="backslashreplace"))  # A model may write half of a character.


def _render_page(
    comparison: Comparison, verdict: Verdict, title: str, warnings: Sequence[str], history: History | None
) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(_read_asset("report.html"))
    ordered = comparison.ordered(comparison.judged_by)
    adapters = [standing for standing in ordered if standing.model != BASE][: _MAX_MODELS - 1]
    shown = [
        standing for standing in ordered if standing.model == BASE or any(standing is adapter for adapter in adapters)
    ]
    best = verdict.best or shown[0]
    best_adapter = adapters[0] if adapters and best.model == BASE else best
    kept = best.model if verdict.best and not verdict.is_broken else None
    row_metric = next((key for key in comparison.judged_by if key not in ("macro_f1", "drift")), "loss")
    charted = [key for key in dict.fromkeys([verdict.quoted, verdict.metric, "loss"]) if key and key in best.averages]
    cases = sorted(
        comparison.cases, key=lambda case: (not _answers_differ(case), -_row_badness(case, best.model, row_metric))
    )
    changed_lines = {line for agreement in comparison.agreements.values() for line in agreement.changed_lines}
    cases.sort(key=lambda case: case.line not in changed_lines)
    with_cards = [best_adapter, *comparison.copies, *shown, *ordered] if comparison.copies else [*shown, *ordered]
    matrices = [best] if best is best_adapter else [best, best_adapter]
    covered = list(dict.fromkeys(standing.model for standing in [best, *adapters]))
    return template.render(
        title=title,
        style=_read_asset("report.css"),
        comparison=comparison,
        conditions=comparison.conditions,
        verdict=verdict,
        warnings=warnings,
        history=history,
        base=BASE,
        shown_text=shown_text,
        thumbnails=_thumbnails,
        table=main_table(comparison),
        columns=columns_of(comparison).values(),
        bar_charts=[bars_of(comparison, key, kept) for key in charted if len(ordered) > 1],
        trends=[trend for key in charted for trend in trends_of(comparison, key, kept)],
        coverages=coverage_charts(comparison.thresholds, covered) if comparison.thresholds else [],
        best=best,
        best_adapter=best_adapter,
        shown=shown,
        confusions=[_confusion(standing) for standing in matrices if "confusion" in standing.summary.details],
        parts=parts_table(shown, _MAX_PARTS),
        differing=sum(map(_answers_differ, comparison.cases)),
        cases=[(case, _cards(case, with_cards, row_metric)) for case in cases[: limits.REPORT_ROWS]],
    )


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _thumbnails(messages: Any) -> Iterator[str]:
    """Yields a small copy of each image in the messages, as a data URL."""
    for image in images_of(messages):
        with suppress(RequestError):  # Its file has gone since.
            picture = image.decode()
            picture.thumbnail(_THUMBNAIL_SIZE)
            small = io.BytesIO()
            picture.save(small, "JPEG")
            yield Image(small.getvalue()).url()


def _answers_differ(case: Case) -> bool:
    return len({answer.text for answer in case.answers.values()}) > 1


def _row_badness(case: Case, model: str, metric: str) -> float:
    """Returns how badly a model did on a row, to put the worst first."""
    scores = case.marks[model].scores if case.marks else {}
    if metric in scores:
        return METRICS[metric].badness(scores[metric]) - scores.get("field_accuracy", 0)
    loss = case.answers[model].loss
    return loss.mean if loss and metric not in RIGHT_OR_WRONG else -math.inf


def _cards(case: Case, standings: list[Standing], metric: str) -> list[_AnswerCard]:
    """Returns a card for each different answer to a row. With only losses, each model has its own."""
    models_by_answer = defaultdict(list)
    for model in dict.fromkeys(standing.model for standing in standings):
        models_by_answer[case.answers[model].text if case.marks else model].append(model)
    cards = []
    for models in list(models_by_answer.values())[: _MAX_MODELS + 1]:
        mark = case.marks.get(models[0], Mark())
        key = next((key for key in (metric, *RIGHT_OR_WRONG, "chrf") if key in mark.scores), None)
        outcome = None
        figure = ""
        if key in RIGHT_OR_WRONG:
            outcome = "right" if mark.scores[key] else "wrong"
        elif key == "chrf" and mark.scores["exact_match"]:
            outcome = "right"
        elif key:
            figure = f"{METRICS[key].heading} {METRICS[key].text(mark.scores[key])}"
        cards.append(_AnswerCard(models, case.answers[models[0]], outcome, figure, _what_is_wrong(mark)))
    return cards


def _what_is_wrong(mark: Mark) -> str:
    """Returns a few words on why an answer is wrong, or nothing."""
    scores = mark.scores
    if scores.get("invalid_label"):
        return "no label"
    if scores.get("number_match") == 0:
        return f"read as {mark.given}" if mark.given else "no number"
    if scores.get("json_valid") == 0:
        return "not valid"
    if scores.get("json_match") == 0 and scores.get("field_accuracy") == 1:
        return "a list is in another order"
    return ", ".join(mark.wrong_fields)


def _confusion(standing: Standing) -> dict[str, Any]:
    """Returns a model's confusion matrix. Of many labels, it has those that are most often mistaken."""
    counts = standing.summary.details["confusion"]
    figures = standing.summary.details["per_label"]
    labels = sorted(sorted(figures, key=lambda label: figures[label]["f1"])[:_MAX_LABELS])
    has_strays = any(NO_LABEL in row for row in counts.values())
    return {
        "standing": standing,
        "labels": labels,
        "columns": [*labels, NO_LABEL] if has_strays else labels,
        "is_numbered": len("".join(labels).encode()) > _HEADING_BYTES,
        "counts": counts,
        "figures": figures,
    }
