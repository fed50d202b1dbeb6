"""Stacks an adapter on those that were merged into its base before it was trained, as with DPO after SFT."""

from pathlib import Path

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.read import read_adapter
from llmctl.adapters.stack import NotStackable, stacked
from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError, Problem, raise_errors
from llmctl.core.reporter import Reporter
from llmctl.files.folders import as_path, looks_like_hub_id, shown
from llmctl.planning import selection
from llmctl.planning.adapter_files import AdapterFiles
from llmctl.planning.base_selection import was_trained_on
from llmctl.planning.findings import Findings


def stack_on_earlier_adapters(files: AdapterFiles, base: Base, findings: Findings, reporter: Reporter) -> Adapter:
    """Returns one LoRA that does the work of an adapter and of all those that it was trained on top of.

    The adapter is returned as it is if there were no earlier ones, or, with a problem added, if they cannot be applied.
    """
    adapter = files.adapter
    earlier = files.record.earlier
    is_stored_quantised = "quantization_config" in (base.config or {})  # Training merges nothing into such a base.
    if not earlier or not earlier.value or is_stored_quantised:
        return adapter

    listed = ", ".join(shown(as_path(path)) for path in earlier.value)
    history = f"{shown(find.run_of(adapter.path))} was trained on top of {listed} ({earlier.reason})"
    how_to_merge = (
        f"run `llmctl merge --adapter {shown(as_path(earlier.value[-1]))} -o MERGED`, and give --model MERGED."
    )
    if not was_trained_on(files, base):
        message = f"{history}, which is taken to be merged into {base.resolved} already."
        findings.add(Problem("warning", "earlier_not_applied", message, f"If it is not, {how_to_merge}"))
        return adapter
    try:
        earlier_adapters = [_read_or_raise(locate_earlier(path, adapter, reporter)) for path in earlier.value]
        joined = stacked(earlier_adapters, adapter)
    except NotStackable as cause:
        message = f"{history}, and they cannot run as one LoRA: {cause}."
        findings.add(Problem("error", "earlier_not_stackable", message, f"First {how_to_merge}"))
        return adapter
    except LlmctlError as error:
        fix = "Put it back there, or name a base that has it merged in with --model."
        findings.add(Problem("error", "earlier_missing", f"{history}. {error.message}", fix))
        return adapter
    message = f"{history}, so they run together, as one LoRA."
    if adapter.strength != 1:
        message += " The strength applies only to the last training."
    findings.add(Problem("note", "stacked", message))
    return joined


def locate_earlier(written: str, later: Adapter, reporter: Reporter) -> Path:
    """Returns where an adapter that `later` was trained on top of is now. Raises if it is gone or overwritten.

    `written` is the path or Hub id that the trainer recorded for it, perhaps on another machine.
    """
    written_path = as_path(written)
    later_run = find.run_of(later.path)
    # Runs that were copied together still lie side by side.
    if find.is_checkpoint(written_path):
        sibling = later_run.parent / written_path.parent.name / written_path.name
    else:
        sibling = later_run.parent / written_path.name

    if written_path.exists():
        path = written_path
    elif find.weights_file(sibling):
        path = sibling
    elif looks_like_hub_id(written) and "/" in written:
        path = selection.find_adapter(written, reporter)
    else:
        raise LlmctlError(f"There is no adapter at {written}.")
    if path.samefile(later.path) or path.samefile(later_run):
        raise LlmctlError("Training has since overwritten that adapter.")
    return find.locate(path).absolute()


def _read_or_raise(path: Path) -> Adapter:
    """Reads the adapter at a path, and raises if its files have an error."""
    reading = read_adapter(shown(path), path)
    raise_errors(reading.problems)
    return reading.adapter
