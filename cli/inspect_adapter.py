"""`llmctl inspect-adapter`: the plan for an adapter, and what is wrong with it."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llmctl.cli.console import ConsoleReporter, print_json
from llmctl.cli.inspection_view import show_inspection
from llmctl.cli.options import with_settings
from llmctl.cli.row_options import Encoding, PromptField, ReferenceField
from llmctl.settings import SSH
from llmctl.settings.intent import LoadSettings

if TYPE_CHECKING:
    from llmctl.api.inspect_adapter import Inspection


@with_settings(remote=(SSH,))
def inspect_adapter(
    settings: LoadSettings,
    path: Annotated[
        str | None, typer.Argument(metavar="PATH", help="A run folder, checkpoint or id.", show_default=False)
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    probe_file: Annotated[
        Path | None,
        typer.Option("--probe", metavar="FILE", help="Find the prompt and precision that fit these training rows."),
    ] = None,
    prompt_field: PromptField = None,
    reference_field: ReferenceField = None,
    encoding: Encoding = None,
    save: Annotated[
        bool, typer.Option("--save", help="Keep how it was trained in the adapter's folder, as llmctl.json.")
    ] = False,
) -> None:
    """Show how an adapter would load, and what is wrong with it.

    Loads none of the base's weights, but for --probe. Exits with 1 if the adapter would not load.

    \b
      llmctl inspect-adapter out/my-lora
      llmctl inspect-adapter out/my-lora --model Qwen/Qwen3-0.6B --json
      llmctl inspect-adapter out/my-lora --probe train.jsonl
      llmctl inspect-adapter out/my-lora --trained-with train.py --save
    """
    from llmctl.api import inspect_adapter as api

    inspect = partial(
        api.inspect_adapter,
        path,
        probe=probe_file,
        prompt_field=prompt_field,
        reference_field=reference_field,
        encoding=encoding,
        save=save,
        settings=settings,
        reporter=ConsoleReporter(),
    )
    if as_json:
        stages: list[Inspection] = []
        try:
            inspection = inspect(on_stage=stages.append)
            stages.append(inspection)
        finally:
            if stages:  # If the probe or the save fails, what was known by then is still printed.
                print_json(stages[-1].to_json())
    else:
        inspection = inspect(on_stage=_show_stage)
    if inspection.is_broken:
        raise typer.Exit(1)


def _show_stage(inspection: "Inspection") -> None:
    """Prints the newest part of an inspection: the probe's findings if it has run, and otherwise the report."""
    if inspection.probe:
        from llmctl.cli.probe_view import show_probe

        show_probe(inspection.probe, inspection.report)
    else:
        show_inspection(inspection)
