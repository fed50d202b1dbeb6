"""Writes the text that a head reads, as training did, and turns the head's outputs into an answer."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llmctl.core.errors import RequestError
from llmctl.core.events import Confidence, Prompt
from llmctl.core.training import Head
from llmctl.prompts.messages import Chat
from llmctl.prompts.tokenizer import Tokenizer

_ONLY_FOR_WRITING = ("schema", "regex", "choices", "reference", "score_prompt", "logprobs", "images", "begun_answer")
_DIGITS = 6  # Of a score that is shown as text.


@dataclass(frozen=True)
class HeadAnswer:
    """What a head's outputs mean."""

    text: str
    probabilities: dict[str, float] | None = None
    confidence: Confidence | None = None
    score: float | list[float] | None = None


def head_prompt(head: Head, chat: Chat, tokenizer: Tokenizer, encode_chat: Callable[[Chat, bool], Prompt]) -> Prompt:
    """Returns a request's prompt, whose last token is the one that a decoder's head reads. Raises RequestError.

    `encode_chat` applies the chat template. Its second argument says whether to open the assistant's turn.
    """
    _refuse_what_needs_writing(head, chat)
    if isinstance(chat.prompt, list):
        prompt = Prompt(tokenizer.decode(chat.prompt), list(chat.prompt))
    elif chat.messages is None:
        prompt = _encode_plain(head, chat.prompt or "", tokenizer)
    elif head.input.is_chat:
        is_answered = chat.messages[-1]["role"] == "assistant"
        if head.kind == "reward" and not is_answered:
            message = "A reward model scores an answer, and these messages do not end with the assistant's."
            fix = "Give a conversation, or rows with a prompt and a response. --raw scores a text as it is."
            raise RequestError(message, fix, param="messages", code="no_answer")
        prompt = encode_chat(chat, head.input.opens_answer and not is_answered)
    else:
        prompt = _encode_plain(head, head.input.before + _plain_text(head, chat) + head.input.after, tokenizer)
    return Prompt(prompt.text, _without_padding(head, prompt.ids, tokenizer))


def _refuse_what_needs_writing(head: Head, chat: Chat) -> None:
    if not head.labels:
        message = "The bare base is an encoder with no head, so it cannot answer."
        raise RequestError(message, "Name one of the adapters.", param="model", code="unsupported")
    for name in _ONLY_FOR_WRITING:
        value = getattr(chat, name)
        if value is not None and value is not False and value != ():
            message = f"This model is {head.description}. It writes no text, so it takes no {name.replace('_', ' ')}."
            raise RequestError(message, param=name, code="unsupported")


def _plain_text(head: Head, chat: Chat) -> str:
    """Returns the text of a chat for a head that was trained with no template: one message, and any answer to score."""
    messages = chat.messages or []
    roles = [message["role"] for message in messages]
    is_answer_to_score = not head.has_labels and roles == ["user", "assistant"]
    if chat.toolset.shown or (roles != ["user"] and not is_answer_to_score):
        message = "This model reads one plain text, with no system prompt, tools or earlier turns."
        fix = "Send one message from the user. If training applied a chat template, give --template."
        raise RequestError(message, fix, param="messages", code="unsupported")
    return "".join(message["content"] for message in messages)


def _encode_plain(head: Head, text: str, tokenizer: Tokenizer) -> Prompt:
    """Encodes a text as `tokenizer(text)` does, with the EOS that training added."""
    if not text:
        return Prompt(text, [])
    eos = tokenizer.special_tokens.get("eos_token", "")
    if head.input.adds_eos and not text.endswith(eos):
        text += eos
    return Prompt(text, tokenizer.encode(text, head.input.special_tokens))


def _without_padding(head: Head, ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Drops the pad tokens that end a prompt, since transformers gives the head the last token that is not one.

    Where the pad token is the EOS, as trainers make it if there is no other, the head thus never saw a closing EOS.
    """
    if not head.skips_padding:
        return ids
    padding = pad_id(head, tokenizer)
    end = len(ids)
    while end > 1 and ids[end - 1] == padding:
        end -= 1
    return ids[:end]


def pad_id(head: Head, tokenizer: Tokenizer) -> int | None:
    """Returns the token that training padded with: the tokenizer's pad token, or the base's, or else the EOS."""
    named = tokenizer.added.get(tokenizer.special_tokens.get("pad_token", ""), head.pad_id)
    return tokenizer.eos_id if named is None else named


def read_outputs(head: Head, outputs: np.ndarray) -> HeadAnswer:
    """Returns the answer in a head's outputs: the likeliest label, each label that is likely, or a score."""
    logits = outputs.astype(np.float64)
    if not head.has_labels:
        shown = [float(f"{value:.{_DIGITS}g}") for value in logits]
        if len(logits) == 1:
            return HeadAnswer(json.dumps(shown[0]), score=float(logits[0]))
        return HeadAnswer(json.dumps(shown), score=logits.tolist())
    if head.kind == "multi_label":
        probabilities = np.exp(-np.logaddexp(0, -logits))
        text = ", ".join(label for label, logit in zip(head.labels, logits, strict=True) if logit >= 0)
        confidence = np.maximum(probabilities, 1 - probabilities).prod()  # That every label is decided rightly.
    else:
        probabilities = np.exp(logits - np.logaddexp.reduce(logits))
        text = head.labels[int(logits.argmax())]
        confidence = probabilities.max()
    return HeadAnswer(text, dict(zip(head.labels, probabilities.tolist(), strict=True)), Confidence(float(confidence)))
