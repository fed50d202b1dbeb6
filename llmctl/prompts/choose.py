"""Choose the tokenizer, template, system prompt and stops that an adapter was trained with, each with its reason."""

import difflib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmctl.errors import LlmctlError, Problem
from llmctl.plan import PromptSpec
from llmctl.prompts import formats, jinja
from llmctl.prompts.files import TokenizerFiles, read_folder, read_template
from llmctl.settings import Settings

_COMMON = "chatml, alpaca, markers, llama3, vicuna"
_OWN = ("tokenizer_default", "jinja")  # Axolotl's names for the template that is saved with the tokenizer.


@dataclass(frozen=True, kw_only=True)
class PromptRecord:
    """What a trainer's side files say of the prompt."""

    source: str = "the trainer's files"  # Named in reasons: "args.json".
    trainer: str | None = None  # "llamafactory", "swift", "axolotl"...: one name can mean different formats.
    template: str | None = None  # As the trainer spells it. "pretrain" is BOS and raw text; "completion" is raw text.
    saved_template: bool = False  # The trainer rendered the tokenizer's own template, whatever `template` names.
    jinja: str | None = None  # A template's source.
    instruction_format: dict[str, str] | None = None  # Axolotl's dataset type, where it is a mapping.
    template_args: dict[str, Any] = field(default_factory=dict)  # Variables that the template was given.
    tool_format: str | None = None  # LLaMA-Factory's tool_format, or swift's agent_template.
    system: str | None = None
    system_source: str | None = None  # Where `system` is from, if not from `source`.
    thinking: bool | None = None
    empty_thought: bool | None = None  # Whether swift put one before each answer that had no thought.
    last_turn_only: bool = False  # Earlier answers were masked, and so lost their thoughts.
    response_prefix: str | None = None  # Text that every answer was made to start with. Even "" is one.
    stop_tokens: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Choice:
    name: str
    source: str | None
    reason: str
    stops: tuple[str, ...] = ()
    fallback: bool = False


def choose_prompt(
    settings: Settings, adapter_folder: Path | None, base_folder: Path | None, record: PromptRecord | None = None
) -> tuple[PromptSpec, dict[str, str], list[Problem]]:
    """The spec; the reasons for its "tokenizer", "template", "system" and "stops"; and what is wrong.

    `base_folder` holds the base's tokenizer, and is None while the base is out of reach.
    """
    record = record or PromptRecord()
    problems: list[Problem] = []
    folders = {"--tokenizer": _given_tokenizer(settings, problems), "adapter": adapter_folder, "base": base_folder}
    found = {owner: _read(folder, problems) for owner, folder in folders.items()}
    tokenizer, tokenizer_reason = _choose_tokenizer(found, problems)
    tokens = found["base"].special_tokens | found["adapter"].special_tokens | tokenizer.special_tokens
    # EOS may be known only once the tokenizer is built, and it stops generation in any case.
    variables: dict[str, Any] = {"bos_token": "<bos?>", "eos_token": "<eos?>"} | tokens
    choice = _choose_template(settings, found, record, variables, problems)
    _check(choice, variables, problems)
    system, system_reason = _choose_system(settings, record)
    stops = _stop_tokens(choice, found, record, variables)
    stop_ids = tuple(dict.fromkeys(token for files in found.values() for token in files.stop_ids))
    spec = PromptSpec(
        tokenizer=tokenizer.folder,
        template_name=choice.name,
        template=_with_prefix(choice.source, record.response_prefix if settings.template == "auto" else None),
        template_args={} if record.thinking is None else {"enable_thinking": record.thinking},
        system=system,
        strip_system=settings.strip_system,
        stop_tokens=tuple(stops),
        stop_ids=stop_ids,
        fallback=choice.fallback,
    )
    said = [f"{token.strip()} ({why})" for token, why in stops.items()]
    said += [f"id {', '.join(map(str, stop_ids))} (the model's config)"] if stop_ids else []
    reasons = {"tokenizer": tokenizer_reason, "template": choice.reason, "system": system_reason}
    return spec, reasons | {"stops": "; ".join(said) or "the tokenizer's EOS"}, problems


def _error(error: LlmctlError, code: str | None = None) -> Problem:
    return Problem("error", code or error.code or "bad_tokenizer", error.message, error.fix)


def _read(folder: Path | None, problems: list[Problem]) -> TokenizerFiles:
    try:
        return read_folder(folder)
    except LlmctlError as error:
        problems.append(_error(error))
        return TokenizerFiles()


def _given_tokenizer(settings: Settings, problems: list[Problem]) -> Path | None:
    if settings.tokenizer is None:
        return None
    path = Path(settings.tokenizer).expanduser()
    folder = path.parent if path.is_file() else path
    if not folder.is_dir():
        message = f"--tokenizer {settings.tokenizer} was not found."
        problems.append(Problem("error", "no_tokenizer", message, "Name a folder that holds tokenizer.json."))
        return None
    return folder


def _choose_tokenizer(found: dict[str, TokenizerFiles], problems: list[Problem]) -> tuple[TokenizerFiles, str]:
    reasons = {
        "--tokenizer": "given with --tokenizer",
        "adapter": "saved with the adapter",
        "base": "the base's own" + ("; the adapter's folder has none" if found["adapter"].folder else ""),
    }
    for owner, files in found.items():
        if files.has_vocabulary:
            return files, reasons[owner]
        if files.folder and owner != "adapter":
            fix = "Name a folder that holds tokenizer.json with --tokenizer."
            problems.append(Problem("error", "no_tokenizer", f"{files.folder} has no tokenizer files.", fix))
            return TokenizerFiles(), "none was found"
    return TokenizerFiles(), "unknown until the base is at hand"


