"""JSON schemas, regexes and forced tool calls, as masks over the vocabulary. llguidance does the work."""

import json
import re
from collections.abc import Collection
from typing import Any

import llguidance
import numpy as np

from llmctl.core import limits
from llmctl.core.errors import GenerationError, RequestError
from llmctl.prompts.answers.calls.base import ArgumentSyntax, CallSyntax
from llmctl.prompts.answers.reasoning import Lead, ThoughtFormat
from llmctl.prompts.messages import Tools
from llmctl.prompts.tokenizer import Tokenizer

# Left unbounded, whitespace is where a small model loops until its tokens run out.
_OPTIONS = {"whitespace_pattern": rf"[ ]|\n[ \t]{{0,{limits.JSON_INDENT}}}"}
_DESCRIBING = ("type", "title", "description", "default", "examples", "$schema")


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

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self._matcher.compute_ff_tokens()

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

    def constraint(self, schema: Any, regex: str | None, tools: Tools, syntax: CallSyntax, lead: Lead) -> Constraint:
        rules: dict[str, str] = {}
        answers = []
        if (schema is not None or regex is not None) and not tools.required:
            rules["value"] = _json(schema, "response_format") if regex is None else _pattern(regex)
            answers.append(f"{_quote(lead.before_value)} value")
        if tools.callable:
            rules |= _call_rules(tools, syntax)
            answers.append(f"{_quote(lead.before_calls)} calls")
        rules |= {"answer": " | ".join(answers), "start": "answer"}
        if lead.thought:
            rules |= _thought_rules(lead.thought, lead.is_open)
        grammar = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error() and regex is not None:
            raise _bad_regex("nothing that the model can write matches it")
        if matcher.is_error():
            raise _bad_schema(matcher.get_error(), "tools" if tools.required else "response_format")
        return Constraint(matcher, self._tokenizer.vocab_size)


def _thought_rules(form: ThoughtFormat, is_open: bool) -> dict[str, str]:
    end = next(marker for marker in form.markers if form.closer.startswith(marker))
    rest = form.closer.removeprefix(end)
    thought = f"thought {_quote(rest) or 'GAP?'}"
    start = f"{thought} answer" if is_open else f"(GAP? {_quote(form.opener)} {thought})? answer"
    return {"start": start, "thought[lazy]": _up_to(end), "GAP": r"/\n{1,2}/"}


def _call_rules(tools: Tools, syntax: CallSyntax) -> dict[str, str]:
    rules: dict[str, str] = {}
    for index, (name, schema) in enumerate(tools.callable.items()):
        # A tool that lists no parameters takes none, and one that lists some takes no others.
        closed = {} if schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"} else {"additionalProperties": False}
        arguments = _json({"type": "object"} | closed | schema, "tools")
        if syntax.native and _is_simple(schema):
            rules |= _native_rules(f"call{index}", name, schema, syntax.native)
            continue
        heads = (head.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1]) for head in syntax.heads)
        rules[f"arguments{index}"] = arguments
        rules[f"call{index}"] = f"({' | '.join(map(_quote, heads))}) arguments{index} {_quote(syntax.tail)}"
    more = ""
    if tools.parallel and syntax.between is not None:
        more = f"({_quote(syntax.between)} call){{0,{limits.FORCED_CALLS - 1}}}"
    rules["call"] = " | ".join(f"call{index}" for index in range(len(tools.callable)))
    return rules | {"calls": f"{_quote(syntax.before)} call {more} {_quote(syntax.after)}"}


def _is_simple(schema: dict[str, Any]) -> bool:
    """Whether a tool's arguments can be enforced one by one, with its strings as bare text."""
    properties = schema.get("properties", {})
    return (
        schema.keys() <= {"properties", "required", "additionalProperties", *_DESCRIBING}
        and not schema.get("additionalProperties")
        and set(schema.get("required", ())) <= properties.keys()
        and all(re.fullmatch(r"[\w.-]+", key) and _is_simple_value(value) for key, value in properties.items())
    )


def _is_simple_value(schema: Any) -> bool:
    if not isinstance(schema, dict) or '"$ref"' in json.dumps(schema):
        return False
    if schema.get("type") == "string":
        is_text = {type(option) for option in schema.get("enum", [""])} == {str}
        return is_text and schema.keys() <= {"enum", *_DESCRIBING}
    return schema.get("type") in ("integer", "number", "boolean", "array", "object")


def _native_rules(rule: str, name: str, schema: dict[str, Any], syntax: ArgumentSyntax) -> dict[str, str]:
    """The arguments come in one order, and those that are not required may be left out."""
    properties, required = schema.get("properties", {}), schema.get("required", ())
    keys = sorted(properties, key=str.lower) if syntax.sorted_keys else list(properties)
    rules: dict[str, str] = {}
    firsts, rest = [""], ""  # The ways to begin, and the rule for the arguments after this one.
    for index, key in reversed(list(enumerate(keys))):
        argument = f"{rule}_argument{index}"
        rules |= _argument_rules(argument, key, properties[key], syntax)
        firsts = [f"{argument} {rest}", *([] if key in required else firsts)]
        rules[f"{rule}_from{index}"] = f"({_quote(syntax.separator)} {argument}){'' if key in required else '?'} {rest}"
        rest = f"{rule}_from{index}"
    head, tail = _quote(syntax.head.replace("NAME", name)), _quote(syntax.tail)
    return rules | {rule: " | ".join(f"{head} {first} {tail}" for first in firsts)}


def _argument_rules(rule: str, key: str, schema: dict[str, Any], syntax: ArgumentSyntax) -> dict[str, str]:
    opener, closer = syntax.string if schema["type"] == "string" else syntax.other
    start = _quote(syntax.key.replace("KEY", key) + opener)
    if schema["type"] != "string":
        return {rule: f"{start} {rule}_value {_quote(closer)}", f"{rule}_value": _json(schema, "tools")}
    if "enum" in schema:
        return {rule: f"{start} ({' | '.join(_quote(option + closer) for option in schema['enum'])})"}
    tag = closer.strip()
    return {rule: f"{start} {rule}_value {_quote(closer.partition(tag)[2])}", f"{rule}_value[lazy]": _up_to(tag)}


def _json(schema: Any, param: str) -> str:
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


def _pattern(regex: str) -> str:
    if len(regex) > limits.SCHEMA_CHARS:
        raise _bad_regex(f"it is longer than {limits.SCHEMA_CHARS:,} characters")
    rule = f"/{llguidance.regex_to_lark(regex, '')}/" if regex else '""'
    if fault := llguidance.LLMatcher.validate_grammar(f"start: {rule}"):
        causes = re.findall(r"error: (.+)", fault)
        raise _bad_regex(causes[-1] if causes else "it is not a regular expression that can be enforced")
    return rule


def _bad_regex(fault: str) -> RequestError:
    cause = fault[:300].rstrip(".")
    return RequestError(f"The regex cannot be used: {cause}.", param="regex", code="invalid_regex", values=[cause])


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _up_to(tag: str) -> str:
    """Any text and then the tag, for a lazy rule."""
    return "/(?s:.*)" + re.escape(tag).replace("/", r"\/") + "/"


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
