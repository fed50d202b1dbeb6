"""Sampling defaults and the context length."""

import os
from pathlib import Path

from llmctl.bases.base import Base
from llmctl.bases.config import longest_context
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, Problem, UsageError
from llmctl.core.facts import SAVED_RECORD
from llmctl.core.request import Sampling
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import read_json
from llmctl.settings import Settings

OURS = Sampling(temperature=0.7, top_p=0.9, max_tokens=1024)
_FIELDS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_FIELDS["max_new_tokens"] = "max_tokens"
_FROM_FILE = "from generation_config.json"


def choose_sampling(
    settings: Settings, record: TrainingRecord, adapter_folder: Path | None, base_folder: Path | None
) -> tuple[Sampling, str, list[Problem]]:
    """Returns a model's default sampling, and where each part of it is from.

    Each setting comes from the first of these that has it: the options; what was saved for the adapter; the adapter's
    own generation_config.json; greedy, if its training answers have one right form; the base's file; llmctl's defaults.
    """
    problems: list[Problem] = []
    own = _generation_config(adapter_folder, problems)
    of_base = _generation_config(base_folder, problems)
    layers = [(settings.sampling, "as set")]
    if record.sampling and record.sampling.saved:
        layers.append((record.sampling.value, f"kept in {SAVED_RECORD}"))
    if own is not None and own != of_base:  # Trainers copy the base's file, which then says nothing of the adapter.
        layers.append((own, _FROM_FILE))
    if record.sampling and not record.sampling.saved:
        layers.append(
            (record.sampling.value, f"since the answers in {record.sampling.source} are labels, numbers or JSON")
        )
    if of_base is not None and own in (None, of_base):
        layers.append((of_base, _FROM_FILE))
    chosen = Sampling()
    sources = []
    for sampling, where in layers:
        if taken := [name for name in sampling.given() if name not in chosen.given()]:
            sources.append(f"{', '.join(taken)} {where}")
        chosen = chosen.over(sampling)
    reason = "; ".join([*sources, "the rest by default"]) if sources else "llmctl's defaults"
    return chosen.over(OURS), reason, problems


def _generation_config(folder: Path | None, problems: list[Problem]) -> Sampling | None:
    """Returns the sampling in a folder's generation_config.json, or None if it has no such file."""
    file = folder / "generation_config.json" if folder else None
    if not file or not file.is_file():
        return None
    try:
        values = read_json(file)
        if values.get("do_sample") is False:
            values["temperature"] = 0
        return Sampling(**{field: values.get(name) for name, field in _FIELDS.items()})
    except LlmctlError as error:
        problems.append(Problem("warning", "bad_side_file", f"{file} is not used for sampling: {error.message}"))
        return Sampling()


def check_threads(settings: Settings) -> list[Problem]:
    cpus = os.cpu_count() or 1
    if (settings.threads or 1) <= cpus:
        return []
    if (settings.threads or 1) > limits.THREADS:
        raise UsageError(f"--threads must be at most {limits.THREADS}, not {settings.threads}.")
    message = f"--threads {settings.threads} is more than this machine's {cpus} CPUs, which is slower."
    return [Problem("warning", "too_many_threads", message, "Leave it out, for one thread on each core.")]


def choose_context(settings: Settings, base: Base) -> tuple[int | None, str, list[Problem]]:
    longest, asked = longest_context(base.config), settings.max_seq
    if asked is None:
        return longest, "the base's own" if longest else "unknown", []
    if asked < 1:
        raise UsageError(f"--max-seq must be at least 1, not {asked}.")
    if longest and asked > longest:
        message = f"The base supports {longest:,} tokens, so --max-seq {asked} is lowered to that."
        return (
            longest,
            "the base's own",
            [Problem("warning", "context_capped", message, "--rope-scaling can stretch it.")],
        )
    return asked, "set by --max-seq", []
