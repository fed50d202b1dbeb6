"""Makes a Plan by taking each decision in turn, and downloads the files that the plan lacks.

`_decide` is the list of decisions. The functions above it are the ways in, and those below it are its steps.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llmctl.adapters.adapter import Adapter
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
from llmctl.files.folders import shown
from llmctl.plan import ModelPlan, Plan
from llmctl.planning import backend, defaults, rope, selection, strength, unsloth_4bit
from llmctl.planning.adapter_files import AdapterFiles, checkpoint_notes, read_adapters
from llmctl.planning.base_selection import check_same_base, choose_base
from llmctl.planning.findings import Findings
from llmctl.planning.memory_fit import choose_precision_and_placement
from llmctl.planning.model import ModelChoices, plan_adapter_on_base, plan_bare_base
from llmctl.planning.placement import place
from llmctl.planning.precision import choose_precision
from llmctl.planning.setup import model_setup, with_merged_setup
from llmctl.planning.training import Records
from llmctl.planning.weight_checks import with_weight_checks
from llmctl.settings import Settings, check_strength
from llmctl.settings.intent import LoadSettings, with_intent


def make_plan(settings: Settings, reporter: Reporter = SILENT) -> Plan:
    """Makes every decision about a load, without loading or downloading the base's weights.

    Faults of the folders become the plan's problems. Only an adapter or tokenizer named by Hub id is downloaded.
    """
    check_strength(settings.strength)
    chosen_settings, choice_reason = selection.choose_what_to_load(with_intent(settings))
    return _decide(chosen_settings, choice_reason, reporter)


def replan(plan: Plan, reporter: Reporter = SILENT) -> Plan:
    """Plans the same load afresh, after more has been found out about how its adapters were trained."""
    downloaded_folder = plan.base.folder if plan.base.hub else None
    return _decide(plan.settings, plan.reasons["choice"], reporter, downloaded_folder)


def fetch(plan: Plan, reporter: Reporter = SILENT, *, weights: bool = True) -> Plan:
    """Downloads the config and tokenizer of a base on a hub, and returns a new plan that is made with them.

    With `weights`, the weights are downloaded too, unless the new plan has an error. If the base is a local folder, or
    is wholly downloaded already, the plan is returned as it is.
    """
    base = plan.base
    if not base.hub or not base.resolved:
        return plan
    if _has_weights_on_disk(base) and base.config and plan.models[BASE].prompt.tokenizer:
        return plan
    folder = hub.download(HubName(base.resolved, base.revision, base.hub), hub.small_files, reporter)
    plan = _decide(plan.settings, plan.reasons["choice"], reporter, folder)
    return fetch_weights(plan, reporter) if weights else plan


def fetch_weights(plan: Plan, reporter: Reporter = SILENT) -> Plan:
    """Downloads the weights of a base on a hub, and returns the plan with the problems that they show.

    Call `fetch` first, for the config and tokenizer. Nothing is downloaded for a plan that has an error.
    """
    base = plan.base
    if not base.hub or not base.resolved or has_errors(plan.problems) or _has_weights_on_disk(base):
        return plan
    folder = hub.download(HubName(base.resolved, base.revision, base.hub), hub.model_files, reporter)
    plan = replace(plan, base=replace(base, folder=folder))
    weight_files(plan.base)  # Raises for a repository without weights in a format that we load.
    return with_weight_checks(plan)


def plan_adapter(plan: Plan, name: str, path: str | Path) -> Plan:
    """Plans an adapter that is to join an engine which is running `plan`. Raises if the adapter cannot join.

    The result has the running plan's base, precision and device, but only the new adapter and its own problems.
    """
    settings = plan.settings
    findings = Findings()

    # Read the adapter, and check that it was trained on the running base.
    located = selection.find_adapter(str(path), SILENT)
    records = Records(settings, {adapter.name: adapter.path for adapter in plan.adapters})
    files = AdapterFiles.read(name, located, records.for_adapter(name, located))
    findings.add(*records.problems, *files.problems, *files.record.problems)
    findings.add(*check_same_base(files, plan.base, is_base_given=selection.is_base_named(settings)))
    raise_errors(findings.problems)

    # Choose its prompt and sampling, as for an adapter that is named at the start.
    findings.add(*checkpoint_notes(files.adapter.path, str(path)))
    findings.add(*rope.check_late_adapter(plan, files))
    settings = _with_local_tokenizer(settings, findings, SILENT)
    model = plan_adapter_on_base(plan.base, files, settings, findings, SILENT)
    raise_errors(findings.problems)

    _check_fits_running_engine(plan, model, findings)
    raise_errors(findings.problems)

    base_precision = plan.models[BASE].setup.precision.of(plan.precision)
    late_plan = _with_models(plan, [model], base_precision, findings)
    return with_weight_checks(replace(late_plan, problems=findings.distinct_problems()))


def _decide(
    settings: LoadSettings, choice_reason: str, reporter: Reporter, downloaded_folder: Path | None = None
) -> Plan:
    """Takes every decision about a load, in order, and returns the plan. Each step depends on those before it.

    `settings` already name the adapters or the model, and `choice_reason` tells the user why those.
    `downloaded_folder` is where the small files of a base on a hub have been downloaded to, if they have.
    """
    findings = Findings()
    findings.explain("choice", choice_reason)

    # 1. The adapters, and what their files say of their training.
    adapter_files, bare_record = read_adapters(settings, findings, reporter)
    findings.add(*strength.check_has_adapter(settings))

    # 2. The base that they share, with its config and the RoPE scaling of training.
    base = choose_base(settings.model, adapter_files, findings)
    base, config_problems = with_config(replace(base, folder=downloaded_folder or base.folder), settings)
    findings.add(*config_problems)
    base = rope.with_trained_rope(settings, base, adapter_files, findings)

    # 3. Each model's prompt, images and sampling.
    is_downloaded = downloaded_folder is not None
    models = _plan_models(settings, base, adapter_files, bare_record, is_downloaded, findings, reporter)
    adapters = [model.adapter for model in models if model.adapter]
    findings.add(*_check_can_share_base(adapters))
    if not any(problem.code == unsloth_4bit.EXPERTS_CODE for problem in findings.problems):
        findings.add(*unsloth_4bit.check_base_experts(base))

    # 4. The quantisation, the device and the runner.
    placement, base_precision = choose_precision_and_placement(settings, base, models, findings)

    # 5. The context length.
    context = defaults.choose_context(settings, base, findings)
    findings.add(*defaults.check_threads(settings))

    findings.explain("model", _opening_sentence(adapters, base, choice_reason))
    plan = Plan(
        settings=settings,
        base=base,
        precision=placement.precision,
        device=placement.device,
        cards=tuple(placement.cards),
        runner=placement.runner,
        # ms-swift quantises only the language model.
        plain_towers=bool(adapter_files) and adapter_files[0].record.trainer_name == swift.NAME,
        context=context,
        reasons=findings.reasons,
        problems=findings.problems_by_severity(),
    )

    # 6. Each model's setup, which says what is known and what is a guess.
    plan = with_merged_setup(_with_models(plan, models, base_precision, findings))

    # 7. What an earlier self-check found on this card, and what the base's weights show if they are on disk.
    if not has_errors(plan.problems):
        plan = backend.as_remembered(plan)
    return with_weight_checks(plan)


def _plan_models(
    settings: LoadSettings,
    base: Base,
    adapter_files: Sequence[AdapterFiles],
    bare_record: TrainingRecord,
    is_downloaded: bool,
    findings: Findings,
    reporter: Reporter,
) -> list[ModelChoices]:
    """Returns the prompt and sampling of each adapter, and last of the bare base.

    `is_downloaded` says that the small files of a base on a hub have been fetched, so that no more will come.
    """
    settings = _with_local_tokenizer(settings, findings, reporter)
    if base.hub and base.folder and not is_downloaded and not selection.has_tokenizer(base.folder):
        # The cached copy is incomplete. Plan as if there were none, until `fetch` has brought the rest.
        base = replace(base, folder=None)

    models = []
    for files in adapter_files:
        with findings.about_adapter(files.adapter.name):
            models.append(plan_adapter_on_base(base, files, settings, findings, reporter))

    # The bare base's problems matter little when an adapter is the default, so they are then thrown away.
    bare = plan_bare_base(base, bare_record, settings, Findings() if models else findings)
    if models and not bare.prompt.tokenizer and base.folder and (is_downloaded or has_weights(base.folder)):
        # The base has no tokenizer of its own, and none will come. It borrows the first adapter's prompt.
        bare = replace(bare, prompt=models[0].prompt)
    return [*models, bare]


def _with_local_tokenizer(settings: LoadSettings, findings: Findings, reporter: Reporter) -> LoadSettings:
    """Returns the settings with --tokenizer turned into a folder on this machine, downloading it if need be.

    A tokenizer that cannot be found becomes an error, and is left out.
    """
    folder = None
    if settings.tokenizer:
        try:
            folder = selection.find_tokenizer(settings.tokenizer, reporter)
        except LlmctlError as error:
            findings.add(as_problem(error))
    return replace(settings, tokenizer=str(folder.absolute()) if folder else None)


def _check_can_share_base(adapters: Sequence[Adapter]) -> list[Problem]:
    """Returns an error if several adapters are loaded and one of them rewrites the base's weights, as PiSSA does."""
    rewriting = [adapter for adapter in adapters if adapter.rewrites_base]
    if not rewriting or len(adapters) == 1:
        return []
    message = f"{rewriting[0].name} changes the base's own weights, so it cannot share the base with other adapters."
    return [Problem("error", "runs_alone", message, "Run it by itself.")]


