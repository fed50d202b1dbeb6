"""Writes an adapter's training record to its llmctl.json, for `inspect-adapter --save`."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from llmctl.adapters import find, saved
from llmctl.bases.names import from_cache_path
from llmctl.core.errors import LlmctlError, UsageError, raise_errors
from llmctl.core.facts import Fact
from llmctl.core.precision import Precision
from llmctl.core.training import TrainingRecord
from llmctl.files.folders import as_path
from llmctl.plan import Plan
from llmctl.planning import prompt_facts, selection, verified
from llmctl.prompts import formats


@dataclass(frozen=True)
class Probed:
    """What the probe found about an adapter's training. A field is None if the probe left it open."""

    template: str | None = None
    system: str | None = None
    quant: Literal["nf4", "fp4", "int8", "none"] | None = None


def save_record(plan: Plan, probed: Probed | None = None) -> Path:
    """Saves the first adapter's record, with what the options and the probe add to it. Returns the file's path."""
    raise_errors(plan.problems)
    if not plan.adapters:
        raise UsageError("--save keeps how an adapter was trained, and there is no adapter.", "Name one.")
    adapter = plan.adapters[0]
    if adapter.format == "minimind":
        raise LlmctlError("A MiniMind LoRA has no folder of its own to save in.", "Put its options in llmctl.toml.")
    record = _without_usual_template(prompt_facts.with_flags(plan, adapter.name))
    return saved.save(_with_probed(plan, record, probed or Probed()), _folder_to_save_in(plan), adapter.path)


def _without_usual_template(record: TrainingRecord) -> TrainingRecord:
    """Leaves out a template that is only the trainer's usual one for the base, which any load guesses again.

    Every other guess is kept, since a checkpoint that is copied out no longer has the files that it came from.
    """
    template = record.template
    if not template or not template.is_guess or template.saved or template.source == verified.BY_LOSS:
        return record
    return replace(record, template=None) if prompt_facts.has_own_templates(record) else record


def _folder_to_save_in(plan: Plan) -> Path:
    """Returns the folder for the first adapter's llmctl.json: its run's, so that the file holds for every checkpoint.

    A checkpoint's own folder is used instead if the user named that checkpoint, or if it has such a file already.
    """
    adapter_folder = Path(os.path.abspath(find.folder_of(plan.adapters[0].path)))
    if from_cache_path(str(adapter_folder)):
        fix = "Download the adapter to a folder of your own, and save there."
        raise LlmctlError(f"{adapter_folder} is in a hub's cache.", fix)
    typed_source = selection.name_adapters(plan.settings.adapters)[0].source
    named_folder = find.folder_of(as_path(typed_source))
    is_named = os.path.exists(named_folder) and named_folder.samefile(adapter_folder)
    if is_named or saved.has_own_file(adapter_folder):
        return adapter_folder
    return find.run_of(adapter_folder)


def _with_probed(plan: Plan, record: TrainingRecord, probed: Probed) -> TrainingRecord:
    """Returns the record with what the probe found, as guesses. A fact that the probe only confirms stays as it is."""
    planned_template = plan.models[plan.default_name].prompt.template_name
    confirms_template = record.template is not None and probed.template == planned_template
    if probed.template and formats.find(probed.template) and not confirms_template:
        template = prompt_facts.with_template(record, {"template": probed.template})
        record = replace(record, template=Fact(template, "guessed", verified.BY_PROBE))

    confirms_system = record.system is not None and record.system.value == probed.system
    if probed.system is not None and not confirms_system:
        record = replace(record, system=Fact(probed.system, "guessed", verified.BY_PROBE))

    confirms_quant = record.precision is not None and record.precision.value.quant == probed.quant
    if probed.quant and not confirms_quant and not plan.precision.prequantised:
        record = replace(record, precision=Fact(Precision(quant=probed.quant), "guessed", verified.BY_PROBE))
    return record
