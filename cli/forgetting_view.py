"""Shows in the terminal whether an adapter has forgotten how to answer general prompts."""

from rich.text import Text

from llmctl.cli.console import out, safe
from llmctl.evaluate.verdict import Verdict

_EXAMPLE_CHARS = 160


def show_forgetting(verdict: Verdict) -> None:
    """Prints one line for an adapter that has not forgotten. One that has gets its worst example, and what to try."""
    forgetting = verdict.forgetting
    if not forgetting:
        return
    if forgetting.is_called_out:
        out.print()
    _print(forgetting.text, "bold yellow" if forgetting.is_called_out else "")
    worst = forgetting.worst
    if worst and forgetting.outcome != "kept":
        _print(f"  Asked: {_on_one_line(worst.prompt.text)}")
        _print(f"  base: {_on_one_line(worst.base.shown)}")
        _print(f"  {forgetting.model}: {_on_one_line(worst.adapter.shown) or '(nothing)'}")
    if verdict.forgetting_fix:
        _print(verdict.forgetting_fix)


def _print(text: str, style: str = "") -> None:
    out.print(Text(safe(text), style), soft_wrap=not out.is_terminal)


def _on_one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _EXAMPLE_CHARS else f"{line[:_EXAMPLE_CHARS]}…"
