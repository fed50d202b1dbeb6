"""The slash commands. Each is a function of the session and the rest of its line."""

import json
import os
import random
import re
import time
from collections.abc import Callable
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
from llmctl.core.wording import counted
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


class Leave(Exception):
    """The user is done."""


def handle(session: Session, line: str) -> bool:
    """Act on a message or a command. Returns False, having said why, if it failed."""
    try:
        if match := _COMMAND.fullmatch(line.strip()):
            _run(session, match[1].lower(), match[2] or "")
        elif names_image(_unquoted(line.strip())) and os.path.isfile(_dragged(line.strip())) and _sees(session):
            _image(session, line.strip())
        else:
            session.ask(re.sub(r"^/(?=/[A-Za-z?])", "", line))
    except LlmctlError as error:
        show_error(error)
        return False
    return True


def _run(session: Session, name: str, argument: str) -> None:
    command = COMMANDS.get(_ALIASES.get(name, name))
    if command is None:
        close = get_close_matches(name, COMMANDS, n=1)
        fix = f"Did you mean /{close[0]}?" if close else f"/help lists them; //{name} sends it as a message."
        raise LlmctlError(f"There is no command /{name}.", fix)
    if argument and not command.usage:
        raise LlmctlError(f"/{name} takes nothing after it.")
    command.run(session, argument)


def _unquoted(text: str) -> str:
    """Dragging a file into a terminal puts quotes round it."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _dragged(text: str) -> Path:
    """Some terminals put backslashes before its spaces instead."""
    written = _unquoted(text)
    return as_path(written if os.name == "nt" or os.path.exists(written) else re.sub(r"\\(\W)", r"\1", written))


def _sees(session: Session) -> bool:
    return bool(session.engine.info.model(session.model).images)


def _adapter(session: Session, argument: str) -> None:
    info = session.engine.info
    paths = {adapter.name: adapter.path for adapter in info.adapters}
    if not argument:
        current = session.model_name if session.model_name in paths else BASE
        for name, path in (paths | {BASE: info.base_name}).items():
            out.print(f"{'*' if name == current else ' '} {name}  {path}", soft_wrap=True)
            if setup := session.setup(name):
                note(f"    {setup.summary()}")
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


def _load_adapter(session: Session, wanted: str, loaded: dict[str, str]) -> str:
    """Two runs both have a checkpoint-100, so only the same folder, or a NAME= of the user's, replaces an adapter."""
    from llmctl.planning.selection import name_adapters

    [new] = name_adapters((wanted,))
    name, path = new.name, new.source
    if path == wanted:
        same = [known for known, other in loaded.items() if as_path(other).resolve() == as_path(path).resolve()]
        numbered = [name, *(f"{name}-{number + 2}" for number in range(len(loaded)))]
        name = same[0] if same else next(free for free in numbered if free not in loaded)
    try:
        session.engine.load_adapter(name, path)
    except LlmctlError as error:
        if error.code == "adapter_not_found" and loaded and not re.search(r"[/\\]", wanted):
            raise LlmctlError(f"No adapter or folder is named {wanted}.", f"Loaded: {', '.join(loaded)}.") from error
        raise
    return name


def _compare(session: Session, argument: str) -> None:
    names = [BASE, *(adapter.name for adapter in session.engine.info.adapters)]
    if len(names) == 1:
        raise LlmctlError("There is no adapter to compare with the base.", "Load one with /adapter PATH.")
    turns = session.fitted(session.followed_by(argument) if argument else session.chat.before_last_answer())
    seed = session.effective_sampling().seed  # One for all, so that chance does not pass for a difference.
    sampling = replace(session.sampling, seed=random.getrandbits(31) if seed is None else seed)
    system = _system_for_base(session)
    while True:
        request = replace(session.request(turns), sampling=sampling)
        requests = {name: replace(request, model=name) for name in names}
        if system is not None:
            requests[BASE] = with_system(requests[BASE], system)
        answers = [session.submit(each) for each in requests.values()]
        if len(turns) == 1 or not any(map(is_overflow, answers)):
            break
        for answer in answers:
            answer.stop()
        turns = turns[1:]
    if answers[0].error and all(answer.error for answer in answers):
        raise answers[0].error
    session.view.compare(answers)
    if len(turns) > 1:
        note("Each saw the earlier answers, and may copy their style. /clear first for a fresh comparison.")


