"""A model's fingerprint. It holds no path or time, so the same model matches in any folder, on any machine."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.bases.base import Base
from llmctl.bases.weights import weight_files
from llmctl.core.digest import digest, set_fields
from llmctl.fingerprint.templates import sample_prompts
from llmctl.plan import Plan
from llmctl.prompts import formats
from llmctl.prompts.spec import PromptSpec
from llmctl.prompts.tokenizer import content_digest

# These keys of a config say where it was saved and by what, or are defaults that a load overrules.
_NO_EFFECT = ("_name_or_path", "_commit_hash", "transformers_version", "use_cache", "unsloth_version")
_PIECES = 512
_WHOLE = 1 << 32
_GOLDEN_RATIO = 0x9E3779B9  # Its fractional part, in parts of _WHOLE.


def model_fingerprint(plan: Plan, name: str, weights: list[str]) -> str:
    """Returns the fingerprint of one adapter of a plan, or of its bare base, whatever is loaded beside it.

    `weights` is from `weight_digests`.
    """
    model = plan.models[name]
    prompt = prompt_traits(model.prompt, is_built_in=model.prompt.template_name in formats.FORMATS)
    prompt["whole_rows"] = model.prompt.whole_rows
    config = {key: value for key, value in (plan.base.config or {}).items() if key not in _NO_EFFECT}
    arithmetic = (plan.precision, plan.runner, plan.plain_towers and plan.base.has_tower)
    adapter_digest = model.adapter.digest if model.adapter else None
    return digest(weights, config, arithmetic, plan.context, adapter_digest, prompt, model.sampling.with_floats())


def prompt_traits(spec: PromptSpec, is_built_in: bool) -> dict[str, Any]:
    """Returns what decides the prompts of a spec, as values to hash, with no name or path among them."""
    prompt = set_fields(replace(spec, template_name=""))
    prompt["tokenizer"] = spec.tokenizer and content_digest(spec.tokenizer)
    if is_built_in:  # Its wording is ours, and may change while its prompts do not.
        prompt["template"] = sample_prompts(spec.template or "", token_cut="<cut>")
    return prompt


def weight_digests(base: Base) -> list[str]:
    """Returns a digest of each weight file's size and of many small pieces of it.

    A merged LoRA changes only some matrices. The pieces are spread by the golden ratio, so that they fall in step
    with no pattern of layers.
    """
    places = [number * _GOLDEN_RATIO % _WHOLE for number in range(_PIECES)]
    return [sampled_digest(file, sorted(places), _WHOLE, 256) for file in weight_files(base)]


def sampled_digest(file: Path, places: Iterable[int], whole: int, piece_bytes: int) -> str:
    """Returns a digest of a file's size and of some pieces of it.

    A piece starts at the fraction `place / whole` of the file, for each of the places.
    """
    size = file.stat().st_size
    sample = hashlib.sha256(str(size).encode())
    with file.open("rb", buffering=0) as stream:
        for place in places:
            stream.seek(size * place // whole)
            sample.update(stream.read(piece_bytes))
    return sample.hexdigest()
