"""Which special tokens an answer shows, and what is said when hiding them explains it."""

import json

import pytest

from llmctl.core.request import Request, Sampling
from llmctl.remote.openai import Reply
from support.prompting import babble, chat, joined, make_prompter, read, write_byte_level


@pytest.fixture(scope="module")
def prompter(tmp_path_factory):
    folder = write_byte_level(tmp_path_factory.mktemp("labels"), specials=["<|glad|>", "<pad>"], pad_token="<pad>")
    return make_prompter(folder, template="chatml", system="Answer <|glad|> if so.")


def answer(prompter, text, request):
    events, reader = read(prompter, request, prompter.tokenizer.encode_continuation(text))
    return "".join(text for _, text in joined(events)), reader.warning(cut_off=not reader.finished)


@pytest.mark.parametrize(
    ("skip", "shown"), [(None, "a<|glad|>"), (True, "a"), (False, "a<|glad|><pad><s><|im_start|>")]
)
def test_skip_special_tokens(prompter, skip, shown):
    for request in (chat("Q", skip_special_tokens=skip), Request(prompt="Q", skip_special_tokens=skip)):
        assert answer(prompter, "a<|glad|><pad><s><|im_start|><|im_end|>b", request) == (shown, None)


def test_a_shown_token_can_be_a_stop_string(prompter):
    assert answer(prompter, "a<|glad|>b", chat("Q", sampling=Sampling(stop=("d|>",)))) == ("a<|gla", None)


@pytest.mark.parametrize("skip", [None, True, False])
def test_a_schema_allows_a_special_token_only_where_it_is_shown(prompter, skip):
    request = chat("Q", schema={"type": "string"}, skip_special_tokens=skip)
    constraint = prompter.constraint(request, prompter.render(request))
    constraint.accept(*prompter.encode('"'))
    allowed = [bool(constraint.allowed()[prompter.tokenizer.added[text]]) for text in ("<|glad|>", "<|im_start|>")]
    assert allowed == [not skip, skip is False]
    [(_, text)] = babble(prompter, chat("Q", schema={"enum": ["<|glad|>"]}, skip_special_tokens=skip), 0)
    assert json.loads(text) == "<|glad|>"


def test_an_answer_of_hidden_tokens_alone_is_explained(prompter):
    text, warning = answer(prompter, "<|glad|>\n<|im_end|>", chat("Q", skip_special_tokens=True))
    assert (text, "empty" in warning, "<|glad|>" in warning) == ("\n", True, True)
    assert "<|im_start|>" in answer(prompter, "<think>So.</think><|im_start|><|im_end|>", chat("Q"))[1]
    assert "id 9999" in read(prompter, chat("Q"), [9999])[1].warning(cut_off=True)
    assert answer(prompter, "<|im_end|>", chat("Q")) == ("", None)


def test_an_answer_that_ran_on_past_a_hidden_token_is_explained(prompter):
    assert "running on past the hidden token <pad>" in answer(prompter, "Hi.<pad>Hi.<pad>H", chat("Q"))[1]
    assert answer(prompter, "Hi.Hi.H", chat("Q"))[1] is None
    assert answer(prompter, "Hi.<|im_end|>H", chat("Q", sampling=Sampling(ignore_eos=True))) == ("Hi.H", None)


@pytest.mark.parametrize(("content", "tokens", "warns"), [("", 2, True), ("", 1, False), ("Yes", 2, False)])
def test_an_empty_answer_from_another_server_is_explained(content, tokens, warns):
    reply = Reply()
    choice = {"message": {"content": content}, "finish_reason": "stop"}
    list(reply.read({"choices": [choice], "usage": {"completion_tokens": tokens}}))
    assert ("skip_special_tokens" in (reply.close()[-1].warning or "")) == warns
