"""Lists the templates and system prompts that an adapter may have been trained with, for the probe to try."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from llmctl.adapters import find, trainer_configs
from llmctl.bases import names
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.request import BASE
from llmctl.core.training import RAW_TEMPLATE, TrainedTemplate, TrainingRecord
from llmctl.data.training import examples_of, system_prompts
from llmctl.files.folders import shown
from llmctl.plan import Plan
from llmctl.planning import prompt_facts
from llmctl.prompts import formats, sample
from llmctl.prompts.spec import PromptSpec

_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class ProbeCandidates:
    """The built-in templates, by name, and the system prompts that the probe tries on an adapter."""

    likely: list[str] = field(default_factory=list)  # Templates that the trainer's habits or a nearby config suggest.
    others: list[str] = field(default_factory=list)  # Every template that is worth a try for this trainer.
    systems: dict[str, str] = field(default_factory=dict)  # Each system prompt, with where it was found.


def probe_candidates(plan: Plan, name: str | None = None) -> ProbeCandidates:
    """Returns the templates and system prompts that are worth trying on one of the plan's models, or its default."""
    name = name or plan.default_name
    record = plan.models[name].record
    spec = plan.models[name].prompt
    nearby_records = _nearby_records(plan, name)

    suggested = [prompt_facts.likely_template(record, plan.base), *map(_built_in_template, nearby_records)]
    likely = list(dict.fromkeys(filter(None, suggested)))

    systems_and_sources = []
    for each in (record, *nearby_records):
        systems_and_sources += _system_prompts_in(each)
    if likely:
        likeliest_spec = replace(spec, template=formats.FORMATS[likely[0]].template)
        systems_and_sources.append((default_system(likeliest_spec), f"{likely[0]}'s default"))
    systems_and_sources.append((default_system(plan.models[BASE].prompt), "the base's default"))
    systems_and_sources.append((default_system(spec), "the template's default"))

    systems: dict[str, str] = {}
    for text, source in systems_and_sources:
        if text and len(systems) < limits.PROBE_SYSTEMS:
            systems.setdefault(text, source)
    return ProbeCandidates(likely, formats.candidates(record.trainer_name), systems)


def prompt_candidates(plan: Plan, name: str, *, with_systems: bool) -> list[tuple[TrainedTemplate, str | None]]:
    """Returns the pairs of a template and a system prompt to try against a run's logged validation loss.

    First come the record's pair and the one that the options ask for. Each later pair changes one part of the record's
    that is only a guess. Other system prompts are tried only `with_systems`.
    """
    model = plan.models[name]
    record = model.record
    candidates = probe_candidates(plan, name)
    template = record.template_settings
    system = record.system.value if record.system else None
    template_by_options = prompt_facts.with_flags(plan, name).template_settings

    pairs = [(template, system), (template_by_options, model.prompt.system)]
    if model.setup.system.is_guess and with_systems:
        other_systems = [None, *candidates.systems]
        pairs += [(template, other) for other in other_systems[:3]]
    if model.setup.template.is_guess:
        pairs.append(({}, system))  # The tokenizer's own template.
        for other in [*candidates.likely, RAW_TEMPLATE, "alpaca", *candidates.others]:
            pairs.append((prompt_facts.with_template(record, {"template": other}), system))
    return pairs


def _nearby_records(plan: Plan, name: str) -> list[TrainingRecord]:
    """Returns a record for each trainer's config near an adapter, but for those that train on another base.

    Configs whose output folder has the run's name come first. The others count too, since runs are often renamed.
    """
    adapter = plan.models[name].adapter
    if not adapter:
        return []
    base_name = plan.base.recorded or plan.base.resolved or ""
    run_name = find.run_of(adapter.path).name
    configs = trainer_configs.configs_near(adapter.path)
    records = []
    for config in sorted(configs, key=lambda config: run_name not in str(config.get("output_dir"))):
        with suppress(LlmctlError):
            record = trainer_configs.read_config(config)
            if not record.base or names.same_model(record.base.value, base_name):
                records.append(record)
    return records[: limits.PROBE_SYSTEMS]


def _built_in_template(record: TrainingRecord) -> str | None:
    """Returns llmctl's name for the template that a record names, or None if it names none that is built in."""
    name = record.template_settings.get("template")
    return formats.find(name, record.trainer_name) if name else None


def _system_prompts_in(record: TrainingRecord) -> list[tuple[str | None, str]]:
    """Returns a record's system prompt and the two commonest in each file of its rows, each with its source."""
    found = [(record.system.value, record.system.source)] if record.system else []
    for rows in record.row_files:
        with suppress(LlmctlError):
            commonest = system_prompts(list(examples_of(rows, limits.SYSTEM_ROWS))).most_common(2)
            found += [(text, shown(rows.path)) for text, _ in commonest if rows.path]
    return found


def default_system(spec: PromptSpec) -> str | None:
    """Returns the system prompt that a template writes when it is given none, or None if it writes none.

    A chat is rendered with no system prompt and with a placeholder. The default is what takes the placeholder's place.
    """
    without_system = sample(replace(spec, system=None, strip_system=False)) or ""
    with_placeholder = sample(replace(spec, system=_PLACEHOLDER, strip_system=False)) or ""
    before, placeholder, after = with_placeholder.partition(_PLACEHOLDER)
    if not placeholder or not without_system.startswith(before) or not without_system.endswith(after):
        return None
    return without_system[len(before) : len(without_system) - len(after)] or None
