"""Finds a run's training rows among the files near it, by what the trainer's log says of their number and length."""

import math
import os
import re
import statistics
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from llmctl.adapters import find, trainer_configs
from llmctl.adapters.trainer_log import TrainerLog
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.facts import Fact
from llmctl.core.training import RowFile, Split, TrainedTemplate, TrainingRecord
from llmctl.files.folders import ROW_SUFFIXES, shown
from llmctl.planning import fact_cache, row_facts
from llmctl.prompts.spec import PromptSpec

if TYPE_CHECKING:
    from llmctl.data.examples import Example

BY_COUNT = "the number of rows in the trainer's log"
BY_TOKENS = "the token count in the trainer's log"
_DATA_FOLDERS = ("data", "dataset", "datasets", "Data", "Dataset", "数据", "数据集")
_NOT_ROWS = re.compile(
    r"(config|tokenizer|vocab|tokens|_map|_state|_results|_info|index|args|llmctl)\.json$|(_log|logging)\.jsonl$|\.txt$"
)
_USUAL_SEED = 42  # LLaMA-Factory's, ms-swift's and most scripts', for splitting validation rows off.
TRL_MAX_LENGTH = 1024  # Its default.
_LENGTH_SLACK = 0.01  # For a token or so that a trainer's release adds to each row, or leaves out.
_TELLING_STEPS = 10  # With fewer steps in an epoch, too many files have a number of rows that fits.


PromptOf = Callable[[TrainingRecord], PromptSpec]  # Gives the prompt that a record stands for.


@dataclass(frozen=True)
class _Match:
    """A file, read in one way, whose tokens come to about what the log counted."""

    rows: RowFile
    template: TrainedTemplate | None  # None is the record's own.
    system: str | None  # That of its first row.
    error: float  # As a share of the logged count. Exactly 0 only if every row was counted.


def with_nearby_rows(
    record: TrainingRecord, adapter: Path, log: TrainerLog, prompt_of: PromptOf, trust_remote_code: bool
) -> TrainingRecord:
    """Returns the record with the rows that fit the log, and with what they show.

    For rows that the record names, the log confirms or doubts them, and may settle whether a template was applied.
    """

    def search(record: TrainingRecord, files: list[Path]) -> TrainingRecord:
        spec = prompt_of(record)

        def choose() -> TrainingRecord:
            fitting = _with_logged_count(record, files, log)
            if log.tokens_per_epoch() and spec.tokenizer and spec.template:
                return _by_tokens(record, fitting, log, prompt_of, trust_remote_code)
            return TrainingRecord() if _is_packed(record) else _by_count([rows for rows, _ in fitting], log)

        return fact_cache.cached((log.identity, log.step, record, spec.template, spec.tokenizer), files, choose)

    if record.rows and (named := [rows.path for rows in record.row_files if rows.path]):
        if len(named) > 1 or not log.tokens_per_epoch() or not prompt_of(record).tokenizer:
            return record
        found = search(record, named)
        if found.rows and record.rows.is_guess:
            return _with_found(record, found)
        if found.rows or record.rows.status == "given" or record.rows.saved:
            is_template_guess = not record.template or record.template.is_guess
            return replace(record, template=found.template) if found.template and is_template_guess else record
        record = _with_rows_doubted(record, named[0])
    files = list(files_near(adapter))
    return _with_found(record, search(replace(record, rows=None), files)) if files else record


def _with_rows_doubted(record: TrainingRecord, file: Path) -> TrainingRecord:
    """Makes guesses of rows that do not fit the log, and of what they show. The file may have changed since."""
    doubted = {
        name: replace(fact, status="guessed")
        for name, fact in record.facts().items()
        if name == "rows" or fact.source == shown(file)
    }
    return replace(record, **doubted)  # type: ignore[arg-type]


def _with_found(record: TrainingRecord, found: TrainingRecord) -> TrainingRecord:
    if not found.rows:
        return record
    # What was learned from other rows goes with them.
    sampling = None if record.sampling and record.sampling.is_guess else record.sampling
    template = found.template or record.template
    with_rows = row_facts.with_row_facts(replace(record, rows=found.rows, template=template, sampling=sampling))
    return replace(with_rows, template=found.template or with_rows.template)


