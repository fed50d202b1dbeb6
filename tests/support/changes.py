"""Settings with one value changed to anything at all, for property tests."""

import copy

from hypothesis import strategies as st

ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def with_any_value(values, data):
    """`data` is hypothesis's."""
    changed = inner = copy.deepcopy(values)
    while True:
        key = data.draw(st.sampled_from(list(inner) if isinstance(inner, dict) else range(len(inner))))
        if not (isinstance(inner[key], dict | list) and inner[key] and data.draw(st.integers(0, 7))):
            inner[key] = data.draw(ANYTHING)
            return changed
        inner = inner[key]
