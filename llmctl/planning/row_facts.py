"""What a run's training rows show: its system prompt, whether it had a chat template, and what kind of answers."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llmctl.adapters import scripts
from llmctl.adapters.trainers import mlx, trl
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.facts import Fact
from llmctl.core.request import Sampling
from llmctl.core.training import RowFile, TrainedTemplate, TrainingRecord
from llmctl.files.folders import shown
from llmctl.planning import fact_cache, prompt_facts

if TYPE_CHECKING:  # Reading rows takes imports that a warm start does without.
    from llmctl.data.examples import Example

RAW_TEXT: TrainedTemplate = {"template": "completion"}
OWN_TEMPLATE: TrainedTemplate = {}  # The one that was saved with the tokenizer.


def with_row_facts(record: TrainingRecord, *, is_given: bool = False) -> TrainingRecord:
    """Returns the record with what its rows show. Rows that the user has given must be readable; others need not."""
    if not record.rows:
        return record
    question = (record.rows, record.trainer, record.system, record.template, is_given)
    files = [rows.path for rows in record.row_files if rows.path]
    shown_by_rows = fact_cache.cached(question, files, lambda: _read_facts(record, is_given))
    if not _outranks(shown_by_rows.system, record.system, is_given):
        shown_by_rows = replace(shown_by_rows, system=None, problems=())
    if record.sampling:
        shown_by_rows = replace(shown_by_rows, sampling=None)
    return shown_by_rows.over(record)


def _outranks(of_rows: Fact[str | None] | None, ours: Fact[str | None] | None, is_given: bool) -> bool:
    """Whether what the rows show of the system prompt takes the place of what is known of it already."""
    if not ours:
        return True
    if not of_rows or of_rows.is_guess or ((ours.saved or ours.status == "verified") and not is_given):
        return False
    # A row's own wins over a config's, as in training. Rows that have none leave a config's or a script's in force.
    return of_rows.value is not None or (ours.is_guess and ours.value is None)


def _read_facts(record: TrainingRecord, is_given: bool) -> TrainingRecord:
    """Reads the first rows of each file. Nothing is concluded unless every file can be read."""
    from llmctl.data.answer_kinds import guess_kind
    from llmctl.data.conversations import Answer

    assert record.rows
    try:
        examples = [example for rows in record.rows.value[: limits.ROW_FILES] for example in _first_examples(rows)]
    except LlmctlError:
        if is_given:
            raise
        return TrainingRecord()
    source = ", ".join(shown(rows.path) for rows in record.rows.value[:3] if rows.path)
    seen = Fact(None, "given" if is_given else record.rows.status, source)
    if any(example.request.prompt for example in examples):  # Finished text, in which a system prompt may be written.
        message = f"The rows of {source} are finished text, which does not show its system prompt or template."
        fix = "Give --system and --template, or use `generate --raw`."
        return TrainingRecord(problems=(Problem("warning", "rows_are_text", message, fix),) if is_given else ())
    # A few tool calls among a chat's answers do not make it a JSON task, so calls count as the text that shows them.
    kind, _ = guess_kind([Answer(example.reference) for example in examples if example.reference is not None])
    return replace(
        _shared_system(record, examples, seen),
        template=_template(record, examples, seen),
        sampling=None if kind == "text" else seen.of(Sampling(temperature=0)),
    )


def _first_examples(rows: RowFile) -> "list[Example]":
    from llmctl.data.training import examples_of

    examples = list(examples_of(rows, limits.SYSTEM_ROWS))
    if not any(example.reference or example.request.prompt for example in examples):
        message = f"{rows.name} is neither a trainer's config (.yaml, .json) nor rows with prompts and answers."
        raise LlmctlError(message, "Give --template and --system instead.", code="bad_rows")
    return examples


def _shared_system(record: TrainingRecord, examples: "list[Example]", seen: Fact[None]) -> TrainingRecord:
    """Returns the system prompt that all the rows have, or that they have none."""
    from llmctl.data.training import system_prompts

    systems = system_prompts(examples)
    if record.system and None in systems and len(systems) > 1:  # Rows without one had the config's.
        systems[record.system.value] += systems.pop(None)
    if len(systems) > 1:
        message = f"The rows of {seen.source} do not share a system prompt, so none of theirs is the default."
        fix = "Give the one that you want with --system."
        return TrainingRecord(problems=(Problem("note", "systems_differ", message, fix),))
    [system] = systems
    if system is None and not _is_trained_as_stored(record, examples):  # An unknown script may have added one.
        seen = replace(seen, status="guessed")
    return TrainingRecord(system=seen.of(system))


def _is_trained_as_stored(record: TrainingRecord, examples: "list[Example]") -> bool:
    """Whether the trainer takes rows of this shape as they are, with no script to build prompts from them."""
    from llmctl.data.training import is_chat

    trainer = record.trainer_name
    if trainer in (trl.NAME, mlx.NAME) and all(example.is_text_pair for example in examples):
        return True
    return prompt_facts.has_own_templates(record) or all(map(is_chat, examples))


def _template(record: TrainingRecord, examples: "list[Example]", seen: Fact[None]) -> Fact[TrainedTemplate] | None:
    """Returns the template that the trainer applies to rows of this shape, where that adds to the record."""
    if not is_template_open(record) or not _is_trained_as_stored(record, examples):
        return None
    if record.trainer_name == trl.NAME and all(example.is_text_pair for example in examples):
        # Rows that no file of the run names may have gone through a script that made chats of them.
        return (replace(seen, status="guessed") if seen.status == "given" else seen).of(RAW_TEXT)
    return None if record.template else seen.of(OWN_TEMPLATE)


def is_template_open(record: TrainingRecord) -> bool:
    """Whether it is left to the shape of the rows if a chat template was applied. TRL's own config leaves it so."""
    template = record.template
    if prompt_facts.has_own_templates(record):
        return False
    if not template:
        return True
    is_settled = template.saved or template.status == "verified" or scripts.is_script(Path(template.source))
    return record.trainer_name == trl.NAME and not is_settled
