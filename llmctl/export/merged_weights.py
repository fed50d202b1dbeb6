"""The trained model's weights, a tensor at a time: the base as training saw it, with the adapter added."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.core.precision import Precision
from llmctl.export.adapter_changes import AdapterChanges, read_changes
from llmctl.files.tensors import Tensor, floats, to_torch
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Parameter, Table
from llmctl.models.families import read_architecture
from llmctl.models.names import EMBEDDING, HEAD, text_name
from llmctl.plan import Plan
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast.checkpoint import Checkpoint, FourBit, check_readable
from llmctl.runners.fast.support import has_kernels
from llmctl.runners.fast.updates import LowRank, Updates
from llmctl.runners.vocabulary import rows_for_tokenizer

FLOAT = np.dtype(np.float32)
ROWS_AT_ONCE = 4096  # A table is read this many rows at a time, since it may hold half of a model.
_INT8_MAX = 127
RowReader = Callable[[int, int], np.ndarray]  # Reads a tensor's rows from a start to a stop.


@dataclass(frozen=True)
class MergedModel:
    """A model whose tensors are computed when they are read.

    Every tensor is fp32, and a norm's has its offset added. Tables and the head can be read by rows.
    """

    architecture: Architecture
    tensors: Mapping[str, Tensor]  # As `architecture.tensors` names them.

    @property
    def head(self) -> Tensor:
        return self.tensors[f"{EMBEDDING if self.architecture.tied else HEAD}.weight"]


def by_rows(shape: tuple[int, ...], rows: RowReader) -> Tensor:
    """Returns a tensor that is read through `rows`. A stop past the last row is clipped."""
    return Tensor(shape, FLOAT, partial(rows, 0, shape[0]), lambda start, stop: rows(start, min(stop, shape[0])))


def pieces(tensor: Tensor) -> Iterator[np.ndarray]:
    """Yields a tensor's values in order: whole, or some rows at a time if it can be read so."""
    if not tensor.read_rows:
        yield tensor.read()
        return
    step = ROWS_AT_ONCE if len(tensor.shape) < 3 else 1  # A stack of experts goes one expert at a time.
    for start in range(0, tensor.shape[0], step):
        yield tensor.read_rows(start, start + step)


def merge_weights(plan: Plan) -> MergedModel:
    """Returns a prepared plan's base with its adapter merged in. Raises Unsupported, naming what cannot be merged."""
    config = plan.base.config or {}
    runner = plan.runner_config()
    stored = read_architecture(config)
    check_readable(config, plan.precision)
    architecture = stored
    changes = AdapterChanges(Updates(), {}, {})
    if plan.adapters:
        adapter = plan.adapters[0]
        architecture = _with_vocabulary(stored, _vocabulary_size(adapter, stored, runner))
        changes = read_changes(adapter, architecture)
    merger = Merger(Checkpoint(plan.base, stored, plan.precision), changes, runner, is_tied=stored.tied)
    tensors = merger.tensors(replace(architecture, tied=False))
    # The head stays tied only if the adapter has left it equal to the embedding.
    is_tied = stored.tied and _are_equal(tensors[f"{EMBEDDING}.weight"], tensors[f"{HEAD}.weight"])
    architecture = replace(architecture, tied=is_tied)
    return MergedModel(architecture, {key: tensors[key] for key in architecture.tensors})


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return all(map(np.array_equal, pieces(first), pieces(second)))


def _vocabulary_size(adapter: Adapter, stored: Architecture, runner: RunnerConfig) -> int:
    """Returns the number of rows in the merged tables: those of a saved table, or enough for the tokenizer."""
    for key, tensor in adapter.tensors.items():
        module, part = keys.split(key)
        if text_name(module) in (EMBEDDING, HEAD) and (part == "weight" or part.endswith("base_layer.weight")):
            return tensor.shape[0]
    return rows_for_tokenizer(stored.vocab_size, adapter, runner)


def _with_vocabulary(architecture: Architecture, rows: int) -> Architecture:
    block = architecture.layer_embedding
    if block:
        block = replace(block, table=replace(block.table, rows=rows))
    return replace(architecture, embedding=replace(architecture.embedding, rows=rows), layer_embedding=block)


