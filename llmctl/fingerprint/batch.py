"""Tells whether an engine may add to a batch that has begun."""

from collections.abc import Callable

from llmctl.engine.base import EngineInfo, OldFingerprints
from llmctl.engine.batch_fingerprint import batch_fingerprint
from llmctl.settings.begun import Begun


def can_resume(begun: Begun, info: EngineInfo, old_fingerprints: Callable[[str], OldFingerprints]) -> bool:
    """Returns whether an engine answers as the one that began a batch did.

    `old_fingerprints` takes a model's name. It is called only for a batch that 0.1.0 began.
    """
    if begun.fingerprint == batch_fingerprint(info, begun.demands):
        return True
    if not begun.is_from_0_1:
        return False
    from llmctl.fingerprint import old

    return old.matches(begun, info, old_fingerprints)
