"""How a model is prompted and stopped, for programs that do none of what llmctl does around a template."""

import re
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
class Ending:
    ids: list[int]  # The tokenizer's own comes first.
    markers: list[str]  # Those that are not one token.
    hidden: frozenset[int]  # Tokens that write nothing in an answer.


class Prompting:
    """Of a plan's default model."""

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
        """Whether a request that does not say gets thought; None if the switch changes nothing."""
        unsaid, on, off = (self.text(QUESTION, thinking) for thinking in (None, True, False))
        return None if on == off else unsaid != off

    @cached_property
    def ending(self) -> Ending:
        request = Request(messages=QUESTION)
        answers = self.prompter.answer_format(request)
        ids = sorted(answers.stop_ids, key=lambda token: (token != self.tokenizer.eos_id, token))
        return Ending(ids, answers.markers, answers.hidden(read_chat(request)))

    @cached_property
    def needs_fixed_thinking(self) -> bool:
        """llama.cpp always sets the switch: on if it knows the template for a thinking one, and otherwise off."""
        return self.thinks is False or (bool(self.thinks) and self.spec.template_name in FORMATS)

    def template(self, *, for_llama_cpp: bool = False) -> str:
        """Jinja, in the few constructs that llama.cpp's engine has too."""
        spec, tokenizer = self.spec, self.tokenizer
        variables = self.prompter.variables
        defaults = spec.template_args | {"add_bos_token": tokenizer.adds_bos}
        defaults |= {} if spec.thinking is None else dict.fromkeys(THINKING_SWITCHES, spec.thinking)
        source = standalone(spec.template or "", variables, defaults)
        statements = []
        if for_llama_cpp:
            statements = self._for_llama_cpp(source)
            for pattern, replacement in _FOR_LLAMA_CPP.items() if spec.template_name in FORMATS else ():
                source = re.sub(pattern, replacement, source)
        statements += self._around(source)
        if jinja.reads_only_parts(source):
            statements += _TEXT_INTO_PARTS
        source = "".join(f"{{% {statement} %}}\n" for statement in statements) + source
        ours, theirs = self.text(QUESTION), jinja.attempt(source, QUESTION, tokenizer.special_tokens)
        if theirs and ours != theirs and ours.startswith(theirs):  # llmctl closes a thought that has no switch.
            source += f"{{% if add_generation_prompt %}}{{{{ {literal(ours.removeprefix(theirs))} }}}}{{% endif %}}"
        return source

    def _for_llama_cpp(self, source: str) -> list[str]:
        fixed = {"date_string": "left_undefined"}  # It sets today's, where Llama 3.1 is trained with a fixed one.
        if self.needs_fixed_thinking:
            is_on = self.text(QUESTION) == self.text(QUESTION, thinking=True)
            fixed |= dict.fromkeys(THINKING_SWITCHES, "true" if is_on else "none" if self.thinks else "false")
        if self.tokenizer.bos_id is None:  # It would take GPT-2's id for one.
            fixed["bos_token"] = '""'
        statements = [f"set {name} = {value}" for name, value in fixed.items() if re.search(rf"\b{name}\b", source)]
        # If a template never reads a system message, it moves that text into the user's.
        return statements + ['set unread = messages[0].content ~ ""'] * self.spec.strip_system

    def _around(self, source: str) -> list[str]:
        spec, statements, tokens = self.spec, [], self.tokenizer.special_tokens
        has_system = 'messages[0].role == "system"'
        if spec.strip_system:
            statements.append('set messages = messages | rejectattr("role", "equalto", "system") | list')
        if spec.system is not None:
            system = literal({"role": "system", "content": spec.system})
            statements.append(f"set messages = messages if {has_system} else [{system}] + messages")
        has_system_turn = jinja.SYSTEM["content"] in jinja.attempt(source, [jinja.SYSTEM, *QUESTION], tokens)
        if not has_system_turn:
            joined = 'messages[0].content ~ ("\\n\\n" if messages[0].content else "") ~ messages[1].content'
            folded = f'[{{"role": "user", "content": {joined}}}] + messages[2:]'
            statements.append(f"set messages = ({folded}) if {has_system} and messages | length > 1 else messages")
        return statements
