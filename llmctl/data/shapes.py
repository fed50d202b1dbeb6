"""The shapes that a row's prompt comes in.

`SHAPES`, at the end, is a table of how to recognise each shape and how to read it. A new shape is one entry there. If
its prompt is under a new key, that key goes in `columns.PROMPT`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from llmctl.core.request import Message, Request
from llmctl.core.sequences import shared_length
from llmctl.core.training import PLACE
from llmctl.data import columns
from llmctl.data.conversations import (
    NO_ANSWER,
    Answer,
    as_text,
    bad_row,
    content_of,
    conversation_of,
    is_conversation,
    is_structured,
    split_answer,
    structured,
    text_of,
)
from llmctl.data.examples import TEXT_ONLY, Caveat, Example, Keys, ReadingVersion
from llmctl.data.pictures import TAG, count_images
from llmctl.data.row_view import RowView, first_of

_TURN_END_CHARS = 24  # Room after a finished text's answer, for a token that ends the turn.


@dataclass(frozen=True)
class RowShape:
    """One way in which rows hold a prompt. Both functions take the row, and the name of its prompt's key."""

    fits: Callable[[RowView, str], bool]
    read: Callable[[RowView, str], Example]
    is_question: bool = False  # Other columns may hold more of the prompt: options, or a text to answer from.
    is_conversation: bool = False  # The prompt's key holds all that a trainer would send.


def find_shape(row: RowView) -> tuple[RowShape, str]:
    """Returns a row's shape and the name of its prompt's key. Raises RequestError if it has no prompt."""
    name = _prompt_name(row)
    return next(shape for shape in SHAPES if shape.fits(row, name)), name


def _prompt_name(row: RowView) -> str:
    """Returns the key that --prompt-field names, or else the usual one. Raises RequestError if it has no value."""
    values = row.free_values
    if row.chosen.prompt:
        wanted = [columns.plain(name) for name in row.chosen.prompt_names]
        name = first_of(values, wanted)
    else:
        wanted = list(columns.PROMPT)
        name = _usual_prompt_name(row)
    if name:
        return name
    if empty := next((name for name in wanted if row.has([name])), None):
        raise bad_row(f'"{row.spelling(empty)}" is empty.')
    fix = "Name the right one with --prompt-field."
    if image := first_of(values, columns.IMAGES):
        fix = f'Give one with --prompt-field "{{{image}}}Describe it."'
    raise bad_row(f"The row has no prompt; its keys are {row.listed_keys()}.", fix)


def _usual_prompt_name(row: RowView) -> str | None:
    """Returns the first of the usual keys for a prompt that has a value, if any has."""
    values = row.free_values
    # A column of plain text or a count may well be named "Conversation", "Messages" or "Turns".
    unstructured = [name for name in (*columns.CONVERSATION, "turns") if not is_structured(values.get(name))]
    name = first_of(values, (name for name in columns.PROMPT if name not in unstructured))
    if name == "query" and _is_text_to_sql(row):
        return "question"
    if {"chosen", "rejected"} <= values.keys() and name in (None, *columns.PASSAGE[1:]):
        return "chosen"
    return name or next((name for name in unstructured if isinstance(values.get(name), str)), None)


def _is_text_to_sql(row: RowView) -> bool:
    """Returns whether the query answers the question, as in Spider. ms-swift's rows have a query and a response."""
    has_both = {"query", "question"} <= row.values.keys()
    return has_both and not row.has(columns.REFERENCE) and not row.chosen.reference


def _is_finished_text(row: RowView, name: str) -> bool:
    """Returns whether "text" is a whole row with its answer written in, and not something to label or sum up."""
    if name != "text" or row.chosen.prompt:
        return False
    values = row.free_values
    answer = values.get(first_of(values, columns.WRITTEN) or "")
    if isinstance(answer, str):
        ending = text_of(values[name], name)[-len(answer) - _TURN_END_CHARS :]
        if answer.strip() in ending:
            return True
    return not row.chosen.reference and not row.has((*columns.REFERENCE, *columns.OF_PASSAGE))


def _is_conversation(row: RowView, name: str) -> bool:
    value = row.values[name]
    return is_conversation(value) or (name in columns.CONVERSATION and is_structured(value))


def _read_template(row: RowView, name: str) -> Example:
    """Fills in the {names} of --prompt-field. A column of images leaves a tag for each, and is read later."""

    def filling(place: re.Match[str]) -> str:
        key = columns.plain(place[1])
        value = row.values.get(key, "")
        return TAG * count_images(value, key) if key in columns.IMAGES and value else as_text(value)

    text = PLACE.sub(filling, (row.chosen.prompt or "").replace("\\n", "\n"))
    keys = dict.fromkeys(map(columns.plain, row.chosen.prompt_names))
    return _user_example(text, [key for key in keys if key in row.values and key not in columns.IMAGES])


