"""Chooses a model's sampling defaults and the context length, and checks the number of threads."""

import os
from pathlib import Path

from llmctl.bases.base import Base
from llmctl.bases.config import has_plain_rope, longest_context
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, Problem, UsageError
from llmctl.core.facts import SAVED_RECORD
from llmctl.core.request import Sampling
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import read_json
from llmctl.planning.findings import Findings
from llmctl.settings import Settings

OURS = Sampling(temperature=0.7, top_p=0.9, max_tokens=1024)  # llmctl's defaults, for what no other source sets.
# The keys of generation_config.json that are read, each with its field of Sampling.
_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
_FROM_FILE = "from generation_config.json"


def choose_sampling(
    settings: Settings,
    record: TrainingRecord,
    adapter_folder: Path | None,
    base_folder: Path | None,
    findings: Findings,
) -> Sampling:
    """Returns a model's default sampling, and notes where each part of it is from.

    Each setting comes from the first of these that has it: the options; what was saved for the adapter; the adapter's
    own generation_config.json; greedy, if its training answers have one right form; the base's file; llmctl's defaults.
    """
    from_adapter = _read_generation_config(adapter_folder, findings)
    from_base = _read_generation_config(base_folder, findings)
    if from_adapter == from_base:  # Trainers copy the base's file, which then says nothing of the adapter.
        from_adapter = None

    sources = [(settings.sampling, "as set")]
    if record.sampling and record.sampling.saved:
        sources.append((record.sampling.value, f"kept in {SAVED_RECORD}"))
    if from_adapter is not None:
        sources.append((from_adapter, _FROM_FILE))
    if record.sampling and not record.sampling.saved:
        origin = f"since the answers in {record.sampling.source} are labels, numbers or JSON"
        sources.append((record.sampling.value, origin))
    if from_base is not None and from_adapter is None:  # An adapter's own file replaces the base's whole.
        sources.append((from_base, _FROM_FILE))

    chosen = Sampling()
    clauses = []
    for sampling, origin in sources:
        if newly_set := [name for name in sampling.given() if name not in chosen.given()]:
            clauses.append(f"{', '.join(newly_set)} {origin}")
        chosen = chosen.over(sampling)
    findings.explain("sampling", "; ".join([*clauses, "the rest by default"]) if clauses else "llmctl's defaults")
    return chosen.over(OURS)


def _read_generation_config(folder: Path | None, findings: Findings) -> Sampling | None:
    """Returns the sampling in a folder's generation_config.json, or None if there is no such file.

    A file that is damaged, or has a value out of range, sets nothing and adds a warning.
    """
    file = folder / "generation_config.json" if folder else None
    if not file or not file.is_file():
        return None
    try:
        values = read_json(file)
        if values.get("do_sample") is False:
            values["temperature"] = 0
        return Sampling(**{field: values.get(key) for key, field in _SAMPLING_FIELDS.items()})
    except LlmctlError as error:
        findings.add(Problem("warning", "bad_side_file", f"{file} is not used for sampling: {error.message}"))
        return Sampling()


def choose_context(settings: Settings, base: Base, findings: Findings) -> int | None:
    """Returns the context length in tokens: --max-seq, but no more than the base supports. None if neither is known."""
    supported = longest_context(base.config)
    requested = settings.max_seq
    if requested is None:
        findings.explain("context", "the base's own" if supported else "unknown")
        return supported
    if requested < 1:
        raise UsageError(f"--max-seq must be at least 1, not {requested}.")
    if supported and requested > supported:
        findings.explain("context", "the base's own")
        message = f"The base supports {supported:,} tokens, so --max-seq {requested} is lowered to that."
        fix = "--rope-scaling can stretch it." if has_plain_rope(base.config or {}) else None
        findings.add(Problem("warning", "context_capped", message, fix))
        return supported
    findings.explain("context", "set by --max-seq")
    return requested


def check_threads(settings: Settings) -> list[Problem]:
    """Returns a warning if --threads is more than the machine has CPUs, and raises if it is past llmctl's limit too."""
    cpus = os.cpu_count() or 1
    if not settings.threads or settings.threads <= cpus:
        return []
    if settings.threads > limits.THREADS:
        raise UsageError(f"--threads must be at most {limits.THREADS}, not {settings.threads}.")
    message = f"--threads {settings.threads} is more than this machine's {cpus} CPUs, which is slower."
    return [Problem("warning", "too_many_threads", message, "Leave it out, for one thread on each core.")]
