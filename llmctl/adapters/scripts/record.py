"""Turns a training that was found in a script into the facts of a TrainingRecord.

Throughout, `script` is the script as a trainer's Config, which finds its paths and gives its facts their source.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.scripts import formats, head, rows, settings
from llmctl.adapters.scripts.analysis import PromptedTraining
from llmctl.adapters.scripts.libraries import models, tokenizers, trainers
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.prompt import ScriptPrompt
from llmctl.adapters.scripts.python.values import ABSENT, UNKNOWN, known_strings
from llmctl.adapters.trainers import trl, unsloth
from llmctl.adapters.trainers.common import Config, quantised_by
from llmctl.bases import names
from llmctl.core.errors import Problem
from llmctl.core.facts import Fact
from llmctl.core.precision import Precision
from llmctl.core.training import RAW_TEMPLATE, RowFile, TrainingRecord

_TOKENIZER_FILES = ("tokenizer_config.json", "chat_template.jinja")
_STORED_QUANTISED = re.compile(r"bnb|[-_](4|8)-?bit|gptq|awq|int[48]|fp8", re.I)
_WORDING_CHARS_SHOWN = 300
_THINKING = "enable_thinking"


def record_of(prompted: PromptedTraining, script: Config, adapter: Path | None, base: str | None) -> TrainingRecord:
    """Return the facts of one training. `base` is the model that the adapter's own config names, if there is one."""
    training = prompted.training
    prompt = prompted.prompt
    thinking = prompt.variables.get(_THINKING)
    values: dict[str, Any] = {  # By the fields of TrainingRecord. None means that one is not known.
        "trainer": _trainer(training),
        "base": base_of(training, script),
        "earlier": _earlier(training, script),
        "revision": _revision(training),
        "thinking": thinking if isinstance(thinking, bool) else None,
        "rope": settings.rope_of(training),
        "validation": _validation(prompted, script),
        "loss": settings.loss_of(training, prompt),
        "resize": settings.resize_of(training),
        **head.head_facts(training),
    }
    facts: dict[str, Any] = {name: script.fact(value) for name, value in values.items() if value is not None}
    record = TrainingRecord(
        **facts,
        system=None if prompt.system is UNKNOWN else script.fact(prompt.system),
        rows=_rows(prompted, script),
        problems=_wording_note(prompt, script) + _unknown_earlier(training, script),
    )
    return record.over(_precision(training, script, base)).over(_template(prompted, script, adapter))


def agreed(records: Sequence[TrainingRecord]) -> TrainingRecord:
    """Return a record of the facts that all the records have with the same value, and of the problems that all have."""
    if not records:
        return TrainingRecord()
    first, *others = records
    facts: dict[str, Any] = first.facts()
    problems = first.problems
    for other in others:
        other_facts = other.facts()
        other_codes = {problem.code for problem in other.problems}
        facts = {
            name: fact for name, fact in facts.items() if name in other_facts and other_facts[name].value == fact.value
        }
        problems = tuple(problem for problem in problems if problem.code in other_codes)
    return TrainingRecord(**facts, problems=problems)


def base_of(training: Training, script: Config) -> str | None:
    """Return the name of the model that the script loads, unless that is an adapter which it trains further."""
    name = training.model.get(models.NAME)
    if not isinstance(name, str) or not name or not rows.is_possible(name):
        return None
    folder = rows.find_path(name, script)
    return None if folder and os.path.isfile(folder / find.CONFIG) else name


def _earlier(training: Training, script: Config) -> tuple[str, ...] | None:
    """Return the adapters that the script merged into the base before training, or None if none is known.

    Each is given by its path, or by its name if it is not on this machine.
    """
    merged = known_strings(training.model.get(models.MERGED))
    if not merged:
        return None
    paths = {name: rows.find_path(name, script) for name in merged}
    if script.status == "guessed" and None in paths.values():  # A guess must not stop the load with a missing adapter.
        return None
    return tuple(str(path or name) for name, path in paths.items())


def _unknown_earlier(training: Training, script: Config) -> tuple[Problem, ...]:
    """Return a warning if the script merges an adapter into the base before training, and its name is not known."""
    merged = training.model.get(models.MERGED)
    if not isinstance(merged, tuple) or known_strings(merged) is not None:
        return ()
    message = f"{script.source} merges another adapter into the base before it trains, and does not name it."
    fix = "Merge that one with `llmctl merge`, and give the result as --model."
    code = "earlier_not_applied" if script.status == "guessed" else "earlier_unnamed"
    return (Problem("warning", code, message, fix),)


def _trainer(training: Training) -> str | None:
    """Return the name of the library that trained, Unsloth or TRL, or None if it is neither for certain."""
    if training.loaded_by_unsloth:
        return unsloth.NAME
    has_trl_trainer = isinstance(training.trainer, str) and training.trainer not in trainers.PLAIN_TRAINERS
    has_known_loader = isinstance(training.model.get(models.LOADER), str)  # An unknown one might be Unsloth's.
    return trl.NAME if has_trl_trainer and has_known_loader else None


def _revision(training: Training) -> str | None:
    """Return the revision of the base that the script asked for.

    Unsloth may load another repository, so it has none.
    """
    revision = None if training.loaded_by_unsloth else training.model_options.get("revision")
    return revision if isinstance(revision, str) and revision else None


