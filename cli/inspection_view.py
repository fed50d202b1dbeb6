"""Shows the report of `llmctl inspect-adapter` in the terminal."""

from typing import TYPE_CHECKING

from llmctl.api.inspection_lines import how_to_settle, inspection_lines
from llmctl.cli.console import out
from llmctl.cli.facts import show_facts, show_problems
from llmctl.core.facts import Setup

if TYPE_CHECKING:
    from llmctl.api.inspect_adapter import Inspection


def show_inspection(inspection: "Inspection") -> None:
    """Prints the adapter, how it would load, its problems, and whether that load would be as trained."""
    report = inspection.report
    if inspection.has_model:
        show_facts(inspection_lines(report))
    setup = Setup.from_json(report["setup"])
    if report["problems"] or setup.is_as_trained:
        show_problems(report["problems"])
    if setup.caveat and not inspection.is_broken:
        out.print(f"It would load, but {setup.caveat}.", style="bold yellow", soft_wrap=True)
        if setup.guesses and report["format"]:
            out.print(f"  {how_to_settle(report)}", soft_wrap=True)
