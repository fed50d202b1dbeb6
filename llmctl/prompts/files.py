"""What a folder's small files say about its tokenizer, read without building it."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmctl.files import folders
from llmctl.files.text import is_utf8

VOCABULARIES = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "*.tiktoken", "tekken.json", "tokeniz*.py")
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
PROCESSORS = ("*processor_config.json",)
_ADDED_TOKENS_BYTES = 4 << 20  # They open a tokenizer.json; Gemma 3's 6,400 take about 1 MiB.


@dataclass(frozen=True)
class TokenizerFiles:
    folder: Path | None = None
    has_vocabulary: bool = False
    template: str | None = None
    template_file: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # "eos_token" and its kin.
    stop_ids: tuple[int, ...] = ()

    def adds_bos(self) -> bool:
        """Whether plain text gets a BOS. Slow on a large tokenizer.json, and the built tokenizer has the last word."""
        if self.folder is None or "bos_token" not in self.special_tokens:
            return False
        if backend := read_json(self.folder / "tokenizer.json"):
            return self.special_tokens["bos_token"] in json.dumps(backend.get("post_processor"), ensure_ascii=False)
        return read_json(self.folder / "tokenizer_config.json").get("add_bos_token") is True


def read_folder(folder: Path | None) -> TokenizerFiles:
    """Raises LlmctlError for a file that is there but cannot be read."""
    if folder is None:
        return TokenizerFiles()
    config = read_json(folder / "tokenizer_config.json")
    old_map = read_json(folder / "special_tokens_map.json")
    tokens = old_map | config if "added_tokens_decoder" in config else config | old_map  # As transformers ranks them.
    texts = {name: t.get("content") if isinstance(t, dict) else t for name, t in tokens.items()}
    template, template_file = _template(folder, config)
    return TokenizerFiles(
        folder=folder,
        has_vocabulary=bool(matching(folder, VOCABULARIES)),
        template=template,
        template_file=template_file,
        special_tokens={name: t for name, t in texts.items() if name.endswith("_token") and isinstance(t, str)},
        stop_ids=_stop_ids(folder),
    )


def added_token_id(folder: Path, text: str) -> int | None:
    """None if the text is not an added token. A tokenizer.json takes long to parse, so it is searched."""
    if (path := folder / "tokenizer.json").is_file():
        content = re.escape(json.dumps(text, ensure_ascii=False).encode())
        with path.open("rb") as file:
            added = file.read(_ADDED_TOKENS_BYTES).partition(b'"vocab"')[0]
        if found := re.search(rb'"id":\s*(\d+),\s*"content":\s*' + content, added):
            return int(found[1])
    listed = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder")
    entries = listed.items() if isinstance(listed, dict) else ()
    ids = (index for index, token in entries if isinstance(token, dict) and token.get("content") == text)
    return next((int(index) for index in ids if index.isdecimal()), None)


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def read_bytes(path: Path) -> bytes:
    return folders.read_small(path, may_be_empty=True)


def read_template(path: Path) -> str:
    return folders.read_text(path, may_be_empty=True)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in one of a tokenizer's files, or an empty one if the file is absent."""
    return folders.read_json(path, "bad_tokenizer") if path.is_file() else {}


@contextmanager
def as_plain_utf8(folder: Path) -> Iterator[str]:
    """The folder, or a clean copy of its tokenizer if an editor saved a file with a BOM, which transformers refuses."""
    paths = matching(folder, (*VOCABULARIES, *SETTINGS, *PROCESSORS, "config.json", "chat_template.*", "*.py"))
    edited = [path for path in paths if path.suffix in (".json", ".jinja") and not is_utf8(path)]
    if not edited:
        yield str(folder)
        return
    with tempfile.TemporaryDirectory() as copy:
        for path in paths:
            data = folders.read_text(path).encode() if path in edited else read_bytes(path)
            Path(copy, path.name).write_bytes(data)
        yield copy


def _template(folder: Path, config: dict[str, Any]) -> tuple[str | None, str | None]:
    """A separate file wins over tokenizer_config.json, as in transformers."""
    separate, for_tools = folder / "chat_template.jinja", folder / "additional_chat_templates" / "tool_use.jinja"
    if separate.is_file():
        tools = read_template(for_tools) if for_tools.is_file() else None
        return _either(read_template(separate), tools), separate.name
    name = "tokenizer_config.json" if config.get("chat_template") else "chat_template.json"
    found = config.get("chat_template") or read_json(folder / name).get("chat_template")
    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    if isinstance(found, dict):
        found = _either(found.get("default"), found.get("tool_use"))
    return (found, name) if isinstance(found, str) and found.strip() else (None, None)


def _either(default: str | None, for_tools: str | None) -> str | None:
    """Some models keep a second template for requests with tools. Jinja drops a source's last newline."""
    if not default or not for_tools:
        return default or for_tools
    first, second = (source.removesuffix("\n") for source in (for_tools, default))
    return "{% if tools %}\n" + first + "{%+ else %}\n" + second + "{%+ endif %}"


def _stop_ids(folder: Path) -> tuple[int, ...]:
    found = read_json(folder / "generation_config.json").get("eos_token_id")
    if found is None:
        found = read_json(folder / "config.json").get("eos_token_id")
    return tuple(token for token in (found if isinstance(found, list) else [found]) if type(token) is int)
