"""Finds the prompt and the reference answer in a row, whichever trainer it was written for."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.data import columns
from llmctl.data.columns import UNCHOSEN, Chosen
from llmctl.data.conversations import (
    NO_ANSWER,
    Answer,
    bad_row,
    content_of,
    history_of,
    messages_of,
    split_answer,
    structured,
    text_of,
    tools_of,
)
from llmctl.data.examples import TEXT_ONLY, TEXT_PAIR, Caveat, Example, Keys
from llmctl.data.pictures import TAG, UNFILLED, count_places, images_in, with_images
from llmctl.errors import RequestError
from llmctl.images import names_image
from llmctl.prompts.messages import has_images
from llmctl.request import Message, Request, Sampling

Fields = dict[str, Any]

_TURN_END_CHARS = 24
_UNDESIRABLE = "Rows whose label is false hold an answer to avoid, as in KTO, so they have no reference."


class _Reading:
    """Takes a row's fields as it uses them, so that what is left can be named."""

    def __init__(self, row: Fields, chosen: Chosen, folder: Path) -> None:
        self._row, self._chosen, self._folder = row, chosen, folder
        self.left = {columns.plain(name): value for name, value in row.items() if not _is_empty(value)}
        self._prompt_keys: list[str] = []
        self._reference_key: str | None = None
        self._is_corrected = False

    def example(self) -> Example:
        left, named = self.left, self._take_named_reference()
        name = self._prompt_name()
        if media := next((key for key in columns.OTHER_MEDIA if key in left and not self._chosen.prompt), None):
            raise bad_row(f'The row has "{media}", and only text and images can be sent.')
        example = self._with_images(self._read(name))
        if self._chosen.reference:
            self._reference_key = columns.plain(self._chosen.reference)
            example = replace(example, answer=NO_ANSWER if named is None else _answer_in(named, self._reference_key))
        request = replace(
            example.request,
            sampling=_sampling(left),
            model=text_of(left.pop("adapter", None), "adapter") or None,
            tools=tools_of(left.pop("tools")) if "tools" in left and example.request.messages else None,
        )
        hint = left.pop("model", None)
        if unsent := self._caveat(name):
            example = example.with_caveat(Caveat("not_sent", unsent, spoils_prompt=True))
        keys = Keys(tuple(self._prompt_keys), self._reference_key, tuple(left), self._is_corrected)
        return replace(example, request=request, model_hint=hint if isinstance(hint, str) else None, keys=keys)

    def _with_images(self, example: Example) -> Example:
        """A column of them is left out where the messages bring their own, or --prompt-field gives them no place."""
        column, messages = next((name for name in columns.IMAGES if name in self.left), None), example.request.messages
        if messages is None:
            if column:
                fix = f'Give one as in training: --prompt-field "{{{column}}}Describe it." --reference-field text'
                raise bad_row(f'The row has "{column}", and no question about it.', fix)
            return example
        has_parts, places = has_images(messages), count_places(messages)
        if column and (places or not (has_parts or self._chosen.prompt)):
            images = images_in(self._take_prompt_part(column), column, self._folder)
        elif has_parts:
            images = []
        elif places and self._has(columns.IMAGES) and not self._chosen.prompt:
            raise bad_row(f"The prompt has {TAG}, and the row's images are empty.")
        else:
            caveat = self._unsent_images(column) or (UNFILLED if places else None)
            return example.with_caveat(
                Caveat("no_image", caveat, spoils_prompt=not self._chosen.prompt) if caveat else None
            )
        request = replace(example.request, messages=with_images(messages, images, self._folder))
        return replace(example, request=request).without_caveat("text_pair")

    def _unsent_images(self, column: str | None) -> str | None:
        if column:
            return f'"{column}" is not sent. To send it, give it a place: --prompt-field "{{{column}}}{{question}}".'
        for name, value in self.left.items():
            if names_image(value[0] if isinstance(value, list) else value):
                return f'"{name}" seems to name images, and is not sent. To send them, call it "images".'
        return None

    def _take_named_reference(self) -> Any:
        wanted = self._chosen.reference
        if wanted and columns.plain(wanted) not in map(columns.plain, self._row):
            raise self._lacks(wanted)
        return self.left.pop(columns.plain(wanted), None) if wanted else None

    def _prompt_name(self) -> str:
        left, chosen = self.left, self._chosen.prompt_names
        if absent := next((name for name in chosen if columns.plain(name) not in map(columns.plain, self._row)), None):
            raise self._lacks(absent)
        wanted = [*map(columns.plain, chosen)] or columns.PROMPT
        name = next((name for name in wanted if name in left), None)
        if not chosen and name == "query" and "question" in left and self._is_sql():
            self._is_corrected = True
            return "question"
        if name and (chosen or name not in columns.PASSAGE[1:] or not {"chosen", "rejected"} <= left.keys()):
            return name
        if not chosen and {"chosen", "rejected"} <= left.keys():
            return "chosen"
        if empty := next((name for name in self._row if columns.plain(name) in wanted), None):
            raise bad_row(f'"{empty}" is empty.')
        image = next((name for name in columns.IMAGES if name in left), None)
        fix = (
            f'Give one with --prompt-field "{{{image}}}Describe it."'
            if image
            else "Name the right one with --prompt-field."
        )
        raise bad_row(f"The row has no prompt; its keys are {self._keys()}.", fix)

    def _is_sql(self) -> bool:
        """As in Spider, where the query answers the question. ms-swift's rows have a query and a response."""
        return not self._has(columns.REFERENCE) and not self._chosen.reference

    def _has(self, names: Sequence[str]) -> bool:
        """In the row, though perhaps empty: a file's rows must not be read in two ways."""
        return any(columns.plain(name) in names for name in self._row)

    def _read(self, name: str) -> Example:
        is_chosen, left = bool(self._chosen.prompt), self.left
        if is_chosen and columns.PLACE.search(self._chosen.prompt or ""):
            return self._asking({"role": "user", "content": self._filled_in()}, name)
        self._prompt_keys.append(name)
        value = left.pop(name)
        if name == "chosen" and not is_chosen:
            self._reference_key = name
            return self._shared_start(value, left.pop("rejected"))
        if name == "text" and not is_chosen:
            if not self._is_passage(text := text_of(value, name)):
                return Example(Request(prompt=text), caveats=(Caveat("text_only", TEXT_ONLY, spoils_prompt=True),))
            self._is_corrected = True
        if name in columns.CONVERSATION or is_conversation(value):
            return self._conversation(messages_of(value, name), name)
        if name == "turns":
            turns = structured(value, name)
            if not isinstance(turns, list) or not turns:
                raise bad_row('"turns" must be a list of the user\'s messages.')
            first, *later = (text_of(turn, name) for turn in turns)
            return replace(self._asking({"role": "user", "content": first}, name), later_turns=tuple(later))
        message: Message = {"role": "user", "content": content_of(value, name)}
        if name == "instruction" and isinstance(message["content"], str):
            extra = text_of(self._take_prompt_part("input", "context"), "input")
            message["alpaca"] = {"instruction": message["content"], "input": extra}
            message["content"] += f"\n{extra}" if extra else ""
        return self._asking(message, name)

    def _filled_in(self) -> str:
        def value(place: re.Match[str]) -> str:
            found = self.left.get(name := columns.plain(place[1]), "")
            if name in columns.IMAGES and found:
                return TAG * len(images_in(found, name, self._folder))
            return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)

        text = columns.PLACE.sub(value, (self._chosen.prompt or "").replace("\\n", "\n"))
        for name in map(columns.plain, self._chosen.prompt_names):
            if name not in columns.IMAGES:
                self._take_prompt_part(name)
        return text

    def _is_passage(self, text: str) -> bool:
        """Whether "text" is something to label or sum up, and not a whole row with its answer written in."""
        answer = next((self.left[name] for name in columns.WRITTEN if name in self.left), None)
        if isinstance(answer, str) and answer.strip() in text[-len(answer) - _TURN_END_CHARS :]:
            return False
        return bool(self._chosen.reference) or self._has((*columns.REFERENCE, *columns.OF_PASSAGE))

    def _conversation(self, messages: list[Message], name: str) -> Example:
        messages, answer = split_answer(messages)
        request = self._chat(messages)
        if answer == NO_ANSWER:
            return self._judged(Example(request, self._answer(name)))
        self._reference_key = name
        return self._judged(Example(request, answer))

    def _asking(self, message: Message, name: str) -> Example:
        is_pair = name == "prompt" and "completion" in self.left and not self._chosen.prompt
        example = Example(self._chat([message]), self._answer(name))
        is_pair = is_pair and self.left.keys().isdisjoint(columns.BESIDE_QUESTION)
        return self._judged(example.with_caveat(Caveat("text_pair", TEXT_PAIR) if is_pair else None))

    def _judged(self, example: Example) -> Example:
        """KTO's rows say whether their answer is one to learn or to avoid."""
        for name in ("label", "kto_tag") if self._reference_key else ():
            if (verdict := str(self.left.get(name)).lower()) in ("true", "false"):
                del self.left[name]
                if verdict == "false":
                    self._reference_key = None
                    return replace(example, answer=NO_ANSWER).with_caveat(Caveat("answer_to_avoid", _UNDESIRABLE))
        return example

    def _answer(self, prompt: str) -> Answer:
        """From a column of its own."""
        names = [
            *columns.REFERENCE,
            *columns.OF_PASSAGE * (prompt in columns.PASSAGE),
            *["query"] * (prompt == "question"),
        ]
        if self._chosen.reference or (name := next((name for name in names if name in self.left), None)) is None:
            return NO_ANSWER
        self._reference_key = name
        return _answer_in(self.left.pop(name), name)

    def _chat(self, messages: list[Message]) -> Request:
        if not any(message["role"] != "system" for message in messages):
            raise bad_row("The conversation has no message to answer.")
        system = messages[:1] if messages[0]["role"] == "system" else []
        history = history_of(pairs) if (pairs := self._take_prompt_part("history")) is not None else []
        rest = messages[len(system) :]
        if not system and (text := self._take_prompt_part(*columns.SYSTEM)) is not None:
            self._is_corrected |= self._prompt_keys[-1] != "system"
            system = [{"role": "system", "content": text_of(text, "system")}]
        return Request(messages=system + history + rest)

    def _shared_start(self, chosen: Any, rejected: Any) -> Example:
        """A preference pair with no prompt of its own."""
        if isinstance(chosen, str) and isinstance(rejected, str):
            # Back to the end of a word, so that the answer starts as a tokenizer would start it.
            prompt = re.split(r"\s[!-~]*\Z", chosen[: _shared_length(chosen, rejected)])[0]
            if not prompt or chosen == rejected:
                raise bad_row('The row has no "prompt", and "chosen" and "rejected" do not show where one ends.')
            return Example(Request(prompt=prompt), Answer(chosen[len(prompt) :]))
        messages, other = messages_of(chosen, "chosen"), messages_of(rejected, "rejected")
        prompt_messages, answer = split_answer(messages[: _shared_length(messages, other) + 1])
        return Example(self._chat(prompt_messages), answer)

    def _take_prompt_part(self, *names: str) -> Any:
        """The first of these that the row has."""
        found = [name for name in names if name in self.left][:1]
        self._prompt_keys += found
        return self.left.pop(found[0]) if found else None

    def _caveat(self, name: str) -> str | None:
        is_whole = name in (*columns.CONVERSATION, "chosen")  # Beside a conversation, a prompt is a copy.
        unsent = [
            key for key in self.left if key in columns.BESIDE_QUESTION and not (is_whole and key in columns.QUESTION)
        ]
        if not unsent or self._chosen.prompt:
            return None
        fix = (
            ""
            if is_whole
            else f' To send both, pass --prompt-field "{{{unsent[0]}}}\\n{{{name}}}", worded as in training.'
        )
        return f'"{name}" is taken as the prompt, and "{unsent[0]}" is not sent.{fix}'

    def _lacks(self, name: str) -> RequestError:
        return bad_row(f"The row has no {name!r}; its keys are {self._keys()}.")

    def _keys(self) -> str:
        return ", ".join(f"{name!r:.40}" for name in list(self._row)[:12]) or "none"


def example_of(row: Fields, chosen: Chosen = UNCHOSEN, folder: Path = Path()) -> Example:
    """Images are looked for in `folder`. Raises RequestError."""
    return _Reading(row, chosen, folder).example()


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))


def _answer_in(value: Any, name: str) -> Answer:
    if is_conversation(value) or is_conversation([value]):
        messages = messages_of(value if isinstance(value, list) else [value], name)
        return split_answer(messages if name == "chosen" else messages[:1])[1]
    if isinstance(value, dict) and value.keys() == {"text", "answer_start"}:  # SQuAD's.
        value = value["text"]
    elif isinstance(value, dict) and {"value", "aliases"} <= value.keys():  # TriviaQA's.
        value = value["value"]
    if (
        isinstance(value, list)
        and name in ("reference", "answers", "targets")
        and all(isinstance(x, str) for x in value)
    ):
        return Answer(value[0] or None) if value else NO_ANSWER
    return Answer(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _sampling(fields: Fields) -> Sampling:
    return Sampling(**{to: _setting(fields.pop(name), to) for name, to in columns.SAMPLING.items() if name in fields})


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
