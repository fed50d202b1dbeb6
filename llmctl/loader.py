"""The one loader: settings -> Plan -> Engine."""

from dataclasses import replace
from functools import partial

from llmctl.adapters.adapter import Adapter
from llmctl.bases.names import display_name
from llmctl.core.errors import LlmctlError, Problem, raise_errors
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import BASE
from llmctl.engine.base import Engine, EngineInfo
from llmctl.engine.local import LoadedModel, LocalEngine
from llmctl.fingerprint.model import of_weights
from llmctl.plan import Plan
from llmctl.planning import planner
from llmctl.planning.as_begun import as_begun
from llmctl.planning.backend import run_self_check
from llmctl.planning.images import for_images
from llmctl.planning.model_info import model_info
from llmctl.planning.selection import is_named
from llmctl.planning.training import trained_answers
from llmctl.prompts.prompter import Prompter
from llmctl.runners.base import Runner


def load(plan: Plan, reporter: Reporter = SILENT) -> Engine:
    """Carry out a plan, downloading the base if need be."""
    prepared = prepare(as_begun(plan, reporter), reporter)
    plan = run_self_check(prepared, reporter)
    _report(plan.problems[len(prepared.problems) :], reporter)
    try:
        return start(plan, _make_runner(plan, reporter), reporter)
    except LlmctlError as error:
        if not (
            error.code == "out_of_memory" and plan.cards and (plan.runner, plan.settings.runner) == ("fast", "auto")
        ):
            raise
        reporter.note(f"{error.message} Trying the transformers runner, which sets no memory aside.")
    plan = replace(plan, runner="transformers")  # Out here, no traceback holds the first one's weights.
    return start(plan, _make_runner(plan, reporter), reporter)


def start(plan: Plan, runner: Runner, reporter: Reporter = SILENT) -> Engine:
    """Returns an engine on a runner that holds a prepared plan's base."""
    weights = of_weights(plan.base)
    drafts = _drafts(plan, runner, reporter)

    def model_of(own: Plan, adapter: Adapter | None) -> LoadedModel:
        key = adapter.name if adapter else BASE
        facts = model_info(own, adapter, weights, is_first=own is plan)
        # Timing can hint at what drafts are made from, so a server takes no rows that it merely found.
        record = own.models[key].record if drafts else None
        answers = trained_answers(record, only_if_named=plan.settings.intent.serving) if record else ()
        return LoadedModel(key if adapter else info.base_name, adapter, own.models[key].prompt, facts, answers)

    def read_adapter(name: str, path: str) -> tuple[LoadedModel, list[str]]:
        late = planner.plan_adapter(plan, name, path)
        reporter.note(f"{name}: {late.setup.summary()}.")
        _report(late.problems, reporter)
        return model_of(late, late.adapters[0]), [str(problem) for problem in late.problems]

    info = _describe(plan, runner)
    make_prompter = partial(Prompter, trust_remote_code=plan.settings.trust_remote_code)
    open_image_runner = partial(_make_image_runner, plan, reporter)
    engine = LocalEngine(runner, info, model_of(plan, None), make_prompter, read_adapter, drafts, open_image_runner)
    try:
        for adapter in plan.adapters:
            engine.attach(model_of(plan, adapter))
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
        if (own := plan.models[adapter.name].setup.summary()) != summary:
            lines.append(f"{adapter.name}: {own}.")
    return lines


def _report(problems: tuple[Problem, ...], reporter: Reporter) -> None:
    for problem in problems:
        say = reporter.warn if problem.severity == "warning" else reporter.note
        say(str(problem))


def _drafts(plan: Plan, runner: Runner, reporter: Reporter) -> bool:
    if plan.settings.draft and not runner.can_undo:
        reporter.note(f"--draft is left off: here the {plan.runner} runner cannot take a wrong guess back.")
    return runner.can_undo and (runner.is_repeatable if plan.settings.draft is None else plan.settings.draft)


def _make_runner(plan: Plan, reporter: Reporter) -> Runner:
    """Imports only the runner that is needed."""
    if plan.runner == "fast" and plan.device != "cpu":
        from llmctl.runners.fast.gpu.runner import GpuRunner

        return GpuRunner(plan.runner_config(), reporter)
    if plan.runner == "fast":
        from llmctl.runners.fast.cpu.runner import CpuRunner

        return CpuRunner(plan.runner_config(), reporter)
    from llmctl.runners.hf.runner import TransformersRunner

    return TransformersRunner(plan.runner_config(), reporter)


def _make_image_runner(plan: Plan, reporter: Reporter) -> Runner:
    alone = "--runner transformers keeps one copy for both."
    reporter.note(f"Loading a second copy of the model, with its vision tower, for requests with images. {alone}")
    try:
        runner = _make_runner(for_images(plan), reporter)
    except LlmctlError as error:
        if error.code == "out_of_memory":
            raise LlmctlError(f"The copy for images does not fit on {plan.device}.", alone, code=error.code) from error
        raise
    if not runner.reads_images:
        runner.close()
        raise LlmctlError("This model has no vision tower that llmctl can give images to.", code="images_unsupported")
    return runner


def _describe(plan: Plan, runner: Runner) -> EngineInfo:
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
