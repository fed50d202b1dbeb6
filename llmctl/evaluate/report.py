"""A comparison as one HTML page that needs nothing else."""

import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from typing import Any

import jinja2

from llmctl import limits
from llmctl.data.pictures import images_of, shown_text
from llmctl.errors import RequestError
from llmctl.evaluate.compare import Case, Comparison, Standing
from llmctl.evaluate.metrics import METRICS
from llmctl.evaluate.tables import LEGEND, main_table, parts_table
from llmctl.evaluate.tasks.labels import NO_LABEL
from llmctl.evaluate.verdict import Verdict
from llmctl.images import Image
from llmctl.request import BASE

START = rb"(?s).*<title>llmctl compare"  # Of a page that this wrote.
_WIDTH, _HEIGHT, _MARGIN = 480, 170, 56  # Of a chart's plotting area, and around it.
_THUMBNAIL = (320, 180)
_MODELS, _LABELS, _PARTS = 5, 30, 60  # Side by side; in the confusion matrix; and fields or labels listed.


def html_page(comparison: Comparison, verdict: Verdict, title: str) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    ordered = comparison.ordered(comparison.judged_by)
    shown = [each for each in ordered if each.model != BASE][: _MODELS - 1] + [x for x in ordered if x.model == BASE]
    judged, metric = shown[0], next((metric for metric in comparison.judged_by if metric != "macro_f1"), "loss")
    cases = sorted(comparison.cases, key=lambda case: (not _differs(case), -_badness(case, judged.model, metric)))
    charts = [metric for metric in dict.fromkeys([verdict.metric, "loss"]) if metric and metric in judged.averages]
    return template.render(
        title=title,
        comparison=comparison,
        verdict=verdict,
        legend=LEGEND,
        shown_text=shown_text,
        thumbnails=_thumbnails,
        table=main_table(comparison),
        charts=[_chart(comparison, metric) for metric in charts if len(ordered) > 1],
        judged=judged,
        shown=shown,
        confusion=_confusion(judged),
        parts=parts_table(shown, _PARTS),
        differing=sum(map(_differs, comparison.cases)),
        cases=[(case, _cards(case, [*shown, *ordered], metric)) for case in cases[: limits.REPORT_ROWS]],
    )


def _thumbnails(messages: Any) -> Iterator[str]:
    for image in images_of(messages):
        with suppress(RequestError):  # Its file has gone since.
            picture, small = image.decode(), io.BytesIO()
            picture.thumbnail(_THUMBNAIL)
            picture.save(small, "JPEG")
            yield Image(small.getvalue()).url()


def _differs(case: Case) -> bool:
    return len({answer.text for answer in case.answers.values()}) > 1


def _badness(case: Case, model: str, metric: str) -> float:
    loss, scores = case.answers[model].loss, case.marks[model].scores if case.marks else {}
    if metric in scores:
        return METRICS[metric].badness(scores[metric]) - scores.get("field_accuracy", 0)
    return loss.mean if loss and metric not in ("accuracy", "json_match", "number_match") else -float("inf")


def _cards(case: Case, standings: list[Standing], metric: str) -> list[dict[str, Any]]:
    """One for each different answer, with the models that gave it."""
    alike = defaultdict(list)
    for model in dict.fromkeys(standing.model for standing in standings):
        alike[case.answers[model].text if case.marks else model].append(model)
    cards = []
    for models in list(alike.values())[: _MODELS + 1]:
        mark = case.marks.get(models[0])
        scores, fields = (mark.scores, mark.fields) if mark else ({}, {})
        key = metric if metric in scores else "chrf"
        outcome = ("right" if scores[key] else "wrong") if key in ("accuracy", "json_match", "number_match") else None
        figure = f"{METRICS[key].heading} {METRICS[key].text(scores[key])}" if key in scores else ""
        wrong = [name for name, marks in fields.items() if not all(marks)] if scores.get("json_valid") else []
        note = (
            "no label"
            if scores.get("invalid_label")
            else "not valid"
            if scores.get("json_valid") == 0
            else ", ".join(wrong)
        )
        cards.append(
            {"models": models, "answer": case.answers[models[0]], "outcome": outcome, "figure": figure, "note": note}
        )
    return cards


def _confusion(standing: Standing) -> dict[str, Any] | None:
    """With many labels, of those that are most often mistaken."""
    counts, figures = standing.summary.details.get("confusion"), standing.summary.details.get("per_label", {})
    if not counts:
        return None
    labels = sorted(sorted(figures, key=lambda label: figures[label]["f1"])[:_LABELS])
    columns = labels + [NO_LABEL] * any(NO_LABEL in row for row in counts.values())
    return {"labels": labels, "columns": columns, "counts": counts, "figures": figures}


def _chart(comparison: Comparison, metric: str) -> dict[str, object]:
    """By model, in the order given: for a run's checkpoints, that of their steps."""
    kind, best = METRICS[metric], comparison.leader(metric)
    values = {n: each.averages[metric].mean for n, each in enumerate(comparison.standings) if metric in each.averages}
    low, high = (0, 1) if kind.is_share else (min(0, *values.values()), max(values.values()))
    span, step = high - low or 1.0, _WIDTH / len(comparison.standings)

    def height(value: float) -> float:
        return round(24 + _HEIGHT * (1 - (value - low) / span), 1)

    points = [
        {"model": comparison.standings[n].model, "text": kind.text(value), "best": comparison.standings[n] is best}
        | {"x": round(_MARGIN + step * (n + 0.5), 1), "y": height(value)}
        for n, value in values.items()
    ]
    levels = [low + span * part / 4 for part in range(5)]
    ticks = [{"text": f"{level:.0%}" if kind.is_share else f"{level:.2f}", "y": height(level)} for level in levels]
    frame = {"left": _MARGIN, "right": _MARGIN + _WIDTH, "bottom": 24 + _HEIGHT}
    title = f"{kind.heading[0].upper()}{kind.heading[1:]}" if metric != "chrf" else kind.heading
    return {"title": title, "is_cost": kind.is_cost, "points": points, "ticks": ticks} | frame
