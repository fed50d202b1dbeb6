"""Stand-ins for tokenizers: the chat template that they apply, and the text that they turn into ids."""

from collections.abc import Callable
from dataclasses import replace

from llmctl.adapters.scripts.libraries import datasets, files
from llmctl.adapters.scripts.libraries.standard import Handler, MethodHandler
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    TURNS_ORIGIN,
    UNKNOWN,
    AbstractDict,
    AbstractList,
    CallArguments,
    Dataset,
    ImportedName,
    LibraryObject,
    RenderedChat,
    Repeated,
    SpecialToken,
    SymbolicText,
    TokenizerCall,
    Value,
    is_kind,
    unwrap_optional,
)
from llmctl.core.training import PAIR_MARK

OWN_TEMPLATE = ImportedName("<the template that the tokenizer was loaded with>")
_SPECIAL_TOKENS = (SpecialToken.BOS, SpecialToken.EOS, SpecialToken.PAD)


def new_tokenizer(name: Value) -> LibraryObject:
    """Return a tokenizer that was loaded by this name, and still has its own chat template."""
    return LibraryObject("tokenizer", AbstractDict({"name_or_path": name, "chat_template": OWN_TEMPLATE}))


def tokenizer_attribute(tokenizer: LibraryObject, name: str) -> Value:
    """Return `tokenizer.name`: a text or a template that the script set, or else a symbolic special token or its id.

    A special token that was set to an unknown value stays symbolic, since the saved tokenizer has that value.
    """
    own = tokenizer.attributes.get(name)
    if isinstance(own, str | SymbolicText | SpecialToken) or (name == "chat_template" and own is not ABSENT):
        return own
    for token in _SPECIAL_TOKENS:
        if name == token.value:
            return SymbolicText((token,))
        if name == f"{token.value}_id":
            return token
    return tokenizer if name == "tokenizer" else UNKNOWN  # A processor has one inside.


def _for_each_row(value: Value, change: Callable[[Value], Value]) -> Value:
    """Apply a change to one text or conversation, or to each of a batch of them, and return the result."""
    batch = _as_batch(value)
    return AbstractList([Repeated(change(batch.item), batch.origin)]) if batch else change(value)


def _one_row(value: Value) -> Value:
    """Return a text as it is, or the text that stands for each of a batch."""
    batch = _as_batch(value)
    return batch.item if batch else value


def _as_batch(value: Value) -> Repeated | None:
    """Return the entry of a list that repeats over rows. One that repeats over a row's turns is a conversation."""
    entry = value.content[0] if isinstance(value, AbstractList) and len(value.content) == 1 else None
    return entry if isinstance(entry, Repeated) and entry.origin.sources not in ((), TURNS_ORIGIN.sources) else None


def _encoded(tokenizer: LibraryObject, text: Value, arguments: CallArguments) -> Value:
    """Return the token ids of a text, which start with the tokenizer's usual BOS if it adds special tokens."""
    adds_special_tokens = arguments.keyword("add_special_tokens", True)
    start: Value = UNKNOWN
    if isinstance(adds_special_tokens, bool):
        start = SpecialToken.USUAL_BOS if adds_special_tokens else ""
    second = arguments.positional[1] if len(arguments.positional) > 1 else arguments.keywords.known().get("text_pair")
    pair = None if second is None else (*texts.parts_of(text), PAIR_MARK, *texts.parts_of(_one_row(second)))
    is_one_text = not pair and "text_target" not in arguments.keywords.content
    ids = texts.concatenated([start, text if is_one_text else UNKNOWN], is_tokenised=True)
    return replace(ids, tokenizer_call=_call_of(tokenizer, pair, arguments)) if isinstance(ids, SymbolicText) else ids


