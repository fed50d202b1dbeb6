"""Finds a multiple-choice question's options, in whichever columns, and puts them below it as lettered lines."""

import re
from dataclasses import dataclass, replace
from itertools import zip_longest
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from llmctl.data import columns
from llmctl.data.conversations import Answer, as_text, parsed_cell
from llmctl.data.examples import Caveat, Example, ReadingVersion
from llmctl.data.row_view import Fields, RowView, first_of

_LISTS = ("choices", "options", "选项")
# A column for each option: A, option_a, OptionA, opa, 选项A, option_1, choice1 and so on.
_PREFIXES = ("option_", "option", "choice_", "choice", "op", "选项", "选项_")
_LETTERED = [[prefix + letter for letter in ascii_lowercase] for prefix in ("", *_PREFIXES)]
_NUMBERED = [[f"{prefix}{number}" for number in range(1, 27)] for prefix in _PREFIXES]
_AFTER_LABEL = r"\s*[.):．、：）]\s*"
_WORDING = (
    'The options are sent below the question, as "A. …", "B. …" and so on. '
    "If training worded them otherwise, say how with --prompt-field."
)
_FROM_ZERO = "An answer that is a number is taken as an option's place, so 0 is A."
_NO_SUCH_OPTION = (
    "An answer's number is past the last option, so this file may count from 1 where llmctl counts from 0. "
    "Write the answers as letters, or word the prompt with --prompt-field."
)


@dataclass(frozen=True)
class _Options:
    """The options of one question."""

    keys: list[str]  # The row's keys that hold the options.
    texts: dict[str, str]  # Each option's text, by its label.
    is_list: bool = False  # Whether they are a bare list, so that an answer may be an index.


def with_options(example: Example, row: RowView, prompt_name: str) -> Example:
    """Puts a row's options below its question, unless they are there already."""
    unused = row.unused(example.keys)
    options = _options_in_one_column(unused) or _options_in_columns(unused, example.answer.text)
    question = example.question
    if not options or question is None:
        return example
    example = example.using(prompt=options.keys)
    if prompt_name in columns.BARE_QUESTION:  # "3 or 4?" has its options, and still needs their letters.
        are_there = all(_is_listed(label, text, question) for label, text in options.texts.items())
    else:
        are_there = all(text in question for text in options.texts.values())
    if not are_there:
        lines = [_option_line(label, text) for label, text in options.texts.items()]
        example = example.with_question("\n".join([question, *lines])).read_since(ReadingVersion.THIRD)
        example = example.with_caveat(Caveat("options_worded", _WORDING))
    if options.is_list:
        example = _with_index_as_letter(example, row, options)
    return example


def _options_in_one_column(values: Fields) -> _Options | None:
    key = first_of(values, _LISTS)
    value = parsed_cell(values[key]) if key else None
    if key is None or not isinstance(value, list | dict):
        return None
    if isinstance(value, list) and all(map(_is_text, value)) and 2 <= len(value) <= len(ascii_uppercase):
        return _Options([key], dict(zip(ascii_uppercase, map(as_text, value), strict=False)), is_list=True)
    pairs = [(as_text(label), text) for label, text in _labelled(value) if text is not None]
    if len(pairs) >= 2 and all(re.fullmatch(r"[A-Za-z]|\d\d?", label) and _is_text(text) for label, text in pairs):
        return _Options([key], {label: as_text(text) for label, text in pairs})
    return None


def _labelled(value: list[Any] | Fields) -> list[tuple[Any, Any]]:
    """Returns each option's label and text, where the row gives the labels."""
    if isinstance(value, list):  # [{"label": "A", "text": …}, …]
        items = [item if isinstance(item, dict) else {} for item in value]
        return [(item.get("label", item.get("key")), item.get("text", item.get("value", []))) for item in items]
    if isinstance(value.get("label"), list) and isinstance(value.get("text"), list):  # ARC's and CommonsenseQA's.
        return list(zip(value["label"], value["text"], strict=False))
    return list(value.items())  # {"A": …, "B": …}


def _options_in_columns(values: Fields, reference: str | None) -> _Options | None:
    """Returns the options of a row that has a column for each, such as A, B and C."""
    for series in (*_LETTERED, *_NUMBERED):
        if series[0] not in values:
            continue
        keys = []
        for key, next_key in zip_longest(series, series[1:]):
            if key in values:
                keys.append(key)
            elif next_key not in values:  # One blank cell among the options does not end them.
                break
        texts = {ascii_uppercase[series.index(key)]: as_text(values[key]) for key in keys}
        if len(keys) >= 2 and (keys[0] != "a" or _are_options(texts, reference)):
            return _Options(keys, texts)
    return None


def _are_options(texts: dict[str, str], reference: str | None) -> bool:
    """Returns whether the columns "a", "b" and so on are options. They may as well be the terms of a sum."""
    are_several = len(texts) > 2
    has_words = any(letter.isalpha() for text in texts.values() for letter in text)
    if reference is None:
        return are_several or has_words
    if re.match(rf"\W*[{''.join(texts)}]+(?![A-Z])", reference.upper()):
        return True
    return are_several and (has_words or reference in texts.values())


def _with_index_as_letter(example: Example, row: RowView, options: _Options) -> Example:
    """Turns an answer such as MMLU's 2 into C. A number that is one of the options is left as it is."""
    number = example.answer.text or ""
    if not re.fullmatch(r"[0-9]{1,2}", number):
        return example
    listed = parsed_cell(row.values[options.keys[0]])
    if row.values.get(example.keys.reference or "", number) in listed:
        return example
    if int(number) >= len(listed):
        return example.with_caveat(Caveat("no_such_option", _NO_SUCH_OPTION, spoils_prompt=True))
    example = replace(example, answer=Answer(ascii_uppercase[int(number)]))
    return example.with_caveat(Caveat("answer_is_index", _FROM_ZERO))


def _option_line(label: str, text: str) -> str:
    """Returns an option with its label in front, once."""
    return text if re.match(rf"[(（]?{label}\s*(\.\s|\.(?![A-Za-z0-9])|[):．、：）])", text) else f"{label}. {text}"


def _is_listed(label: str, text: str, question: str) -> bool:
    """Returns whether the question already has this option after its label."""
    if _option_line(label, text) == text:
        return text in question
    texts_before = question.split(text)[:-1] if text else []
    return any(re.search(rf"{label}{_AFTER_LABEL}\Z", before[-8:]) for before in texts_before)


def _is_text(value: Any) -> bool:
    return isinstance(value, str | int | float)
