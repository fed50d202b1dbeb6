"""Tells the user how a file's rows are read, and what is wrong with them, before any model loads."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.training import RAW_TEMPLATE
from llmctl.data import columns
from llmctl.data.examples import TEXT_PAIR, Example
from llmctl.data.pictures import shown_text
from llmctl.data.rows import Row
from llmctl.engine.base import ModelInfo

_FAULTS_SHOWN = 5
_TURNS_SHOWN = 3
_KEYS_SHOWN = 12
_CHARS_SHOWN = 64


@dataclass
class _Findings:
    """What a pass over the rows has met. The dicts are ordered sets."""

    total: int = 0
    bad: int = 0
    first_good: Row | None = None
    first_bad: list[Row] = field(default_factory=list)
    caveats: dict[str, None] = field(default_factory=dict)
    settings: dict[str, None] = field(default_factory=dict)
    unused: dict[str, None] = field(default_factory=dict)
    data_named_like_settings: dict[str, None] = field(default_factory=dict)

    def add(self, row: Row) -> None:
        self.total += 1
        if row.fault:
            self.bad += 1
            if len(self.first_bad) < _FAULTS_SHOWN:
                self.first_bad.append(row)
        elif row.examples and not self.first_good:
            self.first_good = row
        for example in row.examples:
            # Whether a text pair is rightly prompted depends on the model: see `text_pair_advice`.
            self.caveats |= {caveat.text: None for caveat in example.caveats if caveat.code != "text_pair"}
            self.settings |= dict.fromkeys(example.keys.settings)
            self.data_named_like_settings |= {name: None for name in example.keys.unused if name in columns.SAMPLING}
            if len(self.unused) <= _KEYS_SHOWN:
                self.unused |= dict.fromkeys(example.keys.unused)


def check_rows(rows: Iterable[Row], name: str, reporter: Reporter) -> int:
    """Reports how a file is read and what is wrong with it, and counts its rows. One with no good row is an error."""
    found = _Findings()
    for row in rows:
        found.add(row)
    faults = [f"{name}, line {row.record.line}: {row.fault}" for row in found.first_bad]
    first = found.first_good
    if not first:
        raise LlmctlError(f"{faults[0]}\nNo row of the file can be used." if faults else f"{name} has no rows.")
    lines = [*_request_lines(first.examples[0]), *_key_lines(first.examples[0], found)]
    heading = f"{name}, line {first.record.line}, is read as:"
    reporter.note("\n".join([heading, *(f"  {label:<10.10} {text}" for label, text in lines)]))
    for text in (*found.caveats, *faults):
        reporter.warn(text)
    if found.bad > len(faults):
        reporter.warn(f"{found.bad - len(faults):,} more rows of {name} are bad.")
    return found.total


def text_pair_advice(model: ModelInfo) -> str | None:
    """Returns advice for plain prompt/completion rows, if it is not known whether the model was trained on them raw."""
    if model.facts and "trainer" in model.facts:
        from llmctl.adapters.trainers import mlx  # A --url client has no facts, and does without this import.

        if model.facts["trainer"]["value"] == mlx.NAME:  # It puts such rows through the chat template.
            return None
    if model.setup is None:
        return TEXT_PAIR
    template = model.setup.template
    return TEXT_PAIR if template.is_guess and template.value != RAW_TEMPLATE else None


def _request_lines(example: Example) -> list[tuple[str, str]]:
    """Returns a label and a text for each part of an example's request, and for its reference."""
    request = example.request
    messages = [message for message in request.messages or () if isinstance(message, dict)]
    lines = [(str(message.get("role")), _shortened(shown_text(message.get("content")))) for message in messages]
    if len(lines) > _TURNS_SHOWN:
        lines[1:-1] = [("", f"({len(lines) - 2} more messages)")]
    if not lines:
        lines.append(("raw text", _shortened(request.prompt)))
    if request.tools:
        lines.append(("tools", f"{len(request.tools)} of them"))
    if example.reference:
        lines.append(("reference", _shortened(example.reference)))
    if example.grounding:
        lines.append(("boxes", "are shown as the row has them; each model gets its own format and coordinates"))
    if settings := request.sampling.given():
        lines.append(("sampling", ", ".join(f"{name} {_shortened(value)}" for name, value in settings.items())))
    return lines


def _key_lines(example: Example, found: _Findings) -> list[tuple[str, str]]:
    """Says what became of the first row's keys, and of those that any row has as settings or leaves unused."""
    clauses = []
    if example.keys.prompt:
        clauses.append(f"the prompt is {' + '.join(example.keys.prompt)}")
    if example.keys.reference:
        clauses.append(f"the reference is {example.keys.reference}")
    if found.settings:
        clauses.append(f"settings: {', '.join(found.settings)}")
    unused = list(found.unused)
    if example.keys.reference == "chosen" and "rejected" in unused:
        unused.remove("rejected")
        clauses.append("rejected is only for comparing reward models")
    if unused:
        more = ", and more" if len(unused) > _KEYS_SHOWN else ""
        clauses.append(f"not used: {', '.join(map(_shortened, unused[:_KEYS_SHOWN]))}{more}")
    lines = [("keys", "; ".join(clauses))] if clauses else []
    if found.data_named_like_settings:
        lines.append(
            (
                "data",
                f'{", ".join(found.data_named_like_settings)}. Settings go in a "sampling" key or column, as JSON.',
            )
        )
    return lines


def _shortened(value: object) -> str:
    """Returns a value as one short line. A long one loses its middle."""
    text = ("" if value is None else str(value)).strip().replace("\n", "\\n")
    return text if len(text) <= _CHARS_SHOWN else f"{text[: _CHARS_SHOWN - 21]}…{text[-20:]}"
