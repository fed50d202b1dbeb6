"""A model's Go template: learnt, held to llmctl's own prompts, and given the tools that Ollama can parse."""

from dataclasses import dataclass

from llmctl.export.gguf.go import writing
from llmctl.export.gguf.go.learning import USUAL, Learner, Mode, chat_of
from llmctl.export.gguf.go.parts import LAST, Gaps, Layout
from llmctl.export.prompt import QUESTION, Prompting
from llmctl.prompts.answers.calls import qwen_xml, taught_by
from llmctl.prompts.answers.reasoning import THINK, opens_reasoning

# Chats in which the result is held to llmctl's own prompt, and what to call each.
_TRIALS = {
    "a single question": "user",
    "a system message": "system user",
    "several turns": "user answer user answer user answer user",
    "a system message in several turns": "system user answer user answer user",
}
_CALL_TRIALS = ("user call", "system user answer+call+call", "user answer user call answer user call call")
_WITH_TOOLS = Mode(has_tools=True)


@dataclass(frozen=True)
class GoTemplate:
    source: str
    parser: str | None  # Ollama's name for a parser of answers, where calls are not JSON.
    offers_tools: bool
    wrong_for: list[str]  # The plain chats for which it does not write llmctl's prompt.
    notes: list[str]  # All that it cannot do.
    renderer: str | None = None  # Ollama's name for code of its own, which writes the prompts in the template's place.


@dataclass(frozen=True)
class _CallReading:
    """How Ollama finds the calls in an answer."""

    tag: str = ""
    parser: str | None = None


def go_template(prompting: Prompting, added_start: str) -> GoTemplate:
    """Returns the template of a model. `added_start` is what Ollama puts before every prompt by itself."""
    learner = Learner(prompting, added_start)
    layout = learner.plain_layout()
    reading = None
    if with_tools := learner.with_tools(layout):
        reading = _call_reading(prompting, learner, with_tools)
        layout = with_tools if reading else layout
    modes = [
        Mode(has_tools, is_thinking_off)
        for has_tools in ((False, True) if layout.tools else (False,))
        for is_thinking_off in ((False, True) if prompting.thinks else (False,))
    ]
    gaps = {mode: learner.gaps(layout, mode) for mode in modes}
    has_thinking_tags = prompting.thinks is not False and THINK.closer in (prompting.spec.template or "")
    source = writing.write(layout, gaps, call_tag=reading.tag if reading else "", has_thinking_tags=has_thinking_tags)
    usual = gaps[USUAL]
    wrong_for = [name for name, chat in _TRIALS.items() if not learner.is_right(layout, usual, chat_of(chat), USUAL)]
    notes = _notes(prompting, learner, layout, usual, wrong_for)
    return GoTemplate(source, reading.parser if reading else None, bool(layout.tools), wrong_for, notes)


def gemma4_template(prompting: Prompting) -> GoTemplate:
    """Chooses among Ollama's own renderers, since it reads no template for Gemma 4.

    Left to itself, it turns thinking on, and takes the model's size from its name.
    """
    thinks = "<|think|>" in prompting.text(QUESTION)
    has_empty_thought = prompting.text(QUESTION, thinking=False).endswith("<channel|>")
    return GoTemplate(
        source="{{ .Prompt }}",
        parser="gemma4" if thinks else "gemma4-no-thinking",
        offers_tools=False,
        wrong_for=[],
        notes=[],
        renderer="gemma4-large" if has_empty_thought else "gemma4-small",
    )


def _call_reading(prompting: Prompting, learner: Learner, layout: Layout) -> _CallReading | None:
    """Returns None unless the template writes llmctl's prompts with tools, and Ollama can parse the model's calls."""
    assert layout.tools
    gaps = learner.gaps(layout, _WITH_TOOLS)
    if not all(
        learner.is_right(layout, gaps, chat_of(chat), _WITH_TOOLS) for chat in (*_TRIALS.values(), *_CALL_TRIALS)
    ):
        return None
    form = taught_by(prompting.spec.template or "")
    if form is qwen_xml.FORMAT:
        # The first takes the start of every answer for a thought, unless the request turns thinking off.
        starts_thinking = prompting.thinks or opens_reasoning(prompting.text(QUESTION))
        return _CallReading(form.opener, "qwen3.5" if starts_thinking else "qwen3-coder")
    if layout.tools.arguments != "json":
        return None
    before_call = gaps.get((LAST + "user", LAST + layout.tools.call_fields[0]), "")
    if form.opener in before_call:
        return _CallReading(form.opener)
    return _CallReading() if before_call.endswith('{"name": "') else None


def _notes(prompting: Prompting, learner: Learner, layout: Layout, gaps: Gaps, wrong_for: list[str]) -> list[str]:
    notes = []
    padded = [message | {"content": f" {message['content']} "} for message in chat_of("user answer user")]
    if wrong_for:
        notes.append(f"write llmctl's prompt for {' or '.join(wrong_for)}")
    elif not learner.is_right(layout, gaps, padded, USUAL):
        notes.append("trim the spaces around a message")
    if "strftime_now" in (prompting.spec.template or ""):
        notes.append("keep the date current")
    if not layout.tools and learner.text(QUESTION, _WITH_TOOLS):
        notes.append("offer tools, for which Ollama 0.30 and later use the file's Jinja template")
    return notes
