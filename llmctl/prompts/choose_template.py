"""Chooses the chat template: the one that is given, else the recorded one, else the one saved with a tokenizer."""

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

_COMMON_FORMATS = "chatml, alpaca, markers, llama3, vicuna"
OWN_NAMES = ("tokenizer_default", "jinja")  # Axolotl's names for the template that is saved with the tokenizer.
_GIVE_JINJA = "If the answers are not as trained, give its Jinja file with --template."
_SIMILAR_ENOUGH = 0.7  # The ratio in difflib from which a format's name is suggested for a mistyped one.

# Short chats with which templates are probed.
_QUESTION = [{"role": "user", "content": "PROBE-QUESTION"}]
_SYSTEM_AND_QUESTION = [{"role": "system", "content": "S"}, *_QUESTION]
_CHAT = [*_SYSTEM_AND_QUESTION, {"role": "assistant", "content": "A"}, {"role": "user", "content": "R"}]


@dataclass(frozen=True)
class TemplateChoice:
    """A chosen chat template, with the reason and with what else the choice decides."""

    name: str  # As PromptSpec.template_name.
    source: str | None
    reason: str
    stops: tuple[str, ...] = ()
    fallback: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)  # Variables that training gave the template.
    system: str | None = None  # The trainer's default system prompt, where the template does not hold it.
    equivalent_saved_template: str | None = None  # A saved template that writes the same prompts, but for tools.


