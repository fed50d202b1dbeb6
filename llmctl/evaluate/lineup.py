"""Who is compared, and in which loads. It is worked out on the machine that has the models."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from llmctl import limits
from llmctl.data.examples import Example
from llmctl.errors import LlmctlError
from llmctl.fingerprint import digest
from llmctl.plan import Plan
from llmctl.reporter import Reporter
from llmctl.settings import Settings

FINAL = "final"


@dataclass(frozen=True)
class Lineup:
    """Plain values, since it travels over SSH."""

    order: list[str] = field(default_factory=list)  # The adapters' names, as given.
    loads: list[dict[str, Any]] = field(default_factory=lambda: [{}])  # What each changes in the settings.
    twins: dict[str, str] = field(default_factory=dict)  # The checkpoint that `final` equals.
    trained_on: list[int] | None = None  # Which of the prompts are training rows; None if those are not known.
    system: str | None = None  # The first adapter's.

    def settings(self, given: Settings) -> list[Settings]:
        """For each load. The first one can answer as the base."""
        return [replace(given, **load, origin=None, given=None) if load else given for load in self.loads]


def line_up(settings: Settings, prompts: Sequence[str], reporter: Reporter) -> Lineup:
    """`prompts` are from `prompt_key`. All are planned together first, so that a fault shows before any work."""
    from llmctl import planning

    plan = planning.fetch(planning.plan(settings, reporter), reporter, weights=False)
    if any(problem.severity == "error" and problem.code != "runs_alone" for problem in plan.problems):
        return Lineup()  # The load says which model was chosen, and then why it fails.
    final = next((adapter.digest for adapter in plan.adapters if adapter.name == FINAL), None)
    same = [adapter.name for adapter in plan.adapters if adapter.digest == final and adapter.name != FINAL]
    twins = {FINAL: same[-1]} if same else {}
    names = [each.name for each in plan.adapters]
    systems = [plan.prompts[name].system for name in names]
    if len(set(systems)) > 1:
        reporter.note(f"The adapters were trained with different system prompts. The base gets that of {names[0]}.")
    return Lineup(names, _loads(plan, twins), twins, _trained_on(plan, prompts), next(iter(systems), None))


def prompt_key(example: Example) -> str:
    """The same for a prompt in any layout, whatever its system prompt and spacing."""
    texts = [message.get("content") for message in example.request.messages or () if message.get("role") != "system"]
    return digest([str(text).split() for text in texts or [example.request.prompt]])


def _loads(plan: Plan, twins: dict[str, str]) -> list[dict[str, Any]]:
    """A few at a time; and one that rewrites the base by itself."""
    from llmctl.planning.training import Records

    adapters, most = [each for each in plan.adapters if each.name not in twins], limits.COMPARED_AT_ONCE
    sharing = [each for each in adapters if not each.rewrites_base]
    if len(sharing) == len(plan.adapters) <= most:
        return [{}]
    groups = [sharing[start : start + most] for start in range(0, len(sharing), most)] or [[]]
    groups += [[each] for each in adapters if each.rewrites_base]
    records = Records(plan.settings.trained_with, {each.name: each.path for each in plan.adapters})
    base = plan.base.checkpoint or plan.base.folder or plan.base.resolved
    return [
        {
            "adapters": tuple(f"{each.name}={each.path}" for each in group),
            "trained_with": tuple(f"{x.name}={file}" for x in group for file in records.files_of(x.name, x.path)),
            "model": plan.settings.model if group else str(base),
            "quant": plan.precision.quant,
        }
        for group in groups
    ]


def _trained_on(plan: Plan, prompts: Sequence[str]) -> list[int] | None:
    from llmctl.data.training import examples_of

    files = {rows.path: rows for record in plan.records.values() for rows in record.row_files}
    wanted, found = set(prompts), set[str]()
    for rows in list(files.values())[: limits.ROW_FILES]:
        with suppress(LlmctlError):  # The load reports rows that cannot be read.
            found |= wanted.intersection(map(prompt_key, examples_of(rows, limits.LEAK_ROWS)))
    return [index for index, key in enumerate(prompts) if key in found] if files else None
