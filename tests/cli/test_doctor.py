import json
import os

import pytest

from llmctl import __version__
from llmctl.api import doctor
from llmctl.planning.selfcheck import supervisor
from llmctl.planning.selfcheck.verdict import BackendResult, CardVerdict
from llmctl.system import hardware, libraries
from llmctl.system.hardware import Gpu
from support.cli import invoke, run
from support.stale import assert_names_torchvision, stale_torchvision

NO_CARD = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


@pytest.mark.slow
def test_this_machine():
    done = run("doctor", "--json", env=NO_CARD)
    report = json.loads(done.stdout)
    assert done.returncode == 0 and report["gpus"] == [] and report["cpu"]["kernels"] and report["hub"]["offline"]
    assert report["versions"]["llmctl"] == __version__ and report["versions"]["torch"] and "cuda" in report["torch"]


@pytest.mark.parametrize(
    ("source", "said"),
    [("raise OSError('DLL load failed: c10.dll')", "OSError: DLL load failed"), ("import os; os._exit(9)", "status 9")],
)
def test_a_broken_torch(tmp_path, source, said):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text(source, encoding="utf-8")
    done = run(
        "doctor", env=NO_CARD | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    )
    assert done.returncode == 1 and said in done.stdout and "pip install" in done.stdout
    assert "kernels" in done.stdout and "Traceback" not in done.stdout + done.stderr


@pytest.mark.slow
def test_a_stale_torchvision_is_named_and_torch_is_not_blamed(tmp_path):
    site = os.pathsep.join([str(stale_torchvision(tmp_path)), os.environ.get("PYTHONPATH", "")])
    done = run("doctor", "--json", env=NO_CARD | {"PYTHONPATH": site})
    report = json.loads(done.stdout)
    (problem,) = [problem for problem in report["problems"] if problem["code"].startswith("broken_")]
    assert (done.returncode, problem["code"]) == (0, "broken_package") and "cuda" in report["torch"]
    assert_names_torchvision(f"{problem['message']} {problem['fix']}")


@pytest.fixture
def working_torch(monkeypatch):
    monkeypatch.setattr(doctor, "_torch", lambda problems: {"cuda": "13.0", "hip": None, "cuda_available": True})
    monkeypatch.setattr(hardware, "torch_build", lambda: "cuda")
    monkeypatch.setattr(libraries, "torch_version", lambda: {"__version__": "2.13.0+cu130", "cuda": "13.0"})
    monkeypatch.setattr(hardware, "gpus", list)


@pytest.mark.parametrize(
    "mirror",
    [
        "https://me:SECRET@hub.test/x",
        "https://hub.test/SECRET",
        "hub.test?key=a@SECRET",
        "https://a:S/ECRET@hub.test#SECRET",
    ],
)
def test_no_key_is_printed(working_torch, mirror):
    env = dict.fromkeys(["HF_TOKEN", "LLMCTL_API_KEY", "MODELSCOPE_API_TOKEN"], "SECRET") | {"HF_ENDPOINT": mirror}
    for flags in ([], ["--json"]):
        done = invoke("doctor", *flags, env=env)
        assert "ECRET" not in done.stdout + done.stderr and "hub.test" in done.stdout


def test_each_card_is_checked_or_told_what_it_needs(working_torch, monkeypatch):
    def check(spec, *_):
        specs.append(spec)
        return CardVerdict({"fast": BackendResult("passed", error=0.004, graph_fault="one could not be recorded")})

    cards = [("GTX 1080", (6, 1)), ("RTX 2070", (7, 5))]
    gpus, specs = [Gpu(n, name, 8 << 30, 7 << 30, cc, "580.1", (13, 0)) for n, (name, cc) in enumerate(cards)], []
    monkeypatch.setattr(hardware, "gpus", lambda: gpus)
    monkeypatch.setattr(supervisor, "check", check)
    shown = invoke("doctor").stdout
    assert [(spec.device, spec.precision.dtype, spec.config["hidden_size"]) for spec in specs] == [
        ("cuda:1", "fp16", 2048)
    ]
    for part in ("pip install torch==2.13.0+cu126", "580.1, for CUDA up to 13.0", "0.4%  (the best)"):
        assert part in shown
    report = json.loads(invoke("doctor", "--json").stdout)
    assert [card["self_check"] and card["self_check"]["best"] for card in report["gpus"]] == [None, "fast"]
    assert [problem["code"] for problem in report["problems"]][:2] == ["card_unsupported", "self_check"]


def test_a_cache_that_cannot_be_written_and_kernels_that_cannot_run(working_torch, tmp_path):
    (tmp_path / "file").touch()
    done = invoke("doctor", "--json", env={"LLMCTL_CACHE": tmp_path / "file" / "cache", "LLMCTL_KERNELS": "mmx"})
    problems = {problem["code"]: problem["message"] for problem in json.loads(done.stdout)["problems"]}
    assert done.returncode == 1 and "cache_unwritable" in problems
    assert any("mmx" in message for message in problems.values())
