"""What a bug report needs to say of this machine. torch is imported only in child processes, since it may be broken."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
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
from llmctl.planning.selfcheck.trial import Trial, miniature
from llmctl.planning.selfcheck.verdict import GRAPHS, RUNGS
from llmctl.runners.fast.cpu.weight_cache import list_packed
from llmctl.runners.fast.support import has_kernels
from llmctl.settings import cache_folder
from llmctl.system import hardware, libraries
from llmctl.system.hardware import Gpu

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "tokenizers", "huggingface-hub", "numpy")
_TYPICAL = {  # Qwen2.5-3B.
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
_PROBE = """
import json
from llmctl.system.quiet import quiet_libraries
import torch
quiet_libraries()
from peft import PeftModel
from transformers import AutoModelForCausalLM
print(json.dumps({"cuda": torch.version.cuda, "hip": torch.version.hip, "cuda_available": torch.cuda.is_available()}))
"""


def examine(reporter: Reporter) -> Json:
    problems: list[Problem] = []
    with reporter.task("Importing torch"):
        torch = _torch(problems)
    report = {
        "system": platform.platform(),
        "cpu": _cpu(problems),
        "memory": {"total": hardware.total_memory(), "available": hardware.available_memory()},
        "gpus": [_card(card, torch, problems, reporter) for card in hardware.gpus()],
        "torch": torch,
        "versions": {"llmctl": __version__, "python": platform.python_version()}
        | {name: libraries.version_of(name) for name in _LIBRARIES},
        "cache": _cache(problems),
        "hub": hub.settings(),
    }
    return report | {"problems": [asdict(problem) for problem in dict.fromkeys(problems)]}


def _cpu(problems: list[Problem]) -> Json:
    kernels = None
    try:
        if has_kernels():
            from llmctl.runners.fast.cpu.runner import instruction_set

            kernels = instruction_set()
        else:
            problems.append(NO_KERNELS)
    except LlmctlError as error:
        problems.append(as_problem(error))
    except ImportError as error:
        problems.append(Problem("error", "broken_kernels", f"The kernels do not load: {error}.", NO_KERNELS.fix))
    return {"name": hardware.cpu_name(), "threads": hardware.cpu_threads(), "kernels": kernels}


def _torch(problems: list[Problem]) -> Json | None:
    """None if it, or a library that the runners need with it, cannot be imported."""
    try:
        command, seconds = [sys.executable, "-P", "-c", _PROBE], limits.SELF_CHECK_START_SECONDS
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
        if not done.returncode:
            return dict(json.loads(done.stdout.splitlines()[-1]))
        cause = supervisor.last_words(done.stderr) or f"the process ended with status {done.returncode}"
    except subprocess.TimeoutExpired:
        cause = f"it did not end in {seconds} s"
    message = f"Importing torch, bitsandbytes, transformers and peft failed: {cause}."
    fix = (
        "Reinstall the one that is named, as in `pip install --force-reinstall torch`, or install llmctl in a new venv."
    )
    problems.append(Problem("error", "broken_torch", message, fix))
    return None


def _card(card: Gpu, torch: Json | None, problems: list[Problem], reporter: Reporter) -> Json:
    facts = asdict(card) | {name: _dotted(getattr(card, name)) for name in ("capability", "driver_cuda")}
    troubles = list(_obstacles(card, torch)) if torch else []
    if troubles or not torch:
        problems += troubles
        return facts | {"self_check": None}
    precision = Precision(quant="nf4", dtype="bf16" if card.has_bf16 else "fp16")
    trial = Trial(f"cuda:{card.index}", miniature(_TYPICAL), precision)
    verdict = supervisor.check(trial, reporter, f"Checking the {card.name}")
    fix = "Close the programs that use the card, and update its driver. If that does not help, report this output."
    if verdict.is_wrong:
        message = f"No runner gives right answers on the {card.name}: {verdict.reason}."
        problems.append(Problem("error", "self_check", message, fix))
    elif verdict.rung != GRAPHS:
        message = f"The {card.name} gets {RUNGS[verdict.rung]}: {verdict.reason}."
        problems.append(Problem("warning", "self_check", message, fix))
    results = {rung: {"fault": x.fault, "error": x.error, "step_ms": x.step_ms} for rung, x in verdict.results.items()}
    return facts | {"self_check": {"best": verdict.rung, "dtype": precision.dtype, "results": results}}


def _obstacles(card: Gpu, torch: Json) -> Iterator[Problem]:
    if problem := nvidia.misfit(card):
        yield problem
    elif not torch["cuda_available"]:
        message, fix = (
            "The driver lists a card, but CUDA does not start.",
            "Restart the machine, or reinstall the driver.",
        )
        yield Problem("error", "no_device", message, f"{fix} A container needs `--gpus all`.")


def _dotted(version: tuple[int, int] | None) -> str | None:
    return version and f"{version[0]}.{version[1]}"


def _cache(problems: list[Problem]) -> Json:
    folder, fix = cache_folder(), "Set LLMCTL_CACHE to another folder."
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    free, is_writable = shutil.disk_usage(nearest).free, nearest.is_dir() and os.access(nearest, os.W_OK)
    if not is_writable:
        problems.append(Problem("warning", "cache_unwritable", f"{folder} cannot be written, so loads are slow.", fix))
    elif free < _TYPICAL_CACHE_BYTES:
        message = f"The cache's disk has {size_text(free)} free, and a 3B model on the CPU takes 2.4 GB of it."
        problems.append(Problem("warning", "cache_full", message, f"{fix} Or run `llmctl cache clear`."))
    return {"path": str(folder), "bytes": sum(item.size for item in list_packed()), "free": free}
