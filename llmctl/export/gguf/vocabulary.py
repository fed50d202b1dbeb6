"""Writes a tokenizer as llama.cpp's metadata. llama.cpp has no pipeline of steps, only names for built-in ones."""

import re
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from llmctl.core.request import Request
from llmctl.export.gguf.kinds import Metadata
from llmctl.export.prompt import QUESTION, ExportPrompting
from llmctl.models import Unsupported

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BY_CASE = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _pattern(*parts: str) -> tuple[str]:
    return ("|".join((*parts, _SPACES)),)


# llama.cpp's names, by the steps that split a text before byte-level BPE.
PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    _pattern(_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*"): "qwen2",
    _pattern(_CONTRACTIONS, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"): "qwen35",
    _pattern(_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*"): "llama-bpe",
    _pattern(*_BY_CASE, r"\p{N}", _SIGNS + r"[\r\n/]*"): "tekken",
    _pattern(*(f"{word}{_CONTRACTIONS}?" for word in _BY_CASE), r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*"): "gpt-4o",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_PHI3 = re.compile(r"phi-?3", re.IGNORECASE)
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer in llama.cpp's terms."""

    metadata: Metadata
    added_start: str  # What the program puts before every prompt, so that a template must not.
    unended: list[str]  # End-of-turn tokens that the file has no field for.


def vocabulary(prompting: ExportPrompting, rows: int, architecture: str, name: str) -> Vocabulary:
    """Describes the tokenizer of a model with `rows` embeddings. Raises Unsupported if llama.cpp has no equivalent."""
    tokenizer = prompting.tokenizer
    definition = tokenizer.definition()
    if not definition or definition["model"]["type"] != "BPE":
        raise Unsupported("its tokenizer is not a BPE of the tokenizers library")
    model = definition["model"]
    added = {token["id"]: token for token in definition["added_tokens"]}
    texts = {index: text for text, index in model["vocab"].items()}
    texts |= {index: token["content"] for index, token in added.items()}
    tokens = [texts.get(index, f"[PAD{index}]") for index in range(rows)]
    first_id = prompting.prompter.render(Request(messages=QUESTION)).ids[0]
    ends = [token for token in prompting.ending.ids if token < rows]

    fields = _algorithm_fields(prompting, definition, tokens, architecture, starts_with_text=first_id not in added)
    control = prompting.ending.hidden | set(ends)
    is_byte_level = fields["model"] == "gpt2"
    fields["tokens"] = tokens
    fields["token_type"] = [
        int(
            _token_type(
                texts.get(index), is_control=index in control, is_added=index in added, is_byte_level=is_byte_level
            )
        )
        for index in range(rows)
    ]
    adds_bos = first_id == tokenizer.bos_id and (tokenizer.adds_bos or fields["model"] == "gemma4")
    # llama.cpp gives Gemma 4 a BOS whatever the file says, and Ollama's renderer writes one that this would double.
    fields["add_bos_token"] = adds_bos and architecture != "gemma4"
    fields["add_eos_token"] = False
    fields["bos_token_id"] = tokenizer.bos_id
    fields["unknown_token_id"] = model["vocab"].get(model.get("unk_token"))
    fields |= dict(zip(_END_KEYS, ends, strict=False))
    fields["eos_token_ids"] = ends or None  # Ollama reads this list.

    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}
    return Vocabulary(
        metadata={"general.name": _model_name(name, added)} | metadata,
        added_start=tokenizer.special_tokens["bos_token"] if adds_bos else "",
        unended=[tokens[token] for token in ends[len(_END_KEYS) :]],
    )


def _algorithm_fields(
    prompting: ExportPrompting,
    definition: dict[str, Any],
    tokens: list[str],
    architecture: str,
    *,
    starts_with_text: bool,
) -> Metadata:
    """Chooses among llama.cpp's byte-level BPE, Gemma 4's BPE and SentencePiece, and returns the fields for it."""
    model = definition["model"]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if not model.get("byte_fallback"):
        return {"model": "gpt2", "pre": _pre_tokenizer(definition), "merges": _merge_strings(merges)}
    if architecture == "gemma4":
        return {"model": "gemma4", "merges": _merge_strings(merges), "add_space_prefix": False}
    adds_space = _adds_space(prompting, starts_with_text=starts_with_text)
    return {"model": "llama", "pre": "default", "scores": _scores(tokens, merges), "add_space_prefix": adds_space}


def _token_type(text: str | None, *, is_control: bool, is_added: bool, is_byte_level: bool) -> TokenType:
    """Returns llama.cpp's type for a token. `text` is None for a row of the embedding that has no token."""
    if text is None:
        return TokenType.UNUSED
    if is_control:
        return TokenType.CONTROL
    if is_added and (is_byte_level or not text.startswith("▁")):  # Runs of spaces come from merges.
        return TokenType.USER_DEFINED  # It is shown in an answer, as llmctl shows it.
    if not is_byte_level and _BYTE.fullmatch(text):
        return TokenType.BYTE
    return TokenType.NORMAL


def _pre_tokenizer(definition: dict[str, Any]) -> str:
    """Returns llama.cpp's name for the way that a byte-level tokenizer splits text.

    Raises Unsupported if none is known.
    """
    given = definition["pre_tokenizer"] or {"type": "None"}
    normaliser = definition["normalizer"] or {}
    steps = given.get("pretokenizers", [given])
    splits = tuple(
        step["pattern"].get("Regex", "") if step["type"] == "Split" else step["type"]
        for step in steps
        if step.get("use_regex", True)
    )
    only_normalises_nfc = all(step["type"] == "NFC" for step in normaliser.get("normalizers", [normaliser]) if step)
    if splits not in PRE_TOKENIZERS or not only_normalises_nfc or any(step.get("add_prefix_space") for step in steps):
        raise Unsupported("its tokenizer splits text in a way that llmctl knows no name of llama.cpp's for")
    name = PRE_TOKENIZERS[splits]
    # These two split alike, but the first takes a word that is a token whole.
    return "dbrx" if name == "llama-bpe" and not definition["model"].get("ignore_merges") else name


def _merge_strings(merges: list[list[str]]) -> list[str]:
    """Returns the merges as llama.cpp lists them. It refuses an empty list, so that gets an unreachable merge."""
    return [" ".join(merge) for merge in merges] or ["<none> <none>"]


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """Returns a SentencePiece score for each token, such that joining the highest first follows the merges' order."""
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _adds_space(prompting: ExportPrompting, *, starts_with_text: bool) -> bool:
    """Returns whether llama.cpp should put a space before text.

    It adds one to every run of text or to none, where a tokenizer may add one to just the first.
    """
    tokenizer = prompting.tokenizer
    after_token = tokenizer.encode(next(iter(tokenizer.added), "") + "a", False)[1:]
    return tokenizer.adds_space and (starts_with_text or b"".join(map(tokenizer.piece, after_token)) == b" a")


def _model_name(name: str, added: dict[int, dict[str, Any]]) -> str:
    """Returns a name for the file that says Phi-3 only if the tokenizer behaves like Phi-3's.

    llama.cpp drops the spaces after special tokens if the name says Phi-3, and crashes if Phi-3's tokens are then
    missing.
    """
    texts = {token["content"] for token in added.values()}
    strips = texts >= _PHI3_TOKENS and any(token["rstrip"] and token["content"] != "</s>" for token in added.values())
    return f"{name} (Phi-3)" if strips else _PHI3.sub("Phi 3", name)
