import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from llmctl.cli.chat.markdown import Markdown, settled
from llmctl.cli.chat.painter import Painter


def drawn(text, width=40):
    lines = Painter(Console(file=io.StringIO(), width=width)).lines(Markdown(text))
    return "\n".join("".join(segment.text for segment in line) for line in lines)


@pytest.mark.parametrize(
    "text",
    [
        "42.",
        "3. a\n3. b",
        "2*3*4 and (a+b)*(c+d)*e",
        "__init__ and *args, **kwargs",
        "<div>x</div> <|im_end|> </kbd>",
        "[1]: http://a.b\n[x](http://c.d)",
        r"C:\_x\(y\) &amp;",
        "roses are red\nviolets are blue",
    ],
)
def test_text_that_markdown_would_hide_or_change_stays(text):
    assert drawn(text) == text


def test_emphasis_beside_chinese_punctuation():
    assert drawn("**注意：**这是*重点*。**`a`** b") == "注意：这是重点。a b"


PIECES = ["w", "字", " ", "\n", "\n\n", "- ", "> ", "# ", "```\n", "**", "`", "    ", "。", "\t"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_no_word_is_lost_wherever_the_text_is_settled(text):
    cut = settled(text)
    assert re.findall("[w字]", drawn(text[:cut]) + drawn(text[cut:])) == re.findall("[w字]", text)
