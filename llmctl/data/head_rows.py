"""Turns a row into what a head reads. Unlike a model that writes, a head may need the row's answer in its text."""

from dataclasses import replace
from typing import Any

from llmctl.core.request import Request
from llmctl.core.training import PAIR_MARK, Head, HeadInput
from llmctl.data import columns
from llmctl.data.columns import Chosen
from llmctl.data.conversations import NO_ANSWER, Answer, as_text, conversation_of, is_conversation, parsed_cell
from llmctl.data.examples import Example
from llmctl.data.row_view import Fields, first_of


def chosen_for_head(chosen: Chosen, head: Head | None) -> Chosen:
    """Returns the user's choice of keys, with the columns that a head reads where that names none."""
    return replace(chosen, head_prompts=prompts_read(head.input)) if head else chosen


def prompts_read(trained: HeadInput) -> tuple[str, ...]:
    """Returns the columns that a head read in training, and the usual pairs if it may read one, as --prompt-fields."""
    pairs = [] if trained.is_pair is False else columns.PAIRS
    usual = [f"{{{first}}}{PAIR_MARK}{{{second}}}" for first, second in pairs]
    return tuple(filter(None, [trained.prompt_field, *usual]))


def for_head(example: Example, head: Head, *, is_input_guessed: bool, raw: bool = False) -> Example:
    """Returns a row's example as this head is to get it. Raises RequestError.

    `is_input_guessed` says that training is not known to have used a chat template, so the row's own shape may decide.
    """
    values = example.values
    request = example.request
    if not head.has_labels and is_pair(example):
        return replace(example, request=side_of_pair(example, "chosen", head, is_input_guessed))
    # The whole text, with no answer split off. For a reward model that is a finished exchange.
    is_exchange = head.kind == "reward" and example.keys.prompt == ("text",) and not _is_answer_read(example, head)
    if is_exchange or ("text" in example.keys.prompt and request.messages is None):
        text = as_text(values["text"])
        as_message = Request(messages=[{"role": "user", "content": text}])
        whole = as_message if head.kind != "reward" and not raw else Request(prompt=text)
        return replace(example, request=replace(request, messages=whole.messages, prompt=whole.prompt))
    if not _is_answer_read(example, head):
        return example
    label = first_of(values, columns.LABEL)
    answer = Answer(as_text(values[label])) if label else NO_ANSWER
    return replace(example, request=_with_answer(request, example.answer), answer=answer)


def is_pair(example: Example) -> bool:
    """Returns whether a row has an answer that was chosen, and one that was rejected."""
    return all(example.values.get(side) for side in ("chosen", "rejected"))


def side_of_pair(example: Example, side: str, head: Head, is_input_guessed: bool) -> Request:
    """Returns the request that scores a preference row's "chosen" or "rejected". Raises RequestError."""
    values = example.values
    request = example.request
    value = values[side]
    turns = parsed_cell(value)
    turns = turns if isinstance(turns, list) else [turns]
    has_prompt = example.keys.prompt != ("chosen",)
    if is_conversation(turns):
        messages = conversation_of(turns, side)
        is_whole = not has_prompt or any(message["role"] == "user" for message in messages[:2])
        return replace(request, prompt=None, messages=messages if is_whole else [*(request.messages or []), *messages])
    if not has_prompt:
        return replace(request, messages=None, prompt=as_text(value))
    # TRL joins plain texts with no template.
    if is_input_guessed and head.input.adds_eos and _is_plain(values.get("prompt")):
        return replace(request, messages=None, prompt=values["prompt"] + as_text(value))
    return _with_answer(request, Answer(as_text(value)))


def _is_plain(prompt: Any) -> bool:
    return isinstance(prompt, str) and not is_conversation(parsed_cell(prompt))


def _is_answer_read(example: Example, head: Head) -> bool:
    """Returns whether a row's answer is a part of the text to score, and not the label that is expected."""
    if example.answer == NO_ANSWER:
        return False
    if head.kind == "reward":
        return example.keys.reference not in columns.LABEL
    is_closing_turn = example.keys.reference in columns.CONVERSATION
    return is_closing_turn and head.input.is_chat and example.reference not in head.labels


def _with_answer(request: Request, answer: Answer) -> Request:
    if request.messages is None:
        return replace(request, prompt=f"{request.prompt}{answer.text or ''}")
    turn: Fields = {"role": "assistant", "content": answer.text or ""}
    if answer.calls:
        turn["tool_calls"] = [{"type": "function", "function": call} for call in answer.calls]
    return replace(request, messages=[*request.messages, turn])
