"""Adds what lies beside a prompt in its row: a system prompt, earlier turns, tools, and a text to answer from."""

from dataclasses import replace
from typing import Any

from llmctl.data import columns
from llmctl.data.conversations import as_text, conversation_of, is_structured, parsed_cell, text_of, tools_of
from llmctl.data.examples import Caveat, Example, ReadingVersion
from llmctl.data.multiple_choice import with_options
from llmctl.data.pictures import shown_text
from llmctl.data.row_view import RowView, first_of


def with_earlier_turns(example: Example, row: RowView) -> Example:
    """Puts the row's system prompt and history before its messages. A "History" of plain text is only data."""
    messages = example.request.messages
    if messages is None or not row.has(["history", *columns.SYSTEM]):
        return example
    unused = row.unused(example.keys)
    system = messages[:1] if messages[0]["role"] == "system" else []
    rest = messages[len(system) :]
    if is_structured(unused.get("history")):
        rest = conversation_of(unused["history"], "history") + rest
        example = example.using(prompt=["history"])
    if not system and (name := first_of(unused, columns.SYSTEM)):
        system = [{"role": "system", "content": text_of(unused[name], "system")}]
        example = example.using(prompt=[name])
        if name != "system":
            example = example.read_since(ReadingVersion.SECOND)
    return replace(example, request=replace(example.request, messages=system + rest))


def with_tools(example: Example, row: RowView) -> Example:
    """Offers the row's functions to the model. "Tools" that are plain text, or a list of names, are only data."""
    if example.request.messages is None or not row.has(["tools", "functions"]):
        return example
    unused = row.unused(example.keys)
    if is_structured(unused.get("tools")) and not _is_list_of(parsed_cell(unused["tools"]), str):
        name = "tools"
    elif _are_functions(parsed_cell(unused.get("functions"))):
        name = "functions"  # OpenAI's older word for them.
        example = example.read_since(ReadingVersion.THIRD)
    else:
        return example
    return replace(example, request=replace(example.request, tools=tools_of(unused[name]))).using(other=[name])


def with_rest_of_question(example: Example, row: RowView, prompt_name: str) -> Example:
    """Joins a question with the texts that it is about, and then with its options.

    Options have a usual wording. Other texts have none, so compare will not judge by the guess that is made here.
    """
    question = example.question
    missing = _unsent_columns(example, row)
    above = []
    below = []
    if prompt_name == "instruction":
        below = [name for name in missing if name in (*columns.BACKGROUND, *columns.BARE_QUESTION)]
    elif prompt_name in columns.BARE_QUESTION:
        above = [name for name in missing if name in (*columns.BACKGROUND, "input")]
    if question is None or not (above or below):
        return with_options(example, row, prompt_name)

    texts = {name: _paragraphs(row.values[name]) for name in (*above, *below)}
    text = "\n\n".join([*(texts[name] for name in above), question, *(texts[name] for name in below)])
    keys = replace(example.keys, prompt=(*above, *example.keys.prompt, *below))
    example = replace(example.with_question(text), keys=keys).read_since(ReadingVersion.THIRD)
    example = with_options(example, row, prompt_name)
    message = f'"{next(iter(texts))}" is sent with "{prompt_name}", but how training joined them is not known.'
    return example.with_caveat(
        Caveat("wording_guessed", f"{message} {_prompt_field_advice(example, [])}", spoils_prompt=True)
    )


def with_unsent_named(example: Example, row: RowView, prompt_name: str, is_conversation: bool) -> Example:
    """Adds a caveat if a part of the row that a question needs is not in the prompt."""
    missing = _unsent_columns(example, row)
    if is_conversation:  # A trainer sends a conversation as it is, and a question beside one is a copy.
        missing = [name for name in missing if name not in columns.QUESTION]
    elif "prompt" in missing and _is_written_in(row.values[prompt_name], as_text(row.values["prompt"])):
        missing.remove("prompt")  # It is the instruction as a template renders it.
    if not missing:
        return example
    message = f'"{prompt_name}" is taken as the prompt, and "{missing[0]}" is not sent.'
    if not is_conversation:
        message += " " + _prompt_field_advice(example, missing)
    return example.with_caveat(Caveat("not_sent", message, spoils_prompt=not is_conversation))


def _unsent_columns(example: Example, row: RowView) -> list[str]:
    """Names the columns that a question would need, and whose text is nowhere in the prompt."""
    unused = row.unused(example.keys)
    names = [name for name in unused if name in columns.BESIDE_QUESTION]
    if "a" in names:  # It is the first of a question's options.
        names += [letter for letter in "bcdefghij" if letter in unused]
    if not names:
        return []
    messages = example.request.messages or [{"content": example.request.prompt}]
    sent = "\n".join(shown_text(message["content"]) for message in messages)
    return [name for name in names if not _is_written_in(unused[name], sent)]


def _prompt_field_advice(example: Example, missing: list[str]) -> str:
    """Suggests a --prompt-field that names every part of the prompt."""
    parts = [name for name in example.keys.prompt if name not in (*columns.SYSTEM, "history")]
    above = [name for name in missing if name in columns.BACKGROUND]
    below = [name for name in missing if name not in above]
    places = [f"{name.upper()}. {{{name}}}" if len(name) == 1 else f"{{{name}}}" for name in (*above, *parts, *below)]
    template = "\\n".join(places)
    return f'Pass --prompt-field "{template}", worded as in training.'


def _is_written_in(value: Any, text: str) -> bool:
    """Returns whether a value, or each item of a list, is written in the text, whatever the spacing."""
    words = " ".join(text.split())
    items = value if isinstance(value, list) else [value]
    return all(" ".join(as_text(item).split()) in words for item in items)


def _paragraphs(value: Any) -> str:
    parsed = parsed_cell(value)
    return "\n\n".join(parsed) if _is_list_of(parsed, str) else as_text(value)


def _are_functions(value: Any) -> bool:
    return _is_list_of(value, dict) and all("name" in item for item in value)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)
