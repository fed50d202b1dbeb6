"""Words the report on an adapter as labelled lines, for the terminal and for a notebook."""

from collections.abc import Iterator

from llmctl.core.display import Line
from llmctl.core.facts import Fact
from llmctl.core.request import Json
from llmctl.core.training import PAIR_MARK
from llmctl.core.wording import counted, size_text

_FACT_NAMES = {  # Where a fact's key is too terse to show.
    "validation": "validation rows",
    "system": "system prompt",
    "rope": "RoPE scaling",
    "earlier": "earlier adapters",
    "classifies": "that it classifies",
    "head_kind": "kind of head",
    "head_input": "the head's input",
}
_PROMPT_FACTS = ("template", "thinking", "system")  # A head that reads plain text has none of these.
_OPTIONAL_FACTS = ("validation", "sampling", "classifies")  # These are not listed when they are unknown.


def inspection_lines(report: Json) -> list[Line]:
    """Returns the lines on the adapter, its base, how they would load, and what is known of the training."""
    lines = [*_adapter_lines(report), *_base_lines(report), *_load_lines(report), *_prompt_lines(report)]
    facts = report.get("facts")
    if facts and (head := report.get("head")):
        idle = [*([] if head["input"]["is_chat"] else _PROMPT_FACTS), *([] if "label" in head["kind"] else ["labels"])]
        facts = {name: fact for name, fact in facts.items() if name not in idle}
    return [*lines, *_fact_lines(facts)]


def how_to_settle(report: Json) -> str:
    """Returns advice on how to turn the report's guesses into facts. --probe does not take a head."""
    other_way = "write the facts in llmctl.json" if report.get("head") else "test with --probe ROWS"
    return f"Give the training script, config or rows with --trained-with FILE, or {other_way}."


def _adapter_lines(report: Json) -> Iterator[Line]:
    """Yields the lines on the adapter's own files. A full model has none."""
    if not report["format"]:
        return
    yield "Adapter", report["path"], f"{report['trainer']}'s layout" if report["trainer"] else None
    yield _method_line(report)
    if strength := report["setup"].get("strength"):
        yield "Strength", f"{strength['value']:g}", "given with --strength; training had 1"
    if report["tensors"]:
        base_parameters = report["base"]["parameters"]
        size = f"{report['parameters']:,} parameters in {report['tensors']} tensors, {size_text(report['size'])}"
        yield "Size", size, f"{report['parameters'] / base_parameters:.2%} of the base" if base_parameters else None
    if targets := report["target_modules"]:
        layers = f"layers {_spans(report['layers'])}" if report["layers"] else None
        yield "Targets", targets if isinstance(targets, str) else ", ".join(targets), layers
    if report["saved_modules"]:
        yield "Saved whole", ", ".join(report["saved_modules"]), None
    yield "Training", _progress_text(report["training"]), None


def _method_line(report: Json) -> Line:
    parts = [report["method"]] if report["method"] else []
    for name in ("rank", "alpha", "scale"):
        if isinstance(report[name], int | float):
            parts.append(f"{name} {report[name]:g}")
    has_other_ranks = report["ranks"] not in ([], [report["rank"]])
    return "Method", ", ".join(parts), f"ranks by module: {_spans(report['ranks'])}" if has_other_ranks else None


def _progress_text(training: Json) -> str:
    """Says how far the training got, as in "finished, step 60 of 60, epoch 3, loss 0.41, 2 checkpoints"."""
    parts = ["finished" if training["finished"] else "unfinished"]
    if training["step"] is not None:
        of_steps = f" of {training['max_steps']}" if training["max_steps"] else ""
        parts.append(f"step {training['step']}{of_steps}")
    parts += [f"{name} {training[name]:.4g}" for name in ("epoch", "loss") if training[name] is not None]
    if training["checkpoints"]:
        parts.append(counted(len(training["checkpoints"]), "checkpoint"))
    if training["best_checkpoint"]:
        parts.append(f"the best is {training['best_checkpoint']}")
    return ", ".join(parts)


def _base_lines(report: Json) -> Iterator[Line]:
    base = report["base"]
    yield "Base", base["resolved"], report["reasons"]["base"]
    if base["recorded"] and base["recorded"] != base["resolved"]:
        yield "  recorded as", base["recorded"], None
    if base["path"] and base["path"] != base["resolved"]:
        yield "  found at", base["path"], None
    if count := base["parameters"]:
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
        remark = "not counting its tower" if report.get("has_tower") else None
        yield "  model", f"{base['model_type']}, about {size} parameters", remark


