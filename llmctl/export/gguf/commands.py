"""The commands that run an exported file, as the user is to type them."""

import re
from collections.abc import Sequence
from pathlib import Path

from llmctl.export.gguf.programs import LLAMA_SERVER, OLLAMA
from llmctl.files.folders import command_line

_NAMED_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_MAX_NAME_CHARS = 80


def server_options(context: int, stops: Sequence[str]) -> list[str]:
    """Returns the options that give llama-server what a GGUF file cannot hold."""
    options = ["-c", str(context), "--jinja"]
    for stop in stops:
        options += ["-r", "".join(map(_escaped, stop))]
    return options


def _escaped(char: str) -> str:
    """Spells a character that a terminal would change or hide as an escape that llama.cpp reads."""
    if char in _NAMED_ESCAPES:
        return _NAMED_ESCAPES[char]
    return char if char.isprintable() else "".join(f"\\x{byte:02x}" for byte in char.encode())


def commands(file: Path, modelfile: Path, options: Sequence[str], ollama_name: str | None) -> list[str]:
    """Returns the command for llama.cpp, and those for Ollama, which has the model already if it is named."""
    name = ollama_name or _suggested_name(file)
    lines = [[LLAMA_SERVER, "-m", str(file), *options]]
    if not ollama_name:
        lines.append([OLLAMA, "create", name, "-f", str(modelfile)])
    lines.append([OLLAMA, "run", name])
    return [command_line(words) for words in lines]


def _suggested_name(file: Path) -> str:
    """Returns a name that Ollama accepts, made from the file's."""
    name = re.sub(r"[^a-z0-9_.-]+", "-", file.stem.lower()).strip("-._")
    return name[:_MAX_NAME_CHARS] or "my-model"
