"""`llmctl serve`: the HTTP API."""

import json
import logging
import os
import shlex
import subprocess
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from llmctl import limits
from llmctl.cli.console import ConsoleReporter, err
from llmctl.cli.extras import require_extra
from llmctl.cli.options import RAY, with_settings
from llmctl.settings import Settings

if TYPE_CHECKING:
    from llmctl.serve.host import Loaded
    from llmctl.serve.options import Options


def _option(flags: str, text: str, metavar: str | None = None, **others: Any) -> Any:
    variable = "LLMCTL_" + flags[2:].partition("/")[0].replace("-", "_").upper()
    panel = "Server options"
    return typer.Option(
        flags, help=text, metavar=metavar, envvar=variable, show_default=False, rich_help_panel=panel, **others
    )


@with_settings(remote=(RAY,))
def serve(
    context: typer.Context,
    settings: Settings,
    host: Annotated[str | None, _option("--host", "The address to listen on: 127.0.0.1.", "ADDRESS")] = None,
    port: Annotated[int | None, _option("--port", "The port: 8000. 0 takes a free one.", "N", min=0, max=65535)] = None,
    api_key: Annotated[str | None, _option("--api-key", "Require this key on every route but /health.", "KEY")] = None,
    no_auth: Annotated[bool | None, _option("--no-auth", "Listen beyond this machine without a key.")] = None,
    allow_host: Annotated[
        list[str] | None, _option("--allow-host", "A name that clients use for this server, or '*'.", "NAME")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, _option("--cors-origin", "A web origin that may call the server, or '*'.", "ORIGIN")
    ] = None,
    adapter_dir: Annotated[
        list[str] | None, _option("--adapter-dir", "Let clients load and unload adapters from this folder.", "DIR")
    ] = None,
    stream: Annotated[
        bool | None, _option("--stream/--no-stream", "Stream chat completions that leave `stream` out.")
    ] = None,
    lang: Annotated[Literal["en", "zh"] | None, _option("--lang", "The language of errors sent to clients.")] = None,
    max_queue: Annotated[
        int | None, _option("--max-queue", f"How many requests may wait: {limits.QUEUE}.", "N", min=0)
    ] = None,
) -> None:
    """Serve the OpenAI-compatible HTTP API, and Anthropic's Messages API.

    The sampling options are defaults for requests.

    \b
      llmctl serve --adapter out/my-lora
      llmctl serve -a sql=out/sql -a chat=out/chat --port 8001
      llmctl serve --host 0.0.0.0 --api-key KEY
    """
    from llmctl.serve.options import Options, listen, url_of
    from llmctl.settings.files import named_models, read_files

    require_extra("serve")
    files, reporter = read_files(), ConsoleReporter()
    options = Options(**files.serve | _given(context, list(Options.__dataclass_fields__)))
    with listen(options) as listener:
        url = url_of(listener)
        everywhere = listener.getsockname()[0] in ("0.0.0.0", "::")
        err.print(f"Listening on {url}" + (" and every other address of this machine" * everywhere), soft_wrap=True)
        if files.unused:
            reporter.note(f"llmctl does not use these keys of .env.tune: {', '.join(files.unused)}.")
        from llmctl.open import open_engine
        from llmctl.serve.app import Server, create_app
        from llmctl.serve.host import Host

        _log_to_stderr()
        models = named_models(settings, files)
        announce = partial(_banner, url, options)
        keeper = Host(settings, models, partial(open_engine, reporter=reporter, serving=True), announce)
        max_prompt = None if "max_seq" in (settings.given or ()) else files.max_prompt
        Server(create_app(keeper, options, files.labels, max_prompt)).run([listener])


def _given(context: typer.Context, names: list[str]) -> dict[str, Any]:
    """Semicolons part the values of a list's variable. Typer would split at spaces, which folders hold."""
    given = {}
    for name in names:
        value, source = context.params.get(name), context.get_parameter_source(name)
        if isinstance(value, list | tuple) and source and source.name == "ENVIRONMENT":
            value = [part.strip() for part in os.environ[f"LLMCTL_{name.upper()}"].split(";") if part.strip()]
        if source and source.name != "DEFAULT":
            given[name] = tuple(value) if isinstance(value, list) else value
    return given


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(self.format(record), soft_wrap=True, style="red" if record.levelno >= logging.ERROR else None)


def _log_to_stderr() -> None:
    handler = _Stderr()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for name, level in (("llmctl", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


def _banner(url: str, options: "Options", loaded: "Loaded") -> None:
    info = loaded.engine.info
    facts = [
        f"{info.parameters:,} parameters" if info.parameters else None,
        "unquantised" if info.quant == "none" else info.quant,
        f"{info.runner} runner on {info.device}" if info.runner else None,
        f"{info.context:,} tokens of context" if info.context else None,
    ]
    waiting = f" (switch to: {', '.join(sorted(loaded.inactive))})" if loaded.inactive else ""
    lines = [
        f"Ready at {url}/v1",
        f"  Models  {', '.join(loaded.names())}{waiting}",
        f"  Base    {info.base_name}: {', '.join(filter(None, facts))}",
        f"  Try     {_curl_line(url, bool(options.api_key))}",
    ]
    err.print("\n".join(lines), soft_wrap=True)


def _curl_line(url: str, needs_key: bool) -> str:
    headers = ["Content-Type: application/json", *["Authorization: Bearer YOUR_KEY"] * needs_key]
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
    words = ["curl", f"{url}/v1/chat/completions", *(word for header in headers for word in ("-H", header)), "-d", body]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
