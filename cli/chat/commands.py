"""The chat's slash commands. Each is a function of the session and of the rest of its line."""

import json
import os
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from rich.table import Table

from llmctl.cli.chat.conversation import Conversation
from llmctl.cli.chat.session import Session, is_overflow
from llmctl.cli.console import note, out, safe, show_error
from llmctl.core.errors import LlmctlError, RequestError
from llmctl.core.request import BASE, Sampling
from llmctl.core.wording import counted, on_one_line
from llmctl.data.pictures import shown_text
from llmctl.data.training import with_system
from llmctl.files.folders import as_path
from llmctl.files.images import Image, names_image, reads_no_images
from llmctl.settings import SAMPLING

SETTINGS = [option.name for option in SAMPLING] + ["presence_penalty", "frequency_penalty"]
THINKING = {"on": True, "off": False, "auto": None}

_COMMAND = re.compile(r"/([A-Za-z]+|\?)(?:\s+(.*))?", re.DOTALL)  # "/usr/bin" and "/no_think" are messages.
_ALIASES = {"quit": "exit", "bye": "exit", "?": "help"}
_KEYS = {
    "Alt-Enter": "A new line; so is \\ and Enter. Pasted lines stay one message",
    "Up, Ctrl-R": "Earlier messages, and a search through them",
    "Ctrl-C": "Stop the answer, or clear the line",
    "//": "Start a message with a slash",
}
_UNDONE_CHARS_SHOWN = 50
_ENDING_CHARS_SHOWN = 12


class Leave(Exception):
    """Raised by /exit, to end the chat."""


def handle(session: Session, line: str) -> bool:
    """Acts on a message or a command. Returns False, having said why, if it failed."""
    stripped = line.strip()
    try:
        if match := _COMMAND.fullmatch(stripped):
            _run(session, match[1].lower(), match[2] or "")
        elif _is_image_file(stripped) and _reads_images(session):
            _image(session, stripped)
        else:
            session.ask(re.sub(r"^/(?=/[A-Za-z?])", "", line))  # "//help" sends "/help".
    except LlmctlError as error:
        show_error(error)
        return False
    return True


def _run(session: Session, name: str, argument: str) -> None:
    command = COMMANDS.get(_ALIASES.get(name, name))
    if command is None:
        close = get_close_matches(name, COMMANDS, n=1)
        fix = f"Did you mean /{close[0]}?" if close else f"/help lists them; //{name} sends it as a message."
        raise LlmctlError(f"There is no command /{name}.", fix, code="unknown_command")
    if argument and not command.usage:
        raise LlmctlError(f"/{name} takes nothing after it.")
    command.run(session, argument)


