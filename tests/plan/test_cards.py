"""Planning for the cards, driver and torch that are really there."""

import json
from pathlib import Path

import pytest

from llmctl import loader
from llmctl.bases.base import Base
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.precision import Precision
from llmctl.models.shape import text_config
from llmctl.planning.inspection import describe
from llmctl.planning.placement import place
from llmctl.settings import Settings
from llmctl.settings.begun import Begun
from llmctl.settings.intent import with_intent
from llmctl.system import hardware, libraries
from llmctl.system.hardware import Gpu
from support.cli import invoke
from support.folders import codes, copy_base, only_error, plan_for
from support.gpu import QWEN_3B
from support.published import CONFIGS

GIB = 1 << 30
INDEX = "--index-url https://download.pytorch.org/whl/"


def card(free=8, total=8, capability=(8, 9), cuda=(13, 0)):
    return "RTX", int(total * GIB), int(free * GIB), capability, "555.1", cuda


def install(monkeypatch, cards, torch="2.13.0+cu130", cuda="13.0"):
    """Gives the machine these cards and this build of torch."""
    monkeypatch.setattr(hardware, "gpus", lambda: [Gpu(n, *facts) for n, facts in enumerate(cards)])
    monkeypatch.setattr(hardware, "torch_build", lambda: "cuda" if cuda else "cpu")
    monkeypatch.setattr(libraries, "torch_version", lambda: {"__version__": torch, "cuda": cuda})


def place_config(config, **options):
    return place(with_intent(Settings(**options)), Base(config=config), [], Precision(quant="nf4"))


@pytest.fixture
def plan(tiny_base, tmp_path, monkeypatch):
    base = copy_base(tiny_base, tmp_path / "3b", **QWEN_3B, head_dim=128)

    def plan(*cards, torch="2.13.0+cu130", cuda="13.0", **options):
        install(monkeypatch, cards, torch, cuda)
        return plan_for(model=Path(base), **options)

    return plan


def test_the_precision_goes_by_free_memory(plan):
    idle, busy, full = (plan(card(free)) for free in (8, 4, 2.5))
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


TURING = card(15, 16, capability=(7, 5))


@pytest.mark.parametrize(
    ("name", "facts", "dtype"),
    [
        ("gemma-3-4b", TURING, "fp32"),
        ("gemma-3-4b", card(), "bf16"),
        ("Qwen3.5-4B", TURING, "fp16"),
        ("Qwen2.5-3B", TURING, "fp16"),
    ],
)
def test_the_dtype_goes_by_the_card_and_the_family(monkeypatch, name, facts, dtype):
    install(monkeypatch, [facts])
    for config in (CONFIGS[name], text_config(CONFIGS[name])):
        for runner in ("auto", "transformers"):
            placement = place_config(config, runner=runner)
            assert (placement.precision.dtype, placement.fits) == (dtype, True)


@pytest.mark.parametrize(("name", "dtype"), [("gemma-3-4b", "bf16"), ("Qwen2.5-3B", "fp16")])
def test_the_dtype_on_a_mac_goes_by_the_family(monkeypatch, name, dtype):
    install(monkeypatch, [])
    monkeypatch.setattr(hardware, "has_mps", lambda: True)
    for options in ({"device": "mps"}, {"runner": "transformers"}):
        placement = place_config(CONFIGS[name], **options)
        assert (placement.device, placement.precision.dtype) == ("mps", dtype)


def test_gemma_is_not_sent_to_fp16_when_bf16_is_refused(monkeypatch):
    install(monkeypatch, [TURING])
    (problem,) = place_config(CONFIGS["gemma-3-4b"], dtype="bf16").problems
    assert problem.code == "no_bf16" and "fp32" in problem.fix


def test_a_context_that_is_asked_for_must_fit_too(monkeypatch):
    install(monkeypatch, [card(7.2)])
    assert [place_config(CONFIGS["Qwen3-8B"], max_seq=n).fits for n in (None, 8192, 32768)] == [True, True, False]


def test_inspect_adapter_shows_the_memory_that_the_plan_went_by(plan):
    needed = describe(plan(card()))["memory"]["bf16"]
    beside_cuda = needed + limits.GPU_DRIVER_BYTES + limits.GPU_SPARE_BYTES
    assert [plan(card((beside_cuda + more) / GIB)).precision.quant for more in (0, -1)] == ["none", "nf4"]


@pytest.mark.parametrize(("command", "one_user"), [(["chat"], True), (["generate", "Hi"], False)])
def test_only_chat_tells_the_runner_that_it_has_one_user(tiny_base, monkeypatch, command, one_user):
    plans = []

    def stop_at_the_plan(plan, reporter):
        plans.append(plan)
        raise LlmctlError("Planned.")

    monkeypatch.setattr(loader, "load", stop_at_the_plan)
    invoke(*command, "--model", tiny_base, input="Hi\n")
    assert [plan.runner_config().one_user for plan in plans] == [one_user]


@pytest.mark.parametrize("cards", [[], [card(24, 24)]], ids=["cpu", "card"])
def test_the_memory_that_inspect_adapter_shows_includes_the_tower(seeing, tmp_path, monkeypatch, cards):
    import torch
    from transformers import AutoConfig, AutoModel

    install(monkeypatch, cards)
    base = seeing("qwen3.5")[0]
    tiny = json.loads((base / "config.json").read_bytes())["vision_config"]
    large = tiny | {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
    shown, weights = [], []
    for name, tower in {"tiny": tiny, "large": large}.items():
        folder = copy_base(base, tmp_path / name, vision_config=tower)
        shown.append(describe(plan_for(model=Path(folder)))["memory"]["bf16"])
        with torch.device("meta"):
            weights.append(AutoModel.from_config(AutoConfig.from_pretrained(folder)).visual.num_parameters())
    assert shown[1] - shown[0] == pytest.approx(2 * (weights[1] - weights[0]), rel=0.1)