def _call_of(tokenizer: LibraryObject, pair: tuple[Value, ...] | None, arguments: CallArguments) -> TokenizerCall:
    """Return how a call of a tokenizer cuts long texts. A `max_length` with no `padding` is enough to make it."""
    length = arguments.keyword("max_length")
    is_known_length = type(length) is int and length > 0
    truncation = arguments.keyword("truncation")
    is_implied = truncation is None and is_known_length and arguments.keyword("padding", False) is False
    if not is_implied and truncation not in (True, "longest_first"):
        return TokenizerCall(pair, None, None)
    cuts_start = tokenizer.attributes.get("truncation_side") == "left"
    return TokenizerCall(pair, "start" if cuts_start else "end", length if is_known_length else None)


def _with_mask(ids: Value) -> AbstractDict:
    """Return token ids in the dict that a call of a tokenizer gives, beside an attention mask."""
    return AbstractDict({"input_ids": ids, "attention_mask": UNKNOWN})


def _rendered_chat(tokenizer: LibraryObject, messages: Value, options: AbstractDict) -> SymbolicText:
    """Return what `apply_chat_template` makes of one conversation, with the messages and tokenizer as they are now."""
    if isinstance(messages, AbstractList):
        messages = AbstractList(list(messages.content))
    chat = RenderedChat(messages, options, tokenizer.attributes.copy())
    return SymbolicText((chat,), is_tokenised=options.get("tokenize", True) is True)


def _call_tokenizer_method(interpreter: Interpreter, tokenizer: Value, name: str, arguments: CallArguments) -> Value:
    """Return the result of applying a tokenizer's chat template, or of encoding a text. Any other is UNKNOWN."""
    if name == "apply_chat_template":
        options = arguments.keywords.copy()
        options.content.pop("conversation", None)
        result = _for_each_row(arguments.first, lambda messages: _rendered_chat(tokenizer, messages, options))
        return _with_mask(result) if options.get("return_dict") is True else result
    if name not in ("__call__", "encode", "encode_plus"):
        return UNKNOWN
    ids = _for_each_row(arguments.get(0, "text", UNKNOWN), lambda text: _encoded(tokenizer, text, arguments))
    return ids if name == "encode" else _with_mask(ids)


def _change_template(interpreter: Interpreter, tokenizer: Value) -> Value:
    """Note that a tokenizer's chat template was replaced by an unknown one, and return the tokenizer."""
    if is_kind(unwrap_optional(tokenizer), "tokenizer"):
        interpreter.heap.store(unwrap_optional(tokenizer).attributes, "chat_template", UNKNOWN)
    return tokenizer


def _setup_chat_format(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the model and the tokenizer that TRL's `setup_chat_format` gives back, with a new chat template."""
    return arguments.get(0, "model"), _change_template(interpreter, arguments.get(1, "tokenizer"))


def _clone_chat_template(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of TRL's `clone_chat_template`: that of `setup_chat_format`, and the added tokens."""
    return *_setup_chat_format(interpreter, arguments), UNKNOWN


def _apply_chat_template(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the rows that Unsloth's function `apply_chat_template(rows, tokenizer, ...)` gives.

    It sets a new template on the tokenizer, and renders each row's "conversations" into its "text".
    """
    rows = datasets.as_dataset(arguments.first)
    tokenizer = unwrap_optional(arguments.get(1, "tokenizer"))
    if not isinstance(rows, Dataset) or not is_kind(tokenizer, "tokenizer") or not isinstance(rows.row, AbstractDict):
        return UNKNOWN
    _change_template(interpreter, tokenizer)
    text = _rendered_chat(tokenizer, rows.row.get("conversations", UNKNOWN), AbstractDict({"tokenize": False}))
    return files.with_columns(rows, {"text": text})


FUNCTIONS: dict[str, Handler] = {
    "get_chat_template": lambda interpreter, arguments: _change_template(interpreter, arguments.get(0, "tokenizer")),
    "setup_chat_format": _setup_chat_format,
    "clone_chat_template": _clone_chat_template,
    "apply_chat_template": _apply_chat_template,
}
METHODS: dict[str, MethodHandler] = {"tokenizer": _call_tokenizer_method}
