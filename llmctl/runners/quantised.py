"""Which of a base's linear modules are quantised. The fast runner loads by this rule, and the budget counts by it."""

import re
from collections.abc import Callable

from llmctl.bases.base import Base
from llmctl.core.precision import Precision
from llmctl.models.architecture import Architecture
from llmctl.models.names import HEAD, multimodal_names


def quantisation_rule(base: Base, architecture: Architecture, precision: Precision) -> Callable[[str], bool]:
    """Returns a function that says by a module's name whether it is quantised, as transformers would decide."""
    if precision.quant == "none":
        return lambda module: False
    never = set() if precision.prequantised or precision.quantises_routers else set(architecture.bare_weights)
    if architecture.tied:
        never.add(HEAD)
    skipped = (HEAD,) if precision.skip_modules is None else precision.skip_modules
    is_skipped = skip_rule(skipped)
    is_multimodal = "text_config" in (base.config or {})

    def is_quantised(module: str) -> bool:
        # The list was written for whichever class was trained.
        names = (module, *multimodal_names(module)) if is_multimodal else (module,)
        return module not in never and not any(map(is_skipped, names))

    return is_quantised


def skip_rule(skipped: tuple[str, ...]) -> Callable[[str], bool]:
    """Returns a function that says whether an entry of `skip_modules` names a module.

    An entry does so if it ends the module's name, or matches a start of it that stops at a dot.
    """
    if not skipped:
        return lambda name: False
    skipped_start = re.compile(rf"(?:{'|'.join(map(_as_pattern, skipped))})(?:(?<=\.)|(?=\.|$))")
    return lambda name: bool(skipped_start.match(name)) or name.endswith(skipped)


def _as_pattern(entry: str) -> str:
    """Returns an entry of `skip_modules` as a regular expression: itself if it is one, and otherwise escaped."""
    try:
        return re.compile(f"(?:{entry})").pattern
    except re.error:
        return re.escape(entry)
