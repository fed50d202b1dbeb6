"""The key under which a model's answers are cached.

A fingerprint outlives releases and machines, so that a batch can resume. This key is stricter: it also changes with
llmctl's code, its libraries and the hardware, any of which can move a probability.
"""

import os
import re
import time
from functools import cache
from pathlib import Path

import xxhash

from llmctl.bases.weights import weight_files
from llmctl.core.digest import digest
from llmctl.core.request import Sampling
from llmctl.fingerprint.model import model_fingerprint
from llmctl.plan import Plan
from llmctl.system import hardware
from llmctl.system.libraries import version_of

_LIBRARIES = (
    *("bitsandbytes", "jinja2", "llguidance", "numpy", "peft", "pillow"),
    *("tokenizers", "torch", "torchvision", "transformers"),
)
_CODE_SUFFIXES = (".py", ".so", ".pyd", ".toml", ".json", ".jinja")
_CLOCK_FIELD = re.compile("%[aAbBcdeHIjmMpSxXyY]")  # As in strftime.


def answer_key(plan: Plan, name: str, weights: list[str]) -> str:
    """Returns a digest of all that decides a model's answer to a request, or "" if its answers are not to be cached.

    The default sampling is left out, since a request's key has the sampling that it really gets. `weights` is from
    `weight_digests`.
    """
    intent = plan.settings.intent
    if not (intent.comparing or intent.serving):  # Only compare caches answers, here or as a server's client.
        return ""
    clock = _clock_fields(plan.models[name].prompt.template or "")
    if clock and intent.serving:  # A server outlives the day on which its key was made.
        return ""
    fingerprint = model_fingerprint(plan.with_model(name, sampling=Sampling()), name, weights)
    device = (plan.device, [card.name for card in plan.cards], os.environ.get("LLMCTL_KERNELS"))
    return digest(fingerprint, _base_stamps(plan), device, time.strftime(clock), _installation())


def _clock_fields(template: str) -> str:
    """Returns the strftime fields with which a template writes the date into a prompt, as Llama 3.2's does."""
    return " ".join(_CLOCK_FIELD.findall(template)) if "strftime_now" in template else ""


def _base_stamps(plan: Plan) -> list[int]:
    """Returns when the base's weights and its own code were last written. A fingerprint only samples the weights."""
    own_code = sorted(plan.base.folder.glob("*.py")) if plan.base.folder else []
    return [file.stat().st_mtime_ns for file in (*weight_files(plan.base), *own_code)]


@cache
def _installation() -> str:
    """Returns a digest of llmctl's code, its libraries' versions and the CPU. A version would miss a fix from git."""
    code = xxhash.xxh3_128()
    for file in sorted(Path(__file__).parents[1].rglob("*")):
        if file.suffix in _CODE_SUFFIXES:
            code.update(file.read_bytes())
    return digest(code.hexdigest(), [version_of(library) for library in _LIBRARIES], hardware.cpu_name())
