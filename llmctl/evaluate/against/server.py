"""Asks a running server, or a program that is started for a GGUF file, through OpenAI's API."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace

from llmctl.batch.window import Job
from llmctl.core import limits
from llmctl.core.errors import GenerationError, LlmctlError, RequestError
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import Request
from llmctl.data.input_file import InputFile
from llmctl.data.rows import Row
from llmctl.engine.base import Engine
from llmctl.evaluate.against.target import Outcome, Program, Target
from llmctl.evaluate.answers import Prediction, to_prediction
from llmctl.evaluate.scoring import run_all
from llmctl.remote.http import Http
from llmctl.remote.served import Cards, card_by_alias, list_cards
from llmctl.remote.url import UrlEngine
from llmctl.settings.intent import LoadSettings

_PROGRAMS_BY_OWNER: dict[str, Program] = {"vllm": "vllm", "llamacpp": "llama-server", "llmctl": "llmctl"}


class RunningServer(Target):
    """A server that the user runs. If it lists several models, the name that the user gave picks one."""

    def __init__(self, name: str | None, url: str, key: str | None) -> None:
        with _blaming_against(), closing(Http(url, key)) as http:
            self.root = http.root  # Without any password, so it may be shown.
        self.name = name or self.root.partition("://")[2]
        self._given_name = name
        self._settings = LoadSettings(url=url, api_key=key)

    def prepare(self, rows: Sequence[Row], source: InputFile, reporter: Reporter) -> None:
        with _blaming_against(), closing(Http(self._settings.url or "", self._settings.api_key)) as http:
            cards = list_cards(http, bool(self._given_name), reporter)
            model = self._choose_model(cards)
            self.program = _program_of(http, cards)
        self._settings = replace(self._settings, model=model)
        reporter.note(f"{self.name} is the model {model} at {self.root}.")

    def answer(self, requests: Sequence[Request], reporter: Reporter) -> list[Outcome]:
        with _blaming_against():
            return ask_server(self._settings, requests, f"Asking {self.name}", reporter)

    def _choose_model(self, cards: Cards) -> str:
        """Returns the model that the user named, or else the server's only model, or else its only adapter."""
        name = self._given_name
        if name and (not cards or card_by_alias(name, cards)):
            return name
        adapters = [model for model, card in cards.items() if card.get("parent")]
        candidates = adapters or list(cards)
        if len(candidates) == 1:
            return candidates[0]
        if not cards:
            raise LlmctlError(f"{self.root} lists no models.", "Load one there.", code="model_not_found")
        problem = f"has no model named {name!r}" if name else "has several models"
        fix = f"Name one, as in --against {candidates[0]}={self.root}. It has: {', '.join(cards):.400}."
        raise LlmctlError(f"{self.root} {problem}.", fix, code="model_not_found")


class StartedServer(Target):
    """A GGUF file. `start` runs a program on it during a `with` block, and gives the settings to reach it."""

    program: Program = "gguf"

    def __init__(self, name: str, program_name: str, start: Callable[[], AbstractContextManager[LoadSettings]]) -> None:
        self.name = name
        self._program_name = program_name
        self._start = start

    def prepare(self, rows: Sequence[Row], source: InputFile, reporter: Reporter) -> None:
        reporter.note(f"{self.name} will run in {self._program_name}.")

    def answer(self, requests: Sequence[Request], reporter: Reporter) -> list[Outcome]:
        with reporter.task(f"Running {self.name} in {self._program_name}"), self._start() as settings:
            return ask_server(settings, requests, f"Asking {self.name}", reporter)


def ask_server(settings: LoadSettings, requests: Sequence[Request], label: str, reporter: Reporter) -> list[Outcome]:
    """Returns the answer of the server that the settings name, or its error, for each request."""
    with UrlEngine(settings, SILENT) as engine:
        outcomes = ask_engine(engine, requests, label, reporter)
    return [replace(each, is_deployed=True) if isinstance(each, Prediction) else each for each in outcomes]


def ask_engine(engine: Engine, requests: Sequence[Request], label: str, reporter: Reporter) -> list[Outcome]:
    return run_all(engine, [_ask(request) for request in requests], label, "answers", reporter)


def _ask(request: Request) -> Job[Outcome]:
    try:
        generation = yield request
    except (RequestError, GenerationError) as error:
        if error.code == "context_length_exceeded" and request.sampling.max_tokens is not None:
            # vLLM refuses a limit that its context has no room for, where llmctl lowers it.
            return (yield from _ask(replace(request, sampling=replace(request.sampling, max_tokens=None))))
        return error.with_traceback(None)
    return to_prediction(None, generation)


def _program_of(http: Http, cards: Cards) -> Program:
    """Tells which program a server is. Ollama gives a model's namespace as its owner, so it is told by its own API."""
    for card in cards.values():
        if program := _PROGRAMS_BY_OWNER.get(str(card.get("owned_by"))):
            return program
    try:
        reply = http.fetch_value(f"{http.root}/api/version", limits.CONNECT_SECONDS)
    except LlmctlError:
        return "other"
    return "ollama" if isinstance(reply, dict) and "version" in reply else "other"


@contextmanager
def _blaming_against() -> Iterator[None]:
    """Makes the HTTP client's errors, which are written for --url, name the flag that the user gave."""
    try:
        yield
    except LlmctlError as error:
        message = error.message.replace("--url", "--against")
        fix = error.fix and error.fix.replace("--url", "--against")
        raise type(error)(message, fix, code=error.code) from error
