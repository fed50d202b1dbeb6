"""Stand-ins for the datasets library, and for the functions of TRL and Unsloth that change a data set."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from llmctl.adapters.scripts.libraries import files
from llmctl.adapters.scripts.libraries.standard import Handler, MethodHandler, unchanged
from llmctl.adapters.scripts.python import operators, texts
from llmctl.adapters.scripts.python.heap import chain_origins
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    BATCH_ORIGIN,
    OTHER_KEYS,
    ROW_INDEX,
    UNKNOWN,
    UNKNOWN_ORIGIN,
    AbstractDict,
    AbstractList,
    CallArguments,
    Dataset,
    LibraryObject,
    Repeated,
    RowOrigin,
    Value,
    is_kind,
    known_items,
    known_strings,
    unwrap_optional,
)
from llmctl.core.training import Split

_FILE_LOADERS = ("json", "csv", "parquet", "arrow", "text", "pandas")
_DEFAULT_TEST_SHARE = 0.25
_OTHER_SPLITS = "<other splits>"  # The key of a DatasetDict's attributes that stands for every split not listed.
# The methods that leave the rows alone, those that drop or reorder some, and load_dataset's options that may.
_KEEP_ROWS = {"with_format", "cast", "cast_column", "flatten_indices", "to_iterable_dataset"}
_PICK_ROWS = {"filter", "select", "shuffle", "sort", "shard", "take", "skip"}
_OPTIONS_THAT_PICK = {"field", "skiprows", "nrows", "names", "column_names", "header", "filters"}


@dataclass(frozen=True)
class MappedRow:
    """What a function made of the symbolic row."""

    row: Value
    is_one_to_one: bool  # Whether it makes exactly one row of each that it is given.


def _splits(named: dict[str, Value], others: Value = UNKNOWN) -> LibraryObject:
    """Return a DatasetDict. `others` stands for any split of a folder, or of a data set on the Hub."""
    return LibraryObject("splits", AbstractDict(named | {_OTHER_SPLITS: others}))


def split_of(splits: LibraryObject, name: Value) -> Value:
    """Return `splits[name]` of a DatasetDict. For a folder or the Hub, the name is recorded in the rows' origin."""
    named = splits.attributes.get(name) if isinstance(name, str) else ABSENT
    if named is not ABSENT:
        return named
    others = splits.attributes.get(_OTHER_SPLITS)
    if not isinstance(others, Dataset):
        return UNKNOWN
    if not isinstance(name, str):
        return Dataset(others.row, UNKNOWN_ORIGIN)
    sources = tuple(replace(source, split=name) for source in others.origin.sources)
    return Dataset(others.row, replace(others.origin, sources=sources))


def as_dataset(value: Value) -> Value:
    """Return a value that the script uses as one data set.

    A script does not show whether `load_from_disk` gives a Dataset or a DatasetDict, so it is modelled as a
    DatasetDict. If the script uses that as one data set, it was a Dataset, which is returned here. Any other value
    is returned as it is.
    """
    value = unwrap_optional(value)
    others = value.attributes.get(_OTHER_SPLITS) if is_kind(value, "splits") else None
    return others if isinstance(others, Dataset) else value


def _unchanged_rows(origin: RowOrigin) -> Dataset:
    """Return a data set whose rows are just as their file has them."""
    return Dataset(AbstractDict.file_row(), origin)


def _rows_in_files(paths: Value, folder: Value = None) -> Dataset:
    """Return the data set that one path or a list of them holds. They are relative to `folder`, if one is given."""
    listed = known_items(paths) or [paths]
    if folder is not None:
        listed = [operators.joined_path([folder, path]) for path in listed]
    return _unchanged_rows(chain_origins([files.origin_of(path) for path in listed]))


