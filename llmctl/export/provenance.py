"""What a written model says of how it was made, so that whoever gets it can tell a guess from a fact."""

import re
from dataclasses import replace
from typing import Any

from llmctl.core.facts import Fact, Setup

_FOLDERS = re.compile(r".*[/\\]")


def description(setup: Setup) -> str:
    """Says what a model was written with, and whether that is known to be how it was trained."""
    verdict = "That is as trained." if setup.is_as_trained else caution(setup)
    return f"Written by llmctl: {_without_paths(setup).summary()}. {verdict}"


def caution(setup: Setup) -> str:
    """Says why a setup that is not as trained may give other answers."""
    return f"It may not answer as it did in training: {setup.caveat}."


def record(setup: Setup) -> dict[str, Any]:
    """Returns the setup as a written model keeps it."""
    return _without_paths(setup).to_json()


def without_path(fact: Fact[Any]) -> Fact[Any]:
    """Returns a fact whose source is just a file's name."""
    return replace(fact, source=_FOLDERS.sub("", fact.source))


def _without_paths(setup: Setup) -> Setup:
    """Keeps only the names of files, since a model is handed on and the user's folders are private."""
    parts = {name: without_path(fact) for name, fact in setup.parts().items()}
    parts["template"] = replace(parts["template"], value=_FOLDERS.sub("", setup.template.value))
    return replace(setup, **parts)  # type: ignore[arg-type]
