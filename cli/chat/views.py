"""How answers are shown: as live Markdown on a terminal, and as plain text anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TextIO

from rich import box
from rich.console import Group, RenderableType
from rich.segment import Segment
from rich.spinner import Spinner
from rich.style import Style
from rich.table import Table
from rich.text import Text

from llmctl.cli.chat.answer import LiveAnswer
from llmctl.cli.chat.markdown import Markdown, settled, wrapped
from llmctl.cli.chat.painter import Line, Painter
from llmctl.cli.console import err, out, safe
from llmctl.core.events import ToolCall

# Watches the keyboard: a context manager that yields a function, which says whether the user has asked to stop.
Watch = Callable[[], AbstractContextManager[Callable[[], bool]]]

_FRAME_SECONDS = 0.06
_REST_PER_DRAWING = 10  # Drawing takes the interpreter from the model, so it gets about a tenth of the time at most.
_NARROWEST_COLUMN = 22
_COLUMN_GAP = 3


def choose_view(watch: Watch = lambda: nullcontext(lambda: False)) -> "View":
    return LiveView(watch) if out.is_interactive and sys.stdout.isatty() else View(watch)


class View:
    """Shows answers as plain text: the answer on stdout, and its reasoning on stderr."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def frames(self, answers: Sequence[LiveAnswer]) -> Iterator[None]:
        """Yields whenever it is time to draw, until the answers are done or stopped."""
        try:
            with self._watch() as wants_stop:
                while waiting := [answer for answer in answers if not answer.done.is_set()]:
                    started = time.thread_time()
                    yield
                    drawing_seconds = time.thread_time() - started
                    next_frame = time.monotonic() + _REST_PER_DRAWING * drawing_seconds
                    if _wait_for_frame(waiting[0], next_frame, wants_stop):
                        return
        finally:
            for answer in answers:
                answer.stop()

    def follow(self, answer: LiveAnswer) -> None:
        """Shows an answer as it arrives, until it is done or stopped."""
        reasoning = _GrowingText(sys.stderr)
        text = _GrowingText(sys.stdout)
        for _ in self.frames([answer]):
            reasoning.update(answer.reasoning, is_whole=bool(answer.text))
            text.update(answer.text, is_whole=False)
        reasoning.update(answer.reasoning, is_whole=True)
        text.update(answer.text, is_whole=True)
        for call in answer.calls:
            print(_tool_call_text(call).plain, flush=True)
        if answer.finish and not answer.text and not answer.calls:
            print(flush=True)  # Even an empty answer has its line.

    def compare(self, answers: Sequence[LiveAnswer]) -> None:
        """Shows several models' answers to the same message."""
        for _ in self.frames(answers):
            pass
        for answer in answers:
            print(safe(f"== {answer.model} =="), flush=True)
            self.follow(answer)
            err.print(_outcome(answer), soft_wrap=True)

    def replay(self, question: str, answer: str) -> None:
        """Shows a turn of a loaded chat. A pipe gets only new answers, so here it does nothing."""


def _wait_for_frame(answer: LiveAnswer, not_before: float, wants_stop: Callable[[], bool]) -> bool:
    """Waits until the next frame is due or the answer is done. Returns True at once if the user asks to stop."""
    while not wants_stop():
        if answer.done.wait(_FRAME_SECONDS) or time.monotonic() >= not_before:
            return False
    return True


