"""Makes the fingerprints of the first releases of 0.1.0, so that the batches which they began still resume.

They hashed the `repr` of their dataclasses, with the Jinja source of their built-in templates, which v1_templates.json
keeps. A field that they did not have enters the digest once it is in use, and so makes it differ.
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


def plan_fingerprint(plan: "Plan", weights: list[str]) -> str:
    """Returns the one fingerprint of a whole plan. `weights` is from `v2.weight_digests`."""
    from llmctl.fingerprint.v1_templates import template_as_in_0_1  # A --url client does without Jinja.

    prompts = {
        name: _OldRepr(
            replace(model.prompt, tokenizer=None, template_name="", template=template_as_in_0_1(model.prompt))
        )
        for name, model in plan.models.items()
    }
    settings = plan.settings
    rest = (_OldRepr(plan.precision), _OldRepr(plan.sampling), plan.context, settings.rope_scaling, settings.tokenizer)
    return _digest(weights, [(adapter.name, adapter.digest) for adapter in plan.adapters], prompts, rest)


def of_client(served: str, default: str, settings: Settings) -> str:
    """Returns the fingerprint of a --url client: the server's own, with what the client adds to each request.

    It is empty, and so matches nothing, for options that 0.1.0 did not send.
    """
    if settings.think is not None or (settings.strip_system and settings.system):
        return ""
    return _digest(served, default, _OldRepr(settings.sampling), settings.system, settings.strip_system)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@dataclass(repr=False)
class _OldRepr:
    """Wraps a dataclass, so that its `repr` has the fields that it had in 0.1.0, and any new one that is set."""

    value: Any

    def __repr__(self) -> str:
        kind = type(self.value).__name__
        shown = {name: getattr(self.value, name) for name in _FIELDS[kind].split()} | set_fields(self.value)
        return f"{kind}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"
