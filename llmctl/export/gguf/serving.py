"""Serves a GGUF file for a while, in llama-server or else in Ollama, so that it can be asked like any server."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.export.gguf import programs
from llmctl.export.gguf.commands import server_options
from llmctl.export.gguf.modelfile import quoted
from llmctl.export.gguf.vision.flags import ImageFlags
from llmctl.export.gguf.vision.mmproj import mmproj_of
from llmctl.settings.intent import LoadSettings

# A Modelfile's instruction. Its value may be in triple quotes, in quotes or bare, and only in quotes may it span lines.
_INSTRUCTION = re.compile(
    r'^(?P<name>PARAMETER[ \t]+\w+|[A-Z]+)[ \t]+(?:"""(?P<long>.*?)"""|"(?P<short>.*?)"|(?P<bare>[^\n]*?))[ \t]*$',
    re.IGNORECASE | re.MULTILINE | re.DOTALL,
)


def program_for_gguf(purpose: str) -> str:
    """Returns the name of the program that will run a GGUF file. Raises if neither is installed."""
    for name in (programs.LLAMA_SERVER, programs.OLLAMA):
        if programs.find(name):
            return name
    message = f"{purpose} needs llama-server or Ollama, and neither is on the PATH."
    raise LlmctlError(message, "Install llama.cpp, or Ollama from ollama.com.", code="program_missing")


@contextmanager
def serving(file: Path, program: str, threads: int, options: Sequence[str] | None = None) -> Iterator[LoadSettings]:
    """Runs a program on the file, on a loopback port, and yields the settings that reach it.

    A Modelfile that lies beside the file and names it is followed, since a GGUF file cannot hold stop strings.
    `options` are for llama-server, in place of those that the Modelfile implies.
    """
    modelfile = _modelfile_beside(file)
    with tempfile.TemporaryDirectory(prefix="llmctl-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        running: AbstractContextManager[programs.LlamaServer | programs.Ollama]
        if program == programs.LLAMA_SERVER:
            options = options or _llama_server_options(file, modelfile)
            running = programs.llama_server(file, [*options, "--threads", str(threads)], folder)
        else:
            moved = folder / "Modelfile"
            moved.write_text(_movable_modelfile(file, modelfile, threads), encoding="utf-8", newline="\n")
            running = programs.ollama(moved, folder, threads)
        with running as server:
            yield LoadSettings(url=f"http://127.0.0.1:{server.port}", api_key=server.key, max_batch=1)


def _modelfile_beside(file: Path) -> str:
    """Returns the text of the file's own Modelfile, or nothing if it has none."""
    for path in (file.with_suffix(".Modelfile"), file.with_name("Modelfile")):
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
        sources = [file.parent / source for source in _values(text, "from")]
        if any(os.path.isfile(source) and source.samefile(file) for source in sources):
            return text
    return ""


def _values(modelfile: str, name: str) -> list[str]:
    """Returns the value of each instruction of this name, such as "from" or "parameter stop"."""
    return [_value(found) for found in _INSTRUCTION.finditer(modelfile) if _name(found) == name]


def _name(instruction: re.Match[str]) -> str:
    return " ".join(instruction["name"].lower().split())


def _value(instruction: re.Match[str]) -> str:
    return instruction["long"] or instruction["short"] or instruction["bare"] or ""


def _llama_server_options(file: Path, modelfile: str) -> list[str]:
    """Returns the options that give llama-server the Modelfile's context and stops, and any tower beside the file."""
    contexts = [int(value) for value in _values(modelfile, "parameter num_ctx") if value.isdecimal()]
    options = server_options(contexts[-1] if contexts else limits.EXPORT_CONTEXT, _values(modelfile, "parameter stop"))
    tower = mmproj_of(file).absolute()
    return [*ImageFlags.read(tower).server_options(tower), *options] if tower.is_file() else options


def _movable_modelfile(file: Path, modelfile: str, threads: int) -> str:
    """Returns the Modelfile with absolute paths and a number of threads. If there is none, it only names the file."""

    def with_absolute_path(instruction: re.Match[str]) -> str:
        if _name(instruction) not in ("from", "adapter"):
            return instruction[0]
        return f"{instruction['name']} {quoted(str((file.parent / _value(instruction)).absolute()))}"

    text = _INSTRUCTION.sub(with_absolute_path, modelfile) or f"FROM {quoted(str(file.absolute()))}"
    return f"{text}\nPARAMETER num_thread {threads}\n"
