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
from llmctl.adapters.trainers import trl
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
_USUAL_SEED = 42  # LLaMA-Factory, ms-swift and most scripts split validation rows off with this seed.
_LENGTH_SLACK = 0.01  # For a token or so that a trainer's release adds to each row, or leaves out.
_MIN_STEPS_TO_TRUST_COUNT = 10  # With fewer steps in an epoch, too many files have a number of rows that fits.


PromptForRecord = Callable[[TrainingRecord], PromptSpec]  # Gives the prompt that a record stands for.


@dataclass(frozen=True)
class _Candidate:
    """The rows of a file, or of its training split, whose number fits the log."""

    rows: RowFile
    rows_in_file: int

    @property
    def trained_rows(self) -> int:
        """The number of rows that are left to train on, once any validation rows are split off."""
        split = self.rows.split
        return self.rows_in_file - split.test_rows(self.rows_in_file) if split else self.rows_in_file


@dataclass(frozen=True)
class _Match:
    """A file, read in one way, whose tokens come to about what the log counted."""

    rows: RowFile
    template: TrainedTemplate | None  # None stands for the template that the record has already.
    system: str | None  # The system prompt of its first row.
    error: float  # As a share of the logged count. Exactly 0 only if every row was counted.


def with_nearby_rows(
    record: TrainingRecord, adapter: Path, log: TrainerLog, prompt_for: PromptForRecord, trust_remote_code: bool
) -> TrainingRecord:
    """Returns the record with the training rows that fit the trainer's log, and with the facts that they show.

    A single file that the record names is checked against the log, which may also settle whether a template was
    applied. If it does not fit, or if the record names none, the files near the run are searched.
    """
    named_files = [rows.path for rows in record.row_files if rows.path]
    if record.rows and named_files:
        if len(named_files) > 1 or not log.tokens_per_epoch() or not prompt_for(record).tokenizer:
            return record
        found = _search(record, named_files, log, prompt_for, trust_remote_code)
        if found.rows and record.rows.is_guess:
            return _with_found_rows(record, found)
        if found.rows or record.rows.status == "given" or record.rows.saved:
            is_template_guess = not record.template or record.template.is_guess
            return replace(record, template=found.template) if found.template and is_template_guess else record
        record = _with_rows_doubted(record, named_files[0])

    nearby_files = list(files_near(adapter))
    if not nearby_files:
        return record
    found = _search(replace(record, rows=None), nearby_files, log, prompt_for, trust_remote_code)
    return _with_found_rows(record, found)


def _search(
    record: TrainingRecord, files: list[Path], log: TrainerLog, prompt_for: PromptForRecord, trust_remote_code: bool
) -> TrainingRecord:
    """Returns a record that names the one of these files which fits the log, or an empty record. The result is cached.

    Files are compared by their tokens if the log counted tokens, and otherwise only by their number of rows.
    """
    spec = prompt_for(record)

    def choose() -> TrainingRecord:
        candidates = _candidates_by_row_count(record, files, log)
        if log.tokens_per_epoch() and spec.tokenizer and spec.template:
            return _choose_by_tokens(record, candidates, log, prompt_for, trust_remote_code)
        if _is_packed(record):
            return TrainingRecord()
        return _choose_by_count(candidates, log)

    return fact_cache.cached((log.identity, log.step, record, spec.template, spec.tokenizer), files, choose)


def _with_rows_doubted(record: TrainingRecord, file: Path) -> TrainingRecord:
    """Returns the record with its rows, and every fact that was read from their file, marked as guesses.

    This is for a file that does not fit the log, and so may have changed since training.
    """
    doubted = {
        name: replace(fact, status="guessed")
        for name, fact in record.facts().items()
        if name == "rows" or fact.source == shown(file)
    }
    return replace(record, **doubted)  # type: ignore[arg-type]


def _with_found_rows(record: TrainingRecord, found: TrainingRecord) -> TrainingRecord:
    """Returns the record with the rows and template that a search found, and with the facts that those rows show."""
    if not found.rows:
        return record
    # What was guessed from the answers of the former rows is dropped with them.
    sampling = None if record.sampling and record.sampling.is_guess else record.sampling
    classifies = None if record.classifies and record.classifies.is_guess else record.classifies
    template = found.template or record.template
    record = replace(record, rows=found.rows, template=template, sampling=sampling, classifies=classifies)
    with_rows = row_facts.with_row_facts(record)
    return replace(with_rows, template=found.template or with_rows.template)


