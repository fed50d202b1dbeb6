"""A chat with someone at the keyboard."""

import asyncio
import os
import sys
from contextlib import suppress
from functools import partial

from prompt_toolkit.application import run_in_terminal
from prompt_toolkit.formatted_text import StyleAndTextTuples
from rich.spinner import Spinner
from rich.text import Text

from llmctl.cli.chat.commands import Leave, handle
from llmctl.cli.chat.keyboard import hold_keys, input_line, watch_keys
from llmctl.cli.chat.loading import Loading
from llmctl.cli.chat.painter import Painter
from llmctl.cli.chat.session import Session, engine_settings
from llmctl.cli.chat.views import choose_view
from llmctl.cli.console import err, note
from llmctl.cli.failures import INTERRUPTED_EXIT_CODE
from llmctl.engine.base import Engine
from llmctl.settings.intent import LoadSettings

_POLL_SECONDS = 0.08
_MENU_LINES = 7


class _LoadFailed(Exception):
    """Ends the chat when the model cannot load. It is no LlmctlError, after which the chat would go on."""


def converse(settings: LoadSettings, saves_history: bool) -> int:
    """Runs the chat while the model loads beside it, and returns the exit code."""
    chat = _KeyboardChat(settings, saves_history)
    loading = chat.loading
    try:
        # ssh may ask for a password, so the keyboard is left to it until the first report, which follows the login.
        while settings.ssh and not loading.held and not loading.done.wait(_POLL_SECONDS):
            pass
        exit_code = chat.run()
    finally:
        loading.print_held()
        if loading.engine:
            loading.engine.close()
    if loading.failure:
        raise loading.failure
    if not loading.done.is_set():
        # A thread cannot be interrupted, and a normal exit would wait for its downloads.
        sys.stdout.flush()
        os._exit(exit_code)
    return exit_code


class _KeyboardChat:
    """The loop that reads a line and acts on it, with the load's progress shown until that is over."""

    def __init__(self, settings: LoadSettings, saves_history: bool) -> None:
        self._line = input_line(self._adapter_names, saves_history)
        self._line.default_buffer.on_text_changed += lambda _: self._make_room_for_menu()
        self._session = Session(settings, self._wait_for_engine, choose_view(partial(watch_keys, self._line)))
        self.loading = Loading(engine_settings(settings))

    def run(self) -> int:
        """Takes turns until the user leaves, and returns the exit code. Ctrl-C twice on an empty line leaves too."""
        note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
        warned = False
        with hold_keys(), suppress(EOFError, Leave, _LoadFailed):
            while True:
                try:
                    self._take_turn()
                    warned = False
                except KeyboardInterrupt:
                    if self._line.default_buffer.text and self.loading.done.is_set():
                        continue  # It has only cleared the line.
                    if warned:
                        return INTERRUPTED_EXIT_CODE
                    note("Press Ctrl-C again, or Ctrl-D, to leave.")
                    warned = True
        return 0

    def _take_turn(self) -> None:
        self._make_room_for_menu()
        text = self._line.prompt(self._prompt_text, pre_run=self._start_reporting)
        if text.strip():
            handle(self._session, text)
            self.loading.print_held()
            err.print()

    def _prompt_text(self) -> StyleAndTextTuples:
        is_loading = not self.loading.done.is_set() and not self._line.app.is_done
        status = f"{self.loading.status()} You can type now.\n" if is_loading else ""
        return [("class:status", status), ("class:prompt", "> ")]

    def _make_room_for_menu(self) -> None:
        """Keeps room for the completion menu while a command is typed. At every prompt, it would hide the answer."""
        self._line.reserve_space_for_menu = _MENU_LINES if self._line.default_buffer.text.startswith("/") else 0

    def _adapter_names(self) -> list[str]:
        return [adapter.name for adapter in self.loading.engine.info.adapters] if self.loading.engine else []

    def _start_reporting(self) -> None:
        self._line.app.create_background_task(self._report())

    async def _report(self) -> None:
        """Prints the load's notes above the input line until the load is over, and ends the prompt if it failed."""
        app = self._line.app
        finished = False
        while not finished:
            await asyncio.sleep(_POLL_SECONDS)
            finished = self.loading.done.is_set()
            if self.loading.held:
                await run_in_terminal(self.loading.print_held)
            app.invalidate()
        if self.loading.failure and not app.is_done:
            self._line.default_buffer.append_to_history()  # What was typed is one Up away next time.
            app.erase_when_done = True
            app.exit(exception=_LoadFailed())

    def _wait_for_engine(self) -> Engine:
        """Shows a spinner until the model has loaded, and returns its engine. Ctrl-C ends the wait."""
        painter = Painter(err)
        spinner = Spinner("dots", style="dim")
        try:
            with watch_keys(self._line) as interrupted:
                while not self.loading.done.wait(_POLL_SECONDS):
                    if interrupted():
                        raise KeyboardInterrupt
                    if self.loading.held:
                        painter.paint()
                        self.loading.print_held()
                    if err.is_interactive:
                        spinner.update(text=Text(self.loading.status(), "dim"))
                        painter.paint(draft=painter.lines(spinner))
        finally:
            painter.paint()
        self.loading.print_held()
        if self.loading.engine is None:
            raise _LoadFailed
        return self.loading.engine
