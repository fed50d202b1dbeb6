"""Says of the precision and prompt that a model runs with how each is known, and where it is not as trained."""

from dataclasses import replace
from typing import Any

from llmctl.core.errors import LlmctlError
from llmctl.core.facts import Fact, Setup
from llmctl.core.precision import Precision
from llmctl.core.training import TrainedTemplate
from llmctl.files.folders import read_json
from llmctl.plan import Plan
from llmctl.planning.model import ModelChoices
from llmctl.prompts import formats
from llmctl.prompts.choose_template import OWN_NAMES
from llmctl.prompts.spec import PromptSpec
from llmctl.settings import Settings

MERGED_SETUP = "llmctl_setup.json"  # In a folder that merge wrote.
NO_RECORD = "the lack of any record"
_BASES_FILES = Fact(None, "recorded", "the base's files")


def setup_of(model: ModelChoices, precision: Fact[Precision], settings: Settings) -> Setup:
    """Returns a model's setup. `precision` is that of the base, which all the models of a plan share."""
    record, spec = model.record, model.prompt
    differs = {
        "precision": _precision_differs(model, precision.value),
        "template": settings.template != "auto" and _is_known(record.template) and not _is_trained_template(model),
        "system": settings.system is not None and _system_differs(model),
    }
    return Setup(
        precision=_precision(model, precision).of(precision.value.quant),
        template=_template(model, settings).of(spec.template_name),
        system=_system(model, settings).of(spec.system),
        overruled=tuple(part for part, is_different in differs.items() if is_different),
    )


def with_merged_setup(plan: Plan) -> Plan:
    """Gives a folder that `merge` wrote the setup that it was merged with: merging made no guess a fact."""
    if plan.adapters or not plan.base.folder or not (file := plan.base.folder / MERGED_SETUP).is_file():
        return plan
    try:
        setup = Setup.from_json(read_json(file))
    except (KeyError, TypeError) as error:
        raise LlmctlError(
            f"{file} is not as merge wrote it.", "Delete it, or merge again.", code="bad_config"
        ) from error
    for part in ("template", "system"):
        if (fact := plan.setup.parts()[part]).status == "given":
            setup = setup.with_given(part, fact.value, fact.source)
    # The folder holds the values that the codes stood for, so quantising it again is never as trained.
    if plan.setup.precision.value != "none":
        overruled = tuple(dict.fromkeys(["precision", *setup.overruled]))
        setup = replace(setup, precision=plan.setup.precision, overruled=overruled)
    return plan.with_model(plan.default_name, setup=setup)


def _is_known(fact: Fact[Any] | None) -> bool:
    return bool(fact and not fact.is_guess)


def _system_differs(model: ModelChoices) -> bool:
    trained = model.record.system
    return bool(trained and not trained.is_guess and trained.value != model.prompt.system)


def _precision_differs(model: ModelChoices, running: Precision) -> bool:
    trained = model.record.precision
    return bool(trained and not trained.is_guess and trained.value.quant != running.quant)


def _precision(model: ModelChoices, shared: Fact[Precision]) -> Fact[Any]:
    """Returns how the running precision is known to be this model's. What another adapter records is no proof."""
    trained = model.record.precision
    if trained and not trained.is_guess and trained.value.quant == shared.value.quant:
        return trained
    if not model.adapter or shared.status == "given" or shared.value.prequantised or shared.is_guess:
        return shared
    return trained or Fact(None, "guessed", NO_RECORD)


def _template(model: ModelChoices, settings: Settings) -> Fact[Any]:
    if settings.template != "auto":
        return Fact(None, "given", "--template")
    trained = model.record.template
    if model.prompt.fallback:
        return Fact(None, "guessed", "the lack of any chat template")
    if trained and _was_passed_over(trained.value, model):
        return replace(trained, status="guessed", source="the tokenizer, in place of a template that is not built in")
    if trained:
        return trained
    owner = "its" if model.prompt.template_name == "adapter" else "the base's"
    return Fact(None, "guessed", f"{owner} tokenizer") if model.adapter else _BASES_FILES


def _was_passed_over(trained: TrainedTemplate, model: ModelChoices) -> bool:
    """Whether training named a template that llmctl does not have, so that the tokenizer's stands in for it."""
    name = trained.get("template")
    if not name or trained.get("saved_template") or trained.get("jinja") or name.startswith(OWN_NAMES):
        return False
    return not formats.find(name, model.record.trainer_name, recorded=True)


def _is_trained_template(model: ModelChoices) -> bool:
    """Whether the template that --template gives is the one that the record names."""
    spec: PromptSpec = model.prompt
    trained = model.record.template_settings
    name = trained.get("template")
    key = formats.find(name, model.record.trainer_name, recorded=True) if name else None
    return spec.template_name == key or spec.template == trained.get("jinja")


def _system(model: ModelChoices, settings: Settings) -> Fact[Any]:
    record = model.record
    if record.system and not record.system.is_guess and record.system.value == model.prompt.system:
        return record.system
    if settings.system is not None:
        return Fact(None, "given", "--system")
    if settings.strip_system:
        return Fact(None, "given", "--strip-system")
    if record.system:
        return record.system
    if record.rows and any(problem.code == "systems_differ" for problem in record.problems):
        return record.rows  # Each row brought its own, and so must each request.
    return Fact(None, "guessed", NO_RECORD) if model.adapter else _BASES_FILES