def _is_packed(record: TrainingRecord) -> bool:
    """Returns whether training packed rows into longer sequences, so that its steps say nothing of their number."""
    return bool(record.loss and record.loss.value.packing)


def _candidates_by_row_count(record: TrainingRecord, files: list[Path], log: TrainerLog) -> list[_Candidate]:
    """Returns the files, whole or split, whose number of rows fits the log's steps. With packing, any number does."""
    candidates = {}
    for file, rows_in_file in count_files(files).items():
        for rows in _training_parts(record, file, rows_in_file, log):
            candidate = _Candidate(rows, rows_in_file)
            if _is_packed(record) or log.could_be_of(candidate.trained_rows):
                candidates[rows.name, rows.split] = candidate
    return list(candidates.values())


def _training_parts(record: TrainingRecord, file: Path, total: int, log: TrainerLog) -> list[RowFile]:
    """Returns the parts of a file that may have been trained on: all `total` rows, or all but a validation split.

    If the record names the rows, only those are returned.
    """
    if record.row_files:
        return record.row_files[:1]
    rows = RowFile(name=shown(file), path=file)
    held_out = log.evaluations[-1].rows if log.evaluations else None
    if held_out and held_out < total:
        return [rows, replace(rows, split=Split(part="train", test_size=held_out))]
    return [rows]


def _choose_by_count(candidates: list[_Candidate], log: TrainerLog) -> TrainingRecord:
    """Returns a record that guesses the training rows from their number alone, or an empty record if that is unclear.

    It is clear if just one candidate has "train" in its name, or if there is just one and an epoch had enough steps.
    """
    first_of_each_file = {candidate.rows.name: candidate.rows for candidate in reversed(candidates)}
    chosen = [rows for name, rows in first_of_each_file.items() if "train" in Path(name).name.lower()]
    if not chosen and (log.steps_per_epoch or 0) >= _MIN_STEPS_TO_TRUST_COUNT:
        chosen = list(first_of_each_file.values())
    if len(chosen) != 1:
        return TrainingRecord()
    return TrainingRecord(rows=Fact(tuple(chosen), "guessed", BY_COUNT))


def _choose_by_tokens(
    record: TrainingRecord,
    candidates: list[_Candidate],
    log: TrainerLog,
    prompt_for: PromptForRecord,
    trust_remote_code: bool,
) -> TrainingRecord:
    """Returns a record with the rows and template whose tokens come nearest to the log's count, or an empty record.

    They count as verified if the count is met exactly, and every exact match has the same system prompt.
    """
    matches: list[_Match] = []
    for candidate in candidates[: limits.TOKENISED_FILES]:
        with suppress(LlmctlError):
            matches.extend(_token_matches(record, candidate, log, prompt_for, trust_remote_code))
    if not matches:
        return TrainingRecord()
    best = min(matches, key=lambda match: (match.error, "train" not in match.rows.name))
    exact_systems = {match.system for match in matches if not match.error}
    rows = Fact[tuple[RowFile, ...]]((best.rows,), "verified" if len(exact_systems) == 1 else "guessed", BY_TOKENS)
    return TrainingRecord(rows=rows, template=None if best.template is None else rows.of(best.template))


def _token_matches(
    record: TrainingRecord, candidate: _Candidate, log: TrainerLog, prompt_for: PromptForRecord, trust_remote_code: bool
) -> Iterator[_Match]:
    """Tokenises a candidate's first rows with each possible template, and yields the ways that fit the log's count."""
    from llmctl.data.training import examples_of, system_of
    from llmctl.planning.row_tokens import RowEncoder
    from llmctl.prompts.prompter import Prompter

    examples = list(examples_of(candidate.rows, limits.TOKENISED_ROWS))
    system = system_of(examples[0].request) if examples else None
    for template in _possible_templates(record, examples):
        assumed = record if template is None else replace(record, template=Fact(template, "guessed", ""))
        encoder = RowEncoder(Prompter(prompt_for(assumed), trust_remote_code))
        full_lengths = encoder.lengths(examples, limits.TOKENISED_TOKENS)
        for lengths in _truncated_lengths(full_lengths, record):
            error = _token_count_error(lengths, candidate, log)
            if error is not None:
                yield _Match(candidate.rows, template, system, error)


def _possible_templates(record: TrainingRecord, examples: "list[Example]") -> list[TrainedTemplate | None]:
    """Returns the templates that these rows may have been trained with. None stands for the one in the record."""
    if not row_facts.is_template_open(record) or any(example.request.prompt for example in examples):
        return [None]
    tokenizers_template = {name: value for name, value in record.template_settings.items() if name == "template_args"}
    if all(example.is_text_pair for example in examples):
        return [tokenizers_template, row_facts.RAW_TEXT]
    return [tokenizers_template]


