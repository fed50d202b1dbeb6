"""Turns what was read in a script into a record of training."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.scripts import formats, rows, settings
from llmctl.adapters.scripts.libraries import models, tokenizers, trainers
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.prompt import Prompting
from llmctl.adapters.scripts.python.values import ABSENT, UNKNOWN, Table, strings
from llmctl.adapters.scripts.readings import Reading
from llmctl.adapters.trainers import trl, unsloth
from llmctl.adapters.trainers.common import Config, quantised_by
from llmctl.bases import names
from llmctl.core.errors import Problem
from llmctl.core.facts import Fact
from llmctl.core.precision import Precision
from llmctl.core.training import RowFile, TrainingRecord

_TOKENIZER_FILES = ("tokenizer_config.json", "chat_template.jinja")
_STORED_QUANTISED = re.compile(r"bnb|[-_](4|8)-?bit|gptq|awq|int[48]|fp8", re.I)
_WORDING_CHARS_SHOWN = 300
_THINKING = "enable_thinking"


def record_of(reading: Reading, script: Config, adapter: Path | None, base: str | None) -> TrainingRecord:
    """Returns the facts of one training. `base` is the one that the adapter's own config names."""
    training = reading.training
    prompting = reading.prompting
    thinking = prompting.variables.get(_THINKING)
    values: dict[str, Any] = {
        "trainer": _trainer(training),
        "base": base_of(training, script),
        "earlier": _earlier(training, script),
        "revision": _revision(training),
        "thinking": thinking if isinstance(thinking, bool) else None,
        "rope": settings.rope_of(training),
        "validation": _validation(reading, script),
        "loss": settings.loss_of(training, prompting),
        "resize": settings.resize_of(training),
    }
    record = TrainingRecord(
        **{name: script.fact(value) for name, value in values.items() if value is not None},
        system=None if prompting.system is UNKNOWN else script.fact(prompting.system),
        rows=_rows(reading, script),
        problems=_wording_note(prompting, script) + _unknown_earlier(training, script),
    )
    return record.over(_precision(training, script, base)).over(_template(reading, script, adapter))


def agreed(records: Sequence[TrainingRecord]) -> TrainingRecord:
    """Returns the facts that all the records have, with the same value."""
    if not records:
        return TrainingRecord()
    first, *others = records
    facts: dict[str, Any] = {
        name: fact
        for name, fact in first.facts().items()
        if all(name in other.facts() and other.facts()[name].value == fact.value for other in others)
    }
    codes = [{problem.code for problem in other.problems} for other in others]
    problems = tuple(problem for problem in first.problems if all(problem.code in each for each in codes))
    return TrainingRecord(**facts, problems=problems)


def base_of(training: Training, script: Config) -> str | None:
    """Returns the name of the model that the script loads, unless that is an adapter which it trains further."""
    name = training.model.get(models.NAME)
    if not isinstance(name, str) or not name or not rows.is_possible(name):
        return None
    folder = rows.find_path(name, script)
    return None if folder and os.path.isfile(folder / find.CONFIG) else name


def _earlier(training: Training, script: Config) -> tuple[str, ...] | None:
    """Returns the adapters that were merged into the base before training."""
    paths = {name: rows.find_path(name, script) for name in strings(training.model.get(models.MERGED)) or ()}
    if not paths or (script.status == "guessed" and None in paths.values()):  # A missing one would stop the load.
        return None
    return tuple(str(path or name) for name, path in paths.items())


def _unknown_earlier(training: Training, script: Config) -> tuple[Problem, ...]:
    merged = training.model.get(models.MERGED)
    if not isinstance(merged, tuple) or strings(merged) is not None:
        return ()
    message = f"{script.source} merges another adapter into the base before it trains, and does not name it."
    fix = "Merge that one with `llmctl merge`, and give the result as --model."
    code = "earlier_not_applied" if script.status == "guessed" else "earlier_unnamed"
    return (Problem("warning", code, message, fix),)


def _trainer(training: Training) -> str | None:
    if training.is_unsloths:
        return unsloth.NAME
    is_trls = isinstance(training.trainer, str) and training.trainer not in trainers.PLAIN
    return trl.NAME if is_trls and isinstance(training.model.get(models.LOADER), str) else None


