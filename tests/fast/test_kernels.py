"""The kernels against numpy in fp64, through the Python boundary."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from llmctl.core.precision import Precision
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.cpu import tiles
from llmctl.runners.fast.cpu.quantise import quantise
from llmctl.runners.fast.cpu.weights import bind_lora


@pytest.fixture(params=_kernels.instruction_sets(), scope="module")
def instruction_set(request):
    return request.param


@pytest.fixture(scope="module")
def processor(instruction_set):
    return _kernels.processor(instruction_set, 3)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def linear(processor, packed, x, spans=(), norm=None, gated=False):
    out = np.empty((len(x), packed.rows), np.float32)
    _kernels.run(processor, (("linear", packed.bind(), spans, len(x), x, out, norm, 1e-6, gated, False),))
    return out


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def pack(kind, weight):
    """The packed matrix, and the values that it stands for."""
    if kind in ("nf4", "fp4"):
        processor = _kernels.processor("portable", 1)
        codes = quantise(weight, Precision(quant=kind), processor)
        return tiles.pack_four_bit([codes], processor), codes.dequantise()
    if kind == "int8":
        return tiles.pack_int8(weight), weight
    weight = weight.astype(kind)
    return tiles.pack_floats(weight), weight.astype(np.float64)


KINDS = ["nf4", "fp4", "int8", np.float32, np.float16, ml_dtypes.bfloat16]


@pytest.mark.parametrize("kind", KINDS)
def test_products_match_numpy(processor, instruction_set, kind):
    is_float = not isinstance(kind, str)
    columns = 192 if kind in ("nf4", "fp4") else 203
    # Rows of very different sizes: each must keep its own precision.
    sizes = np.logspace(-1, 0, 37, dtype=np.float32)[:, None] if kind != "int8" else np.logspace(-9, 6, 37)[:, None]
    packed, values = pack(kind, (normal(37, columns) * sizes).astype(np.float32))
    x = normal(131, columns)
    seen = x.astype(kind).astype(float) if (instruction_set, kind) == ("avx512bf16", ml_dtypes.bfloat16) else x
    assert error(linear(processor, packed, x) / sizes.T, seen @ (values / sizes).T) < (1e-6 if is_float else 0.012)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 9])
def test_the_largest_integers_do_not_overflow(processor, instruction_set, tokens):
    weight, x = np.sign(normal(48, 128)), np.sign(normal(tokens, 128))
    weight[:2], x[0, :64], x[0, 64:96] = [[1], [-1]], 1, -1
    rounding = 0.01 if instruction_set == "avx2" else 0  # That set alone does not hold equal activations exactly.
    assert np.allclose(linear(processor, tiles.pack_int8(weight), x), x @ weight.T, rounding, atol=1e-4)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 9])
def test_the_largest_four_bit_products_do_not_overflow(processor, kind, tokens):
    """Every weight is at an end of its range, and for some rows every product has the same sign."""
    for sizes in (np.ones(128), np.tile([1, 1, 0, 0], 32), np.tile([1.0, 0.3], 64), np.arange(128) % 16 < 6):
        signs = np.sign(normal(48, 128))
        signs[:2] = [[1], [-1]]
        packed, values = pack(kind, signs)
        x = (signs[:tokens] * sizes).astype(np.float32)
        wanted = x @ values.T
        assert np.abs(linear(processor, packed, x) - wanted).max() < 0.015 * np.abs(wanted).max()


@pytest.mark.parametrize("size", [0, 1e-12, 1, 1e12])
def test_activations_of_any_size_keep_their_precision(processor, size):
    packed, values = pack("nf4", normal(20, 128))
    x = normal(3, 128) * np.float32(size)
    wanted = x.astype(np.float64) @ values.T
    assert np.linalg.norm(linear(processor, packed, x) - wanted) <= 0.012 * np.linalg.norm(wanted)


@pytest.mark.parametrize("kind", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("columns", [64, 203])
def test_a_coarse_copy_is_as_near_to_its_matrix_as_nf4_is(processor, kind, columns):
    weight = normal(70, columns) * np.logspace(-3, 1, 70, dtype=np.float32)[:, None]
    weight[5] = 0
    packed = replace(pack(kind, weight)[0], bias=normal(80))
    copied = linear(processor, tiles.coarsen(packed, processor), np.eye(columns, dtype=np.float32)).T
    copied -= packed.bias[:70, None]
    in_nf4 = quantise(weight, Precision(quant="nf4"), processor).dequantise()
    assert error(copied, weight) < 1.05 * error(in_nf4, weight)
    assert not copied[5].any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_gets_the_same_bits_in_any_batch(processor, kind):
    columns = 2112  # More than the bf16 kernels take at once.
    packed, x = pack(kind, normal(40, columns))[0], normal(140, 2 * columns)
    update = bind_lora(processor, 40, normal(5, columns), [(slice(0, 40), normal(40, 5))], None, None, exact=False)
    together = linear(processor, packed, x, ((0, 140, update),), gated=True)
    for begin, end in [*((3, 3 + count) for count in range(1, 10)), (127, 140), (139, 140)]:
        alone = linear(processor, packed, x[begin:end], ((0, end - begin, update),), gated=True)
        assert np.array_equal(alone, together[begin:end])


def test_fused_loras_reach_only_their_own_rows_and_tokens(processor):
    weight, x, norm = normal(70, 40), normal(9, 40), normal(40)
    down, ups = (
        normal(24, 40),
        [(slice(0, 21), normal(21, 3)), (slice(21, 26), normal(5, 17)), (slice(60, 70), normal(10, 4))],
    )
    magnitude, bias = normal(80), normal(80, seed=1)
    update = bind_lora(processor, 70, down, ups, magnitude, bias, exact=True)
    packed = replace(tiles.pack_floats(weight), bias=normal(80, seed=2))

    got = linear(processor, packed, x, ((2, 7, update),), norm=norm)

    normed = x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 1e-6) * norm
    delta = np.zeros_like(weight)
    for (rows, up), reads in zip(ups, np.split(down, [3, 20]), strict=True):
        delta[rows] = up @ reads
    wanted = normed @ weight.T + packed.bias[:70]
    wanted[2:7] = normed[2:7] @ (weight + delta).T * magnitude[:70] + bias[:70]
    assert error(got, wanted) < 1e-6


@pytest.mark.parametrize("shape", [(1, 1), (16, 64), (37, 203), (500, 5)])
def test_narrowing_rounds_as_numpy_does(processor, shape):
    values = normal(*shape) * np.logspace(-10, 4, shape[1], dtype=np.float32)  # Some become subnormal, or zero.
    assert np.array_equal(tiles.narrow(values, 0.5, processor), tiles.interleave((values / 2).astype(np.float16)))


@pytest.mark.parametrize("kind", ["int8", "nf4"])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
def test_rounding_activations_does_not_hide_a_bad_value(processor, kind, bad):
    x = normal(65, 64)
    x[range(64), range(64)] = bad
    out = linear(processor, pack(kind, normal(16, 64))[0], x)
    assert not np.isfinite(out[:64]).any() and np.isfinite(out[64]).all()


def test_a_checked_call_runs_again_on_new_inputs_and_keeps_its_matrix_alive(processor):
    weight, x, out = normal(20, 64), normal(2, 64), np.empty((2, 20), np.float32)
    call = _kernels.checked(("linear", tiles.pack_floats(weight).bind(), (), 2, x, out, None, 0, False, False))
    for seed in (1, 2):
        x[:] = normal(2, 64, seed=seed)
        _kernels.run(processor, (call,))
        assert error(out, x @ weight.T) < 1e-6


def test_wrong_sizes_are_refused_at_the_boundary(processor):
    packed, x, out = tiles.pack_int8(normal(20, 64)), normal(2, 64), np.empty((2, 20), np.float32)
    matrix, other = (
        packed.bind(),
        bind_lora(processor, 21, normal(2, 64), [(slice(0, 21), normal(21, 2))], None, None, exact=True),
    )
    fitting = bind_lora(processor, 20, normal(2, 64), [(slice(0, 20), normal(20, 2))], None, None, exact=True)

    def multiply(spans=(), x=x, out=out, norm=None, gated=False):
        _kernels.run(processor, (("linear", matrix, spans, 2, x, out, norm, 0, gated, False),))

    multiply(((0, 2, fitting),))
    for misuse in [
        lambda: replace(packed, rows=33).bind(),
        lambda: replace(packed, columns=65).bind(),
        lambda: replace(packed, bias=normal(20)).bind(),
        lambda: replace(packed, type=7).bind(),
        lambda: multiply(x=normal(2, 63)),
        lambda: multiply(x=normal(2, 128)[:, ::2]),
        lambda: multiply(gated=True),
        lambda: multiply(out=np.empty((2, 19), np.float32)),
        lambda: multiply(norm=normal(63)),
        lambda: multiply(((0, 3, fitting),)),
        lambda: multiply(((-1, 1, fitting),)),
        lambda: multiply(((0, 2, fitting), (1, 2, fitting))),
        lambda: multiply(((0, 2, other),)),
        lambda: multiply(((0, 2, matrix),)),
        lambda: _kernels.lora(0, 16, 1, 2, 2, normal(16), normal(16), normal(32), np.int32([1]), None, None),
        lambda: _kernels.processor("mmx", 1),
        lambda: _kernels.checked(("linear", matrix, (), 3, x, out, None, 0, False, False)),
        lambda: _kernels.run(processor, (matrix,)),
        lambda: tiles.coarsen(packed, processor),
    ]:
        with pytest.raises(ValueError):
            misuse()


def test_wrong_sizes_are_refused_for_the_blocks(processor):
    page, state = np.zeros(2 * 64 * 16 * 2, np.uint8), normal(2 * 4 * 16 + 2 * 14)
    layer = _kernels.attention(2, 1, 8, 4, 3, False, False, None, None, 0)
    sequences = _kernels.sequences(tiles.F16, page.nbytes, 0, ((0, 1),), (page,))
    weights = (normal(3, 14), normal(2), normal(2), normal(3), 0)
    block, shifted = (_kernels.delta_net(offset, 1, 2, 4, 3, 3, *weights) for offset in (0, 1))
    segments = _kernels.segments(state.nbytes, 2, ((0, 2, state, state),))
    sound = [
        ("attention", layer, sequences, 0, normal(4), normal(1), normal(32), normal(16)),
        ("delta_net", block, segments, normal(2, 20), normal(2, 4), normal(2, 6)),
        ("add_norm", 2, 5, normal(2, 5), normal(2, 5), normal(5), 0.1, 1.0),
        ("gate", 2, 5, normal(2, 5), normal(2, 15), 3, 2, 1),
        ("cap", 2, 5, normal(2, 5), 3.0),
        ("narrow", 2, 5, normal(2, 5), 3.0, np.empty((5, 16), np.uint16)),
    ]
    _kernels.run(processor, tuple(sound))

    wrong = [("mmx",), ("delta_net", shifted, *sound[1][2:]), ("delta_net", layer, *sound[1][2:])]
    for call in sound:
        for n, value in enumerate(call):
            changes = [value.ravel()[1:]] if isinstance(value, np.ndarray) else [-4, 4] if type(value) is int else []
            wrong += [(*call[:n], change, *call[n + 1 :]) for change in changes]
    for call in wrong:
        with pytest.raises(ValueError):
            _kernels.run(processor, (call,))
    for misuse in [
        lambda: _kernels.attention(2, 1, 8, 10, 3, False, False, None, None, 0),
        lambda: _kernels.attention(2, 1, 8, 8, 3, False, False, normal(7), None, 0),
        lambda: _kernels.sequences(tiles.F16, page.nbytes, 0, ((64, 1),), (page,)),
        lambda: _kernels.sequences(tiles.F16, page.nbytes, 2, ((64, 1),), (page,)),
        lambda: _kernels.sequences(tiles.F16, page.nbytes + 4, 0, ((0, 1),), (page,)),
        lambda: _kernels.delta_net(0, 1, 2, 4, 3, 4, *weights),
        lambda: _kernels.segments(state.nbytes, 2, ((1, 2, state, state),)),
        lambda: _kernels.segments(state.nbytes, 2, ((0, 2, state, state[1:]),)),
    ]:
        with pytest.raises(ValueError):
            misuse()
