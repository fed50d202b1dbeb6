"""Markdown for a model's answers: styled, but with none of what it said hidden."""

import re
from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token
from rich import markdown
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

_CJK = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"
# A line may end after a word or any CJK character, but closing punctuation never starts one.
_WORD = re.compile(f"(?:[（《「“]*[{_CJK}]|[^\\s{_CJK}]+)[，。、；：？！）》」”]*\\s*|\\s+")
_NARROWEST_INDENTED = 12  # With no more columns than this left, a list item gets no marker and no indent.


def _star_emphasis(state: StateInline, silent: bool) -> bool:
    """Parses emphasis in a way that leaves 2*3*4 and __init__ alone, and works beside Chinese punctuation."""
    start = state.pos
    if state.src[start] != "*" or not emphasis.tokenize(state, silent):
        return False
    before = state.src[start - 1 : start] or " "
    after = state.src[state.pos : state.pos + 1] or " "
    star_count = state.pos - start
    for delimiter in state.delimiters[-star_count:]:
        delimiter.open = not after.isspace() and not re.match(r"[\w)\]]", before, re.ASCII)
        delimiter.close = not before.isspace() and not re.match(r"[\w(]", after, re.ASCII)
    return True


# HTML, entities, backslashes and links stay as they were written.
_PARSER = MarkdownIt("zero", {"maxNesting": 100}).enable(
    ["backticks", "blockquote", "code", "emphasis", "fence", "heading", "hr", "list", "table"]
)
_PARSER.inline.ruler.at("emphasis", _star_emphasis)


def wrapped(console: Console, text: Text, width: int) -> Iterator[Text]:
    """Yields the lines of `text`, wrapped to a width. rich breaks only at spaces, which leaves Chinese ragged."""
    for line in text.split(allow_blank=True):
        line.expand_tabs(4)
        breaks = []
        used = 0  # Cells taken on the current line.
        for word in _WORD.finditer(line.plain):
            if used and used + cell_len(word[0].rstrip()) > width:
                breaks.append(word.start())
                used = 0
            used += cell_len(word[0])
        for part in line.divide(breaks):
            part.rstrip()
            yield from part.wrap(console, max(width, 2), overflow="fold")


class _Paragraph(markdown.Paragraph):
    """A paragraph that wraps Chinese too."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text("\n").join(wrapped(console, self.text, options.max_width))


class _Heading(markdown.Heading):
    """A heading on the left, where rich would centre it."""

    LEVEL_ALIGN: ClassVar = {}


class _Item(markdown.ListItem):
    """A list item, numbered as it was written. rich counts for itself, and would show the answer "42." as nothing."""

    marker = ""

    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> "_Item":
        item = cls()
        item.marker = f"{token.info}{token.markup} " if token.info else "• "
        return item

    def render_number(self, console: Console, options: ConsoleOptions, *_: int) -> RenderResult:
        indent = len(self.marker) if options.max_width > _NARROWEST_INDENTED else 0
        lines = console.render_lines(self.elements, options.update_width(options.max_width - indent), pad=False)
        for index, line in enumerate(lines or [[]]):
            yield Segment(" " * indent if index else self.marker[:indent], Style(color="cyan"))
            yield from [*line, Segment.line()]

    render_bullet = render_number


class _Code(markdown.CodeBlock):
    """A block of code, with no frame or indent so that it can be copied, and in the terminal's own colours."""

    label = ""

    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> "_Code":
        block = cls(token.info.strip().partition(" ")[0] or "text", "ansi_dark")
        block.label = token.info.strip()
        return block

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self.label:
            yield Text(self.label, "dim")
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True)


class _Table(markdown.TableElement):
    """A table whose cells fold, where rich would cut them short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = False
            for column in table.columns:
                column.overflow = "fold"
            yield table


class Markdown(markdown.Markdown):
    """An answer rendered as Markdown. The text must already have passed through `safe`."""

    elements: ClassVar = markdown.Markdown.elements | {
        "paragraph_open": _Paragraph,
        "heading_open": _Heading,
        "list_item_open": _Item,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("")
        self.parsed = _PARSER.parse(text)


def settled(text: str) -> int:
    """Returns how many characters of `text` are whole blocks, whose look no more text can change."""
    lines = text.split("\n")[:-1]  # An unfinished line may yet turn out to belong to the block above.
    first_lines = [token.map[0] for token in _PARSER.parse("\n".join(lines)) if token.level == 0 and token.map]
    if len(first_lines) < 2:  # The last block may still grow.
        return 0
    return sum(len(line) + 1 for line in lines[: first_lines[-1]])
