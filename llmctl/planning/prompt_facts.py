"""What a record means for the prompt, and what it leaves unknown."""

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

_WITH_OWN_TEMPLATES = (llamafactory.NAME, swift.NAME, axolotl.NAME)
_WITH_SYSTEM_IN_ROWS = (trl.NAME, unsloth.NAME)
# What another template leaves in force, as with --template.
_BESIDE_A_TEMPLATE = ("template_args", "tool_format", "empty_thought", "stop_tokens")


def has_own_templates(record: TrainingRecord) -> bool:
    """Whether the template that is saved with the tokenizer may not be the one that was trained."""
    return record.trainer_name in _WITH_OWN_TEMPLATES


def likely_template(record: TrainingRecord, base: Base) -> str | None:
    """The template that this trainer pairs with this base, as --template takes it."""
    trainer = record.trainer_name
    by_name = (formats.likely(trainer, names.model_name(name)) for name in (base.recorded, base.resolved) if name)
    return next(filter(None, by_name), None) or formats.likely(trainer, None, (base.config or {}).get("model_type"))


def with_likely_template(record: TrainingRecord, base: Base) -> TrainingRecord:
    """Guesses the template of a trainer that has its own, and left no record of which one it used."""
    likely = likely_template(record, base) if has_own_templates(record) and not record.template else None
    if not likely:
        return record
    guess = Fact[TrainedTemplate]({"template": likely}, "guessed", f"{record.trainer_name}'s usual one for this base")
    return replace(record, template=guess)


def check_unknowns(settings: Settings, adapter: Path, record: TrainingRecord) -> list[Problem]:
    """Says what would settle the template or the system prompt, if training left no record of it."""
    trainer, run = record.trainer_name, shown(find.run_of(adapter))
    is_guessed = not record.template or (record.template.is_guess and not record.template.saved)
    if has_own_templates(record) and is_guessed and settings.template == "auto":
        taken = (
            f"{record.template.value.get('template')} is the likeliest"
            if record.template
            else "the tokenizer's is a guess"
        )
        message = f"{trainer} left no record in {run} of its template or system prompt, and {taken}."
        fix = (
            "Give its config with --trained-with FILE, or --template NAME. `llmctl inspect-adapter --save` keeps them."
        )
        return [Problem("note" if record.template else "warning", "template_unknown", message, fix)]
    lacks_config = has_own_templates(record) and (not record.template or record.template.source.startswith("--"))
    is_told = settings.system is not None or settings.strip_system or record.system
    if (lacks_config or trainer in _WITH_SYSTEM_IN_ROWS) and not is_told:
        if any(problem.code in ("systems_differ", "rows_are_text") for problem in record.problems):
            return []
        message = f"{trainer} did not record whether {run} was trained with a system prompt."
        return [Problem("note", "system_unknown", message, "If it was, give --trained-with ROWS, or --system.")]
    return []


def with_flags(plan: Plan, name: str) -> TrainingRecord:
    """An adapter's record, under what the options say of its training."""
    settings, record, spec = plan.settings, plan.models[name].record, plan.models[name].prompt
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
        facts["sampling"] = Fact(
            sampling.over(record.sampling.value) if record.sampling else sampling, "given", "--save"
        )
    return replace(record, **facts)  # type: ignore[arg-type]


def _flagged_sampling(settings: LoadSettings) -> Sampling | None:
    """Returns the sampling that flags set. A settings file's is for every model, and says nothing of this one."""
    flagged = {
        name: value
        for name, value in settings.sampling.given().items()
        if name in (settings.intent.given_options or ())
    }
    return Sampling(**flagged) if flagged else None


def with_template(record: TrainingRecord, chosen: dict[str, str]) -> TrainedTemplate:
    recorded = record.template_settings
    return {name: value for name, value in recorded.items() if name in _BESIDE_A_TEMPLATE} | chosen
