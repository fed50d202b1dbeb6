"""An operator's bad day, on Linux and on loopback: `make stress`. Each check prints its figures."""

import os

import pytest

from support.cli import run

from ..models import build


@pytest.fixture(scope="session", autouse=True)
def _private_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("LLMCTL_", "INFER_"))]:
            patch.delenv(name)
        patch.setenv("LLMCTL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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