def _precision(training: Training, script: Config, base: str | None) -> TrainingRecord:
    """Return a record of the precision that the base was trained in, which is empty if that is not certain.

    `base` is the model's name in the adapter's config, for a script that does not show one.
    """
    precision = settings.precision_of(training)
    if precision is None:
        return TrainingRecord()
    if isinstance(precision, str):
        return quantised_by(precision, Precision(), script)
    name = training.model.get(models.NAME)
    stored = names.model_name(name if isinstance(name, str) else base or "")
    if precision.quant == "none" and not training.loaded_by_unsloth and _STORED_QUANTISED.search(stored):
        return TrainingRecord()  # The script quantises nothing, but the base's own files may be quantised.
    return TrainingRecord(precision=script.fact(precision))


def _template(prompted: PromptedTraining, script: Config, adapter: Path | None) -> TrainingRecord:
    """Return a record of the template that the script prompted with: its own format or Jinja, or the tokenizer's.

    A template fact with no Jinja in it means the tokenizer's. That is only a guess, and comes with a warning, if the
    script may have changed the template and no tokenizer was saved with the adapter.
    """
    prompt = prompted.prompt
    if form := prompt.format:
        jinja = formats.jinja_of(form, prompt.format_without_input or form)
        fields = {"template": RAW_TEMPLATE} if formats.is_plain_pair(form) else {"jinja": jinja}
        return TrainingRecord(template=script.fact(fields))
    if prompt.chat_template is ABSENT:
        return TrainingRecord()
    variables = {name: value for name, value in prompt.variables.items() if name != _THINKING}
    arguments: dict[str, Any] = {"template_args": variables} if variables else {}
    if isinstance(prompt.chat_template, str):
        return TrainingRecord(template=script.fact({"jinja": prompt.chat_template} | arguments))
    if _has_bases_template(prompted) or _has_tokenizer(adapter):
        return TrainingRecord(template=script.fact(arguments))
    if not adapter:
        return TrainingRecord()
    message = f"{script.source} may have changed the chat template, and no tokenizer was saved with the adapter."
    fix = "Copy the tokenizer's files there from a checkpoint, or give --template."
    return TrainingRecord(
        template=replace(script.fact(arguments), status="guessed"),
        problems=(Problem("warning", "template_not_saved", message, fix),),
    )


def _has_bases_template(prompted: PromptedTraining) -> bool:
    """Return whether the script left the chat template alone, and did not take its tokenizer from another model."""
    training = prompted.training
    name = training.tokenizer.get("name_or_path") if training.tokenizer else UNKNOWN
    base = training.model.get(models.NAME)
    is_of_another = isinstance(name, str) and isinstance(base, str) and not names.same_model(name, base)
    return prompted.prompt.chat_template == tokenizers.OWN_TEMPLATE and not is_of_another


def _has_tokenizer(adapter: Path | None) -> bool:
    """Return whether a tokenizer's config or chat template was saved with an adapter."""
    return bool(adapter and any(os.path.isfile(find.folder_of(adapter) / name) for name in _TOKENIZER_FILES))


def _rows(prompted: PromptedTraining, script: Config) -> Fact[tuple[RowFile, ...]] | None:
    """Return the files of the training rows as a fact, or None if the script does not show where they come from.

    The fact is only a guess if the script changed the rows in a way that a choice of columns cannot express, since
    llmctl then reads them as they are.
    """
    dataset = prompted.training.rows
    columns = prompted.prompt.columns
    if not dataset or not dataset.origin.sources:
        return None
    fact = script.fact(rows.row_files(dataset.origin, columns, script))
    is_as_stored = columns is not None or head.head_facts(prompted.training).get("head_input")
    return fact if is_as_stored else replace(fact, status="guessed")


def _validation(prompted: PromptedTraining, script: Config) -> tuple[RowFile, ...] | None:
    """Return the files of the validation rows, or None unless llmctl can read exactly what the trainer was given."""
    dataset = prompted.training.validation
    prompt = prompted.validation_prompt
    if not dataset or not dataset.origin.sources or not dataset.origin.is_complete or prompt.columns is None:
        return None
    is_prompted_as_in_training = replace(prompt, columns=None) == replace(prompted.prompt, columns=None)
    if not is_prompted_as_in_training:
        return None
    found = rows.row_files(dataset.origin, prompt.columns, script)
    return found if all(each.split == dataset.origin.split for each in found) else None


def _wording_note(prompt: ScriptPrompt, script: Config) -> tuple[Problem, ...]:
    """Return a note if the script put words of its own around each question, since the user must do the same."""
    if not prompt.wording:
        return ()
    wording = prompt.wording.replace("\n", "\\n")
    if len(wording) > _WORDING_CHARS_SHOWN:
        message = f"{script.source} put a long text of its own around each question."
        return (Problem("note", "questions_worded", message, "Word yours as it does."),)
    message = f'{script.source} worded each question as "{wording}".'
    fix = "Word yours in the same way. For a file of rows, --prompt-field takes such a text."
    return (Problem("note", "questions_worded", message, fix),)
