"""The fingerprints that 0.1.0 would have made, so that the batches that it began still resume.

It hashed the `repr` of its dataclasses, with the Jinja source of its built-in templates, which v1_templates.json
keeps. Anything that it did not have enters the digest once it is in use, and so makes it differ.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from llmctl.core.digest import set_fields
from llmctl.settings import Settings

if TYPE_CHECKING:
    from llmctl.plan import Plan

_FIELDS = {
    "PromptSpec": "tokenizer template_name template template_args system strip_system stop_tokens stop_ids fallback",
    "Precision": "quant double_quant skip_modules prequantised dtype",
    "Sampling": "max_tokens temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty "
    "seed stop logit_bias ignore_eos",
}


def of_plan(plan: "Plan", weights: list[str]) -> str:
    from llmctl.fingerprint.templates import as_released  # A --url client does without Jinja.

    prompts = {
        name: _Repr(replace(model.prompt, tokenizer=None, template_name="", template=as_released(model.prompt)))
        for name, model in plan.models.items()
    }
    settings = plan.settings
    rest = (_Repr(plan.precision), _Repr(plan.sampling), plan.context, settings.rope_scaling, settings.tokenizer)
    return _digest(weights, [(adapter.name, adapter.digest) for adapter in plan.adapters], prompts, rest)


def of_client(served: str, default: str, settings: Settings) -> str:
    """With --url: of the server's own fingerprint, and what the client adds to each request."""
    if settings.think is not None or (settings.strip_system and settings.system):  # It sent neither.
        return ""
    return _digest(served, default, _Repr(settings.sampling), settings.system, settings.strip_system)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@dataclass(repr=False)
class _Repr:
    value: Any

    def __repr__(self) -> str:
        kind = type(self.value).__name__
        shown = {name: getattr(self.value, name) for name in _FIELDS[kind].split()} | set_fields(self.value)
        return f"{kind}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"
