"""Loads tokenizers as transformers builds them.

The `tokenizers` backend that transformers builds is cached, so a warm start does not import transformers.
"""

import importlib.util
import json
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import xxhash

from llmctl.core import limits
from llmctl.core.errors import LlmctlError, RequestError, summary
from llmctl.files.folders import replacing
from llmctl.prompts import files
from llmctl.settings import cache_folder
from llmctl.system import hardware

_CACHE_VERSION = 2
# The script with which a child process builds a tokenizer into the cache.
_BUILD = f"import pathlib, sys, {__name__} as module; module.load_tokenizer(pathlib.Path(sys.argv[1]))"
_CHILD_BUILD_SECONDS = 60
_LONG_TEXT_CHARS = 4096  # From this length on, encoding is worth releasing the GIL for.
_CHUNK_CHARS = 1 << 16  # A text that may have too many tokens is counted in chunks before it is encoded whole.
_PROBE_TEXT = " Hello,  wörld 123\n\n你好 🙂 "

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}

_loaded: weakref.WeakValueDictionary[str, "Tokenizer"] = weakref.WeakValueDictionary()
_loading_lock = threading.Lock()
_long_text_lock = threading.Lock()  # Long texts are encoded one at a time, or their memory would add up.


@dataclass(frozen=True)
class Encoded:
    """The ids of a text or a pair, and the type of each token."""

    ids: list[int]
    token_types: list[int]


class Tokenizer:
    """Turns text into token ids and back. It is thread-safe.

    `special_tokens` maps names such as "eos_token" to their text, and `added` maps each added token's text to its id.
    """

    def __init__(self, backend: Any, special_tokens: dict[str, str], byte_level: bool) -> None:
        self._backend = backend
        self._byte_level = byte_level
        self._pieces: dict[int, bytes] = {}
        self.special_tokens = special_tokens
        added = backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: index for index, token in added.items()}
        for text in special_tokens.values():
            if (index := backend.token_to_id(text)) is not None:
                self.added.setdefault(text, index)
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self._added_text = {index: text for text, index in self.added.items()}
        self.size: int = max(backend.get_vocab_size(False), max(self._added_text, default=0) + 1)
        self.bos_id = self.added.get(special_tokens.get("bos_token", ""))
        self.eos_id = self.added.get(special_tokens.get("eos_token", ""))

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """Returns a text's ids. With `special_tokens`, the tokenizer adds any BOS or EOS. Raises RequestError."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            message = f"The text holds half a character (U+{ord(text[error.start]):04X})."
            raise RequestError(message, "Send valid Unicode.", code="invalid_value") from error
        if size > limits.TEXT_TOKENS:
            self._check_length(text)
        with _long_text_lock if len(text) > _CHUNK_CHARS else nullcontext():
            return self._encode(text, special_tokens)

    def _check_length(self, text: str) -> None:
        """Refuses a text with too many tokens, without the memory that encoding all of it at once would take."""
        tokens = 0
        for start in range(0, len(text), _CHUNK_CHARS):
            tokens += len(self._encode(text[start : start + _CHUNK_CHARS], special_tokens=False))
            _check_token_count(tokens)

    def _encode(self, text: str, special_tokens: bool) -> list[int]:
        if len(text) > _LONG_TEXT_CHARS:
            return self._backend.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids
        return self._backend.encode(text, add_special_tokens=special_tokens).ids

    def join(self, texts: list[str], lengths: list[int], *, keeps_end: bool, special_tokens: bool) -> Encoded:
        """Encodes one text or a pair, as `tokenizer(*texts)` does, with each text cut to its length in tokens."""
        encodings = [self._backend.encode(text, add_special_tokens=False) for text in texts]
        for encoding, length in zip(encodings, lengths, strict=True):
            encoding.truncate(length, direction="left" if keeps_end else "right")
        joined = self._backend.post_process(*encodings, add_special_tokens=special_tokens)
        return Encoded(joined.ids, joined.type_ids)

    def encode_continuation(self, text: str) -> list[int]:
        """Returns the ids of a text in the middle of a sequence, where SentencePiece must not add its leading space."""
        if self.adds_space:  # The space then goes to a newline that is put first, and whose ids are dropped.
            newline_ids = self.encode("\n", False)
            ids = self.encode("\n" + text, False)
            if ids[: len(newline_ids)] == newline_ids:
                return ids[len(newline_ids) :]
        return self.encode(text, False)

    def decode(self, ids: list[int]) -> str:
        """Returns the text of some ids, with its special tokens."""
        _check_token_count(len(ids))
        return self._backend.decode(ids, skip_special_tokens=False)

    def piece(self, token: int) -> bytes:
        """Returns the bytes that a token adds to a text. They are empty for an id in an embedding table's padding."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._compute_piece(token)
        return piece

    def _compute_piece(self, token: int) -> bytes:
        if token in self._added_text and not self._added_text[token].startswith("▁"):
            return self._added_text[token].encode()
        name = self._backend.id_to_token(token)
        if not isinstance(name, str):  # The id is unknown, or a Python tokenizer keeps its tokens as bytes.
            return name or b""
        if self._byte_level and all(char in _BYTE_OF for char in name):
            return bytes(_BYTE_OF[char] for char in name)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        # Decoders treat a text's first token differently, so decode this one after another.
        return self.decode([*self._letter_ids, token]).removeprefix(self.decode(self._letter_ids)).encode()

    def definition(self) -> dict[str, Any] | None:
        """Returns the tokenizer as a tokenizer.json would hold it, or None if it is written in Python."""
        return None if isinstance(self._backend, _PythonBackend) else json.loads(self._backend.to_str())

    @cached_property
    def _letter_ids(self) -> list[int]:
        return self.encode("a", False)

    @cached_property
    def adds_bos(self) -> bool:
        """Whether plain text is given a BOS."""
        return self.encode("a")[:1] == [self.bos_id]

    @cached_property
    def adds_space(self) -> bool:
        """Whether a text's first word is given a space, as in SentencePiece."""
        return b"".join(map(self.piece, self._letter_ids)).startswith(b" ")


