"""Our quantiser against bitsandbytes, bit for bit."""

import platform

import ml_dtypes
import numpy as np
import pytest
import torch
from bitsandbytes import functional

from llmctl.core.precision import Precision
from llmctl.files.tensors import to_torch
from llmctl.runners.fast import _kernels
from llmctl.runners.fast.cpu.quantise import quantise
from llmctl.runners.fast.cpu.tiles import pack_four_bit

PROCESSORS = [_kernels.processor(name, 3) for name in _kernels.instruction_sets()]
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


@pytest.fixture(autouse=True)
def one_thread():
    """The last bit of the scales' mean, in bitsandbytes, depends on how many threads sum them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def check(weight, quant, double):
    codes, state = functional.quantize_4bit(to_torch(weight), quant_type=quant, compress_statistics=double)
    absmax = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if double else state.absmax
    for processor in PROCESSORS:
        ours = quantise(weight, Precision(quant=quant, double_quant=double), processor)
        assert np.array_equal(ours.levels, state.code.numpy())
        assert np.array_equal(ours.codes, codes.numpy().ravel())
        assert np.array_equal(ours.absmax, absmax.numpy())


@pytest.mark.parametrize("quant", ["nf4", "fp4"])
@pytest.mark.parametrize("double", [False, pytest.param(True, marks=pytest.mark.skipif(not IS_X86, reason="x86"))])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_codes_and_scales_are_those_of_bitsandbytes(quant, double, dtype):
    random = np.random.default_rng(0)
    for shape in [(1, 1), (1, 64), (3, 67), (601, 1001), *random.integers(1, 400, (20, 2))]:
        weight = random.standard_t(4, shape) * 10 ** random.uniform(-4, 1, (shape[0], 1))
        weight[random.random(shape[0]) < 0.1] = 0
        check(weight.astype(dtype), quant, double)


@pytest.mark.skipif(not IS_X86, reason="torch sums in another order")
def test_a_matrix_as_large_as_a_3b_models():
    check((np.random.default_rng(0).standard_normal((11008, 2048), np.float32) / 50).astype("bfloat16"), "nf4", True)


@pytest.mark.parametrize("quant", ["nf4", "fp4"])
def test_a_value_on_a_bound_or_next_to_it_falls_as_it_does_there(quant):
    levels = np.sort(functional.get_4bit_type(quant, device="cpu").numpy())
    bounds = (levels[1:] + levels[:-1]) / 2
    block = np.concatenate([bounds, np.nextafter(bounds, 2), np.nextafter(bounds, -2), levels, [-0.0, 0, 1e-45]])
    check(np.outer([1, 3, 1e-39, 1e38], block).astype(np.float32), quant, double=False)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("double", [False, True])
def test_a_bad_weight_is_not_hidden(bad, double):
    weight = np.ones((2, 64), np.float32)
    weight[1, 5] = bad
    assert not np.isfinite(quantise(weight, Precision(quant="nf4", double_quant=double), PROCESSORS[0]).absmax[1])


@pytest.mark.parametrize("processor", PROCESSORS)
def test_tiles_keep_each_rows_squared_length(processor):
    weights = np.split(np.random.default_rng(0).standard_normal((37, 192), np.float32), [20])
    parts = [quantise(weight, Precision(quant="nf4"), processor) for weight in weights]
    values = np.concatenate([part.dequantise() for part in parts])
    assert np.allclose(pack_four_bit(parts, processor).squares[:37], (values**2).sum(-1), rtol=1e-5)


def test_wrong_sizes_are_refused():
    codes, absmax, floats = np.zeros(64, np.uint8), np.zeros(2, np.float32), np.zeros(256, np.float32)
    for call in [
        ("quantise", 2, 64, codes, absmax, 0, floats[:128], floats[:15], np.zeros(256, np.uint8)),
        ("tile_codes", 2, 64, codes, absmax, floats, np.zeros(128, np.uint32), floats[:2].copy()),
    ]:
        _kernels.run(PROCESSORS[0], (call,))
        for n, value in enumerate(call[1:], 1):
            wrong = value[:-1] if isinstance(value, np.ndarray) else value + 1
            with pytest.raises(ValueError):
                _kernels.run(PROCESSORS[0], ((*call[:n], wrong, *call[n + 1 :]),))