def _read_preference(row: RowView, name: str) -> Example:
    """Takes the start that "chosen" and "rejected" share as the prompt."""
    chosen = row.values["chosen"]
    rejected = row.values["rejected"]
    keys = Keys(prompt=("chosen",), reference="chosen", other=("rejected",))
    if isinstance(chosen, str) and isinstance(rejected, str):
        # The prompt is cut back to the end of a word, so that the answer starts where a token would.
        prompt = re.split(r"\s[!-~]*\Z", chosen[: shared_length(chosen, rejected)])[0]
        if not prompt or chosen == rejected:
            raise bad_row('The row has no "prompt", and "chosen" and "rejected" do not show where one ends.')
        return Example(Request(prompt=prompt), Answer(chosen[len(prompt) :]), keys=keys)
    messages = conversation_of(chosen, "chosen")
    shared = shared_length(messages, conversation_of(rejected, "rejected"))
    asked, answer = split_answer(messages[: shared + 1])
    return Example(_chat_request(asked), answer, keys=keys)


def _read_finished_text(row: RowView, name: str) -> Example:
    example = Example(Request(prompt=text_of(row.values[name], name)), keys=Keys(prompt=(name,)))
    return example.with_caveat(Caveat("text_only", TEXT_ONLY, spoils_prompt=True))


def _read_conversation(row: RowView, name: str) -> Example:
    asked, answer = split_answer(conversation_of(row.values[name], name))
    return Example(
        _chat_request(asked), answer, keys=Keys(prompt=(name,), reference=None if answer == NO_ANSWER else name)
    )


def _read_turns(row: RowView, name: str) -> Example:
    """Reads MT-bench's list, in which every turn is the user's."""
    turns = structured(row.values[name], name)
    if not isinstance(turns, list) or not turns:
        raise bad_row('"turns" must be a list of the user\'s messages.')
    first, *later = (text_of(turn, name) for turn in turns)
    return replace(_user_example(first, [name]), later_turns=tuple(later))


def _read_alpaca(row: RowView, name: str) -> Example:
    """Joins the instruction and its input, and keeps both for a template that gives each a section."""
    instruction = content_of(row.values[name], name)
    if not isinstance(instruction, str):
        return _user_example(instruction, [name])
    input_name = first_of(row.free_values, ["input", "context"])
    extra = text_of(row.values[input_name], "input") if input_name else ""
    message = {
        "role": "user",
        "content": f"{instruction}\n{extra}" if extra else instruction,
        "alpaca": {"instruction": instruction, "input": extra},
    }
    return Example(_chat_request([message]), keys=Keys(prompt=(name, input_name) if input_name else (name,)))


def _read_question(row: RowView, name: str) -> Example:
    example = _user_example(content_of(row.values[name], name), [name])
    was_misread = name == "text" or (name == "question" and _is_text_to_sql(row))
    return example.read_since(ReadingVersion.SECOND) if was_misread and not row.chosen.prompt else example


def _user_example(content: Any, names: list[str]) -> Example:
    """Returns an example with one message from the user, which was made from the keys `names`."""
    return Example(_chat_request([{"role": "user", "content": content}]), keys=Keys(prompt=tuple(names)))


def _chat_request(messages: list[Message]) -> Request:
    if all(message["role"] == "system" for message in messages):
        raise bad_row("The conversation has no message to answer.")
    return Request(messages=messages)


# A row has the first shape that fits it.
SHAPES = (
    # --prompt-field "Translate {text} into {language}."
    RowShape(lambda row, name: row.chosen.is_template, _read_template),
    # {"chosen": …, "rejected": …}, with no prompt of its own
    RowShape(lambda row, name: name == "chosen" and not row.chosen.prompt, _read_preference, is_conversation=True),
    # {"text": "[INST] Hi [/INST] Hello"}
    RowShape(_is_finished_text, _read_finished_text),
    # {"messages": […]}, or ShareGPT's {"conversations": […]}
    RowShape(_is_conversation, _read_conversation, is_conversation=True),
    # MT-bench's {"turns": ["Hi", "Why?"]}
    RowShape(lambda row, name: name == "turns" and is_structured(row.values[name]), _read_turns),
    # Alpaca's {"instruction": …, "input": …}
    RowShape(lambda row, name: name == "instruction" and row.has(["input"]), _read_alpaca),
    # {"instruction": …}, perhaps with a "context"
    RowShape(lambda row, name: name == "instruction", _read_alpaca, is_question=True),
    # {"prompt": …}, {"question": …} and all the others
    RowShape(lambda row, name: True, _read_question, is_question=True),
)
