"""Compiled CUDA that calls, swaps, fences and copies. The data are small integers, so every order gives one sum."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

import fpsim
from fpsim.errors import InputError, KernelError

pytest.importorskip("cuda.bindings.nvrtc")
pytestmark = pytest.mark.slow

SOURCE = Path(__file__).parent / "kernels" / "patterns.cu"
X = np.random.default_rng(0).integers(-99, 99, 128).astype(np.float32)


@cache
def ptx():
    return fpsim.load_kernel(SOURCE, "asserts").ptx


@cache
def compiled(name):
    return fpsim.load_kernel(ptx(), name)


def result(name, *args, grid=1, block=128):
    runs = [fpsim.launch(compiled(name), *args, grid=grid, block=block, engine=each) for each in ("auto", "stepped")]
    assert runs[0].outputs[-1].tolist() == runs[1].outputs[-1].tolist()
    assert runs[0].stats == runs[1].stats
    assert not runs[1].stats.races
    return runs[0].outputs[-1].tolist()


def zeros(n):
    return np.zeros(n, np.float32)


def line_of(text):
    return next(f"patterns.cu:{n}" for n, line in enumerate(SOURCE.read_text().splitlines(), 1) if text in line)


def test_the_last_block_adds_up_the_others_partial_sums():
    assert result("last_block_sums", X, zeros(2), zeros(1), grid=2, block=64) == [X.sum()]


def test_the_first_load_of_a_compare_and_swap_loop_is_no_race():
    assert result("sum_by_swapping", X, zeros(1), block=40) == [X[:40].sum()]


def test_a_struct_with_a_pointer_goes_by_value_into_a_kernel_and_a_function():
    weights = np.float32([1, 2, 3])
    scaling = np.int32(100), X, np.float64(2), *weights
    assert result("struct_by_value", scaling, zeros(100)) == (2 * X[:100] * np.resize(weights, 100)).tolist()


def test_cooperative_groups_across_warps():
    assert result("tiles_of_two_warps", X, np.zeros_like(X)) == X.reshape(2, 64).sum(axis=1).repeat(64).tolist()


def test_a_pipeline_and_its_missing_wait():
    assert result("reversed_by_copies", X, True, np.zeros_like(X)) == X[::-1].tolist()
    with pytest.raises(KernelError, match=rf"'staged' .*{line_of('__pipeline_memcpy')} .*{line_of('staged[127')}"):
        result("reversed_by_copies", X, False, np.zeros_like(X))


def test_an_assertion_shows_its_condition():
    with pytest.raises(KernelError, match=rf"assertion failed: threadIdx.x < n .*warp 3, {line_of('assert(')}"):
        result("asserts", 100)


def test_arguments_follow_the_types_of_the_source():
    fill = fpsim.load_kernel("__global__ void fill(unsigned n, float* out) { out[threadIdx.x] += n; }")
    assert fpsim.launch(fill, 2, [0.1, 1], grid=1, block=2).outputs[0].tobytes() == np.float32([2.1, 3]).tobytes()
    refused = {
        "argument out .*points at float32, and the array holds float64": (1, X.astype("f8")),
        "holds int32": (1, X.astype("i4")),
        "argument out .*takes an array": (1, 1.0),
        "argument n .*from 0 to": (-1, X),
    }
    for message, args in refused.items():
        with pytest.raises(InputError, match=message):
            fpsim.launch(fill, *args, grid=1, block=1)
