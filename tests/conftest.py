import gc
import os
import signal
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from support.isolation import cached_answers, private_settings  # noqa: F401

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORPUS = os.environ.get("LLMCTL_TEST_CORPUS")

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The same cases on every run. Looking for new ones is the job of `make stress`.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before -m picks tests by their marks.
def pytest_collection_modifyitems(items):
    """Marks every test of a downloaded model as slow, so that `make test` needs no network."""
    for item in items:
        if "smol" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def cpu_without_bf16():
    """In this process, --dtype auto means the same on every CPU. A test of numbers still names its --dtype."""
    with mock.patch("llmctl.system.hardware.cpu_has_bf16", return_value=False):
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Closing a torch runner collects garbage, which would walk the libraries' million objects every time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def corpus():
    if not CORPUS:
        pytest.skip("LLMCTL_TEST_CORPUS is not set")
    return Path(CORPUS)


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    """A random two-layer Llama with a ChatML template. Shared: do not change it."""
    from support.tiny import make_base

    return make_base(tmp_path_factory.mktemp("tiny") / "base")


@pytest.fixture(scope="session")
def tiny_adapter(tiny_base):
    """A rank-4 LoRA on every linear layer of tiny_base. Shared: do not change it."""
    from support.tiny import make_adapter

    return make_adapter(tiny_base.parent / "lora", tiny_base)


@pytest.fixture(scope="session")
def smol():
    """The folder of a real chat model."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


@pytest.fixture(scope="session")
def example_adapter(smol):
    """The QLoRA adapter that was really trained on that model."""
    return Path(__file__).parent.parent / "examples" / "adapter"


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives the base of one of `support.families.FAMILIES`, and a LoRA on all its linear layers."""
    from support.families import STACKS, make_family
    from support.tiny import make_adapter

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("family")
        base = make_family(folder / "base", name)
        return base, make_adapter(folder / "lora", base, target_parameters=STACKS if "moe" in name else None)

    return make


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the base of one of `support.vision.SEEING`, and a LoRA on its language model, tower and projector."""
    from support.vision import make_seeing, with_seeing_adapters

    return with_seeing_adapters(make_seeing, tmp_path_factory)
