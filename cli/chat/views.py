"""How answers are shown: as live Markdown on a terminal, and as plain text anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich import box
from rich.console import Group, RenderableType
from rich.segment import Segment
from rich.spinner import Spinner
from rich.style import Style
from rich.table import Table
from rich.text import Text

from llmctl.cli.chat.answer import Answer
from llmctl.cli.chat.markdown import Markdown, settled, wrapped
from llmctl.cli.chat.painter import Line, Painter
from llmctl.cli.console import err, out, safe
from llmctl.core.events import ToolCall

# While it is entered, the function that it gives says whether the user has asked to stop.
Watch = Callable[[], AbstractContextManager[Callable[[], bool]]]

_FRAME_SECONDS = 0.06
_NARROWEST_COLUMN = 22


def choose_view(watch: Watch = lambda: nullcontext(lambda: False)) -> "View":
    return LiveView(watch) if out.is_interactive and sys.stdout.isatty() else View(watch)


class View:
    """Plain text: the answer on stdout, and its reasoning on stderr."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def frames(self, answers: Sequence[Answer]) -> Iterator[None]:
        """Yields whenever it is time to draw, until the answers are done or stopped."""
        try:
            with self._watch() as wants_stop:
                while waiting := [answer for answer in answers if not answer.done.is_set()]:
                    started = time.thread_time()
                    yield
                    # Drawing takes the interpreter from the model, so it gets a tenth of the time at most.
                    deadline = time.monotonic() + 10 * (time.thread_time() - started)
                    while not (stop := wants_stop()) and not waiting[0].done.wait(_FRAME_SECONDS):
                        if time.monotonic() >= deadline:
                            break
                    if stop:
                        return
        finally:
            for answer in answers:
                answer.stop()

    def follow(self, answer: Answer) -> None:
        written = {"reasoning": "", "text": ""}

        def write(part: str, whole: bool) -> None:
            text = getattr(answer, part)
            text = safe(text) + ("\n" if text and not text.endswith("\n") else "") if whole else safe(text.rstrip("\r"))
            file = sys.stdout if part == "text" else sys.stderr
            print(text[len(written[part]) :], end="", file=file, flush=True)
            written[part] = text

        for _ in self.frames([answer]):
            write("reasoning", whole=bool(answer.text))
            write("text", whole=False)
        write("reasoning", whole=True)
        write("text", whole=True)
        for call in answer.calls:
            print(_call(call).plain, flush=True)
        if answer.finish and not answer.text and not answer.calls:
            print(flush=True)

    def compare(self, answers: Sequence[Answer]) -> None:
        for _ in self.frames(answers):
            pass
        for answer in answers:
            print(safe(f"== {answer.model} =="), flush=True)
            self.follow(answer)
            err.print(_outcome(answer), soft_wrap=True)

    def replay(self, question: str, answer: str) -> None:
        """Show a turn of a loaded chat. A pipe gets only new answers."""


class LiveView(View):
    def follow(self, answer: Answer) -> None:
        page = _Page(answer)
        with _cursor_hidden():
            for _ in self.frames([answer]):
                page.draw()
        page.draw(last=True)

    def compare(self, answers: Sequence[Answer]) -> None:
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

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._painter = Painter(out)
        self._spinner = Spinner("dots", style="dim")
        self._reasoning_done = self._text_done = 0  # Characters painted for good.
        self._is_blank = True

    def draw(self, last: bool = False) -> None:
        text = safe(self._answer.text.rstrip("\r"))[self._text_done :]
        thoughts = safe(self._answer.reasoning.strip())[self._reasoning_done :]
        cut = len(thoughts) if last or text.strip() else thoughts.rfind("\n") + 1
        finished = self._thoughts(thoughts[:cut])
        self._reasoning_done += cut
        self._is_blank &= not finished
        draft = self._thoughts(thoughts[cut:])
        cut = len(text) if last else settled(text)
        self._text_done += cut
        calls = [_call(call) for call in self._answer.calls if last]
        for block in (Markdown(text[:cut]), Group(*calls)):
            finished += self._block(block)
            self._is_blank &= not finished
        draft += self._block(Markdown(text[cut:]))
        if not draft and not last:
            draft = self._painter.lines(self._spinner)
        self._painter.paint(finished, draft)

    def _thoughts(self, text: str) -> list[Line]:
        lines = wrapped(out, Text(text.removesuffix("\n")), self._painter.width) if text else []
        return [[Segment(line.plain, Style(dim=True, italic=True))] for line in lines]

    def _block(self, block: RenderableType) -> list[Line]:
        lines = self._painter.lines(block)
        return [[], *lines] if lines and not self._is_blank else lines


def _call(call: ToolCall) -> Text:
    return Text.assemble(("tool call: ", "dim"), (safe(call.name), "bold magenta"), safe(f"({call.arguments})"))


def _outcome(answer: Answer) -> Text:
    if answer.error:
        return Text(safe(str(answer.error)), "red")
    return Text(answer.summary() if answer.done.is_set() else "…", "dim")


def _side_by_side(answers: Sequence[Answer], width: int) -> RenderableType:
    """As many columns as the window has room for, and the rest below."""
    across = max(width // (_NARROWEST_COLUMN + 3), 1)
    tables: list[RenderableType] = []
    for start in range(0, len(answers), across):
        row = answers[start : start + across]
        table = Table(box=box.MINIMAL, border_style="dim", expand=True, show_edge=False, pad_edge=False)
        for answer in row:
            table.add_column(answer.model, ratio=1, overflow="fold")
        table.add_row(*map(_whole, row))
        table.add_row(*map(_outcome, row))
        tables += [table, Text()]
    return Group(*tables)


def _whole(answer: Answer) -> RenderableType:
    thoughts = [Text(safe(answer.reasoning.strip()), "dim italic")] if answer.reasoning.strip() else []
    return Group(*thoughts, Markdown(safe(answer.text)), *map(_call, answer.calls))
