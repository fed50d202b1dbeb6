"""Shows a result as tables and sentences: as HTML in a notebook, and as plain text in its `repr`."""

import html
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from llmctl.core.safe_text import safe

Line = tuple[str, str | None, str | None]  # A label, a value and its reason.

# Without these classes, a notebook would typeset whatever stands between two dollar signs.
_NO_FORMULAS = "tex2jax_ignore mathjax_ignore"
_TEXT_STYLE = "text-align: left; white-space: pre-wrap"
_COLUMN_GAP = "  "


@dataclass(frozen=True)
class Table:
    """Rows of text under their headings. A table of labelled values has no headings."""

    headings: list[str]
    rows: list[list[str]]

    @classmethod
    def of_lines(cls, lines: Iterable[Line]) -> Self:
        """Returns a table with a row for each label. A value's reason follows it in brackets."""
        rows = []
        for label, value, reason in lines:
            why = f"  ({reason})" if reason and reason != "unknown" else ""
            rows.append([label, (value or "unknown") + why])
        return cls([], rows)

    def to_html(self) -> str:
        head = f"<thead>{_html_row('th', self.headings)}</thead>" if self.headings else ""
        body = "".join(_html_row("td", row) for row in self.rows)
        return f"<table>{head}<tbody>{body}</tbody></table>"

    def __str__(self) -> str:
        from rich.cells import cell_len  # A Chinese character is two columns wide.

        rows = [[safe(cell) for cell in row] for row in (self.headings, *self.rows) if row]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for *first_cells, last_cell in rows:
            start = ""
            for cell, width in zip(first_cells, widths, strict=False):
                start += cell + " " * (width - cell_len(cell)) + _COLUMN_GAP
            lines.append(start + last_cell.replace("\n", "\n" + " " * cell_len(start)))
        return "\n".join(lines)


Block = Table | str  # A string is a paragraph.


class Displayed:
    """A result that shows itself. A dataclass that inherits this needs `repr=False`."""

    def _blocks(self) -> Iterator[Block]:
        """Yields the tables and paragraphs to show, in order. Their text is escaped afterwards."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(safe(str(block)) for block in self._blocks())

    def _repr_html_(self) -> str:
        parts = [block.to_html() if isinstance(block, Table) else _html_text("p", block) for block in self._blocks()]
        return f'<div class="{_NO_FORMULAS}">{"".join(parts)}</div>'


def _html_row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(_html_text(tag, cell) for cell in cells) + "</tr>"


def _html_text(tag: str, text: str) -> str:
    return f'<{tag} style="{_TEXT_STYLE}">{html.escape(safe(text))}</{tag}>'
