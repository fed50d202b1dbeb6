"""The collector that each step of planning writes its reasons and problems to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from llmctl.core.errors import Problem, has_errors

_SEVERITIES = ("error", "warning", "note")


@dataclass
class Findings:
    """Collects the reasons and problems of a plan while it is made. Reasons are only ever shown to the user."""

    reasons: dict[str, str] = field(default_factory=dict)  # By topic, such as "base" or "template".
    problems: list[Problem] = field(default_factory=list)
    problems_by_adapter: dict[str, list[Problem]] = field(default_factory=dict)

    def explain(self, topic: str, reason: str) -> None:
        """Notes why a decision was made. A topic keeps its first reason, since the default model is planned first."""
        self.reasons.setdefault(topic, reason)

    def add(self, *problems: Problem) -> None:
        """Appends problems to those found so far."""
        self.problems.extend(problems)

    @contextmanager
    def about_adapter(self, name: str) -> Iterator[None]:
        """Files the problems that are added inside the `with` block under this adapter's name, as well."""
        count_before = len(self.problems)
        yield
        self.problems_by_adapter.setdefault(name, []).extend(self.problems[count_before:])

    @property
    def has_errors(self) -> bool:
        """Whether any problem so far is an error, which will stop the load."""
        return has_errors(self.problems)

    def distinct_problems(self) -> tuple[Problem, ...]:
        """Returns each problem once, in the order in which they were found."""
        return tuple(dict.fromkeys(self.problems))

    def problems_by_severity(self) -> tuple[Problem, ...]:
        """Returns each problem once: the errors, then the warnings, then the notes."""
        return tuple(sorted(self.distinct_problems(), key=lambda problem: _SEVERITIES.index(problem.severity)))