class Merger:
    """Makes the merged tensors. Each reads the base and applies the adapter only when it is itself read."""

    def __init__(self, checkpoint: Checkpoint, changes: AdapterChanges, runner: RunnerConfig, *, is_tied: bool) -> None:
        self._checkpoint = checkpoint
        self._changes = changes
        self._threads = runner.cpu_threads
        self._is_tied = is_tied

    def tensors(self, architecture: Architecture) -> dict[str, Tensor]:
        """Returns all of an architecture's tensors by their keys, the head included."""
        readers = {parameter.key: partial(self._parameter, parameter) for parameter in architecture.find(Parameter)}
        for module, shape in architecture.linears.items():
            readers[f"{module}.weight"] = partial(self._linear, module, *shape)
            readers[f"{module}.bias"] = partial(self._bias, module, shape[0])
        tensors = {
            key: Tensor(shape, FLOAT, readers[key]) for key, shape in architecture.tensors.items() if key in readers
        }
        for table in (*architecture.find(Table), replace(architecture.embedding, name=HEAD)):
            tensors[f"{table.name}.weight"] = self._table(table)
        return tensors

    def _saved_or_base(self, key: str, *shape: int) -> np.ndarray:
        """Reads a tensor that is never quantised: the adapter's copy if it saved one, and otherwise the base's."""
        saved = self._changes.whole.get(key)
        return floats(saved) if saved else self._checkpoint.read(key, *shape).astype(FLOAT)

    def _parameter(self, parameter: Parameter) -> np.ndarray:
        return self._saved_or_base(parameter.key, *parameter.shape) + np.float32(parameter.offset)

    def _bias(self, module: str, rows: int) -> np.ndarray:
        bias = self._saved_or_base(f"{module}.bias", rows)
        update = self._changes.updates.low_rank.get(module)
        if update and update.bias:
            return bias + np.float32(update.scale) * floats(update.bias)
        return bias

    def _linear(self, module: str, rows: int, columns: int) -> np.ndarray:
        saved = self._changes.whole.get(f"{module}.weight")
        weight = floats(saved) if saved else self._as_trained(module, rows, columns)
        update = self._changes.updates.low_rank.get(module)
        return add_update(weight, update, slice(None)) if update else weight

    def _as_trained(self, module: str, rows: int, columns: int) -> np.ndarray:
        """Reads a weight of the base with the values that training saw, which quantisation may have rounded."""
        stored = self._checkpoint.linear(module, rows, columns)
        if isinstance(stored, FourBit):
            return stored.dequantise()
        if not self._checkpoint.is_quantised(module):
            return stored.astype(FLOAT)
        return round_like_bitsandbytes(stored, self._checkpoint.precision_of(module), self._threads)

    def _table(self, table: Table) -> Tensor:
        """Returns an embedding table or the head, with any new rows, trained tokens and LoRA."""
        source = self._table_source(table)
        read = source.read_rows or _row_reader(source)
        update = self._changes.updates.low_rank.get(table.name)
        trained = self._trained_tokens(table)

        @cache
        def mean_row() -> np.ndarray:
            """Returns the row that the runners give a new token which has no saved row."""
            parts = pieces(by_rows(source.shape, read))
            return np.sum([part.astype(FLOAT).sum(0) for part in parts], 0) / np.float32(source.shape[0])

        def rows(start: int, stop: int) -> np.ndarray:
            values = np.empty((stop - start, table.width), FLOAT)
            stored = max(min(stop, source.shape[0]) - start, 0)  # How many of these rows the source has.
            if stored:
                values[:stored] = read(start, start + stored)
            if stored < len(values):
                values[stored:] = mean_row()
            if trained:
                token_ids, token_rows = trained
                for token, row in zip(token_ids, floats(token_rows), strict=True):
                    if start <= token < stop:
                        values[token - start] = row
            if update and table.name == EMBEDDING:  # An embedding's LoRA is stored transposed.
                down, up = update.factors()
                return values + down[:, start:stop].T @ up.T
            return add_update(values, update, slice(start, stop)) if update else values

        return by_rows((table.rows, table.width), rows)

    def _trained_tokens(self, table: Table) -> tuple[list[int], Tensor] | None:
        """Returns the ids and rows of a table's trained tokens. A head that is still tied has the embedding's."""
        tokens = self._changes.tokens
        updates = self._changes.updates
        follows_embedding = table.name == HEAD and self._is_tied and updates.head is updates.embedding
        if follows_embedding and HEAD not in tokens:
            return tokens.get(EMBEDDING)
        return tokens.get(table.name)

    def _table_source(self, table: Table) -> Tensor:
        """Returns the table that the adapter saved, or else the base's as training saw it."""
        updates = self._changes.updates
        saved_ends = {EMBEDDING: updates.embedding, HEAD: updates.head}
        saved = saved_ends.get(table.name) or self._changes.whole.get(f"{table.name}.weight")
        if saved:
            return saved
        if table.name == HEAD and self._checkpoint.is_quantised(HEAD):
            shape = self._checkpoint.unread_table(EMBEDDING).shape
            return Tensor(shape, FLOAT, partial(self._as_trained, HEAD, *shape))
        return self._checkpoint.unread_table(table.name)


def _row_reader(tensor: Tensor) -> RowReader:
    """Returns a reader of rows for a tensor that can only be read whole. The tensor is read once."""
    read = cache(tensor.read)
    return lambda start, stop: read()[start:stop]


def add_update(weight: np.ndarray, update: LowRank, rows: slice) -> np.ndarray:
    """Adds a LoRA or DoRA update to `weight` in place, and returns it. `weight` holds these `rows` of the module."""
    down, up = update.factors()
    weight += up[rows] @ down
    if update.magnitude:
        norms = np.maximum(np.linalg.norm(weight, axis=1), 1e-15)
        weight *= (floats(update.magnitude)[rows] / norms)[:, None]
    return weight


def round_like_bitsandbytes(weight: np.ndarray, precision: Precision, threads: int) -> np.ndarray:
    """Quantises a weight as bitsandbytes does, and returns the values that the codes stand for."""
    if precision.quant == "int8":
        values = weight.astype(np.float16).astype(FLOAT)
        step = np.maximum(np.abs(values).max(1, keepdims=True), 1e-30) / _INT8_MAX
        return np.rint(values / step) * step
    if has_kernels():
        from llmctl.runners.fast.cpu.quantise import fastest_processor, quantise

        return quantise(weight, precision, fastest_processor(threads)).dequantise()
    from llmctl.system.quiet import quiet_libraries

    quiet_libraries()
    from llmctl.runners import four_bit

    return four_bit.rounded(to_torch(weight).float(), precision).numpy()
