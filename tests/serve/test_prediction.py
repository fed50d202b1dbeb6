"""OpenAI's predicted outputs, through its own client."""

import openai
import pytest

from support.server import running_server

LETTERS = {str(token): 100 for token in range(67, 93)}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60, "logit_bias": LETTERS}


@pytest.fixture(scope="module")
def server(tiny_adapter, tmp_path_factory):
    with running_server("-a", f"tiny={tiny_adapter}", "--runner", "fast", cwd=tmp_path_factory.mktemp("cwd")) as server:
        yield server


def answer(server, **fields):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key or "unused") as client:
        return client.chat.completions.create(**CHAT, temperature=2, seed=1, **fields).choices[0].message.content


def test_a_prediction_right_or_wrong_changes_no_answer_and_the_metrics_count_guesses(server):
    text = answer(server)
    for content in (text, [{"type": "text", "text": text}], text[:30] + "#" + text[31:], "", "另一回事"):
        assert answer(server, prediction={"type": "content", "content": content}) == text
    drafted, accepted = (server.metric(f"spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted"))
    assert 0 < accepted <= drafted


@pytest.mark.parametrize("prediction", ["text", {"type": "other", "content": "a"}, {"type": "content", "content": 1}])
def test_a_bad_prediction_is_named(server, prediction):
    with pytest.raises(openai.BadRequestError, match="prediction"):
        answer(server, prediction=prediction)
