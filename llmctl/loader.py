"""Turns a Plan into a running Engine. Every command that runs a model in this process loads it here."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from llmctl.adapters.adapter import Adapter
from llmctl.bases.names import display_name
from llmctl.core.errors import LlmctlError, Problem, raise_errors
from llmctl.core.precision import Dtype
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import BASE
from llmctl.engine.base import Engine, EngineInfo, OldFingerprints
from llmctl.engine.local import LoadedModel, LocalEngine
from llmctl.fingerprint.model import weight_digests
from llmctl.models import Unsupported
from llmctl.plan import Plan
from llmctl.planning import planner
from llmctl.planning.as_begun import as_begun
from llmctl.planning.backend import run_self_check
from llmctl.planning.model_info import model_info, old_fingerprints
from llmctl.planning.selection import is_named
from llmctl.planning.training import trained_answers
from llmctl.prompts.prompter import Prompter
from llmctl.runners.base import Runner
from llmctl.runners.config import RunnerConfig
from llmctl.runners.widening import WideningRunner

if TYPE_CHECKING:
    from llmctl.runners.tower.tower import Tower


def load(plan: Plan, reporter: Reporter = SILENT) -> Engine:
    """Returns an engine that carries out a plan. It downloads the base, and checks the card, if need be."""
    prepared = prepare(as_begun(plan, reporter), reporter)
    plan = run_self_check(prepared, reporter)
    _report(plan.problems[len(prepared.problems) :], reporter)
    try:
        return start(plan, _make_runner(plan, reporter), reporter)
    except LlmctlError as error:
        chose_fast_gpu_runner = bool(plan.cards) and plan.runner == "fast" and plan.settings.runner == "auto"
        if not (chose_fast_gpu_runner and error.code == "out_of_memory"):
            raise
        reporter.note(f"{error.message} Trying the transformers runner, which sets no memory aside.")
    plan = replace(plan, runner="transformers")  # Outside `except`, whose traceback holds the first runner's weights.
    return start(plan, _make_runner(plan, reporter), reporter)


def start(plan: Plan, runner: Runner, reporter: Reporter = SILENT) -> Engine:
    """Returns an engine with a prepared plan's models, on a runner that already holds the plan's base."""
    weights = weight_digests(plan.base)
    drafts = _decide_drafts(plan, runner, reporter)
    info = _engine_info(plan, runner)

    def loaded_model(model_plan: Plan, adapter: Adapter | None) -> LoadedModel:
        key = adapter.name if adapter else BASE
        model = model_plan.models[key]
        facts = model_info(model_plan, adapter, weights, is_first=model_plan is plan)
        # Timing can hint at what drafts are made from, so a server takes no rows that it merely found.
        only_if_named = plan.settings.intent.serving
        answers = trained_answers(model.record, only_if_named=only_if_named) if drafts and not model.prompt.head else ()
        name = key if adapter else info.base_name
        return LoadedModel(name, adapter, model.prompt, facts, answers, partial(as_in_0_1, model_plan, key))

    def as_in_0_1(model_plan: Plan, name: str) -> OldFingerprints:
        if weight_digests(plan.base) != weights:  # The files are no longer those that were loaded.
            return OldFingerprints()
        return old_fingerprints(model_plan, name, is_first=model_plan is plan)

    def read_adapter(name: str, path: str) -> tuple[LoadedModel, list[str]]:
        adapter_plan = planner.plan_adapter(plan, name, path)
        reporter.note(f"{name}: {adapter_plan.setup.summary()}.")
        _report(adapter_plan.problems, reporter)
        remarks = [str(problem) for problem in adapter_plan.problems]
        return loaded_model(adapter_plan, adapter_plan.adapters[0]), remarks

    make_prompter = partial(Prompter, trust_remote_code=plan.settings.trust_remote_code)
    open_tower = partial(_open_tower, plan, runner, reporter) if plan.runner == "fast" else None
    engine = LocalEngine(runner, info, loaded_model(plan, None), make_prompter, read_adapter, drafts, open_tower)
    try:
        for adapter in plan.adapters:
            engine.attach(loaded_model(plan, adapter))
        engine.tokenizer_info()  # With no adapter, this is what builds the tokenizer.
    except BaseException:
        engine.close()
        raise
    return engine


def prepare(plan: Plan, reporter: Reporter = SILENT) -> Plan:
    """Says what was chosen and how it runs, refuses a plan with errors, and fetches the base's files."""
    try:
        raise_errors(plan.problems)
        plan = planner.fetch(plan, reporter, weights=False)
        raise_errors(plan.problems)  # Some show only once the base is at hand.
    except LlmctlError:
        if not is_named(plan.settings) and (plan.adapters or plan.base.resolved):
            reporter.note(plan.reasons["model"])  # The user must first learn what the error is about.
        raise
    say = reporter.warn if plan.settings.intent.found == "starter" else reporter.note
    for line in introduction(plan):
        say(line)
    plan = planner.fetch_weights(plan, reporter)
    raise_errors(plan.problems)
    _report(plan.problems, reporter)
    return plan


