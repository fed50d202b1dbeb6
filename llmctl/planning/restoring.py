"""The base as training had it: with earlier adapters merged in, and its positions stretched."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.read import read_adapter
from llmctl.adapters.stack import NotStackable, stacked
from llmctl.bases.base import Base
from llmctl.bases.config import rope_of, with_config, with_rope_parameters
from llmctl.core.errors import LlmctlError, Problem, as_problem, raise_errors
from llmctl.core.reporter import Reporter
from llmctl.core.training import RopeScaling
from llmctl.files.folders import as_path, looks_like_hub_id, shown
from llmctl.models.shape import first_count, text_config
from llmctl.planning import selection
from llmctl.planning.base_selection import AdapterFiles, is_own_base
from llmctl.settings import Settings

_ROPE_KINDS = ("linear", "dynamic", "yarn", "llama3")
_ORIGINAL = "original_max_position_embeddings"


def with_earlier(source: AdapterFiles, base: Base, reporter: Reporter) -> tuple[Adapter, list[Problem]]:
    """The adapter, joined with those that it was trained on top of."""
    adapter, fact = source.adapter, source.record.earlier
    if not fact or not fact.value or "quantization_config" in (base.config or {}):  # Nothing merges into such a base.
        return adapter, []
    listed = ", ".join(shown(as_path(path)) for path in fact.value)
    trained = f"{shown(find.run_of(adapter.path))} was trained on top of {listed} ({fact.reason})"
    merge = f"run `llmctl merge --adapter {shown(as_path(fact.value[-1]))} -o MERGED`, and give --model MERGED."
    if not is_own_base(source, base):
        message = f"{trained}, which is taken to be merged into {base.resolved} already."
        return adapter, [Problem("warning", "earlier_not_applied", message, f"If it is not, {merge}")]
    try:
        joined = stacked([_read(locate_earlier(path, adapter, reporter)) for path in fact.value], adapter)
    except NotStackable as cause:
        message = f"{trained}, and they cannot run as one LoRA: {cause}."
        return adapter, [Problem("error", "earlier_not_stackable", message, f"First {merge}")]
    except LlmctlError as error:
        problem = as_problem(error)
        fix = "Put it back there, or name a base that has it merged in with --model."
        return adapter, [Problem("error", "earlier_missing", f"{trained}. {problem.message}", fix)]
    return joined, [Problem("note", "stacked", f"{trained}, so they run together, as one LoRA.")]


def locate_earlier(written: str, later: Adapter, reporter: Reporter) -> Path:
    path, run = as_path(written), find.run_of(later.path)
    # Runs that were copied together still lie side by side.
    beside = run.parent / (Path(path.parent.name, path.name) if find.is_checkpoint(path) else path.name)
    if not path.exists() and find.weights_file(beside):
        path = beside
    elif not path.exists() and not (looks_like_hub_id(written) and "/" in written):
        raise LlmctlError(f"There is no adapter at {written}.")
    found = path if path.exists() else selection.find_adapter(written, reporter)
    if found.samefile(later.path) or found.samefile(run):
        raise LlmctlError("Training has since overwritten that adapter.")
    return find.locate(found).absolute()


def _read(path: Path) -> Adapter:
    reading = read_adapter(shown(path), path)
    raise_errors(reading.problems)
    return reading.adapter


def with_rope(settings: Settings, base: Base, sources: Sequence[AdapterFiles]) -> tuple[Base, list[Problem]]:
    """Returns the base with the RoPE scaling of training, unless --rope-scaling decides.

    An adapter that records none gets none, as it would alone.
    """
    if settings.rope_scaling or not base.config or not sources:
        return base, []
    configs = []
    for source in sources:
        fact = source.record.rope
        if not fact or not fact.value:
            configs.append(base.config)
            continue
        try:
            configs.append(_stretched(base.config, fact.value))
        except (ArithmeticError, TypeError, ValueError):
            message = f"The RoPE scaling that is {fact.reason} does not fit this base."
            fix = "Set one with --rope-scaling, or run without any by --rope-scaling none."
            return base, [Problem("error", "rope_not_applied", message, fix)]
    if any(config != configs[0] for config in configs):
        message = "The adapters were trained with different RoPE scaling."
        fix = "Run them one at a time, or choose one scaling for all with --rope-scaling, which may be none."
        return base, [Problem("error", "rope_conflict", message, fix)]
    return replace(base, config=configs[0]), []


def check_rope(
    settings: Settings, base: Base, source: AdapterFiles, running: Sequence[RopeScaling | None]
) -> list[Problem]:
    """Refuses a late adapter that needs other RoPE scaling than the loaded base has, unless --rope-scaling decides.

    `running` is the scaling of the adapters that the base was loaded for.
    """
    is_any_scaled = any(running) or (source.record.rope and source.record.rope.value)
    if settings.rope_scaling or not base.config or not is_any_scaled:
        return []
    as_stored, _ = with_config(base, settings)
    needed, problems = with_rope(settings, as_stored, [source])
    if problems or needed.config == base.config:
        return problems
    message = f"{source.adapter.name} was trained with other RoPE scaling than the running base has."
    fix = "Start llmctl with this adapter, or with --rope-scaling, which then holds for all."
    return [Problem("error", "rope_differs", message, fix)]


def _stretched(config: dict[str, Any], rope: RopeScaling) -> dict[str, Any]:
    """As trainers do, this replaces any scaling of the base's own. Raises ValueError if it cannot."""
    text = dict(text_config(config))
    own, theta = rope_of(config)
    parameters, kind = dict(rope.parameters), rope.parameters.get("rope_type")
    original = first_count(parameters, _ORIGINAL) or first_count(own, _ORIGINAL)
    original = original or first_count(text, "max_position_embeddings")
    if "factor" not in parameters and (rope.length or 0) <= original:
        return config
    factor = float(parameters.get("factor") or math.ceil((rope.length or 0) / original))
    if kind not in _ROPE_KINDS or not theta or not factor >= 1:
        raise ValueError(kind)
    if kind != "dynamic" or "factor" not in parameters:
        text["max_position_embeddings"] = int(original * factor)
    elif rope.length:  # Dynamic scaling starts at this length.
        text["max_position_embeddings"] = int(rope.length)
    parameters.pop(_ORIGINAL, None)
    kept = {name: own[name] for name in ("partial_rotary_factor", "mrope_section", "mrope_interleaved") if name in own}
    parameters |= {"factor": factor} | ({_ORIGINAL: original} if kind in ("yarn", "llama3") else {})
    return with_rope_parameters(config, text, {"rope_theta": theta} | kept | parameters)
