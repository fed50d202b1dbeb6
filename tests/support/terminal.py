"""A program in a real pseudo-terminal, and the screen that a user would see."""

import os
import time

import pexpect
import pyte


class Terminal:
    def __init__(self, command, *, cwd, env=None, rows=20, columns=70):
        inherited = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES")}
        own = {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8", "XDG_STATE_HOME": str(cwd / ".state")}
        env = inherited | own | (env or {})
        program, *args = map(str, command)
        self.child = pexpect.spawn(program, args, cwd=cwd, env=env, dimensions=(rows, columns), encoding="utf-8")
        self.child.delaybeforesend = None
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self.screen.write_process_input = self.child.send  # Answers questions about the cursor.
        self.raw = ""
        self._stream = pyte.Stream(self.screen)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.child.close(force=True)

    def rows(self):
        """Scrollback and window, as lists of cells."""
        rows = [*self.screen.history.top, *(self.screen.buffer[y] for y in range(self.screen.lines))]
        return [[row[x] for x in range(self.screen.columns)] for row in rows]

    def lines(self):
        return ["".join(cell.data for cell in row).rstrip() for row in self.rows()]

    @property
    def text(self):
        return "\n".join(self.lines()).rstrip()

    def cell(self, text):
        """The first cell of the last place where `text`, in narrow characters, shows."""
        row, line = [pair for pair in zip(self.rows(), self.lines(), strict=True) if text in pair[1]][-1]
        return row[line.index(text)]

    def type(self, keys):
        self.child.send(keys)

    def wait(self, wanted, timeout=120):
        """Until the screen shows a text, or satisfies a function."""
        deadline = time.monotonic() + timeout
        while not (wanted(self.text) if callable(wanted) else wanted in self.text):
            assert self._read() and time.monotonic() < deadline, f"No {wanted!r} in:\n{self.text}"

    def finish(self, timeout=60):
        """The exit code."""
        deadline = time.monotonic() + timeout
        while self._read():
            assert time.monotonic() < deadline, f"Still running:\n{self.text}"
        return self.child.wait()

    def _read(self):
        try:
            data = self.child.read_nonblocking(1 << 16, timeout=0.1)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self._stream.feed(data)
        return True
