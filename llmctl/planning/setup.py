"""The precision and prompt that each model of a plan runs with, and how each is known."""

from typing import Any

from llmctl.facts import Fact, Setup
from llmctl.plan import Plan
from llmctl.planning import known
from llmctl.request import BASE


def setup_of(plan: Plan, name: str) -> Setup:
    """Returns the setup of one of the plan's adapters, or of its bare base."""
    record = known.with_flags(plan, name)
    spec = plan.prompts[name]

    def used(value: Any, fact: Fact[Any] | None) -> Fact[Any]:
        if fact:
            return Fact(value, fact.status, fact.source, fact.saved)
        return Fact(value, "recorded" if name == BASE else "guessed", "the base's files")

    return Setup(
        precision=used(plan.precision.quant, record.precision),
        template=used(spec.template_name, record.template),
        system=used(spec.system, record.system),
    )
