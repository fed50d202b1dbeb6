"""Choose the chat template: the one that is given, else the recorded one, else the one saved with a tokenizer."""

import difflib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.facts import SAVED_RECORD
from llmctl.core.training import TrainedTemplate, TrainingRecord
from llmctl.prompts import formats, jinja
from llmctl.prompts.answers.reasoning import opens_reasoning
from llmctl.prompts.files import TokenizerFiles, read_template
from llmctl.prompts.formats import recorded
from llmctl.prompts.formats.catalog import table_of
from llmctl.prompts.formats.compiler import expression, literal
from llmctl.prompts.formats.format import Format
from llmctl.prompts.messages import THINKING_SWITCHES
from llmctl.settings.intent import LoadSettings

_COMMON = "chatml, alpaca, markers, llama3, vicuna"
OWN_NAMES = ("tokenizer_default", "jinja")  # Axolotl's names for the template that is saved with the tokenizer.
_GIVE_JINJA = "If the answers are not as trained, give its Jinja file with --template."
_TURNS = [("system", "S"), ("user", "PROBE-QUESTION"), ("assistant", "A"), ("user", "R")]
_CHAT = [{"role": role, "content": content} for role, content in _TURNS]
_QUESTION = _CHAT[1:2]


@dataclass(frozen=True)
class Choice:
    name: str
    source: str | None
    reason: str
    stops: tuple[str, ...] = ()
    fallback: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)  # Variables that training gave the template.
    system: str | None = None  # The trainer's default, where the template does not hold it.
    saved_twin: str | None = None  # A saved template that writes the same prompts, but for tools.


