"""Builds each model's Setup: its precision, template and system prompt, and how surely each is as in training."""

from dataclasses import replace
from typing import Any

from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError
from llmctl.core.facts import PLAIN_TEXT, Fact, Setup
from llmctl.core.precision import Precision
from llmctl.core.training import Head, TrainedTemplate, TrainingRecord
from llmctl.files.folders import read_json
from llmctl.plan import Plan
from llmctl.planning import experts
from llmctl.planning.model import ModelChoices
from llmctl.prompts import formats
from llmctl.prompts.choose_template import OWN_NAMES
from llmctl.settings import Settings

MERGED_SETUP = "llmctl_setup.json"  # In a folder that merge wrote.
NO_RECORD = "the lack of any record"
_BASES_FILES = Fact(None, "recorded", "the base's files")


def model_setup(model: ModelChoices, base: Base, precision: Fact[Precision], settings: Settings) -> Setup:
    """Returns the precision, template and system prompt that a model runs with, and how each is known.

    Parts that are known to have been different in training are listed as overruled. `precision` is that of the base,
    which all the models of a plan share.
    """
    record = model.record
    spec = model.prompt
    differs = {
        "precision": _precision_differs(model, base, precision.value),
        "template": settings.template != "auto" and _is_known(record.template) and not _is_trained_template(model),
        "system": settings.system is not None and _system_differs(model),
    }
    mlx_bits = base.mlx_quantisation["bits"] if base.mlx_quantisation else None
    is_as_stored = mlx_bits and precision.value.quant == "none"
    evidence = precision if is_as_stored else _precision_evidence(model, precision)
    setup = Setup(
        precision=evidence.of(precision.value.quant),
        template=_template_evidence(model, settings).of(spec.template_name),
        system=_system_evidence(model, settings).of(spec.system),
        overruled=tuple(part for part, is_different in differs.items() if is_different),
        expert_quant=precision.value.expert_quant,
        mlx_bits=mlx_bits,
    )
    if spec.head:
        return _with_head(setup, spec.head, model.record, settings)
    return setup.at_strength(model.adapter.strength) if model.adapter else setup


def _with_head(setup: Setup, head: Head, record: TrainingRecord, settings: Settings) -> Setup:
    """Returns a setup that names the model's head, and whose template is only as sure as it is that there was one."""
    assert record.head_kind and record.head_input
    trained = record.head_input
    evidence = record.labels if record.labels and record.labels.is_guess else record.head_kind
    setup = replace(setup, head=evidence.of(head.description))
    if settings.template == "auto" and (trained.is_guess or not record.template or not head.input.is_chat):
        setup = replace(setup, template=trained.of(setup.template.value))
    if not trained.is_guess and trained.value.is_chat != head.input.is_chat:
        setup = replace(setup, overruled=tuple(dict.fromkeys([*setup.overruled, "template"])))
    if head.input.is_chat:
        return setup
    return replace(
        setup, template=setup.template.of(PLAIN_TEXT), system=Fact(None, "recorded", "the lack of a template")
    )


def with_merged_setup(plan: Plan) -> Plan:
    """Returns the plan of a folder that `merge` wrote with the setup that it was merged with. Other plans are kept.

    What was a guess before merging is thus still called a guess. Options given now overrule the saved setup.
    """
    if plan.adapters or not plan.base.folder:
        return plan
    file = plan.base.folder / MERGED_SETUP
    if not file.is_file():
        return plan
    try:
        setup = Setup.from_json(read_json(file))
    except (KeyError, TypeError) as error:
        message = f"{file} is not as merge wrote it."
        raise LlmctlError(message, "Delete it, or merge again.", code="bad_config") from error
    for part in ("template", "system"):
        if (fact := plan.setup.parts()[part]).status == "given":
            setup = setup.with_given(part, fact.value, fact.source)
    # Merging dequantised the weights and changed them, so quantising them again never gives those of training.
    if plan.setup.precision.value != "none":
        overruled = tuple(dict.fromkeys(["precision", *setup.overruled]))
        setup = replace(setup, precision=plan.setup.precision, overruled=overruled)
    return plan.with_model(plan.default_name, setup=setup)


def _is_known(fact: Fact[Any] | None) -> bool:
    """Returns whether there is a fact, and it is more than a guess."""
    return bool(fact and not fact.is_guess)


def _system_differs(model: ModelChoices) -> bool:
    """Returns whether training is known to have had another system prompt than the model runs with."""
    trained = model.record.system
    return bool(trained and not trained.is_guess and trained.value != model.prompt.system)


def _precision_differs(model: ModelChoices, base: Base, running: Precision) -> bool:
    """Returns whether training is known to have had another quantisation, of the base or of its experts."""
    if model.adapter and experts.were_quantised(model.adapter, base, running):
        if not running.quantises_routers:
            return True
    elif model.adapter and running.expert_quant != "none":
        return True
    trained = model.record.precision
    return bool(trained and not trained.is_guess and trained.value.quant != running.quant)


def _precision_evidence(model: ModelChoices, running: Fact[Precision]) -> Fact[Any]:
    """Returns a fact whose status and source say how we know that the running precision is right for this model.

    All adapters share the base's precision, but what one of them records proves nothing about another.
    """
    trained = model.record.precision
    if trained and not trained.is_guess and trained.value.quant == running.value.quant:
        return trained
    if not model.adapter or running.status == "given" or running.value.prequantised or running.is_guess:
        return running
    return trained or Fact(None, "guessed", NO_RECORD)


def _template_evidence(model: ModelChoices, settings: Settings) -> Fact[Any]:
    """Returns a fact whose status and source say how the model's template is known. Its value is not used."""
    if settings.template != "auto":
        return Fact(None, "given", "--template")
    trained = model.record.template
    if model.prompt.fallback:
        return Fact(None, "guessed", "the lack of any chat template")
    if trained and _is_not_built_in(trained.value, model):
        return replace(trained, status="guessed", source="the tokenizer, in place of a template that is not built in")
    if trained:
        return trained
    if not model.adapter:
        return _BASES_FILES
    owner = "its" if model.prompt.template_name == "adapter" else "the base's"
    return Fact(None, "guessed", f"{owner} tokenizer")


def _is_not_built_in(trained: TrainedTemplate, model: ModelChoices) -> bool:
    """Returns whether training named a template that llmctl lacks, so that the tokenizer's is used in its place."""
    name = trained.get("template")
    if not name or trained.get("saved_template") or trained.get("jinja") or name.startswith(OWN_NAMES):
        return False
    return not formats.find(name, model.record.trainer_name, recorded=True)


def _is_trained_template(model: ModelChoices) -> bool:
    """Returns whether the template that the model runs with is the one that its record names."""
    spec = model.prompt
    trained = model.record.template_settings
    name = trained.get("template")
    built_in_name = formats.find(name, model.record.trainer_name, recorded=True) if name else None
    return spec.template_name == built_in_name or spec.template == trained.get("jinja")


def _system_evidence(model: ModelChoices, settings: Settings) -> Fact[Any]:
    """Returns a fact whose status and source say how the model's system prompt is known. Its value is not used."""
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
