"""Renders chat templates in a sandbox that gives the same text as transformers', without importing transformers."""

import json
import re
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from llmctl.prompts.reshape import in_parts

_LEADING_TAG = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])")  # Such as <|im_end|> or [INST].
_LEADING_LINE = re.compile(r"\s*?(\n[^\n]*\w[^\n]*)")  # A new line with a word in it, such as "### Instruction:".
_TEXT_PART = {"type": "text", "text": "PROBE-TEXT"}
# Turns whose texts can be found again in whatever a template makes of them.
SYSTEM = {"role": "system", "content": "PROBE-SYSTEM"}
USER = {"role": "user", "content": "PROBE-USER"}
ANSWER = {"role": "assistant", "content": "PROBE-ANSWER"}


class TemplateFailed(Exception):
    """A template does not compile, or will not take these messages. The text is fit for users."""


class _GenerationTag(Extension):
    """The {% generation %} tag, with which trainers mark the assistant's text. It changes nothing in the prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    """Jinja's namespace, without private attributes.

    Templates come from strangers, and a planted dunder attribute is a way out of the sandbox.
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(name)
        super().__setitem__(name, value)


class _Dict:
    """The dict constructor, without the type's other attributes."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


def _refuse(message: str) -> NoReturn:
    raise TemplateFailed(f"{message!s:.300}")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Returns a value as JSON. This replaces Jinja's own filter, which sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=64)
def compile_template(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        dict=_Dict(),
        namespace=_Namespace,
    )
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise TemplateFailed(f"line {error.lineno}: {error.message}") from error


def render(source: str, messages: list[dict[str, Any]], variables: dict[str, Any], opener: bool = True) -> str:
    """Returns the text that a template makes of some messages. Raises TemplateFailed.

    With `opener`, the text ends with the start of the assistant's next turn.
    """
    if reads_only_parts(source):
        messages = [in_parts(message) for message in messages]
    return _render(source, messages, variables, opener)


@lru_cache(maxsize=64)
def reads_only_parts(source: str) -> bool:
    """Returns whether a template needs content as a list of parts. Some vision models' templates lose plain text."""
    return "PROBE-TEXT" not in _probe(source, "PROBE-TEXT") and "PROBE-TEXT" in _probe(source, [_TEXT_PART])


@lru_cache(maxsize=64)
def writes_images(source: str) -> bool:
    """Returns whether a template writes anything for an image among a message's parts."""
    with_image = _probe(source, [_TEXT_PART, {"type": "image"}])
    return "PROBE-TEXT" in with_image and with_image != _probe(source, [_TEXT_PART])


def _probe(source: str, content: Any) -> str:
    """Returns the prompt for one user's message; "" if the template fails, or prints a list of parts as Python does."""
    try:
        text = _render(source, [{"role": "user", "content": content}], {"bos_token": "", "eos_token": ""}, opener=True)
    except TemplateFailed:
        return ""
    is_printed_list = re.search("PROBE-TEXT['\"]}", text)
    return "" if is_printed_list else text


def _render(source: str, messages: list[dict[str, Any]], variables: dict[str, Any], opener: bool) -> str:
    template = compile_template(source)
    defaults = {"tools": None, "documents": None}
    try:
        return template.render(defaults | variables | {"messages": messages, "add_generation_prompt": opener})
    except TemplateFailed:
        raise
    except SecurityError as error:
        raise TemplateFailed("it does something that the sandbox forbids") from error
    except jinja2.UndefinedError as error:
        raise TemplateFailed(f"{error.message!s:.200}") from error
    except Exception as error:  # A template is a program, and may fail in any way.
        raise TemplateFailed(f"it failed with a {type(error).__name__}") from error


def attempt(source: str, messages: list[dict[str, Any]], variables: dict[str, Any], opener: bool = True) -> str:
    """Returns what `render` does, or "" if the template fails. It is for probing what a template can do."""
    try:
        return render(source, messages, variables, opener)
    except TemplateFailed:
        return ""


def turn_end(source: str, variables: dict[str, Any]) -> str | None:
    """Returns the marker that a template writes after an answer: a tag, or else the line that opens the next turn."""
    question = {"role": "user", "content": "Hi"}
    next_question = {"role": "user", "content": "PROBE-NEXT"}
    row = attempt(source, [question, ANSWER], variables, opener=False)
    after_last_answer = row.partition(ANSWER["content"])[2]
    prompt = attempt(source, [question, ANSWER, next_question], variables)
    between_turns = prompt.partition(ANSWER["content"])[2].partition(next_question["content"])[0]
    eos = variables.get("eos_token")
    # The end of a last answer comes first: gpt-oss ends earlier ones with a tag that it also uses mid-answer.
    for text in (after_last_answer, between_turns):
        if eos and text.lstrip().startswith(eos):
            return str(eos)
        if tag := _LEADING_TAG.match(text):
            return tag[1]
    line = _LEADING_LINE.match(between_turns)
    return line[1].rstrip() if line else None
