"""Runs llama.cpp's and Ollama's own programs, where they are installed."""

import base64
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import httpx2

from llmctl.core import limits
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.request import Json, Message, Request
from llmctl.export.gguf import guard, ollama_requests
from llmctl.export.prompt_check import ProgramPrompt
from llmctl.files.images import Image
from llmctl.remote.http import UNPARSED_ANSWER

LLAMA_SERVER = "llama-server"
LLAMA_QUANTIZE = "llama-quantize"
OLLAMA = "ollama"
NEW_OLLAMA = "0.30"  # From this release on, Ollama runs models in llama-server.
_OLLAMA_NAME = re.compile(r"(\w[\w.-]{0,79}/){0,2}\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)
_TERMINAL_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MAX_CAUSE_CHARS = 300
_POLL_SECONDS = 0.05


def find(program: str) -> str | None:
    return shutil.which(program)


def require(program: str, purpose: str, fix: str) -> str:
    """Returns a program's path. If it is not installed, raises an error that says what needs it."""
    if not (path := find(program)):
        raise LlmctlError(f"{purpose} needs {program}, which is not on the PATH.", fix, code="program_missing")
    return path


def quantise(source: Path, target: Path, type_name: str, threads: int) -> None:
    _run(
        [
            find(LLAMA_QUANTIZE) or LLAMA_QUANTIZE,
            str(source.absolute()),
            str(target.absolute()),
            type_name,
            str(threads),
        ]
    )


def check_free_in_ollama(name: str, *, overwrite: bool) -> None:
    """Raises unless Ollama is installed and can take a model of this name."""
    if not _OLLAMA_NAME.fullmatch(name):
        raise UsageError(
            f"Ollama cannot call a model {name!r:.80}.",
            "Use letters, digits and -_. as in my-model:v2.",
            code="invalid_value",
        )
    ollama = require(OLLAMA, "--ollama", "Install it from ollama.com, or leave the option out.")
    try:
        table = _run([ollama, "list"])
    except LlmctlError as error:
        fix = "--ollama needs Ollama to be running. Start it, or leave the option out and add the model later."
        raise LlmctlError(error.message, fix, code=error.code) from None
    listed = {line.split()[0].lower() for line in table.splitlines()[1:] if line.strip()}
    if not overwrite and listed & {name.lower(), f"{name.lower()}:latest"}:
        raise LlmctlError(f"Ollama already has {name}.", "Choose another name, or add --overwrite.", code="exists")


def register(name: str, modelfile: Path, env: Mapping[str, str] | None = None) -> None:
    """Adds a model to Ollama. Without `env`, that is the user's own Ollama."""
    _run([find(OLLAMA) or OLLAMA, "create", name, "-f", str(modelfile.absolute())], env)


def _run(command: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    """Runs a program to its end, and returns what it printed."""
    with tempfile.TemporaryFile() as log:
        with _start_guarded(command, env, log) as process:
            process.wait()
        log.seek(0)
        printed = log.read()
    if process.returncode:
        raise _failed(command[0], _error_line(printed))
    return printed.decode(errors="replace")


def _start_guarded(command: Sequence[str], env: Mapping[str, str] | None, log: IO[bytes]) -> subprocess.Popen[bytes]:
    """Starts a program that ends with the `with` block of the result, or with this process."""
    return subprocess.Popen(
        [sys.executable, "-P", guard.__file__, *command],
        env=env,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        # A signal to all of export's group must not take the guard before it has ended the program.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _error_line(log: bytes) -> str:
    """Returns the first line of a program's output that reports an error, or else its last line."""
    lines = _TERMINAL_ESCAPE.sub("", log.decode(errors="replace")).strip().splitlines() or ["it ended without a word"]
    return next((line for line in lines if re.search(r"\berror\b.*:|failed to", line, re.IGNORECASE)), lines[-1])


def _failed(program: str, cause: str) -> LlmctlError:
    return LlmctlError(
        f"{Path(program).stem} failed: {cause.strip().rstrip('.')[:_MAX_CAUSE_CHARS]}.", code="program_failed"
    )


class _Server:
    """A llama-server or an Ollama that llmctl starts for itself, on a free loopback port."""

    name: str

    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.key = secrets.token_hex(16)
        self._log = folder / f"{self.name}.log"
        self._client = httpx2.Client(
            base_url=f"http://127.0.0.1:{self.port}",
            # llama-server drops a connection after an error, which would fail the next request on it.
            headers={"Authorization": f"Bearer {self.key}", "Connection": "close"},
            timeout=limits.PROGRAM_SECONDS,
            trust_env=False,
        )

    @contextmanager
    def running(self, arguments: Sequence[str], env: Mapping[str, str], health: str) -> Iterator[None]:
        """Runs the server during the `with` block, which starts once the path `health` answers."""
        command = [find(self.name) or self.name, *arguments]
        with self._client, self._log.open("wb") as log, _start_guarded(command, env, log) as process:
            self._wait_until_healthy(process, health)
            yield

    def _wait_until_healthy(self, process: subprocess.Popen[bytes], health: str) -> None:
        deadline = time.monotonic() + limits.PROGRAM_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if self._client.get(health).is_success:
                    return
            time.sleep(_POLL_SECONDS)
        raise _failed(self.name, _error_line(self._log.read_bytes()))

    def post(self, path: str, **body: Any) -> Any:
        return self._request("POST", path, body)

    def _request(self, method: str, path: str, body: Json | None = None) -> Any:
        try:
            reply = self._client.request(method, path, json=body)
        except httpx2.ReadTimeout as error:
            raise _failed(self.name, f"it gave no answer in {limits.PROGRAM_SECONDS} seconds") from error
        except httpx2.TransportError as error:
            raise _failed(self.name, _error_line(self._log.read_bytes())) from error
        if not reply.is_success:
            raise _failed(self.name, reply.text)
        return reply.json()


class LlamaServer(_Server):
    name = LLAMA_SERVER

    def as_received(self, request: Request) -> Request:
        return request

    def prompt(self, chat: list[Message], tools: list[Json] | None = None) -> ProgramPrompt:
        text = self.prompt_text(chat, tools)
        ids = self.post("/tokenize", content=text, add_special=True)["tokens"]
        return ProgramPrompt(text, len(ids), ids)

    def prompt_text(self, chat: list[Message], tools: list[Json] | None = None) -> str:
        """Returns what the template makes of a chat, with the server's marker in each image's place."""
        return self.post("/apply-template", messages=chat, tools=tools or [])["prompt"]

    def score(self, text: str, image: Image, answer_ids: Sequence[int]) -> tuple[int, list[float]]:
        """Returns the number of tokens in a prompt with one image, and the log-probabilities of a given answer's.

        Each of the answer's tokens must be whole characters, or the server stops.
        """
        forced = " ".join(f"<[{token}]>" for token in answer_ids)
        reply = self.post(
            "/completion",
            prompt={"prompt_string": text, "multimodal_data": [_in_base64(image)]},
            grammar=f'root ::= {forced} "."',  # With the full stop, the rule is never empty.
            n_predict=len(answer_ids) + 1,
            n_probs=1,
            temperature=0,
        )
        scores = reply.get("completion_probabilities", [])[: len(answer_ids)]
        return reply["tokens_evaluated"], [score["logprob"] for score in scores]

    def answer(self, chat: list[Message], tokens: int) -> str | None:
        """Returns the greedy answer, after any thought; or None if the server does not give it."""
        try:
            reply = self.post("/v1/chat/completions", messages=chat, max_tokens=tokens, temperature=0, repeat_penalty=1)
        except LlmctlError as error:
            if UNPARSED_ANSWER not in error.message:
                raise
            return None  # It refuses its own answer if that holds half a character.
        return reply["choices"][0]["message"]["content"] or ""


def _in_base64(image: Image) -> str:
    return base64.b64encode(image.read()).decode()


@contextmanager
def llama_server(file: Path, options: Sequence[str], folder: Path) -> Iterator[LlamaServer]:
    """Runs llama-server on a GGUF file, with its log in `folder`."""
    server = LlamaServer(folder)
    env = _environment_without("LLAMA_") | {"LLAMA_API_KEY": server.key}
    address = ["--host", "127.0.0.1", "--port", str(server.port), "--parallel", "1"]
    with server.running(["-m", str(file.absolute()), *options, *address], env, "/health"):
        yield server


class Ollama(_Server):
    name = OLLAMA
    MODEL = "check"

    def __init__(self, folder: Path, threads: int) -> None:
        super().__init__(folder)
        self._threads = threads

    def as_received(self, request: Request) -> Request:
        return ollama_requests.as_received(request)

    def prompt(self, chat: list[Message], tools: list[Json] | None = None) -> ProgramPrompt:
        rendered = self._chat(chat, 1, tools=tools, _debug_render_only=True)
        count = self._chat(chat, 1, tools=tools).get("prompt_eval_count", 0)
        return ProgramPrompt(rendered.get("_debug_info", {}).get("rendered_template", ""), count)

    def answer(self, chat: list[Message], tokens: int) -> str:
        """Returns the greedy answer, after any thought."""
        return self._chat(chat, tokens)["message"]["content"]

    def answer_about(self, image: Image, question: str, tokens: int) -> tuple[int, str]:
        """Returns the number of tokens in the prompt of a question about an image, and the greedy answer."""
        reply = self._chat([{"role": "user", "content": question, "images": [_in_base64(image)]}], tokens)
        return reply.get("prompt_eval_count", 0), reply["message"]["content"]

    def version(self) -> str:
        return self._request("GET", "/api/version")["version"]

    def _chat(self, chat: list[Message], tokens: int, **more: Any) -> Any:
        options = {"num_predict": tokens, "temperature": 0, "repeat_penalty": 1, "num_thread": self._threads}
        return self.post("/api/chat", model=self.MODEL, messages=chat, stream=False, options=options, **more)


@contextmanager
def ollama(modelfile: Path, folder: Path, threads: int = 1) -> Iterator[Ollama]:
    """Runs Ollama with a home of its own in `folder`, so that the user's models and server are not touched."""
    server = Ollama(folder, threads)
    env = _private_environment(server, folder)
    with server.running(["serve"], env, "/api/version"):
        register(server.MODEL, modelfile, env)
        yield server


def is_ollama_old() -> bool:
    """Returns whether an Ollama from before NEW_OLLAMA is installed. One that cannot start does not count."""
    if not find(OLLAMA):
        return False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, suppress(LlmctlError):
        server = Ollama(Path(folder), threads=1)
        with server.running(["serve"], _private_environment(server, Path(folder)), "/api/version"):
            return [0, 0] < _release_numbers(server.version()) < _release_numbers(NEW_OLLAMA)  # 0.0 is from source.
    return False


def _release_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _private_environment(server: Ollama, folder: Path) -> dict[str, str]:
    home = str(folder.absolute())
    env = _environment_without("OLLAMA_") | {"HOME": home, "USERPROFILE": home, "OLLAMA_NO_CLOUD": "1"}
    return env | {"OLLAMA_HOST": f"127.0.0.1:{server.port}", "OLLAMA_MODELS": os.path.join(home, "models")}


def _environment_without(prefix: str) -> dict[str, str]:
    """Returns the environment without one program's variables, which could name another address or template."""
    return {name: value for name, value in os.environ.items() if not name.startswith(prefix)}
