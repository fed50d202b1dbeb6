"""The file in which compare caches answers: an SQLite table of values by key, which drops the least recently used.

Any number of processes may share it. A file that is damaged, locked, full or read-only costs only time.
"""

import math
import os
import shutil
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import SILENT, Reporter
from llmctl.files.folders import children
from llmctl.settings import cache_folder, cache_limit

SIZE_VARIABLE = "LLMCTL_ANSWER_CACHE_MB"
_LOCK_SECONDS = 5  # How long to wait for another process's write.
_SHARE_DROPPED = 0.2  # Of the entries, when the file is over its size.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
# A killed process loses nothing without a sync. After a power cut, each value's checksum shows any damage.
_SETUP = """
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, used REAL NOT NULL, value BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS by_use ON answers (used);
"""


class AnswerCache:
    """The open file. Any thread may use it. Close it after use."""

    def __init__(self, reporter: Reporter = SILENT) -> None:
        self._reporter = reporter
        self._size_limit = size_limit()
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._can_read = self._size_limit > 0
        self._can_write = self._size_limit > 0
        self._has_started_again = False
        self._used_keys: set[str] = set()

    def get(self, key: str) -> bytes | None:
        """Returns the value under a key, or None if it is absent or damaged."""
        with self._lock, self._surviving_faults(is_write=False):
            if not self._can_read or not (self._connection or _file().exists()):
                return None
            found = self._connected().execute("SELECT value FROM answers WHERE key = ?", [key]).fetchall()
            value = _unpack(key, found[0][0]) if found else None
            if value is not None:
                self._used_keys.add(key)
            return value
        return None

    def put(self, key: str, value: bytes) -> None:
        """Writes a value at once, so that it outlives a kill."""
        with self._lock, self._surviving_faults(is_write=True):
            if not self._can_write:
                return
            with self._connected() as connection:
                connection.execute("REPLACE INTO answers VALUES (?, ?, ?)", [key, time.time(), _pack(key, value)])
                self._trim(connection)

    def close(self) -> None:
        with self._lock:
            if self._connection and self._can_write:
                with suppress(sqlite3.Error), self._connection:
                    self._record_uses(self._connection)
            self._disconnect()
            self._can_read = False
            self._can_write = False

    def _connected(self) -> sqlite3.Connection:
        """Returns the connection, and makes the file if need be. Only its owner may read it: it holds users' text."""
        if self._connection is None:
            if not _file().exists():
                _file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                _file().touch(mode=0o600)
            connection = sqlite3.connect(_file(), timeout=_LOCK_SECONDS, check_same_thread=False)
            try:
                if not _file().stat().st_size:
                    connection.execute("PRAGMA auto_vacuum = FULL")  # So that the file shrinks.
                connection.executescript(_SETUP)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _record_uses(self, connection: sqlite3.Connection) -> None:
        now = time.time()
        connection.executemany("UPDATE answers SET used = ? WHERE key = ?", [(now, key) for key in self._used_keys])
        self._used_keys.clear()

    def _trim(self, connection: sqlite3.Connection) -> None:
        """Drops the least recently used entries until the rest fit the size limit."""
        while _bytes_in_use(connection) > self._size_limit:
            self._record_uses(connection)
            count = math.ceil(_number(connection, "SELECT count(*) FROM answers") * _SHARE_DROPPED)
            if not count:
                return
            oldest = "SELECT key FROM answers ORDER BY used LIMIT ?"
            connection.execute(f"DELETE FROM answers WHERE key IN ({oldest})", [count])

    @contextmanager
    def _surviving_faults(self, is_write: bool) -> Iterator[None]:
        """Starts a damaged file again, once. After any other fault, it gives up writing, or else reading too."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self._disconnect()
            primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if primary_code in _DAMAGE and not self._has_started_again:
                self._has_started_again = True
                with suppress(OSError):
                    _file().unlink()
                return
            if self._can_write:
                self._reporter.note(f"New answers are not cached, since {_file()} cannot be used: {error}.")
            self._can_write = False
            if not is_write:
                self._can_read = False


def size_limit() -> int:
    """Returns how many bytes of answers are cached."""
    fix = "Give a number of megabytes, or 0 to cache no answers."
    return cache_limit(SIZE_VARIABLE, 1e6, limits.ANSWER_CACHE_BYTES, fix)


def size_on_disk() -> int:
    with suppress(OSError):
        return sum(file.stat().st_size for file in children(_file().parent))
    return 0


def forget_all() -> None:
    """Deletes every cached answer. Raises if some remain, since the user may be counting on their being gone."""
    shutil.rmtree(_file().parent, ignore_errors=True)
    if os.path.exists(_file()):
        raise LlmctlError(f"Cannot delete {_file()}.", "Wait until no compare is running, and check its permissions.")


def _file() -> Path:
    return cache_folder() / "answers" / "answers.sqlite"


def _pack(key: str, value: bytes) -> bytes:
    """Compresses a value together with its key. zlib's checksum then covers both."""
    return zlib.compress(key.encode() + b"\n" + value)


def _unpack(key: str, packed: bytes) -> bytes | None:
    try:
        packed_key, _, value = zlib.decompress(packed).partition(b"\n")
    except (zlib.error, TypeError):
        return None
    return value if packed_key == key.encode() else None


def _bytes_in_use(connection: sqlite3.Connection) -> int:
    pages = _number(connection, "PRAGMA page_count") - _number(connection, "PRAGMA freelist_count")
    return pages * _number(connection, "PRAGMA page_size")


def _number(connection: sqlite3.Connection, query: str) -> int:
    return int(connection.execute(query).fetchall()[0][0])