@dataclass(frozen=True)
class TemplateChooser:
    """Adds what is wrong to `problems`."""

    settings: LoadSettings
    found: dict[str, TokenizerFiles]  # Of "--tokenizer", the "adapter" and the "base".
    record: TrainingRecord
    variables: dict[str, Any]
    problems: list[Problem]

    @property
    def _trained(self) -> TrainedTemplate:
        return self.record.template_settings

    @property
    def _source(self) -> str:
        """Names the file that the trained template is known from."""
        fact = self.record.template
        if not fact:
            return "the trainer's files"
        return SAVED_RECORD if fact.saved else fact.source

    def choose(self) -> Choice:
        is_given = self.settings.template != "auto"
        choice = self._given(self.settings.template) if is_given else self._automatic()
        choice = replace(choice, arguments=choice.arguments | self._arguments())
        if choice.source is None or not self._works(choice.source, choice.reason):
            return choice
        source = choice.source if is_given else _with_prefix(choice.source, self._trained.get("response_prefix"))
        self._check_switch(source, choice.reason)
        return replace(choice, source=source)

    def _arguments(self) -> dict[str, Any]:
        """Returns the variables that training gave the template."""
        arguments = dict(self._trained.get("template_args", {}))
        if self.record.thinking and self.record.thinking.value is not None:
            arguments["enable_thinking"] = self.record.thinking.value
        return arguments

    def _warn(self, code: str, message: str, fix: str) -> None:
        self.problems.append(Problem("warning", code, message, fix))

    def _automatic(self) -> Choice:
        own = self._own()
        if choice := self._recorded(own) or own:
            return choice
        if self.found["base"].folder is None and self.found["--tokenizer"].folder is None:
            return Choice("base", None, "the base's own; unknown until the base is at hand")
        message = "The model has no chat template, so chats use the markers format (<|user|>, <|assistant|>)."
        fix = "If it was trained on another, pass --template (alpaca, chatml, a Jinja file), or use `generate --raw`."
        self._warn("no_template", message, fix)
        return replace(self._built_in("markers", "a fallback: no chat template was found"), fallback=True)

    def _own(self) -> Choice | None:
        for owner in ("adapter", "--tokenizer", "base"):
            if (files := self.found[owner]).template:
                name = "adapter" if owner == "adapter" else "base"
                return Choice(name, files.template, f"the {owner.lstrip('-')}'s {files.template_file}")
        return None

    def _recorded(self, own: Choice | None) -> Choice | None:
        """Returns the template that training's record names. None leaves it to the saved template."""
        fact = self.record.template
        if not fact:
            return None
        trained = fact.value
        if trained.get("jinja"):
            return Choice("adapter", trained["jinja"], f"the template in {self._source}")
        if trained.get("instruction_format") is not None:
            return self._user_defined(trained["instruction_format"])
        name = trained.get("template")
        if not name or name.startswith(OWN_NAMES):
            return None
        key = formats.find(name, self.record.trainer_name, recorded=True)
        if trained.get("saved_template") and table_of(self.record.trainer_name) == "swift":
            return own and self._in_swifts_way(own, key)
        if trained.get("saved_template") and own and own.name == "adapter":
            return replace(own, reason=f"{own.reason}, which is the {name} of {self._source}")
        if key is None:
            message = f"{self._source} names the template {name!r}, which is not built in."
            self._warn("unknown_template", message, _GIVE_JINJA)
            return None
        choice = self._built_in(key, fact.reason)
        return self._beside(own, choice) if own else choice

    def _user_defined(self, given: dict[str, str]) -> Choice | None:
        try:
            form = recorded.user_defined(given)
        except ValueError as error:
            self._warn("unknown_template", f"The format in {self._source} cannot be used: {error}.", _GIVE_JINJA)
            return None
        return Choice("adapter", form.template, f"the format in {self._source}")

    def _in_swifts_way(self, own: Choice, key: str | None) -> Choice:
        """swift's Jinja backend still takes the default system prompt and the thinking switch from its own format."""
        own = replace(own, reason=f"{own.reason}, as {self._source} says")
        if key is None:
            return own
        form = formats.FORMATS[key]
        system = jinja.attempt("{{ " + expression(form.default_system) + " }}", [], {})
        arguments = dict.fromkeys(THINKING_SWITCHES, self._arguments().get("enable_thinking", form.thinks))
        return replace(own, system=system, arguments=arguments if form.thought else {})

    def _beside(self, own: Choice, choice: Choice) -> Choice:
        """The record decides. A saved template that says the same is kept where it may know the tools better."""
        variables, form = self.variables | self._arguments(), formats.FORMATS[choice.name]
        ours, theirs = (
            [jinja.attempt(source or "", part, variables) for part in (_CHAT, _QUESTION)]
            for source in (choice.source, own.source)
        )
        if ours != theirs or form.user_with_input:
            return replace(choice, reason=f"{choice.reason}, which overrules {own.reason}")
        choice = replace(choice, reason=f"{choice.reason}, and {own.reason} agrees")
        has_trained_tools = ":" in choice.name and form.offer
        return replace(choice, saved_twin=own.source) if has_trained_tools else replace(choice, source=own.source)

    def _built_in(self, key: str, reason: str) -> Choice:
        is_its_trainers = key.startswith(f"{table_of(self.record.trainer_name)}:")
        form = self._as_trained(key) if is_its_trainers else formats.FORMATS[key]
        return Choice(key, form.template, reason, form.stops)

    def _as_trained(self, key: str) -> Format:
        trained = dict(self._trained)
        if self.settings.template != "auto":
            trained["response_prefix"] = None
        if self.settings.intent.follows_release:  # 0.1.0 wrote earlier answers in that way for every run.
            trained["last_answer_only"] = True
        try:
            return recorded.as_trained(key, trained)
        except KeyError:
            message = f"{self._source} names the tool format {trained['tool_format']!r}, which is not built in."
            self._warn("unknown_tool_format", message, "To use tools as trained, give a Jinja file with --template.")
            return recorded.as_trained(key, trained | {"tool_format": None})

    def _given(self, given: str) -> Choice:
        reason = "given with --template"
        if key := formats.find(given, self.record.trainer_name):
            return self._built_in(key, reason)
        try:
            if (path := Path(given).expanduser()).is_file():
                return Choice(given, read_template(path), reason)
        except LlmctlError as error:
            self.problems.append(Problem("error", "bad_template", error.message, error.fix))
            return Choice(given, None, reason)
        except (OSError, RuntimeError):  # Not a possible path: a pasted template, say.
            pass
        alike = [name for name in formats.names() if (":" in name) == (":" in given)]
        close = difflib.get_close_matches(given, alike, cutoff=0.7)
        fix = f"Did you mean {' or '.join(close)}?" if close else f"Give a Jinja file, or a name such as {_COMMON}."
        message = f"--template {given:.200} is neither a built-in format nor a file."
        self.problems.append(Problem("error", "bad_template", message, fix))
        return Choice(given, None, reason)

    def _works(self, source: str, reason: str) -> bool:
        """A template that cannot show a user's words is of no use. Some insist on a system message."""
        if any("PROBE-QUESTION" in jinja.attempt(source, part, self.variables) for part in (_QUESTION, _CHAT[:2])):
            return True
        try:
            jinja.render(source, _QUESTION, self.variables)
            cause = "it leaves out the user's message; a chat template loops over `messages`"
        except jinja.TemplateFailed as error:
            cause = str(error).rstrip(".")
        message = f"The chat template ({reason}) does not work: {cause}."
        fix = f"Mend it, or pass --template with one of {_COMMON}."
        self.problems.append(Problem("error", "bad_template", message, fix))
        return False

    def _check_switch(self, source: str, reason: str) -> None:
        if self.settings.think is None:
            return
        on, off = (
            jinja.attempt(source, _CHAT[:2], self.variables | dict.fromkeys(THINKING_SWITCHES, switch))
            for switch in (True, False)
        )
        if on == off and not opens_reasoning(on):  # A thought that the prompt opens can also be closed there.
            flag = "--think" if self.settings.think else "--no-think"
            message = f"{flag} changes nothing: the chat template ({reason}) has no thinking switch."
            self._warn("no_thinking_switch", message, "Leave it out, or pass a --template that has one.")


def _with_prefix(source: str, prefix: str | None) -> str:
    """Make prompts end with `prefix`, once."""
    if not prefix:
        return source
    body, text = source.removesuffix("\n"), literal(prefix)
    added = f"{{{{ {text} if add_generation_prompt and not whole.endswith({text}) }}}}"
    return "{% set whole %}\n" + body + "{%+ endset %}{{ whole }}" + added
