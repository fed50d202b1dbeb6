"""Sampling defaults and the context length."""

import os
from pathlib import Path

from llmctl import limits
from llmctl.bases.config import longest_context
from llmctl.errors import LlmctlError, Problem, UsageError
from llmctl.folders import read_json
from llmctl.plan import Base
from llmctl.request import Sampling
from llmctl.settings import Settings

OURS = Sampling(temperature=0.7, top_p=0.9, max_tokens=1024)
_FIELDS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_FIELDS["max_new_tokens"] = "max_tokens"


def choose_sampling(settings: Settings, folders: list[Path | None]) -> tuple[Sampling, str, list[Problem]]:
    """The settings' own, over the first generation_config.json in `folders`, over ours."""
    files = (folder / "generation_config.json" for folder in folders if folder)
    file = next((file for file in files if file.is_file()), None)
    theirs, problems = Sampling(), []
    try:
        values = read_json(file) if file else {}
        if values.get("do_sample") is False:
            values["temperature"] = 0
        theirs = Sampling(**{field: values.get(name) for name, field in _FIELDS.items()})
    except LlmctlError as error:
        problems.append(Problem("warning", "bad_side_file", f"{file} is not used for sampling: {error.message}"))
    taken = [name for name in theirs.given() if name not in settings.sampling.given()]
    sources = [f"{', '.join(names)} {where}" for names, where in (
        (settings.sampling.given(), "as set"), (taken, "from generation_config.json"), (["the rest"], "by default")
    ) if names]  # fmt: skip
    reason = "; ".join(sources) if len(sources) > 1 else "llmctl's defaults"
    return settings.sampling.over(theirs.over(OURS)), reason, problems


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