def _load_dataset(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `load_dataset(...)`: a DatasetDict, or the split that the call asks for."""
    given = arguments.by_name("path", "name", "data_dir", "data_files", "split")
    path = texts.as_text(given.get("path", UNKNOWN))
    data_files = given.get("data_files", None)
    folder = given.get("data_dir", None)
    if path not in _FILE_LOADERS and (data_files is not None or folder is not None):  # They lie within `path`.
        folder = path if folder is None else operators.joined_path([path, folder])
    if data_files is None:
        loaded = _splits({}, _rows_in_files(path if folder is None else folder))
    elif isinstance(data_files, AbstractDict) and not data_files.other_keys:
        loaded = _splits({split: _rows_in_files(paths, folder) for split, paths in data_files.known().items()})
    else:
        rows = _rows_in_files(data_files, folder)
        others = UNKNOWN if rows.origin.sources else rows  # Unknown `data_files` may be a dict of any splits.
        loaded = _splits({"train": rows}, others)
    if _OPTIONS_THAT_PICK & given.known().keys():
        loaded = _each_split(loaded, files.incomplete)
    return _chosen_split(interpreter, loaded, given.get("split", None))


def _load_from_disk(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `load_from_disk(folder)`, as a DatasetDict that may have any split."""
    return _splits({}, _rows_in_files(arguments.first))


def _from_files(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `Dataset.from_json(paths)`, or of its like for another format."""
    return _rows_in_files(arguments.first)


def _chosen_split(interpreter: Interpreter, loaded: LibraryObject, wanted: Value) -> Value:
    """Return what load_dataset's `split` argument picks: all splits, a list of them, one, or a slice of one."""
    if wanted is None:
        return loaded
    if isinstance(wanted, AbstractList) and wanted.has_known_length:
        return AbstractList([_chosen_split(interpreter, loaded, each) for each in wanted.content])
    start = next(iter(texts.parts_of(wanted)), None)
    first_word = re.match(r"\w+", start) if isinstance(start, str) else None
    name = first_word[0] if first_word else UNKNOWN
    rows = split_of(loaded, name)
    if not isinstance(rows, Dataset):
        return _unchanged_rows(UNKNOWN_ORIGIN)
    return rows if name == wanted else files.incomplete(rows)  # A slice is written as "train[:90%]".


def _each_split(splits: LibraryObject, change: Callable[[Dataset], Value]) -> LibraryObject:
    """Return a DatasetDict with a change applied to each of its splits."""
    before = splits.attributes.copy()  # The change calls the script's own code, which may add a split.
    changed = {name: change(rows) if isinstance(rows, Dataset) else rows for name, rows in before.content.items()}
    return LibraryObject("splits", AbstractDict(changed))


def _new_splits(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `DatasetDict(...)`, which takes a dict of splits or keyword arguments."""
    named = arguments.positional[0] if arguments.positional else arguments.keywords
    return _splits(named.known()) if isinstance(named, AbstractDict) and not named.other_keys else UNKNOWN


def batch_of(row: Value) -> Value:
    """Return the batch that `map(batched=True)` makes of rows like this one: a dict with a list for each column."""
    if not isinstance(row, AbstractDict):
        return UNKNOWN
    batch = AbstractDict()
    for name, cell in row.content.items():
        batch.content[name] = ABSENT if cell is ABSENT else AbstractList([Repeated(cell, BATCH_ORIGIN)])
    if row.other_keys:
        batch.content[OTHER_KEYS] = "batch" if row.other_keys == "columns" else "unknown"
    return batch


def row_of_batch(interpreter: Interpreter, batch: Value) -> MappedRow:
    """Return the symbolic row of a batch that a function returned. This is the inverse of `batch_of`."""
    if not isinstance(batch, AbstractDict):
        return MappedRow(UNKNOWN, is_one_to_one=False)
    columns = {name: interpreter.any_item_of(cells) for name, cells in batch.known().items()}
    row = AbstractDict({name: column.item for name, column in columns.items()})
    if batch.other_keys:
        row.content[OTHER_KEYS] = "columns" if batch.other_keys == "batch" else "unknown"
    return MappedRow(row, is_one_to_one=any(column.origin == BATCH_ORIGIN for column in columns.values()))


def _apply_to_row(interpreter: Interpreter, function: Value, rows: Dataset, options: AbstractDict) -> MappedRow:
    """Call a function on the symbolic row as `Dataset.map` would with these options, and return what it made."""
    is_batched = options.get("batched", False)
    if not isinstance(is_batched, bool):
        return MappedRow(UNKNOWN, is_one_to_one=False)
    given = batch_of(rows.row) if is_batched else files.copy_of_row(rows)
    positional = [given]
    if (names := options.get("input_columns", None)) is not None:
        positional = [interpreter.item(given, name) for name in known_items(names) or [names]]
    if options.get("with_indices", False):
        positional.append(UNKNOWN if is_batched else ROW_INDEX)
    keywords = operators.as_keywords(options.get("fn_kwargs", None))
    result = interpreter.call(function, CallArguments(tuple(positional), keywords))
    if result is None:  # The function may have changed its argument in place.
        result = given
    return row_of_batch(interpreter, result) if is_batched else MappedRow(result, is_one_to_one=True)


def _map(interpreter: Interpreter, rows: Dataset, arguments: CallArguments) -> Dataset:
    """Return `rows.map(function, ...)`: the columns that the function returns, over the old ones that are kept."""
    mapped = _apply_to_row(interpreter, arguments.first, rows, arguments.keywords)
    origin = rows.origin if mapped.is_one_to_one else rows.origin.incomplete
    if not isinstance(mapped.row, AbstractDict):
        return Dataset(UNKNOWN, origin)
    if mapped.row.other_keys == "unknown":  # It may have overwritten any of the old columns.
        return Dataset(mapped.row, origin)
    kept = _without_columns(rows, arguments.keyword("remove_columns")).row
    if not isinstance(kept, AbstractDict):
        kept = AbstractDict.unknown()
    return Dataset(AbstractDict(kept.content | mapped.row.known()), origin)


def _column_names(names: Value) -> list[str] | None:
    """Return the names in an argument that takes one column or a list of them, or None if they are not known."""
    return [names] if isinstance(names, str) else known_strings(names)


def _without_columns(rows: Dataset, names: Value) -> Dataset:
    """Return the rows without the columns in map's `remove_columns`.

    Names that are not known are taken to be all of them, as in the usual `remove_columns=dataset.column_names`.
    """
    if names is None:
        return rows
    listed = _column_names(names)
    if listed is None:
        return Dataset(AbstractDict(), rows.origin)
    return files.with_columns(rows, dict.fromkeys(listed, ABSENT))


def _remove_columns(rows: Dataset, names: Value) -> Dataset:
    """Return `rows.remove_columns(names)`. Unknown names are taken to be of columns that training does not need."""
    return rows if _column_names(names) is None else _without_columns(rows, names)


def _train_test_split(rows: Dataset, arguments: CallArguments) -> LibraryObject:
    """Return `rows.train_test_split(...)`. Each side's origin records the split, if llmctl can describe it."""
    split = _split_described_by(arguments)
    is_one_whole_source = len(rows.origin.sources) == 1 and rows.origin.is_complete and not rows.origin.split
    if split is None or not is_one_whole_source:
        some_rows = Dataset(rows.row, RowOrigin(rows.origin.sources, is_complete=False))
        return _splits({"train": some_rows, "test": some_rows})
    train = Dataset(rows.row, replace(rows.origin, split=split))
    test = Dataset(rows.row, replace(rows.origin, split=replace(split, part="test")))
    return _splits({"train": train, "test": test})


def _split_described_by(arguments: CallArguments) -> Split | None:
    """Return the train side of a `train_test_split`, or None if it has an option that Split cannot hold."""
    given = arguments.by_name("test_size", "train_size", "shuffle", "stratify_by_column", "seed")
    if any(given.get(name, None) is not None for name in ("train_size", "stratify_by_column", "generator")):
        return None
    size = given.get("test_size", None)
    if size is None:
        size = _DEFAULT_TEST_SHARE
    shuffle = given.get("shuffle", True)
    if not (type(size) in (int, float) and size > 0 and isinstance(shuffle, bool)):
        return None
    seed = given.get("seed", None)
    known_seed = seed if type(seed) is int and seed >= 0 else None
    return Split(part="train", test_size=size, seed=known_seed, shuffle=shuffle)


def call_dataset_method(interpreter: Interpreter, rows: Dataset, name: str, arguments: CallArguments) -> Value:
    """Return the result of one of a Dataset's methods. One that is not modelled gives UNKNOWN."""
    match name:
        case "map":
            return _map(interpreter, rows, arguments)
        case "train_test_split":
            return _train_test_split(rows, arguments)
        case "rename_column":
            old = arguments.get(0, "original_column_name")
            new = arguments.get(1, "new_column_name")
            return files.renamed(rows, AbstractDict({old: new}) if isinstance(old, str) else UNKNOWN)
        case "rename_columns":
            return files.renamed(rows, arguments.first)
        case "remove_columns":
            return _remove_columns(rows, arguments.first)
        case "select_columns":
            return files.only_columns(rows, _column_names(arguments.first))
        case "add_column" if isinstance(arguments.first, str):
            cell = interpreter.any_item_of(arguments.get(1, "column")).item
            return files.with_columns(rows, {arguments.first: cell})
        case "unique" if isinstance(arguments.first, str):
            return files.column_of(files.incomplete(rows), arguments.first)
        case "class_encode_column" if isinstance(arguments.first, str):
            return files.with_columns(rows, {arguments.first: UNKNOWN})
        case "to_pandas":
            return files.new_frame(rows)
        case "to_list":
            return AbstractList([files.each_row(rows)])
        case "with_transform":
            transformed = _apply_to_row(interpreter, arguments.first, rows, AbstractDict({"batched": True}))
            return Dataset(transformed.row, rows.origin)
    if name in _PICK_ROWS:
        return files.incomplete(rows)
    return rows if name in _KEEP_ROWS else UNKNOWN


def _call_splits_method(interpreter: Interpreter, splits: Value, name: str, arguments: CallArguments) -> Value:
    """Return the result of one of a DatasetDict's methods. Most apply the Dataset's method to each split."""
    are_all_listed = splits.attributes.get(_OTHER_SPLITS) is UNKNOWN
    if name in ("get", "pop"):
        key = arguments.first
        is_missing = are_all_listed and isinstance(key, str) and splits.attributes.get(key) is ABSENT
        return arguments.get(1, "default") if is_missing else split_of(splits, key)
    if name == "values" and are_all_listed:
        return tuple(rows for key, rows in splits.attributes.known().items() if key != _OTHER_SPLITS)
    if name in ("keys", "items", "values"):
        return UNKNOWN
    if name in ("train_test_split", "select", "to_pandas", "to_list"):  # Only a Dataset has these, so it is one.
        rows = as_dataset(splits)
        return UNKNOWN if rows is splits else interpreter.call_method(rows, name, arguments)
    return _each_split(splits, lambda rows: call_dataset_method(interpreter, rows, name, arguments))


def dataset_item(rows: Dataset, key: Value) -> Value:
    """Return `rows[key]`: a column for a name, or the symbolic row for its index. Any other key gives UNKNOWN."""
    if isinstance(key, str):
        return files.column_of(rows, key)
    return files.copy_of_row(rows) if key is ROW_INDEX else UNKNOWN


def _from_rows(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `Dataset.from_list`, `from_dict` or `from_pandas`."""
    return files.rows_of(interpreter, arguments.first)


def _from_generator(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `Dataset.from_generator(function)`: the rows that the function yields."""
    keywords = operators.as_keywords(arguments.keyword("gen_kwargs"))
    return files.rows_of(interpreter, interpreter.call(arguments.first, CallArguments((), keywords)))


def _interleave(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `interleave_datasets(parts)`: the rows of all the parts, in an unknown order."""
    return files.incomplete(files.concatenation(interpreter, arguments.first))


def _to_sharegpt(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of Unsloth's `to_sharegpt(rows)`.

    It joins columns into a question and rows into conversations, so all that is known is that those start with no
    system message.
    """
    if not isinstance(rows := as_dataset(arguments.first), Dataset):
        return UNKNOWN
    turns = [AbstractDict({"role": role, "content": UNKNOWN}) for role in ("user", "assistant")]
    return Dataset(AbstractDict({"conversations": AbstractList([*turns, Repeated(UNKNOWN)])}), rows.origin.incomplete)


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(("load_dataset", "MsDataset.load"), _load_dataset),
    **dict.fromkeys(("load_from_disk", "Dataset.load_from_disk", "DatasetDict.load_from_disk"), _load_from_disk),
    **{f"Dataset.from_{kind}": _from_files for kind in _FILE_LOADERS},
    **dict.fromkeys(("Dataset.from_list", "Dataset.from_dict", "Dataset.from_pandas"), _from_rows),
    **dict.fromkeys(("standardize_sharegpt", "standardize_data_formats"), unchanged),
    "Dataset.from_generator": _from_generator,
    "DatasetDict": _new_splits,
    "concatenate_datasets": lambda interpreter, arguments: files.concatenation(interpreter, arguments.first),
    "interleave_datasets": _interleave,
    "to_sharegpt": _to_sharegpt,
}
METHODS: dict[str, MethodHandler] = {"splits": _call_splits_method}
