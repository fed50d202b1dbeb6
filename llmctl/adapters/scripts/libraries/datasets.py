"""The datasets library, and the functions of TRL and Unsloth that change a data set."""

import re
from collections.abc import Callable
from dataclasses import replace

from llmctl.adapters.scripts.libraries import files
from llmctl.adapters.scripts.libraries.standard import Handler, MethodHandler, unchanged
from llmctl.adapters.scripts.python import operators, texts
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.memory import chained
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    BATCH,
    NOWHERE,
    POSITION,
    UNKNOWN,
    Arguments,
    Dataset,
    Each,
    Items,
    Origin,
    Rest,
    Table,
    Thing,
    Value,
    elements,
    is_kind,
    present,
    strings,
)
from llmctl.core.training import Split

_FILE_LOADERS = ("json", "csv", "parquet", "arrow", "text", "pandas")
_DEFAULT_TEST_SHARE = 0.25
_OTHER_SPLITS = "the splits that are not named"
_KEEP_ROWS = {"with_format", "cast", "cast_column", "flatten_indices", "to_iterable_dataset"}
_PICK_ROWS = {"filter", "select", "shuffle", "sort", "shard", "take", "skip"}
_OPTIONS_THAT_PICK = {"field", "skiprows", "nrows", "names", "column_names", "header", "filters"}


def _splits(named: dict[str, Value], others: Value = UNKNOWN) -> Thing:
    """Returns a DatasetDict. `others` stands for any split of a folder, or of a data set on the Hub."""
    return Thing("splits", Table(named | {_OTHER_SPLITS: others}))


def split_of(splits: Thing, name: Value) -> Value:
    """Returns `splits[name]`."""
    named = splits.attributes.get(name) if isinstance(name, str) else ABSENT
    others = splits.attributes.get(_OTHER_SPLITS)
    if named is not ABSENT or not isinstance(others, Dataset):
        return UNKNOWN if named is ABSENT else named
    if not isinstance(name, str):
        return Dataset(others.row, NOWHERE)
    sources = tuple(replace(source, split=name) for source in others.origin.sources)
    return Dataset(others.row, replace(others.origin, sources=sources))


def as_dataset(value: Value) -> Value:
    """Returns what load_from_disk gave, where it is used as one data set and not as several splits."""
    value = present(value)
    others = value.attributes.get(_OTHER_SPLITS) if is_kind(value, "splits") else None
    return others if isinstance(others, Dataset) else value


def _raw(origin: Origin) -> Dataset:
    return Dataset(Table.open("columns"), origin)


def _files(paths: Value, folder: Value = None) -> Dataset:
    listed = elements(paths) or [paths]
    if folder is not None:
        listed = [operators.joined_path([folder, path]) for path in listed]
    return _raw(chained([files.origin_of(path) for path in listed]))


def _load_dataset(python: Interpreter, arguments: Arguments) -> Value:
    given = arguments.named("path", "name", "data_dir", "data_files", "split")
    path = texts.concatenated([given.get("path", UNKNOWN)])
    paths = given.get("data_files", None)
    folder = given.get("data_dir", None)
    if path not in _FILE_LOADERS and (paths is not None or folder is not None):
        folder = path if folder is None else operators.joined_path([path, folder])
    if paths is None:
        loaded = _splits({}, _files(path if folder is None else folder))
    elif isinstance(paths, Table) and not paths.rest:
        loaded = _splits({name: _files(each, folder) for name, each in paths.known().items()})
    else:
        rows = _files(paths, folder)
        loaded = _splits({"train": rows}, UNKNOWN if rows.origin.sources else rows)
    if _OPTIONS_THAT_PICK & given.known().keys():
        loaded = _each_split(loaded, files.partly)
    return _chosen_split(python, loaded, given.get("split", None))


def _chosen_split(python: Interpreter, loaded: Thing, wanted: Value) -> Value:
    if wanted is None:
        return loaded
    if isinstance(wanted, Items) and wanted.is_exact:
        return Items([_chosen_split(python, loaded, each) for each in wanted.content])
    start = next(iter(texts.parts_of(wanted)), None)
    name = re.match(r"\w+", start) if isinstance(start, str) else None
    rows = split_of(loaded, name[0] if name else UNKNOWN)
    if not isinstance(rows, Dataset):
        return _raw(NOWHERE)
    return rows if name and name[0] == wanted else files.partly(rows)  # As in "train[:90%]".


