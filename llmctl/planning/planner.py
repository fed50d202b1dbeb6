"""Puts the decisions together into a Plan, and downloads what it lacks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.progress import read_progress
from llmctl.adapters.trainers import swift
from llmctl.bases import hub
from llmctl.bases.base import Base
from llmctl.bases.config import with_config
from llmctl.bases.names import HubName
from llmctl.bases.weights import has_weights, weight_files
from llmctl.core.errors import LlmctlError, Problem, as_problem, has_errors, raise_errors
from llmctl.core.facts import Fact
from llmctl.core.precision import Precision
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import BASE
from llmctl.core.training import TrainingRecord
from llmctl.core.wording import size_text
from llmctl.files.folders import shown
from llmctl.plan import ModelPlan, Plan
from llmctl.planning import backend, defaults, precision, restoring, selection, unsloth_uploads, verified
from llmctl.planning.base_selection import AdapterFiles, check_config_base, check_same_base, choose_base
from llmctl.planning.model import Findings, ModelChoices, plan_adapter_on, plan_bare
from llmctl.planning.placement import Placement, place, too_large
from llmctl.planning.setup import NO_RECORD, setup_of, with_merged_setup
from llmctl.planning.training import Records
from llmctl.planning.weight_checks import check_weights
from llmctl.settings import Settings
from llmctl.settings.intent import LoadSettings, with_intent

_PROBE = "`llmctl inspect-adapter --probe ROWS` tests it"
_SEVERITIES = ("error", "warning", "note")


def make_plan(settings: Settings, reporter: Reporter = SILENT) -> Plan:
    """Makes every decision about a load, without the base's weights.

    Faults of the folders become the plan's problems. Only an adapter or tokenizer named by Hub id is downloaded.
    """
    chosen, why = selection.choose(with_intent(settings))
    return check_weights(_plan(chosen, why, reporter))


def replan(plan: Plan, reporter: Reporter = SILENT) -> Plan:
    """Plans a load afresh, after more has been found out about its adapters."""
    downloaded = plan.base.folder if plan.base.hub else None
    return check_weights(_plan(plan.settings, plan.reasons["choice"], reporter, downloaded))


def fetch(plan: Plan, reporter: Reporter = SILENT, *, weights: bool = True) -> Plan:
    """Downloads the base's small files and plans again; then, if that shows no error, downloads its weights."""
    base = plan.base
    if not base.hub or not base.resolved:
        return plan
    if base.folder and has_weights(base.folder) and base.config and plan.models[BASE].prompt.tokenizer:
        return plan
    folder = hub.download(HubName(base.resolved, base.revision, base.hub), hub.small_files, reporter)
    plan = check_weights(_plan(plan.settings, plan.reasons["choice"], reporter, folder))
    return fetch_weights(plan, reporter) if weights else plan


def fetch_weights(plan: Plan, reporter: Reporter = SILENT) -> Plan:
    """Downloads the weights of a base whose small files have been fetched, unless the plan has an error."""
    base = plan.base
    if not base.hub or not base.resolved or has_errors(plan.problems) or (base.folder and has_weights(base.folder)):
        return plan
    folder = hub.download(HubName(base.resolved, base.revision, base.hub), hub.model_files, reporter)
    plan = replace(plan, base=replace(base, folder=folder))
    weight_files(plan.base)  # Raises for a repository without weights in a format that we load.
    return check_weights(plan)


def plan_adapter(plan: Plan, name: str, path: str | Path) -> Plan:
    """Returns a running plan with just one other adapter, and just that adapter's problems. Raises its errors."""
    settings, base = plan.settings, plan.base
    located = selection.find_adapter(str(path), SILENT)
    records = Records(settings, {adapter.name: adapter.path for adapter in plan.adapters})
    source = AdapterFiles.read(name, located, records.of(name, located))
    findings = Findings(problems=[*records.problems, *source.problems, *source.record.problems])
    findings.problems += check_same_base(source, base, given=selection.is_base_named(settings))
    raise_errors(findings.problems)
    findings.problems += _progress_notes(source.adapter.path, str(path))
    running = [model.record.rope.value for model in plan.models.values() if model.record.rope]
    findings.problems += restoring.check_rope(settings, base, source, running)
    model = plan_adapter_on(base, source, _with_tokenizer(settings, findings, SILENT), findings, SILENT)
    raise_errors(findings.problems)
    findings.problems += _check_joining(plan, model)
    raise_errors(findings.problems)
    shared = plan.models[BASE].setup.precision.of(plan.precision)
    return check_weights(
        replace(_with_models(plan, [model], shared, findings), problems=tuple(dict.fromkeys(findings.problems)))
    )


def _check_joining(plan: Plan, model: ModelChoices) -> list[Problem]:
    """Checks an adapter against the precision and the runner that a running plan has settled."""
    assert model.adapter
    as_running = replace(plan.settings, quant=plan.precision.quant)
    _, problems = precision.choose_precision(as_running, plan.base, [(model.adapter, model.record.precision)])
    if plan.runner == "fast":
        as_running = replace(plan.settings, runner="fast", device=plan.device)
        problems += place(as_running, plan.base, [model.adapter], plan.precision).problems
    return problems