def _load_lines(report: Json) -> Iterator[Line]:
    """Yields the lines on how the model would run: its precision, place, memory, context and sampling."""
    reasons = report["reasons"]
    for label in ("Quant", "Dtype", "Device", "Runner"):
        yield label, report[label.lower()], reasons.get(label.lower())
    if report["memory"]:
        sizes = ", ".join(f"{name} {size_text(size)}" for name, size in report["memory"].items())
        chat = "a short text" if report.get("head") else "a short chat"
        if report.get("has_tower"):
            chat += ", with the vision tower"
        yield "Memory", sizes, f"estimates, for {chat}"
    else:
        yield "Memory", None, None
    yield "Context", f"{report['context']:,} tokens" if report["context"] else None, reasons["context"]
    if report.get("head"):
        return
    yield "Sampling", ", ".join(f"{name} {value}" for name, value in report["sampling"].items()), reasons["sampling"]


def _prompt_lines(report: Json) -> Iterator[Line]:
    """Yields the lines on how a prompt is made, ending with a sample in which each newline is shown."""
    reasons = report["reasons"]
    yield "Tokenizer", reasons["tokenizer"], None
    if head := report.get("head"):
        yield from _head_lines(head, report["setup"])
        if not head["input"]["is_chat"]:
            return
    yield "Template", report["template"], reasons["template"]
    if report["system"] is not None:
        yield "System", report["system"] or "(empty)", reasons["system"]
    if images := report.get("images"):
        yield "Images", reasons["images"], None
        if count := images["tower_tensors"]:
            yield "  tower", f"has {count} of the adapter's tensors", None
    elif report.get("has_tower"):
        yield "Images", "not read", reasons["images"]
    if not head:
        yield "Stops", reasons["stops"], None
    if report["sample_prompt"]:
        yield "Sample", report["sample_prompt"].replace("\n", "\\n\n").removesuffix("\n"), None


def _head_lines(head: Json, setup: Json) -> Iterator[Line]:
    """Yields the lines on what a head gives, and on the text that it reads."""
    yield "Head", setup["head"]["value"], Fact(**setup["head"]).reason
    if "label" in head["kind"]:
        yield "Labels", ", ".join(head["labels"]), None
    text = head["input"]
    if not text["is_chat"]:
        columns = text["prompt_field"] or (f"TEXT{PAIR_MARK}TEXT" if text["is_pair"] else "TEXT")
        plain = f"{text['before']}{columns}{text['after']}".replace("\n", "\\n")
        plain += ", and EOS" if text["adds_eos"] else ""
        plain += f", cut to {text['max_tokens']:,} tokens" if text["cuts"] and text["max_tokens"] else ""
        yield "Input", plain, Fact(**setup["template"]).reason


def _fact_lines(facts: Json | None) -> Iterator[Line]:
    """Yields the training's rows and RoPE scaling, and then a line for each status that some of its facts have."""
    if not facts:
        return
    if row_files := facts["rows"]["value"]:
        yield "Rows", ", ".join(file["path"] or f"{file['name']} (not found)" for file in row_files), None
    if rope := facts["rope"]["value"]:
        yield "RoPE", ", ".join(f"{name} {value}" for name, value in rope["parameters"].items()), "as trained"
    for status in ("verified", "recorded", "given", "guessed", "unknown"):
        if listing := _facts_with_status(facts, status):
            yield status.title(), listing, None


def _facts_with_status(facts: Json, status: str) -> str:
    """Names the facts that have a status, on one line for each source that they come from."""
    names_by_source: dict[str, list[str]] = {}
    for name, fact in facts.items():
        if fact["status"] != status or (status == "unknown" and name in _OPTIONAL_FACTS):
            continue
        kept = ", kept in llmctl.json" if fact["saved"] else ""
        source = f" ({fact['source']}{kept})" if fact["source"] else ""
        names_by_source.setdefault(source, []).append(_FACT_NAMES.get(name, name))
    return "\n".join(", ".join(names) + source for source, names in names_by_source.items())


def _spans(numbers: list[int]) -> str:
    """Writes sorted numbers with their runs joined, as in "0-3, 8"."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
