import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl.core.errors import RequestError
from llmctl.core.events import Finish, PromptScores, TokenScore, Usage
from llmctl.core.request import Request, Sampling
from llmctl.remote.codec import decode, encode

keys = st.sampled_from(["tuple", "dict", "bytes", "Request", "EngineGone"]) | st.text()
leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=8)


@given(values)
@settings(deadline=None, database=None, max_examples=50)
def test_a_users_json_stays_json(value):
    request = Request(messages=[{"content": value}], sampling=Sampling(stop=("\ud83d",), logit_bias={5: -1.0}))
    line = encode(request)
    assert decode(line) == request and line.isascii() and b"\n" not in line


def test_events_and_errors_come_back_whole():
    score = TokenScore(7, b"\xe4", float("-inf"), (TokenScore(8, b"", -0.1),))
    events = [PromptScores((score,)), Finish("length", Usage(1, 2))]
    assert decode(encode(events)) == events
    error = decode(encode(RequestError("No.", "Mend it.", param="model", code="model_not_found")))
    assert (type(error), str(error), error.param, error.code) == (
        RequestError,
        "No. Mend it.",
        "model",
        "model_not_found",
    )


@pytest.mark.parametrize("line", [b"[", b'{"Popen":[]}', b'{"Text":[["other",1]]}', b"{}"])
def test_nothing_else_is_built(line):
    with pytest.raises(ValueError):
        decode(line)
