"""Draws growing text without flicker. rich's Live erases its whole area each frame, and repeats what scrolled away."""

from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.control import Control
from rich.segment import ControlType, Segment, Segments

from llmctl.core.sequences import shared_length

Line = list[Segment]

_ERASE_REST = Control((ControlType.ERASE_IN_LINE, 0)).segment
_LINE_START = Control(ControlType.CARRIAGE_RETURN).segment


class Painter:
    """Paints finished lines and, below them, a draft, which never leaves the window and so can be drawn over."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._draft: list[Line] = []  # The cursor rests under it.

    @property
    def width(self) -> int:
        return max(self.console.width - 1, 8)  # Erasing after a full line would take its last character.

    def lines(self, renderable: RenderableType) -> list[Line]:
        """Renders something as lines for `paint`, without blank ones at the start and the end."""
        lines = self.console.render_lines(renderable, self.console.options.update_width(self.width), pad=False)
        lines = [_trimmed(line) for line in lines]
        filled = [index for index, line in enumerate(lines) if line]
        return lines[filled[0] : filled[-1] + 1] if filled else []

    def paint(self, finished: Sequence[Line] = (), draft: Sequence[Line] = ()) -> None:
        """Adds `finished` for good, and shows the end of `draft` under it. Only lines that changed are written."""
        old = self._draft
        draft_height = max(self.console.height - 2, 1)
        self._draft = list(draft[-draft_height:])
        new = [*finished, *self._draft]
        if new == old:
            return
        unchanged = shared_length(old, new)
        leftover = max(len(old) - len(new), 0)  # Old lines below the new ones, which must be blanked.
        blanks: list[Line] = [[] for _ in range(leftover)]
        output = [_LINE_START, Control.move(y=unchanged - len(old)).segment]
        for line in [*new[unchanged:], *blanks]:
            output += [*line, _ERASE_REST, Segment.line()]
        self.console.print(Segments([*output, Control.move(y=-leftover).segment]), crop=False, end="")


def _trimmed(line: Line) -> Line:
    """Returns a line without its padding, which would be copied with it and would wrap if the window narrowed."""
    line = list(Segment.simplify(line))
    while line and not line[-1].text.strip():
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(" "), line[-1].style)] if line else []
