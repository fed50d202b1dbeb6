"""`llmctl serve`: the HTTP API."""

import json
import logging
from functools import partial
from typing import TYPE_CHECKING

from llmctl.cli.console import ConsoleReporter, err
from llmctl.cli.options import with_settings
from llmctl.files.folders import command_line
from llmctl.serve.listener import is_private, listen, url_of
from llmctl.settings import RAY
from llmctl.settings.chain import named_models, read_files
from llmctl.settings.intent import LoadSettings
from llmctl.settings.options import Values
from llmctl.settings.server import SERVER, ServerSettings
from llmctl.system.extras import require_extra

if TYPE_CHECKING:
    from llmctl.serve.host import Loaded


@with_settings(remote=(RAY,), server=SERVER.values())
def serve(settings: LoadSettings, server: Values) -> None:
    """Serve a chat page, the OpenAI-compatible HTTP API, and Anthropic's Messages API.

    The sampling options are defaults for requests. A classifier or a reward model also answers at /classify.

    \b
      llmctl serve --adapter out/my-lora
      llmctl serve -a sql=out/sql -a chat=out/chat --port 8001
      llmctl serve --host 0.0.0.0 --api-key KEY
    """
    require_extra("serve")
    files = read_files()
    reporter = ConsoleReporter()
    options = ServerSettings(**server)
    with listen(options) as listener:
        url = url_of(listener)
        address = listener.getsockname()[0]
        others = " and every other address of this machine" if address in ("0.0.0.0", "::") else ""
        err.print(f"Listening on {url}{others}", soft_wrap=True)
        if files.unused:
            reporter.note(f"llmctl does not use these keys of .env.tune: {', '.join(files.unused)}.")
        from llmctl.api.open import open_engine
        from llmctl.serve.app import Server, create_app
        from llmctl.serve.host import Host

        _log_to_stderr()
        models = named_models(settings, files)
        announce = partial(_print_banner, url, options)
        host = Host(settings, models, partial(open_engine, serving=True), announce, reporter)
        is_max_seq_given = "max_seq" in (settings.intent.given_options or ())  # It then overrules MAX_SEQ of .env.tune.
        max_prompt = None if is_max_seq_given else files.max_prompt
        app = create_app(host, options, files.labels, max_prompt, is_private=is_private(address, options))
        Server(app).run([listener])


class _StderrHandler(logging.Handler):
    """Prints log records through the safe console, since they may hold a client's text."""

    def emit(self, record: logging.LogRecord) -> None:
        err.print(self.format(record), soft_wrap=True, style="red" if record.levelno >= logging.ERROR else None)


def _log_to_stderr() -> None:
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for name, level in (("llmctl", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logger.level or level)  # --debug has set its own.


def _print_banner(url: str, options: ServerSettings, loaded: "Loaded") -> None:
    """Prints where the server is, what it has loaded, and a request to try."""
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
        f"  Page    {url}/",
        f"  Models  {', '.join(loaded.names())}{waiting}",
        f"  Base    {info.base_name}: {', '.join(filter(None, facts))}",
        f"  Try     {_curl_line(url, bool(options.api_key))}",
    ]
    err.print("\n".join(lines), soft_wrap=True)


def _curl_line(url: str, needs_key: bool) -> str:
    """Returns a curl command that asks this server for an answer, quoted for the user's shell."""
    words = ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json"]
    if needs_key:
        words += ["-H", "Authorization: Bearer YOUR_KEY"]
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
    return command_line([*words, "-d", body])
