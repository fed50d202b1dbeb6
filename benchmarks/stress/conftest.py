"""An operator's bad day, on Linux and on loopback: `make stress`. Each check prints its figures."""

import pytest

from support.cli import run
from support.isolation import private_settings  # noqa: F401

from ..models import build


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """With a warm cache: building a tokenizer imports torch, which would swamp every figure."""
    model = build("tiny", tmp_path_factory.mktemp("models"))
    assert (
        run("generate", "-m", model.base, "--device", "cpu", "--quant", "none", "--max-tokens", 1, "Hi").returncode == 0
    )
    return model


@pytest.fixture
def say(capsys):
    def write(text):
        with capsys.disabled():
            print(f"\n  {text}", end=" ", flush=True)

    return write
