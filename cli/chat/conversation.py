"""What has been said, and the JSON line that it is saved as."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmctl import limits
from llmctl.errors import LlmctlError
from llmctl.request import Message
from llmctl.text import decode

Turn = list[Message]  # A user's message and all that follows it.

_ROLES = ("system", "user", "assistant", "tool")
_SHAPE = 'A chat is a JSON line such as {"messages": [{"role": "user", "content": "Hello"}]}.'


@dataclass
class Conversation:
    system: str | None = None
    turns: list[Turn] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None  # From a loaded row.

    def messages(self, turns: list[Turn]) -> list[Message]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return system + [message for turn in turns for message in turn]

    def answered(self) -> list[Turn]:
        """The turns, less a last message that got no answer: templates want the roles to alternate."""
        return self.turns[:-1] if self.turns and self.turns[-1][-1]["role"] != "assistant" else self.turns

    def followed_by(self, text: str) -> list[Turn]:
        return [*self.answered(), [{"role": "user", "content": text}]]

    def before_last_answer(self) -> list[Turn]:
        if not self.turns:
            raise LlmctlError("There is no message yet.", "Send one first.")
        last = self.turns[-1]
        return [*self.turns[:-1], last[:-1] if last[-1]["role"] == "assistant" and len(last) > 1 else last]

    def save(self, path: Path) -> int:
        """Add this chat to a file as its last row, and return that row's number."""
        if not self.answered():
            raise LlmctlError("There is no answer to save yet.")
        row = {"messages": self.messages(self.answered())} | ({"tools": self.tools} if self.tools else {})
        old = _read(path) if path.is_file() else b""
        if old.strip() and not _takes_a_row(path, old):
            raise LlmctlError(f"{path} exists, and is not a JSONL file of chats in UTF-8.", "Save under another name.")
        line = ("\n" if old and not old.endswith(b"\n") else "") + json.dumps(row, ensure_ascii=False) + "\n"
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("ab") as file:
                file.write(line.encode(errors="backslashreplace"))
        except OSError:
            with suppress(OSError):
                os.truncate(path, len(old))  # Half a row would spoil the file for training.
            raise
        return len(_lines(old.decode("utf-8-sig"))) + 1

    @classmethod
    def load(cls, path: Path, number: int | None = None) -> "Conversation":
        """A row of a file, counted from 1; by default the last."""
        rows = _rows(path, _read(path))
        number = len(rows) if number is None else number
        if not 1 <= number <= len(rows):
            raise LlmctlError(
                f"{path} has {len(rows)} rows, so there is no row {number}." if rows else f"{path} is empty."
            )
        row = rows[number - 1]
        if fault := _fault(row):
            raise LlmctlError(f"Row {number} of {path} is not a chat: {fault}.", _SHAPE)
        chat = cls(tools=row.get("tools") if isinstance(row.get("tools"), list) else None)
        for index, message in enumerate(row["messages"]):
            if index == 0 and message["role"] == "system":
                chat.system = text_of(message)
            elif message["role"] == "user" or not chat.turns:
                chat.turns.append([message])
            else:
                chat.turns[-1].append(message)
        return chat


def text_of(message: Message) -> str:
    """Content may also be null, or a list of parts."""
    content = message.get("content") or ""
    if not isinstance(content, list):
        return str(content)
    return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(limits.CHAT_FILE_BYTES + 1)
    if len(data) > limits.CHAT_FILE_BYTES:
        raise LlmctlError(f"{path} is over {limits.CHAT_FILE_BYTES // limits.MIB} MB.", "Use a smaller file for chats.")
    return data


def _lines(text: str) -> list[str]:
    return [line for line in text.replace("\r", "\n").split("\n") if line.strip()]  # splitlines() cuts inside strings.


def _rows(path: Path, data: bytes) -> list[Any]:
    """JSONL, or one JSON document. A line that does not parse is None."""
    text = decode(data, path)
    whole = _parse(text)
    if whole is None:
        return [_parse(line) for line in _lines(text)]
    return whole if isinstance(whole, list) else [whole]


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _fault(row: Any) -> str | None:
    """Why a row is not a chat."""
    if not isinstance(row, dict):
        return "it is not a JSON object"
    if not isinstance(row.get("messages"), list) or not row["messages"]:
        return 'it has no list of "messages"'
    for number, message in enumerate(row["messages"], 1):
        role = message.get("role") if isinstance(message, dict) else None
        if role not in _ROLES:
            return f"the role of message {number} is {role!r:.40}, not one of {', '.join(_ROLES)}"
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            return f'message {number} has no text in "content"'
    return None


def _takes_a_row(path: Path, data: bytes) -> bool:
    try:
        return path.suffix.lower() != ".json" and not any(_fault(_parse(x)) for x in _lines(data.decode("utf-8-sig")))
    except UnicodeError:
        return False
