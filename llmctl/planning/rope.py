"""Gives the base the RoPE scaling that its adapters were trained with, by which trainers stretch a context."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llmctl.bases.base import Base
from llmctl.bases.config import rope_of, with_config, with_rope_parameters
from llmctl.core.errors import Problem
from llmctl.core.training import RopeScaling, TrainingRecord
from llmctl.models.shape import first_count, text_config
from llmctl.plan import Plan
from llmctl.planning.adapter_files import AdapterFiles
from llmctl.planning.findings import Findings
from llmctl.settings import Settings

_ROPE_KINDS = ("linear", "dynamic", "yarn", "llama3")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# These are part of the architecture, so they stay when the scaling is replaced.
_ARCHITECTURE_KEYS = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")


def with_trained_rope(settings: Settings, base: Base, adapters: Sequence[AdapterFiles], findings: Findings) -> Base:
    """Returns the base with the RoPE scaling of training in its config, unless --rope-scaling decides.

    The adapters share one base, so it is an error if they need different scaling. One that records none needs none.
    """
    if settings.rope_scaling or not base.config or not adapters:
        return base
    configs = []
    for files in adapters:
        trained = files.record.rope
        if not trained or not trained.value:
            configs.append(base.config)
            continue
        try:
            configs.append(_scaled_config(base.config, trained.value))
        except (ArithmeticError, TypeError, ValueError):
            message = f"The RoPE scaling that is {trained.reason} does not fit this base."
            fix = "Set one with --rope-scaling, or run without any by --rope-scaling none."
            findings.add(Problem("error", "rope_not_applied", message, fix))
            return base
    if any(config != configs[0] for config in configs):
        message = "The adapters were trained with different RoPE scaling."
        fix = "Run them one at a time, or choose one scaling for all with --rope-scaling, which may be none."
        findings.add(Problem("error", "rope_conflict", message, fix))
        return base
    return replace(base, config=configs[0])


def check_late_adapter(running: Plan, files: AdapterFiles) -> list[Problem]:
    """Returns an error if an adapter that joins a running engine needs other RoPE scaling than the engine's base has.

    There is no error if --rope-scaling was given, since that holds for all adapters.
    """
    records = [files.record, *(model.record for model in running.models.values())]
    if running.settings.rope_scaling or not running.base.config or not any(map(_has_scaling, records)):
        return []
    unscaled_base, _ = with_config(running.base, running.settings)  # Reads config.json afresh.
    findings = Findings()
    needed_base = with_trained_rope(running.settings, unscaled_base, [files], findings)
    if findings.problems or needed_base.config == running.base.config:
        return findings.problems
    message = f"{files.adapter.name} was trained with other RoPE scaling than the running base has."
    fix = "Start llmctl with this adapter, or with --rope-scaling, which then holds for all."
    return [Problem("error", "rope_differs", message, fix)]


def _has_scaling(record: TrainingRecord) -> bool:
    """Returns whether a record says that training scaled RoPE."""
    return bool(record.rope and record.rope.value)


def _scaled_config(config: dict[str, Any], scaling: RopeScaling) -> dict[str, Any]:
    """Returns a base's config with this RoPE scaling and the longer context that it gives.

    As in the trainers, the scaling replaces any of the base's own. Raises ValueError if it cannot be applied.
    """
    language_config = dict(text_config(config))
    base_parameters, theta = rope_of(config)
    parameters = dict(scaling.parameters)
    kind = parameters.get("rope_type")
    trained_length = scaling.length or 0
    original_length = (
        first_count(parameters, _ORIGINAL_LENGTH)
        or first_count(base_parameters, _ORIGINAL_LENGTH)
        or first_count(language_config, "max_position_embeddings")
    )

    # With no factor, the trainer scaled just enough for the length that it trained at, if at all.
    has_factor = "factor" in parameters
    if not has_factor and trained_length <= original_length:
        return config
    factor = float(parameters.get("factor") or math.ceil(trained_length / original_length))
    if kind not in _ROPE_KINDS or not theta or not factor >= 1:  # Written so that NaN fails too.
        raise ValueError(kind)

    if kind != "dynamic" or not has_factor:
        language_config["max_position_embeddings"] = int(original_length * factor)
    elif trained_length:  # Dynamic scaling starts at this length.
        language_config["max_position_embeddings"] = int(trained_length)

    parameters.pop(_ORIGINAL_LENGTH, None)
    parameters["factor"] = factor
    if kind in ("yarn", "llama3"):
        parameters[_ORIGINAL_LENGTH] = original_length
    architecture = {key: base_parameters[key] for key in _ARCHITECTURE_KEYS if key in base_parameters}
    return with_rope_parameters(config, language_config, {"rope_theta": theta} | architecture | parameters)
