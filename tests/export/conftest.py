import os
import shutil

import pytest

from llmctl.cli import main
from llmctl.export.gguf.export import Options, export
from llmctl.settings import Settings
from support.peers import put_on_path


@pytest.fixture(autouse=True)
def no_programs(monkeypatch):
    """A test gets llama.cpp or Ollama only by asking for it."""
    folders = os.environ["PATH"].split(os.pathsep)
    kept = [each for each in folders if not any(shutil.which(name, path=each) for name in ("llama-server", "ollama"))]
    monkeypatch.setenv("PATH", os.pathsep.join(kept))


@pytest.fixture
def llama_cpp(no_programs, monkeypatch):
    put_on_path(monkeypatch, "llama.cpp")


@pytest.fixture
def ollama(no_programs, monkeypatch):
    put_on_path(monkeypatch, "ollama")


@pytest.fixture
def write(tmp_path):
    """Exports in fp32, with no check."""

    def write(adapter=None, type="F32", **settings):
        path = tmp_path / "model.gguf"
        settings = Settings(adapters=(str(adapter),) if adapter else (), **settings)
        export(settings, path, Options(type=type, checks=False, overwrite=True))
        return path

    return write


@pytest.fixture
def codes(monkeypatch):
    """The code of each error that the command line has shown."""
    codes = []
    show_error = main.show_error

    def record(error):
        codes.append(error.code)
        show_error(error)

    monkeypatch.setattr(main, "show_error", record)
    return codes
