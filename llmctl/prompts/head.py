"""Writes the text that a head reads, as training did, and turns the head's outputs into an answer."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from llmctl.core.errors import RequestError
from llmctl.core.events import Confidence, Prompt
from llmctl.core.training import PAIR_MARK, Head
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
        prompt = _encode_plain(head, _split_pair(head, chat.prompt or ""), tokenizer)
    elif head.input.is_chat:
        chat = _with_answer_to_score(chat) if head.kind == "reward" else chat
        assert chat.messages
        prompt = encode_chat(chat, head.input.opens_answer and chat.messages[-1]["role"] != "assistant")
    else:
        texts = _plain_texts(head, chat)
        texts[0] = head.input.before + texts[0]
        texts[-1] += head.input.after
        prompt = _encode_plain(head, texts, tokenizer)
    return replace(prompt, ids=_without_padding(head, prompt.ids, tokenizer))


def cut_warning(prompt: Prompt) -> str | None:
    """Returns a warning if the head did not read all of a text."""
    return f"The text was cut to {prompt.cut_to:,} tokens, as long ones were in training." if prompt.cut_to else None


def _with_answer_to_score(chat: Chat) -> Chat:
    """Returns a chat that ends with the assistant's answer. A user may have written that after PAIR_MARK."""
    *earlier, last = chat.messages or []
    if last["role"] == "assistant":
        return chat
    question, mark, answer = last["content"].partition(PAIR_MARK)
    if last["role"] != "user" or not mark:
        message = "A reward model scores an answer, and there is none here."
        fix = f'Write "PROMPT{PAIR_MARK}ANSWER", or end the messages with the assistant\'s. A row needs a response.'
        raise RequestError(message, fix, param="messages", code="no_answer")
    exchange = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return replace(chat, messages=[*earlier, *exchange])


def _refuse_what_needs_writing(head: Head, chat: Chat) -> None:
    if not head.labels:
        message = "The bare base is an encoder with no head, so it cannot answer."
        raise RequestError(message, "Name one of the adapters.", param="model", code="unsupported")
    for name in _ONLY_FOR_WRITING:
        value = getattr(chat, name)
        if value is not None and value is not False and value != ():
            message = f"This model is {head.description}. It writes no text, so it takes no {name.replace('_', ' ')}."
            raise RequestError(message, param=name, code="unsupported")


def _plain_texts(head: Head, chat: Chat) -> list[str]:
    """Returns the text or the pair in a chat, for a head with no template: one message, and any answer to score."""
    messages = chat.messages or []
    if head.kind == "reward" and len(messages) == 1 and PAIR_MARK in (messages[0].get("content") or ""):
        messages = _with_answer_to_score(chat).messages or []
    roles = [message["role"] for message in messages]
    is_answer_to_score = not head.has_labels and roles == ["user", "assistant"]
    if chat.toolset.shown or (roles != ["user"] and not is_answer_to_score):
        message = "This model reads plain text, with no system prompt, tools or earlier turns."
        fix = "Send one message from the user. If training applied a chat template, give --template."
        raise RequestError(message, fix, param="messages", code="unsupported")
    texts = [message["content"] for message in messages]
    if not is_answer_to_score:
        return _split_pair(head, texts[0])
    return texts if head.input.is_pair else ["".join(texts)]


def _split_pair(head: Head, text: str) -> list[str]:
    """Returns the two texts that PAIR_MARK parts, or the whole text for a head that is known to read one."""
    texts = [text] if head.input.is_pair is False else text.split(PAIR_MARK, 1)
    if head.input.is_pair and len(texts) == 1:
        fix = f'Write "FIRST{PAIR_MARK}SECOND". For rows, give --prompt-field "{{first}}{PAIR_MARK}{{second}}".'
        raise RequestError("This model reads two texts, and there is one here.", fix, param="messages", code="no_pair")
    return texts


def _encode_plain(head: Head, texts: list[str], tokenizer: Tokenizer) -> Prompt:
    """Encodes a text or a pair as `tokenizer(*texts)` does, with the EOS that training added, and cut as it was."""
    if not any(texts):
        return Prompt("", [])
    trained = head.input
    eos = tokenizer.special_tokens.get("eos_token", "")
    if trained.adds_eos and not texts[-1].endswith(eos):
        texts = [*texts[:-1], texts[-1] + eos]
    limit = trained.max_tokens if trained.cuts else None
    if len(texts) == 1:
        ids = tokenizer.encode(texts[0], trained.special_tokens)
        if not limit or len(ids) <= limit:
            return Prompt(texts[0], ids)
    join = partial(tokenizer.join, keeps_end=trained.cuts == "start", special_tokens=trained.special_tokens)
    lengths = [len(tokenizer.encode(text, special_tokens=False)) for text in texts]
    joined = join(texts, lengths)
    if not limit or len(joined.ids) <= limit:
        return Prompt(PAIR_MARK.join(texts), joined.ids, token_types=joined.token_types)
    special_tokens = len(joined.ids) - sum(lengths)
    joined = join(texts, _longest_cut_first(lengths, room=max(limit - special_tokens, 0)))
    return Prompt(tokenizer.decode(joined.ids), joined.ids, token_types=joined.token_types, cut_to=limit)


def _longest_cut_first(lengths: list[int], room: int) -> list[int]:
    """Returns how many tokens each text keeps, by the tokenizers library's rule. The shorter may keep half the room."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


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
