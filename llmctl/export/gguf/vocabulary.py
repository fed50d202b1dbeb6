"""A tokenizer as llama.cpp's metadata. It has no pipeline of steps, only the names of those that it has built in."""

import re
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from llmctl.core.request import Request
from llmctl.export.gguf.kinds import Metadata
from llmctl.export.prompt import QUESTION, Prompting
from llmctl.models import Unsupported

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BY_CASE = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _pattern(*parts: str) -> tuple[str]:
    return ("|".join((*parts, _SPACES)),)


# By the steps that split a text before byte-level BPE.
PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    _pattern(_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*"): "qwen2",
    _pattern(_ENDINGS, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"): "qwen35",
    _pattern(_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*"): "llama-bpe",
    _pattern(*_BY_CASE, r"\p{N}", _SIGNS + r"[\r\n/]*"): "tekken",
    _pattern(*(f"{word}{_ENDINGS}?" for word in _BY_CASE), r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*"): "gpt-4o",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_PHI3 = re.compile(r"phi-?3", re.IGNORECASE)
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


@dataclass(frozen=True)
class Vocabulary:
    metadata: Metadata
    added_start: str  # What the program puts before every prompt, so that a template must not.
    unended: list[str]  # End-of-turn tokens that the file has no field for.


def vocabulary(prompting: Prompting, rows: int, architecture: str, name: str) -> Vocabulary:
    """Raises Unsupported."""
    tokenizer, definition = prompting.tokenizer, prompting.tokenizer.definition()
    if not definition or (model := definition["model"])["type"] != "BPE":
        raise Unsupported("its tokenizer is not a BPE of the tokenizers library")
    added = {token["id"]: token for token in definition["added_tokens"]}
    known = {index: text for text, index in model["vocab"].items()} | {n: each["content"] for n, each in added.items()}
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    tokens = [known.get(index, f"[PAD{index}]") for index in range(rows)]
    ids = prompting.prompter.render(Request(messages=QUESTION)).ids
    fields: Metadata
    if not model.get("byte_fallback"):
        fields = {"model": "gpt2", "pre": _pre_tokenizer(definition), "merges": _joined(merges)}
    elif architecture == "gemma4":
        fields = {"model": "gemma4", "merges": _joined(merges), "add_space_prefix": False}
    else:
        fields = {"model": "llama", "pre": "default", "scores": _scores(tokens, merges)}
        fields["add_space_prefix"] = _adds_space(prompting, starts_with_text=ids[0] not in added)
    is_bytes, ends = fields["model"] == "gpt2", [token for token in prompting.ending.ids if token < rows]

    def kind(index: int) -> TokenType:
        if index not in known:
            return TokenType.UNUSED
        if index in prompting.ending.hidden or index in ends:
            return TokenType.CONTROL
        if index in added and (is_bytes or not known[index].startswith("▁")):  # Runs of spaces come from merges.
            return TokenType.USER_DEFINED  # It is shown in an answer, as llmctl shows it.
        return TokenType.BYTE if not is_bytes and _BYTE.fullmatch(known[index]) else TokenType.NORMAL

    adds_bos = ids[0] == tokenizer.bos_id and (tokenizer.adds_bos or fields["model"] == "gemma4")
    special = {"bos_token_id": tokenizer.bos_id, "unknown_token_id": model["vocab"].get(model.get("unk_token"))}
    special |= dict(zip(_END_KEYS, ends, strict=False)) | {"eos_token_ids": ends or None}  # Ollama reads the list.
    fields |= {"tokens": tokens, "token_type": [int(kind(index)) for index in range(rows)]}
    # llama.cpp gives Gemma 4 a BOS whatever the file says, and Ollama's renderer writes one that this would double.
    fields |= {"add_bos_token": adds_bos and architecture != "gemma4", "add_eos_token": False} | special
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}
    start = tokenizer.special_tokens["bos_token"] if adds_bos else ""
    unended = [tokens[token] for token in ends[len(_END_KEYS) :]]
    return Vocabulary({"general.name": _name(name, added)} | metadata, start, unended)


def _pre_tokenizer(definition: dict[str, Any]) -> str:
    given, normaliser = definition["pre_tokenizer"] or {"type": "None"}, definition["normalizer"] or {}
    steps = given.get("pretokenizers", [given])
    splits = tuple(
        step["pattern"].get("Regex", "") if step["type"] == "Split" else step["type"]
        for step in steps
        if step.get("use_regex", True)
    )
    is_plain = all(step["type"] == "NFC" for step in normaliser.get("normalizers", [normaliser]) if step)
    if splits not in PRE_TOKENIZERS or not is_plain or any(step.get("add_prefix_space") for step in steps):
        raise Unsupported("its tokenizer splits text in a way that llmctl knows no name of llama.cpp's for")
    name = PRE_TOKENIZERS[splits]
    # These two split alike, but the first takes a word that is a token whole.
    return "dbrx" if name == "llama-bpe" and not definition["model"].get("ignore_merges") else name


def _joined(merges: list[list[str]]) -> list[str]:
    """llama.cpp refuses an empty list, so a tokenizer with none gets one that no text can reach."""
    return [" ".join(merge) for merge in merges] or ["<none> <none>"]


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece joins the pair whose result scores highest, which is the order of the merges."""
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _adds_space(prompting: Prompting, *, starts_with_text: bool) -> bool:
    """llama.cpp adds one to every run of text or to none, where a tokenizer may add it to just the first."""
    tokenizer = prompting.tokenizer
    after_token = tokenizer.encode(next(iter(tokenizer.added), "") + "a", False)[1:]
    return tokenizer.adds_space and (starts_with_text or b"".join(map(tokenizer.piece, after_token)) == b" a")


def _name(name: str, added: dict[int, dict[str, Any]]) -> str:
    """llama.cpp drops the spaces after special tokens if the name says Phi-3, and crashes if it then lacks these."""
    texts = {token["content"] for token in added.values()}
    strips = texts >= _PHI3_TOKENS and any(token["rstrip"] and token["content"] != "</s>" for token in added.values())
    return f"{name} (Phi-3)" if strips else _PHI3.sub("Phi 3", name)
