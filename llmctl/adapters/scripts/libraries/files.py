"""Rows that a script reads by itself: with `open` and json or csv, or with pandas."""

from llmctl.adapters.scripts.libraries.standard import Handler, MethodHandler, mapped
from llmctl.adapters.scripts.python import operators, texts
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.memory import chained
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    NOWHERE,
    POSITION,
    UNKNOWN,
    Arguments,
    Column,
    Dataset,
    Each,
    Items,
    Origin,
    Source,
    Table,
    Thing,
    Value,
    derived,
    elements,
    is_kind,
    is_plain,
    strings,
)

# pandas' options that change neither which rows there are nor what their columns are called.
_HARMLESS_READ_OPTIONS = {"encoding", "lines", "sep", "delimiter", "dtype", "engine", "orient", "keep_default_na"}
_KEEP_ROWS = {"copy", "reset_index", "astype", "fillna", "convert_dtypes"}
_PICK_ROWS = {"sample", "head", "tail", "dropna", "drop_duplicates", "sort_values", "query", "drop"}


def origin_of(path: Value) -> Origin:
    """Returns the origin of all the rows of a file."""
    if is_kind(path, "file"):
        origin = path.attributes.get("origin")
        return origin if isinstance(origin, Origin) else NOWHERE
    name = texts.concatenated([path]) if path is not None else None
    return Origin((Source(name),)) if isinstance(name, str) and name else NOWHERE


def raw_rows(origin: Origin) -> Items:
    return Items([Each(Table.open("columns"), origin)])


def _open(python: Interpreter, arguments: Arguments) -> Value:
    return Thing("file", Table({"origin": origin_of(arguments.first)}))


def lines_of(file: Value) -> list[Value]:
    return [Each(Thing("line", Table()), origin_of(file))]


def _call_file_method(python: Interpreter, file: Value, name: str, arguments: Arguments) -> Value:
    """An open file also stands for the text that is read from it."""
    if name in ("readlines", "splitlines") or (name == "split" and arguments.first == "\n"):
        return Items(lines_of(file))
    return _read_whole(python, file) if name == "read" else file if name in ("strip", "rstrip") else UNKNOWN


def _read_whole(python: Interpreter, file: Value) -> Value:
    """Returns the text of a small file that lies near the script. Any other file stands for its own text."""
    sources = origin_of(file).sources
    text = python.neighbours.text(sources[0].name) if sources else None
    return file if text is None else text


def _load_settings(python: Interpreter, arguments: Arguments) -> Value:
    sources = origin_of(arguments.first).sources if is_kind(arguments.first, "file") else ()
    values = python.neighbours.settings(sources[0].name) if sources else None
    return UNKNOWN if values is None else _as_value(python, values)


def _as_value(python: Interpreter, parsed: object) -> Value:
    python.memory.spend()
    if isinstance(parsed, dict):
        return Table({key: _as_value(python, value) for key, value in parsed.items()})
    if isinstance(parsed, list):
        return Items([_as_value(python, item) for item in parsed])
    return parsed if parsed is None or isinstance(parsed, str) else operators.bounded(parsed)


def _call_line_method(python: Interpreter, line: Value, name: str, arguments: Arguments) -> Value:
    return line if name in ("strip", "rstrip", "decode") else UNKNOWN


def _load_json(python: Interpreter, arguments: Arguments) -> Value:
    if is_kind(arguments.first, "line"):
        return Table.open("columns")
    if not is_kind(arguments.first, "file"):
        return derived(arguments.all())
    settings = _load_settings(python, arguments)
    return raw_rows(origin_of(arguments.first)) if settings is UNKNOWN else settings


def _read_rows(python: Interpreter, arguments: Arguments) -> Value:
    return raw_rows(origin_of(arguments.first))