def _check_fits_running_engine(plan: Plan, model: ModelChoices, findings: Findings) -> None:
    """Adds the problems of running a late adapter with the quantisation and the runner that `plan` already uses.

    The usual choices are made again, as if options had fixed them at the running values. Only the problems are kept.
    """
    assert model.adapter
    with_running_quant = replace(plan.settings, quant=plan.precision.quant)
    choose_precision(with_running_quant, plan.base, [(model.adapter, model.record.precision)], findings)
    if plan.runner == "fast":
        with_running_runner = replace(plan.settings, runner="fast", device=plan.device)
        findings.add(*place(with_running_runner, plan.base, [model.adapter], plan.precision).problems)


def _with_models(
    plan: Plan, models: Sequence[ModelChoices], base_precision: Fact[Precision], findings: Findings
) -> Plan:
    """Returns the plan with these models in place of any that it had, each completed with its setup and problems."""
    model_plans = {
        model.name: ModelPlan(
            adapter=model.adapter,
            record=model.record,
            prompt=model.prompt,
            sampling=model.sampling,
            setup=model_setup(model, plan.base, base_precision, plan.settings),
            problems=tuple(findings.problems_by_adapter.get(model.name, ())),
        )
        for model in models
    }
    return replace(plan, models=model_plans)


def _opening_sentence(adapters: Sequence[Adapter], base: Base, choice_reason: str) -> str:
    """Returns the sentence that tells the user what is loaded, such as "Using out/lora (as named) on org/model."."""
    base_name = base.resolved
    if base_name and not base.hub:
        base_name = shown(Path(base_name))
    if not adapters:
        return f"Using {base_name or 'no model'} ({choice_reason})."
    adapter_paths = ", ".join(dict.fromkeys(shown(adapter.path) for adapter in adapters))  # Strengths share a path.
    return f"Using {adapter_paths} ({choice_reason}) on {base_name or 'an unknown base'}."


def _has_weights_on_disk(base: Base) -> bool:
    return base.folder is not None and has_weights(base.folder)
