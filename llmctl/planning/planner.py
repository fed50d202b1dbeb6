"""Puts the decisions together into a Plan, and downloads what it lacks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmctl.adapters import find
from llmctl.adapters.fit import fit
from llmctl.adapters.progress import read_progress
from llmctl.adapters.trainers import swift
from llmctl.bases import hub, minimind
from llmctl.bases.config import with_config
from llmctl.bases.names import HubName
from llmctl.bases.weights import has_weights, weight_files
from llmctl.errors import LlmctlError, Problem, as_problem, has_errors, raise_errors
from llmctl.folders import shown
from llmctl.plan import Adapter, Base, ImageSpec, Plan, Precision, PromptSpec, TrainingRecord
from llmctl.planning import choice, defaults, images, known, precision, restoring, rungs, uploads
from llmctl.planning.base_choice import AdapterFiles, check_config_base, check_same_base, choose_base
from llmctl.planning.placement import Placement, place, too_large
from llmctl.planning.setup import setup_of
from llmctl.planning.training import Records
from llmctl.planning.weight_checks import check_weights
from llmctl.prompts.choose import PromptRecord, choose_prompt
from llmctl.reporter import SILENT, Reporter
from llmctl.request import BASE, Sampling
from llmctl.settings import Settings
from llmctl.wording import size_text


@dataclass
class _Findings:
    reasons: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def add(self, topic: str, reason: str, problems: Sequence[Problem] = ()) -> None:
        self.reasons[topic] = reason
        self.problems += problems


def plan(settings: Settings, reporter: Reporter = SILENT) -> Plan:
    """Faults of the folders become the plan's problems. Only an adapter or tokenizer named by Hub id is downloaded."""
    chosen, why = choice.choose(settings)
    return check_weights(_plan(chosen, why, reporter))


def fetch(plan: Plan, reporter: Reporter = SILENT, *, weights: bool = True) -> Plan:
    """Download the base's small files and plan again; then, if that shows no error, download its weights."""
    base = plan.base
    if not base.hub or not base.resolved:
        return plan
    if base.folder and has_weights(base.folder) and base.config and plan.prompts[BASE].tokenizer:
        return plan
    name = HubName(base.resolved, base.revision, base.hub)
    folder = hub.download(name, hub.small_files, reporter)
    plan = _plan(plan.settings, plan.reasons["choice"], reporter, folder)
    if not weights or has_errors(plan.problems) or has_weights(folder):
        return check_weights(plan)
    folder = hub.download(name, hub.model_files, reporter)
    plan = replace(plan, base=replace(plan.base, folder=folder))
    weight_files(plan.base)  # Raises for a repository without weights in a format that we load.
    return check_weights(plan)


def plan_adapter(plan: Plan, name: str, path: str | Path) -> Plan:
    """A running plan with just one other adapter, and just that adapter's problems. Raises its errors."""
    located = choice.find_adapter(str(path), SILENT)
    records = Records(plan.settings.trained_with, {adapter.name: adapter.path for adapter in plan.adapters})
    source = AdapterFiles.read(name, located, records.of(name, located))
    problems = [*records.problems, *source.problems, *source.record.problems]
    problems += check_same_base(source, plan.base, given=True)
    raise_errors(problems)
    found = _Findings(problems=problems + _progress_notes(source.adapter.path, str(path)))
    running = [record.rope.value for record in plan.records.values() if record.rope]
    problems = _fit(plan.settings, source, plan.base, SILENT)
    problems += restoring.check_rope(plan.settings, plan.base, source, running)
    problems += known.check_unknowns(plan.settings, source.adapter.path, source.record, plan.base)
    trained = precision.trained_precision(source.adapter, source.record)
    problems += precision.choose_precision(
        replace(plan.settings, quant=plan.precision.quant), plan.base, [(source.adapter, trained)]
    )[1]
    if plan.runner == "fast":
        as_running = replace(plan.settings, runner="fast", device=plan.device)
        problems += place(as_running, plan.base, [source.adapter], plan.precision).problems
    raise_errors(problems)
    found.problems += problems
    spec = _prompt(_with_tokenizer(plan.settings, found, SILENT), plan.base, source, found)
    raise_errors(found.problems)
    sampling = _sampling(plan.settings, plan.base, source.adapter, found)
    own_problems = tuple(dict.fromkeys(found.problems))
    alone = replace(
        plan,
        adapters=(source.adapter,),
        prompts={name: spec},
        defaults={name: sampling},
        records={name: source.record},
        problems=own_problems,
    )
    return check_weights(replace(alone, setups={name: setup_of(alone, name)}))


