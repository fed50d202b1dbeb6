"""Hypothesis strategies that spoil a good input in a few places, so that most of it still parses."""

import ast
import copy
from random import Random

from hypothesis import strategies as st

_ODD = [None, True, False, 0, -1, 1, 1.5, 2**31, 2**70, 10**400, 1e308, float("nan"), float("inf"), [], {}, [[]], [{}]]
_ODD += [
    "",
    " ",
    "x",
    "0",
    "(",
    "a{99999999999}",
    "\0",
    "\ud83d",
    "好",
    "../x",
    "x" * 5000,
    [None],
    [1],
    ["x"],
    {"x": 1},
]
_SCRAPS = [
    b"[" * 3000,
    b'{"a":' * 3000,
    b"9" * 5000,
    b"\0",
    b"\xff",
    b"\xff\xfe",
    b"\r",
    b"\n",
    *(b"%c" % c for c in b"\"'\\,:=&*!"),
]


def _slots(value):
    """Every (container, key) inside a value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _slots(value[key])


@st.composite
def values(draw, good):
    """A JSON value with parts removed, or replaced by odd ones or by others of its own."""
    value = copy.deepcopy(good)
    for _ in range(draw(st.integers(1, 3))):
        if slots := list(_slots(value)):
            (holder, key), (other, place) = draw(st.sampled_from(slots)), draw(st.sampled_from(slots))
            how = draw(st.integers(0, 5))
            if how == 0:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(other[place] if how == 1 else draw(st.sampled_from(_ODD)))
    return value


@st.composite
def data(draw, good):
    spoilt = bytearray(good)
    for _ in range(draw(st.integers(1, 3))):
        start, length = draw(st.integers(0, len(spoilt))), draw(st.sampled_from([0, 0, 1, 1, 8, 10**6]))
        spoilt[start : start + length] = draw(st.sampled_from(_SCRAPS) | st.binary(max_size=3))
    return bytes(spoilt)


def files(good, dump):
    """The bytes of a file that `dump` writes, spoilt before or after it does."""
    return values(good).map(lambda value: dump(value).encode(errors="surrogatepass")) | data(dump(good).encode())


_ODD_CODE = [
    "None",
    "-1",
    "0",
    "1e999",
    "10**400",
    "True",
    "''",
    "'\\0'",
    "'\\ud83d'",
    "'{'",
    "'%('",
    "'*'",
    "b'x'",
    "...",
]
_ODD_CODE += ["[]", "{}", "()", "(1, [])", "{1: 2}", "[[1]]", "lambda: 0", "unknown", "Path('/')", "'a' * 90000"]


def mixed_up(source, random):
    """Python with a few of its expressions or statements replaced, by odd ones or by others of its own."""
    tree = ast.parse(source)
    places = []  # Each list or attribute that holds a node, with the node's place in it.
    for parent in ast.walk(tree):
        for name, child in ast.iter_fields(parent):
            is_list = isinstance(child, list)
            places += [(child, index) for index in range(len(child))] if is_list else [(vars(parent), name)]
    statements = [(holder, key) for holder, key in places if isinstance(holder[key], ast.stmt)]
    expressions = [(holder, key) for holder, key in places if isinstance(holder[key], ast.expr)]
    for _ in range(random.randint(1, 3 + len(expressions) // 100)):
        among = statements if random.random() < 0.2 else expressions
        (holder, key), (other, place) = random.choice(among), random.choice(among)
        is_odd = among is expressions and random.random() < 0.5
        holder[key] = ast.parse(random.choice(_ODD_CODE), mode="eval").body if is_odd else copy.deepcopy(other[place])
    try:
        return ast.unparse(tree)
    except (AttributeError, ValueError):  # An f-string got a part that cannot be written.
        return source


def programs(good):
    return st.integers().map(lambda seed: mixed_up(good, Random(seed)))
