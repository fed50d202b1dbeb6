"""Chooses how the base is quantised: as it was in training, wherever that is known."""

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
from llmctl.planning.findings import Findings
from llmctl.settings import Settings

# Each adapter, with the precision of the base that it was trained on, or None if that is unknown.
TrainedPrecisions = Sequence[tuple[Adapter, Fact[Precision] | None]]
_NF4 = Precision(quant="nf4")
# Some ways to initialise a LoRA, such as PiSSA, rewrite the base's weights. peft can redo only this one on a
# quantised base.
_INIT_FOR_QUANTISED_BASES = "olora"


def trained_precision(adapter: Adapter, record: TrainingRecord) -> Fact[Precision] | None:
    """Returns the precision of the base that an adapter was trained on, or None if nothing hints at it.

    The evidence is taken from the surest to the weakest: an initialisation that needs an unquantised base, a recorded
    precision, a base with a 4-bit name, the record's guess, and a word such as "qlora" in the folder's name.
    """
    init = rewriting_init(adapter.config)
    if init and not (init == _INIT_FOR_QUANTISED_BASES and record.precision):
        return Fact(Precision(), "recorded", f"{find.CONFIG}: {init} rewrites the base's weights")
    if record.precision and not record.precision.is_guess:
        return record.precision
    if has_4bit_name(str(adapter.config.get("base_model_name_or_path"))):
        return Fact(_NF4, "recorded", find.CONFIG)
    if record.precision:
        return record.precision
    if word := find.quantised_word(adapter.path):
        return Fact(_NF4, "guessed", f'"{word}" in the folder\'s name')
    return None


def needs_unquantised_base(adapter: Adapter) -> bool:
    """Returns whether loading an adapter rewrites the base's weights in a way that a quantised base does not allow."""
    return rewriting_init(adapter.config) not in (None, _INIT_FOR_QUANTISED_BASES)


def has_4bit_name(model: str | None) -> bool:
    """Returns whether a model's id or path is that of a 4-bit copy of another, such as "unsloth/Qwen3-4B-bnb-4bit"."""
    return bool(names.unquantised_id(model or ""))


def guess_from_weights(adapter: Adapter, record: TrainingRecord) -> Fact[Precision] | None:
    """Returns NF4, as a guess, if TRL saved the adapter in bf16, which it does only for a QLoRA. Otherwise None."""
    if record.trainer_name == trl.NAME and trl.has_qlora_weights(adapter):
        return Fact(_NF4, "guessed", "its bf16 weights, which TRL gives a QLoRA")
    return None


def choose_precision(
    settings: Settings, base: Base, trained: TrainedPrecisions, findings: Findings
) -> Fact[Precision] | None:
    """Returns the precision to load the base in, or None to leave the choice to what fits in memory.

    A base that is stored quantised leaves no choice. Otherwise --quant decides, then the precision that the adapters
    are known to have been trained on, and last the first adapter's guess.
    """
    if stored := _stored_precision(base):
        findings.add(*_check_quant_option(settings, base, stored.value))
        findings.add(*_check_needs_unquantised_base(stored.value, trained))
        return stored

    if base.mlx_quantisation and settings.quant == "auto":  # Quantising its values again would only lose more.
        source = f"the base's config.json: MLX stored it in {base.mlx_quantisation['bits']} bits, whose values are used"
        return Fact(Precision(), "recorded", source)

    known_or_guessed = [(adapter, fact) for adapter, fact in trained if fact]
    known = [(adapter, fact) for adapter, fact in known_or_guessed if not fact.is_guess]
    best_facts = [fact for _, fact in known or known_or_guessed]

    if settings.quant != "auto":
        # If training used the same quantisation, its details are kept too, such as the modules that it skipped.
        matching = (fact.value for fact in best_facts if fact.value.quant == settings.quant)
        chosen = next(matching, Precision(quant=settings.quant))
        errors = _check_needs_unquantised_base(chosen, trained)
        notes = [
            _differs_note(adapter, fact.value, chosen) for adapter, fact in known if fact.value.quant != chosen.quant
        ]
        findings.add(*(errors or notes))
        return Fact(chosen, "given", "--quant")

    if len({fact.value for _, fact in known}) > 1:
        listed = "; ".join(f"{adapter.name} on {_describe(fact.value)}" for adapter, fact in known)
        message = f"The adapters were trained on different precisions: {listed}."
        findings.add(Problem("error", "quant_conflict", message, "Choose one for all with --quant."))
    return best_facts[0] if best_facts else None


def _differs_note(adapter: Adapter, trained: Precision, running: Precision) -> Problem:
    """Returns the note that an adapter runs on another quantisation than it was trained on."""
    message = f"{adapter.name} was trained on {_describe(trained)} and runs on {_describe(running)}."
    return Problem("note", "quant_differs", message, "Its answers may differ a little.")


def _describe(precision: Precision) -> str:
    """Puts a precision into words for a message, as in "nf4 (single quantisation)"."""
    if precision.quant == "none":
        return "an unquantised base"
    details = []
    if precision.is_four_bit and not precision.double_quant:
        details.append("single quantisation")
    if precision.skip_modules:
        details.append(f"skipping {len(precision.skip_modules)} modules")
    return f"{precision.quant} ({', '.join(details)})" if details else precision.quant


def _stored_precision(base: Base) -> Fact[Precision] | None:
    """Returns the precision of a base whose files are quantised already, or None for any other base.

    A method other than bitsandbytes, such as GPTQ, counts as "none": llmctl adds no quantisation of its own.
    """
    quantization_config = (base.config or {}).get("quantization_config")
    if precision := bitsandbytes_precision(quantization_config):
        return Fact(replace(precision, prequantised=True), "recorded", "the base's config.json")
    if isinstance(quantization_config, dict):
        method = quantization_config.get("quant_method")
        source = f"the base's config.json: it is stored quantised by {method}, and is used as it is"
        return Fact(Precision(), "recorded", source)
    if not base.config and has_4bit_name(base.resolved):  # It is not downloaded yet.
        return Fact(replace(_NF4, prequantised=True), "recorded", "the base's name")
    return None


def _check_quant_option(settings: Settings, base: Base, stored: Precision) -> list[Problem]:
    """Returns an error if --quant asks for another quantisation than the one that the base is stored in."""
    if settings.quant in ("auto", stored.quant):
        return []
    unquantised_id = names.unquantised_id(base.resolved or "") if base.hub else None
    fix = f"Leave out --quant, or name the unquantised model: --model {unquantised_id or 'ID'}."
    return [Problem("error", "already_quantised", f"{base.resolved} is already quantised.", fix)]


def _check_needs_unquantised_base(chosen: Precision, trained: TrainedPrecisions) -> list[Problem]:
    """Returns an error for each adapter that must rewrite the base's weights, if the chosen precision is quantised."""
    if chosen.quant == "none":
        return []
    errors = []
    for adapter, _ in trained:
        if needs_unquantised_base(adapter):
            message = f"{adapter.name} uses {rewriting_init(adapter.config)}, which needs an unquantised base."
            fix = "Use --quant none on a base that is stored unquantised."
            errors.append(Problem("error", "needs_float_base", message, fix))
    return errors
