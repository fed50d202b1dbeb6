"""Reads facts from a run's training rows: the system prompt, whether a chat template was used, and the sampling."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llmctl.adapters import scripts
from llmctl.adapters.trainers import mlx, trl
from llmctl.core import limits
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.facts import Fact
from llmctl.core.request import Sampling
from llmctl.core.training import RAW_TEMPLATE, RowFile, TrainedTemplate, TrainingRecord
from llmctl.files.folders import shown
from llmctl.planning import fact_cache, prompt_facts

if TYPE_CHECKING:  # Reading rows takes imports that a warm start does without.
    from llmctl.data.examples import Example

RAW_TEXT: TrainedTemplate = {"template": RAW_TEMPLATE}
OWN_TEMPLATE: TrainedTemplate = {}  # The one that was saved with the tokenizer.


def with_row_facts(record: TrainingRecord, *, is_given: bool = False) -> TrainingRecord:
    """Returns the record with the system prompt, template and sampling that its rows show, where they add to it.

    `is_given` says that the user named the rows. It is then an error if they cannot be read.
    """
    if not record.rows:
        return record
    question = (record.rows, record.trainer, record.system, record.template, is_given)
    files = [rows.path for rows in record.row_files if rows.path]
    shown_by_rows = fact_cache.cached(question, files, lambda: _read_facts(record, is_given))
    if not _rows_decide_system(shown_by_rows.system, record.system, is_given):
        shown_by_rows = replace(shown_by_rows, system=None, problems=())
    if record.sampling:
        shown_by_rows = replace(shown_by_rows, sampling=None)
    if record.classifies:
        shown_by_rows = replace(shown_by_rows, classifies=None)
    return shown_by_rows.over(record)


def _rows_decide_system(from_rows: Fact[str | None] | None, known: Fact[str | None] | None, is_given: bool) -> bool:
    """Returns whether the system prompt that the rows show replaces the one that is known already.

    `is_given` says that the user named the rows, which then overrule even a saved or verified fact.
    """
    if not known:
        return True
    if not from_rows or from_rows.is_guess:
        return False
    if (known.saved or known.status == "verified") and not is_given:
        return False
    if from_rows.value is not None:  # A row's own system prompt wins over a config's, as in training.
        return True
    # Rows that have none leave a config's or a script's in force. They can only confirm a guess that there was none.
    return known.is_guess and known.value is None


def _read_facts(record: TrainingRecord, is_given: bool) -> TrainingRecord:
    """Returns a record of what the first rows of each file show. It is empty unless every file can be read.

    Answers with one right form, such as labels, numbers or JSON, make greedy sampling the default.
    """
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
    # Each fact that the rows show gets this status and source.
    evidence = Fact(None, "given" if is_given else record.rows.status, source)
    if any(example.request.prompt for example in examples):  # Finished text, in which a system prompt may be written.
        if not is_given:
            return TrainingRecord()
        message = f"The rows of {source} are finished text, which does not show its system prompt or template."
        fix = "Give --system and --template, or use `generate --raw`."
        return TrainingRecord(problems=(Problem("warning", "rows_are_text", message, fix),))
    # A few tool calls among a chat's answers do not make it a JSON task, so calls count as the text that shows them.
    kind, _ = guess_kind([Answer(example.reference) for example in examples if example.reference is not None])
    has_history = any(message["role"] == "assistant" for each in examples for message in each.request.messages or ())
    return replace(
        _shared_system_prompt(record, examples, evidence),
        template=_template_for_rows(record, examples, evidence),
        sampling=None if kind == "text" else evidence.of(Sampling(temperature=0)),
        classifies=evidence.of(True) if kind == "label" and not has_history else None,
    )


def _first_examples(rows: RowFile) -> "list[Example]":
    """Returns the first rows of a file as examples. Raises if none of them has an answer or finished text."""
    from llmctl.data.training import examples_of

    examples = list(examples_of(rows, limits.SYSTEM_ROWS))
    if not any(example.reference or example.request.prompt for example in examples):
        message = f"{rows.name} is neither a trainer's config (.yaml, .json) nor rows with prompts and answers."
        raise LlmctlError(message, "Give --template and --system instead.", code="bad_rows")
    return examples


def _shared_system_prompt(record: TrainingRecord, examples: "list[Example]", evidence: Fact[None]) -> TrainingRecord:
    """Returns a record with the system prompt that all the rows share, or with a note if they differ.

    The fact's value is None if no row has one. `evidence` gives it its status and source.
    """
    from llmctl.data.training import system_prompts

    systems = system_prompts(examples)
    if record.system and None in systems and len(systems) > 1:  # Rows without one had the config's.
        systems[record.system.value] += systems.pop(None)
    if len(systems) > 1:
        message = f"The rows of {evidence.source} do not share a system prompt, so none of theirs is the default."
        fix = "Give the one that you want with --system."
        return TrainingRecord(problems=(Problem("note", "systems_differ", message, fix),))
    [system] = systems
    if system is None and not _is_trained_as_stored(record, examples):  # An unknown script may have added one.
        evidence = replace(evidence, status="guessed")
    return TrainingRecord(system=evidence.of(system))


def _is_trained_as_stored(record: TrainingRecord, examples: "list[Example]") -> bool:
    """Returns whether the trainer takes rows of this shape as they are, with no script to build prompts from them."""
    from llmctl.data.training import is_chat

    trainer = record.trainer_name
    if trainer in (trl.NAME, mlx.NAME) and all(example.is_text_pair for example in examples):
        return True
    return prompt_facts.has_own_templates(record) or all(map(is_chat, examples))


def _template_for_rows(
    record: TrainingRecord, examples: "list[Example]", evidence: Fact[None]
) -> Fact[TrainedTemplate] | None:
    """Returns the template that the trainer applies to rows of this shape, or None if that adds nothing new.

    TRL trains plain prompt-and-completion pairs as raw text. `evidence` gives the fact its status and source.
    """
    if not is_template_open(record) or not _is_trained_as_stored(record, examples):
        return None
    if record.trainer_name == trl.NAME and all(example.is_text_pair for example in examples):
        # Rows that no file of the run names may have gone through a script that made chats of them.
        if evidence.status == "given":
            evidence = replace(evidence, status="guessed")
        return evidence.of(RAW_TEXT)
    return None if record.template else evidence.of(OWN_TEMPLATE)


def is_template_open(record: TrainingRecord) -> bool:
    """Returns whether only the shape of the rows can tell if training applied a chat template.

    That is so if the record has no template, or has one from TRL's config, which is the same for chats and for raw
    text.
    """
    template = record.template
    if prompt_facts.has_own_templates(record):
        return False
    if not template:
        return True
    is_settled = template.saved or template.status == "verified" or scripts.is_script(Path(template.source))
    return record.trainer_name == trl.NAME and not is_settled
