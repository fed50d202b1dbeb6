"""Builds a model's Go template, checks it against llmctl's own prompts, and offers tools if Ollama can parse calls."""

from dataclasses import dataclass

from llmctl.export.gguf.go import writing
from llmctl.export.gguf.go.discovery import USUAL, FormatInspector, Mode, chat_of
from llmctl.export.gguf.go.parts import LAST, Gaps, Layout
from llmctl.export.prompt import QUESTION, ExportPrompting
from llmctl.prompts.answers.calls import qwen_xml, taught_by
from llmctl.prompts.answers.reasoning import THINK, opens_reasoning

# Chats in which the result is compared with llmctl's own prompt, and what to call each.
_CHECK_CHATS = {
    "a single question": "user",
    "a system message": "system user",
    "several turns": "user answer user answer user answer user",
    "a system message in several turns": "system user answer user answer user",
}
_CALL_CHECK_CHATS = ("user call", "system user answer+call+call", "user answer user call answer user call call")
_WITH_TOOLS = Mode(has_tools=True)


@dataclass(frozen=True)
class GoTemplate:
    """A template for Ollama, with its settings in the Modelfile and its known shortcomings."""

    source: str
    parser: str | None  # Ollama's name for a parser of answers, where calls are not JSON.
    offers_tools: bool
    wrong_for: list[str]  # The plain chats for which it does not write llmctl's prompt.
    notes: list[str]  # All that it cannot do.
    renderer: str | None = None  # Ollama's name for code of its own, which writes the prompts in the template's place.


@dataclass(frozen=True)
class _CallParsing:
    """How Ollama finds the calls in an answer."""

    tag: str = ""
    parser: str | None = None


def go_template(prompting: ExportPrompting, added_start: str) -> GoTemplate:
    """Returns the template of a model. `added_start` is what Ollama puts before every prompt by itself."""
    inspector = FormatInspector(prompting, added_start)
    layout = inspector.plain_layout()
    parsing = None
    if with_tools := inspector.with_tools(layout):
        parsing = _call_parsing(prompting, inspector, with_tools)
        if parsing:
            layout = with_tools
    tool_states = (False, True) if layout.tools else (False,)
    thinking_off_states = (False, True) if prompting.thinks else (False,)
    modes = [Mode(has_tools, is_off) for has_tools in tool_states for is_off in thinking_off_states]
    gaps = {mode: inspector.gaps(layout, mode) for mode in modes}
    has_thinking_tags = prompting.thinks is not False and THINK.closer in (prompting.spec.template or "")
    source = writing.write(layout, gaps, call_tag=parsing.tag if parsing else "", has_thinking_tags=has_thinking_tags)
    usual = gaps[USUAL]
    wrong_for = [
        name for name, chat in _CHECK_CHATS.items() if not inspector.is_right(layout, usual, chat_of(chat), USUAL)
    ]
    notes = _shortcomings(prompting, inspector, layout, usual, wrong_for)
    return GoTemplate(source, parsing.parser if parsing else None, bool(layout.tools), wrong_for, notes)


def gemma4_template(prompting: ExportPrompting) -> GoTemplate:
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


def _call_parsing(prompting: ExportPrompting, inspector: FormatInspector, layout: Layout) -> _CallParsing | None:
    """Returns how Ollama can parse the model's calls. Returns None if it cannot, or if prompts with tools are wrong."""
    assert layout.tools
    gaps = inspector.gaps(layout, _WITH_TOOLS)
    if not all(
        inspector.is_right(layout, gaps, chat_of(chat), _WITH_TOOLS)
        for chat in (*_CHECK_CHATS.values(), *_CALL_CHECK_CHATS)
    ):
        return None
    form = taught_by(prompting.spec.template or "")
    if form is qwen_xml.FORMAT:
        # The "qwen3.5" parser takes the start of every answer for a thought, unless thinking is turned off.
        starts_thinking = prompting.thinks or opens_reasoning(prompting.text(QUESTION))
        return _CallParsing(form.opener, "qwen3.5" if starts_thinking else "qwen3-coder")
    if layout.tools.arguments != "json":
        return None
    before_call = gaps.get((LAST + "user", LAST + layout.tools.call_fields[0]), "")
    if form.opener in before_call:
        return _CallParsing(form.opener)
    return _CallParsing() if before_call.endswith('{"name": "') else None


def _shortcomings(
    prompting: ExportPrompting, inspector: FormatInspector, layout: Layout, gaps: Gaps, wrong_for: list[str]
) -> list[str]:
    """Returns what the template cannot do, each as the end of a sentence that starts "It cannot"."""
    notes = []
    padded = [message | {"content": f" {message['content']} "} for message in chat_of("user answer user")]
    if wrong_for:
        notes.append(f"write llmctl's prompt for {' or '.join(wrong_for)}")
    elif not inspector.is_right(layout, gaps, padded, USUAL):
        notes.append("trim the spaces around a message")
    if "strftime_now" in (prompting.spec.template or ""):
        notes.append("keep the date current")
    if not layout.tools and inspector.text(QUESTION, _WITH_TOOLS):
        notes.append("offer tools, for which Ollama 0.30 and later use the file's Jinja template")
    return notes