def _is_packed(record: TrainingRecord) -> bool:
    """Whether rows were joined into longer sequences, so that the log's steps say nothing of their number."""
    return bool(record.loss and record.loss.value.packing)


def _with_logged_count(record: TrainingRecord, files: list[Path], log: TrainerLog) -> list[tuple[RowFile, int]]:
    """Returns the rows of each file whose number fits the log, with the number in the whole file."""
    fitting = {}
    for file, total in count_files(files).items():
        for rows in _training_parts(record, file, total, log):
            if _is_packed(record) or log.could_be_of(_trained_count(rows, total)):
                fitting[rows.name, rows.split] = (rows, total)
    return list(fitting.values())


def _trained_count(rows: RowFile, total: int) -> int:
    return total - rows.split.test_rows(total) if rows.split else total


def _training_parts(record: TrainingRecord, file: Path, total: int, log: TrainerLog) -> list[RowFile]:
    """Returns what of a file may have been trained on: all of it, or all but rows that were split off to validate."""
    if record.row_files:
        return record.row_files[:1]
    rows = RowFile(name=shown(file), path=file)
    held_out = log.evaluations[-1].rows if log.evaluations else None
    if held_out and held_out < total:
        return [rows, replace(rows, split=Split(part="train", test_size=held_out))]
    return [rows]


def _by_count(fitting: list[RowFile], log: TrainerLog) -> TrainingRecord:
    """Chooses with no count of tokens to go by. That takes a single file that fits, or a single one named for it."""
    by_file = {rows.name: rows for rows in reversed(fitting)}
    chosen = [rows for name, rows in by_file.items() if "train" in Path(name).name.lower()]
    if not chosen and (log.steps_per_epoch or 0) >= _TELLING_STEPS:
        chosen = list(by_file.values())
    return TrainingRecord(rows=Fact(tuple(chosen), "guessed", BY_COUNT) if len(chosen) == 1 else None)


def _by_tokens(
    record: TrainingRecord,
    fitting: list[tuple[RowFile, int]],
    log: TrainerLog,
    prompt_of: PromptOf,
    trust_remote_code: bool,
) -> TrainingRecord:
    """Chooses the file, and the way of reading it, whose tokens come nearest to the log's count."""
    from llmctl.data.training import examples_of, system_of
    from llmctl.planning.row_tokens import RowEncoder
    from llmctl.prompts.prompter import Prompter

    matches: list[_Match] = []
    for rows, total in fitting[: limits.TOKENISED_FILES]:
        with suppress(LlmctlError):
            examples = list(examples_of(rows, limits.TOKENISED_ROWS))
            for template in _possible_templates(record, examples):
                read_as = record if template is None else replace(record, template=Fact(template, "guessed", ""))
                encoder = RowEncoder(Prompter(prompt_of(read_as), trust_remote_code))
                lengths = encoder.lengths(examples, limits.TOKENISED_TOKENS)
                errors = (_error(cut, _trained_count(rows, total), total, log) for cut in _as_cut(lengths, record))
                system = system_of(examples[0].request) if examples else None
                matches += [_Match(rows, template, system, error) for error in errors if error is not None]
    if not matches:
        return TrainingRecord()
    best = min(matches, key=lambda match: (match.error, "train" not in match.rows.name))
    exact_systems = {match.system for match in matches if not match.error}
    found = Fact[tuple[RowFile, ...]]((best.rows,), "verified" if len(exact_systems) == 1 else "guessed", BY_TOKENS)
    return TrainingRecord(rows=found, template=None if best.template is None else found.of(best.template))


def _possible_templates(record: TrainingRecord, examples: "list[Example]") -> list[TrainedTemplate | None]:
    """Returns the templates that these rows may have been trained with. None is the one that is known already."""
    if not row_facts.is_template_open(record) or any(example.request.prompt for example in examples):
        return [None]
    recorded = record.template_settings
    own = {name: value for name, value in recorded.items() if name == "template_args"}
    return [own, row_facts.RAW_TEXT] if all(example.is_text_pair for example in examples) else [own]


