"""Encodes a run's validation rows with each template and system prompt that it may have been trained with."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from llmctl.adapters.adapter import Adapter
from llmctl.adapters.trainers import axolotl
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.facts import Fact
from llmctl.core.training import RowFile, TrainedTemplate
from llmctl.data.examples import Example
from llmctl.data.training import examples_of, system_prompts
from llmctl.plan import Plan
from llmctl.planning.model import trained_prompt
from llmctl.planning.probe_candidates import prompt_candidates
from llmctl.planning.row_tokens import EncodedRow, RowEncoder
from llmctl.prompts.prompter import Prompter


@dataclass(frozen=True, eq=False)
class ValidationSet:
    """One set of validation rows, encoded with one template and system prompt."""

    files: tuple[RowFile, ...]
    template: TrainedTemplate
    template_name: str
    system: str | None  # The system prompt that the rows then have, if `is_system_shared`.
    is_system_shared: bool
    encoded: tuple[EncodedRow, ...]


def validation_sets(plan: Plan, adapter: Adapter, files: tuple[RowFile, ...], max_tokens: int) -> list[ValidationSet]:
    """Encodes the files' rows with each likely prompt. Returns no sets if the rows are too many or too long."""
    examples = [example for file in files for example in examples_of(file, limits.VERIFIED_ROWS + 1)]
    if not 0 < len(examples) <= limits.VERIFIED_ROWS:
        return []
    record = plan.models[adapter.name].record
    max_length = record.loss.value.max_length if record.loss else None
    row_systems = system_prompts(examples)
    guess = Fact(None, "guessed", "")
    by_ids: dict[tuple[EncodedRow, ...], ValidationSet] = {}  # Prompts that give the same ids would only tie.
    for template, system in prompt_candidates(plan, adapter.name, with_systems=None in row_systems):
        guessed = replace(record, template=guess.of(template), system=guess.of(system))
        spec = trained_prompt(plan.base, adapter, guessed, plan.settings)
        with suppress(LlmctlError):
            prompter = Prompter(spec, plan.settings.trust_remote_code)
            encoder = RowEncoder(prompter, ends_at_stop=record.trainer_name == axolotl.NAME)
            encoded = _encode(examples, encoder, max_length or plan.context, max_tokens)
            systems = {row_system or system for row_system in row_systems}
            candidate = ValidationSet(
                files=files,
                template=template,
                template_name=spec.template_name,
                system=next(iter(systems)),
                is_system_shared=len(systems) == 1,
                encoded=encoded,
            )
            by_ids.setdefault(encoded, candidate)
        if len(by_ids) == limits.VERIFIED_PROMPTS:
            break
    return list(by_ids.values())


def _encode(
    examples: Sequence[Example], encoder: RowEncoder, max_length: int | None, max_tokens: int
) -> tuple[EncodedRow, ...]:
    """Encodes the examples, each cut to `max_length`. Raises if they come to more than `max_tokens` in all."""
    encoded = []
    tokens = 0
    for example in examples:
        row = encoder.encode(example)
        row = replace(row, ids=row.ids[:max_length])
        tokens += len(row.ids)
        if tokens > max_tokens:
            raise LlmctlError("The validation rows are too long to score.", code="too_many_tokens")
        encoded.append(row)
    return tuple(encoded)