def _plan(settings: LoadSettings, why: str, reporter: Reporter, downloaded: Path | None = None) -> Plan:
    findings = Findings({"choice": why})
    sources, bare_record = _read_adapters(settings, findings, reporter)
    base = _choose_base(settings, sources, downloaded, findings)
    models = _plan_models(settings, base, sources, bare_record, bool(downloaded), findings, reporter)
    adapters = [model.adapter for model in models if model.adapter]
    findings.problems += _check_company(adapters)
    if not any(problem.code == unsloth_uploads.EXPERTS for problem in findings.problems):
        findings.problems += unsloth_uploads.check_base(base)
    placement, chosen_precision = _place(settings, base, models, findings)
    context, reason, problems = defaults.choose_context(settings, base)
    findings.add("context", reason, problems + defaults.check_threads(settings))
    findings.add("model", _sentence(adapters, base, why))
    by_severity = sorted(dict.fromkeys(findings.problems), key=lambda problem: _SEVERITIES.index(problem.severity))
    planned = Plan(
        settings=settings,
        base=base,
        precision=placement.precision,
        device=placement.device,
        cards=tuple(placement.cards),
        runner=placement.runner,
        plain_towers=bool(sources) and sources[0].record.trainer_name == swift.NAME,
        context=context,
        reasons=findings.reasons,
        problems=tuple(by_severity),
    )
    planned = with_merged_setup(_with_models(planned, models, chosen_precision, findings))
    return planned if has_errors(planned.problems) else backend.as_remembered(planned)


def _with_models(
    plan: Plan, models: Sequence[ModelChoices], shared_precision: Fact[Precision], findings: Findings
) -> Plan:
    """Returns the plan with these models in place of its own."""
    planned = {
        model.name: ModelPlan(
            adapter=model.adapter,
            record=model.record,
            prompt=model.prompt,
            sampling=model.sampling,
            setup=setup_of(model, shared_precision, plan.settings),
            problems=tuple(findings.problems_of.get(model.name, ())),
        )
        for model in models
    }
    return replace(plan, models=planned)


def _choose_base(
    settings: Settings, sources: Sequence[AdapterFiles], downloaded: Path | None, findings: Findings
) -> Base:
    """Returns the base, with its config and the RoPE scaling of training."""
    base, reason, problems = choose_base(settings.model, sources)
    findings.add("base", reason, problems)
    base, problems = with_config(replace(base, folder=downloaded or base.folder), settings)
    findings.problems += problems
    base, problems = restoring.with_rope(settings, base, sources)
    findings.problems += problems
    return base


def _plan_models(
    settings: LoadSettings,
    base: Base,
    sources: Sequence[AdapterFiles],
    bare_record: TrainingRecord,
    is_downloaded: bool,
    findings: Findings,
    reporter: Reporter,
) -> list[ModelChoices]:
    """Plans each adapter, and last the bare base."""
    settings = _with_tokenizer(settings, findings, reporter)
    is_awaited = base.hub and base.folder and not is_downloaded and not selection.has_tokenizer(base.folder)
    at_hand = replace(base, folder=None) if is_awaited else base
    models = []
    for source in sources:
        with findings.about(source.adapter.name):
            models.append(plan_adapter_on(at_hand, source, settings, findings, reporter))
    # The bare base's troubles matter little when an adapter is the default.
    bare = plan_bare(at_hand, bare_record, settings, Findings() if sources else findings)
    if models and not bare.prompt.tokenizer and base.folder and (is_downloaded or has_weights(base.folder)):
        bare = replace(bare, prompt=models[0].prompt)
    return [*models, bare]


def _read_adapters(
    settings: LoadSettings, findings: Findings, reporter: Reporter
) -> tuple[list[AdapterFiles], TrainingRecord]:
    """The adapters, and the bare base's record."""
    paths: dict[selection.Named, Path] = {}
    for named in selection.name_adapters(settings.adapters):
        try:
            paths[named] = selection.find_adapter(named.source, reporter)
        except LlmctlError as error:
            findings.problems.append(_with_origin(as_problem(error), settings))
    records = Records(settings, {named.name: path for named, path in paths.items()})
    sources = [AdapterFiles.read(named.name, path, records.of(named.name, path)) for named, path in paths.items()]
    for named, source in zip(paths, sources, strict=True):
        path = source.adapter.path
        problems, of_run = source.problems + _progress_notes(path, named.source), list(source.record.problems)
        if len(settings.adapters) > 1 or not selection.is_named(settings):
            problems = [_with_path(problem, path) for problem in problems]
            of_run = [_with_path(problem, find.run_of(path)) for problem in of_run]
        with findings.about(named.name):
            findings.problems += problems + of_run + check_config_base(source)
    bare = TrainingRecord() if settings.adapters else records.of_base()
    findings.problems += [*records.problems, *bare.problems]
    return sources, bare


