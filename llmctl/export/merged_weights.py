"""The trained model's weights, a tensor at a time: the base as training saw it, with the adapter added."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from llmctl.adapters import keys
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.peft_config import rewriting_init
from llmctl.core.precision import Precision
from llmctl.files.tensors import Tensor, floats, to_torch
from llmctl.models import Unsupported
from llmctl.models.architecture import Architecture
from llmctl.models.blocks import Parameter, Table
from llmctl.models.families import read_architecture
from llmctl.models.names import EMBEDDING, HEAD, text_name
from llmctl.plan import Plan
from llmctl.runners.fast.checkpoint import BLOCK, Checkpoint, FourBit, check_readable
from llmctl.runners.fast.support import has_kernels
from llmctl.runners.fast.updates import LowRank, Updates, read_updates
from llmctl.runners.vocabulary import rows_for_tokenizer

FLOAT = np.dtype(np.float32)
ROWS_AT_ONCE = 4096  # Of a table, which may hold half of a model.
_TOKENS = "token_adapter.trainable_tokens_delta"
Rows = Callable[[int, int], np.ndarray]


@dataclass(frozen=True)
class Merged:
    """Every tensor is fp32, and a norm's has its offset added. Tables and the head can be read by rows."""

    architecture: Architecture
    tensors: Mapping[str, Tensor]  # As `architecture.tensors` names them.

    @property
    def head(self) -> Tensor:
        return self.tensors[f"{EMBEDDING if self.architecture.tied else HEAD}.weight"]


def by_rows(shape: tuple[int, ...], rows: Rows) -> Tensor:
    return Tensor(shape, FLOAT, partial(rows, 0, shape[0]), lambda start, stop: rows(start, min(stop, shape[0])))


def pieces(tensor: Tensor) -> Iterator[np.ndarray]:
    if not tensor.read_rows:
        yield tensor.read()
        return
    step = ROWS_AT_ONCE if len(tensor.shape) < 3 else 1
    for start in range(0, tensor.shape[0], step):
        yield tensor.read_rows(start, start + step)


def fold(plan: Plan) -> Merged:
    """Of a prepared plan. Raises Unsupported, naming what has no place."""
    config, precision = plan.base.config or {}, plan.precision
    stored = read_architecture(config)
    check_readable(config, precision)
    adapter = plan.adapters[0] if plan.adapters else None
    architecture = _with_vocabulary(stored, _vocabulary(adapter, stored, plan)) if adapter else stored
    changes = _changes(adapter, architecture) if adapter else _Changes(Updates(), {}, {})
    folder = _Folder(Checkpoint(plan.base, stored, precision), plan, changes, stored.tied)
    tensors = folder.tensors(replace(architecture, tied=False))
    ends = (pieces(tensors[f"{name}.weight"]) for name in (EMBEDDING, HEAD))
    architecture = replace(architecture, tied=stored.tied and all(map(np.array_equal, *ends)))
    return Merged(architecture, {key: tensors[key] for key in architecture.tensors})


@dataclass(frozen=True)
class _Changes:
    updates: Updates
    whole: dict[str, Tensor]  # Norms, biases and modules that the adapter saved in place of the base's.
    tokens: dict[str, tuple[list[int], Tensor]]  # By table: the rows that it replaces.


def _vocabulary(adapter: Adapter, stored: Architecture, plan: Plan) -> int:
    for key, tensor in adapter.tensors.items():
        module, part = keys.split(key)
        if text_name(module) in (EMBEDDING, HEAD) and (part == "weight" or part.endswith("base_layer.weight")):
            return tensor.shape[0]
    return rows_for_tokenizer(stored.vocab_size, adapter, plan.runner_config())


def _with_vocabulary(architecture: Architecture, rows: int) -> Architecture:
    block = architecture.layer_embedding
    block = block and replace(block, table=replace(block.table, rows=rows))
    return replace(architecture, embedding=replace(architecture.embedding, rows=rows), layer_embedding=block)


def _changes(adapter: Adapter, architecture: Architecture) -> _Changes:
    """Takes out what a merge can hold and the fast runner cannot, and has the rest read as that runner does."""
    config, whole, tokens, rest = dict(adapter.config), {}, {}, {}
    listed = config.pop("trainable_token_indices", None)
    for key, tensor in adapter.tensors.items():
        module, part = keys.split(key)
        name = text_name(module)
        place = f"{name}.{part.removeprefix('base_layer.')}"
        if part == _TOKENS and name in (EMBEDDING, HEAD):
            rows = listed if isinstance(listed, list) else _rows_named(listed or {}, module)
            if tensor.shape != (len(rows), architecture.hidden_size) or max(rows) >= architecture.vocab_size:
                raise Unsupported(f"the adapter's tokens at {name} do not fit the base")
            tokens[name] = (rows, tensor)
        elif name not in (EMBEDDING, HEAD) and architecture.tensors.get(place) == tensor.shape:
            whole[place] = tensor
        else:
            rest[key.replace(".token_adapter.base_layer.", ".base_layer.")] = tensor
    rewrites = bool(rewriting_init(config))  # Trained biases count as rewriting too, and are among `whole`.
    updates = read_updates(replace(adapter, config=config, tensors=rest, rewrites_base=rewrites), architecture)
    for module, update in updates.low_rank.items():
        if update.bias and f"{module}.bias" not in architecture.tensors:
            raise Unsupported(f"the adapter sets lora_bias, and {module} has no bias to add it to")
    return _Changes(updates, whole, tokens)


