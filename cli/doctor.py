"""`llmctl doctor`: this machine, and what is wrong with it."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from llmctl.cli.console import ConsoleReporter, amount, print_json
from llmctl.cli.facts import Line, show_facts, show_problems

Report = dict[str, Any]


def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Show what a bug report needs, and check each NVIDIA card.

    Needs no model or network, and prints no key or token. Exits with 1 if something is broken.
    """
    from llmctl.api.doctor import examine

    report = examine(ConsoleReporter())
    if as_json:
        print_json(report)
    else:
        show_facts([*_machine_lines(report), *_software_lines(report)])
        show_problems(report["problems"])
    if any(problem["severity"] == "error" for problem in report["problems"]):
        raise typer.Exit(1)


def _machine_lines(report: Report) -> Iterator[Line]:
    cpu = report["cpu"]
    memory = report["memory"]
    yield "System", report["system"], None
    yield "CPU", f"{cpu['name']}, {cpu['threads']} threads, {cpu['kernels'] or 'no'} kernels", None
    yield "Memory", f"{amount(memory['available'], 'B')} available of {amount(memory['total'], 'B')}", None
    if not report["gpus"]:
        yield "Cards", "none of NVIDIA's is visible", None
    for card in report["gpus"]:
        yield from _card_lines(card)


def _card_lines(card: Report) -> Iterator[Line]:
    free = f"{amount(card['free_memory'], 'B')} free of {amount(card['total_memory'], 'B')}"
    yield f"cuda:{card['index']}", f"{card['name']}, {free}, compute capability {card['capability']}", None
    yield "  driver", f"{card['driver']}, for CUDA up to {card['driver_cuda']}", None
    if check := card["self_check"]:
        yield "  self-check", f"two layers of a 3B model in NF4 and {check['dtype']}, with a LoRA", None
        for backend, result in check["results"].items():
            finding = result["fault"] or f"right to {result['error']:.1%}"
            yield f"  {backend}", finding, "the best" if backend == check["best"] else None


def _software_lines(report: Report) -> Iterator[Line]:
    cache = report["cache"]
    yield "torch", _torch_text(report["torch"]), None
    yield "Versions", ", ".join(f"{name} {version or 'absent'}" for name, version in report["versions"].items()), None
    yield "Cache", cache["path"], f"{amount(cache['bytes'], 'B')} used, {amount(cache['free'], 'B')} free"
    yield "Hub", _hub_text(report["hub"]), None
    yield "  kept in", report["hub"]["cache"], None


def _torch_text(torch: Report | None) -> str:
    if not torch:
        return "broken"
    if torch["cuda"]:
        return f"built for CUDA {torch['cuda']}"
    return f"built for ROCm {torch['hip']}" if torch["hip"] else "built without CUDA"


def _hub_text(hub: Report) -> str:
    parts = [{"huggingface": "Hugging Face", "modelscope": "ModelScope"}[hub["name"]]]
    if hub["mirror"]:
        parts.append(f"through {hub['mirror']}")
    if hub["offline"]:
        parts.append("offline")
    return ", ".join(parts)
