"""Plans one model: an adapter, whether it is named at the start or loaded later, or the bare base."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.fit import fit
from llmctl.adapters.head import names_classifier_class
from llmctl.adapters.record import has_value_head
from llmctl.adapters.trainer_log import log_of
from llmctl.bases import minimind
from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError, Problem, as_problem, has_errors
from llmctl.core.facts import Fact
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE, Sampling
from llmctl.core.training import RAW_TEMPLATE, TrainingRecord
from llmctl.planning import defaults, images, precision, prompt_facts, unsloth_4bit
from llmctl.planning.adapter_files import AdapterFiles
from llmctl.planning.findings import Findings
from llmctl.planning.nearby_rows import with_nearby_rows
from llmctl.planning.stacking import stack_on_earlier_adapters
from llmctl.planning.strength import scale_adapter
from llmctl.prompts.choose import choose_prompt
from llmctl.prompts.spec import ImageSpec, PromptSpec
from llmctl.settings.intent import LoadSettings


@dataclass(frozen=True)
class ModelChoices:
    """What is decided about one model before the base's precision is. The planner then makes a ModelPlan of it."""

    adapter: Adapter | None  # None for the bare base.
    record: TrainingRecord  # With all that was found or guessed.
    prompt: PromptSpec
    sampling: Sampling

    @property
    def name(self) -> str:
        """The name that requests use for this model."""
        return self.adapter.name if self.adapter else BASE


def plan_adapter_on_base(
    base: Base, files: AdapterFiles, settings: LoadSettings, findings: Findings, reporter: Reporter
) -> ModelChoices:
    """Prepares an adapter's tensors for a base, guesses missing facts of training, and chooses prompt and sampling.

    `settings.tokenizer`, if set, must be a folder on this machine.
    """
    earlier_steps_failed = findings.has_errors
    adapter_is_sound = not has_errors(files.problems)
    if adapter_is_sound:
        files = _fit_to_base(files, base, settings, findings, reporter)
    adapter = files.adapter
    record = files.record
    may_have_head = adapter_is_sound and _may_have_head(base, adapter, record)
    if may_have_head and (with_head := _plan_head(base, adapter, record, settings, findings)):
        return with_head
    if not settings.intent.follows_batch:  # A resuming batch keeps to the facts that it began with.
        record = _with_guesses(record, adapter, base, settings, searches_for_rows=not earlier_steps_failed)
        findings.add(*(problem for problem in record.problems if problem not in files.record.problems))
    record = replace(record, precision=precision.trained_precision(adapter, record))
    if not earlier_steps_failed:  # Otherwise the faulty file may be the one that holds what is unknown.
        findings.add(*prompt_facts.check_prompt_is_known(settings, adapter.path, record))
    return _choose_prompt_and_sampling(base, adapter, record, settings, findings)


def plan_bare_base(base: Base, record: TrainingRecord, settings: LoadSettings, findings: Findings) -> ModelChoices:
    """Chooses the prompt and sampling of the base with no adapter."""
    if base.is_classifier and (with_head := _plan_head(base, None, record, settings, findings)):
        return with_head
    # A MiniMind checkpoint is named for its stage of training, and a pretrained one has seen no chat template.
    if base.checkpoint and base.config and base.checkpoint.name.startswith("pretrain") and not record.template:
        record = replace(record, template=Fact({"template": "pretrain"}, "recorded", base.checkpoint.name))
    return _choose_prompt_and_sampling(base, None, record, settings, findings)


def _may_have_head(base: Base, adapter: Adapter, record: TrainingRecord) -> bool:
    """Returns whether anything suggests that an adapter was trained with a head, saved or not."""
    has_head = adapter.head or has_value_head(find.folder_of(adapter.path))
    return bool(has_head or names_classifier_class(adapter.config) or record.head_kind or base.is_classifier)


def _plan_head(
    base: Base, adapter: Adapter | None, record: TrainingRecord, settings: LoadSettings, findings: Findings
) -> ModelChoices | None:
    """Plans a classifier, a regression or a reward model. Returns None if the model writes, or has an error."""
    from llmctl.planning import heads

    try:
        adapter = adapter and heads.with_trained_head(adapter, record, base, findings)
        if not base.is_classifier and not (adapter and adapter.head):
            return None
        record = heads.with_head_facts(record, adapter, base)
    except LlmctlError as error:
        findings.add(as_problem(error))
        return None
    if adapter:
        record = prompt_facts.with_likely_template(record, base)
        record = replace(record, precision=record.precision or precision.guess_from_weights(adapter, record))
        record = replace(record, precision=precision.trained_precision(adapter, record))
    assert record.head_input
    is_chat = record.head_input.value.is_chat
    if adapter and is_chat:
        findings.add(*prompt_facts.check_prompt_is_known(settings, adapter.path, record))
    has_template = is_chat or settings.template != "auto"
    prompt_settings = settings if has_template else replace(settings, template=RAW_TEMPLATE)
    prompt = _choose_text_prompt(prompt_settings, base, adapter, record, findings)
    if settings.intent.needs_images:
        findings.add(Problem("error", "images_unsupported", "llmctl gives no images to a model with a head."))
    findings.explain("images", "llmctl gives none to a model with a head")
    findings.explain("sampling", "a head draws nothing")
    prompt = heads.with_head(prompt, record, adapter, base, settings, findings)
    return ModelChoices(adapter, record, prompt, Sampling(temperature=0))