@dataclass(frozen=True)
class TemplateChooser:
    """Chooses one model's chat template, and adds whatever is wrong to `problems`.

    A "saved" template is one among a tokenizer's files. A "recorded" one is named or held by the trainer's files.
    """

    settings: LoadSettings
    files_by_owner: dict[str, TokenizerFiles]  # The owners are "--tokenizer", "adapter" and "base".
    record: TrainingRecord
    variables: dict[str, Any]
    problems: list[Problem]

    @property
    def _trained(self) -> TrainedTemplate:
        return self.record.template_settings

    @property
    def _record_file(self) -> str:
        """The name, for messages, of the file that the trained template is known from."""
        fact = self.record.template
        if not fact:
            return "the trainer's files"
        return SAVED_RECORD if fact.saved else fact.source

    def choose(self) -> TemplateChoice:
        is_given = self.settings.template != "auto"
        choice = self._given(self.settings.template) if is_given else self._automatic()
        choice = replace(choice, arguments=choice.arguments | self._trained_arguments())
        if choice.source is None or not self._works(choice.source, choice.reason):
            return choice
        source = (
            choice.source if is_given else _with_response_prefix(choice.source, self._trained.get("response_prefix"))
        )
        self._check_thinking_switch(source, choice.reason)
        return replace(choice, source=source)

    def _trained_arguments(self) -> dict[str, Any]:
        """Returns the variables that training gave the template."""
        arguments = dict(self._trained.get("template_args", {}))
        if self.record.thinking and self.record.thinking.value is not None:
            arguments["enable_thinking"] = self.record.thinking.value
        return arguments

    def _warn(self, code: str, message: str, fix: str) -> None:
        self.problems.append(Problem("warning", code, message, fix))

    def _automatic(self) -> TemplateChoice:
        """Returns the recorded template, or else a saved one, or else the markers format."""
        saved = self._saved()
        choice = self._recorded(saved) or saved
        if choice:
            return choice
        if self.files_by_owner["base"].folder is None and self.files_by_owner["--tokenizer"].folder is None:
            return TemplateChoice("base", None, "the base's own; unknown until the base is at hand")
        message = "The model has no chat template, so chats use the markers format (<|user|>, <|assistant|>)."
        fix = "If it was trained on another, pass --template (alpaca, chatml, a Jinja file), or use `generate --raw`."
        self._warn("no_template", message, fix)
        return replace(self._built_in("markers", "a fallback: no chat template was found"), fallback=True)

    def _saved(self) -> TemplateChoice | None:
        """Returns the first template that is saved among a tokenizer's files, starting with the adapter's."""
        for owner in ("adapter", "--tokenizer", "base"):
            files = self.files_by_owner[owner]
            if files.template:
                name = "adapter" if owner == "adapter" else "base"
                return TemplateChoice(name, files.template, f"the {owner.lstrip('-')}'s {files.template_file}")
        return None

    def _recorded(self, saved: TemplateChoice | None) -> TemplateChoice | None:
        """Returns the template that training's record names, or None to leave the choice to the saved template."""
        fact = self.record.template
        if not fact:
            return None
        trained = fact.value
        if trained.get("jinja"):
            return TemplateChoice("adapter", trained["jinja"], f"the template in {self._record_file}")
        if trained.get("instruction_format") is not None:
            return self._user_defined(trained["instruction_format"])
        name = trained.get("template")
        if not name or name.startswith(OWN_NAMES):
            return None
        key = formats.find(name, self.record.trainer_name, recorded=True)
        if trained.get("saved_template") and table_of(self.record.trainer_name) == "swift":
            return self._with_swift_defaults(saved, key) if saved else None
        if trained.get("saved_template") and saved and saved.name == "adapter":
            return replace(saved, reason=f"{saved.reason}, which is the {name} of {self._record_file}")
        if key is None:
            message = f"{self._record_file} names the template {name!r}, which is not built in."
            self._warn("unknown_template", message, _GIVE_JINJA)
            return None
        choice = self._built_in(key, fact.reason)
        return self._reconcile(choice, saved) if saved else choice

    def _user_defined(self, given: dict[str, str]) -> TemplateChoice | None:
        """Returns the format that an Axolotl dataset's `type` describes, or None with a warning if it is unusable."""
        try:
            form = recorded.user_defined(given)
        except ValueError as error:
            self._warn("unknown_template", f"The format in {self._record_file} cannot be used: {error}.", _GIVE_JINJA)
            return None
        return TemplateChoice("adapter", form.template, f"the format in {self._record_file}")

    def _with_swift_defaults(self, saved: TemplateChoice, key: str | None) -> TemplateChoice:
        """Returns a saved template as ms-swift's Jinja backend renders it.

        That backend still takes the default system prompt and the thinking switch from ms-swift's own format, `key`.
        """
        saved = replace(saved, reason=f"{saved.reason}, as {self._record_file} says")
        if key is None:
            return saved
        form = formats.FORMATS[key]
        system = jinja.attempt("{{ " + expression(form.default_system) + " }}", [], {})
        thinks = self._trained_arguments().get("enable_thinking", form.thinks)
        arguments = dict.fromkeys(THINKING_SWITCHES, thinks) if form.thought else {}
        return replace(saved, system=system, arguments=arguments)

    def _reconcile(self, built_in: TemplateChoice, saved: TemplateChoice) -> TemplateChoice:
        """Chooses between the built-in format that the record names and a saved template.

        If they write different prompts, the record decides. If they agree, the saved template's source is used, since
        it may know the model's tools better, unless the trainer has a tool format of its own.
        """
        form = formats.FORMATS[built_in.name]
        if self._sample_prompts(built_in) != self._sample_prompts(saved) or form.user_with_input:
            return replace(built_in, reason=f"{built_in.reason}, which overrules {saved.reason}")
        choice = replace(built_in, reason=f"{built_in.reason}, and {saved.reason} agrees")
        is_a_trainers_format = ":" in built_in.name
        if is_a_trainers_format and form.offer:
            return replace(choice, equivalent_saved_template=saved.source)
        return replace(choice, source=saved.source)

    def _sample_prompts(self, choice: TemplateChoice) -> list[str]:
        variables = self.variables | self._trained_arguments()
        return [jinja.attempt(choice.source or "", messages, variables) for messages in (_CHAT, _QUESTION)]

    def _built_in(self, key: str, reason: str) -> TemplateChoice:
        """Returns a built-in format. If it belongs to the trainer of this run, the run's other settings apply to it."""
        belongs_to_trainer = key.startswith(f"{table_of(self.record.trainer_name)}:")
        form = self._as_trained(key) if belongs_to_trainer else formats.FORMATS[key]
        return TemplateChoice(key, form.template, reason, form.stops)

    def _as_trained(self, key: str) -> Format:
        """Returns a trainer's format as this run's settings changed it. An unknown tool format gives a warning."""
        trained = dict(self._trained)
        if self.settings.template != "auto":
            trained["response_prefix"] = None
        if self.settings.intent.follows_release:  # 0.1.0 dropped the thoughts of earlier answers for every run.
            trained["last_answer_only"] = True
        try:
            return recorded.as_trained(key, trained)
        except KeyError:
            message = f"{self._record_file} names the tool format {trained['tool_format']!r}, which is not built in."
            self._warn("unknown_tool_format", message, "To use tools as trained, give a Jinja file with --template.")
            return recorded.as_trained(key, trained | {"tool_format": None})

    def _given(self, given: str) -> TemplateChoice:
        """Returns the built-in format or the Jinja file that --template names."""
        reason = "given with --template"
        if key := formats.find(given, self.record.trainer_name):
            return self._built_in(key, reason)
        try:
            path = Path(given).expanduser()
            if path.is_file():
                return TemplateChoice(given, read_template(path), reason)
        except LlmctlError as error:
            self.problems.append(Problem("error", "bad_template", error.message, error.fix))
            return TemplateChoice(given, None, reason)
        except (OSError, RuntimeError):  # The text cannot be a path. It may be a pasted template.
            pass
        message = f"--template {given:.200} is neither a built-in format nor a file."
        self.problems.append(Problem("error", "bad_template", message, _suggest_format(given)))
        return TemplateChoice(given, None, reason)

    def _works(self, source: str, reason: str) -> bool:
        """Returns whether a template writes a user's question, and adds a problem if it does not."""
        for messages in (_QUESTION, _SYSTEM_AND_QUESTION):  # Some templates insist on a system message.
            if "PROBE-QUESTION" in jinja.attempt(source, messages, self.variables):
                return True
        try:
            jinja.render(source, _QUESTION, self.variables)
            cause = "it leaves out the user's message; a chat template loops over `messages`"
        except jinja.TemplateFailed as error:
            cause = str(error).rstrip(".")
        message = f"The chat template ({reason}) does not work: {cause}."
        fix = f"Mend it, or pass --template with one of {_COMMON_FORMATS}."
        self.problems.append(Problem("error", "bad_template", message, fix))
        return False

    def _check_thinking_switch(self, source: str, reason: str) -> None:
        """Warns if --think or --no-think was given and changes nothing in the prompt."""
        if self.settings.think is None:
            return
        on, off = (
            jinja.attempt(source, _SYSTEM_AND_QUESTION, self.variables | dict.fromkeys(THINKING_SWITCHES, switch))
            for switch in (True, False)
        )
        if on == off and not opens_reasoning(on):  # A thought that the prompt opens can also be closed there.
            flag = "--think" if self.settings.think else "--no-think"
            message = f"{flag} changes nothing: the chat template ({reason}) has no thinking switch."
            self._warn("no_thinking_switch", message, "Leave it out, or pass a --template that has one.")


def _suggest_format(mistyped: str) -> str:
    """Returns the fix for an unknown name. Names with a trainer's prefix are suggested only for a name with one."""
    names = [name for name in formats.names() if (":" in name) == (":" in mistyped)]
    similar = difflib.get_close_matches(mistyped, names, cutoff=_SIMILAR_ENOUGH)
    if similar:
        return f"Did you mean {' or '.join(similar)}?"
    return f"Give a Jinja file, or a name such as {_COMMON_FORMATS}."


def _with_response_prefix(source: str, prefix: str | None) -> str:
    """Returns a template that adds `prefix` to the end of each prompt that does not end with it already."""
    if not prefix:
        return source
    body = source.removesuffix("\n")  # Jinja drops a source's last newline.
    text = literal(prefix)
    added = f"{{{{ {text} if add_generation_prompt and not whole.endswith({text}) }}}}"
    return "{% set whole %}\n" + body + "{%+ endset %}{{ whole }}" + added
