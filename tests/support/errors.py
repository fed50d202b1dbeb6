"""Checks an error by its code, since its wording may change."""

from contextlib import contextmanager

import pytest

from llmctl.core.errors import LlmctlError


@contextmanager
def raises_code(code, *names, kind=LlmctlError):
    """Expects an error with this code or subcode. Its text must hold the `names`, such as flags and columns."""
    with pytest.raises(kind) as caught:
        yield caught
    assert code in (caught.value.code, caught.value.subcode), caught.value
    assert [name for name in names if name not in str(caught.value)] == [], caught.value
