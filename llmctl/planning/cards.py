"""Which NVIDIA cards the installed torch can use, how to mend it if none, and which of them a model gets."""

import re
from collections.abc import Sequence

from llmctl.core import limits
from llmctl.core.errors import Problem
from llmctl.system import hardware, libraries
from llmctl.system.hardware import Gpu

_INDEX = "https://download.pytorch.org/whl/"
_OLDEST, _TURING, _BLACKWELL = (5, 0), (7, 5), (10, 0)
_DRIVERS = {12: 528, 13: 580}  # The first that runs each major version of CUDA, on Linux and Windows alike.


def misfit(card: Gpu) -> Problem | None:
    """Why the installed torch cannot use a card."""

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
    return card.capability >= _TURING if cuda >= (12, 8) else _OLDEST <= card.capability < _BLACKWELL


def _driver_runs(major: int, card: Gpu) -> bool:
    return not card.driver_cuda or card.driver_cuda[0] >= major


def _fix(card: Gpu) -> str:
    """Of the two builds that PyTorch publishes for both Linux and Windows, the newer that suits card and driver."""
    builds = [cuda for cuda in ((13, 0), (12, 6)) if _has_kernels(cuda, card)]
    if not builds:
        return "No current torch supports it: use --device cpu."
    major, minor = next((cuda for cuda in builds if _driver_runs(cuda[0], card)), builds[0])
    installed, tag = libraries.torch_version()["__version__"], f"cu{major}{minor}"
    release = re.match(r"[\d.]*\d|", installed)[0]  # type: ignore[index]
    install = f"pip install torch=={release}+{tag} --index-url {_INDEX}{tag}"
    if _driver_runs(major, card):
        return f"Run: {install}"
    update = f"Update the NVIDIA driver to {_DRIVERS[major]} or later"
    return f"{update}." if installed.endswith(tag) else f"{update}, then run: {install}"


def room(cards: Sequence[Gpu], *, if_idle: bool = False) -> int:
    """The bytes that a model may take on these cards."""
    return sum(max(0, (card.total_memory if if_idle else card.free_memory) - limits.CUDA_BYTES) for card in cards)


def choose(cards: Sequence[Gpu], needed: int) -> list[Gpu]:
    """The fewest that hold the model, since spreading is slower. If all are too few, those that have any room."""
    ranked = sorted(cards, key=lambda card: -card.free_memory)
    for count in range(1, len(ranked)):
        if room(ranked[:count]) >= needed or not room([ranked[count]]):
            return ranked[:count]
    return ranked
