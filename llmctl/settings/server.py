"""The options of `llmctl serve`, a line each."""

from dataclasses import dataclass
from typing import Literal

from llmctl.core import limits
from llmctl.core.errors import UsageError
from llmctl.files.folders import as_path, not_found
from llmctl.settings.options import option, options_of


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The server's options, under the names of their flags. A bad key, origin or folder raises."""

    host: str = option("127.0.0.1", "ADDRESS", "The address to listen on: 127.0.0.1.")
    port: int = option(8000, "N", "The port: 8000. 0 takes a free one.", min=0, max=65535)
    api_key: str | None = option(None, "KEY", "Require this key on every route but /health and the page.")
    no_auth: bool = option(False, None, "Listen beyond this machine without a key.")
    allow_host: tuple[str, ...] = option((), "NAME", "A name that clients use for this server, or '*'.")
    cors_origin: tuple[str, ...] = option((), "ORIGIN", "A web origin that may call the server, or '*'.")
    adapter_dir: tuple[str, ...] = option((), "DIR", "Let clients load and unload adapters from this folder.")
    stream: bool = option(False, None, "Stream chat completions that leave `stream` out.", flags="--stream/--no-stream")
    lang: Literal["en", "zh"] = option("en", None, "The language of errors sent to clients.")
    max_queue: int = option(limits.QUEUE, "N", f"How many answers may wait to be written: {limits.QUEUE}.", min=0)

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise UsageError("--api-key must be printable ASCII, neither empty nor padded with spaces.")
        origins = tuple(origin.rstrip("/").lower() for origin in self.cors_origin)
        object.__setattr__(self, "cors_origin", origins)
        for origin in origins:
            if origin not in ("*", "null") and ("://" not in origin or origin.count("/") != 2):
                raise UsageError(f"--cors-origin cannot be {origin!r}.", "Write it as http://localhost:3000, or '*'.")
        for folder in self.adapter_dir:
            if not folder or not as_path(folder).is_dir():
                raise not_found("folder", folder, "--adapter-dir takes a folder that holds adapters.")


SERVER = options_of(ServerSettings)
