"""The templates and system prompts that an adapter may have been trained with, for the probe to try."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from llmctl.adapters import find, trainer_configs
from llmctl.bases import names
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.request import BASE
from llmctl.core.training import TrainedTemplate, TrainingRecord
from llmctl.data.training import examples_of, system_prompts
from llmctl.files.folders import shown
from llmctl.plan import Plan
from llmctl.planning import prompt_facts
from llmctl.prompts import formats, sample
from llmctl.prompts.spec import PromptSpec

_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Suspects:
    likely: list[str] = field(default_factory=list)  # Templates that something speaks for.
    others: list[str] = field(default_factory=list)
    systems: dict[str, str] = field(default_factory=dict)  # Each text, with where it was found.


def suspects_of(plan: Plan, name: str | None = None) -> Suspects:
    """Returns the templates and system prompts that are worth trying on one of the plan's models, or its default."""
    name = name or plan.default_name
    record, spec = plan.models[name].record, plan.models[name].prompt
    nearby = _nearby_records(plan, name)
    named = [_template_of(other) for other in nearby]
    likely = list(dict.fromkeys(filter(None, [prompt_facts.likely_template(record, plan.base), *named])))
    found = [pair for each in (record, *nearby) for pair in _systems_in(each)]
    found += [
        (default_system(replace(spec, template=formats.FORMATS[n].template)), f"{n}'s default") for n in likely[:1]
    ]
    found += [
        (default_system(plan.models[BASE].prompt), "the base's default"),
        (default_system(spec), "the template's default"),
    ]
    systems: dict[str, str] = {}
    for text, source in found:
        if text and len(systems) < limits.PROBE_SYSTEMS:
            systems.setdefault(text, source)
    return Suspects(likely, formats.candidates(record.trainer_name), systems)


def prompt_candidates(plan: Plan, name: str, *, with_systems: bool) -> list[tuple[TrainedTemplate, str | None]]:
    """Returns pairs of a template, as a record has it, and a system prompt. The planned pair is first.

    The others each differ from it in one part that is only a guess, or that a flag overrules.
    """
    record = plan.models[name].record
    setup = plan.models[name].setup
    suspects = suspects_of(plan, name)
    flagged = prompt_facts.with_flags(plan, name)
    template = record.template_settings
    system = record.system.value if record.system else None
    pairs = [
        (template, system),
        (flagged.template.value if flagged.template else template, plan.models[name].prompt.system),
    ]
    if setup.system.is_guess and with_systems:
        pairs += [(template, other) for other in [None, *suspects.systems]][:3]
    if setup.template.is_guess:
        names = [*suspects.likely, "completion", "alpaca", *suspects.others]
        pairs += [({}, system), *((prompt_facts.with_template(record, {"template": other}), system) for other in names)]
    return pairs


def _nearby_records(plan: Plan, name: str) -> list[TrainingRecord]:
    """Of configs for this base, whatever their output folder: a run is often moved or renamed."""
    path = next((adapter.path for adapter in plan.adapters if adapter.name == name), None)
    if not path:
        return []
    base = plan.base.recorded or plan.base.resolved or ""
    run = find.run_of(path).name
    records = []
    for config in sorted(
        trainer_configs.configs_near(path), key=lambda config: run not in str(config.get("output_dir"))
    ):
        with suppress(LlmctlError):
            record = trainer_configs.read_config(config)
            records += [record] if not record.base or names.same_model(record.base.value, base) else []
    return records[: limits.PROBE_SYSTEMS]


def _template_of(record: TrainingRecord) -> str | None:
    name = record.template.value.get("template") if record.template else None
    return formats.find(name, record.trainer_name) if name else None


def _systems_in(record: TrainingRecord) -> list[tuple[str | None, str]]:
    found = [(record.system.value, record.system.source)] if record.system else []
    for rows in record.row_files:
        with suppress(LlmctlError):
            commonest = system_prompts(list(examples_of(rows, limits.SYSTEM_ROWS))).most_common(2)
            found += [(text, shown(rows.path)) for text, _ in commonest if rows.path]
    return found


def default_system(spec: PromptSpec) -> str | None:
    """What a template writes in the place of a system prompt when it is given none."""
    bare, marked = (sample(replace(spec, system=system, strip_system=False)) or "" for system in (None, _MARK))
    before, mark, after = marked.partition(_MARK)
    is_there = mark and bare.startswith(before) and bare.endswith(after)
    return bare[len(before) : len(bare) - len(after)] or None if is_there else None