def rows_of(python: Interpreter, value: Value) -> Dataset:
    """Returns the rows of a list of dicts, of a dict of lists, of a data frame, or of a data set."""
    if isinstance(value, Table) and not value.rest:
        columns = {name: python.memory.summary(python.items_of(items)) for name, items in value.known().items()}
        origins = {each.origin for each in columns.values()}
        row = Table({name: each.item for name, each in columns.items()})
        return Dataset(row, origins.pop() if len(origins) == 1 else NOWHERE)
    if is_kind(value, "frame"):
        rows = value.attributes.get("rows")
        return rows if isinstance(rows, Dataset) else Dataset(UNKNOWN, NOWHERE)
    items = python.items_of(value)
    summary = python.memory.summary(items)
    if Items(items).is_exact and isinstance(summary.item, Table):  # The rows are written out in the script.
        known = summary.item.known()
        written = {name: Column(name) for name, cell in known.items() if cell is UNKNOWN or is_plain(cell)}
        return Dataset(Table(known | written), NOWHERE)
    return Dataset(summary.item, summary.origin)


def column_of(rows: Dataset, name: str) -> Items:
    return Items([Each(rows.row.get(name, UNKNOWN) if isinstance(rows.row, Table) else UNKNOWN, rows.origin)])


def with_columns(rows: Dataset, columns: dict[str, Value]) -> Dataset:
    """Returns the rows with these columns set, or taken out where the value is ABSENT."""
    return Dataset(Table(rows.row.content | columns), rows.origin) if isinstance(rows.row, Table) else rows


def only_columns(rows: Dataset, names: list[str] | None) -> Dataset:
    if names is None or not isinstance(rows.row, Table):
        return Dataset(UNKNOWN, rows.origin)
    return Dataset(Table({name: rows.row.get(name) for name in names}), rows.origin)


def renamed(rows: Dataset, names: Value) -> Dataset:
    is_known = isinstance(names, Table) and not names.rest and strings(tuple(names.known().values())) is not None
    if not is_known or not isinstance(rows.row, Table):
        return Dataset(UNKNOWN, rows.origin)
    moved = {new: rows.row.get(old) for old, new in names.known().items()}
    return with_columns(rows, dict.fromkeys(names.known(), ABSENT) | moved)


def partly(rows: Dataset) -> Dataset:
    return Dataset(rows.row, rows.origin.partly)


def fresh_row(rows: Dataset) -> Value:
    """Returns a row that a function may change."""
    return rows.row.copy() if isinstance(rows.row, Table) else rows.row


def concatenation(python: Interpreter, parts: Value) -> Dataset:
    all_rows = [rows_of(python, part) for part in elements(parts) or [UNKNOWN]]
    return Dataset(python.memory.join_all([rows.row for rows in all_rows]), chained([rows.origin for rows in all_rows]))


def frame(rows: Dataset) -> Thing:
    return Thing("frame", Table({"rows": rows}))


def _read_frame(python: Interpreter, arguments: Arguments) -> Value:
    origin = origin_of(arguments.first)
    options = set(arguments.keywords.content)
    row = UNKNOWN if options & {"names", "header"} else Table.open("columns")
    return frame(Dataset(row, origin if options <= _HARMLESS_READ_OPTIONS else origin.partly))


def _new_frame(python: Interpreter, arguments: Arguments) -> Value:
    rows = rows_of(python, arguments.first)
    if not isinstance(rows.row, Table):  # One column, of which the name is not followed.
        names = strings(arguments.get(None, "columns")) or ["text"]
        rows = Dataset(Table({names[0]: rows.row}) if len(names) == 1 else UNKNOWN, rows.origin)
    return frame(rows)


def _concat(python: Interpreter, arguments: Arguments) -> Value:
    parts = elements(arguments.first) or []
    if parts and all(isinstance(part, Items) for part in parts):
        return Items([python.memory.summary([item for part in parts for item in part.content])])
    is_down = arguments.get(None, "axis", 0) == 0
    return frame(concatenation(python, arguments.first)) if is_down else UNKNOWN


def frame_item(rows: Dataset, key: Value) -> Value:
    """Returns `frame[key]`: a column, some columns, or some rows."""
    if isinstance(key, str):
        return column_of(rows, key)
    return frame(partly(rows) if strings(key) is None else only_columns(rows, strings(key)))