class _GrowingText:
    """Prints a text that grows, a piece at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._printed_chars = 0

    def update(self, text: str, is_whole: bool) -> None:
        """Prints what is new in `text`. A whole text is ended with a newline."""
        shown = safe(text if is_whole else text.rstrip("\r"))  # A last \r may yet be half of a \r\n.
        if is_whole and text and not text.endswith("\n"):
            shown += "\n"
        print(shown[self._printed_chars :], end="", file=self._file, flush=True)
        self._printed_chars = len(shown)


class LiveView(View):
    """Shows answers as Markdown that is drawn again as they grow."""

    def follow(self, answer: LiveAnswer) -> None:
        page = _Page(answer)
        with _cursor_hidden():
            for _ in self.frames([answer]):
                page.draw()
        page.draw(last=True)

    def compare(self, answers: Sequence[LiveAnswer]) -> None:
        painter = Painter(out)
        with _cursor_hidden():
            for _ in self.frames(answers):
                painter.paint(draft=painter.lines(_side_by_side(answers, painter.width)))
        painter.paint(painter.lines(_side_by_side(answers, painter.width)))

    def replay(self, question: str, answer: str) -> None:
        out.print(Text.assemble(("> ", "bold cyan"), safe(question)))
        painter = Painter(out)
        painter.paint([*painter.lines(Markdown(safe(answer))), []])


@contextmanager
def _cursor_hidden() -> Iterator[None]:
    out.show_cursor(False)
    try:
        yield
    finally:
        out.show_cursor(True)


class _Page:
    """One answer on the screen. Whole blocks are painted once; only the last is a draft."""

    def __init__(self, answer: LiveAnswer) -> None:
        self._answer = answer
        self._painter = Painter(out)
        self._spinner = Spinner("dots", style="dim")
        self._reasoning_done = 0  # How many characters have been painted for good.
        self._text_done = 0
        self._is_blank = True  # Nothing has been painted for good yet.

    def draw(self, last: bool = False) -> None:
        """Paints what has come since the last time. With `last`, all of it is painted for good."""
        text = safe(self._answer.text.rstrip("\r"))[self._text_done :]
        reasoning = safe(self._answer.reasoning.strip())[self._reasoning_done :]

        is_reasoning_over = last or text.strip()
        reasoning_end = len(reasoning) if is_reasoning_over else reasoning.rfind("\n") + 1
        self._reasoning_done += reasoning_end
        finished = self._reasoning_lines(reasoning[:reasoning_end])
        self._is_blank &= not finished
        draft = self._reasoning_lines(reasoning[reasoning_end:])

        text_end = len(text) if last else settled(text)
        self._text_done += text_end
        calls = [_tool_call_text(call) for call in self._answer.calls] if last else []
        for block in (Markdown(text[:text_end]), Group(*calls)):
            finished += self._block_lines(block)
            self._is_blank &= not finished
        draft += self._block_lines(Markdown(text[text_end:]))

        if not draft and not last:
            draft = self._painter.lines(self._spinner)
        self._painter.paint(finished, draft)

    def _reasoning_lines(self, text: str) -> list[Line]:
        lines = wrapped(out, Text(text.removesuffix("\n")), self._painter.width) if text else []
        return [[Segment(line.plain, Style(dim=True, italic=True))] for line in lines]

    def _block_lines(self, block: RenderableType) -> list[Line]:
        """Returns a block's lines, after an empty one if something stands above it."""
        lines = self._painter.lines(block)
        return [[], *lines] if lines and not self._is_blank else lines


def _tool_call_text(call: ToolCall) -> Text:
    return Text.assemble(("tool call: ", "dim"), (safe(call.name), "bold magenta"), safe(f"({call.arguments})"))


def _outcome(answer: LiveAnswer) -> Text:
    """Returns the line under a compared answer: its error, its summary, or dots while it runs."""
    if answer.error:
        return Text(safe(str(answer.error)), "red")
    return Text(answer.summary() if answer.done.is_set() else "…", "dim")


def _side_by_side(answers: Sequence[LiveAnswer], width: int) -> RenderableType:
    """Lays answers out in as many columns as the window has room for, and the rest below."""
    across = max(width // (_NARROWEST_COLUMN + _COLUMN_GAP), 1)
    tables: list[RenderableType] = []
    for start in range(0, len(answers), across):
        row = answers[start : start + across]
        table = Table(box=box.MINIMAL, border_style="dim", expand=True, show_edge=False, pad_edge=False)
        for answer in row:
            table.add_column(answer.model, ratio=1, overflow="fold")
        table.add_row(*map(_answer_cell, row))
        table.add_row(*map(_outcome, row))
        tables += [table, Text()]
    return Group(*tables)


def _answer_cell(answer: LiveAnswer) -> RenderableType:
    reasoning = [Text(safe(answer.reasoning.strip()), "dim italic")] if answer.reasoning.strip() else []
    return Group(*reasoning, Markdown(safe(answer.text)), *map(_tool_call_text, answer.calls))
