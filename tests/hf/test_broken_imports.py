"""Loads in an environment that pip has left half upgraded, and what bitsandbytes may fetch."""

import os
import subprocess
import sys

import pytest

from llmctl.core.errors import LlmctlError
from llmctl.system.broken_imports import naming_broken_package
from support.cli import run
from support.stale import assert_names_torchvision, broken_package, stale_torchvision


@pytest.fixture
def stale(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(stale_torchvision(tmp_path / "site")), prepend=os.pathsep)


@pytest.mark.slow
def test_both_runners_and_merge_do_without_a_stale_torchvision(stale, tiny_adapter, tmp_path):
    """The cache is empty, so that the fast runner needs transformers too, for its tokenizer."""
    env = {"LLMCTL_CACHE": tmp_path / "cache"}
    generate = ("generate", "--adapter", tiny_adapter, "Hi", "--max-tokens", 5, "--temperature", 0, "--dtype", "fp32")
    answers = [run(*generate, "--runner", runner, env=env) for runner in ("fast", "transformers")]
    merged = run("merge", "--adapter", tiny_adapter, "--output", tmp_path / "merged", env=env)
    for done in (*answers, merged):
        assert done.returncode == 0, done.stderr
    assert answers[0].stdout == answers[1].stdout


@pytest.mark.slow
def test_a_stale_torchvision_is_named_if_it_is_too_late_to_hide_it(stale):
    script = """
import transformers
from llmctl.core.errors import LlmctlError
try:
    import llmctl.runners.hf
except LlmctlError as error:
    print(error.code, error.message, error.fix)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("broken_torch"), done.stderr
    assert_names_torchvision(done.stdout)


@pytest.mark.parametrize(
    ("package", "command"), [("xformers", "pip uninstall xformers"), ("needed", "pip install --force-reinstall needed")]
)
def test_a_package_that_pins_no_torch(tmp_path, monkeypatch, package, command):
    monkeypatch.syspath_prepend(broken_package(tmp_path, package))
    with pytest.raises(LlmctlError) as caught, naming_broken_package():
        __import__(package)
    assert caught.value.code == "broken_torch" and caught.value.fix.endswith(command)
    assert f"{package} 1.2" in caught.value.message and "_ZN3c10" in caught.value.message


def test_an_error_that_no_import_caused_blames_no_package():
    with pytest.raises(ZeroDivisionError), naming_broken_package():
        1 / 0  # noqa: B018


ON_A_MAC = """
import importlib, platform, sys, types, torch
fetched = []
kernels = sys.modules["kernels"] = types.ModuleType("kernels")
kernels.get_kernel = lambda name, **_: fetched.append(name)
platform.mac_ver = lambda: ("26.1", ("", "", ""), "arm64")
torch.backends.mps.is_available = lambda: True

from llmctl.system.quiet import quiet_libraries
quiet_libraries()
mps = sys.modules["bitsandbytes.backends.mps.ops"]

def dequantise():
    mps._dequantize_4bit_impl(torch.zeros(32, 1, dtype=torch.uint8), torch.ones(1), 64, "nf4", (64,), torch.float32)

dequantise()
assert not fetched, fetched
mps._kernel_load_failed = mps._macos_major < 26  # As bitsandbytes leaves it.
dequantise()
assert fetched == ["kernels-community/bitsandbytes-mps"], fetched
"""


def test_bitsandbytes_fetches_no_kernel_on_a_mac():
    env = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run([sys.executable, "-c", ON_A_MAC], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
