"""Gives the built-in templates as 0.1.0 had them, since its first fingerprints hashed their Jinja source."""

import json
from functools import cache
from pathlib import Path

from llmctl.fingerprint.templates import built_in_source, sample_prompts
from llmctl.prompts.spec import PromptSpec


def template_as_in_0_1(spec: PromptSpec) -> str | None:
    """Returns the template that 0.1.0 used for a spec, if it writes chats without tools as today's does.

    Otherwise today's template is returned, and so the old fingerprint will not match.
    """
    today = built_in_source(spec)
    if not spec.template or not today:
        return spec.template
    name = spec.template_name
    known = _old_templates()
    old = spec.equivalent_saved_template or known.get(name) or known.get(name.rpartition(":")[2], today)
    if sample_prompts(today)[:-1] != sample_prompts(old)[:-1]:
        return spec.template
    is_wrapped = spec.template != today  # For a response prefix, which leaves out a last newline.
    return spec.template.replace(today, old.removesuffix("\n")) if is_wrapped else old


def writes_tools_as_in_0_1(spec: PromptSpec) -> bool:
    """Returns whether a spec's template writes a chat with tools as the template of 0.1.0 did."""
    old = template_as_in_0_1(spec)
    return old == spec.template or sample_prompts(old or "")[-1] == sample_prompts(spec.template or "")[-1]


@cache
def _old_templates() -> dict[str, str]:
    """Returns the Jinja source of each template that 0.1.0 had built in, by name."""
    by_names = json.loads(Path(__file__).with_name("v1_templates.json").read_bytes())
    return {name: source for names, source in by_names.items() for name in names.split()}
