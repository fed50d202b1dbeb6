"""A model's fingerprint. It holds no path or time, so the same model matches in any folder, on any machine."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.adapters.adapter import Adapter
from llmctl.bases.base import Base
from llmctl.bases.weights import weight_files
from llmctl.core.digest import digest, set_fields
from llmctl.core.request import BASE
from llmctl.fingerprint.templates import built_in_source, probe
from llmctl.plan import Plan
from llmctl.prompts import formats
from llmctl.prompts.spec import PromptSpec
from llmctl.prompts.tokenizer import content_digest

# Of a config: where it was saved and by what, and defaults that a load overrules.
_NO_EFFECT = ("_name_or_path", "_commit_hash", "transformers_version", "use_cache", "unsloth_version")
_PIECES = 512
_WHOLE = 1 << 32
_GOLDEN_RATIO = 0x9E3779B9  # Its fractional part, in parts of _WHOLE.


def of_model(plan: Plan, adapter: Adapter | None, weights: list[str]) -> str:
    """Returns the fingerprint of one adapter, or the bare base, whatever is loaded beside it.

    `weights` is from `of_weights`.
    """
    name = adapter.name if adapter else BASE
    spec = plan.models[name].prompt
    prompt = _prompt(spec, is_built_in=spec.template_name in formats.FORMATS) | {"whole_rows": spec.whole_rows}
    config = {key: value for key, value in (plan.base.config or {}).items() if key not in _NO_EFFECT}
    arithmetic = (plan.precision, plan.runner, plan.plain_towers and plan.base.has_tower)
    return digest(
        weights, config, arithmetic, plan.context, adapter and adapter.digest, prompt, plan.models[name].sampling
    )


def of_model_v2(plan: Plan, adapter: Adapter | None, weights: list[str]) -> str:
    """Returns the fingerprint that the last release of 0.1.0 made, so that the batches which it began still resume."""
    name = adapter.name if adapter else BASE
    spec = plan.models[name].prompt
    prompt = _prompt(spec, is_built_in=bool(built_in_source(spec)))
    rope = {key: value for key, value in (plan.base.config or {}).items() if "rope" in key}
    return digest(
        weights, rope, plan.precision, plan.context, adapter and adapter.digest, prompt, plan.models[name].sampling
    )


def _prompt(spec: PromptSpec, is_built_in: bool) -> dict[str, Any]:
    prompt = set_fields(replace(spec, template_name=""))
    prompt["tokenizer"] = spec.tokenizer and content_digest(spec.tokenizer)
    if is_built_in:  # Its wording is ours, and may change while its prompts do not.
        prompt["template"] = probe(spec.template or "", token_cut="<cut>")
    return prompt


def of_weights(base: Base) -> list[str]:
    """Returns a digest of each weight file's size and of many small pieces of it.

    A merged LoRA changes only some matrices. The pieces are spread by the golden ratio, so that they fall in step
    with no pattern of layers.
    """
    places = [number * _GOLDEN_RATIO % _WHOLE for number in range(_PIECES)]
    return [_sample_of(file, sorted(places), _WHOLE, 256) for file in weight_files(base)]


def of_weights_as_released(base: Base) -> list[str]:
    """Returns the digests that 0.1.0 made, of 16 pieces of each file."""
    return [_sample_of(file, range(16), 16, 4096) for file in weight_files(base)]


def _sample_of(file: Path, places: Iterable[int], whole: int, piece_bytes: int) -> str:
    """Returns a digest of a file's size and of a piece at each place, which is so many parts of `whole` into it."""
    size = file.stat().st_size
    sample = hashlib.sha256(str(size).encode())
    with file.open("rb", buffering=0) as stream:
        for place in places:
            stream.seek(size * place // whole)
            sample.update(stream.read(piece_bytes))
    return sample.hexdigest()
