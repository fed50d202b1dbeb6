"""The one loader: settings -> Plan -> Engine. Its imports are late, since a load needs only one runner."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from llmctl.engine.base import Engine, EngineInfo
from llmctl.errors import raise_errors
from llmctl.reporter import SILENT, Reporter
from llmctl.request import BASE
from llmctl.settings import Settings

if TYPE_CHECKING:
    from llmctl.plan import Plan
    from llmctl.runners.base import Runner


def plan(settings: Settings, reporter: Reporter = SILENT) -> Plan:
    """Every decision about a load, with its reason and any problems. Reads none of the base's weights."""
    from llmctl import planning

    return planning.plan(settings, reporter)


def load(plan: Plan, reporter: Reporter = SILENT) -> Engine:
    """Carry out a plan, downloading the base if need be."""
    plan = prepare(plan, reporter)
    return start(plan, _make_runner(plan, reporter))


def start(plan: Plan, runner: Runner) -> Engine:
    """An engine on a runner that holds a prepared plan's base."""
    from llmctl import planning
    from llmctl.engine.local import LocalEngine
    from llmctl.prompts.prompter import Prompter

    engine = LocalEngine(
        runner,
        _describe(plan, runner),
        plan.prompts[BASE],
        partial(Prompter, trust_remote_code=plan.settings.trust_remote_code),
        partial(planning.plan_adapter, plan),
    )
    try:
        for adapter in plan.adapters:
            engine.attach(adapter.name, adapter, plan.prompts[adapter.name])
        engine.tokenizer_info()  # With no adapter, this is what builds the tokenizer.
    except BaseException:
        engine.close()
        raise
    return engine


def prepare(plan: Plan, reporter: Reporter = SILENT) -> Plan:
    """Say what was chosen, refuse a plan with errors, and fetch the base's files."""
    from llmctl import planning

    if plan.reasons.get("choice") == "as named" or not (plan.adapters or plan.base.resolved):
        raise_errors(plan.problems)  # Otherwise the user must first learn what the error is about.
    if choice := plan.reasons.get("model"):
        reporter.note(choice)
    raise_errors(plan.problems)
    plan = planning.fetch(plan, reporter)
    raise_errors(plan.problems)  # Some show only once the base is at hand.
    for problem in plan.problems:
        say = reporter.warn if problem.severity == "warning" else reporter.note
        say(str(problem))
    return plan


def _make_runner(plan: Plan, reporter: Reporter) -> Runner:
    if plan.runner == "fast" and plan.device != "cpu":
        from llmctl.runners.fast.gpu.runner import GpuRunner

        return GpuRunner(plan, reporter)
    if plan.runner == "fast":
        from llmctl.runners.fast.cpu.runner import CpuRunner

        return CpuRunner(plan, reporter)
    from llmctl.quiet import quiet_libraries

    quiet_libraries()
    from llmctl.runners.hf.runner import TransformersRunner

    return TransformersRunner(plan, reporter)


def _describe(plan: Plan, runner: Runner) -> EngineInfo:
    from llmctl.bases.names import display_name

    resolved = plan.base.resolved or BASE
    name = display_name(resolved)
    return EngineInfo(
        default=name,
        base_name=name,
        base_path=resolved,
        context=runner.context,
        max_batch=runner.max_batch,
        parameters=runner.parameters,
        runner=plan.runner,
        device=plan.device,
        quant=plan.precision.quant,
        defaults=plan.sampling,
        fingerprint=_fingerprint(plan),
    )


def _fingerprint(plan: Plan) -> str:
    """Leaves out paths and times, so that the same model in another folder or on another machine matches."""
    from llmctl.bases.weights import weight_files

    parts = (
        [_sample_of(file) for file in weight_files(plan.base)],
        [(adapter.name, adapter.digest) for adapter in plan.adapters],
        {name: replace(spec, tokenizer=None, template_name="") for name, spec in plan.prompts.items()},
        (plan.precision, plan.sampling, plan.context, plan.settings.rope_scaling, plan.settings.tokenizer),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _sample_of(file: Path) -> str:
    """A digest of a weight file's size and of 16 pieces of it: training changes nearly every byte."""
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb") as stream:
        for sixteenth in range(16):
            stream.seek(size * sixteenth // 16)
            digest.update(stream.read(4096))
    return digest.hexdigest()
