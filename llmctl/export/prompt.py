"""How a model is prompted and stopped, for programs that do none of what llmctl does around a template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from llmctl.core.errors import RequestError
from llmctl.core.events import Prompt
from llmctl.core.request import Json, Message, Request
from llmctl.plan import Plan
from llmctl.prompts import jinja
from llmctl.prompts.formats import FORMATS
from llmctl.prompts.formats.compiler import literal, standalone
from llmctl.prompts.messages import THINKING_SWITCHES, read_chat
from llmctl.prompts.prompter import Prompter

QUESTION: list[Message] = [jinja.USER]

# Some vision models' templates lose content that is plain text.
_TEXT_INTO_PARTS = [
    "set in_parts = namespace(messages=[])",
    "for message in messages",
    'set as_parts = {"role": message.role, "content": [{"type": "text", "text": message.content}]}',
    "set in_parts.messages = in_parts.messages + [as_parts if message.content is string else message]",
    "endfor",
    "set messages = in_parts.messages",
]

# What the built-in formats use of Jinja that llama.cpp lacks, and what it can do in its place.
# An empty expression keeps the space beside a statement.
_FOR_LLAMA_CPP = {
    r'\{\{ ([^{}]+?) \| map\("(\w+)"\) \| join\((".*?")\) \}\}': (
        r'{{ "" }}{% for item in \1 %}{{ item | \2 }}{{ "" if loop.last else \3 }}{% endfor %}{{ "" }}'
    ),
    r'map\(attribute="(\w+)\.(\w+)"\)': r'map(attribute="\1") | map(attribute="\2")',
    r"\| select \|": '| reject("equalto", "") |',
}


@dataclass(frozen=True)
class TurnEnding:
    """What ends a model's answer."""

    ids: list[int]  # The tokens that end a turn, with the tokenizer's EOS first.
    markers: list[str]  # The texts that end a turn and are not a single token.
    hidden: frozenset[int]  # Tokens that write nothing in an answer.


class ExportPrompting:
    """The prompts of a plan's default model, and a template with which other programs can make them."""

    def __init__(self, plan: Plan) -> None:
        self.spec = plan.models[plan.default_name].prompt
        self.prompter = Prompter(self.spec, plan.settings.trust_remote_code)
        self.tokenizer = self.prompter.tokenizer

    def prompt(self, request: Request) -> Prompt | None:
        """Returns the prompt that llmctl makes, or None if it refuses the request."""
        try:
            return self.prompter.render(request)
        except RequestError:
            return None

    def text(self, messages: list[Message], thinking: bool | None = None, tools: list[Json] | None = None) -> str:
        """Returns the text of llmctl's prompt for a chat, or "" if it refuses the chat."""
        prompt = self.prompt(Request(messages=messages, thinking=thinking, tools=tools))
        return prompt.text if prompt else ""

    @cached_property
    def thinks(self) -> bool | None:
        """Returns whether the model thinks when a request does not say. None if the thinking switch changes nothing."""
        without_thinking = self.text(QUESTION, thinking=False)
        if self.text(QUESTION, thinking=True) == without_thinking:
            return None
        return self.text(QUESTION) != without_thinking

    @cached_property
    def ending(self) -> TurnEnding:
        request = Request(messages=QUESTION)
        answers = self.prompter.answer_format(request)
        ids = sorted(answers.stop_ids, key=lambda token: (token != self.tokenizer.eos_id, token))
        return TurnEnding(ids, answers.markers, answers.hidden(read_chat(request)))

    @cached_property
    def needs_fixed_thinking(self) -> bool:
        """Returns whether the template must ignore the thinking switch, because llama.cpp would set it wrongly.

        llama.cpp always sets the switch: on if it knows the template for a thinking one, and otherwise off.
        """
        return self.thinks is False or (bool(self.thinks) and self.spec.template_name in FORMATS)

    def template(self, *, for_llama_cpp: bool = False, last_statements: Sequence[str] = ()) -> str:
        """Returns a Jinja template that makes llmctl's prompts with no help from llmctl.

        With `for_llama_cpp`, it also allows for the variables that llama.cpp sets and the constructs that it lacks.
        `last_statements` are run on the messages once the system message is in its place.
        """
        spec = self.spec
        defaults = spec.template_args | {"add_bos_token": self.tokenizer.adds_bos}
        if spec.thinking is not None:
            defaults |= dict.fromkeys(THINKING_SWITCHES, spec.thinking)
        source = standalone(spec.template or "", self.prompter.variables, defaults)
        statements = []
        if for_llama_cpp:
            statements = self._llama_cpp_statements(source)
            if spec.template_name in FORMATS:
                for pattern, replacement in _FOR_LLAMA_CPP.items():
                    source = re.sub(pattern, replacement, source)
        statements += [*self._system_statements(source), *last_statements]
        if jinja.reads_only_parts(source):
            statements += _TEXT_INTO_PARTS
        source = "".join(f"{{% {statement} %}}\n" for statement in statements) + source
        return source + self._missing_suffix(source)

    def _missing_suffix(self, source: str) -> str:
        """Returns Jinja for what llmctl adds after the template's prompt: it closes a thought that has no switch."""
        wanted = self.text(QUESTION)
        written = jinja.attempt(source, QUESTION, self.tokenizer.special_tokens)
        if not written or written == wanted or not wanted.startswith(written):
            return ""
        return f"{{% if add_generation_prompt %}}{{{{ {literal(wanted.removeprefix(written))} }}}}{{% endif %}}"

    def _llama_cpp_statements(self, source: str) -> list[str]:
        """Returns Jinja statements that undo what llama.cpp does before it runs a template."""
        # llama.cpp sets today's date, where Llama 3.1 is trained with a fixed one.
        fixed = {"date_string": "left_undefined"}
        if self.needs_fixed_thinking:
            fixed |= dict.fromkeys(THINKING_SWITCHES, self._fixed_thinking_value())
        if self.tokenizer.bos_id is None:  # llama.cpp would take GPT-2's id for a BOS.
            fixed["bos_token"] = '""'
        statements = [f"set {name} = {value}" for name, value in fixed.items() if re.search(rf"\b{name}\b", source)]
        if self.spec.strip_system:
            # If a template never reads a system message, llama.cpp moves that text into the user's.
            statements.append('set unread = messages[0].content ~ ""')
        return statements

    def _fixed_thinking_value(self) -> str:
        """Returns the value of the thinking switch, in Jinja, that gives llmctl's default prompt."""
        if self.text(QUESTION) == self.text(QUESTION, thinking=True):
            return "true"
        return "none" if self.thinks else "false"

    def _system_statements(self, source: str) -> list[str]:
        """Returns Jinja statements that drop, add or move the system message as llmctl does."""
        spec = self.spec
        tokens = self.tokenizer.special_tokens
        statements = []
        has_system = 'messages[0].role == "system"'
        if spec.strip_system:
            statements.append('set messages = messages | rejectattr("role", "equalto", "system") | list')
        if spec.system is not None:
            system = literal({"role": "system", "content": spec.system})
            statements.append(f"set messages = messages if {has_system} else [{system}] + messages")
        has_system_turn = jinja.SYSTEM["content"] in jinja.attempt(source, [jinja.SYSTEM, *QUESTION], tokens)
        if not has_system_turn:
            joined = 'messages[0].content ~ ("\\n\\n" if messages[0].content else "") ~ messages[1].content'
            merged = f'[{{"role": "user", "content": {joined}}}] + messages[2:]'
            statements.append(f"set messages = ({merged}) if {has_system} and messages | length > 1 else messages")
        return statements
