"""A digest of JSON values and dataclasses. Stored files keep these digests, so the method must not change."""

import hashlib
import json
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any


def digest(*parts: Any) -> str:
    """Returns a hash of JSON values and dataclasses. The order of keys and of fields does not change it."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=set_fields).encode()).hexdigest()[:32]


def set_fields(value: Any) -> dict[str, Any]:
    """Returns a dataclass's fields by name, without those that are at their default or have `compare=False`.

    Adding a field to a dataclass thus changes no stored digest.
    """
    if not is_dataclass(value):
        raise TypeError(f"A {type(value).__name__} has no fingerprint.")
    values = {field: getattr(value, field.name) for field in fields(value) if field.compare}
    return {field.name: each for field, each in values.items() if each != _default(field)}


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
