"""A model's fingerprint. It holds no path or time, so the same model matches in any folder, on any machine."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.bases.weights import weight_files
from llmctl.fingerprint import digest, set_fields
from llmctl.fingerprint.templates import built_in_source, probe
from llmctl.plan import Adapter, Base, Plan, PromptSpec
from llmctl.prompts import formats
from llmctl.prompts.tokenizer import content_digest
from llmctl.request import BASE

# Of a config: where it was saved and by what, and defaults that a load overrules.
_NO_EFFECT = ("_name_or_path", "_commit_hash", "transformers_version", "use_cache", "unsloth_version")


def of_model(plan: Plan, adapter: Adapter | None, weights: list[str]) -> str:
    """Returns the fingerprint of one adapter, or the bare base, whatever is loaded beside it.

    `weights` is from `of_weights`.
    """
    name = adapter.name if adapter else BASE
    spec = plan.prompts[name]
    prompt = _prompt(spec, is_built_in=spec.template_name in formats.FORMATS) | {"whole_rows": spec.whole_rows}
    config = {key: value for key, value in (plan.base.config or {}).items() if key not in _NO_EFFECT}
    arithmetic = (plan.precision, plan.runner, plan.plain_towers and plan.base.has_tower)
    return digest(weights, config, arithmetic, plan.context, adapter and adapter.digest, prompt, plan.defaults[name])


def of_model_v2(plan: Plan, adapter: Adapter | None, weights: list[str]) -> str:
    """Returns the fingerprint that the last release of 0.1.0 made, so that the batches which it began still resume."""
    name = adapter.name if adapter else BASE
    spec = plan.prompts[name]
    prompt = _prompt(spec, is_built_in=bool(built_in_source(spec)))
    rope = {key: value for key, value in (plan.base.config or {}).items() if "rope" in key}
    return digest(weights, rope, plan.precision, plan.context, adapter and adapter.digest, prompt, plan.defaults[name])


def _prompt(spec: PromptSpec, is_built_in: bool) -> dict[str, Any]:
    prompt = set_fields(replace(spec, template_name=""))
    prompt["tokenizer"] = spec.tokenizer and content_digest(spec.tokenizer)
    if is_built_in:  # Its wording is ours, and may change while its prompts do not.
        prompt["template"] = probe(spec.template or "", token_cut="<cut>")
    return prompt


def of_weights(base: Base) -> list[str]:
    return [_sample_of(file) for file in weight_files(base)]


def _sample_of(file: Path) -> str:
    """A digest of a weight file's size and of 16 pieces of it: training changes nearly every byte."""
    size = file.stat().st_size
    sample = hashlib.sha256(str(size).encode())
    with file.open("rb") as stream:
        for sixteenth in range(16):
            stream.seek(size * sixteenth // 16)
            sample.update(stream.read(4096))
    return sample.hexdigest()