def _check_token_count(tokens: int) -> None:
    if tokens > limits.TEXT_TOKENS:
        message = f"The text has over {limits.TEXT_TOKENS} tokens, the maximum context length that llmctl takes."
        values = [limits.TEXT_TOKENS]
        raise RequestError(message, "Shorten it.", code="context_length_exceeded", subcode="huge_text", values=values)


class _PythonBackend:
    """A slow or remote-code tokenizer, behind the few methods of `tokenizers` that Tokenizer calls."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.lock = threading.Lock()

    def get_added_tokens_decoder(self) -> dict[int, Any]:
        return self.tokenizer.added_tokens_decoder

    def get_vocab_size(self, with_added_tokens: bool) -> int:
        return len(self.tokenizer)

    def token_to_id(self, text: str) -> int | None:
        return self.tokenizer.convert_tokens_to_ids(text)

    def id_to_token(self, token: int) -> str | bytes | None:
        with suppress(LookupError, ValueError):
            return self.tokenizer.convert_ids_to_tokens(token)
        return None

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        known = [token for token in ids if token < len(self.tokenizer)]
        return self.tokenizer.decode(known, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)


class _PythonTokenizer(Tokenizer):
    """A Tokenizer over a _PythonBackend, which encodes one text at a time."""

    def _encode(self, text: str, special_tokens: bool) -> list[int]:
        with self._backend.lock:
            return self._backend.tokenizer.encode(text, add_special_tokens=special_tokens)

    def join(self, texts: list[str], lengths: list[int], *, keeps_end: bool, special_tokens: bool) -> Encoded:
        parts = []
        for text, length in zip(texts, lengths, strict=True):
            ids = self._encode(text, special_tokens=False)
            parts.append(ids[len(ids) - length :] if keeps_end else ids[:length])
        with self._backend.lock:
            joined = self._backend.tokenizer.prepare_for_model(*parts, add_special_tokens=special_tokens)
        return Encoded(joined["input_ids"], joined.get("token_type_ids", []))


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer:
    """Returns a folder's tokenizer: from memory, from the cache, or newly built. Equal folders share one tokenizer."""
    path = _cache_path(folder, trust_remote_code)
    with _loading_lock:
        tokenizer = _loaded.get(str(path))
        if tokenizer is None:
            tokenizer = _read_cached(path) or _build(folder, trust_remote_code, path)
            _loaded[str(path)] = tokenizer
    return tokenizer


@contextmanager
def building_aside(folder: Path) -> Iterator[None]:
    """Has a child process build a folder's tokenizer into the cache while the block runs.

    Building imports transformers, which takes seconds. If the child fails, the tokenizer is built later as usual.
    """
    child = None
    with suppress(OSError, LlmctlError):
        if not _cache_path(folder, False).exists():
            command = [sys.executable, "-P", "-c", _BUILD, str(folder)]
            nowhere = subprocess.DEVNULL
            child = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere)
    try:
        yield
        with suppress(subprocess.TimeoutExpired):
            if child:
                child.wait(_CHILD_BUILD_SECONDS)
    finally:
        if child:
            child.kill()
            child.wait()


def _cache_path(folder: Path, trust_remote_code: bool) -> Path:
    return cache_folder() / "tokenizers" / f"{_cache_key(folder, trust_remote_code)}.v{_CACHE_VERSION}"


