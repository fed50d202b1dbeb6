"""An operator's bad day, on Linux and on loopback: `make stress`. Each check prints its figures."""

import pytest

from support.cli import run
from support.isolation import private_settings  # noqa: F401

from ..models import build


def warm(shape, folder):
    """With a warm cache: building a tokenizer imports torch, which would swamp every figure."""
    model = build(shape, folder)
    done = run("generate", "-m", model.base, "--device", "cpu", "--quant", "none", "--max-tokens", 1, "Hi")
    assert done.returncode == 0, done.stderr
    return model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return warm("tiny", tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def recurrent(tmp_path_factory):
    return warm("tiny-recurrent", tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """An adapter on a vision model that has a fast runner."""
    from support.vision import make_seeing, make_seeing_adapter

    folder = tmp_path_factory.mktemp("seeing")
    return make_seeing_adapter(folder / "lora", make_seeing(folder / "base", "qwen3.5"))


@pytest.fixture
def say(capsys):
    def write(text):
        with capsys.disabled():
            print(f"\n  {text}", end=" ", flush=True)

    return write
