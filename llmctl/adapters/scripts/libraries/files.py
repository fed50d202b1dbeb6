"""Stand-ins for reading rows without the datasets library: with `open` and json or csv, or with pandas.

The operations on rows that pandas and datasets share are here too.
"""

from llmctl.adapters.scripts.libraries.standard import Handler, MethodHandler, map_items
from llmctl.adapters.scripts.python import operators, texts
from llmctl.adapters.scripts.python.heap import chain_origins
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    ROW_INDEX,
    UNKNOWN,
    UNKNOWN_ORIGIN,
    AbstractDict,
    AbstractList,
    CallArguments,
    Column,
    Dataset,
    LibraryObject,
    Repeated,
    RowOrigin,
    RowSource,
    Value,
    derived_from,
    is_constant,
    is_kind,
    known_items,
    known_strings,
)

# pandas' options that change neither which rows there are nor what their columns are called.
_HARMLESS_READ_OPTIONS = {"encoding", "lines", "sep", "delimiter", "dtype", "engine", "orient", "keep_default_na"}
# pandas' methods that leave the rows alone, and those that drop or reorder some.
_KEEP_ROWS = {"copy", "reset_index", "astype", "fillna", "convert_dtypes"}
_PICK_ROWS = {"sample", "head", "tail", "dropna", "drop_duplicates", "sort_values", "query", "drop"}


def origin_of(path: Value) -> RowOrigin:
    """Return the origin of all the rows of a file, which is given as a path or as an open file."""
    if is_kind(path, "file"):
        origin = path.attributes.get("origin")
        return origin if isinstance(origin, RowOrigin) else UNKNOWN_ORIGIN
    name = texts.as_text(path) if path is not None else None
    return RowOrigin((RowSource(name),)) if isinstance(name, str) and name else UNKNOWN_ORIGIN