def _plan(settings: Settings, why: str, reporter: Reporter, downloaded: Path | None = None) -> Plan:
    found = _Findings({"choice": why})
    sources, bare_record = _read_adapters(settings, found, reporter)
    is_read = not has_errors(found.problems)  # Otherwise the faulty file may be the one that holds what is unknown.
    base, reason, problems = choose_base(settings.model, sources)
    found.add("base", reason, problems)
    base, problems = with_config(replace(base, folder=downloaded or base.folder), settings)
    found.problems += problems
    base, problems = restoring.with_rope(settings, base, sources)
    found.problems += problems
    for source in sources:
        if not has_errors(source.problems):
            found.problems += _fit(settings, source, base, reporter)
        if is_read:
            found.problems += known.check_unknowns(settings, source.adapter.path, source.record, base)
    adapters = tuple(source.adapter for source in sources)
    found.problems += _check_company(adapters)
    if not any(problem.code == uploads.EXPERTS for problem in found.problems):
        found.problems += uploads.check_base(base)
    placement = _place(settings, base, sources, found)

    prompting = _with_tokenizer(settings, found, reporter)
    awaited = base.hub and base.folder and not downloaded and not choice.has_tokenizer(base.folder)
    at_hand = replace(base, folder=None) if awaited else base
    prompts = {source.adapter.name: _prompt(prompting, at_hand, source, found) for source in sources}
    bare = _Findings() if sources else found  # The bare base's troubles matter little when an adapter is the default.
    prompts[BASE] = _prompt(prompting, at_hand, None, bare, bare_record)
    if sources and not prompts[BASE].tokenizer and base.folder and (downloaded or has_weights(base.folder)):
        prompts[BASE] = prompts[adapters[0].name]

    sampling = {adapter.name: _sampling(settings, base, adapter, found) for adapter in adapters}
    sampling[BASE] = _sampling(settings, base, None, found)
    context, reason, problems = defaults.choose_context(settings, base)
    found.add("context", reason, problems + defaults.check_threads(settings))
    found.reasons["model"] = _sentence(adapters, base, why)
    order = ("error", "warning", "note")
    planned = Plan(
        settings=settings,
        base=base,
        adapters=adapters,
        precision=placement.precision,
        device=placement.device,
        cards=tuple(placement.cards),
        runner=placement.runner,
        plain_towers=bool(sources) and known.trainer_of(sources[0].record) == swift.NAME,
        prompts=prompts,
        defaults=sampling,
        records={source.adapter.name: source.record for source in sources} | {BASE: bare_record},
        context=context,
        reasons=found.reasons,
        problems=tuple(sorted(dict.fromkeys(found.problems), key=lambda problem: order.index(problem.severity))),
    )
    planned = replace(planned, setups={name: setup_of(planned, name) for name in prompts})
    return planned if has_errors(planned.problems) else rungs.as_remembered(planned)


def _read_adapters(
    settings: Settings, found: _Findings, reporter: Reporter
) -> tuple[list[AdapterFiles], TrainingRecord]:
    """The adapters, and the bare base's record."""
    paths: dict[choice.Named, Path] = {}
    for named in choice.name_adapters(settings.adapters):
        try:
            paths[named] = choice.find_adapter(named.source, reporter)
        except LlmctlError as error:
            found.problems.append(_with_origin(as_problem(error), settings))
    records = Records(settings.trained_with, {named.name: path for named, path in paths.items()})
    sources = [AdapterFiles.read(named.name, path, records.of(named.name, path)) for named, path in paths.items()]
    for named, source in zip(paths, sources, strict=True):
        path = source.adapter.path
        problems, of_run = source.problems + _progress_notes(path, named.source), list(source.record.problems)
        if len(settings.adapters) > 1 or found.reasons["choice"] != "as named":
            problems = [_with_path(problem, path) for problem in problems]
            of_run = [_with_path(problem, find.run_of(path)) for problem in of_run]
        found.problems += problems + of_run + check_config_base(source)
    bare = TrainingRecord() if settings.adapters else records.of_base()
    found.problems += [*records.problems, *bare.problems]
    return sources, bare


def _fit(settings: Settings, source: AdapterFiles, base: Base, reporter: Reporter) -> list[Problem]:
    """Makes the source's adapter the one that the runner gets."""
    if refusal := uploads.check_adapter(source.adapter):
        return refusal
    source.record, of_upload = uploads.with_skipped_modules(settings, source, base, reporter)
    source.adapter, of_earlier = restoring.with_earlier(source, base, reporter)
    source.adapter, misfits = fit(source.adapter, base.config)
    return of_upload + of_earlier + misfits


def _with_origin(problem: Problem, settings: Settings) -> Problem:
    return (
        replace(problem, message=f"{problem.message} It is named in {settings.origin}.") if settings.origin else problem
    )


def _with_path(problem: Problem, path: Path) -> Problem:
    return problem if path.name in problem.message else replace(problem, message=f"{shown(path)}: {problem.message}")


def _progress_notes(path: Path, named: str) -> list[Problem]:
    """For a run folder that stands for its last checkpoint."""
    if not find.is_checkpoint(path) or path.name in named:
        return []
    progress, notes = read_progress(path), []
    if not progress.finished:
        message = f"Training is unfinished: {path.name} is at step {progress.step} of {progress.max_steps}."
        notes.append(Problem("note", "unfinished", message))
    if progress.best and progress.best.name != path.name:
        message = f"{path.name} is the last checkpoint, but training found {progress.best.name} the best."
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


