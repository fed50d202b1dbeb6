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
_MARK = b"@llmctl "  # Starts each message. Whatever comes without it is a shell's noise.
_BEATS = 10  # Heartbeats in each period of allowed silence.


class Channel:
    """Sends and receives messages, each of which is a list of parts.

    `receive` is called with the parts of each message. `on_end` is called once, with True if the other side's
    silence ended the channel, and False if its pipe did.
    """

    def __init__(
        self,
        source: IO[bytes],
        sink: IO[bytes],
        receive: Callable[..., None],
        on_end: Callable[[bool], None],
    ) -> None:
        self._source = source
        self._sink = sink
        self._receive = receive
        self._on_end = on_end
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._ended = threading.Lock()  # Taken for good by the first thread that sees the end.
        self._silent_beats = 0  # Heartbeats sent since the other side was last heard.

    def start(self) -> None:
        for work in (self._read, self._write, self._beat):
            threading.Thread(target=work, name="llmctl-channel", daemon=True).start()

    def send(self, *parts: Any) -> None:
        """Queues a message, without waiting for the other side."""
        self._outbox.put(_MARK + codec.encode(list(parts)) + b"\n")

    def close(self) -> None:
        """Closes the outgoing pipe, once the messages that are queued have been written."""
        self._outbox.put(None)

    def _read(self) -> None:
        try:
            with suppress(OSError, ValueError), self._source:  # A garbled message ends the channel: it was needed.
                for line in self._source:
                    _, mark, message = line.partition(_MARK)
                    if not mark:
                        continue
                    self._silent_beats = 0
                    if parts := codec.decode(message):  # A heartbeat has no parts.
                        self._receive(*parts)
        finally:
            self._end(silent=False)

    def _write(self) -> None:
        with suppress(OSError), self._sink:
            while (line := self._outbox.get()) is not None:
                self._sink.write(line)
                if self._outbox.empty():
                    self._sink.flush()

    def _beat(self) -> None:
        """Sends heartbeats, and ends the channel if the other side is silent for too many of them.

        It counts beats and not seconds, so that a pause of this process is not taken for the other's silence.
        """
        while self._silent_beats < _BEATS and not self._ended.locked():
            self.send()
            self._silent_beats += 1
            time.sleep(limits.SSH_SILENCE_SECONDS / _BEATS)
        self._end(silent=True)

    def _end(self, silent: bool) -> None:
        if self._ended.acquire(blocking=False):
            self.close()
            self._on_end(silent)