def _truncated_lengths(lengths: list[int], record: TrainingRecord) -> list[list[int]]:
    """Returns the rows' lengths once for each length limit that training may have had.

    Fewer than two rows give nothing, since their spread cannot be estimated.
    """
    if len(lengths) < 2:
        return []
    if record.loss and record.loss.value.max_length:
        return [[min(length, record.loss.value.max_length) for length in lengths]]
    return [lengths, [min(length, trl.MAX_LENGTH) for length in lengths]]


def _token_count_error(lengths: list[int], candidate: _Candidate, log: TrainerLog) -> float | None:
    """Returns how far a candidate's tokens are from the log's count for an epoch, as a share of that count.

    `lengths` are those of the candidate's first rows, from which its total is estimated. The result is None if the gap
    is more than chance explains. It is exactly 0 only if every row was counted and the totals are equal.
    """
    logged_tokens, epochs = log.tokens_per_epoch() or (0, 0)
    in_file = candidate.rows_in_file
    trained = candidate.trained_rows
    if not logged_tokens or trained < 1:
        return None
    if len(lengths) == trained == in_file and float(epochs).is_integer() and sum(lengths) == logged_tokens:
        return 0

    # Three samples, each drawn without replacement, make the mean length uncertain: the rows that we counted, the rows
    # of the training split, and those of an unfinished epoch. Each variance is in units of one row's variance.
    counted_variance = (1 - len(lengths) / in_file) / len(lengths)
    split_variance = (1 - trained / in_file) / trained
    part_of_epoch = epochs % 1
    epoch_variance = part_of_epoch * (1 - part_of_epoch) / (trained * epochs**2)
    variance = max(0, counted_variance + split_variance) + epoch_variance

    mean_length = statistics.fmean(lengths)
    three_sigma = 3 * statistics.stdev(lengths) * math.sqrt(variance) / mean_length
    error = abs(mean_length * trained / logged_tokens - 1)
    if error > three_sigma + _LENGTH_SLACK:
        return None
    return max(error, math.ulp(0))  # An estimate never counts as exact.


def validation_candidates(record: TrainingRecord, adapter: Path, log: TrainerLog) -> list[tuple[RowFile, ...]]:
    """Returns the sets of rows that the logged validation loss may have been measured on, the likeliest first.

    Rows that the record names for certain are the only candidate. Otherwise the candidates are the other side of the
    training split, and then nearby files with the right number of rows.
    """
    named = record.validation
    if named and not named.is_guess and all(rows.path and _is_reproducible(rows.split) for rows in named.value):
        return [named.value]

    training = record.row_files
    named_rows = named.value if named else ()
    data_folders = [rows.path.parent for rows in (*named_rows, *training) if rows.path]
    row_counts = count_files(list(dict.fromkeys(files_near(adapter, data_folders))))
    files = [file for file, count in row_counts.items() if log.evaluations[-1].could_be_of(count)]
    files.sort(key=lambda file: not any(word in file.name.lower() for word in ("val", "dev", "test")))
    same_columns = replace(training[0], split=None) if training else RowFile(name="")
    candidates = [replace(same_columns, name=shown(file), path=file) for file in files]

    if len(training) == 1 and (split := training[0].split):
        seed = _USUAL_SEED if split.seed is None else split.seed
        candidates.insert(0, replace(training[0], split=replace(split, part="test", seed=seed)))
    return [(rows,) for rows in candidates[: limits.VALIDATION_FILES]]


def _is_reproducible(split: Split | None) -> bool:
    """Returns whether we can pick the same rows as a split did. We cannot if it shuffled with an unknown seed."""
    return not split or not split.shuffle or split.seed is not None


def files_near(adapter: Path, more_folders: list[Path] | None = None) -> Iterator[Path]:
    """Yields files that may hold rows: in the working folder, the run and the two above it, and their data folders."""
    run = find.run_of(adapter)
    roots = [*(more_folders or ()), Path.cwd(), run, *run.parents[:2]]
    files = trainer_configs.files_near(roots, ROW_SUFFIXES, _DATA_FOLDERS)
    return islice(filter(_may_hold_rows, files), limits.NEARBY_ROW_FILES)


def _may_hold_rows(file: Path) -> bool:
    """Returns False for a file that is known to be written by a trainer, a tokenizer or one of llmctl's batches."""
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
