"""How answers are marked. Each kind of task is a file here."""

from collections.abc import Sequence

from llmctl.data.answer_kinds import without_thought
from llmctl.data.conversations import Answer
from llmctl.evaluate.tasks.base import Task
from llmctl.evaluate.tasks.labels import Labels
from llmctl.evaluate.tasks.numbers import Numbers
from llmctl.evaluate.tasks.structured import Structured


def make_task(name: str, references: Sequence[Answer], choices: Sequence[str] = (), has_tools: bool = False) -> Task:
    """Returns the task that --task names. Any name but "label", "json" and "number" gives free text."""
    if name == "label":
        return Labels([*(without_thought(reference.shown) for reference in references), *choices])
    if name == "json":
        return Structured(has_tools or any(reference.calls for reference in references))
    return Numbers() if name == "number" else Task()