def _each_split(splits: Thing, change: Callable[[Dataset], Value]) -> Thing:
    changed = {
        name: change(rows) if isinstance(rows, Dataset) else rows for name, rows in splits.attributes.content.items()
    }
    return Thing("splits", Table(changed))


def _new_splits(python: Interpreter, arguments: Arguments) -> Value:
    named = arguments.positional[0] if arguments.positional else arguments.keywords
    return _splits(named.known()) if isinstance(named, Table) and not named.rest else UNKNOWN


def batch_of(row: Value) -> Value:
    if not isinstance(row, Table):
        return UNKNOWN
    lists: dict[Value, Value] = {}
    lists |= {name: cell if cell is ABSENT else Items([Each(cell, BATCH)]) for name, cell in row.content.items()}
    if row.rest:
        lists[Rest.KEY] = "column lists" if row.rest == "columns" else "unknown"
    return Table(lists)


def row_of_batch(python: Interpreter, batch: Value) -> tuple[Value, bool]:
    """Returns one row of a batch, and whether the batch still has a row for each that it had."""
    if not isinstance(batch, Table):
        return UNKNOWN, False
    columns = {name: python.memory.summary(python.items_of(cells)) for name, cells in batch.known().items()}
    row = Table({name: each.item for name, each in columns.items()})
    if batch.rest:
        row.content[Rest.KEY] = "columns" if batch.rest == "column lists" else "unknown"
    return row, any(each.origin == BATCH for each in columns.values())


def applied(python: Interpreter, function: Value, rows: Dataset, options: Table) -> tuple[Value, bool]:
    """Returns what `map`'s function makes of a row, and whether it makes one row of each."""
    is_batched = options.get("batched", False)
    if not isinstance(is_batched, bool):
        return UNKNOWN, False
    given = batch_of(rows.row) if is_batched else files.fresh_row(rows)
    positional = [given]
    if (names := options.get("input_columns", None)) is not None:
        positional = [python.item(given, name) for name in elements(names) or [names]]
    if options.get("with_indices", False):
        positional.append(UNKNOWN if is_batched else POSITION)
    keywords = operators.merged(Table(), options.get("fn_kwargs", None) or Table())
    result = python.call(function, Arguments(tuple(positional), keywords))
    result = given if result is None else result
    return row_of_batch(python, result) if is_batched else (result, True)


def _map(python: Interpreter, rows: Dataset, arguments: Arguments) -> Dataset:
    result, is_one_each = applied(python, arguments.first, rows, arguments.keywords)
    origin = rows.origin if is_one_each else rows.origin.partly
    if not isinstance(result, Table) or result.rest == "unknown":
        return Dataset(result if isinstance(result, Table) else UNKNOWN, origin)
    kept = _without(rows, arguments.get(None, "remove_columns")).row
    content = kept.content if isinstance(kept, Table) else {Rest.KEY: "unknown"}
    return Dataset(Table(content | result.known()), origin)


def _without(rows: Dataset, names: Value) -> Dataset:
    if names is None:
        return rows
    listed = [names] if isinstance(names, str) else strings(names)
    if listed is not None:
        return files.with_columns(rows, dict.fromkeys(listed, ABSENT))
    return Dataset(Table(), rows.origin)


def _remove_columns(rows: Dataset, names: Value) -> Dataset:
    """Names that are not known are taken to be of columns that training does not need."""
    return _without(rows, names) if isinstance(names, str) or strings(names) is not None else rows


def _train_test_split(rows: Dataset, arguments: Arguments) -> Thing:
    given = arguments.named("test_size", "train_size", "shuffle", "stratify_by_column", "seed")
    size = given.get("test_size", None)
    size = _DEFAULT_TEST_SHARE if size is None else size
    seed = given.get("seed", None)
    shuffle = given.get("shuffle", True)
    is_plain_split = all(given.get(name, None) is None for name in ("train_size", "stratify_by_column", "generator"))
    is_of_one_file = len(rows.origin.sources) == 1 and rows.origin.is_whole and not rows.origin.split
    if not (
        is_plain_split and is_of_one_file and type(size) in (int, float) and size > 0 and isinstance(shuffle, bool)
    ):
        unsplit = Dataset(rows.row, Origin(rows.origin.sources, is_whole=False))
        return _splits({"train": unsplit, "test": unsplit})
    known_seed = seed if type(seed) is int and seed >= 0 else None
    split = Split(part="train", test_size=size, seed=known_seed, shuffle=shuffle)
    return _splits(
        {
            "train": Dataset(rows.row, replace(rows.origin, split=split)),
            "test": Dataset(rows.row, replace(rows.origin, split=replace(split, part="test"))),
        }
    )


