"""Turns JSON schemas, regexes and forced tool calls into masks over the vocabulary.

This module writes a grammar in Lark's syntax, as a rule for each name, and llguidance does the rest.
"""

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
_JSON_OPTIONS = {"whitespace_pattern": rf"[ ]|\n[ \t]{{0,{limits.JSON_INDENT}}}"}
_CAUSE_CHARS = 300  # How much of llguidance's error is quoted.
# The keywords of a schema that only name a value's type or describe the value.
_PLAIN_KEYWORDS = ("type", "title", "description", "default", "examples", "$schema")


class Constraint:
    """One request's place in its grammar. Once the text is whole, only an end-of-turn token is allowed."""

    def __init__(self, matcher: llguidance.LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    def allowed(self) -> np.ndarray | None:
        """Returns, for each token id, whether it may come next.

        Raises GenerationError if the grammar has grown past llguidance's limits.
        """
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def forced(self) -> list[int]:
        """Returns the next tokens, as far as the grammar leaves no choice."""
        return self._matcher.compute_ff_tokens()

    def accept(self, token: int) -> None:
        """Moves on by the token that was drawn."""
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GenerationError("The answer could not be kept within the schema.", "Try a simpler schema.")


class Grammars:
    """Builds constraints for one tokenizer. Making an instance indexes the whole vocabulary, so callers keep it."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int], hidden: Collection[int]) -> None:
        if not stop_ids:
            raise RequestError("This model has no end-of-turn token, which structured output needs.", param="schema")
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, stop_ids, hidden))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=list(stop_ids))

    def constraint(self, schema: Any, regex: str | None, tools: Tools, syntax: CallSyntax, lead: Lead) -> Constraint:
        """Returns a constraint that allows the `lead`, and then a matching value or calls. Raises RequestError."""
        rules: dict[str, str] = {}
        answers = []
        if (schema is not None or regex is not None) and not tools.required:
            rules["value"] = _json_rule(schema, "response_format") if regex is None else _regex_rule(regex)
            answers.append(f"{_quote(lead.before_value)} value")
        if tools.callable:
            rules |= _call_rules(tools, syntax)
            answers.append(f"{_quote(lead.before_calls)} calls")
        rules |= {"answer": " | ".join(answers), "start": "answer"}
        if lead.thought:
            rules |= _thought_rules(lead.thought, lead.is_open)
        grammar = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # Some faults show only when the first mask is computed.
        if matcher.is_error() and regex is not None:
            raise _bad_regex("nothing that the model can write matches it")
        if matcher.is_error():
            raise _bad_schema(matcher.get_error(), "tools" if tools.required else "response_format")
        return Constraint(matcher, self._tokenizer.vocab_size)


def _thought_rules(form: ThoughtFormat, is_open: bool) -> dict[str, str]:
    """Returns the rules for a thought before the answer. It is optional, unless the prompt has opened it."""
    end_marker = next(marker for marker in form.markers if form.closer.startswith(marker))
    rest_of_closer = form.closer.removeprefix(end_marker)
    thought = f"thought {_quote(rest_of_closer) or 'GAP?'}"
    start = f"{thought} answer" if is_open else f"(GAP? {_quote(form.opener)} {thought})? answer"
    return {"start": start, "thought[lazy]": _up_to_rule(end_marker), "GAP": r"/\n{1,2}/"}


def _call_rules(tools: Tools, syntax: CallSyntax) -> dict[str, str]:
    """Returns the rule `calls`, for a turn that calls any of the callable tools, and the rules that it refers to."""
    rules: dict[str, str] = {}
    for index, (name, schema) in enumerate(tools.callable.items()):
        # A tool that lists no parameters takes none, and one that lists some takes no others.
        closed = {} if schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"} else {"additionalProperties": False}
        arguments = _json_rule({"type": "object"} | closed | schema, "tools")  # This also checks the schema.
        if syntax.native and _is_simple(schema):
            rules |= _native_rules(f"call{index}", name, schema, syntax.native)
            continue
        heads = (head.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1]) for head in syntax.heads)
        rules[f"arguments{index}"] = arguments
        rules[f"call{index}"] = f"({' | '.join(map(_quote, heads))}) arguments{index} {_quote(syntax.tail)}"
    further_calls = ""
    if tools.parallel and syntax.between is not None:
        further_calls = f"({_quote(syntax.between)} call){{0,{limits.FORCED_CALLS - 1}}}"
    rules["call"] = " | ".join(f"call{index}" for index in range(len(tools.callable)))
    return rules | {"calls": f"{_quote(syntax.before)} call {further_calls} {_quote(syntax.after)}"}


def _is_simple(schema: dict[str, Any]) -> bool:
    """Returns whether a tool's arguments can be enforced one by one, with its strings as bare text."""
    properties = schema.get("properties", {})
    return (
        schema.keys() <= {"properties", "required", "additionalProperties", *_PLAIN_KEYWORDS}
        and not schema.get("additionalProperties")
        and set(schema.get("required", ())) <= properties.keys()
        and all(re.fullmatch(r"[\w.-]+", key) and _is_simple_value(value) for key, value in properties.items())
    )


def _is_simple_value(schema: Any) -> bool:
    if not isinstance(schema, dict) or '"$ref"' in json.dumps(schema):
        return False
    if schema.get("type") == "string":
        is_text = {type(option) for option in schema.get("enum", [""])} == {str}
        return is_text and schema.keys() <= {"enum", *_PLAIN_KEYWORDS}
    return schema.get("type") in ("integer", "number", "boolean", "array", "object")


def _native_rules(rule: str, name: str, schema: dict[str, Any], syntax: ArgumentSyntax) -> dict[str, str]:
    """Returns the rules for a call of the tool `name`, in a format whose arguments are not JSON.

    The arguments come in one order, and those that are not required may be left out. Every argument but the first
    follows a separator, so the rules are built from the last argument back, with a branch for each possible first.
    """
    properties = schema.get("properties", {})
    required = schema.get("required", ())
    keys = sorted(properties, key=str.lower) if syntax.sorted_keys else list(properties)
    rules: dict[str, str] = {}
    beginnings = [""]  # The ways to write the arguments if all the earlier ones are left out.
    later_arguments = ""  # The name of the rule for the arguments after the current one.
    for index, key in reversed(list(enumerate(keys))):
        argument = f"{rule}_argument{index}"
        rules |= _argument_rules(argument, key, properties[key], syntax)
        after_separator = f"({_quote(syntax.separator)} {argument})"
        if key in required:
            beginnings = [f"{argument} {later_arguments}"]
        else:
            beginnings = [f"{argument} {later_arguments}", *beginnings]
            after_separator += "?"
        rules[f"{rule}_from{index}"] = f"{after_separator} {later_arguments}"
        later_arguments = f"{rule}_from{index}"
    head = _quote(syntax.head.replace("NAME", name))
    tail = _quote(syntax.tail)
    return rules | {rule: " | ".join(f"{head} {beginning} {tail}" for beginning in beginnings)}


def _argument_rules(rule: str, key: str, schema: dict[str, Any], syntax: ArgumentSyntax) -> dict[str, str]:
    """Returns the rules for one argument: its key, and then JSON, one of an enum's strings, or any text."""
    opener, closer = syntax.string if schema["type"] == "string" else syntax.other
    start = _quote(syntax.key.replace("KEY", key) + opener)
    if schema["type"] != "string":
        return {rule: f"{start} {rule}_value {_quote(closer)}", f"{rule}_value": _json_rule(schema, "tools")}
    if "enum" in schema:
        return {rule: f"{start} ({' | '.join(_quote(option + closer) for option in schema['enum'])})"}
    tag = closer.strip()
    after_tag = closer.partition(tag)[2]
    return {rule: f"{start} {rule}_value {_quote(after_tag)}", f"{rule}_value[lazy]": _up_to_rule(tag)}


def _json_rule(schema: Any, param: str) -> str:
    """Returns the body of a rule for JSON that fits a schema. Raises RequestError, naming `param`, for a bad schema."""
    if not isinstance(schema, dict):
        raise _bad_schema("it must be a JSON object", param)
    try:
        text = json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise _bad_schema("it is not plain JSON", param) from error
    if len(text) > limits.SCHEMA_CHARS:
        raise _bad_schema(f"it is longer than {limits.SCHEMA_CHARS:,} characters", param)
    if fault := llguidance.LLMatcher.validate_grammar('{"grammars": [{"json_schema": ' + text + "}]}"):
        raise _bad_schema(fault, param)
    return f"%json {text}"


def _regex_rule(regex: str) -> str:
    """Returns the body of a rule for text that matches a regex. Raises RequestError for a bad regex."""
    if len(regex) > limits.SCHEMA_CHARS:
        raise _bad_regex(f"it is longer than {limits.SCHEMA_CHARS:,} characters")
    rule = f"/{llguidance.regex_to_lark(regex, '')}/" if regex else '""'
    if fault := llguidance.LLMatcher.validate_grammar(f"start: {rule}"):
        causes = re.findall(r"error: (.+)", fault)
        raise _bad_regex(causes[-1] if causes else "it is not a regular expression that can be enforced")
    return rule


def _bad_regex(fault: str) -> RequestError:
    cause = fault[:_CAUSE_CHARS].rstrip(".")
    return RequestError(f"The regex cannot be used: {cause}.", param="regex", code="invalid_regex", values=[cause])


def _quote(text: str) -> str:
    """Returns a text as a literal in a rule. An empty text gives nothing."""
    return json.dumps(text, ensure_ascii=False) if text else ""


def _up_to_rule(tag: str) -> str:
    """Returns the body of a lazy rule, which matches any text up to and with the tag."""
    return "/(?s:.*)" + re.escape(tag).replace("/", r"\/") + "/"


def _bad_schema(fault: str, param: str) -> RequestError:
    first_line = fault.strip().partition("\n")[0]
    if first_line.startswith("regex parse error"):
        first_line = "a pattern is not a regular expression that can be enforced"
    elif "coerce_one_of" in first_line:
        first_line = "the options of a oneOf may overlap; use anyOf"
    cause = first_line[:_CAUSE_CHARS].rstrip(".")
    return RequestError(f"The JSON schema cannot be used: {cause}.", param=param, code="invalid_schema", values=[cause])


class _Vocabulary:
    """A tokenizer as llguidance wants it. Tokens that write no text are special, so no grammar matches them."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int], hidden: Collection[int]) -> None:
        self._tokenizer = tokenizer
        pieces = [tokenizer.piece(token) for token in range(max(tokenizer.size, max(stop_ids) + 1))]
        silent = {*stop_ids, *hidden, *(token for token, piece in enumerate(pieces) if not piece)}
        # To llguidance, a token that starts with the byte 0xFF is special.
        self.tokens = [b"\xff<[%d]>" % token if token in silent else piece for token, piece in enumerate(pieces)]
        self.special_token_ids = sorted(silent)
        self.eos_token_id = min(stop_ids)
        self.bos_token_id = None
        self._by_byte = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Returns ids that spell exactly these bytes.

        The usual encoding may not, since it normalises text and finds special tokens. Then each byte gets a token.
        """
        ids = self._tokenizer.encode_continuation(data.decode(errors="ignore"))
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]
