"""Plans one model: an adapter, whether it is named at the start or loaded later, or the bare base."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.fit import fit
from llmctl.adapters.trainer_log import log_of
from llmctl.bases import minimind
from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError, Problem, as_problem, has_errors
from llmctl.core.facts import Fact
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE, Sampling
from llmctl.core.training import TrainingRecord
from llmctl.planning import defaults, images, precision, prompt_facts, restoring, unsloth_uploads
from llmctl.planning.base_selection import AdapterFiles
from llmctl.planning.nearby_rows import with_nearby_rows
from llmctl.prompts.choose import choose_prompt
from llmctl.prompts.spec import ImageSpec, PromptSpec
from llmctl.settings import Settings
from llmctl.settings.intent import LoadSettings


@dataclass
class Findings:
    """Collects the reasons and problems of a plan while it is made."""

    reasons: dict[str, str] = field(default_factory=dict)  # By topic.
    problems: list[Problem] = field(default_factory=list)
    problems_of: dict[str, list[Problem]] = field(default_factory=dict)  # By adapter.

    @contextmanager
    def about(self, adapter: str) -> Iterator[None]:
        """Takes the problems that are found meanwhile to be this adapter's own."""
        earlier = len(self.problems)
        yield
        self.problems_of.setdefault(adapter, []).extend(self.problems[earlier:])

    def add(self, topic: str, reason: str, problems: Sequence[Problem] = ()) -> None:
        """Notes a decision. The first reason for a topic stays, since the default model is planned first."""
        self.reasons.setdefault(topic, reason)
        self.problems += problems

    @property
    def has_errors(self) -> bool:
        return has_errors(self.problems)


@dataclass(frozen=True)
class ModelChoices:
    adapter: Adapter | None  # None for the bare base.
    record: TrainingRecord  # With all that was found or guessed.
    prompt: PromptSpec
    sampling: Sampling

    @property
    def name(self) -> str:
        return self.adapter.name if self.adapter else BASE


def plan_adapter_on(
    base: Base, source: AdapterFiles, settings: LoadSettings, findings: Findings, reporter: Reporter
) -> ModelChoices:
    """Fits an adapter to its base, completes its record, and chooses its prompt and sampling.

    `settings.tokenizer`, if set, must be a folder on this machine.
    """
    is_readable = not findings.has_errors
    if not has_errors(source.problems):
        source = _fitted(source, base, settings, findings, reporter)
    adapter = source.adapter
    record = source.record
    if not (settings.intent.begun and settings.intent.begun.is_followed):
        record = _completed(record, adapter, base, settings, reads_rows=is_readable)
        findings.problems += [problem for problem in record.problems if problem not in source.record.problems]
    record = replace(record, precision=precision.trained_precision(adapter, record))
    if is_readable:  # Otherwise the faulty file may be the one that holds what is unknown.
        findings.problems += prompt_facts.check_unknowns(settings, adapter.path, record)
    return _planned(base, adapter, record, settings, findings)


def plan_bare(base: Base, record: TrainingRecord, settings: LoadSettings, findings: Findings) -> ModelChoices:
    """Chooses the prompt and sampling of the base with no adapter."""
    if base.checkpoint and base.config and base.checkpoint.name.startswith("pretrain") and not record.template:
        record = replace(record, template=Fact({"template": "pretrain"}, "recorded", base.checkpoint.name))
    return _planned(base, None, record, settings, findings)


def trained_prompt(base: Base, adapter: Adapter, record: TrainingRecord, settings: LoadSettings) -> PromptSpec:
    """Returns the prompt that a record stands for, whatever the options say of the template and the system prompt."""
    unflagged = replace(settings, template="auto", system=None, strip_system=False, think=None)
    return _prompt(unflagged, base, adapter, record, Findings())


def _completed(
    record: TrainingRecord, adapter: Adapter, base: Base, settings: LoadSettings, reads_rows: bool
) -> TrainingRecord:
    """Adds to a record what no file states: the likeliest template and precision, and the rows that fit the log."""
    record = prompt_facts.with_likely_template(record, base)
    if reads_rows and (log := log_of(adapter.path)):
        prompt_of = partial(trained_prompt, base, adapter, settings=settings)
        record = with_nearby_rows(record, adapter.path, log, prompt_of, settings.trust_remote_code)
    return replace(record, precision=record.precision or precision.hinted_by_weights(adapter, record))


def _fitted(
    source: AdapterFiles, base: Base, settings: Settings, findings: Findings, reporter: Reporter
) -> AdapterFiles:
    """Returns the source with the adapter that the runner gets: joined to any earlier ones, and keyed for this base."""
    if refusal := unsloth_uploads.check_adapter(source.adapter):
        findings.problems += refusal
        return source
    record, of_upload = unsloth_uploads.with_skipped_modules(settings, source, base, reporter)
    source = replace(source, record=record)
    joined, of_earlier = restoring.with_earlier(source, base, reporter)
    adapter, misfits = fit(joined, base.config)
    findings.problems += of_upload + of_earlier + misfits
    return replace(source, adapter=adapter)


def _planned(
    base: Base, adapter: Adapter | None, record: TrainingRecord, settings: LoadSettings, findings: Findings
) -> ModelChoices:
    prompt = _prompt(settings, base, adapter, record, findings)
    prompt = replace(prompt, images=_images(settings, base, adapter, record, findings))
    folder = find.folder_of(adapter.path) if adapter else None
    sampling, reason, problems = defaults.choose_sampling(settings, record, folder, base.folder)
    findings.add("sampling", reason, problems)
    return ModelChoices(adapter, record, prompt, sampling)


def _prompt(
    settings: LoadSettings, base: Base, adapter: Adapter | None, record: TrainingRecord, findings: Findings
) -> PromptSpec:
    base_folder = base.folder
    if base.checkpoint and base.config:
        try:
            base_folder = Path(settings.tokenizer) if settings.tokenizer else minimind.find_tokenizer(base.checkpoint)
            findings.problems += minimind.check_tokenizer(base_folder, base.config)
        except LlmctlError as error:
            findings.problems.append(as_problem(error))
    folder = find.folder_of(adapter.path) if adapter and adapter.format != "minimind" else None
    spec, reasons, problems = choose_prompt(settings, folder, base_folder, record)
    for topic, reason in reasons.items():
        findings.add(topic, reason)
    if not findings.has_errors:  # They would only follow from that error.
        findings.problems += problems
    return spec


def _images(
    settings: LoadSettings, base: Base, adapter: Adapter | None, record: TrainingRecord, findings: Findings
) -> ImageSpec | None:
    spec, reason = images.choose_images(base, adapter, record, as_released=settings.intent.follows_release)
    findings.add("images", reason)
    if base.config and (base.folder or base.checkpoint):
        findings.problems += images.unused_towers(adapter, spec) if adapter else ()
        if settings.intent.only_images and not spec:
            findings.problems.append(Problem("error", "images_unsupported", f"This model reads no images: {reason}."))
    return spec
