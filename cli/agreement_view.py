"""Shows how a deployed copy's answers differ from the local model's."""

from llmctl.cli.console import out, print_line
from llmctl.core.sequences import shared_length
from llmctl.data.pictures import shown_text
from llmctl.evaluate.agreement import Agreement
from llmctl.evaluate.compare import Case, Comparison

_CHANGES_SHOWN = 3
_EXCERPT_CHARS = 70
_CHARS_BEFORE_DIFFERENCE = 20


def show_agreements(comparison: Comparison) -> None:
    """Prints for each deployed copy whether it is the same, its first changed answers, and the likely cause."""
    for agreement in comparison.agreements.values():
        out.print()
        print_line(agreement.headline, "bold yellow" if agreement.diagnosis else "bold")
        changed = comparison.changed_cases(agreement)
        for case in changed[:_CHANGES_SHOWN]:
            _show_change(case, agreement)
        if len(changed) > _CHANGES_SHOWN:
            print_line(f"  --rows or --report gives all {len(changed):,}.", "dim")
        if agreement.diagnosis:
            print_line(f"{agreement.diagnosis.explanation} {agreement.diagnosis.fix}")


def _show_change(case: Case, agreement: Agreement) -> None:
    request = case.example.request
    prompt = shown_text(request.messages[-1].get("content")) if request.messages else str(request.prompt)
    print_line(f"  Line {case.line}: {_excerpt(prompt, 0)}", "dim")
    models = (agreement.compared_with, agreement.model)
    texts = [case.answers[model].text.strip() for model in models]
    shared_chars = shared_length(*texts)
    is_difference_in_view = shared_chars < _EXCERPT_CHARS - _CHARS_BEFORE_DIFFERENCE
    start = 0 if is_difference_in_view else shared_chars - _CHARS_BEFORE_DIFFERENCE
    width = max(map(len, models))
    for model, text in zip(models, texts, strict=True):
        print_line(f"    {model:<{width}}  {_excerpt(text, start) or '(nothing)'}")


def _excerpt(text: str, start: int) -> str:
    """Returns a line's worth of a text from `start` on, with an ellipsis at each end that is cut."""
    end = start + _EXCERPT_CHARS
    before = "…" if start else ""
    after = "…" if end < len(text) else ""
    return before + text[start:end].replace("\n", "\\n") + after