def call_dataset_method(python: Interpreter, rows: Dataset, name: str, arguments: Arguments) -> Value:
    match name:
        case "map":
            return _map(python, rows, arguments)
        case "train_test_split":
            return _train_test_split(rows, arguments)
        case "rename_column":
            old = arguments.get(0, "original_column_name")
            return files.renamed(
                rows, Table({old: arguments.get(1, "new_column_name")}) if isinstance(old, str) else None
            )
        case "rename_columns":
            return files.renamed(rows, arguments.first)
        case "remove_columns":
            return _remove_columns(rows, arguments.first)
        case "select_columns":
            names = arguments.first
            return files.only_columns(rows, [names] if isinstance(names, str) else strings(names))
        case "add_column" if isinstance(arguments.first, str):
            cells = python.memory.summary(python.items_of(arguments.get(1, "column")))
            return files.with_columns(rows, {arguments.first: cells.item})
        case "to_pandas":
            return files.frame(rows)
        case "to_list":
            return Items([Each(files.fresh_row(rows), rows.origin)])
        case "with_transform":
            return Dataset(applied(python, arguments.first, rows, Table({"batched": True}))[0], rows.origin)
    if name in _PICK_ROWS:
        return files.partly(rows)
    return rows if name in _KEEP_ROWS else UNKNOWN


def _call_splits_method(python: Interpreter, splits: Value, name: str, arguments: Arguments) -> Value:
    if name in ("get", "pop"):
        is_closed = splits.attributes.get(_OTHER_SPLITS) is UNKNOWN and isinstance(arguments.first, str)
        is_missing = is_closed and splits.attributes.get(arguments.first) is ABSENT
        return arguments.get(1, "default") if is_missing else split_of(splits, arguments.first)
    if name == "values" and splits.attributes.get(_OTHER_SPLITS) is UNKNOWN:
        return tuple(rows for key, rows in splits.attributes.known().items() if key != _OTHER_SPLITS)
    if name in ("train_test_split", "select", "to_pandas", "to_list"):
        return python.call_method(as_dataset(splits), name, arguments) if as_dataset(splits) is not splits else UNKNOWN
    if name in ("keys", "items", "values"):
        return UNKNOWN
    return _each_split(splits, lambda rows: call_dataset_method(python, rows, name, arguments))


def dataset_item(rows: Dataset, key: Value) -> Value:
    """Returns `rows[key]`: a column or a row."""
    if isinstance(key, str):
        return files.column_of(rows, key)
    return files.fresh_row(rows) if key is POSITION else UNKNOWN


def _from_rows(python: Interpreter, arguments: Arguments) -> Value:
    return files.rows_of(python, arguments.first)


def _from_generator(python: Interpreter, arguments: Arguments) -> Value:
    keywords = operators.merged(Table(), arguments.get(None, "gen_kwargs") or Table())
    return files.rows_of(python, python.call(arguments.first, Arguments((), keywords)))


def _interleave(python: Interpreter, arguments: Arguments) -> Value:
    return files.partly(files.concatenation(python, arguments.first))


def _to_sharegpt(python: Interpreter, arguments: Arguments) -> Value:
    """Unsloth joins columns into a question, and rows into conversations, with no system message."""
    if not isinstance(rows := as_dataset(arguments.first), Dataset):
        return UNKNOWN
    turns = [Table({"role": role, "content": UNKNOWN}) for role in ("user", "assistant")]
    return Dataset(Table({"conversations": Items([*turns, Each(UNKNOWN)])}), rows.origin.partly)


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(("load_dataset", "MsDataset.load"), _load_dataset),
    **dict.fromkeys(
        ("load_from_disk", "Dataset.load_from_disk", "DatasetDict.load_from_disk"),
        lambda python, arguments: _splits({}, _files(arguments.first)),
    ),
    **{f"Dataset.from_{kind}": lambda python, arguments: _files(arguments.first) for kind in _FILE_LOADERS},
    **dict.fromkeys(("Dataset.from_list", "Dataset.from_dict", "Dataset.from_pandas"), _from_rows),
    **dict.fromkeys(("standardize_sharegpt", "standardize_data_formats"), unchanged),
    "Dataset.from_generator": _from_generator,
    "DatasetDict": _new_splits,
    "concatenate_datasets": lambda python, arguments: files.concatenation(python, arguments.first),
    "interleave_datasets": _interleave,
    "to_sharegpt": _to_sharegpt,
}
METHODS: dict[str, MethodHandler] = {"splits": _call_splits_method}