def frame_attribute(python: Interpreter, owner: Thing, name: str) -> Value:
    if name in ("iloc", "loc"):
        return Thing("indexer", owner.attributes)
    return (
        UNKNOWN if name in ("columns", "shape", "index", "values", "empty") else column_of(rows_of(python, owner), name)
    )


def indexed(python: Interpreter, indexer: Thing, key: Value) -> Value:
    """Returns `frame.iloc[key]`: a row, or some rows."""
    rows = rows_of(python, Thing("frame", indexer.attributes))
    if key is POSITION:
        return fresh_row(rows)
    return UNKNOWN if isinstance(key, int | tuple) else frame(partly(rows))


def store_in_frame(python: Interpreter, owner: Thing, key: Value, value: Value) -> None:
    rows = owner.attributes.get("rows")
    if not isinstance(rows, Dataset):
        return
    if isinstance(key, str) and owner.kind == "frame":
        cell = value if is_plain(value) or value is ABSENT else python.memory.summary(python.items_of(value)).item
        python.memory.store(owner.attributes, "rows", with_columns(rows, {key: cell}))
    else:
        python.memory.store(owner.attributes, "rows", Dataset(UNKNOWN, rows.origin))


def _call_frame_method(python: Interpreter, owner: Value, name: str, arguments: Arguments) -> Value:
    rows = rows_of(python, owner)
    if name == "iterrows":
        return Items([Each((POSITION, fresh_row(rows)), rows.origin)])
    if name == "itertuples" or (name == "to_dict" and arguments.first == "records"):
        return Items([Each(fresh_row(rows), rows.origin)])
    if name == "apply" and arguments.get(1, "axis") in (1, "columns"):
        return mapped(python, arguments.first, [Each(fresh_row(rows), rows.origin)])
    if name == "rename":
        rows = renamed(rows, arguments.get(None, "columns"))
    elif name == "drop" and (names := strings(arguments.get(None, "columns"))):
        rows = with_columns(rows, dict.fromkeys(names, ABSENT))
    elif name in _PICK_ROWS:
        rows = partly(rows)
    elif name not in _KEEP_ROWS:
        rows = Dataset(UNKNOWN, rows.origin.partly)
    if arguments.get(None, "inplace", False) is not False:
        python.memory.store(owner.attributes, "rows", rows)
    return frame(rows)


def call_series_method(python: Interpreter, series: Items, name: str, arguments: Arguments) -> Value:
    """A column of a data frame is held as a list."""
    if name in ("tolist", "to_list", *_KEEP_ROWS):
        return series
    if name in ("apply", "map"):
        return mapped(python, arguments.first, series.content)
    summary = python.memory.summary(series.content)
    return Items([Each(summary.item, summary.origin.partly)]) if name in _PICK_ROWS else UNKNOWN


def _split_with_sklearn(python: Interpreter, arguments: Arguments) -> Value:
    def side(whole: Value) -> Value:
        rows = partly(rows_of(python, whole)) if is_kind(whole, "frame") else None
        summary = python.memory.summary(python.items_of(whole))
        return frame(rows) if rows else Items([Each(summary.item, summary.origin.partly)])

    return tuple(side(whole) for whole in arguments.positional for _ in ("train", "test"))


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(("open", "io.open", "codecs.open", "gzip.open"), _open),
    **dict.fromkeys(("json.load", "json.loads", "orjson.loads"), _load_json),
    **dict.fromkeys(("yaml.safe_load", "yaml.load", "yaml.full_load"), _load_settings),
    **dict.fromkeys(("csv.DictReader", "jsonlines.open"), _read_rows),
    **{f"pandas.read_{kind}": _read_frame for kind in ("csv", "json", "parquet", "excel", "table")},
    "pandas.DataFrame": _new_frame,
    "pandas.Series": lambda python, arguments: Items(python.items_of(arguments.first)),
    "pandas.concat": _concat,
    "sklearn.model_selection.train_test_split": _split_with_sklearn,
}
METHODS: dict[str, MethodHandler] = {"file": _call_file_method, "line": _call_line_method, "frame": _call_frame_method}