def _system_for_base(session: Session) -> str | None:
    """Returns the system prompt that an adapter gets by itself. Without it, its effect would pass for the adapter's."""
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
    path = _dragged(argument)
    if " " in argument and not os.path.exists(path):
        raise LlmctlError(f"There is no file {path}.", "/image takes one file. The message goes on the next line.")
    image = Image.from_file(path.absolute())
    if not (session.settings.url or _sees(session)):  # Other servers do not say.
        raise reads_no_images()
    session.images.append(image)
    note(f"The next message has {', '.join(each.path.name for each in session.images if each.path)}.")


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
    name, value = [*re.split(r"\s*=\s*|\s+", argument, maxsplit=1), ""][:2]
    name = name.lstrip("-").replace("-", "_").lower()
    if argument and name not in SETTINGS:
        raise LlmctlError(f"There is no setting {name!r}.", f"The settings are {', '.join(SETTINGS)}.")
    if value:
        changes: dict[str, Any] = {name: None if value == "default" else _value(name, value)}
        session.sampling = replace(session.sampling, **changes)
    for shown in [name] if name else SETTINGS:
        line = f"{shown} = {_setting(session.effective_sampling(), shown)}"
        note(line) if value else out.print(line, soft_wrap=True)


def _value(name: str, text: str) -> Any:
    """Sampling refuses what is left as text."""
    for parse in (json.loads,) if name == "stop" else (int, float):
        try:
            value = parse(text)
        except ValueError:
            continue
        if name != "stop" or isinstance(value, str | list):
            return value
    return text


def _setting(sampling: Sampling, name: str) -> str:
    value = getattr(sampling, name)
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _think(session: Session, argument: str) -> None:
    is_on = session.settings.think if session.thinking is None else session.thinking
    choice = argument.lower() or ("off" if is_on else "on")
    if choice not in THINKING:
        raise LlmctlError(f"/think takes on, off or auto, not {argument!r}.")
    session.thinking = THINKING[choice]
    default = "the template" if session.settings.think is None else "--think or --no-think"
    note(f"Thinking is left to {default}." if choice == "auto" else f"Thinking is {choice}.")
    request = session.request([[{"role": "user", "content": "?"}]])
    on, off = (session.render(replace(request, thinking=thinking)) for thinking in (True, False))
    if choice != "auto" and on and on == off:
        note("This model's template has no switch for it, so the prompt stays the same.")


def _history(session: Session, argument: str) -> None:
    choice = argument.lower() or ("off" if session.keeps_history else "on")
    if choice not in ("on", "off"):
        raise LlmctlError(f"/history takes on or off, not {argument!r}.")
    session.keeps_history = choice == "on"
    note("The model sees the chat so far." if session.keeps_history else "Each message now starts a new chat.")


def _retry(session: Session, _: str) -> None:
    before = session.last
    answer = session.answer(session.chat.before_last_answer())
    sampling = session.effective_sampling()
    repeats = sampling.temperature == 0 or sampling.seed is not None
    if before and before.model == answer.model and before.message() == answer.message() and repeats:
        note("The same answer, since " + ("the temperature is 0." if sampling.temperature == 0 else "a seed is set."))


def _undo(session: Session, _: str) -> None:
    if not session.chat.turns:
        raise LlmctlError("There is nothing to undo.")
    text = " ".join(shown_text(session.chat.turns.pop()[0]["content"]).split())
    session.chat.unseen = 0  # There may be room for them again.
    session.last = None
    note(f"Took back: {text[:50]}{'…' if len(text) > 50 else ''}")


