"""Lets a batch that 0.1.0 began resume. This module is imported only when such a batch is met."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from llmctl.core.digest import digest
from llmctl.core.request import Sampling
from llmctl.engine.base import EngineInfo, OldFingerprints
from llmctl.engine.batch_fingerprint import combined, models_used
from llmctl.fingerprint import v1
from llmctl.settings import Settings
from llmctl.settings.begun import Begun

if TYPE_CHECKING:
    from llmctl.plan import Plan


def matches(begun: Begun, info: EngineInfo, old_fingerprints: Callable[[str], OldFingerprints]) -> bool:
    """Returns whether 0.1.0 would have given a batch on this engine the fingerprint that it began with."""
    models = {name: old_fingerprints(name) for name in models_used(info, begun.demands)}
    version_2 = {name: model.v2 for name, model in models.items()}
    if all(version_2.values()) and begun.fingerprint == combined(version_2, info, begun.demands):
        return True

    if begun.demands.has_tools and not all(model.v1_holds_with_tools for model in models.values()):
        return False
    # Version 1 covered a whole engine, so all of its models have the same.
    return {model.v1 for model in models.values()} == {begun.fingerprint}


def of_model(plan: "Plan", name: str, *, is_loaded_at_start: bool) -> OldFingerprints:
    """Returns the fingerprints that 0.1.0 would have given one model of a plan."""
    # A --url client does without these, and so without Jinja.
    from llmctl.fingerprint import v2
    from llmctl.fingerprint.v1_templates import writes_tools_as_in_0_1

    model = plan.models[name]
    weights = v2.weight_digests(plan.base)
    version_2 = v2.model_fingerprint(plan, name, weights)
    # Version 1 hashed the whole plan with one set of sampling defaults. So it applies only to the models that were
    # loaded at the start and have those defaults.
    if not is_loaded_at_start or model.sampling != plan.sampling:
        return OldFingerprints(v2=version_2)
    version_1 = v1.plan_fingerprint(plan, weights)
    return OldFingerprints(v1=version_1, v2=version_2, v1_holds_with_tools=writes_tools_as_in_0_1(model.prompt))


def of_client(served: OldFingerprints, default_name: str, defaults: Sampling, settings: Settings) -> OldFingerprints:
    """Returns a served model's old fingerprints, together with what a --url client adds to each request."""
    prompting = (settings.system, settings.strip_system, settings.think)
    return OldFingerprints(
        v1=v1.of_client(served.v1, default_name, settings),
        v2=digest(served.v2, defaults, *prompting) if served.v2 else "",
        v1_holds_with_tools=served.v1_holds_with_tools,
    )
