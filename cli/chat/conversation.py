"""What has been said in a chat, and the JSON line that it is saved as."""

import io
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmctl.cli.console import ConsoleReporter
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, RequestError
from llmctl.core.request import Message
from llmctl.data.columns import IMAGES
from llmctl.data.conversations import is_conversation, messages_of, structured
from llmctl.data.input_file import InputFile
from llmctl.data.pictures import as_row, images_in, with_images
from llmctl.data.records import Record, from_lines
from llmctl.files.images import Image
from llmctl.prompts.messages import read_messages

Turn = list[Message]  # A user's message and all that follows it.

_SHAPE = 'A chat is a JSON line such as {"messages": [{"role": "user", "content": "Hello"}]}.'


@dataclass
class Conversation:
    """A chat's system prompt and turns. Only `save` and `load` touch a file."""

    system: str | None = None
    turns: list[Turn] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None  # From a loaded row.
    unseen: int = 0  # How many of the oldest turns no longer fit the context. They are still saved.

    def messages(self, turns: list[Turn]) -> list[Message]:
        """Returns the system prompt and then the messages of `turns`, as a request takes them."""
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return system + [message for turn in turns for message in turn]

    def answered_turns(self) -> list[Turn]:
        """Returns the turns without a last message that got no answer, since templates want the roles to alternate."""
        is_last_unanswered = self.turns and self.turns[-1][-1]["role"] != "assistant"
        return self.turns[:-1] if is_last_unanswered else self.turns

    def followed_by(self, text: str, images: Sequence[Image] = ()) -> list[Turn]:
        """Returns the answered turns and then a new message. The conversation does not change."""
        return [*self.answered_turns(), with_images([{"role": "user", "content": text}], images)]

    def before_last_answer(self) -> list[Turn]:
        """Returns the turns as they were when the last message was sent. The conversation does not change."""
        if not self.turns:
            raise LlmctlError("There is no message yet.", "Send one first.")
        *earlier, last = self.turns
        if len(last) > 1 and last[-1]["role"] == "assistant":
            last = last[:-1]
        return [*earlier, last]

    def save(self, path: Path) -> int:
        """Adds this chat to a file as its last row, and returns that row's number."""
        if not self.answered_turns():
            raise LlmctlError("There is no answer to save yet.")
        row = as_row(self.messages(self.answered_turns()), path.parent)
        if self.tools:
            row["tools"] = self.tools
        _check_size(path)
        old = path.read_bytes() if path.is_file() else b""
        count = _count_chats(path, old) if old.strip() else 0
        line = json.dumps(row, ensure_ascii=False) + "\n"
        if old and not old.endswith(b"\n"):
            line = "\n" + line
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("ab") as file:
                file.write(line.encode(errors="backslashreplace"))
        except OSError:
            with suppress(OSError):
                os.truncate(path, len(old))  # Half a row would spoil the file for training.
            raise
        return count + 1

    @classmethod
    def load(cls, path: Path, number: int | None = None) -> "Conversation":
        """Reads a chat from a row of a file. Rows are counted from 1, and the default is the last."""
        _check_size(path)
        with InputFile.open(path, reporter=ConsoleReporter()) as file:
            rows = list(file.records())
        number = len(rows) if number is None else number
        if not rows:
            raise LlmctlError(f"{path} is empty.")
        if not 1 <= number <= len(rows):
            raise LlmctlError(f"{path} has {len(rows)} rows, so there is no row {number}.")
        row = rows[number - 1]
        try:
            messages = _read_row_messages(row, path.parent)
        except RequestError as error:
            if error.code == "invalid_image":
                raise
            raise LlmctlError(f"Row {number} of {path} is not a chat. {row.fault or error}", _SHAPE) from None
        tools = row.fields.get("tools")
        chat = cls(tools=tools if isinstance(tools, list) else None)
        for index, message in enumerate(messages):
            if index == 0 and message["role"] == "system":
                chat.system = message["content"]
            elif message["role"] == "user" or not chat.turns:
                chat.turns.append([message])
            else:
                chat.turns[-1].append(message)
        return chat


def _check_size(path: Path) -> None:
    if path.is_file() and path.stat().st_size > limits.CHAT_FILE_BYTES:
        raise LlmctlError(f"{path} is over {limits.CHAT_FILE_BYTES // limits.MIB} MB.", "Use a smaller file for chats.")


def _read_row_messages(row: Record, folder: Path) -> list[Message]:
    """Returns a row's messages with their images. Other keys, such as a trainer's "weight", stay for the next /save."""
    turns = row.fields.get("messages")
    column = next((name for name in IMAGES if row.fields.get(name)), None)
    images = [image.loaded() for image in images_in(row.fields[column], column, folder)] if column else []
    messages = with_images(messages_of(turns, "messages"), images, folder)
    read_messages(messages)  # Raises if they are malformed.
    return [turn | message for turn, message in zip(structured(turns, "messages"), messages, strict=True)]


def _count_chats(path: Path, data: bytes) -> int:
    """Returns how many rows a file has. Raises unless it is a JSONL file of chats, to which another may be added."""
    rows = list(from_lines(io.StringIO(data.decode("utf-8-sig", "surrogateescape"), newline=None), is_json=True))
    if path.suffix.lower() == ".json" or not all(is_conversation(row.fields.get("messages")) for row in rows):
        raise LlmctlError(f"{path} exists, and is not a JSONL file of chats in UTF-8.", "Save under another name.")
    return len(rows)
