"""Messages over a pair of pipes that a shell's start-up files may also write to, with a heartbeat each way."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from llmctl.core import limits
from llmctl.remote import codec

# The greeting keeps this form in every version, so that any two can tell each other apart.
GREETING = b"@llmctl-version "
_MARK = b"@llmctl "
_BEATS = 10  # In each period of allowed silence.


class Channel:
    """Sends and receives messages. `receive` gets the parts of each; `on_end`, once, whether silence ended it."""

    def __init__(
        self,
        source: IO[bytes],
        sink: IO[bytes],
        receive: Callable[..., None],
        on_end: Callable[[bool], None],
    ) -> None:
        self._source, self._sink, self._receive, self._on_end = source, sink, receive, on_end
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._ended = threading.Lock()
        self._missed = 0

    def start(self) -> None:
        for work in (self._read, self._write, self._beat):
            threading.Thread(target=work, name="llmctl-channel", daemon=True).start()

    def send(self, *parts: Any) -> None:
        """Never waits for the other side."""
        self._outbox.put(_MARK + codec.encode(list(parts)) + b"\n")

    def close(self) -> None:
        self._outbox.put(None)

    def _read(self) -> None:
        try:
            with suppress(OSError, ValueError), self._source:  # A garbled message ends the channel: it was needed.
                for line in self._source:
                    _, mark, message = line.partition(_MARK)
                    if mark:
                        self._missed = 0
                        if parts := codec.decode(message):
                            self._receive(*parts)
        finally:
            self._end(False)

    def _write(self) -> None:
        with suppress(OSError), self._sink:
            while (line := self._outbox.get()) is not None:
                self._sink.write(line)
                if self._outbox.empty():
                    self._sink.flush()

    def _beat(self) -> None:
        """Counts beats and not seconds, so that a pause of this process is not taken for the other's silence."""
        while self._missed < _BEATS and not self._ended.locked():
            self.send()
            self._missed += 1
            time.sleep(limits.SSH_SILENCE_SECONDS / _BEATS)
        self._end(True)

    def _end(self, silent: bool) -> None:
        if self._ended.acquire(blocking=False):
            self.close()
            self._on_end(silent)
