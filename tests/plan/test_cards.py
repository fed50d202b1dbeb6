"""Planning for the cards, driver and torch that are really there."""

from pathlib import Path

import pytest

from llmctl.settings.begun import Begun
from llmctl.system import hardware, libraries
from llmctl.system.hardware import Gpu
from support.folders import codes, copy_base, only_error, plan_for
from support.gpu import QWEN_3B

GIB = 1 << 30
INDEX = "--index-url https://download.pytorch.org/whl/"


def card(free=8, total=8, capability=(8, 9), cuda=(13, 0)):
    return "RTX", int(total * GIB), int(free * GIB), capability, "555.1", cuda


@pytest.fixture
def plan(tiny_base, tmp_path, monkeypatch):
    base = copy_base(tiny_base, tmp_path / "3b", **QWEN_3B, head_dim=128)

    def plan(*cards, torch="2.13.0+cu130", cuda="13.0", **options):
        monkeypatch.setattr(hardware, "gpus", lambda: [Gpu(n, *facts) for n, facts in enumerate(cards)])
        monkeypatch.setattr(hardware, "torch_build", lambda: "cuda" if cuda else "cpu")
        monkeypatch.setattr(libraries, "torch_version", lambda: {"__version__": torch, "cuda": cuda})
        return plan_for(model=Path(base), **options)

    return plan


def test_the_precision_goes_by_free_memory(plan):
    idle, busy, full = (plan(card(free)) for free in (8, 4, 3))
    assert [each.precision.quant for each in (idle, busy, full)] == ["none", "nf4", "nf4"]
    assert not codes(busy, "warning") and codes(full, "warning") == ["too_large"]
    assert full.problems[0].fix == "Close the programs that use the card, or use a smaller base or another device."
    assert plan(card(3), quant="none").problems[0].fix == "Close the programs that use the card, or use --quant nf4."


@pytest.mark.parametrize(("free", "earlier", "quant"), [(8, "nf4", "nf4"), (4, "none", "none"), (4, None, "none")])
def test_a_batch_goes_on_at_the_precision_that_it_began_with(plan, free, earlier, quant):
    first = plan(card(4 if quant == "nf4" else 8))
    assert plan(card(free), intent={"begun": Begun(quant=earlier)}).precision == first.precision
    assert first.precision.quant == quant != plan(card(free)).precision.quant


@pytest.mark.parametrize(
    ("facts", "torch", "code", "fix"),
    [
        ({}, ("2.13.0+cpu", None), "cpu_only_torch", f"Run: pip install torch==2.13.0+cu130 {INDEX}cu130"),
        ({"cuda": (12, 4)}, ("2.14.1", None), "cpu_only_torch", f"Run: pip install torch==2.14.1+cu126 {INDEX}cu126"),
        ({"capability": (6, 1)}, (), "card_unsupported", f"Run: pip install torch==2.13.0+cu126 {INDEX}cu126"),
        ({"cuda": (12, 2)}, (), "driver_too_old", f"Run: pip install torch==2.13.0+cu126 {INDEX}cu126"),
        ({"cuda": (11, 8)}, (), "driver_too_old", "Update the NVIDIA driver to 580 or later."),
        (
            {"capability": (12, 0), "cuda": (12, 8)},
            ("2.13.0+cu126", "12.6"),
            "card_unsupported",
            f"Update the NVIDIA driver to 580 or later, then run: pip install torch==2.13.0+cu130 {INDEX}cu130",
        ),
        ({"capability": (3, 5)}, (), "card_unsupported", "No current torch supports it: use --device cpu."),
    ],
)
def test_a_torch_that_does_not_suit_gets_the_command_that_mends_it(plan, facts, torch, code, fix):
    build = dict(zip(("torch", "cuda"), torch, strict=False))
    fallen = plan(card(**facts), **build, quant="nf4")
    assert fallen.device == "cpu" and [(problem.code, problem.fix) for problem in fallen.problems] == [(code, fix)]
    assert only_error(plan(card(**facts), **build, quant="nf4", device="cuda")).fix == fix


def test_the_table_of_kernels_is_torchs_own(plan):
    from torch import cuda

    if not hasattr(cuda, "PYTORCH_RELEASES_CODE_CC"):
        pytest.skip("this torch does not list its builds")
    for version, by_host in cuda.PYTORCH_RELEASES_CODE_CC.items():
        for cc in (37, 52, 61, 70, 75, 80, 86, 89, 90, 100, 120):
            planned = plan(card(capability=divmod(cc, 10)), torch=f"2.13.0+cu{version}", cuda=version)
            assert bool(planned.cards) == any(cuda._code_compatible_with_device(cc, own) for own in by_host["x86_64"])


def test_a_build_from_elsewhere_is_trusted_with_an_old_card(plan):
    assert plan(card(capability=(6, 1)), torch="2.13.0", cuda="12.9").device == "cuda:0"


def test_a_model_is_spread_over_no_more_cards_than_it_needs(plan):
    old, small = card(4, 4, capability=(6, 1)), card(2, 2, capability=(7, 5))
    spread = plan(old, card(6), small, card(5), quant="none")
    assert (spread.device, [each.index for each in spread.cards], spread.precision.dtype) == ("cuda", [1, 3], "bf16")
    assert not codes(spread, "warning")
    assert plan(card(0.5), card(3), quant="none").device == "cuda:1"
