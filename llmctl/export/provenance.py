"""What a written model says of how it was made, so that whoever gets it can tell a guess from a fact."""

import re
from dataclasses import replace
from typing import Any

from llmctl.errors import LlmctlError
from llmctl.facts import Setup
from llmctl.folders import read_json
from llmctl.plan import Plan

SETUP_FILE = "llmctl_setup.json"  # In a merged folder.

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


def _without_paths(setup: Setup) -> Setup:
    """Keeps only the names of files, since a model is handed on and the user's folders are private."""
    parts = {name: replace(fact, source=_FOLDERS.sub("", fact.source)) for name, fact in setup.parts().items()}
    parts["template"] = replace(parts["template"], value=_FOLDERS.sub("", setup.template.value))
    return replace(setup, **parts)  # type: ignore[arg-type]


def with_earlier_setup(plan: Plan) -> Plan:
    """Gives a folder that `merge` wrote the setup that it was merged with: merging made no guess a fact."""
    if plan.adapters or not plan.base.folder or not (file := plan.base.folder / SETUP_FILE).is_file():
        return plan
    try:
        setup = Setup.from_json(read_json(file))
    except (KeyError, TypeError) as error:
        raise LlmctlError(
            f"{file} is not as merge wrote it.", "Delete it, or merge again.", code="bad_config"
        ) from error
    for part in ("template", "system"):
        if (fact := plan.setup.parts()[part]).status == "given":
            setup = setup.with_given(part, fact.value, fact.source)
    # The folder holds the values that the codes stood for, so quantising it again is never as trained.
    if plan.setup.precision.value != "none":
        overruled = tuple(dict.fromkeys(["precision", *setup.overruled]))
        setup = replace(setup, precision=plan.setup.precision, overruled=overruled)
    return replace(plan, setups={**plan.setups, plan.default_name: setup})