def introduction(plan: Plan) -> list[str]:
    """Returns the lines that open a load: the models, and the precision and prompt of each, with guesses marked."""
    summary = plan.setup.summary()
    lines = [f"{plan.reasons['model'].removesuffix('.')}: {summary}."]
    for adapter in plan.adapters[1:]:
        adapter_summary = plan.models[adapter.name].setup.summary()
        if adapter_summary != summary:
            lines.append(f"{adapter.name}: {adapter_summary}.")
    return lines


def _report(problems: tuple[Problem, ...], reporter: Reporter) -> None:
    for problem in problems:
        say = reporter.warn if problem.severity == "warning" else reporter.note
        say(str(problem))


def _decide_drafts(plan: Plan, runner: Runner, reporter: Reporter) -> bool:
    """Returns whether to draft tokens. By default, that is done only where it cannot change an answer."""
    wanted = plan.settings.draft
    if not runner.can_undo:
        if wanted:
            reporter.note(f"--draft is left off: here the {plan.runner} runner cannot take a wrong guess back.")
        return False
    return runner.is_repeatable if wanted is None else wanted


def _make_runner(plan: Plan, reporter: Reporter) -> Runner:
    """Returns the plan's runner. If llmctl chose fp16 for it, it goes on in a wider type should that overflow."""
    if not _chose_fp16(plan):
        return _open_runner(plan, plan.precision.dtype, reporter)
    # fp16 is chosen for Apple's GPUs, which also have bf16, and for old cards, which do not.
    wider: Dtype = "bf16" if plan.device == "mps" else "fp32"
    return cast(Runner, WideningRunner(partial(_open_runner, plan, reporter=reporter), wider, reporter))


def _chose_fp16(plan: Plan) -> bool:
    """Returns whether the plan has fp16 though --dtype did not ask for it."""
    begun = plan.settings.intent.begun
    is_from_batch_record = begun is not None and begun.is_followed
    return plan.precision.dtype == "fp16" and (plan.settings.dtype == "auto" or is_from_batch_record)


def _open_runner(plan: Plan, dtype: Dtype, reporter: Reporter) -> Runner:
    """Loads the plan's base in `dtype`. It imports only the runner that is needed, since torch takes seconds."""
    runner_config = _config_in(dtype, plan)
    if plan.runner == "fast" and plan.device != "cpu":
        from llmctl.runners.fast.gpu.runner import GpuRunner

        return GpuRunner(runner_config, reporter)
    if plan.runner == "fast":
        from llmctl.runners.fast.cpu.runner import CpuRunner

        return CpuRunner(runner_config, reporter)
    if plan.base.is_classifier:
        from llmctl.runners.hf.classifier import ClassifierRunner

        return ClassifierRunner(runner_config, reporter)
    from llmctl.runners.hf.runner import TransformersRunner

    return TransformersRunner(runner_config, reporter)


def _config_in(dtype: Dtype, plan: Plan) -> RunnerConfig:
    return replace(plan.runner_config(), precision=replace(plan.precision, dtype=dtype))


def _open_tower(plan: Plan, runner: Runner, reporter: Reporter) -> "Tower":
    """Loads the vision tower and the projector in the fast runner's present dtype. Text alone never imports them."""
    from llmctl.runners.tower.tower import Tower

    reporter.note("Loading the vision tower, for the first image.")
    dtype = runner.dtype if isinstance(runner, WideningRunner) else plan.precision.dtype
    try:
        return Tower(_config_in(dtype, plan))
    except Unsupported as reason:
        message = f"The fast runner cannot read images with this model: {reason}."
        raise LlmctlError(message, "Start llmctl with --runner transformers.", code="images_unsupported") from reason


def _engine_info(plan: Plan, runner: Runner) -> EngineInfo:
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
        dtype=plan.precision.dtype,
    )