def _open(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `open(path)`. Nothing is read yet: the object only remembers the path."""
    return LibraryObject("file", AbstractDict({"origin": origin_of(arguments.first)}))


def lines_of(file: Value) -> list[Value]:
    """Return the entries that a loop over an open file gets: one line for each of its rows."""
    return [Repeated(LibraryObject("line", AbstractDict()), origin_of(file))]


def _call_file_method(interpreter: Interpreter, file: Value, name: str, arguments: CallArguments) -> Value:
    """Return the result of a method of an open file, which also stands for the text that is read from it."""
    if name in ("readlines", "splitlines") or (name == "split" and arguments.first == "\n"):
        return AbstractList(lines_of(file))
    if name == "read":
        return _read_whole(interpreter, file)
    return file if name in ("strip", "rstrip") else UNKNOWN


def _read_whole(interpreter: Interpreter, file: Value) -> Value:
    """Return `file.read()`: the real text of a small text file near the script, or else the file object itself."""
    sources = origin_of(file).sources
    text = interpreter.project_files.text(sources[0].name) if sources else None
    return file if text is None else text


def _load_settings(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `yaml.safe_load(file)`: the real content of a small settings file near the script, or else UNKNOWN."""
    sources = origin_of(arguments.first).sources if is_kind(arguments.first, "file") else ()
    values = interpreter.project_files.settings(sources[0].name) if sources else None
    return UNKNOWN if values is None else _as_value(interpreter, values)


def _as_value(interpreter: Interpreter, parsed: object) -> Value:
    """Convert parsed YAML or JSON to abstract values."""
    interpreter.heap.spend()
    if isinstance(parsed, dict):
        return AbstractDict({key: _as_value(interpreter, value) for key, value in parsed.items()})
    if isinstance(parsed, list):
        return AbstractList([_as_value(interpreter, item) for item in parsed])
    return parsed if parsed is None or isinstance(parsed, str) else operators.bounded(parsed)


def _call_line_method(interpreter: Interpreter, line: Value, name: str, arguments: CallArguments) -> Value:
    """Return the result of a method of a file's line. Stripping or decoding it leaves it the same row."""
    return line if name in ("strip", "rstrip", "decode") else UNKNOWN


def _load_json(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `json.load` or `json.loads`: one row for a line, and settings or all rows for a file."""
    if is_kind(arguments.first, "line"):
        return AbstractDict.file_row()
    if not is_kind(arguments.first, "file"):
        return derived_from(arguments.all())
    settings = _load_settings(interpreter, arguments)
    return _read_rows(interpreter, arguments) if settings is UNKNOWN else settings


def _read_rows(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `csv.DictReader(file)` or the like: a list of the file's rows, as it has them."""
    return AbstractList([Repeated(AbstractDict.file_row(), origin_of(arguments.first))])


def rows_of(interpreter: Interpreter, value: Value) -> Dataset:
    """Return the rows of a dict of lists, a DataFrame, a list of dicts, or a data set."""
    if isinstance(value, AbstractDict) and not value.other_keys:
        columns = {name: interpreter.any_item_of(cells) for name, cells in value.known().items()}
        origins = {column.origin for column in columns.values()}
        row = AbstractDict({name: column.item for name, column in columns.items()})
        return Dataset(row, origins.pop() if len(origins) == 1 else UNKNOWN_ORIGIN)
    if is_kind(value, "frame"):
        rows = value.attributes.get("rows")
        return rows if isinstance(rows, Dataset) else Dataset(UNKNOWN, UNKNOWN_ORIGIN)
    entries = interpreter.iterate(value)
    summary = interpreter.heap.summarise(entries)
    if AbstractList(entries).has_known_length and isinstance(summary.item, AbstractDict):
        # The rows are written out in the script. Their literals are data, as a file's columns are.
        cells = summary.item.known()
        literals = {name: Column(name) for name, cell in cells.items() if cell is UNKNOWN or is_constant(cell)}
        return Dataset(AbstractDict(cells | literals), UNKNOWN_ORIGIN)
    return Dataset(summary.item, summary.origin)


def column_of(rows: Dataset, name: str) -> AbstractList:
    """Return one column of a data set, as a list with an item for each row."""
    cell = rows.row.get(name, UNKNOWN) if isinstance(rows.row, AbstractDict) else UNKNOWN
    return AbstractList([Repeated(cell, rows.origin)])


def with_columns(rows: Dataset, columns: dict[str, Value]) -> Dataset:
    """Return the rows with these columns set, or taken out where the value is ABSENT."""
    return (
        Dataset(AbstractDict(rows.row.content | columns), rows.origin) if isinstance(rows.row, AbstractDict) else rows
    )


def only_columns(rows: Dataset, names: list[str] | None) -> Dataset:
    """Return the rows with only these columns. If `names` is None they are not known, and so the row is unknown."""
    if names is None or not isinstance(rows.row, AbstractDict):
        return Dataset(UNKNOWN, rows.origin)
    return Dataset(AbstractDict({name: rows.row.get(name) for name in names}), rows.origin)


def renamed(rows: Dataset, mapping: Value) -> Dataset:
    """Return the rows with their columns renamed by a dict from old names to new. The dict must be wholly known."""
    if not isinstance(mapping, AbstractDict) or mapping.other_keys or not isinstance(rows.row, AbstractDict):
        return Dataset(UNKNOWN, rows.origin)
    new_names = mapping.known()
    if not all(isinstance(new, str) for new in new_names.values()):
        return Dataset(UNKNOWN, rows.origin)
    moved = {new: rows.row.get(old) for old, new in new_names.items()}
    return with_columns(rows, dict.fromkeys(new_names, ABSENT) | moved)


def incomplete(rows: Dataset) -> Dataset:
    """Return the data set after a step that may have dropped or reordered some of its rows."""
    return Dataset(rows.row, rows.origin.incomplete)


def copy_of_row(rows: Dataset) -> Value:
    """Return a copy of a data set's symbolic row, which the script's code may change."""
    return rows.row.copy() if isinstance(rows.row, AbstractDict) else rows.row


def each_row(rows: Dataset) -> Repeated:
    """Return the list entry that stands for all the rows of a data set."""
    return Repeated(copy_of_row(rows), rows.origin)


def concatenation(interpreter: Interpreter, parts: Value) -> Dataset:
    """Return the rows of a list of data sets or DataFrames, one after another."""
    datasets = [rows_of(interpreter, part) for part in known_items(parts) or [UNKNOWN]]
    row = interpreter.heap.join_all([rows.row for rows in datasets])
    return Dataset(row, chain_origins([rows.origin for rows in datasets]))


def new_frame(rows: Dataset) -> LibraryObject:
    """Return a pandas DataFrame that holds these rows."""
    return LibraryObject("frame", AbstractDict({"rows": rows}))


def _read_frame(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `pandas.read_csv(path)` or the like. An option that is not known may drop some rows."""
    origin = origin_of(arguments.first)
    options = set(arguments.keywords.content)
    row = UNKNOWN if options & {"names", "header"} else AbstractDict.file_row()
    return new_frame(Dataset(row, origin if options <= _HARMLESS_READ_OPTIONS else origin.incomplete))


def _construct_frame(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `pandas.DataFrame(data)`."""
    rows = rows_of(interpreter, arguments.first)
    if not isinstance(rows.row, AbstractDict):  # A list of plain values makes one column.
        names = known_strings(arguments.keyword("columns")) or ["text"]
        rows = Dataset(AbstractDict({names[0]: rows.row}) if len(names) == 1 else UNKNOWN, rows.origin)
    return new_frame(rows)


def _concat(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `pandas.concat(parts)`, for columns or for DataFrames that are put one below another."""
    parts = known_items(arguments.first) or []
    if parts and all(isinstance(part, AbstractList) for part in parts):
        return AbstractList([interpreter.heap.summarise([item for part in parts for item in part.content])])
    is_down = arguments.keyword("axis", 0) == 0
    return new_frame(concatenation(interpreter, arguments.first)) if is_down else UNKNOWN


def frame_item(rows: Dataset, key: Value) -> Value:
    """Return `frame[key]`: a column for a name, some columns for a list of names, and otherwise some rows."""
    if isinstance(key, str):
        return column_of(rows, key)
    names = known_strings(key)
    return new_frame(incomplete(rows) if names is None else only_columns(rows, names))


def frame_attribute(interpreter: Interpreter, frame: LibraryObject, name: str) -> Value:
    """Return `frame.name`. A name that is not one of pandas' own is a column."""
    if name in ("iloc", "loc"):
        return LibraryObject("indexer", frame.attributes)
    if name in ("columns", "shape", "index", "values", "empty"):
        return UNKNOWN
    return column_of(rows_of(interpreter, frame), name)


def indexed(interpreter: Interpreter, indexer: LibraryObject, key: Value) -> Value:
    """Return `frame.iloc[key]`: a row, or some rows."""
    rows = rows_of(interpreter, LibraryObject("frame", indexer.attributes))
    if key is ROW_INDEX:
        return copy_of_row(rows)
    return UNKNOWN if isinstance(key, int | tuple) else new_frame(incomplete(rows))


def store_in_frame(interpreter: Interpreter, owner: LibraryObject, key: Value, value: Value) -> None:
    """Carry out `frame[name] = column`. Any other store, as through `loc`, makes the frame's row unknown."""
    rows = owner.attributes.get("rows")
    if not isinstance(rows, Dataset):
        return
    if isinstance(key, str) and owner.kind == "frame":
        is_same_in_all_rows = is_constant(value) or value is ABSENT
        cell = value if is_same_in_all_rows else interpreter.any_item_of(value).item
        changed = with_columns(rows, {key: cell})
    else:
        changed = Dataset(UNKNOWN, rows.origin)
    interpreter.heap.store(owner.attributes, "rows", changed)


def _call_frame_method(interpreter: Interpreter, owner: Value, name: str, arguments: CallArguments) -> Value:
    """Apply one of a DataFrame's methods, and return its result. One that is not modelled gives unknown rows."""
    rows = rows_of(interpreter, owner)
    if name == "iterrows":
        return AbstractList([Repeated((ROW_INDEX, copy_of_row(rows)), rows.origin)])
    if name == "itertuples" or (name == "to_dict" and arguments.first == "records"):
        return AbstractList([each_row(rows)])
    if name == "apply" and arguments.get(1, "axis") in (1, "columns"):
        return map_items(interpreter, arguments.first, [each_row(rows)])
    if name == "rename":
        rows = renamed(rows, arguments.keyword("columns"))
    elif name == "drop" and (names := known_strings(arguments.keyword("columns"))):
        rows = with_columns(rows, dict.fromkeys(names, ABSENT))
    elif name in _PICK_ROWS:
        rows = incomplete(rows)
    elif name not in _KEEP_ROWS:
        rows = Dataset(UNKNOWN, rows.origin.incomplete)
    if arguments.keyword("inplace", False) is not False:
        interpreter.heap.store(owner.attributes, "rows", rows)
    return new_frame(rows)


def call_series_method(interpreter: Interpreter, series: AbstractList, name: str, arguments: CallArguments) -> Value:
    """Return the result of a method of a pandas Series, which is held as a list."""
    if name in ("tolist", "to_list", *_KEEP_ROWS):
        return series
    if name in ("apply", "map"):
        return map_items(interpreter, arguments.first, series.content)
    return AbstractList([interpreter.heap.some_of(series.content)]) if name in (*_PICK_ROWS, "unique") else UNKNOWN


def _split_with_sklearn(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of scikit-learn's `train_test_split`: a train part and a test part of each argument."""
    parts = []
    for whole in arguments.positional:
        parts += [_some_rows_of(interpreter, whole), _some_rows_of(interpreter, whole)]
    return tuple(parts)


def _some_rows_of(interpreter: Interpreter, whole: Value) -> Value:
    """Return an unknown selection of the rows of a DataFrame, or of the items of a list."""
    if is_kind(whole, "frame"):
        return new_frame(incomplete(rows_of(interpreter, whole)))
    return AbstractList([interpreter.heap.some_of(interpreter.iterate(whole))])


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(("open", "io.open", "codecs.open", "gzip.open"), _open),
    **dict.fromkeys(("json.load", "json.loads", "orjson.loads"), _load_json),
    **dict.fromkeys(("yaml.safe_load", "yaml.load", "yaml.full_load"), _load_settings),
    **dict.fromkeys(("csv.DictReader", "jsonlines.open"), _read_rows),
    **{f"pandas.read_{kind}": _read_frame for kind in ("csv", "json", "parquet", "excel", "table")},
    "pandas.DataFrame": _construct_frame,
    "pandas.Series": lambda interpreter, arguments: AbstractList(interpreter.iterate(arguments.first)),
    "pandas.concat": _concat,
    "sklearn.model_selection.train_test_split": _split_with_sklearn,
}
METHODS: dict[str, MethodHandler] = {"file": _call_file_method, "line": _call_line_method, "frame": _call_frame_method}
