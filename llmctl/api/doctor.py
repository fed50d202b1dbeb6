"""What a bug report needs to say of this machine. torch is imported only in child processes, since it may be broken."""

import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import asdict

from llmctl import __version__
from llmctl.bases import hub
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, Problem, as_problem
from llmctl.core.precision import Precision
from llmctl.core.reporter import Reporter
from llmctl.core.request import Json
from llmctl.core.wording import size_text
from llmctl.planning import cards as nvidia
from llmctl.planning.placement import NO_KERNELS
from llmctl.planning.selfcheck import supervisor
from llmctl.planning.selfcheck.spec import CheckSpec, miniature
from llmctl.planning.selfcheck.verdict import CardVerdict
from llmctl.runners.fast.cpu.weight_cache import list_packed
from llmctl.runners.fast.support import has_kernels
from llmctl.settings import cache_folder
from llmctl.system import hardware, libraries
from llmctl.system.hardware import Gpu

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "tokenizers", "huggingface-hub", "numpy")
_TYPICAL_CONFIG = {  # Qwen2.5-3B.
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
}
_TYPICAL_CACHE_BYTES = 3_000_000_000
# Prints one JSON object. Its `torch` is there if torch imports, and its `problems` name the packages that do not.
_IMPORT_SCRIPT = """
import json
from dataclasses import asdict
from llmctl.core.errors import LlmctlError, as_problem
from llmctl.system.broken_imports import hidden_packages, naming_broken_package
facts = {}
errors = []
try:
    with naming_broken_package():
        import torch
        version = torch.version
        facts["torch"] = {"cuda": version.cuda, "hip": version.hip, "cuda_available": torch.cuda.is_available()}
        import llmctl.runners.hf
        from transformers import AutoModelForCausalLM
except LlmctlError as error:
    errors.append(as_problem(error))
facts["problems"] = [asdict(problem) for problem in (*errors, *hidden_packages.values())]
print(json.dumps(facts))
"""


def examine(reporter: Reporter) -> Json:
    """Returns the report that `llmctl doctor --json` prints. It runs a new self-check on each NVIDIA card."""
    problems: list[Problem] = []
    with reporter.task("Importing torch"):
        torch = _torch(problems)
    versions = {"llmctl": __version__, "python": platform.python_version()}
    versions_of_libraries = {name: libraries.version_of(name) for name in _LIBRARIES}
    report = {
        "system": platform.platform(),
        "cpu": _cpu(problems),
        "memory": {"total": hardware.total_memory(), "available": hardware.available_memory()},
        "gpus": [_card(card, torch, problems, reporter) for card in hardware.gpus()],
        "torch": torch,
        "versions": versions | versions_of_libraries,
        "cache": _cache(problems),
        "hub": hub.settings(),
    }
    return report | {"problems": [asdict(problem) for problem in dict.fromkeys(problems)]}


def _cpu(problems: list[Problem]) -> Json:
    """Describes the CPU, and adds a problem if the compiled kernels are missing or do not run."""
    kernels = None
    try:
        if has_kernels():
            from llmctl.runners.fast.cpu.runner import instruction_set

            kernels = instruction_set()
        else:
            problems.append(NO_KERNELS)
    except LlmctlError as error:
        problems.append(as_problem(error))
    return {"name": hardware.cpu_name(), "threads": hardware.cpu_threads(), "kernels": kernels}


def _torch(problems: list[Problem]) -> Json | None:
    """Describes torch's build, or returns None if it is broken. Adds a problem if any library cannot be imported."""
    seconds = limits.SELF_CHECK_START_SECONDS
    command = [sys.executable, "-P", "-c", _IMPORT_SCRIPT]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        problems.append(_import_crashed(f"it did not end in {seconds} s"))
        return None
    if child.returncode:
        cause = supervisor.last_line(child.stderr) or f"the process ended with status {child.returncode}"
        problems.append(_import_crashed(cause))
        return None
    facts: Json = json.loads(child.stdout.splitlines()[-1])
    problems.extend(Problem(**fields) for fields in facts["problems"])
    return facts.get("torch")


def _import_crashed(cause: str) -> Problem:
    message = f"Importing torch, bitsandbytes, transformers and peft failed: {cause}."
    fix = "Reinstall the one that is named, as in `pip install --force-reinstall torch`, or use a new venv."
    return Problem("error", "broken_torch", message, fix)


def _card(card: Gpu, torch: Json | None, problems: list[Problem], reporter: Reporter) -> Json:
    """Describes a card, with a self-check if torch can use it. Adds a problem if it cannot, or if the check fails."""
    facts = asdict(card) | {"capability": _dotted(card.capability), "driver_cuda": _dotted(card.driver_cuda)}
    obstacle = _why_unusable(card, torch) if torch else None
    if obstacle:
        problems.append(obstacle)
    libraries_are_broken = any(problem.code == "broken_torch" for problem in problems)
    if obstacle or libraries_are_broken:
        return facts | {"self_check": None}
    precision = Precision(quant="nf4", dtype="bf16" if card.has_bf16 else "fp16")
    spec = CheckSpec(f"cuda:{card.index}", miniature(_TYPICAL_CONFIG), precision)
    verdict = supervisor.check(spec, reporter, f"Checking the {card.name}")
    if problem := _self_check_problem(card, verdict):
        problems.append(problem)
    return facts | {"self_check": _self_check_facts(verdict, precision)}


def _why_unusable(card: Gpu, torch: Json) -> Problem | None:
    if problem := nvidia.misfit(card):
        return problem
    if torch["cuda_available"]:
        return None
    fix = "Restart the machine, or reinstall the driver. A container needs `--gpus all`."
    return Problem("error", "no_device", "The driver lists a card, but CUDA does not start.", fix)


def _self_check_problem(card: Gpu, verdict: CardVerdict) -> Problem | None:
    """Returns None only if the fast runner passed, with its CUDA graphs."""
    fix = "Close the programs that use the card, and update its driver. If that does not help, report this output."
    fast = verdict.results["fast"]
    if verdict.result.status == "wrong":
        message = f"No runner gives right answers on the {card.name}: {verdict.reason}."
        return Problem("error", "self_check", message, fix)
    if fast.fault:
        message = f"The {card.name} gets the {verdict.backend} runner: {verdict.reason}."
    elif fast.graph_fault:
        message = f"The {card.name} runs without CUDA graphs, which is slower: {fast.graph_fault}."
    else:
        return None
    return Problem("warning", "self_check", message, fix)


def _self_check_facts(verdict: CardVerdict, precision: Precision) -> Json:
    results = {backend: asdict(result) for backend, result in verdict.results.items()}
    return {"best": verdict.backend, "dtype": precision.dtype, "results": results}


def _dotted(version: tuple[int, int] | None) -> str | None:
    return f"{version[0]}.{version[1]}" if version else None


def _cache(problems: list[Problem]) -> Json:
    """Describes the cache's folder, and adds a problem if it cannot be written or its disk is nearly full."""
    folder = cache_folder()
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    free = shutil.disk_usage(existing).free
    fix = "Set LLMCTL_CACHE to another folder."
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        problems.append(Problem("warning", "cache_unwritable", f"{folder} cannot be written, so loads are slow.", fix))
    elif free < _TYPICAL_CACHE_BYTES:
        message = f"The cache's disk has {size_text(free)} free, and a 3B model on the CPU takes 2.4 GB of it."
        problems.append(Problem("warning", "cache_full", message, f"{fix} Or run `llmctl cache clear`."))
    return {"path": str(folder), "bytes": sum(item.size for item in list_packed()), "free": free}
