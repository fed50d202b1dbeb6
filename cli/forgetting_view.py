"""Shows in the terminal whether an adapter has forgotten how to answer general prompts."""

from llmctl.cli.console import out, print_line
from llmctl.core.wording import on_one_line
from llmctl.evaluate.verdict import Verdict

_EXAMPLE_CHARS = 160


def show_forgetting(verdict: Verdict) -> None:
    """Prints one line for an adapter that has not forgotten. One that has gets its worst example, and what to try."""
    forgetting = verdict.forgetting
    if not forgetting:
        return
    if forgetting.is_called_out:
        out.print()
    print_line(forgetting.text, "bold yellow" if forgetting.is_called_out else None)
    worst = forgetting.worst
    if worst and forgetting.outcome != "kept":
        print_line(f"  Asked: {on_one_line(worst.prompt.text, _EXAMPLE_CHARS)}")
        print_line(f"  base: {on_one_line(worst.base.shown, _EXAMPLE_CHARS)}")
        print_line(f"  {forgetting.model}: {on_one_line(worst.adapter.shown, _EXAMPLE_CHARS) or '(nothing)'}")
    if verdict.forgetting_fix:
        print_line(verdict.forgetting_fix)
