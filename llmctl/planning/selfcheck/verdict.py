"""What a self-check found, which rung that makes the best, and remembering it. It imports no torch."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from llmctl import __version__
from llmctl.core.digest import digest
from llmctl.planning.selfcheck.trial import Trial
from llmctl.settings import cache_folder
from llmctl.system import libraries
from llmctl.system.hardware import Gpu

FORMAT = 2  # Raise it when the check or the fast path changes. Cards are then checked again.
GRAPHS, PLAIN, TRANSFORMERS = "graphs", "plain", "transformers"
RUNGS = {
    GRAPHS: "the fast runner with CUDA graphs",
    PLAIN: "the fast runner without graphs",
    TRANSFORMERS: "the transformers runner",
}
_CLEARLY_QUICKER = 1.25  # Timings of so few layers are rough.


@dataclass(frozen=True)
class Result:
    """Of one rung."""

    fault: str | None = None  # As in "crashed".
    error: float | None = None  # The worst row's distance from the reference, as a share of that row's norm.
    step_ms: float | None = None  # Of one answer.
    may_pass: bool = False  # The fault may lie with the moment, as when the card was full.
    is_wrong: bool = False  # It ran, and computed something else than the reference.


@dataclass(frozen=True)
class Verdict:
    results: dict[str, Result]  # By rung, best first.

    @property
    def rung(self) -> str:
        """The highest that passed, unless a lower one is clearly quicker. With none, the last is all that is left."""
        passed = {rung: result.step_ms or 0 for rung, result in self.results.items() if not result.fault}
        return next(
            (rung for rung, ms in passed.items() if ms <= _CLEARLY_QUICKER * min(passed.values())), TRANSFORMERS
        )

    @property
    def is_wrong(self) -> bool:
        """Whether every rung failed, and the last one would answer with wrong numbers rather than stop."""
        return self.results[self.rung].is_wrong

    @property
    def reason(self) -> str:
        chosen, above = self.results[self.rung], list(RUNGS)[: list(RUNGS).index(self.rung)]
        losers: dict[str, list[str]] = {}
        for rung in above + [self.rung] * bool(chosen.fault):
            losers.setdefault(self.results[rung].fault or "was slower", []).append(RUNGS[rung])
        clauses = [f"{' and '.join(rungs)} {fault}" for fault, rungs in losers.items()]
        if not clauses:
            baseline = self.results[TRANSFORMERS].step_ms
            times = (
                f", at {baseline / chosen.step_ms:.1f} times transformers' speed" if baseline and chosen.step_ms else ""
            )
            clauses = [f"it gave the reference's numbers{times}"]
        return f"in this card's self-check, {'; '.join(clauses)}"


def recall(card: Gpu, trial: Trial) -> Verdict | None:
    with suppress(OSError, ValueError, TypeError, KeyError):  # One that is absent or damaged is made again.
        saved = json.loads(_path(card, trial).read_bytes())
        return Verdict({rung: Result(**saved[rung]) for rung in RUNGS})
    return None


def remember(card: Gpu, trial: Trial, verdict: Verdict) -> None:
    if any(result.may_pass for result in verdict.results.values()):
        return
    with suppress(OSError):  # A cache that cannot be written only costs time.
        _folder().mkdir(parents=True, exist_ok=True)
        _path(card, trial).write_text(json.dumps(asdict(verdict)["results"]), encoding="utf-8")


def forget_all() -> None:
    for path in _folder().glob("*.json"):
        path.unlink(missing_ok=True)


def _path(card: Gpu, trial: Trial) -> Path:
    versions = [__version__, *map(libraries.version_of, ("torch", "bitsandbytes", "transformers"))]
    facts = [FORMAT, card.name, card.driver, versions, libraries.torch_version().get("cuda"), trial.config]
    return _folder() / f"{digest(facts, trial.precision)}.json"


def _folder() -> Path:
    return cache_folder() / "self-checks"
