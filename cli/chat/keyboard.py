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
    """Returns the prompt at which the user types. `adapter_names` gives the names that /adapter completes."""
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
    """Turns off the terminal's line editing, which between prompts would echo keys and swallow Ctrl-D."""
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
    """Yields a function that says whether Ctrl-C has been pressed. Other keys wait, unechoed, for the next prompt."""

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
    """Returns the keys: Enter sends, unless it follows a backslash, and Alt-Enter starts a new line."""
    bindings = KeyBindings()

    @bindings.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        takes_path = re.match("/(adapter|save|load) ", buffer.text)  # A Windows path may end in a backslash.
        if buffer.document.text_before_cursor.endswith("\\") and not takes_path:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter")
    @bindings.add("escape", "c-j")  # Alt-Enter arrives as this if it is pressed while a message is being printed.
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # A full disk should not end the chat.
            super().store_string(string)


def _history_on_disk() -> History:
    """Returns the history in a file that only the user can read, or in memory if that cannot be made."""
    path = platformdirs.user_state_path("llmctl", appauthor=False) / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError:
        return InMemoryHistory()
    return _History(path)


class _Completer(Completer):
    """Completes a slash command's name, and then its argument."""

    def __init__(self, adapter_names: Callable[[], list[str]]) -> None:
        self._adapter_names = adapter_names

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        match = re.fullmatch(r"/(\w*)( +)?(.*)", document.text_before_cursor)
        if not match:
            return
        name, space, typed = match.groups()
        if not space:
            for command_name, command in COMMANDS.items():
                if command_name.startswith(name + typed):
                    yield Completion(f"/{command_name}", -len(name) - 1, display_meta=command.help)
            return
        yield from (Completion(word, -len(typed)) for word in self._words_after(name) if word.startswith(typed))
        if name in ("adapter", "image", "save", "load"):
            yield from _path_completions(typed, complete_event, only_folders=name == "adapter")

    def _words_after(self, command_name: str) -> list[str]:
        words = {
            "adapter": [*self._adapter_names(), "off"],
            "set": SETTINGS,
            "think": list(THINKING),
            "system": ["off"],
            "history": ["on", "off"],
        }
        return words.get(command_name, [])


def _path_completions(typed: str, event: CompleteEvent, only_folders: bool) -> Iterator[Completion]:
    """Yields the paths that complete `typed`, a folder with its slash. A hidden one shows once its name is begun."""
    completer = PathCompleter(only_directories=only_folders, expanduser=True)
    for path in completer.get_completions(Document(typed), event):
        # `display_text` is the whole name, with a slash after a folder's, and `text` is what is left to type.
        is_name_begun = len(path.display_text) > len(path.text) + 1
        if not path.display_text.startswith(".") or is_name_begun:
            slash = "/" if path.display_text.endswith("/") else ""
            yield Completion(path.text + slash, path.start_position, path.display)
