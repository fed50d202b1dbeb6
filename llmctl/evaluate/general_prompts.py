"""Prompts outside an adapter's task, which show whether it has forgotten: the built-in ones, or the user's own."""

import re
from dataclasses import dataclass, replace

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request
from llmctl.data.examples import Example
from llmctl.data.input_file import InputFile
from llmctl.evaluate.scoring import read_rows

_SHORT_REFERENCE_CHARS = 40  # A right answer can be expected to hold a reference of this length word for word.


@dataclass(frozen=True)
class GeneralPrompt:
    """A prompt that an adapter was not trained for."""

    request: Request
    accepted: tuple[str, ...] = ()  # A right answer mentions one of these. It is empty for an open question.

    @classmethod
    def asking(cls, text: str, *accepted: str) -> "GeneralPrompt":
        return cls(Request(messages=[{"role": "user", "content": text}]), accepted)

    @property
    def text(self) -> str:
        """The text of the last message, or of a prompt that has no messages."""
        if not self.request.messages:
            return str(self.request.prompt)
        content = self.request.messages[-1].get("content") or ""
        if isinstance(content, str):
            return content
        return " ".join(part["text"] for part in content if "text" in part)


# Even a tiny model knows most of these. Either language is accepted, since training may have changed the one it uses.
QUESTIONS = (
    GeneralPrompt.asking("What is the capital of France?", "Paris", "巴黎"),
    GeneralPrompt.asking("Who wrote the play Hamlet?", "Shakespeare", "莎士比亚"),
    GeneralPrompt.asking("Which is the largest planet in the solar system?", "Jupiter", "木星"),
    GeneralPrompt.asking("How many days are there in a week?", "seven", "7", "七"),
    GeneralPrompt.asking("On which continent is Kenya?", "Africa", "African", "非洲"),
    GeneralPrompt.asking("What is the chemical formula of water?", "H2O", "H₂O", "H_2O"),
    GeneralPrompt.asking("Which is the largest ocean on Earth?", "Pacific", "太平洋"),
    GeneralPrompt.asking("中国的首都是哪里？", "北京", "Beijing"),
    GeneralPrompt.asking("一年有几个月？", "12", "十二", "twelve"),
    GeneralPrompt.asking("《静夜思》的作者是谁？", "李白", "Li Bai"),
)


def mentions(text: str, phrase: str) -> bool:
    """Returns whether a text holds a phrase, in any case, and not just as a part of a longer word or number."""
    return bool(re.search(rf"(?<![A-Za-z0-9_]){re.escape(phrase)}(?![A-Za-z0-9_])", text, re.IGNORECASE))


def read_general_prompts(source: InputFile, reporter: Reporter) -> tuple[GeneralPrompt, ...]:
    """Returns the prompts of the first rows of a file. Raises LlmctlError if it has none."""
    rows, bad_rows = read_rows(source, reporter, limit=limits.GENERAL_ROWS + 1)
    if not rows:
        raise LlmctlError(f"{source.name} has no prompts.", "--general takes rows, or a question on each line.")
    if len(rows) + bad_rows > limits.GENERAL_ROWS:
        reporter.note(f"Only the first {limits.GENERAL_ROWS} rows of {source.name} are asked.")
    return tuple(_from_example(row.examples[0]) for row in rows[: limits.GENERAL_ROWS])


def _from_example(example: Example) -> GeneralPrompt:
    """Returns a row's prompt. Its reference is looked for in the answers if it is short, such as a name or a number."""
    reference = (example.reference or "").strip().rstrip(".。")
    is_short = 0 < len(reference) <= _SHORT_REFERENCE_CHARS
    return GeneralPrompt(replace(example.as_question().request, choices=None), (reference,) if is_short else ())
