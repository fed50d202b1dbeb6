"""Tokenizers: the chat template that they apply, and the text that they turn into ids."""

from collections.abc import Callable

from llmctl.adapters.scripts.libraries import datasets, files
from llmctl.adapters.scripts.libraries.standard import Handler, MethodHandler
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    TURNS,
    UNKNOWN,
    Arguments,
    Chat,
    Dataset,
    Each,
    Items,
    Name,
    Table,
    Text,
    Thing,
    Token,
    Value,
    is_kind,
    present,
)

OWN_TEMPLATE = Name("the template that the tokenizer was loaded with")
_SPECIAL_TOKENS = (Token.BOS, Token.EOS, Token.PAD)


def new_tokenizer(name: Value) -> Thing:
    return Thing("tokenizer", Table({"name_or_path": name, "chat_template": OWN_TEMPLATE}))


def tokenizer_attribute(tokenizer: Thing, name: str) -> Value:
    """A special token that the script set to something unknown is still that token of the tokenizer that it saves."""
    own = tokenizer.attributes.get(name)
    if isinstance(own, str | Text | Token) or (name == "chat_template" and own is not ABSENT):
        return own
    for token in _SPECIAL_TOKENS:
        if name == token.value:
            return Text((token,))
        if name == f"{token.value}_id":
            return token
    return tokenizer if name == "tokenizer" else UNKNOWN  # A processor has one inside.


def _for_each_row(value: Value, change: Callable[[Value], Value]) -> Value:
    """Applies a change to one text or conversation, or to each of a batch."""
    each = value.content[0] if isinstance(value, Items) and len(value.content) == 1 else None
    if isinstance(each, Each) and each.origin.sources not in ((), TURNS.sources):
        return Items([Each(change(each.item), each.origin)])
    return change(value)


def _encoded(text: Value, arguments: Arguments) -> Value:
    adds_special = arguments.get(None, "add_special_tokens", True)
    start = {True: Token.USUAL_BOS, False: ""}.get(adds_special, UNKNOWN) if isinstance(adds_special, bool) else UNKNOWN
    return texts.concatenated([start, text], is_tokenised=True)


def _with_mask(ids: Value) -> Table:
    return Table({"input_ids": ids, "attention_mask": UNKNOWN})


def chat_text(tokenizer: Thing, messages: Value, options: Table) -> Text:
    """Returns what apply_chat_template writes."""
    kept = Items(list(messages.content)) if isinstance(messages, Items) else messages
    return Text((Chat(kept, options, tokenizer.attributes.copy()),), is_tokenised=options.get("tokenize", True) is True)


def _call_tokenizer_method(python: Interpreter, tokenizer: Value, name: str, arguments: Arguments) -> Value:
    if name == "apply_chat_template":
        options = arguments.keywords.copy()
        options.content.pop("conversation", None)
        result = _for_each_row(arguments.first, lambda messages: chat_text(tokenizer, messages, options))
        return _with_mask(result) if options.get("return_dict") is True else result
    if name not in ("__call__", "encode", "encode_plus"):
        return UNKNOWN
    text = arguments.get(0, "text", UNKNOWN)
    if len(arguments.positional) > 1 or arguments.keywords.content.keys() & {"text_pair", "text_target"}:
        text = UNKNOWN
    ids = _for_each_row(text, lambda each: _encoded(each, arguments))
    return ids if name == "encode" else _with_mask(ids)


def _change_template(python: Interpreter, tokenizer: Value) -> Value:
    if is_kind(present(tokenizer), "tokenizer"):
        python.memory.store(present(tokenizer).attributes, "chat_template", UNKNOWN)
    return tokenizer


def _setup_chat_format(python: Interpreter, arguments: Arguments) -> Value:
    return arguments.get(0, "model"), _change_template(python, arguments.get(1, "tokenizer"))


def _clone_chat_template(python: Interpreter, arguments: Arguments) -> Value:
    return *_setup_chat_format(python, arguments), UNKNOWN


def _apply_chat_template(python: Interpreter, arguments: Arguments) -> Value:
    """Unsloth's function of this name gives the tokenizer a template, and writes each conversation with it."""
    rows = datasets.as_dataset(arguments.first)
    tokenizer = present(arguments.get(1, "tokenizer"))
    if not isinstance(rows, Dataset) or not is_kind(tokenizer, "tokenizer") or not isinstance(rows.row, Table):
        return UNKNOWN
    _change_template(python, tokenizer)
    text = chat_text(tokenizer, rows.row.get("conversations", UNKNOWN), Table({"tokenize": False}))
    return files.with_columns(rows, {"text": text})


FUNCTIONS: dict[str, Handler] = {
    "get_chat_template": lambda python, arguments: _change_template(python, arguments.get(0, "tokenizer")),
    "setup_chat_format": _setup_chat_format,
    "clone_chat_template": _clone_chat_template,
    "apply_chat_template": _apply_chat_template,
}
METHODS: dict[str, MethodHandler] = {"tokenizer": _call_tokenizer_method}
