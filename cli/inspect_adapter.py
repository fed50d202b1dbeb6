"""`llmctl inspect-adapter`: the plan for an adapter, and what is wrong with it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from llmctl.cli.batch_common import Encoding
from llmctl.cli.console import ConsoleReporter, amount, note, out, print_json
from llmctl.cli.facts import Line, show_facts, show_problems
from llmctl.cli.options import with_settings
from llmctl.core.errors import UsageError
from llmctl.core.facts import Setup
from llmctl.core.wording import counted
from llmctl.settings import SSH
from llmctl.settings.chain import with_adapters
from llmctl.settings.intent import LoadSettings

Report = dict[str, Any]

_SETTLING = "Give the training script, config or rows with --trained-with FILE, or test with --probe ROWS."
_PROBE_FIELDS = ("probe", "probe_advice", "probe_log")
_FACT_WORDS = {
    "validation": "validation rows",
    "system": "system prompt",
    "rope": "RoPE scaling",
    "earlier": "earlier adapters",
}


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
    from llmctl.api.machine import machine_for

    settings = _for_path(settings, path)
    with machine_for(settings, ConsoleReporter()) as machine:
        report: Report = machine.inspect(settings) | (dict.fromkeys(_PROBE_FIELDS) if probe_file else {})
        report |= {"saved": None} if save else {}
        is_broken = any(problem["severity"] == "error" for problem in report["problems"])
        is_named = (settings.adapters or settings.model) and not settings.intent.origin
        if not is_named and (report["format"] or report["base"]["resolved"]):
            note(report["reasons"]["model"])
        if not as_json:
            show_report(report)
        try:
            probed = {}
            if probe_file and not is_broken:
                from llmctl.cli.probe import findings, run_probe

                report |= run_probe(machine, settings, probe_file, encoding, report, show=not as_json)
                probed = findings(report["probe_advice"])
            if save and is_broken:
                note("Nothing was saved, since the adapter would not load.")
            elif save:
                report["saved"] = machine.save(settings, probed)
                note(f"Saved how it was trained in {report['saved']}.")
                if probe_file and any(map(report["probe_advice"].get, ("doubt", "too_close"))):
                    note("What the probe left in doubt was not saved.")
        finally:
            if as_json:
                print_json(report)
    if is_broken:
        raise typer.Exit(1)


def _for_path(settings: LoadSettings, path: str | None) -> LoadSettings:
    if path is None:
        return settings
    if settings.adapters and not settings.intent.origin:
        raise UsageError("Give the adapter as PATH or as --adapter, not both.")
    return with_adapters(settings, (path,))


def show_report(report: Report) -> None:
    if report["format"] or report["base"]["resolved"]:
        show_facts([*_adapter_lines(report), *_load_lines(report), *_fact_lines(report.get("facts"))])
    is_broken = any(problem["severity"] == "error" for problem in report["problems"])
    setup = Setup.from_json(report["setup"])
    if report["problems"] or setup.is_as_trained:
        show_problems(report["problems"])
    if setup.caveat and not is_broken:
        out.print(f"It would load, but {setup.caveat}.", style="bold yellow", soft_wrap=True)
        if setup.guesses and report["format"]:
            out.print(f"  {_SETTLING}", soft_wrap=True)


def _adapter_lines(report: Report) -> Iterator[Line]:
    if not report["format"]:
        return
    yield "Adapter", report["path"], report["trainer"] and f"{report['trainer']}'s layout"
    numbers = [
        f"{name} {report[name]:g}" for name in ("rank", "alpha", "scale") if isinstance(report[name], int | float)
    ]
    others = report["ranks"] not in ([], [report["rank"]]) and f"ranks by module: {_spans(report['ranks'])}"
    yield "Method", ", ".join(filter(None, [report["method"], *numbers])), others or None
    if report["tensors"]:
        total = report["base"]["parameters"]
        size = f"{report['parameters']:,} parameters in {report['tensors']} tensors, {amount(report['size'], 'B')}"
        yield "Size", size, total and f"{report['parameters'] / total:.2%} of the base"
    if targets := report["target_modules"]:
        layers = f"layers {_spans(report['layers'])}" if report["layers"] else None
        yield "Targets", targets if isinstance(targets, str) else ", ".join(targets), layers
    if report["saved_modules"]:
        yield "Saved whole", ", ".join(report["saved_modules"]), None
    yield "Training", _progress(report["training"]), None


def _progress(training: Report) -> str:
    parts = ["finished" if training["finished"] else "unfinished"]
    if training["step"] is not None:
        parts.append(f"step {training['step']}" + (f" of {training['max_steps']}" if training["max_steps"] else ""))
    parts += [f"{name} {training[name]:.4g}" for name in ("epoch", "loss") if training[name] is not None]
    if count := len(training["checkpoints"]):
        parts.append(counted(count, "checkpoint"))
    if training["best_checkpoint"]:
        parts.append(f"the best is {training['best_checkpoint']}")
    return ", ".join(parts)


def _load_lines(report: Report) -> Iterator[Line]:
    base, reasons = report["base"], report["reasons"]
    yield "Base", base["resolved"], reasons["base"]
    if base["recorded"] and base["recorded"] != base["resolved"]:
        yield "  recorded as", base["recorded"], None
    if base["path"] and base["path"] != base["resolved"]:
        yield "  found at", base["path"], None
    if base["parameters"]:
        count = base["parameters"]
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
        yield (
            "  model",
            f"{base['model_type']}, about {size} parameters",
            report.get("has_tower") and "not counting its tower",
        )
    for label in ("Quant", "Dtype", "Device", "Runner"):
        yield label, report[label.lower()], reasons.get(label.lower())
    memory = ", ".join(f"{name} {amount(size, 'B')}" for name, size in (report["memory"] or {}).items())
    yield "Memory", memory, memory and f"estimates, for a short chat{' of text' * bool(report.get('has_tower'))}"
    yield "Context", report["context"] and f"{report['context']:,} tokens", reasons["context"]
    yield "Sampling", ", ".join(f"{name} {value}" for name, value in report["sampling"].items()), reasons["sampling"]
    yield "Tokenizer", reasons["tokenizer"], None
    yield "Template", report["template"], reasons["template"]
    if report["system"] is not None:
        yield "System", report["system"] or "(empty)", reasons["system"]
    if images := report.get("images"):
        yield "Images", reasons["images"], None
        yield "  run by", f"transformers, in {images['dtype']}", _image_use(images)
    elif report.get("has_tower"):
        yield "Images", "not read", reasons["images"]
    yield "Stops", reasons["stops"], None
    if report["sample_prompt"]:
        yield "Sample", report["sample_prompt"].replace("\n", "\\n\n").removesuffix("\n"), None


def _image_use(images: Report) -> str:
    tower = f"with the adapter's {images['tower_tensors']} tensors on the tower" if images["tower_tensors"] else ""
    copy = "beside text, a second copy that loads with the first image" if images["second_copy"] else ""
    return "; ".join(filter(None, [tower, copy]))


def _fact_lines(facts: Report | None) -> Iterator[Line]:
    """A line for each standing that facts of training have, with the facts by where they are from."""
    if not facts:
        return
    if rows := facts["rows"]["value"]:
        yield "Rows", ", ".join(each["path"] or f"{each['name']} (not found)" for each in rows), None
    if rope := facts["rope"]["value"]:
        yield "RoPE", ", ".join(f"{name} {value}" for name, value in rope["parameters"].items()), "as trained"
    for status in ("verified", "recorded", "given", "guessed", "unknown"):
        by_source: dict[str, list[str]] = {}
        for name, fact in facts.items():
            if fact["status"] == status and not (status == "unknown" and name in ("validation", "sampling")):
                source = f" ({fact['source']}{', kept in llmctl.json' * fact['saved']})" if fact["source"] else ""
                by_source.setdefault(source, []).append(_FACT_WORDS.get(name, name))
        if by_source:
            yield status.title(), "\n".join(", ".join(names) + source for source, names in by_source.items()), None


def _spans(numbers: list[int]) -> str:
    """As in "0-3, 8"."""
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
