"""`compare --against` the real llama-server and Ollama, with each fault planted."""

import os
import re

import psutil
import pytest

from llmctl.export.gguf import programs
from support.cli import invoke, refusal
from support.deployment import SYSTEM
from support.peers import EXACTLY, peer

pytestmark = pytest.mark.slow
CAUSES = {"right": None} | {cause: cause for cause in ("no_adapter", "system_prompt", "template", "precision")}


def only_on_path(monkeypatch, name):
    monkeypatch.setenv("PATH", str(peer(name) / "bin"))


@pytest.fixture(scope="module")
def files(deployment, tmp_path_factory):
    """A folder of GGUF files and Modelfiles, each named after its fault."""
    folder = tmp_path_factory.mktemp("files") / "我的 models"
    adapter = ["-a", deployment.adapter]
    flags = {
        "right": [*adapter, "--quant", "nf4", "--system", SYSTEM],
        "no_adapter": ["-m", deployment.base, "--quant", "none"],
        "system_prompt": [*adapter, "--quant", "nf4"],
        "precision": [*adapter, "--quant", "none", "--system", SYSTEM],
    }
    for name, options in flags.items():
        done = invoke("export", *options, "--type", "F32", "--no-check", "-o", folder / f"{name}.gguf")
        assert done.returncode == 0, done.stderr
    return folder


def causes(models):
    return {name: entry["likely_cause"] for name, entry in models.items() if entry["agreement"] is not None}


def test_each_fault_is_named_in_llama_server(deployment, files, monkeypatch, tmp_path):
    only_on_path(monkeypatch, "llama.cpp")
    earlier = psutil.Process().children(recursive=True)
    broken = tmp_path / "broken.gguf"
    broken.write_bytes(b"GGUF, but no more")
    targets = [f"{name}={files / name}.gguf" for name in CAUSES if name != "template"]
    wrong_template = [*EXACTLY, "--no-jinja", "--chat-template", "phi3"]
    with programs.llama_server(files / "right.gguf", wrong_template, tmp_path) as server:
        targets += [f"template=127.0.0.1:{server.port}", broken]
        flags = [word for target in targets for word in ("--against", target)]
        done, models = deployment.compare(*flags, "--api-key", server.key, "--threads", 1)
    assert causes(models) == CAUSES and "--jinja" in models["template"]["fix"]
    assert done.returncode == 1 and "broken.gguf" in done.stderr
    assert psutil.Process().children(recursive=True) == earlier


def test_each_fault_is_named_in_ollama(deployment, files, monkeypatch, tmp_path):
    only_on_path(monkeypatch, "ollama")
    texts = {path.stem: path.read_text(encoding="utf-8") for path in files.glob("*.Modelfile")}
    texts["template"] = re.sub(r'(?s)TEMPLATE """.*?"""\n', 'TEMPLATE "{{ .Prompt }}"\n', texts["right"])
    with programs.ollama(files / "right.Modelfile", tmp_path) as server:
        address = f"127.0.0.1:{server.port}"
        for name, text in texts.items():
            modelfile = files / f"{name}.planted"
            modelfile.write_text(f"{text}PARAMETER num_thread 1\n", encoding="utf-8")
            programs.register(name, modelfile, os.environ | {"OLLAMA_HOST": address, "HOME": str(tmp_path)})
        flags = [word for name in texts for word in ("--against", f"{name}={address}")]
        done, models = deployment.compare(*flags, "--against", files / "right.gguf", "--threads", 1)
    assert done.returncode == 0, done.stderr
    assert causes(models) == CAUSES | {"right.gguf": None} and "Modelfile" in models["template"]["fix"]


def test_a_gguf_file_with_no_program_to_run_it_is_refused(deployment, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    command = ["compare", "-i", deployment.rows, *deployment.flags, "--against", tmp_path / "m.gguf"]
    assert refusal(*command)[0] == "program_missing"
