"""Fills the gaps that a training record has about the prompt, from guesses or options, and reports those left."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.trainers import axolotl, llamafactory, swift, trl, unsloth
from llmctl.bases import names
from llmctl.bases.base import Base
from llmctl.core.errors import Problem
from llmctl.core.facts import Fact
from llmctl.core.request import Sampling
from llmctl.core.training import RopeScaling, TrainedTemplate, TrainingRecord
from llmctl.files.folders import shown
from llmctl.models.shape import text_config
from llmctl.plan import Plan
from llmctl.prompts import formats
from llmctl.settings import Settings
from llmctl.settings.intent import LoadSettings

_TRAINERS_WITH_OWN_TEMPLATES = (llamafactory.NAME, swift.NAME, axolotl.NAME)
_TRAINERS_WITH_SYSTEM_IN_ROWS = (trl.NAME, unsloth.NAME)
# These settings of a TrainedTemplate stay in force when the template itself is replaced, as by --template.
_KEPT_WITH_ANOTHER_TEMPLATE = ("template_args", "tool_format", "empty_thought", "stop_tokens")


def has_own_templates(record: TrainingRecord) -> bool:
    """Returns whether the trainer has templates of its own, so that the tokenizer's may not be the trained one."""
    return record.trainer_name in _TRAINERS_WITH_OWN_TEMPLATES


def likely_template(record: TrainingRecord, base: Base) -> str | None:
    """Returns the built-in template that the record's trainer usually pairs with this base, or None.

    The base is recognised by its name, or else by its model type.
    """
    trainer = record.trainer_name
    for name in filter(None, [base.recorded, base.resolved]):
        if template := formats.likely(trainer, names.model_name(name)):
            return template
    return formats.likely(trainer, None, (base.config or {}).get("model_type"))


def with_likely_template(record: TrainingRecord, base: Base) -> TrainingRecord:
    """Returns the record with the likeliest template, as a guess, if its trainer has its own and recorded none."""
    likely = likely_template(record, base) if has_own_templates(record) and not record.template else None
    if not likely:
        return record
    guess = Fact[TrainedTemplate]({"template": likely}, "guessed", f"{record.trainer_name}'s usual one for this base")
    return replace(record, template=guess)


def check_prompt_is_known(settings: Settings, adapter: Path, record: TrainingRecord) -> list[Problem]:
    """Returns a problem that says how to supply the template or else the system prompt, if training left no record."""
    run = shown(find.run_of(adapter))
    return _check_template_is_known(settings, run, record) or _check_system_is_known(settings, run, record)


def _check_template_is_known(settings: Settings, run: str, record: TrainingRecord) -> list[Problem]:
    """Returns a problem if a trainer with its own templates did not record which it used, and no option names one."""
    template = record.template
    is_unknown = not template or (template.is_guess and not template.saved)
    if not has_own_templates(record) or not is_unknown or settings.template != "auto":
        return []
    guess = f"{template.value.get('template')} is the likeliest" if template else "the tokenizer's is a guess"
    message = f"{record.trainer_name} left no record in {run} of its template or system prompt, and {guess}."
    fix = "Give its config with --trained-with FILE, or --template NAME. `llmctl inspect-adapter --save` keeps them."
    return [Problem("note" if template else "warning", "template_unknown", message, fix)]


def _check_system_is_known(settings: Settings, run: str, record: TrainingRecord) -> list[Problem]:
    """Returns a note if training may have had a system prompt, and neither the record nor an option settles that."""
    if settings.system is not None or settings.strip_system or record.system:
        return []
    # A trainer's config would have named both. So if the template is unknown or from an option, no config was read.
    lacks_config = has_own_templates(record) and (not record.template or record.template.is_from_option)
    if not lacks_config and record.trainer_name not in _TRAINERS_WITH_SYSTEM_IN_ROWS:
        return []
    if any(problem.code in ("systems_differ", "rows_are_text") for problem in record.problems):
        return []  # The rows were read, and their own problem says why they settle nothing.
    message = f"{record.trainer_name} did not record whether {run} was trained with a system prompt."
    return [Problem("note", "system_unknown", message, "If it was, give --trained-with ROWS, or --system.")]


def with_flags(plan: Plan, name: str) -> TrainingRecord:
    """Returns an adapter's record with each fact replaced that an option, such as --quant or --system, overrules."""
    settings = plan.settings
    record = plan.models[name].record
    spec = plan.models[name].prompt
    facts: dict[str, Fact[Any]] = {}
    if settings.model and plan.base.resolved:
        facts["base"] = Fact(plan.base.resolved, "given", "--model")
    if settings.quant != "auto":
        facts["precision"] = Fact(plan.precision, "given", "--quant")
    if settings.template != "auto" and spec.template:
        is_built_in = formats.find(settings.template, record.trainer_name)
        chosen = {"template": spec.template_name} if is_built_in else {"jinja": spec.template}
        facts["template"] = Fact(with_template(record, chosen), "given", "--template")
    if settings.system is not None:
        facts["system"] = Fact(spec.system, "given", "--system")
    if settings.think is not None:
        facts["thinking"] = Fact(settings.think, "given", "--think" if settings.think else "--no-think")
    if settings.rope_scaling and plan.base.config:
        text = text_config(plan.base.config)
        rope = RopeScaling(parameters=text.get("rope_parameters") or {}, length=text.get("max_position_embeddings"))
        facts["rope"] = Fact(None if settings.rope_scaling == "none" else rope, "given", "--rope-scaling")
    if sampling := _flagged_sampling(settings):
        if record.sampling:
            sampling = sampling.over(record.sampling.value)
        facts["sampling"] = Fact(sampling, "given", "--save")
    return replace(record, **facts)  # type: ignore[arg-type]


def _flagged_sampling(settings: LoadSettings) -> Sampling | None:
    """Returns the sampling that flags or variables set, or None. A settings file's is no fact about one adapter."""
    given_options = settings.intent.given_options or ()
    flagged = {name: value for name, value in settings.sampling.given().items() if name in given_options}
    return Sampling(**flagged) if flagged else None


def with_template(record: TrainingRecord, chosen: dict[str, str]) -> TrainedTemplate:
    """Returns a record's template settings with another template: `chosen` is {"template": NAME} or {"jinja": TEXT}."""
    kept = {name: value for name, value in record.template_settings.items() if name in _KEPT_WITH_ANOTHER_TEMPLATE}
    return kept | chosen
