"""Finds the prompt and the reference answer in a row, whichever trainer it was written for."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from llmctl.data import columns
from llmctl.data.conversations import bad_row, history_of, messages_of, split_answer, structured, text_of, tools_of
from llmctl.request import Message, Request, Sampling

Fields = dict[str, Any]

_TEXT_ONLY = (
    'Rows with only "text" are sent whole and with no template, so an answer inside one reaches the prompt. '
    'If "text" is just the question, pass --prompt-field text.'
)
TEXT_PAIR = '"prompt" goes through the chat template. If TRL trained on these prompt/completion rows, pass --raw.'


@dataclass(frozen=True)
class Example:
    """What a row asks, and what it expects."""

    request: Request
    reference: str | None = None
    later_turns: tuple[str, ...] = ()  # MT-bench: asked one by one, each after the answer to the last.
    model_hint: str | None = None  # A "model" field, which may name a hosted model and not one of ours.
    caveat: str | None = None  # Something about this kind of row that the user should hear once.

    def as_raw(self) -> "Example":
        """With no template. Raises RequestError for anything more than one message from the user."""
        messages = self.request.messages
        if messages is None:
            return self
        if len(messages) > 1 or messages[0]["role"] != "user" or self.later_turns or self.request.tools:
            raise bad_row("--raw needs a single prompt, and this row is a conversation.")
        request = replace(self.request, messages=None, prompt=messages[0]["content"])
        return replace(self, request=request, caveat=None if self.caveat == TEXT_PAIR else self.caveat)


def example_of(row: Fields, prompt_field: str | None = None) -> Example:
    """Raises RequestError."""
    fields = {columns.plain(name): value for name, value in row.items() if not _is_empty(value)}
    name = _prompt_name(row, fields, prompt_field)
    if media := next((key for key in columns.MEDIA if key in fields and not prompt_field), None):
        raise bad_row(f'The row has "{media}", and only text can be sent.')
    example = _read(fields, name, chosen=prompt_field is not None)
    request = replace(
        example.request,
        sampling=_sampling(fields),
        model=text_of(fields.get("adapter"), "adapter") or None,
        tools=tools_of(fields["tools"]) if "tools" in fields and example.request.messages else None,
    )
    hint = fields.get("model")
    return replace(example, request=request, model_hint=hint if isinstance(hint, str) else None)


def _prompt_name(row: Fields, fields: Fields, prompt_field: str | None) -> str:
    wanted = [columns.plain(prompt_field)] if prompt_field else columns.PROMPT
    if name := next((name for name in wanted if name in fields), None):
        return name
    if not prompt_field and "chosen" in fields and "rejected" in fields:
        return "chosen"
    if empty := next((name for name in row if columns.plain(name) in wanted), None):
        raise bad_row(f'"{empty}" is empty.')
    keys = ", ".join(f"{name!r:.40}" for name in list(row)[:12]) or "none"
    if prompt_field:
        raise bad_row(f"The row has no {prompt_field!r}; its keys are {keys}.")
    raise bad_row(f"The row has no prompt; its keys are {keys}.", "Name the right one with --prompt-field.")


def _read(fields: Fields, name: str, chosen: bool) -> Example:
    value = fields[name]
    others = {key: item for key, item in fields.items() if key != name}
    if name == "chosen" and not chosen:
        return _shared_start(fields)
    if name == "text" and not chosen:
        return Example(Request(prompt=text_of(value, name)), caveat=_TEXT_ONLY)
    if name in columns.CONVERSATION or is_conversation(value):
        messages, answer = split_answer(messages_of(value, name))
        return Example(_chat(others, messages), answer or _reference(others))
    if name == "turns":
        turns = structured(value, name)
        if not isinstance(turns, list) or not turns:
            raise bad_row('"turns" must be a list of the user\'s messages.')
        first, *later = (text_of(turn, name) for turn in turns)
        return Example(_chat(others, [{"role": "user", "content": first}]), _reference(others), tuple(later))
    message: Message = {"role": "user", "content": text_of(value, name)}
    if name == "instruction":
        extra = text_of(others.pop("input", None) or others.pop("context", None), "input")
        message["alpaca"] = {"instruction": message["content"], "input": extra}
        message["content"] += f"\n{extra}" if extra else ""
    caveat = None if chosen else _caveat(others, name)
    return Example(_chat(others, [message]), _reference(others), caveat=caveat)


def _caveat(others: Fields, name: str) -> str | None:
    if unsent := next((key for key in (*columns.QUESTION, "context", "choices", "options") if key in others), None):
        return f'"{name}" is taken as the prompt, and "{unsent}" is not sent. --prompt-field picks another.'
    return TEXT_PAIR if name == "prompt" and "completion" in others else None


def _chat(fields: Fields, messages: list[Message]) -> Request:
    if not any(message["role"] != "system" for message in messages):
        raise bad_row("The conversation has no message to answer.")
    system = messages[:1] if messages[0]["role"] == "system" else []
    history = history_of(fields["history"]) if "history" in fields else []
    rest = messages[len(system) :]
    if not system and "system" in fields:
        system = [{"role": "system", "content": text_of(fields["system"], "system")}]
    return Request(messages=system + history + rest)


def _shared_start(fields: Fields) -> Example:
    """A preference pair with no prompt of its own."""
    chosen, rejected = fields["chosen"], fields["rejected"]
    if isinstance(chosen, str) and isinstance(rejected, str):
        # Back to the end of a word, so that the answer starts as a tokenizer would start it.
        prompt = re.split(r"\s[!-~]*\Z", chosen[: _shared_length(chosen, rejected)])[0]
        if not prompt or chosen == rejected:
            raise bad_row('The row has no "prompt", and "chosen" and "rejected" do not show where one ends.')
        return Example(Request(prompt=prompt), chosen[len(prompt) :])
    messages, other = messages_of(chosen, "chosen"), messages_of(rejected, "rejected")
    prompt_messages, answer = split_answer(messages[: _shared_length(messages, other) + 1])
    return Example(_chat(fields, prompt_messages), answer)


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))


def _reference(fields: Fields) -> str | None:
    name = next((name for name in columns.REFERENCE if name in fields), None)
    if name is None:
        return None
    value = fields[name]
    if is_conversation(value) or is_conversation([value]):
        messages = messages_of(value if isinstance(value, list) else [value], name)
        return split_answer(messages if name == "chosen" else messages[:1])[1]
    if isinstance(value, list) and isinstance(value[0], str) and name in ("reference", "answers", "targets"):
        return value[0] or None
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _sampling(fields: Fields) -> Sampling:
    return Sampling(**{to: _setting(fields[name], to) for name, to in columns.SAMPLING.items() if name in fields})


def _setting(value: Any, name: str) -> Any:
    """Every cell of a table is text, and pandas writes whole numbers as 64.0."""
    if isinstance(value, str) and (name != "stop" or value.startswith('["')):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower() if name == "ignore_eos" else value)
    if isinstance(value, str) and name != "stop" and re.fullmatch(r"[-+]?\d*[.,]\d{1,2}|0,\d+|\+\d+", value):
        value = float(value.replace(",", "."))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def _is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())
