"""What a self-check found, which backend follows from that, and the cache of it. It imports no torch."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llmctl import __version__
from llmctl.core.digest import digest
from llmctl.planning.selfcheck.spec import CheckSpec
from llmctl.settings import cache_folder
from llmctl.system import libraries
from llmctl.system.hardware import Gpu

FORMAT = 5  # Raise it when the check or the fast path changes. Cards are then checked again.

Backend = Literal["fast", "transformers"]
BACKENDS: tuple[Backend, ...] = ("fast", "transformers")  # The best first.


@dataclass(frozen=True)
class BackendResult:
    """How one backend did in a self-check."""

    # "wrong": it ran, and its numbers are not the reference's. "failed": it raised, crashed or hung.
    # "unchecked": the backend is not to blame, as when the card was full or the check could not start.
    status: Literal["passed", "wrong", "failed", "unchecked"]
    fault: str | None = None  # Completes "the fast runner …", as "crashed" does. None if it passed.
    fix: str | None = None  # For a fault whose remedy is known.
    error: float | None = None  # The worst row's distance from the reference, as a share of that row's norm.
    graph_fault: str | None = None  # Why the fast runner went on without CUDA graphs, if it did.


@dataclass(frozen=True)
class CardVerdict:
    """The results of a self-check on one card."""

    results: dict[Backend, BackendResult]  # The best first. The check ends at the first backend that passes.

    @property
    def backend(self) -> Backend:
        """The backend to run on: one that passed, else the best that was not checked, else transformers."""
        for status in ("passed", "unchecked"):
            for backend, result in self.results.items():
                if result.status == status:
                    return backend
        return "transformers"

    @property
    def result(self) -> BackendResult:
        """The result of the backend to run on."""
        return self.results[self.backend]

    @property
    def reason(self) -> str:
        """Why that backend is chosen, as a clause with no full stop."""
        faults = [f"the {backend} runner {result.fault}" for backend, result in self.results.items() if result.fault]
        findings = "; ".join(faults) or "it gave the reference's numbers"
        return f"in this card's self-check, {findings}"


def recall(card: Gpu, spec: CheckSpec) -> CardVerdict | None:
    """Returns the verdict of an earlier check, or None if none was saved or its file is damaged."""
    import msgspec  # Every start imports this module, but only one on a card needs msgspec.

    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_path(card, spec).read_bytes(), type=CardVerdict)
    return None


def remember(card: Gpu, spec: CheckSpec, verdict: CardVerdict) -> None:
    """Saves a verdict, unless a backend went unchecked and so deserves another try."""
    import msgspec

    if any(result.status == "unchecked" for result in verdict.results.values()):
        return
    with suppress(OSError):  # A cache that cannot be written only costs time.
        _folder().mkdir(parents=True, exist_ok=True)
        _path(card, spec).write_bytes(msgspec.json.encode(verdict))


def forget_all() -> None:
    for path in _folder().glob("*.json"):
        path.unlink(missing_ok=True)


def _path(card: Gpu, spec: CheckSpec) -> Path:
    """Returns a verdict's file, whose name is a digest of all that could change the verdict."""
    versions = [__version__, *map(libraries.version_of, ("torch", "bitsandbytes", "transformers"))]
    facts = [FORMAT, card.name, card.driver, versions, libraries.torch_version().get("cuda"), spec.config]
    return _folder() / f"{digest(facts, spec.precision)}.json"


def _folder() -> Path:
    return cache_folder() / "self-checks"
