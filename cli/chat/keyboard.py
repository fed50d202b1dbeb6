"""The input line: history, several lines, completion, and keys pressed while an answer is on its way."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.styles import Style

from llmctl.cli.chat.commands import COMMANDS, SETTINGS, THINKING

_STYLE = Style.from_dict({"prompt": "bold ansicyan", "status": "ansibrightblack"})


def input_line(adapter_names: Callable[[], list[str]], saves_history: bool) -> PromptSession[str]:
    return PromptSession(
        history=_history_on_disk() if saves_history else InMemoryHistory(),
        completer=_Completer(adapter_names),
        key_bindings=_bindings(),
        multiline=True,
        prompt_continuation="  ",
        reserve_space_for_menu=0,
        style=_STYLE,
        output=create_output(always_prefer_tty=True),
    )


@contextmanager
def hold_keys() -> Iterator[None]:
    """Between an answer and the prompt, the terminal's own line editing would echo keys and swallow Ctrl-D."""
    if sys.platform == "win32":  # Its console edits lines only during a read.
        yield
        return
    import termios
    import tty

    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may be gone.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


@contextmanager
def watch_keys(line: PromptSession[str]) -> Iterator[Callable[[], bool]]:
    """Gives a test for Ctrl-C. Other keys wait, unechoed, for the next prompt."""

    def interrupted() -> bool:
        keys = line.input.read_keys()
        stops = [index for index, press in enumerate(keys) if press.key == Keys.ControlC]
        store_typeahead(line.input, keys[stops[-1] + 1 :] if stops else keys)
        return bool(stops)

    with line.input.raw_mode():
        line.output.enable_bracketed_paste()
        line.output.flush()
        try:
            yield interrupted
        finally:
            line.output.disable_bracketed_paste()
            line.output.flush()


def _bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\") and not re.match("/(adapter|save|load) ", buffer.text):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    @bindings.add("escape", "c-j")  # As the terminal turns it, if it is pressed while a message is being printed.
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # A full disk should not end the chat.
            super().store_string(string)


def _history_on_disk() -> History:
    path = platformdirs.user_state_path("llmctl", appauthor=False) / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError:
        return InMemoryHistory()
    return _History(path)


class _Completer(Completer):
    def __init__(self, adapter_names: Callable[[], list[str]]) -> None:
        self._adapter_names = adapter_names

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        match = re.fullmatch(r"/(\w*)( +)?(.*)", document.text_before_cursor)
        if not match:
            return
        name, space, typed = match.groups()
        if not space:
            for known, command in COMMANDS.items():
                if known.startswith(name + typed):
                    yield Completion(f"/{known}", -len(name) - 1, display_meta=command.help)
            return
        words = {"adapter": [*self._adapter_names(), "off"], "set": SETTINGS, "think": [*THINKING], "system": ["off"]}
        words["history"] = ["on", "off"]
        yield from (Completion(word, -len(typed)) for word in words.get(name, ()) if word.startswith(typed))
        if name in ("adapter", "image", "save", "load"):
            paths = PathCompleter(only_directories=name == "adapter", expanduser=True)
            for path in paths.get_completions(Document(typed), complete_event):
                if not path.display_text.startswith(".") or len(path.display_text) > len(path.text) + 1:
                    slash = "/" if path.display_text.endswith("/") else ""
                    yield Completion(path.text + slash, path.start_position, path.display)
