"""Draws growing text without flicker. rich's Live erases its whole area each frame, and repeats what scrolled away."""

from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.control import Control
from rich.segment import ControlType, Segment, Segments

Line = list[Segment]

_ERASE_REST = Control((ControlType.ERASE_IN_LINE, 0)).segment
_LINE_START = Control(ControlType.CARRIAGE_RETURN).segment


class Painter:
    """Below the finished lines is a draft, which never leaves the window and so can always be drawn over."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._draft: list[Line] = []  # The cursor rests under it.

    @property
    def width(self) -> int:
        return max(self.console.width - 1, 8)  # Erasing after a full line would take its last character.

    def lines(self, renderable: RenderableType) -> list[Line]:
        lines = self.console.render_lines(renderable, self.console.options.update_width(self.width), pad=False)
        lines = [_trimmed(line) for line in lines]
        filled = [index for index, line in enumerate(lines) if line]
        return lines[filled[0] : filled[-1] + 1] if filled else []

    def paint(self, finished: Sequence[Line] = (), draft: Sequence[Line] = ()) -> None:
        """Add lines for good, and show the end of `draft` under them. Only lines that changed are written."""
        old, self._draft = self._draft, list(draft[-max(self.console.height - 2, 1) :])
        new = [*finished, *self._draft]
        same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
        if same == len(old) == len(new):
            return
        spare = max(len(old) - len(new), 0)
        output = [_LINE_START, Control.move(y=same - len(old)).segment]
        for line in [*new[same:], *[[]] * spare]:
            output += [*line, _ERASE_REST, Segment.line()]
        self.console.print(Segments([*output, Control.move(y=-spare).segment]), crop=False, end="")


def _trimmed(line: Line) -> Line:
    """Without its padding, which would be copied with it and would wrap if the window narrowed."""
    line = list(Segment.simplify(line))
    while line and not line[-1].text.strip():
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(" "), line[-1].style)] if line else []
