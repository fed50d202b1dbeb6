"""`llmctl cache`: the packed weights that make later loads quick, and the answers that compare has computed."""

from datetime import datetime
from typing import Annotated

import typer
from rich.table import Table

from llmctl.api.cache import clear_cache
from llmctl.cli.console import amount, err, out, print_json
from llmctl.evaluate import answer_cache
from llmctl.runners.fast.cpu.weight_cache import SIZE_VARIABLE, CachedWeights, list_packed, size_limit
from llmctl.settings import cache_folder

cache = typer.Typer(
    help="List or clear the packed weights and compare's answers.\n\n"
    f"They are rebuilt when needed. LLMCTL_CACHE moves them, and {SIZE_VARIABLE} sets how much is kept."
)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@cache.callback(invoke_without_command=True)
def list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        show(as_json)


@cache.command("list")
def show(as_json: AsJson = False) -> None:
    """List the packed weights, newest first, and the size of compare's answers."""
    items = list_packed()
    if as_json:
        print_json([_to_json(item) for item in items])
        return
    if items:
        table = Table("Base", "Quant", "Size", "Last used", box=None)
        table.columns[0].overflow = "fold"
        for item in items:
            used = _local_time(item.used)[:16]  # To the minute.
            experts = "" if item.expert_quant == "none" else f", {item.expert_quant} experts"
            table.add_row(item.base or "(incomplete)", (item.quant or "") + experts, amount(item.size, "B"), used)
        out.print(table)
    err.print(f"{_total_size(items)} of packed weights in {cache_folder()}", soft_wrap=True)
    rule = "the least recently used are dropped, unless they are in use"
    err.print(f"Beyond {amount(size_limit(), 'B')}, {rule}. {SIZE_VARIABLE} changes that size.", soft_wrap=True)
    answers = f"{amount(answer_cache.size_on_disk(), 'B')} of prompts and answers that compare has cached"
    limit = f"at most {amount(answer_cache.size_limit(), 'B')}; {answer_cache.SIZE_VARIABLE} changes that size"
    err.print(f"{answers} ({limit}).", soft_wrap=True)


@cache.command()
def clear(base: Annotated[str | None, typer.Argument(help="Only bases whose name contains this.")] = None) -> None:
    """Remove packed weights, and with no base, self-checks, found facts and answers. Your own files are not touched."""
    answers_before = answer_cache.size_on_disk()
    freed = sum(item.size for item in clear_cache(base))
    freed += answers_before - answer_cache.size_on_disk()
    err.print(f"Freed {amount(freed, 'B')}.")


def _to_json(item: CachedWeights) -> dict[str, object]:
    times = {"built": _local_time(item.built), "used": _local_time(item.used)}
    experts = {} if item.expert_quant == "none" else {"expert_quant": item.expert_quant}
    return {"base": item.base, "quant": item.quant, **experts, "bytes": item.size, **times, "path": str(item.path)}


def _local_time(timestamp: float) -> str:
    """Formats a timestamp as in "2026-03-01 14:05:09+01:00"."""
    return datetime.fromtimestamp(timestamp).astimezone().isoformat(" ", "seconds")


def _total_size(items: list[CachedWeights]) -> str:
    return amount(sum(item.size for item in items), "B")
