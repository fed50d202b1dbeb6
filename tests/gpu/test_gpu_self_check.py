"""The self-check: a real child with faults put into its arithmetic, and what a load then does."""

import json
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
from llmctl.planning.selfcheck.trial import Trial, miniature
from llmctl.planning.selfcheck.verdict import RUNGS, Result, Verdict
from llmctl.system import hardware
from llmctl.system.hardware import Gpu
from support import faulty_child
from support.cli import run
from support.families import DENSE
from support.folders import Listener, plan_for
from support.gpu import QWEN_3B, TapeRecorder
from support.ledger import LedgerRunner

SMALL = QWEN_3B | {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
TRIAL = Trial("cpu", miniature(SMALL), Precision(quant="nf4", dtype="bf16"))


def verdict_of(*faults, ms=(1, 2, 9)):
    results = [
        Result(fault, None, None) if fault else Result(None, 0.01, own) for fault, own in zip(faults, ms, strict=True)
    ]
    return Verdict(dict(zip(RUNGS, results, strict=True)))


@pytest.fixture
def in_process(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(child, "GpuRunner", partial(child.GpuRunner, recorder=TapeRecorder))
    return device


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    reference.write(TRIAL, folder := tmp_path_factory.mktemp("trial"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", DENSE)
def test_every_familys_miniature_has_all_its_operations_and_passes(family, name, in_process, tmp_path):
    config = json.loads((family(name)[0] / "config.json").read_text(encoding="utf-8"))
    if name == "phi3":  # Real ones switch their angles long after the trial's end.
        config["original_max_position_embeddings"] = config["rope_parameters"]["original_max_position_embeddings"] = (
            4096
        )
    trial = Trial(in_process, miniature(config), Precision(quant="nf4", dtype="fp32"))
    assert read_architecture(trial.config).operations == read_architecture(config).operations
    reference.write(trial, tmp_path)
    for rung in ("graphs", "transformers"):
        result = child.try_rung(rung, trial, tmp_path)
        assert result.fault is None and result.step_ms > 0


@pytest.mark.parametrize(
    ("fault", "rung", "said"),
    [
        ("nan", "graphs", "gave NaN"),
        ("nan", "transformers", "gave NaN"),
        ("wrong", "plain", "gave wrong numbers"),
        ("wrong", "transformers", "gave wrong numbers"),
        ("unmasked", "graphs", "gave wrong numbers"),
        ("unmoved", "graphs", "gave wrong numbers"),
        ("sync", "graphs", "lost them (one could not be recorded"),
        ("raise", "plain", "failed (CUBLAS_STATUS_NOT_SUPPORTED)"),
        ("full", "plain", "ran out of memory"),
    ],
)
def test_a_fault_in_the_arithmetic_is_found(written, monkeypatch, fault, rung, said):
    monkeypatch.setattr(child, "GpuRunner", partial(child.GpuRunner, recorder=TapeRecorder))
    with faulty_child.injected(fault, rung):
        result = child.try_rung(rung, TRIAL, written)
    assert result.fault.startswith(said) and result.may_pass == (fault == "full")
    assert result.is_wrong == (fault in ("nan", "wrong", "unmasked", "unmoved"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "where", "rung", "reason"),
    [
        ("none", "nowhere", "graphs", "it gave the reference's numbers"),
        ("crash", "graphs", "plain", "with CUDA graphs crashed (Error no kernel image is available)"),
        ("wrong", "graphs+plain", "transformers", "without graphs gave wrong numbers"),
        ("crash", "set-up", "transformers", "could not be checked: the set-up crashed (Error no kernel"),
    ],
)
def test_a_child_that_fails_means_the_next_rung(monkeypatch, fault, where, rung, reason):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=";" if sys.platform == "win32" else ":")
    monkeypatch.setattr(supervisor, "COMMAND", [sys.executable, "-P", "-m", "support.faulty_child", fault, where])
    verdict = supervisor.check(TRIAL)
    assert verdict.rung == rung and reason in verdict.reason
    assert [name for name, result in verdict.results.items() if result.fault] == (
        list(RUNGS) if where == "set-up" else [name for name in RUNGS if name in where]
    )


def test_a_child_that_hangs_is_ended(monkeypatch, tmp_path):
    script = "import sys, time\nprint('{}', flush=True)\nfor rung in sys.argv[2:]:\n"
    script += "    time.sleep(600 * (rung == 'graphs'))\n    print('chatter\\n{\"step_ms\": 1}', flush=True)"
    monkeypatch.setattr(supervisor, "COMMAND", [sys.executable, "-c", script])
    monkeypatch.setattr(limits, "SELF_CHECK_SECONDS", 3)
    verdict = supervisor.check(TRIAL)
    assert verdict.rung == "plain" and "graphs did not end in 3 s" in verdict.reason


@pytest.mark.slow
def test_the_real_child_passes(device):
    verdict = supervisor.check(replace(TRIAL, device=device, precision=Precision(quant="nf4", dtype="fp16")))
    assert [result.fault for result in verdict.results.values()] == [None] * 3


def test_a_lower_rung_wins_only_if_it_is_clearly_quicker():
    assert [verdict_of(None, None, None, ms=ms).rung for ms in ((10, 9, 11), (10, 7, 7), (10, 10, 5))] == list(RUNGS)
    assert verdict_of(None, None, None, ms=(10, 7, 7)).reason.endswith("with CUDA graphs was slower")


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
        return "transformers" if self.plan.runner == "transformers" else "graphs" if self.plan.graphs else "plain"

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
    ("faults", "rung", "said"),
    [
        (
            (None, None, None),
            "graphs",
            "with CUDA graphs: in this card's self-check, it gave the reference's numbers, at 9.0",
        ),
        (
            ("crashed", None, None),
            "plain",
            "without graphs: in this card's self-check, the fast runner with CUDA graphs cr",
        ),
        (("gave NaN", "gave NaN", None), "transformers", "graphs and the fast runner without graphs gave NaN."),
        (
            ("crashed",) * 3,
            "transformers",
            "the transformers runner crashed. If it fails or answers badly, use --device cpu",
        ),
    ],
)
def test_auto_takes_the_best_rung_says_why_and_remembers(card, faults, rung, said):
    card.verdict = verdict_of(*faults)
    assert "the first load checks it" in plan_for(card.adapter).reasons["runner"]
    for _ in range(2):
        assert card.load() == rung and card.checks == 1
        assert sum(said in line for line in card.listener.said) == 1
    assert plan_for(card.adapter).runner == card.plan.runner


def test_a_card_on_which_every_runner_computes_wrongly_is_refused(card):
    wrong = Result("gave wrong numbers", 0.9, is_wrong=True)
    card.verdict = Verdict(dict(zip(RUNGS, [Result("crashed"), wrong, wrong], strict=True)))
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

    card.verdict = verdict_of(None, None, None)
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
    card.verdict = Verdict(dict.fromkeys(RUNGS, Result("ran out of memory", may_pass=True)))
    assert [checks(), checks()] == [1, 1]


def test_a_runner_that_is_named_is_not_checked_but_hears_of_an_earlier_fault(card):
    assert [card.load(runner="fast"), card.load(runner="transformers"), card.checks] == ["graphs", "transformers", 0]
    card.verdict = verdict_of("crashed", "crashed", None)
    card.load()
    assert card.load(runner="fast") == "plain" and "without graphs crashed" in card.listener.said[-1]


def test_auto_loads_a_model_that_only_transformers_has_room_for(card):
    card.verdict, card.fits = verdict_of(None, None, None), False
    assert card.load() == "transformers" and "Trying the transformers runner" in card.listener.said[-1]
    with pytest.raises(LlmctlError, match="does not fit"):
        card.load(runner="fast")
