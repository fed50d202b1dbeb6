"""Reads what a folder's small files say about its tokenizer, without building the tokenizer."""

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
_ADDED_TOKENS_BYTES = 4 << 20  # A tokenizer.json opens with its added tokens. Gemma 3's 6,400 take about 1 MiB.


@dataclass(frozen=True)
class TokenizerFiles:
    """What one folder's files say about a tokenizer. The defaults stand for a folder that is absent."""

    folder: Path | None = None
    has_vocabulary: bool = False
    template: str | None = None
    template_file: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # Each token's text, by a name such as "eos_token".
    stop_ids: tuple[int, ...] = ()

    def adds_bos(self) -> bool:
        """Returns whether the files say that plain text gets a BOS.

        This is slow on a large tokenizer.json, and the built tokenizer's `adds_bos` has the last word.
        """
        if self.folder is None or "bos_token" not in self.special_tokens:
            return False
        if backend := read_json(self.folder / "tokenizer.json"):
            return self.special_tokens["bos_token"] in json.dumps(backend.get("post_processor"), ensure_ascii=False)
        return read_json(self.folder / "tokenizer_config.json").get("add_bos_token") is True


def read_folder(folder: Path | None) -> TokenizerFiles:
    """Returns what a folder says about its tokenizer. Raises LlmctlError for a file that cannot be read."""
    if folder is None:
        return TokenizerFiles()
    config = read_json(folder / "tokenizer_config.json")
    special_tokens = _special_tokens(folder, config)
    template, template_file = _saved_template(folder, config)
    return TokenizerFiles(
        folder=folder,
        has_vocabulary=bool(matching(folder, VOCABULARIES)),
        template=template,
        template_file=template_file,
        special_tokens=special_tokens,
        stop_ids=_stop_ids(folder),
    )


def _special_tokens(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Returns each special token's text by its name. The two files that name them are ranked as transformers does."""
    old_map = read_json(folder / "special_tokens_map.json")
    entries = old_map | config if "added_tokens_decoder" in config else config | old_map
    tokens = {}
    for name, entry in entries.items():
        text = entry.get("content") if isinstance(entry, dict) else entry
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens


def added_token_id(folder: Path, text: str) -> int | None:
    """Returns the id of the added token with this text, or None if there is no such token."""
    path = folder / "tokenizer.json"
    if path.is_file():  # That file takes long to parse, so its start is searched instead.
        content = re.escape(json.dumps(text, ensure_ascii=False).encode())
        with path.open("rb") as file:
            added_tokens = file.read(_ADDED_TOKENS_BYTES).partition(b'"vocab"')[0]
        if match := re.search(rb'"id":\s*(\d+),\s*"content":\s*' + content, added_tokens):
            return int(match[1])
    tokens_by_id = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder")
    if isinstance(tokens_by_id, dict):
        for token_id, token in tokens_by_id.items():
            if isinstance(token, dict) and token.get("content") == text and token_id.isdecimal():
                return int(token_id)
    return None


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Returns the files in a folder that match any of these globs, sorted."""
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def read_bytes(path: Path) -> bytes:
    return folders.read_small(path, may_be_empty=True)


def read_template(path: Path) -> str:
    return folders.read_text(path, may_be_empty=True)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in one of a tokenizer's files, or an empty one if the file is absent."""
    return folders.read_json(path, "bad_tokenizer") if path.is_file() else {}


def image_processor_settings(folder: Path) -> dict[str, Any]:
    """Returns the settings of a folder's image processor. Newer transformers saves them in processor_config.json."""
    nested = read_json(folder / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else read_json(folder / "preprocessor_config.json")


@contextmanager
def as_plain_utf8(folder: Path) -> Iterator[str]:
    """Yields the path of a folder from which transformers can load this tokenizer.

    That is the folder itself, unless an editor saved one of its files with a BOM or in another encoding, which
    transformers refuses. It is then a temporary copy in plain UTF-8.
    """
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


def _saved_template(folder: Path, config: dict[str, Any]) -> tuple[str | None, str | None]:
    """Returns a folder's chat template and the name of its file. A Jinja file comes first, as in transformers."""
    jinja_file = folder / "chat_template.jinja"
    if jinja_file.is_file():
        tools_file = folder / "additional_chat_templates" / "tool_use.jinja"
        for_tools = read_template(tools_file) if tools_file.is_file() else None
        return _join_templates(read_template(jinja_file), for_tools), jinja_file.name
    file_name = "tokenizer_config.json"
    template = config.get("chat_template")
    if not template:
        file_name = "chat_template.json"
        template = read_json(folder / file_name).get("chat_template")
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict):
        template = _join_templates(template.get("default"), template.get("tool_use"))
    if isinstance(template, str) and template.strip():
        return template, file_name
    return None, None


def _join_templates(default: str | None, for_tools: str | None) -> str | None:
    """Returns one template that does the work of both, for a model that keeps a second one for requests with tools."""
    if not default or not for_tools:
        return default or for_tools
    # Jinja drops a source's last newline.
    for_tools = for_tools.removesuffix("\n")
    default = default.removesuffix("\n")
    return "{% if tools %}\n" + for_tools + "{%+ else %}\n" + default + "{%+ endif %}"


def _stop_ids(folder: Path) -> tuple[int, ...]:
    """Returns the EOS ids in the generation config, or else in the model's config. Either may hold one id or a list."""
    eos = read_json(folder / "generation_config.json").get("eos_token_id")
    if eos is None:
        eos = read_json(folder / "config.json").get("eos_token_id")
    ids = eos if isinstance(eos, list) else [eos]
    return tuple(token for token in ids if type(token) is int)