def _choose_system(settings: Settings, record: PromptRecord) -> tuple[str | None, str]:
    if settings.system is not None:
        return settings.system, "given with --system"
    if record.system is not None:
        return record.system, f"recorded in {record.system_source or record.source}"
    return None, "none is recorded, so the template's default, if it has one"


def _built_in(name: str, reason: str, fallback: bool = False) -> _Choice:
    form = formats.FORMATS[name]
    return _Choice(name, form.template, reason, form.stops, fallback)


def _choose_template(
    settings: Settings,
    found: dict[str, TokenizerFiles],
    record: PromptRecord,
    variables: dict[str, Any],
    problems: list[Problem],
) -> _Choice:
    if settings.template != "auto":
        return _given_template(settings.template, record, problems)
    own = _own_template(found)
    if record.jinja:
        return _Choice("adapter", record.jinja, f"the template in {record.source}")
    if record.template and not record.template.startswith(_OWN):
        if name := formats.find(record.template, record.trainer):
            return _recorded_template(name, record, own, variables)
        message = f"{record.source} names the template {record.template!r}, which is not built in."
        fix = "If the answers are not as trained, give its Jinja file with --template."
        problems.append(Problem("warning", "unknown_template", message, fix))
    if own:
        return own
    if found["base"].folder is None and found["--tokenizer"].folder is None:
        return _Choice("base", None, "the base's own; unknown until the base is at hand")
    message = "The model has no chat template, so chats use the markers format (<|user|>, <|assistant|>)."
    fix = "If it was trained on another, pass --template (alpaca, chatml, a Jinja file), or use `generate --raw`."
    problems.append(Problem("warning", "no_template", message, fix))
    return _built_in("markers", "a fallback: no chat template was found", fallback=True)


def _own_template(found: dict[str, TokenizerFiles]) -> _Choice | None:
    for owner in ("adapter", "--tokenizer", "base"):
        if (files := found[owner]).template:
            name = "adapter" if owner == "adapter" else "base"
            return _Choice(name, files.template, f"the {owner.lstrip('-')}'s {files.template_file}")
    return None


def _recorded_template(name: str, record: PromptRecord, own: _Choice | None, variables: dict[str, Any]) -> _Choice:
    """The record decides. A saved template that says the same is kept, since it knows the model's tool format."""
    choice = _built_in(name, f"recorded in {record.source}")
    if own is None:
        return choice
    turns = [("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "R")]
    chat = [{"role": role, "content": content} for role, content in turns]
    switch = {} if record.thinking is None else {"enable_thinking": record.thinking}
    ours, theirs = (
        [jinja.attempt(source or "", part, variables | switch) for part in (chat, chat[1:2])]
        for source in (choice.source, own.source)
    )
    if ours == theirs and not formats.FORMATS[name].input_section:
        return _Choice(name, own.source, f"{choice.reason}, and {own.reason} agrees", choice.stops)
    return _built_in(name, f"{choice.reason}, which overrules {own.reason}")


def _given_template(given: str, record: PromptRecord, problems: list[Problem]) -> _Choice:
    reason = "given with --template"
    if name := formats.find(given, record.trainer):
        return _built_in(name, reason)
    try:
        if (path := Path(given).expanduser()).is_file():
            return _Choice(given, read_template(path), reason)
    except LlmctlError as error:
        problems.append(_error(error, "bad_template"))
        return _Choice(given, None, reason)
    except (OSError, RuntimeError):  # Not a possible path: a pasted template, say.
        pass
    close = difflib.get_close_matches(given, formats.names(), cutoff=0.7)
    fix = f"Did you mean {' or '.join(close)}?" if close else f"Give a Jinja file, or a name such as {_COMMON}."
    message = f"--template {given:.200} is neither a built-in format nor a file."
    problems.append(Problem("error", "bad_template", message, fix))
    return _Choice(given, None, reason)


def _check(choice: _Choice, variables: dict[str, Any], problems: list[Problem]) -> None:
    """A template that cannot show a user's words is of no use. Some insist on a system message."""
    if choice.source is None:
        return
    chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "PROBE-QUESTION"}]
    if any("PROBE-QUESTION" in jinja.attempt(choice.source, part, variables) for part in (chat[1:], chat)):
        return
    try:
        jinja.render(choice.source, chat[1:], variables)
        cause = "it leaves out the user's message; a chat template loops over `messages`"
    except jinja.TemplateFailed as error:
        cause = str(error).rstrip(".")
    message = f"The chat template ({choice.reason}) does not work: {cause}."
    problems.append(Problem("error", "bad_template", message, f"Mend it, or pass --template with one of {_COMMON}."))


def _with_prefix(source: str | None, prefix: str | None) -> str | None:
    """Make prompts end with `prefix`, once."""
    if not source or not prefix:
        return source
    body, text = source.removesuffix("\n"), formats.literal(prefix)
    added = f"{{{{ {text} if add_generation_prompt and not whole.endswith({text}) }}}}"
    return "{% set whole %}\n" + body + "{%+ endset %}{{ whole }}" + added


def _stop_tokens(
    choice: _Choice, found: dict[str, TokenizerFiles], record: PromptRecord, variables: dict[str, Any]
) -> dict[str, str]:
    """Each marker, with where it comes from."""
    stops = [(token, "ends a turn in the template") for token in choice.stops]
    if choice.source and not choice.stops and (end := jinja.turn_end(choice.source, variables)):
        stops.append((end, "ends a turn in the template"))
    stops += [(token, f"recorded in {record.source}") for token in record.stop_tokens]
    for owner, files in found.items():
        stops.append((files.special_tokens.get("eos_token", ""), f"the {owner.lstrip('-')}'s EOS"))
    first: dict[str, str] = {}
    for token, why in stops:
        if token and token != "<eos?>":
            first.setdefault(token, why)
    return first
