"""The self-check: a real child with faults put into its arithmetic, and what a load then does."""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from llmctl import loader
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.precision import Precision
from llmctl.models.families import read_architecture
from llmctl.planning.selfcheck import child, reference, supervisor
from llmctl.planning.selfcheck.spec import CheckSpec, miniature
from llmctl.planning.selfcheck.verdict import BACKENDS, BackendResult, CardVerdict
from llmctl.system import hardware
from llmctl.system.hardware import Gpu
from support import faulty_child
from support.cli import run
from support.families import ON_CARDS, features
from support.folders import Listener, codes, plan_for
from support.gpu import QWEN_3B, TapeRecorder
from support.ledger import LedgerRunner
from support.stale import broken_package, stale_torchvision

REAL_CHECK = supervisor.check
SMALL = QWEN_3B | {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
SPEC = CheckSpec("cpu", miniature(SMALL), Precision(quant="nf4", dtype="bf16"))


def verdict_of(*statuses):
    results = [BackendResult(status, None if status == "passed" else f"was {status}") for status in statuses]
    return CardVerdict(dict(zip(BACKENDS, results, strict=False)))


def statuses(verdict):
    return [result.status for result in verdict.results.values()]


@pytest.fixture
def in_process(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(child, "GpuRunner", partial(child.GpuRunner, recorder=TapeRecorder))
    return device


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    reference.write(SPEC, folder := tmp_path_factory.mktemp("self-check"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_CARDS)
def test_every_familys_miniature_has_all_its_operations_and_passes(family, name, in_process, tmp_path):
    config = json.loads((family(name)[0] / "config.json").read_text(encoding="utf-8"))
    if name == "phi3":  # Real ones switch their angles long after the check's last position.
        config["original_max_position_embeddings"] = config["rope_parameters"]["original_max_position_embeddings"] = (
            4096
        )
    spec = CheckSpec(in_process, miniature(config), Precision(quant="nf4", dtype="fp32"))
    assert features(read_architecture(spec.config)) == features(read_architecture(config))
    reference.write(spec, tmp_path)
    for backend in BACKENDS:
        result = child.check_backend(backend, spec, tmp_path)
        assert (result.status, result.graph_fault) == ("passed", None)


@pytest.mark.parametrize(
    ("fault", "backend", "status"),
    [
        ("nan", "fast", "wrong"),
        ("nan", "transformers", "wrong"),
        ("wrong", "fast", "wrong"),
        ("wrong", "transformers", "wrong"),
        ("unmasked", "fast", "wrong"),
        ("unmoved", "fast", "wrong"),
        ("sync", "fast", "passed"),  # Without graphs.
        ("raise", "fast", "failed"),
        ("full", "fast", "unchecked"),
    ],
)
def test_a_fault_in_the_arithmetic_is_found(written, monkeypatch, fault, backend, status):
    monkeypatch.setattr(child, "GpuRunner", partial(child.GpuRunner, recorder=TapeRecorder))
    with faulty_child.injected(fault, backend):
        result = child.check_backend(backend, SPEC, written)
    assert result.status == status
    assert bool(result.graph_fault) == (fault == "sync")
    assert ("CUBLAS_STATUS_NOT_SUPPORTED" in (result.fault or "")) == (fault == "raise")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "where", "backend", "expected"),
    [
        ("none", "nowhere", "fast", ["passed"]),
        ("crash", "fast", "transformers", ["failed", "passed"]),
        ("wrong", "fast+transformers", "transformers", ["wrong", "wrong"]),
        ("crash", "set-up", "fast", ["unchecked"]),
    ],
)
def test_a_child_that_fails_means_the_next_backend(monkeypatch, fault, where, backend, expected):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=os.pathsep)
    monkeypatch.setattr(supervisor, "COMMAND", [sys.executable, "-P", "-m", "support.faulty_child", fault, where])
    verdict = supervisor.check(SPEC)
    assert (verdict.backend, statuses(verdict)) == (backend, expected)
    assert ("no kernel image" in verdict.reason) == (fault == "crash")


def test_a_child_that_hangs_is_ended(monkeypatch):
    script = "import sys, time\nprint('{}', flush=True)\ntime.sleep(600 if sys.argv[2] == 'fast' else 0)\n"
    script += 'print(\'chatter\\n{"status": "passed"}\', flush=True)'
    monkeypatch.setattr(supervisor, "COMMAND", [sys.executable, "-c", script])
    monkeypatch.setattr(limits, "SELF_CHECK_SECONDS", 3)
    verdict = supervisor.check(SPEC)
    assert statuses(verdict) == ["failed", "passed"] and "3 s" in verdict.reason


@pytest.mark.slow
def test_the_real_child_passes_even_beside_a_stale_torchvision(device, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(stale_torchvision(tmp_path / "site")), prepend=os.pathsep)
    verdict = supervisor.check(replace(SPEC, device=device, precision=Precision(quant="nf4", dtype="fp16")))
    assert statuses(verdict) == ["passed"] and verdict.result.graph_fault is None


