"""Launches in several dimensions, maxima and minima, and elementary functions in kernels."""

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, InputError, KernelError
from tests.oracles import normal, same

both_engines = pytest.mark.parametrize("engine", ["lockstep", "stepped"])


def outputs(kernel, *args, engine, **options):
    run = fpsim.launch(kernel, *args, engine=engine, **options)
    assert run.engine == engine
    return run.outputs


@both_engines
def test_three_dimensions_count_with_x_fastest(engine):
    def kernel(w, out):
        x, y, z = (b * size + t for b, size, t in zip(w.block_idx, w.block_dim, w.thread_idx, strict=True))
        w.store(out, (z, y, x), w.global_id + 0 * w.grid_dim.z)

    (out,) = outputs(kernel, np.zeros((6, 9, 10), int), grid=(2, 3, 2), block=(5, 3, 3), engine=engine)
    assert np.array_equal(out, np.arange(540).reshape(2, 3, 2, 3, 3, 5).transpose(0, 3, 1, 4, 2, 5).reshape(6, 9, 10))


@both_engines
def test_a_tiled_transpose(engine):
    def kernel(w, x, out):
        tile, thread, block = w.shared("tile", 64), w.thread_idx, w.block_idx
        w.store(tile, thread.y * 8 + thread.x, w.load(x, (block.y * 8 + thread.y, block.x * 8 + thread.x)))
        w.barrier()
        turn = w.lane * 0
        while w.any(turn < w.warp_id):
            turn = w.where(turn < w.warp_id, turn + 1, turn)
        w.store(out, (block.x * 8 + thread.y, block.y * 8 + thread.x), w.load(tile, thread.x * 8 + thread.y))

    x = normal((16, 24))
    assert same(outputs(kernel, x, np.zeros((24, 16), np.float32), grid=(3, 2), block=(8, 8), engine=engine)[1], x.T)


@pytest.mark.parametrize("block", [(), (1, 1, 1, 1), (64, 32), (4, 0), (2.5, 2), "12"])
def test_bad_extents(block):
    with pytest.raises(InputError, match="block"):
        fpsim.launch(lambda w: None, grid=1, block=block)


@both_engines
@pytest.mark.parametrize("rounding", ["nearest-even", "stochastic"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_atomic_max_and_min(engine, rounding, dtype):
    def kernel(w, x, top, bottom, overall):
        value, cell = w.load(x, w.global_id), w.shared("cell", 1, dtype)
        w.atomic_max(top, w.global_id % 5, value)
        w.atomic_min(bottom, w.global_id % 5, value)
        w.store(cell, 0, -1000, mask=w.thread_id == 0)
        w.barrier()
        w.atomic_max(cell, 0, value)
        w.barrier()
        w.atomic_max(overall, 0, w.load(cell, 0), mask=w.thread_id == 0)

    x = (normal(200) * 100).astype(dtype)
    if dtype is np.float32:
        x[::7] = np.nan
    starts = [np.full(size, start, dtype) for size, start in ((5, -1000), (5, 1000), (1, -1000))]
    arithmetic = Arithmetic("fp32", rounding)
    _, top, bottom, overall = outputs(kernel, x, *starts, grid=4, block=50, arithmetic=arithmetic, engine=engine)
    assert same(top, np.nanmax(x.reshape(-1, 5), axis=0)) and same(bottom, np.nanmin(x.reshape(-1, 5), axis=0))
    assert same(overall, [np.nanmax(x)])


@both_engines
def test_a_nan_loses_and_zeros_are_ordered(engine):
    def kernel(w, a, b, larger, smaller, top, bottom):
        x, y = (w.load(each, w.lane % 6) for each in (a, b))
        w.store(larger, w.lane % 6, w.fmax(x, y))
        w.store(smaller, w.lane % 6, np.fmin(x, y))
        w.atomic_max(top, w.lane % 6, y)
        w.atomic_min(bottom, w.lane % 6, y)

    a, b = np.array([[0.0, -0.0, np.nan, 1, np.nan, 2], [-0.0, 0.0, 3, np.nan, np.nan, -np.inf]])
    found = outputs(kernel, a, b, *(a.copy() for _ in range(4)), grid=1, block=32, engine=engine)
    assert same(found[2::2], [[0.0, 0.0, 3, 1, np.nan, 2]] * 2)
    assert same(found[3::2], [[-0.0, -0.0, 3, 1, np.nan, -np.inf]] * 2)


@both_engines
def test_masked_lanes_read_other_and_functions_round_once(engine):
    def kernel(w, x, out):
        value = w.load(x, w.global_id, mask=w.global_id < len(x), other=-np.inf)
        w.store(out, w.global_id, (2 ** np.exp(value)).erf())

    x = normal(40, dtype=np.float16)
    _, out = outputs(kernel, x, np.zeros(96, np.float16), grid=3, block=32, arithmetic="fp16", engine=engine)
    wanted = fpsim.array.exp(np.concatenate([x, np.full(56, -np.inf)]), arithmetic="fp16")
    assert same(out, fpsim.array.erf(fpsim.array.pow(2, wanted, arithmetic="fp16"), arithmetic="fp16"))


def test_other_does_not_turn_integers_into_floats():
    with pytest.raises(KernelError, match="holds integers"):
        fpsim.launch(lambda w, x: w.load(x, 0, mask=w.lane == 0, other=0.5), [1], grid=1, block=32)
