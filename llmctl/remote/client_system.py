"""What a system prompt that a client sends with each request does to a model's setup."""

from dataclasses import replace

from llmctl.facts import Fact, Setup


def with_given_system(setup: Setup, system: str, source: str) -> Setup:
    """Returns the setup of a model that the client sends a system prompt of its own."""
    own = setup.system
    if system == own.value:
        return setup
    overruled = setup.overruled if own.is_guess else tuple(dict.fromkeys([*setup.overruled, "system"]))
    return replace(setup, system=Fact(system, "given", source), overruled=overruled)
