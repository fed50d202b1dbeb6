"""How the base is quantised: as it was in training, wherever that is known."""

from collections.abc import Sequence
from dataclasses import replace

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.peft_config import rewriting_init
from llmctl.adapters.trainers import trl
from llmctl.adapters.trainers.common import bitsandbytes_precision
from llmctl.bases import names
from llmctl.bases.base import Base
from llmctl.core.errors import Problem
from llmctl.core.facts import Fact
from llmctl.core.precision import Precision
from llmctl.core.training import TrainingRecord
from llmctl.settings import Settings

Trained = Sequence[tuple[Adapter, Fact[Precision] | None]]  # Each adapter, with the precision of its training.
_NF4 = Precision(quant="nf4")


def trained_precision(adapter: Adapter, record: TrainingRecord) -> Fact[Precision] | None:
    """Returns the precision that an adapter was trained on, or the likeliest. None if nothing hints at it."""
    if init := rewriting_init(adapter.config):
        as_recorded = init == "olora" and record.precision  # The only one that peft redoes on a quantised base.
        if not as_recorded:
            return Fact(Precision(), "recorded", f"{find.CONFIG}: {init} rewrites the base's weights")
    if record.precision and not record.precision.is_guess:
        return record.precision
    if names.float_twin(str(adapter.config.get("base_model_name_or_path"))):
        return Fact(_NF4, "recorded", find.CONFIG)
    if record.precision:
        return record.precision
    if word := find.quantised_word(adapter.path):
        return Fact(_NF4, "guessed", f'"{word}" in the folder\'s name')
    return None


def hinted_by_weights(adapter: Adapter, record: TrainingRecord) -> Fact[Precision] | None:
    """Returns NF4, as a guess, for weights of the type that TRL gives only to a QLoRA."""
    if record.trainer_name == trl.NAME and trl.has_qlora_weights(adapter):
        return Fact(_NF4, "guessed", "its bf16 weights, which TRL gives a QLoRA")
    return None


def choose_precision(settings: Settings, base: Base, trained: Trained) -> tuple[Fact[Precision] | None, list[Problem]]:
    """Returns the precision to load the base in. None leaves the choice to what fits in memory."""
    if stored := _stored_precision(base):
        return stored, _check_stored(settings, base, stored.value) + _check_rewriters(stored.value, trained)
    hinted = [(adapter, fact) for adapter, fact in trained if fact]
    sure = [(adapter, fact) for adapter, fact in hinted if not fact.is_guess]
    if settings.quant != "auto":
        same = (fact.value for _, fact in sure or hinted if fact.value.quant == settings.quant)
        chosen = next(same, Precision(quant=settings.quant))
        mismatches = [
            _mismatch(adapter, fact.value, chosen) for adapter, fact in sure if fact.value.quant != chosen.quant
        ]
        return Fact(chosen, "given", "--quant"), _check_rewriters(chosen, trained) or mismatches
    if len({fact.value for _, fact in sure}) > 1:
        listed = "; ".join(f"{adapter.name} on {describe(fact.value)}" for adapter, fact in sure)
        message = f"The adapters were trained on different precisions: {listed}."
        return sure[0][1], [Problem("error", "quant_conflict", message, "Choose one for all with --quant.")]
    return next((fact for _, fact in sure or hinted), None), []


def _mismatch(adapter: Adapter, trained: Precision, running: Precision) -> Problem:
    message = f"{adapter.name} was trained on {describe(trained)} and runs on {describe(running)}."
    return Problem("note", "quant_differs", message, "Its answers may differ a little.")


def describe(precision: Precision) -> str:
    if precision.quant == "none":
        return "an unquantised base"
    details = ["single quantisation"] if precision.quant != "int8" and not precision.double_quant else []
    details += [f"skipping {len(precision.skip_modules)} modules"] if precision.skip_modules else []
    return precision.quant + (f" ({', '.join(details)})" if details else "")


def _stored_precision(base: Base) -> Fact[Precision] | None:
    """Returns the precision of a base whose files are quantised already."""
    stored = (base.config or {}).get("quantization_config")
    if precision := bitsandbytes_precision(stored):
        return Fact(replace(precision, prequantised=True), "recorded", "the base's config.json")
    if isinstance(stored, dict):
        source = f"the base's config.json: it is stored quantised by {stored.get('quant_method')}, and is used as it is"
        return Fact(Precision(), "recorded", source)
    if not base.config and names.float_twin(base.resolved or ""):
        return Fact(replace(_NF4, prequantised=True), "recorded", "the base's name")
    return None


def _check_stored(settings: Settings, base: Base, stored: Precision) -> list[Problem]:
    if settings.quant in ("auto", stored.quant):
        return []
    twin = names.float_twin(base.resolved or "") if base.hub else None
    fix = f"Leave out --quant, or name the unquantised model: --model {twin or 'ID'}."
    return [Problem("error", "already_quantised", f"{base.resolved} is already quantised.", fix)]


def _check_rewriters(chosen: Precision, trained: Trained) -> list[Problem]:
    return [
        Problem("error", "needs_float_base", f"{adapter.name} uses {init}, which needs an unquantised base.", fix)
        for adapter, _ in trained
        if chosen.quant != "none" and (init := rewriting_init(adapter.config)) not in (None, "olora")
        for fix in ["Use --quant none on a base that is stored unquantised."]
    ]