def _revision(training: Training) -> str | None:
    options = training.model.get(models.OPTIONS)
    revision = options.get("revision") if isinstance(options, Table) and not training.is_unsloths else None
    return revision if isinstance(revision, str) and revision else None


def _precision(training: Training, script: Config, base: str | None) -> TrainingRecord:
    precision = settings.precision_of(training)
    if precision is None:
        return TrainingRecord()
    if isinstance(precision, str):
        return quantised_by(precision, Precision(), script)
    name = training.model.get(models.NAME)
    stored = names.model_name(name if isinstance(name, str) else base or "")
    if precision.quant == "none" and not training.is_unsloths and _STORED_QUANTISED.search(stored):
        return TrainingRecord()  # The script quantises nothing, but the base's own files may be quantised.
    return TrainingRecord(precision=script.fact(precision))


def _template(reading: Reading, script: Config, adapter: Path | None) -> TrainingRecord:
    prompting = reading.prompting
    if form := prompting.format:
        jinja = formats.jinja_of(form, prompting.format_without_input or form)
        fields = {"template": "completion"} if formats.is_plain_pair(form) else {"jinja": jinja}
        return TrainingRecord(template=script.fact(fields))
    if prompting.chat_template is ABSENT:
        return TrainingRecord()
    variables = {name: value for name, value in prompting.variables.items() if name != _THINKING}
    arguments: dict[str, Any] = {"template_args": variables} if variables else {}
    if isinstance(prompting.chat_template, str):
        return TrainingRecord(template=script.fact({"jinja": prompting.chat_template} | arguments))
    if _has_bases_template(reading) or _has_tokenizer(adapter):
        return TrainingRecord(template=script.fact(arguments))
    if not adapter:
        return TrainingRecord()
    message = f"{script.source} may have changed the chat template, and no tokenizer was saved with the adapter."
    fix = "Copy the tokenizer's files there from a checkpoint, or give --template."
    return TrainingRecord(
        template=replace(script.fact(arguments), status="guessed"),
        problems=(Problem("warning", "template_not_saved", message, fix),),
    )


def _has_bases_template(reading: Reading) -> bool:
    """Whether the script left the template alone, and did not take its tokenizer from another model."""
    training = reading.training
    name = training.tokenizer.get("name_or_path") if training.tokenizer else UNKNOWN
    base = training.model.get(models.NAME)
    is_of_another = isinstance(name, str) and isinstance(base, str) and not names.same_model(name, base)
    return reading.prompting.chat_template == tokenizers.OWN_TEMPLATE and not is_of_another


def _has_tokenizer(adapter: Path | None) -> bool:
    return bool(adapter and any(os.path.isfile(find.folder_of(adapter) / name) for name in _TOKENIZER_FILES))


def _rows(reading: Reading, script: Config) -> Fact[tuple[RowFile, ...]] | None:
    """They are a guess where the script made something of them that Rows cannot say: llmctl reads them as they are."""
    dataset = reading.training.rows
    columns = reading.prompting.columns
    if not dataset or not dataset.origin.sources:
        return None
    fact = script.fact(rows.rows_of(dataset.origin, columns, script))
    return fact if columns is not None else replace(fact, status="guessed")


def _validation(reading: Reading, script: Config) -> tuple[RowFile, ...] | None:
    """Returns the validation rows only if llmctl can read exactly what the trainer was given."""
    dataset = reading.training.validation
    prompting = reading.validation_prompting
    if not dataset or not dataset.origin.sources or not dataset.origin.is_whole or prompting.columns is None:
        return None
    if replace(prompting, columns=None) != replace(reading.prompting, columns=None):
        return None
    found = rows.rows_of(dataset.origin, prompting.columns, script)
    return found if all(each.split == dataset.origin.split for each in found) else None


def _wording_note(prompting: Prompting, script: Config) -> tuple[Problem, ...]:
    if not prompting.wording:
        return ()
    wording = prompting.wording.replace("\n", "\\n")
    if len(wording) > _WORDING_CHARS_SHOWN:
        message = f"{script.source} put a long text of its own around each question."
        return (Problem("note", "questions_worded", message, "Word yours as it does."),)
    message = f'{script.source} worded each question as "{wording}".'
    fix = "Word yours in the same way. For a file of rows, --prompt-field takes such a text."
    return (Problem("note", "questions_worded", message, fix),)