def trained_prompt(base: Base, adapter: Adapter, record: TrainingRecord, settings: LoadSettings) -> PromptSpec:
    """Returns the prompt of training according to a record, ignoring --template, --system and the like."""
    without_prompt_options = replace(settings, template="auto", system=None, strip_system=False, think=None)
    return _choose_text_prompt(without_prompt_options, base, adapter, record, Findings())


def _fit_to_base(
    files: AdapterFiles, base: Base, settings: LoadSettings, findings: Findings, reporter: Reporter
) -> AdapterFiles:
    """Returns `files` with the adapter as the runner needs it, and adds a problem for whatever does not fit the base.

    The adapter is scaled to its strength, and joined to any that it was trained on top of, which are not scaled. Its
    tensors then get the names of this base's modules.
    """
    if errors := unsloth_4bit.check_adapter_experts(files.adapter):
        findings.add(*errors)
        return files
    files = replace(files, record=unsloth_4bit.with_skipped_modules(settings, files, base, findings, reporter))
    files = replace(files, adapter=scale_adapter(files.adapter, settings, findings))
    stacked_adapter = stack_on_earlier_adapters(files, base, findings, reporter)
    fitted_adapter, problems = fit(stacked_adapter, base.config)
    findings.add(*problems)
    return replace(files, adapter=fitted_adapter)


def _with_guesses(
    record: TrainingRecord, adapter: Adapter, base: Base, settings: LoadSettings, searches_for_rows: bool
) -> TrainingRecord:
    """Returns the record with what no file states: the likeliest template and precision, and the training rows.

    The rows are looked for among the files near the run, by what the trainer's log says of them.
    """
    record = prompt_facts.with_likely_template(record, base)
    log = log_of(adapter.path) if searches_for_rows else None
    if log:
        prompt_for_record = partial(trained_prompt, base, adapter, settings=settings)
        record = with_nearby_rows(record, adapter.path, log, prompt_for_record, settings.trust_remote_code)
    return replace(record, precision=record.precision or precision.guess_from_weights(adapter, record))


def _choose_prompt_and_sampling(
    base: Base, adapter: Adapter | None, record: TrainingRecord, settings: LoadSettings, findings: Findings
) -> ModelChoices:
    """Chooses how a model's text and images are prepared, and its sampling defaults, from its completed record."""
    prompt = _choose_text_prompt(settings, base, adapter, record, findings)
    prompt = replace(prompt, images=_choose_and_check_images(settings, base, adapter, record, findings))
    adapter_folder = find.folder_of(adapter.path) if adapter else None
    sampling = defaults.choose_sampling(settings, record, adapter_folder, base.folder, findings)
    return ModelChoices(adapter, record, prompt, sampling)


def _choose_text_prompt(
    settings: LoadSettings, base: Base, adapter: Adapter | None, record: TrainingRecord, findings: Findings
) -> PromptSpec:
    """Returns a model's tokenizer, template, system prompt and stop tokens, and notes the reason for each."""
    base_folder = base.folder
    if base.checkpoint and base.config:  # A MiniMind checkpoint is a lone file, whose tokenizer lies elsewhere.
        try:
            base_folder = Path(settings.tokenizer) if settings.tokenizer else minimind.find_tokenizer(base.checkpoint)
            findings.add(*minimind.check_tokenizer(base_folder, base.config))
        except LlmctlError as error:
            findings.add(as_problem(error))
    adapter_folder = find.folder_of(adapter.path) if adapter and adapter.format != "minimind" else None
    spec, reasons, problems = choose_prompt(settings, adapter_folder, base_folder, record)
    for topic, reason in reasons.items():
        findings.explain(topic, reason)
    if not findings.has_errors:  # Otherwise these problems would only follow from the earlier error.
        findings.add(*problems)
    return spec


def _choose_and_check_images(
    settings: LoadSettings, base: Base, adapter: Adapter | None, record: TrainingRecord, findings: Findings
) -> ImageSpec | None:
    """Returns how a model's images are prepared, or None if it reads none.

    Adds a warning for image or audio tensors that go unused, and an error if images are needed and cannot be read.
    """
    spec, reason = images.choose_images(
        base, adapter, record, max_pixels=settings.max_pixels, as_in_0_1=settings.intent.follows_release
    )
    findings.explain("images", reason)
    is_base_on_disk = base.config and (base.folder or base.checkpoint)
    if not is_base_on_disk:
        return spec
    if adapter:
        findings.add(*images.check_unused_tower_tensors(adapter, reads_images=spec is not None))
    if settings.intent.needs_images and not spec:
        findings.add(Problem("error", "images_unsupported", f"This model reads no images: {reason}."))
    elif settings.max_pixels and not spec:
        findings.add(Problem("note", "max_pixels_unused", f"--max-pixels has no effect, since {reason}."))
    return spec
