"""How the base is quantised: as it was in training, wherever that is known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmctl.adapters import find
from llmctl.adapters.config import rewriting_init
from llmctl.adapters.trainers.common import bitsandbytes_precision
from llmctl.bases import names
from llmctl.errors import Problem
from llmctl.plan import Adapter, Base, Precision, TrainingRecord
from llmctl.settings import Settings

PROBE = "`llmctl inspect-adapter --probe FILE` tests it"


@dataclass(frozen=True)
class Evidence:
    precision: Precision
    reason: str
    guess: bool = False


def trained_precision(adapter: Adapter, record: TrainingRecord) -> Evidence | None:
    if init := rewriting_init(adapter.config):
        as_recorded = init == "olora" and record.precision  # The only one that peft redoes on a quantised base.
        if not as_recorded:
            return Evidence(Precision(), f"{init} rewrites the base's weights, so they stay unquantised")
    if record.precision:
        return Evidence(record.precision.value, record.precision.reason)
    if names.float_twin(base := str(adapter.config.get("base_model_name_or_path"))):
        return Evidence(Precision(quant="nf4"), f"the adapter was trained on {base}")
    if word := find.quantised_word(adapter.path):
        return Evidence(Precision(quant="nf4"), f'a guess from "{word}" in the folder\'s name; {PROBE}', True)
    return None


def choose_precision(
    settings: Settings, base: Base, trained: Sequence[tuple[Adapter, Evidence | None]]
) -> tuple[Evidence | None, list[Problem]]:
    """None leaves the choice to what fits in memory."""
    if stored := _stored_precision(base):
        return stored, _check_stored(settings, base, stored) + _check_rewriters(stored, trained)
    known = [(adapter, evidence) for adapter, evidence in trained if evidence]
    sure = [pair for pair in known if not pair[1].guess] or known
    if settings.quant != "auto":
        same = (evidence.precision for _, evidence in sure if evidence.precision.quant == settings.quant)
        chosen = Evidence(next(same, Precision(quant=settings.quant)), "set by --quant")
        return chosen, _check_rewriters(chosen, trained) or [
            problem for adapter, evidence in known for problem in mismatch(adapter, evidence, chosen.precision)
        ]
    if len({evidence.precision for _, evidence in sure}) > 1:
        listed = "; ".join(f"{adapter.name} on {describe(evidence.precision)}" for adapter, evidence in sure)
        message = f"The adapters were trained on different precisions: {listed}."
        return sure[0][1], [Problem("error", "quant_conflict", message, "Choose one for all with --quant.")]
    return (sure[0][1] if sure else None), []


def mismatch(adapter: Adapter, trained: Evidence | None, precision: Precision) -> list[Problem]:
    if not trained or trained.guess or trained.precision.quant == precision.quant:
        return []
    message = f"{adapter.name} was trained on {describe(trained.precision)} and runs on {describe(precision)}."
    return [Problem("note", "quant_differs", message, "Its answers may differ a little.")]


def describe(precision: Precision) -> str:
    if precision.quant == "none":
        return "an unquantised base"
    details = ["single quantisation"] if precision.quant != "int8" and not precision.double_quant else []
    details += [f"skipping {len(precision.skip_modules)} modules"] if precision.skip_modules else []
    return precision.quant + (f" ({', '.join(details)})" if details else "")


def _stored_precision(base: Base) -> Evidence | None:
    stored = (base.config or {}).get("quantization_config")
    if precision := bitsandbytes_precision(stored):
        return Evidence(replace(precision, prequantised=True), "the base is stored that way")
    if isinstance(stored, dict):
        return Evidence(
            Precision(), f"the base is stored quantised by {stored.get('quant_method')}, and is used as it is"
        )
    if not base.config and names.float_twin(base.resolved or ""):
        return Evidence(Precision(quant="nf4", prequantised=True), "the base's name says that it is stored that way")
    return None


def _check_stored(settings: Settings, base: Base, stored: Evidence) -> list[Problem]:
    if settings.quant in ("auto", stored.precision.quant):
        return []
    twin = names.float_twin(base.resolved or "") if base.hub else None
    fix = f"Leave out --quant, or name the unquantised model: --model {twin or 'ID'}."
    return [Problem("error", "already_quantised", f"{base.resolved} is already quantised.", fix)]


def _check_rewriters(chosen: Evidence, trained: Sequence[tuple[Adapter, Evidence | None]]) -> list[Problem]:
    return [
        Problem("error", "needs_float_base", f"{adapter.name} uses {init}, which needs an unquantised base.", fix)
        for adapter, _ in trained
        if chosen.precision.quant != "none" and (init := rewriting_init(adapter.config)) not in (None, "olora")
        for fix in ["Use --quant none on a base that is stored unquantised."]
    ]