def _rows_named(listed: dict[str, list[int]], module: str) -> list[int]:
    """A tied head has the embedding's, under any name."""
    return next((rows for name, rows in listed.items() if module.endswith(name)), next(iter(listed.values()), []))


class _Folder:
    def __init__(self, checkpoint: Checkpoint, plan: Plan, changes: _Changes, tied: bool) -> None:
        self._checkpoint, self._plan, self._changes, self._tied = checkpoint, plan, changes, tied

    def tensors(self, architecture: Architecture) -> dict[str, Tensor]:
        readers = {each.key: partial(self._parameter, each) for each in architecture.find(Parameter)}
        for module, shape in architecture.linears.items():
            readers[f"{module}.weight"] = partial(self._linear, module, *shape)
            readers[f"{module}.bias"] = partial(self._bias, module, shape[0])
        tensors = {
            key: Tensor(shape, FLOAT, readers[key]) for key, shape in architecture.tensors.items() if key in readers
        }
        for table in (*architecture.find(Table), replace(architecture.embedding, name=HEAD)):
            tensors[f"{table.name}.weight"] = self._table(table)
        return tensors

    def _small(self, key: str, *shape: int) -> np.ndarray:
        saved = self._changes.whole.get(key)
        return floats(saved) if saved else self._checkpoint.read(key, *shape).astype(FLOAT)

    def _parameter(self, parameter: Parameter) -> np.ndarray:
        return self._small(parameter.key, *parameter.shape) + np.float32(parameter.offset)

    def _bias(self, module: str, rows: int) -> np.ndarray:
        bias, update = self._small(f"{module}.bias", rows), self._changes.updates.low_rank.get(module)
        return bias + np.float32(update.scale) * floats(update.bias) if update and update.bias else bias

    def _linear(self, module: str, rows: int, columns: int) -> np.ndarray:
        saved, update = self._changes.whole.get(f"{module}.weight"), self._changes.updates.low_rank.get(module)
        weight = floats(saved) if saved else self._as_trained(module, rows, columns)
        return _added(weight, update, slice(None)) if update else weight

    def _as_trained(self, module: str, rows: int, columns: int) -> np.ndarray:
        stored = self._checkpoint.linear(module, rows, columns)
        if isinstance(stored, FourBit):
            return stored.dequantise()
        if not self._checkpoint.is_quantised(module):
            return stored.astype(FLOAT)
        return _rounded(stored, self._plan.precision, self._plan.runner_config().cpu_threads)

    def _table(self, table: Table) -> Tensor:
        changes, source = self._changes, self._source(table)
        read, update = source.read_rows or _slicing(source), changes.updates.low_rank.get(table.name)
        tokens = changes.tokens.get(table.name)
        if table.name == HEAD and self._tied and changes.updates.head is changes.updates.embedding:
            tokens = tokens or changes.tokens.get(EMBEDDING)

        @cache
        def mean() -> np.ndarray:
            """What the runners give a new token that has no saved row."""
            parts = pieces(by_rows(source.shape, read))
            return np.sum([part.astype(FLOAT).sum(0) for part in parts], 0) / np.float32(source.shape[0])

        def rows(start: int, stop: int) -> np.ndarray:
            values, known = np.empty((stop - start, table.width), FLOAT), max(min(stop, source.shape[0]) - start, 0)
            values[:known] = read(start, start + known) if known else 0
            values[known:] = mean() if known < len(values) else 0
            for token, row in zip(tokens[0], floats(tokens[1]), strict=True) if tokens else ():
                if start <= token < stop:
                    values[token - start] = row
            if update and table.name == EMBEDDING:
                down, up = update.factors()
                return values + down[:, start:stop].T @ up.T
            return _added(values, update, slice(start, stop)) if update else values

        return by_rows((table.rows, table.width), rows)

    def _source(self, table: Table) -> Tensor:
        updates = self._changes.updates
        saved = {EMBEDDING: updates.embedding, HEAD: updates.head}.get(table.name)
        if saved := saved or self._changes.whole.get(f"{table.name}.weight"):
            return saved
        if table.name == HEAD and self._checkpoint.is_quantised(HEAD):
            shape = self._checkpoint.unread_table(EMBEDDING).shape
            return Tensor(shape, FLOAT, partial(self._as_trained, HEAD, *shape))
        return self._checkpoint.unread_table(table.name)


def _slicing(tensor: Tensor) -> Rows:
    read = cache(tensor.read)
    return lambda start, stop: read()[start:stop]


def _added(weight: np.ndarray, update: LowRank, rows: slice) -> np.ndarray:
    """In place. `weight` is these rows of the module."""
    down, up = update.factors()
    weight += up[rows] @ down
    if update.magnitude:
        weight *= (floats(update.magnitude)[rows] / np.maximum(np.linalg.norm(weight, axis=1), 1e-15))[:, None]
    return weight


def _rounded(weight: np.ndarray, precision: Precision, threads: int) -> np.ndarray:
    """The values that bitsandbytes' codes for this weight stand for."""
    if precision.quant == "int8":
        values = weight.astype(np.float16).astype(FLOAT)
        step = np.maximum(np.abs(values).max(1, keepdims=True), 1e-30) / 127
        return np.rint(values / step) * step
    if has_kernels():
        from llmctl.runners.fast.cpu.quantise import fastest_processor, quantise

        return quantise(weight, precision, fastest_processor(threads)).dequantise()
    from llmctl.system.quiet import quiet_libraries

    quiet_libraries()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    options = {"blocksize": BLOCK, "quant_type": precision.quant, "compress_statistics": precision.double_quant}
    return dequantize_4bit(*quantize_4bit(to_torch(weight).float(), **options)).reshape(weight.shape).numpy()
