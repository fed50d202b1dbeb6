"""`inspect-adapter --save`: a plan's record of training, written to the adapter's folder."""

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
    """What the probe found. None is what it left open."""

    template: str | None = None
    system: str | None = None
    quant: Literal["nf4", "fp4", "int8", "none"] | None = None


def save_record(plan: Plan, probed: Probed | None = None) -> Path:
    """Of the plan's first adapter. Returns the file."""
    raise_errors(plan.problems)
    if not plan.adapters:
        raise UsageError("--save keeps how an adapter was trained, and there is no adapter.", "Name one.")
    adapter = plan.adapters[0]
    if adapter.format == "minimind":
        raise LlmctlError("A MiniMind LoRA has no folder of its own to save in.", "Put its options in llmctl.toml.")
    record = _without_usual_template(prompt_facts.with_flags(plan, adapter.name))
    return saved.save(_with_probed(plan, record, probed or Probed()), _folder_for(plan), adapter.path)


def _without_usual_template(record: TrainingRecord) -> TrainingRecord:
    """Leaves out a template that is only the trainer's usual one for the base, which any load guesses again.

    Every other guess is kept, since a checkpoint that is copied out no longer has the files that it came from.
    """
    template = record.template
    if not template or not template.is_guess or template.saved or template.source == verified.BY_LOSS:
        return record
    return replace(record, template=None) if prompt_facts.has_own_templates(record) else record


def _folder_for(plan: Plan) -> Path:
    """A checkpoint that was named keeps its own file. Otherwise the run does, for all of its checkpoints."""
    own = Path(os.path.abspath(find.folder_of(plan.adapters[0].path)))
    if from_cache_path(str(own)):
        raise LlmctlError(
            f"{own} is in a hub's cache.", "Download the adapter to a folder of your own, and save there."
        )
    named = find.folder_of(as_path(selection.name_adapters(plan.settings.adapters)[0].source))
    is_named = os.path.exists(named) and named.samefile(own)
    return own if is_named or saved.has_own_file(own) else find.run_of(own)


def _with_probed(plan: Plan, record: TrainingRecord, probed: Probed) -> TrainingRecord:
    """What the probe only confirms keeps its better source."""
    spec = plan.models[plan.adapters[0].name].prompt
    is_known = record.template is not None and probed.template == spec.template_name
    if probed.template and formats.find(probed.template) and not is_known:
        template = prompt_facts.with_template(record, {"template": probed.template})
        record = replace(record, template=Fact(template, "guessed", "--probe"))
    if probed.system is not None and not (record.system and record.system.value == probed.system):
        record = replace(record, system=Fact(probed.system, "guessed", "--probe"))
    is_known = plan.precision.prequantised or bool(record.precision and record.precision.value.quant == probed.quant)
    if probed.quant and not is_known:
        record = replace(record, precision=Fact(Precision(quant=probed.quant), "guessed", "--probe"))
    return record