def _unquoted(text: str) -> str:
    """Returns the text without the quotes around it, such as a terminal adds to a file that is dragged in."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if is_quoted else text


def _dragged_path(text: str) -> Path:
    """Returns the path of a file that was dragged in. A terminal quotes it, or puts backslashes before its spaces."""
    written = _unquoted(text)
    if os.name == "nt" or os.path.exists(written):
        return as_path(written)
    return as_path(re.sub(r"\\(\W)", r"\1", written))


def _is_image_file(text: str) -> bool:
    return names_image(_unquoted(text)) and os.path.isfile(_dragged_path(text))


def _reads_images(session: Session) -> bool:
    return bool(session.engine.info.model(session.model).images)


def _adapter(session: Session, argument: str) -> None:
    """Lists the adapters, or switches to one, loading it first if it is new."""
    info = session.engine.info
    paths = {adapter.name: adapter.path for adapter in info.adapters}
    if not argument:
        _list_adapters(session, paths)
        return
    wanted = _unquoted(argument)
    if wanted in paths:
        session.model = wanted
    elif wanted in ("off", BASE):
        session.model = BASE
    else:
        session.model = _load_adapter(session, wanted, paths)
    note(f"The bare base, {info.base_name}, answers now." if session.model == BASE else f"{session.model} answers now.")
    if setup := session.setup(session.model):
        note(f"It runs with: {setup.summary()}.")


def _list_adapters(session: Session, paths: dict[str, str]) -> None:
    """Prints each adapter and the base with what it runs with. A star marks the one that answers."""
    current = session.model_name if session.model_name in paths else BASE
    for name, path in (paths | {BASE: session.engine.info.base_name}).items():
        out.print(f"{'*' if name == current else ' '} {name}  {path}", soft_wrap=True)
        if setup := session.setup(name):
            note(f"    {setup.summary()}")


def _load_adapter(session: Session, wanted: str, loaded: dict[str, str]) -> str:
    """Loads the adapter that `wanted`, a [NAME=]PATH, gives, and returns its name. `loaded` has paths by name."""
    from llmctl.planning.selection import name_adapters

    [adapter] = name_adapters((wanted,))
    is_named_by_user = adapter.source != wanted
    name = adapter.name if is_named_by_user else _name_for(adapter.source, adapter.name, loaded)
    try:
        session.engine.load_adapter(name, adapter.source)
    except LlmctlError as error:
        is_bare_word = not re.search(r"[/\\]", wanted)
        if error.code == "adapter_not_found" and loaded and is_bare_word:
            message = f"No adapter or folder is named {wanted}."
            raise LlmctlError(message, f"Loaded: {', '.join(loaded)}.", code=error.code) from error
        raise
    return name


def _name_for(path: str, natural_name: str, loaded: dict[str, str]) -> str:
    """Returns the name that this folder is loaded under already, or else a free one, such as "last" or "last-2".

    Two runs may both have a checkpoint-100, and the second must not replace the first.
    """
    for name, loaded_path in loaded.items():
        if as_path(loaded_path).resolve() == as_path(path).resolve():
            return name
    candidates = [natural_name, *(f"{natural_name}-{number}" for number in range(2, len(loaded) + 2))]
    return next(name for name in candidates if name not in loaded)


def _compare(session: Session, argument: str) -> None:
    """Has the base and every adapter answer a new message, or else the last one. The chat stays as it is."""
    names = [BASE, *(adapter.name for adapter in session.engine.info.adapters)]
    if len(names) == 1:
        raise LlmctlError("There is no adapter to compare with the base.", "Load one with /adapter PATH.")
    turns = session.turns_that_fit(session.followed_by(argument) if argument else session.chat.before_last_answer())
    seed = session.effective_sampling().seed  # All share a seed, so that chance does not pass for a difference.
    sampling = replace(session.sampling, seed=random.getrandbits(31) if seed is None else seed)
    system = _system_for_base(session)
    while True:  # If the prompt is too long for any of them, all try again without the oldest turn.
        request = replace(session.request(turns), sampling=sampling)
        requests = {name: replace(request, model=name) for name in names}
        if system is not None:
            requests[BASE] = with_system(requests[BASE], system)
        answers = [session.submit(requests[name]) for name in names]
        if len(turns) == 1 or not any(map(is_overflow, answers)):
            break
        for answer in answers:
            answer.stop()
        turns = turns[1:]
    errors = [answer.error for answer in answers if answer.error]
    if len(errors) == len(answers):
        raise errors[0]
    session.view.compare(answers)
    if len(turns) > 1:
        note("Each saw the earlier answers, and may copy their style. /clear first for a fresh comparison.")


def _system_for_base(session: Session) -> str | None:
    """Returns the system prompt that the adapter gets by itself, if the base would not get the same.

    A comparison gives it to the base too, or its effect would pass for the adapter's.
    """
    info = session.engine.info
    if session.chat.system is not None or session.settings.strip_system:
        return None
    names = [adapter.name for adapter in info.adapters]
    name = session.model_name if session.model_name in names else names[0]
    system = info.model(name).system
    if system is None or system == info.model(BASE).system:
        return None
    note(f"{BASE} gets the system prompt of {name} too.")
    return system


def _image(session: Session, argument: str) -> None:
    if not argument:
        raise LlmctlError("/image needs a file.", "Type /image FILE, or drag one here after /image.")
    if argument == "off":
        session.images = []
        note("The next message has no image.")
        return
    path = _dragged_path(argument)
    if " " in argument and not os.path.exists(path):
        raise LlmctlError(f"There is no file {path}.", "/image takes one file. The message goes on the next line.")
    image = Image.from_file(path.absolute())
    if not (session.settings.url or _reads_images(session)):  # A server need not say whether it reads images.
        raise reads_no_images()
    session.images.append(image)
    note(f"The next message has {', '.join(image.path.name for image in session.images if image.path)}.")


def _system(session: Session, argument: str) -> None:
    if not argument:
        system = session.chat.system or session.engine.info.model(session.model).system
        out.print(system or "None is set; /prompt shows any that the template adds.", soft_wrap=True)
    elif argument == "off":
        session.chat.system = None
        has_own = session.engine.info.model(session.model).system is not None
        note("Back to the model's own system prompt." if has_own else "Removed the system prompt.")
    elif session.settings.strip_system:
        raise LlmctlError("--strip-system leaves system prompts out.", "Start the chat without it.")
    else:
        session.chat.system = _unquoted(argument)
        note("Set the system prompt.")


def _set(session: Session, argument: str) -> None:
    """Changes a sampling setting, given NAME VALUE or NAME=VALUE. Without a value, it shows one or all of them."""
    name, *rest = re.split(r"\s*=\s*|\s+", argument, maxsplit=1)
    name = name.lstrip("-").replace("-", "_").lower()
    text = rest[0] if rest else ""
    if argument and name not in SETTINGS:
        raise LlmctlError(f"There is no setting {name!r}.", f"The settings are {', '.join(SETTINGS)}.")
    if text:
        changes: dict[str, Any] = {name: _parse_setting(name, text)}
        session.sampling = replace(session.sampling, **changes)
        note(_setting_line(session.effective_sampling(), name))
        return
    for shown in [name] if name else SETTINGS:
        out.print(_setting_line(session.effective_sampling(), shown), soft_wrap=True)


def _parse_setting(name: str, text: str) -> Any:
    """Returns the value that was typed. What is not a number stays text, for Sampling to refuse."""
    if text == "default":
        return None
    if name == "stop":  # A JSON string or list, or else the text as it stands.
        with suppress(ValueError):
            value = json.loads(text)
            if isinstance(value, str | list):
                return value
        return text
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return text


def _setting_line(sampling: Sampling, name: str) -> str:
    value = getattr(sampling, name)
    return f"{name} = {'unset' if value is None else json.dumps(value, ensure_ascii=False)}"


def _think(session: Session, argument: str) -> None:
    """Sets thinking to on, off or auto. With no argument, it switches between on and off."""
    is_on = session.settings.think if session.thinking is None else session.thinking
    choice = argument.lower() or ("off" if is_on else "on")
    if choice not in THINKING:
        raise LlmctlError(f"/think takes on, off or auto, not {argument!r}.")
    session.thinking = THINKING[choice]
    default = "the template" if session.settings.think is None else "--think or --no-think"
    note(f"Thinking is left to {default}." if choice == "auto" else f"Thinking is {choice}.")
    request = session.request([[{"role": "user", "content": "?"}]])
    prompt_on, prompt_off = (session.render(replace(request, thinking=thinking)) for thinking in (True, False))
    if choice != "auto" and prompt_on and prompt_on == prompt_off:
        note("This model's template has no switch for it, so the prompt stays the same.")


def _history(session: Session, argument: str) -> None:
    choice = argument.lower() or ("off" if session.keeps_history() else "on")
    if choice not in ("on", "off"):
        raise LlmctlError(f"/history takes on or off, not {argument!r}.")
    session.chosen_history = choice == "on"
    note("The model sees the chat so far." if session.keeps_history() else "Each message now starts a new chat.")


def _retry(session: Session, _: str) -> None:
    before = session.last
    answer = session.answer(session.chat.before_last_answer())
    sampling = session.effective_sampling()
    is_repeatable = sampling.temperature == 0 or sampling.seed is not None
    is_same = before and before.model == answer.model and before.message() == answer.message()
    if is_same and is_repeatable:
        note("The same answer, since " + ("the temperature is 0." if sampling.temperature == 0 else "a seed is set."))


def _undo(session: Session, _: str) -> None:
    if not session.chat.turns:
        raise LlmctlError("There is nothing to undo.")
    message = session.chat.turns.pop()[0]
    session.chat.unseen = 0  # There may be room for the oldest turns again.
    session.last = None
    note(f"Took back: {on_one_line(shown_text(message['content']), _UNDONE_CHARS_SHOWN)}")


def _clear(session: Session, _: str) -> None:
    session.chat = Conversation(system=session.chat.system)
    session.last = None
    session.images = []
    note("Started a new chat." + (" The system prompt stays." if session.chat.system else ""))


def _prompt(session: Session, argument: str) -> None:
    """Prints the exact prompt for a new message, or else for the last one."""
    if session.chat.turns and not argument:
        turns = session.chat.before_last_answer()
    else:
        turns = session.followed_by(argument or "Your message")
    prompt = session.render(session.request(session.turns_that_fit(turns)))
    if prompt is None and not argument and session.last and session.last.stream:
        prompt = session.last.stream.prompt  # An engine that cannot render may have sent it with the answer.
    if prompt is None or not prompt.text:
        raise RequestError("This engine cannot show a rendered prompt.", code="unsupported")
    ends_in_newline = prompt.text.endswith("\n")
    print(safe(prompt.text), end="" if ends_in_newline else "\n", flush=True)
    ending = "a newline" if ends_in_newline else repr(prompt.text[-_ENDING_CHARS_SHOWN:])
    note(f"{len(prompt.ids):,} tokens, ending in {ending}" if prompt.ids else f"Ending in {ending}")


def _save(session: Session, argument: str) -> None:
    path = Path(os.path.expanduser(_unquoted(argument) or time.strftime("chat-%Y%m%d-%H%M%S.jsonl")))
    try:
        row = session.chat.save(path)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise LlmctlError(f"Cannot write {path}: {cause}.", code="unwritable") from error
    note(f"Saved to {path}." if row == 1 else f"Added to {path} as row {row}.")
    if session.last and session.last.is_cut_off:
        note("Its last answer is cut off, so look at it before you train on it.")


def _load(session: Session, argument: str) -> None:
    """Goes on from a saved chat or a training row, given FILE or FILE ROW."""
    if not argument:
        raise LlmctlError("/load needs a file.", "Type /load FILE, or /load FILE ROW.")
    with_row = None if os.path.exists(argument) else re.fullmatch(r"(.+?)\s+([0-9]{1,9})", argument)
    file_name = with_row[1] if with_row else argument
    row_number = int(with_row[2]) if with_row else None
    path = Path(os.path.expanduser(_unquoted(file_name)))
    try:
        chat = Conversation.load(path, row_number)
    except (OSError, ValueError) as error:
        raise LlmctlError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    session.chat = chat
    session.last = None
    for turn in chat.turns:
        answer = shown_text(turn[-1]["content"]) if len(turn) > 1 else ""
        session.view.replay(shown_text(turn[0]["content"]), answer)
    turns = counted(len(chat.turns), "turn")
    note(f"Loaded {turns}{' and a system prompt' if chat.system else ''} from {path}.")
    if chat.answered_turns() != chat.turns:
        note("/retry answers the last message.")


def _help(session: Session, _: str) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    for name, command in COMMANDS.items():
        table.add_row(f"/{name} {command.usage}", command.help)
    table.add_row()
    for key, effect in _KEYS.items():
        table.add_row(key, effect)
    out.print(table)


def _exit(session: Session, _: str) -> None:
    raise Leave


@dataclass(frozen=True)
class SlashCommand:
    """A chat command. `usage` describes what may follow its name, and is empty if nothing may."""

    run: Callable[[Session, str], None]
    usage: str
    help: str


COMMANDS = {
    "adapter": SlashCommand(
        _adapter, "[NAME|PATH|off]", "List adapters with their precision and prompt; switch or load one"
    ),
    "compare": SlashCommand(_compare, "[TEXT]", "The base and each adapter answer, side by side"),
    "image": SlashCommand(_image, "FILE|off", "Send an image with the next message"),
    "system": SlashCommand(_system, "[TEXT|off]", "Show, set or remove the system prompt"),
    "set": SlashCommand(_set, "[NAME VALUE]", "Show or change sampling: /set temperature 0"),
    "think": SlashCommand(_think, "[on|off|auto]", "Switch a reasoning model's thinking"),
    "history": SlashCommand(_history, "[on|off]", "Off sends one message at a time, as a classifier expects"),
    "retry": SlashCommand(_retry, "", "Answer the last message again"),
    "undo": SlashCommand(_undo, "", "Take back the last message and its answer"),
    "clear": SlashCommand(_clear, "", "Start a new chat"),
    "prompt": SlashCommand(_prompt, "[TEXT]", "Show the exact prompt for the last message"),
    "save": SlashCommand(_save, "[FILE]", "Add the chat to a JSONL file, as a training row"),
    "load": SlashCommand(_load, "FILE [ROW]", "Go on from a saved chat or a training row"),
    "help": SlashCommand(_help, "", "Show this list"),
    "exit": SlashCommand(_exit, "", "Leave; so does Ctrl-D"),
}
