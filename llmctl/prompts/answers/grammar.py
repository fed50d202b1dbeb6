"""JSON schemas and forced tool calls, as masks over the vocabulary. llguidance does the work."""

import json
from collections.abc import Collection
from typing import Any

import llguidance
import numpy as np

from llmctl import limits
from llmctl.errors import GenerationError, RequestError
from llmctl.prompts.answers.calls import CallForm
from llmctl.prompts.messages import Tools
from llmctl.prompts.tokenizer import Tokenizer

# Left unbounded, whitespace is where a small model loops until its tokens run out.
_OPTIONS = {"whitespace_pattern": rf"[ ]|\n[ \t]{{0,{limits.JSON_INDENT}}}"}


class Constraint:
    """One request's place in its grammar. Once the text is whole, only an end-of-turn token is allowed."""

    def __init__(self, matcher: llguidance.LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    def allowed(self) -> np.ndarray | None:
        """Booleans by token id. Raises GenerationError if the grammar has grown past llguidance's limits."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def accept(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GenerationError("The answer could not be kept within the schema.", "Try a simpler schema.")


class Grammars:
    """Builds constraints for one tokenizer. Making one indexes the whole vocabulary, so keep it."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int], hidden: Collection[int]) -> None:
        if not stop_ids:
            raise RequestError("This model has no end-of-turn token, which structured output needs.", param="schema")
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, stop_ids, hidden))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=list(stop_ids))

    def constraint(self, schema: Any, tools: Tools, form: CallForm, reasoning: str) -> Constraint:
        """`reasoning` is "open" if the prompt began it, "allowed" if the model may, else "none"."""
        rules: dict[str, str] = {}
        if tools.callable:
            rules |= self._call_rules(tools, form)
        if schema is not None and not tools.required:
            rules["value"] = self._json(schema, "response_format")
        rules["answer"] = " | ".join(name for name in ("value", "calls") if name in rules)
        starts = {"open": "thought GAP? answer", "allowed": '("<think>" thought GAP?)? answer', "none": "answer"}
        rules |= {"start": starts[reasoning], "thought[lazy]": r"/(?s:.*)<\/think>/", "GAP": r"/\n{1,2}/"}
        grammar = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise _bad_schema(matcher.get_error(), "tools" if tools.required else "response_format")
        return Constraint(matcher, self._tokenizer.vocab_size)

    def _call_rules(self, tools: Tools, form: CallForm) -> dict[str, str]:
        rules = {}
        for index, (name, schema) in enumerate(tools.callable.items()):
            # A tool that lists no parameters takes none, and one that lists some takes no others.
            closed = {} if schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"} else {"additionalProperties": False}
            rules[f"arguments{index}"] = self._json({"type": "object"} | closed | schema, "tools")
            written = form.head.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1])
            rules[f"call{index}"] = f"{_quote(written)} arguments{index} {_quote(form.tail)}"
        more = f"({_quote(form.between)} call){{0,{limits.FORCED_CALLS - 1}}}" if tools.parallel else ""
        rules["call"] = " | ".join(f"call{index}" for index in range(len(tools.callable)))
        return rules | {"calls": f"{_quote(form.before)} call {more} {_quote(form.after)}"}

    def _json(self, schema: Any, param: str) -> str:
        if not isinstance(schema, dict):
            raise _bad_schema("it must be a JSON object", param)
        try:
            text = json.dumps(schema | {"x-guidance": _OPTIONS}, allow_nan=False)
        except (ValueError, TypeError, RecursionError) as error:
            raise _bad_schema("it is not plain JSON", param) from error
        if len(text) > limits.SCHEMA_CHARS:
            raise _bad_schema(f"it is longer than {limits.SCHEMA_CHARS:,} characters", param)
        if fault := llguidance.LLMatcher.validate_grammar('{"grammars": [{"json_schema": ' + text + "}]}"):
            raise _bad_schema(fault, param)
        return f"%json {text}"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _bad_schema(fault: str, param: str) -> RequestError:
    first = fault.strip().partition("\n")[0]
    if first.startswith("regex parse error"):
        first = "a pattern is not a regular expression that can be enforced"
    elif "coerce_one_of" in first:
        first = "the options of a oneOf may overlap; use anyOf"
    cause = first[:300].rstrip(".")
    return RequestError(f"The JSON schema cannot be used: {cause}.", param=param, code="invalid_schema", values=[cause])


class _Vocabulary:
    """A tokenizer as llguidance wants it. Tokens that write no text are special, so no grammar matches them."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int], hidden: Collection[int]) -> None:
        self._tokenizer = tokenizer
        pieces = [tokenizer.piece(token) for token in range(max(tokenizer.size, max(stop_ids) + 1))]
        silent = {*stop_ids, *hidden, *(token for token, piece in enumerate(pieces) if not piece)}
        self.tokens = [b"\xff<[%d]>" % token if token in silent else piece for token, piece in enumerate(pieces)]
        self.special_token_ids = sorted(silent)
        self.eos_token_id, self.bos_token_id = min(stop_ids), None
        self._by_byte = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Ids that spell exactly these bytes, which the usual encoding may not: it normalises, and finds specials."""
        ids = self._tokenizer.encode_continuation(data.decode(errors="ignore"))
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]