class Card:
    """Loads on a made-up card, whose self-check finds `verdict`."""

    def __init__(self, adapter, patch, cache):
        self.gpu, self.verdict, self.checks = Gpu(0, "RTX", 8 << 30, 8 << 30, (8, 9), "580.1", (13, 0)), None, 0
        self.adapter, self.fits = adapter, True
        patch.setenv("LLMCTL_CACHE", str(cache))
        patch.setattr(hardware, "gpus", lambda: [self.gpu])
        patch.setattr(hardware, "torch_build", lambda: "cuda")
        patch.setattr(supervisor, "check", self._check)
        patch.setattr(loader, "_make_runner", self._runner)

    def load(self, **options):
        self.listener = Listener()
        with loader.load(plan_for(self.adapter, **options), self.listener) as engine:
            assert engine.info.runner == self.plan.runner
        return self.plan.runner

    def _check(self, *_):
        self.checks += 1
        return self.verdict

    def _runner(self, plan, reporter):
        if plan.runner == "fast" and not self.fits:
            raise LlmctlError("It does not fit.", code="out_of_memory")
        self.plan = plan
        return LedgerRunner()


@pytest.fixture
def card(tiny_adapter, monkeypatch, tmp_path):
    return Card(tiny_adapter, monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("results", "backend", "severity"),
    [
        (["passed"], "fast", "note"),
        (["failed", "passed"], "transformers", "note"),
        (["wrong", "passed"], "transformers", "note"),
        (["failed", "failed"], "transformers", "warning"),
    ],
)
def test_auto_takes_the_best_backend_says_why_and_remembers(card, results, backend, severity):
    card.verdict = verdict_of(*results)
    assert "self_check" not in codes(plan_for(card.adapter))
    for _ in range(2):
        assert card.load() == backend and card.checks == 1
        assert sum(card.verdict.reason in line for line in card.listener.said) == 1
    plan = plan_for(card.adapter)
    assert plan.runner == backend and "self_check" in codes(plan, severity)


@pytest.mark.parametrize(
    ("results", "backend"),
    [
        (["unchecked"], "fast"),
        (["unchecked", "unchecked"], "fast"),
        (["unchecked", "wrong"], "fast"),
        (["unchecked", "passed"], "transformers"),
        (["wrong", "unchecked"], "transformers"),
    ],
)
def test_a_backend_that_could_not_be_checked_comes_before_a_faulty_one_and_is_checked_again(card, results, backend):
    card.verdict = verdict_of(*results)
    assert [card.load(), card.load(), card.checks] == [backend, backend, 2]


def test_a_library_that_stops_the_check_is_named_and_the_fast_runner_runs(card, monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "check", REAL_CHECK)
    monkeypatch.setenv("PYTHONPATH", str(broken_package(tmp_path / "site", "peft")), prepend=os.pathsep)
    assert card.load() == "fast"
    assert all(part in card.listener.said[-1] for part in ("peft 1.2", "_ZN3c10", "--force-reinstall peft"))


def test_a_card_on_which_every_runner_computes_wrongly_is_refused(card):
    card.verdict = verdict_of("wrong", "wrong")
    for runner in ("auto", "auto", "fast"):  # The first checks, and the others remember.
        with pytest.raises(LlmctlError) as caught:
            card.load(runner=runner)
        assert (caught.value.code, card.checks) == ("self_check", 1)
    assert not hasattr(card, "plan")


def test_what_makes_a_card_be_checked_again(card, tmp_path, monkeypatch):
    def checks(**options):
        before = card.checks
        card.load(**options)
        return card.checks - before

    card.verdict = verdict_of("passed")
    assert [checks(), checks(max_seq=99), checks(quant="nf4"), checks(dtype="fp16"), checks()] == [1, 0, 1, 1, 0]
    for change in ({"free_memory": 7 << 30}, {"driver": "590.2"}, {"name": "GTX"}):
        card.gpu = replace(card.gpu, **change)
        assert checks() == ("free_memory" not in change)
    monkeypatch.setattr("llmctl.system.libraries.version_of", lambda name: "99")
    assert [checks(), checks()] == [1, 0]
    for path in tmp_path.glob("self-checks/*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert [checks(), checks()] == [1, 0]
    assert run("cache", "clear").returncode == 0
    assert [checks(), checks()] == [1, 0]


def test_a_runner_that_is_named_is_not_checked_but_hears_of_an_earlier_fault(card):
    assert [card.load(runner="fast"), card.load(runner="transformers"), card.checks] == ["fast", "transformers", 0]
    card.verdict = verdict_of("failed", "passed")
    card.load()
    assert card.load(runner="fast") == "fast" and "self_check" in codes(card.plan, "warning")


def test_auto_loads_a_model_that_only_transformers_has_room_for(card):
    card.verdict, card.fits = verdict_of("passed"), False
    assert card.load() == "transformers" and "transformers" in card.listener.said[-1]
    with pytest.raises(LlmctlError) as caught:
        card.load(runner="fast")
    assert caught.value.code == "out_of_memory"
