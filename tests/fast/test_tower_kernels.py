"""The kernels that only vision towers use, against numpy in fp64, on each instruction set."""

import ml_dtypes
import numpy as np
import pytest

from llmctl.bases.base import Base
from llmctl.runners.config import RunnerConfig
from llmctl.runners.fast import _kernels
from llmctl.runners.tower.cpu import CpuTowerOperations
from llmctl.runners.tower.operations import StoredMatrix
from support.towers import error


@pytest.fixture(params=_kernels.instruction_sets())
def ops(request, monkeypatch):
    monkeypatch.setenv("LLMCTL_KERNELS", request.param)
    return CpuTowerOperations(RunnerConfig(base=Base(), threads=3))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def product(ops, weight, x):
    return ops.linear(ops.load_matrix(StoredMatrix(weight, None, needs_quantising=False)), x)


def attention(ops, queries, keys, values, heads=1, scale=1.0):
    return ops.attend(queries.copy(), ops.keys_and_values(keys, values, heads), scale)


def exact_attention(queries, keys, values, heads=1, scale=1.0):
    queries, keys, values = (x.astype(float).reshape(len(x), heads, -1).swapaxes(0, 1) for x in (queries, keys, values))
    scores = queries @ keys.swapaxes(1, 2) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.hstack(weights @ values / weights.sum(-1, keepdims=True))


@pytest.mark.parametrize("outlier", [1, 1000])
@pytest.mark.parametrize("columns", [37, 4304])
def test_products_of_integers_are_closer_than_those_of_bf16(ops, columns, outlier):
    weight = normal(37, columns) * np.logspace(-9, 6, 37, dtype=np.float32)[:, None]
    x = normal(135, columns)
    x[:, 5] *= outlier
    exact = x.astype(float) @ weight.astype(float).T
    rounded_x, rounded_weight = (array.astype(ml_dtypes.bfloat16).astype(float) for array in (x, weight))
    sizes = np.linalg.norm(exact, axis=0)  # Each row of the matrix must keep its own precision.
    assert error(product(ops, weight, x) / sizes, exact / sizes) < error(
        rounded_x @ rounded_weight.T / sizes, exact / sizes
    )


def test_the_greatest_products_do_not_overflow(ops):
    vectors = np.zeros((3, 5000), np.float32)
    vectors[0] = 1
    vectors[1, 7] = -1
    assert np.allclose(product(ops, vectors, vectors), vectors @ vectors.T, rtol=3e-3)
    same = np.ones((300, 16), np.float32)  # Every weight and every value is as great as it can be.
    assert np.allclose(attention(ops, same[:3], same, -same), -1, rtol=2e-3)


@pytest.mark.parametrize("scale", [0.1, 1, 30])
@pytest.mark.parametrize(("patches", "head_size"), [(1, 2), (64, 80), (257, 72), (700, 64)])
def test_attention_is_closer_than_in_bf16_from_flat_scores_to_sharp_ones(ops, patches, head_size, scale):
    queries = normal(45, 3 * head_size)
    keys, values = (normal(patches, 3 * head_size, seed=seed) for seed in (1, 2))
    attended = attention(ops, queries, keys, values, 3, scale)
    exact = exact_attention(queries, keys, values, 3, scale)
    from_bf16 = exact_attention(*(x.astype(ml_dtypes.bfloat16) for x in (queries, keys, values)), 3, scale)
    assert error(attended, exact) < error(from_bf16, exact) / 2
    assert np.array_equal(attention(ops, queries[40:41], keys, values, 3, scale), attended[40:41])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_rounding_does_not_hide_a_bad_value(ops, bad):
    sound = normal(200, 16)
    spoilt = sound.copy()
    spoilt[3, 5] = bad
    assert not np.isfinite(product(ops, sound, spoilt)[3]).any()
    assert not np.isfinite(product(ops, spoilt, sound)[:, 3]).any()
    for arrays in ([spoilt, sound, sound], [sound, spoilt, sound], [sound, sound, spoilt]):
        assert not np.isfinite(attention(ops, *arrays)[3, 5])


def test_wrong_sizes_are_refused_at_the_boundary():
    processor = _kernels.processor("portable", 1)
    x = normal(4, 8)
    row = normal(8)
    packed = np.zeros((2, 128 + 4 + 128 * 4), np.uint32)
    calls = [
        ("norm", 4, 8, x, x, row, row, 1e-6),
        ("activate", 4, 8, x, 3),
        ("rotate", 4, 8, x, normal(4, 4), 1, 2),
        ("pack_shorts", 4, 8, 0, x, np.empty((4, 16), np.uint32), normal(16), normal(16)),
        ("pack_keys", 2, 4, 4, packed, x, x),
        ("patch_attention", 2, 4, 4, packed, 4, x, 1.0, x),
    ]
    for call in calls:
        _kernels.run(processor, (call,))
        for place, argument in enumerate(call):
            if isinstance(argument, np.ndarray | int):
                wrong = argument.ravel()[:-1] if isinstance(argument, np.ndarray) else -1
                with pytest.raises(ValueError):
                    _kernels.run(processor, ((*call[:place], wrong, *call[place + 1 :]),))