def _as_cut(lengths: list[int], record: TrainingRecord) -> list[list[int]]:
    """Returns the rows' lengths under each limit on length that training may have had."""
    if len(lengths) < 2:
        return []
    if record.loss and record.loss.value.max_length:
        return [[min(length, record.loss.value.max_length) for length in lengths]]
    return [lengths, [min(length, TRL_MAX_LENGTH) for length in lengths]]


def _error(lengths: list[int], count: int, total: int, log: TrainerLog) -> float | None:
    """Returns how far `count` rows like these are from the logged tokens of an epoch, or None if it is beyond chance.

    `lengths` are those of the first of a file's `total` rows.
    """
    logged, epochs = log.tokens_per_epoch() or (0, 0)
    if not logged or count < 1:
        return None
    if len(lengths) == count == total and float(epochs).is_integer() and sum(lengths) == logged:
        return 0
    mean = statistics.fmean(lengths)
    # Both means are of samples that were drawn without replacement.
    ours = (1 - len(lengths) / total) / len(lengths) + (1 - count / total) / count
    part = epochs % 1
    theirs = part * (1 - part) / (count * epochs**2)
    chance = 3 * statistics.stdev(lengths) * math.sqrt(max(0, ours) + theirs) / mean
    error = abs(mean * count / logged - 1)
    return max(error, math.ulp(0)) if error <= chance + _LENGTH_SLACK else None


def validation_candidates(record: TrainingRecord, adapter: Path, log: TrainerLog) -> list[tuple[RowFile, ...]]:
    """Returns the sets of rows that the logged validation loss may be of, the likeliest first."""
    named = record.validation
    if named and not named.is_guess and all(rows.path and _is_known(rows.split) for rows in named.value):
        return [named.value]
    evaluation = log.evaluations[-1]
    training = record.row_files
    layout = replace(training[0], split=None) if training else RowFile(name="")
    folders = [rows.path.parent for rows in (*(named.value if named else ()), *training) if rows.path]
    files = dict.fromkeys(files_near(adapter, folders))
    fitting = [file for file, count in count_files(list(files)).items() if evaluation.could_be_of(count)]
    fitting.sort(key=lambda file: not any(word in file.name.lower() for word in ("val", "dev", "test")))
    found = [replace(layout, name=shown(file), path=file) for file in fitting]
    if len(training) == 1 and (split := training[0].split):
        seed = _USUAL_SEED if split.seed is None else split.seed
        found.insert(0, replace(training[0], split=replace(split, part="test", seed=seed)))
    return [(rows,) for rows in found[: limits.VALIDATION_FILES]]


def _is_known(split: Split | None) -> bool:
    """Whether it is known which rows a split picks, if there is one."""
    return not split or not split.shuffle or split.seed is not None


def files_near(adapter: Path, more_folders: list[Path] | None = None) -> Iterator[Path]:
    """Yields files that may hold rows: in the working folder, the run and the two above it, and their data folders."""
    run = find.run_of(adapter)
    roots = [*(more_folders or ()), Path.cwd(), run, *run.parents[:2]]
    files = trainer_configs.files_near(roots, ROW_SUFFIXES, _DATA_FOLDERS)
    return islice(filter(_may_hold_rows, files), limits.NEARBY_ROW_FILES)


def _may_hold_rows(file: Path) -> bool:
    """Whether a file is none of those that trainers, tokenizers and llmctl's batches write."""
    is_batch_output = os.path.exists(f"{file}.resume")
    return not _NOT_ROWS.search(file.name) and not is_batch_output


def count_files(files: list[Path]) -> dict[Path, int]:
    """Returns the number of rows in each file that can be read, until the limit on bytes is spent."""
    from llmctl.data.training import count_rows

    counts = {}
    budget = limits.COUNTED_BYTES
    for file in files:
        with suppress(LlmctlError, OSError):
            # Lines are counted far more quickly than other formats are parsed.
            cost = file.stat().st_size // (limits.LINES_SPEEDUP if file.suffix == ".jsonl" else 1)
            if cost <= budget:
                budget -= cost
                counts[file] = count_rows(file)
    return counts