def _cache_key(folder: Path, trust_remote_code: bool) -> str:
    """Returns a digest of a tokenizer's files and of the libraries that build it from them."""
    spec = importlib.util.find_spec("transformers")
    # The package's __init__.py holds its version, and reading it is far quicker than importing it.
    code = Path(spec.origin).read_bytes() if spec and spec.origin else b""
    config = files.read_json(folder / "config.json")
    runs_remote_code = trust_remote_code and "auto_map" in config | files.read_json(folder / "tokenizer_config.json")
    facts = [tokenizers.__version__, runs_remote_code, config.get("model_type"), config.get("tokenizer_class")]
    return xxhash.xxh3_128_hexdigest(code + repr([*facts, content_digest(folder)]).encode())


def content_digest(folder: Path) -> str:
    """Returns a digest of the names and contents of a tokenizer's files, which does not depend on their folder."""
    digest = xxhash.xxh3_128()
    for path in files.matching(folder, (*files.VOCABULARIES, *files.SETTINGS)):
        digest.update(path.name.encode() + xxhash.xxh3_128_digest(files.read_bytes(path)))
    return digest.hexdigest()


def _read_cached(path: Path) -> Tokenizer | None:
    """Returns the tokenizer in a cache file, or None if the file is absent or damaged."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return _unpack(content) if checksum == xxhash.xxh3_128_hexdigest(content).encode() else None


def _unpack(content: bytes) -> Tokenizer:
    """Returns the tokenizer in some cached bytes, which are a line of settings in JSON and then a tokenizer.json."""
    header, _, body = content.partition(b"\n")
    facts = json.loads(header)
    backend = tokenizers.Tokenizer.from_buffer(body)
    hardware.trim_heap()  # Parsing leaves as much behind as the tokenizer holds: 90 MB for a large vocabulary.
    backend.no_truncation()  # A trainer saves truncation and padding as it last used them.
    backend.no_padding()
    backend.encode_special_tokens = facts["split_special_tokens"]
    return Tokenizer(backend, facts["special_tokens"], "ByteLevel" in repr(backend.decoder))


def _write_cached(path: Path, content: bytes) -> None:
    """Writes a cache file atomically, with a checksum as its first line. A failure is ignored: it only costs time."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(xxhash.xxh3_128_hexdigest(content).encode() + b"\n" + content)


def _build(folder: Path, trust_remote_code: bool, path: Path) -> Tokenizer:
    """Builds a tokenizer with transformers, and caches it at `path` if its `tokenizers` backend does all its work."""
    built = _from_transformers(folder, trust_remote_code)
    special = {name: str(text) for name, text in built.special_tokens_map.items() if not isinstance(text, list)}
    if hasattr(built, "backend_tokenizer") and type(built).__module__.startswith("transformers."):
        facts = {"special_tokens": special, "split_special_tokens": bool(built.split_special_tokens)}
        content = f"{json.dumps(facts)}\n{_with_joined_merges(built.backend_tokenizer.to_str())}".encode()
        tokenizer = _unpack(content)
        if tokenizer.encode(_PROBE_TEXT) == built.encode(_PROBE_TEXT):  # A few classes do part of the work in Python.
            _write_cached(path, content)
            return tokenizer
    is_byte_level = "Ġ" in str(built.tokenize("a b"))  # That is how such a vocabulary spells a space.
    return _PythonTokenizer(_PythonBackend(built), special, is_byte_level)


def _with_joined_merges(definition: str) -> str:
    """Returns a tokenizer.json with each merge as one string, in which form it is parsed in two thirds of the time.

    `tokenizers` splits such a string at its space, and skips one that starts as a merges.txt does. A tokenizer with
    a merge that would thus be misread keeps its pairs.
    """
    parsed = json.loads(definition)
    joined = [" ".join(pair) for pair in parsed["model"].get("merges", ())]
    if not joined or any(merge.count(" ") != 1 or merge.startswith("#version") for merge in joined):
        return definition
    parsed["model"]["merges"] = joined
    return json.dumps(parsed, ensure_ascii=False, separators=(",", ":"))


def _from_transformers(folder: Path, trust_remote_code: bool) -> Any:
    from llmctl.system.broken_imports import hide_broken_packages
    from llmctl.system.quiet import silence

    silence()
    hide_broken_packages()
    from transformers import AutoTokenizer

    with files.as_plain_utf8(folder) as source:
        try:
            return AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code, local_files_only=True)
        except Exception as error:  # tokenizers raises bare Exceptions.
            if "trust_remote_code" in str(error):
                message = f"The tokenizer in {folder} needs its own Python code."
                raise LlmctlError(message, "If you trust it, pass --trust-remote-code.", code="remote_code") from error
            cause = summary(error)
            fix = "Copy its files again, or name another with --tokenizer."
            raise LlmctlError(f"Cannot load the tokenizer in {folder}: {cause}.", fix, code="bad_tokenizer") from error