def _place(settings: Settings, base: Base, sources: Sequence[AdapterFiles], found: _Findings) -> Placement:
    adapters = (
        [] if has_errors(found.problems) else [source.adapter for source in sources]
    )  # Runners expect sound ones.
    trained = [(s.adapter, precision.trained_precision(s.adapter, s.record)) for s in sources]
    evidence, problems = precision.choose_precision(settings, base, trained)
    placement = place(settings, base, adapters, evidence.precision if evidence else Precision())
    if evidence:
        reason, guess = evidence.reason, evidence.guess
    else:
        guess, reason = _needs_quantising(settings, placement)
        if guess:
            placement = place(settings, base, adapters, Precision(quant="nf4"))
        if sources:
            reason = f"a guess, as training left no record: {reason}; {precision.PROBE}"
    if guess:
        problems.append(
            Problem("note", "quant_guess", f"The base is quantised to {placement.precision.quant}: {reason}.")
        )
    if not placement.fits:
        problems.append(too_large(settings, placement))
    found.add("quant", reason, problems + placement.problems)
    found.reasons |= placement.reasons
    return placement


def _needs_quantising(settings: Settings, unquantised: Placement) -> tuple[bool, str]:
    """With a reason. A card's free memory changes from run to run, and a batch must go on as it began."""
    needed, room = unquantised.needed or 0, unquantised.memory
    if unquantised.cards and settings.resumed_quant in ("nf4", "none"):
        return settings.resumed_quant == "nf4", "the batch began that way"
    if unquantised.cards and settings.resumed_quant:  # 0.1.0 kept no record, and went by the cards' whole memory.
        room = sum(card.total_memory for card in unquantised.cards)
    if needed > room:
        return True, f"unquantised it needs about {size_text(needed)} of {size_text(room)}"
    return False, "it fits in memory unquantised" if needed else "the base's size is unknown"


def _with_tokenizer(settings: Settings, found: _Findings, reporter: Reporter) -> Settings:
    """Settings whose `tokenizer`, if any, is a folder on this machine."""
    try:
        folder = choice.find_tokenizer(settings.tokenizer, reporter) if settings.tokenizer else None
    except LlmctlError as error:
        found.problems.append(as_problem(error))
        folder = None
    return replace(settings, tokenizer=str(folder.absolute()) if folder else None)


def _prompt(
    settings: Settings, base: Base, source: AdapterFiles | None, found: _Findings, bare: TrainingRecord | None = None
) -> PromptSpec:
    record = known.prompt_record(source.record if source else bare or TrainingRecord())
    base_folder = base.folder
    if base.checkpoint and base.config:
        if base.checkpoint.name.startswith("pretrain") and not source and not record.template:
            record = PromptRecord(template="pretrain", trainer="MiniMind", source=base.checkpoint.name)
        try:
            base_folder = Path(settings.tokenizer) if settings.tokenizer else minimind.find_tokenizer(base.checkpoint)
            found.problems += minimind.check_tokenizer(base_folder, base.config)
        except LlmctlError as error:
            found.problems.append(as_problem(error))
    has_folder = source and source.adapter.format != "minimind"
    folder = find.folder_of(source.adapter.path) if source and has_folder else None
    spec, reasons, problems = choose_prompt(settings, folder, base_folder, record)
    found.reasons = reasons | found.reasons  # Those of the default adapter come first, and stay.
    if not has_errors(found.problems):
        found.problems += problems
    return replace(spec, images=_images(settings, base, source, found, bare))


def _images(
    settings: Settings, base: Base, source: AdapterFiles | None, found: _Findings, bare: TrainingRecord | None
) -> ImageSpec | None:
    adapter, record = (source.adapter, source.record) if source else (None, bare or TrainingRecord())
    spec, reason = images.choose_images(base, adapter, record)
    found.reasons.setdefault("images", reason)
    if base.config and (base.folder or base.checkpoint):
        found.problems += images.unused_towers(adapter, spec) if adapter else ()
        if settings.only_images and not spec:
            found.problems.append(Problem("error", "images_unsupported", f"This model reads no images: {reason}."))
    return spec


def _sampling(settings: Settings, base: Base, adapter: Adapter | None, found: _Findings) -> Sampling:
    own = find.folder_of(adapter.path) if adapter else None
    sampling, reason, problems = defaults.choose_sampling(settings, [own, base.folder])
    found.add("sampling", found.reasons.get("sampling", reason), problems)  # The default model's reason stays.
    return sampling


def _sentence(adapters: Sequence[Adapter], base: Base, why: str) -> str:
    model = base.resolved if base.hub or not base.resolved else shown(Path(base.resolved))
    if not adapters:
        return f"Using {model or 'no model'} ({why})."
    return f"Using {', '.join(shown(adapter.path) for adapter in adapters)} ({why}) on {model or 'an unknown base'}."