def _clear(session: Session, _: str) -> None:
    session.chat, session.last, session.images = Conversation(system=session.chat.system), None, []
    note("Started a new chat." + (" The system prompt stays." if session.chat.system else ""))


def _prompt(session: Session, argument: str) -> None:
    chat = session.chat
    turns = (
        chat.before_last_answer() if chat.turns and not argument else session.followed_by(argument or "Your message")
    )
    prompt = session.render(session.request(session.fitted(turns)))
    if prompt is None and not argument and session.last and session.last.stream:
        prompt = session.last.stream.prompt
    if prompt is None or not prompt.text:
        raise RequestError("This engine cannot show a rendered prompt.", code="unsupported")
    print(safe(prompt.text), end="" if prompt.text.endswith("\n") else "\n", flush=True)
    ending = "a newline" if prompt.text.endswith("\n") else repr(prompt.text[-12:])
    note((f"{len(prompt.ids):,} tokens, ending" if prompt.ids else "Ending") + f" in {ending}")


def _save(session: Session, argument: str) -> None:
    path = Path(os.path.expanduser(_unquoted(argument) or time.strftime("chat-%Y%m%d-%H%M%S.jsonl")))
    try:
        row = session.chat.save(path)
    except (OSError, ValueError) as error:
        raise LlmctlError(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from error
    note(f"Saved to {path}." if row == 1 else f"Added to {path} as row {row}.")
    if session.last and session.last.is_cut_off:
        note("Its last answer is cut off, so look at it before you train on it.")


def _load(session: Session, argument: str) -> None:
    if not argument:
        raise LlmctlError("/load needs a file.", "Type /load FILE, or /load FILE ROW.")
    numbered = None if os.path.exists(argument) else re.fullmatch(r"(.+?)\s+([0-9]{1,9})", argument)
    path = Path(os.path.expanduser(_unquoted(numbered[1] if numbered else argument)))
    try:
        chat = Conversation.load(path, int(numbered[2]) if numbered else None)
    except (OSError, ValueError) as error:
        raise LlmctlError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    session.chat, session.last = chat, None
    for turn in chat.turns:
        session.view.replay(shown_text(turn[0]["content"]), shown_text(turn[-1]["content"]) if len(turn) > 1 else "")
    turns = counted(len(chat.turns), "turn")
    note(f"Loaded {turns}{' and a system prompt' if chat.system else ''} from {path}.")
    if chat.answered() != chat.turns:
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
class Command:
    run: Callable[[Session, str], None]
    usage: str
    help: str


COMMANDS = {
    "adapter": Command(
        _adapter, "[NAME|PATH|off]", "List adapters with their precision and prompt; switch or load one"
    ),
    "compare": Command(_compare, "[TEXT]", "The base and each adapter answer, side by side"),
    "image": Command(_image, "FILE|off", "Send an image with the next message"),
    "system": Command(_system, "[TEXT|off]", "Show, set or remove the system prompt"),
    "set": Command(_set, "[NAME VALUE]", "Show or change sampling: /set temperature 0"),
    "think": Command(_think, "[on|off|auto]", "Switch a reasoning model's thinking"),
    "history": Command(_history, "[on|off]", "Off sends one message at a time, as a classifier expects"),
    "retry": Command(_retry, "", "Answer the last message again"),
    "undo": Command(_undo, "", "Take back the last message and its answer"),
    "clear": Command(_clear, "", "Start a new chat"),
    "prompt": Command(_prompt, "[TEXT]", "Show the exact prompt for the last message"),
    "save": Command(_save, "[FILE]", "Add the chat to a JSONL file, as a training row"),
    "load": Command(_load, "FILE [ROW]", "Go on from a saved chat or a training row"),
    "help": Command(_help, "", "Show this list"),
    "exit": Command(_exit, "", "Leave; so does Ctrl-D"),
}
