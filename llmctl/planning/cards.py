"""Which NVIDIA cards the installed torch can use, what to install if none, and which of them a model gets."""

import re
from collections.abc import Sequence

from llmctl.core import limits
from llmctl.core.errors import Problem
from llmctl.system import hardware, libraries
from llmctl.system.hardware import Gpu

_INDEX = "https://download.pytorch.org/whl/"
_BUILDS = ((13, 0), (12, 6))  # The CUDA versions that PyTorch publishes for both Linux and Windows, newest first.
# Compute capabilities.
_MAXWELL = (5, 0)
_TURING = (7, 5)
_BLACKWELL = (10, 0)
_DRIVERS = {12: 528, 13: 580}  # The first driver that runs each major version of CUDA, on Linux and Windows alike.


def misfit(card: Gpu) -> Problem | None:
    """Returns why the installed torch cannot use a card, or None if it can."""

    def problem(code: str, cause: str) -> Problem:
        return Problem("warning", code, f"The {card.name} cannot be used, because {cause}.", _fix(card))

    if hardware.torch_build() != "cuda":
        return problem("cpu_only_torch", "this torch was built without CUDA")
    version = libraries.torch_version()
    if not version.get("cuda"):
        return None
    major, minor = map(int, version["cuda"].split(".")[:2])
    is_official = "+cu" in version["__version__"]  # Others' builds have kernels for whichever cards they chose.
    if is_official and not _has_kernels((major, minor), card):
        return problem("card_unsupported", f"torch for CUDA {major}.{minor} has no kernels for it")
    if not _driver_runs(major, card):
        return problem("driver_too_old", f"its driver, {card.driver}, is too old for torch's CUDA {major}.{minor}")
    return None


def _has_kernels(cuda: tuple[int, int], card: Gpu) -> bool:
    """Returns whether PyTorch's own build for a version of CUDA has kernels for a card."""
    return card.capability >= _TURING if cuda >= (12, 8) else _MAXWELL <= card.capability < _BLACKWELL


def _driver_runs(major: int, card: Gpu) -> bool:
    """Returns whether a card's driver runs a major version of CUDA. An unknown driver is trusted."""
    return not card.driver_cuda or card.driver_cuda[0] >= major


def _fix(card: Gpu) -> str:
    """Returns what to install so that torch can use a card: the newest build that suits it and its driver."""
    builds = [cuda for cuda in _BUILDS if _has_kernels(cuda, card)]
    if not builds:
        return "No current torch supports it: use --device cpu."
    major, minor = next((cuda for cuda in builds if _driver_runs(cuda[0], card)), builds[0])
    tag = f"cu{major}{minor}"
    installed = libraries.torch_version()["__version__"]
    release = re.match(r"[\d.]*\d|", installed)[0]  # type: ignore[index]
    install = f"pip install torch=={release}+{tag} --index-url {_INDEX}{tag}"
    if _driver_runs(major, card):
        return f"Run: {install}"
    update = f"Update the NVIDIA driver to {_DRIVERS[major]} or later"
    return f"{update}." if installed.endswith(tag) else f"{update}, then run: {install}"


def room(cards: Sequence[Gpu], *, if_idle: bool = False) -> int:
    """Returns the bytes that a model may take on these cards: now, or if no other program used them."""
    for_cuda = limits.GPU_DRIVER_BYTES + limits.GPU_SPARE_BYTES
    return sum(max(0, (card.total_memory if if_idle else card.free_memory) - for_cuda) for card in cards)


def candidate_groups(cards: Sequence[Gpu]) -> list[list[Gpu]]:
    """Returns the groups of cards to try a model on: the freest card, the two freest, and so on.

    Smaller groups come first, since spreading is slower. A card with no room joins no others.
    """
    ranked = sorted(cards, key=lambda card: -card.free_memory)
    return [ranked[: n + 1] for n, card in enumerate(ranked) if n == 0 or room([card])]