def _with_origin(problem: Problem, settings: LoadSettings) -> Problem:
    return (
        replace(problem, message=f"{problem.message} It is named in {settings.intent.origin}.")
        if settings.intent.origin
        else problem
    )


def _with_path(problem: Problem, path: Path) -> Problem:
    return problem if path.name in problem.message else replace(problem, message=f"{shown(path)}: {problem.message}")


def _progress_notes(path: Path, named: str) -> list[Problem]:
    """Says what there is to know about the last checkpoint, where a run's folder stands for that."""
    name = find.step_folder(path).name
    if not find.is_checkpoint(path) or name in named:
        return []
    progress = read_progress(path)
    notes = []
    if not progress.finished:
        message = f"Training is unfinished: {name} is at step {progress.step} of {progress.max_steps}."
        notes.append(Problem("note", "unfinished", message))
    if progress.best and progress.best.name != name:
        message = f"{name} is the last checkpoint, but training found {progress.best.name} the best."
        notes.append(
            Problem("note", "best_checkpoint", message, f"For that one, give --adapter {shown(progress.best)}")
        )
    return notes


def _check_company(adapters: Sequence[Adapter]) -> list[Problem]:
    alone = next((adapter for adapter in adapters if adapter.rewrites_base), None)
    if not alone or len(adapters) == 1:
        return []
    message = f"{alone.name} changes the base's own weights, so it cannot share the base with other adapters."
    return [Problem("error", "runs_alone", message, "Run it by itself.")]


def _place(
    settings: LoadSettings, base: Base, models: Sequence[ModelChoices], findings: Findings
) -> tuple[Placement, Fact[Precision]]:
    """Chooses the precision, the device and the runner. Also returns how the precision is known."""
    trained = [(model.adapter, model.record.precision) for model in models if model.adapter]
    adapters = [] if findings.has_errors else [adapter for adapter, _ in trained]  # Runners expect sound ones.
    chosen, problems = precision.choose_precision(settings, base, trained)
    placement = place(settings, base, adapters, chosen.value if chosen else Precision())
    if chosen:
        is_untested = chosen.is_guess and chosen.source not in ("--probe", verified.BY_LOSS)
        reason = f"{chosen.reason}; {_PROBE}" if is_untested else chosen.reason
    else:
        needs_quantising, reason = _needs_quantising(settings, placement)
        if needs_quantising:
            placement = place(settings, base, adapters, Precision(quant="nf4"))
            chosen = Fact(placement.precision, "guessed", "the memory that it needs")
        elif trained:
            chosen = Fact(placement.precision, "guessed", NO_RECORD)
        else:
            chosen = Fact(placement.precision, "recorded", "the base's files")
        if trained:
            reason = f"a guess, as training left no record: {reason}; {_PROBE}"
    if chosen.is_guess and placement.precision.quant != "none":
        message = f"The base is quantised to {placement.precision.quant}: {reason}."
        problems.append(Problem("note", "quant_guess", message))
    if not placement.fits:
        problems.append(too_large(settings, placement))
    findings.add("quant", reason, problems + placement.problems)
    findings.reasons |= placement.reasons
    return placement, chosen.of(placement.precision)


def _needs_quantising(settings: LoadSettings, unquantised: Placement) -> tuple[bool, str]:
    """Returns whether a base of unknown precision must be quantised to fit, and the reason.

    A card's free memory changes from run to run, and a batch must go on as it began.
    """
    needed = unquantised.needed or 0
    room = unquantised.memory
    if unquantised.cards and settings.intent.begun and settings.intent.begun.quant in ("nf4", "none"):
        return settings.intent.begun.quant == "nf4", "the batch began that way"
    if unquantised.cards and settings.intent.begun:  # 0.1.0 kept no record, and went by the cards' whole memory.
        room = sum(card.total_memory for card in unquantised.cards)
    if needed > room:
        return True, f"unquantised it needs about {size_text(needed)} of {size_text(room)}"
    return False, "it fits in memory unquantised" if needed else "the base's size is unknown"


def _with_tokenizer(settings: LoadSettings, findings: Findings, reporter: Reporter) -> LoadSettings:
    """Settings whose `tokenizer`, if any, is a folder on this machine."""
    try:
        folder = selection.find_tokenizer(settings.tokenizer, reporter) if settings.tokenizer else None
    except LlmctlError as error:
        findings.problems.append(as_problem(error))
        folder = None
    return replace(settings, tokenizer=str(folder.absolute()) if folder else None)


def _sentence(adapters: Sequence[Adapter], base: Base, why: str) -> str:
    model = base.resolved if base.hub or not base.resolved else shown(Path(base.resolved))
    if not adapters:
        return f"Using {model or 'no model'} ({why})."
    return f"Using {', '.join(shown(adapter.path) for adapter in adapters)} ({why}) on {model or 'an unknown base'}."
