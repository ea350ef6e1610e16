"""Time fpsim's public calls beside each peer, in one run and on one thread.

Where two sides should give the same bits, that is checked before either is timed. Each time is the least CPU time of
several. Compiled loops are loaded from the start, as they are in a process that has already done some work, but a whole
command starts afresh. It needs the bench extra, and exits with 1 if a target is missed.

    python benchmarks/peers.py [WORD]    # only the rows that contain WORD
"""

import os

for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS", "NUMBA_ENABLE_CUDASIM"):
    os.environ[name] = "1"

import functools
import importlib.util
import math
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import apytypes
import gfloat
import ml_dtypes
import numpy as np
import xsum
from apytypes import APyFloatArray, QuantizationMode
from gfloat.formats import format_info_binary32
from numba import cuda

import fpsim
from fpsim import Arithmetic
from fpsim.array.compiled.loader import forced

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from block_reduction import kernel as block_reduction


class Row(NamedTuple):
    """`target` is the least speed-up. The peer does 1/`scale` of the work, where all of it would take too long."""

    work: str
    peer: str
    target: float | None
    ours: Callable
    theirs: Callable
    agree: Callable | None = None
    scale: float = 1
    needs: tuple[str, ...] = ()


def same_values(ours, theirs):
    theirs = theirs.to_numpy() if hasattr(theirs, "to_numpy") else theirs
    return np.array_equal(np.asarray(ours, dtype=np.float64), np.asarray(theirs, dtype=np.float64))


def in_context(make_context, work):
    def run():
        with make_context():
            return work()

    return run


def gfloat_sum(values):
    total = 0.0
    for value in values.tolist():
        total = gfloat.round_float(format_info_binary32, total + value, gfloat.RoundMode.TowardZero)
    return total


def xsum_total(values):
    accumulator = xsum.xsum_large_accumulator()
    xsum.xsum_add(accumulator, values)
    return xsum.xsum_round(accumulator)


@cuda.jit
def numba_block_sums(x, out):
    partial, t = cuda.shared.array(256, np.float32), cuda.threadIdx.x
    partial[t] = x[cuda.grid(1)]
    cuda.syncthreads()
    stride = 128
    while stride:
        if t < stride:
            partial[t] += partial[t + stride]
        cuda.syncthreads()
        stride //= 2
    if t == 0:
        cuda.atomic.add(out, 0, partial[0])


def numba_simulator(values):
    out = np.zeros(1, np.float32)
    numba_block_sums[len(values) // 256, 256](values, out)
    return out


def rows(folder):
    apytypes.reset_thread_pool(1)
    doubles = fpsim.generate("normal", 10**6, format="binary64")
    x, y, long = doubles.astype(np.float32), fpsim.generate("normal", 10**6, seed=1), fpsim.generate("normal", 10**7)
    long_doubles = fpsim.generate("normal", 10**7, format="binary64")
    file = os.path.join(folder, "x.npy")
    np.save(file, long)
    apy_doubles, apy_x, apy_y = (
        APyFloatArray.from_array(doubles, 11, 52),
        *(APyFloatArray.from_array(v, 8, 23) for v in (x, y)),
    )
    a, b = (fpsim.generate("normal", (128, 128), format="bfloat16", seed=seed) for seed in (2, 3))
    apy_a, apy_b = (APyFloatArray.from_array(m, 8, 7) for m in (a, b))
    cut, to_zero, random = Arithmetic("binary32", "toward-zero"), QuantizationMode.TO_ZERO, np.random.default_rng(0)

    def truncating():
        return apytypes.APyFloatQuantizationContext(to_zero)

    def quantize(rounding):
        return lambda: fpsim.quantize(doubles, arithmetic=Arithmetic("bfloat16", rounding), seed=0)

    def truncated_sum(values=x):
        return fpsim.reduce(values, arithmetic=cut).value

    def user_kernel(n):
        return fpsim.launch(block_reduction, x[:n], np.zeros(1, np.float32), grid=n // 256, block=256).outputs[1]

    def command(*words):
        return lambda: subprocess.run([sys.executable, *words], capture_output=True, check=True)

    apy_matmul = in_context(
        lambda: apytypes.APyFloatAccumulatorContext(exp_bits=8, man_bits=23, quantization=to_zero),
        lambda: apy_a @ apy_b,
    )
    return [
        Row(
            "float64 to bfloat16, nearest-even",
            "APyTypes `from_array`",
            1.5,
            quantize("nearest-even"),
            lambda: APyFloatArray.from_array(doubles, 8, 7),
            same_values,
        ),
        Row(
            "the same, toward zero",
            "APyTypes `cast`",
            4,
            quantize("toward-zero"),
            lambda: apy_doubles.cast(8, 7, quantization=to_zero),
            same_values,
        ),
        Row(
            "the same, stochastic",
            "APyTypes `cast`",
            2.5,
            quantize("stochastic"),
            lambda: apy_doubles.cast(8, 7, quantization=QuantizationMode.STOCH_WEIGHTED),
        ),
        Row(
            "binary32 add, toward zero",
            "APyTypes",
            2,
            lambda: fpsim.array.add(x, y, arithmetic=cut),
            in_context(truncating, lambda: apy_x + apy_y),
            same_values,
        ),
        Row(
            "128³ matmul, bfloat16 in, binary32 toward zero, unfused",
            "APyTypes accumulator context",
            2,
            lambda: fpsim.matmul(a, b, storage="bfloat16", arithmetic=cut, fma=False).value,
            apy_matmul,
            # APyTypes rounds its accumulator back into the inputs' format.
            lambda ours, theirs: same_values(
                ours if theirs.man_bits == 23 else fpsim.quantize(ours, arithmetic="bfloat16"), theirs
            ),
        ),
        Row(
            "128³ tensor-core matmul, binary16, H100",
            "that APyTypes matmul",
            1.5,
            lambda: fpsim.matmul(a, b, storage="binary16", order="tensor-core").value,
            apy_matmul,
        ),
        Row(
            "exact sum of binary32",
            "`math.fsum` on a memoryview",
            4,
            lambda: fpsim.reduce(x, order="exact", arithmetic="binary64", storage="binary32").value,
            lambda: math.fsum(memoryview(x)),
            same_values,
        ),
        Row(
            "sequential sum, binary32 toward zero, with `fast`",
            "APyTypes `sum`",
            1,
            truncated_sum,
            in_context(truncating, lambda: float(apy_x.sum())),
            same_values,
        ),
        Row(
            "the same without it",
            "a gfloat loop",
            5,
            in_context(lambda: forced(False), truncated_sum),
            lambda: gfloat_sum(x[:50_000]),
            lambda _, theirs: theirs == truncated_sum(x[:50_000]),
            scale=20,
        ),
        Row(
            "`random` order, 1e7 values",
            "`np.sum`",
            1 / 15,
            lambda: fpsim.reduce(long, order="random").value,
            lambda: np.sum(long),
        ),
        Row(
            "`fpsim reduce x.npy --order random`, 1e7 values",
            "a process that loads and sums the file",
            1 / 2.5,
            command("-m", "fpsim", "reduce", file, "--order", "random"),
            command("-c", f"import numpy; print(numpy.load({file!r}).sum())"),
        ),
        Row(
            "200 schedules of `random`",
            "shuffle and `np.cumsum`, 200 times",
            3,
            lambda: fpsim.ensemble(fpsim.reduce, x, order="random", seeds=200).values,
            lambda: [np.cumsum(random.permutation(x))[-1] for _ in range(20)],
            scale=10,
        ),
        Row(
            "a user's block reduction, 131,072 values, races tracked",
            "Numba's CUDA simulator",
            2000,
            lambda: user_kernel(131_072),
            lambda: numba_simulator(x[:2048]),
            lambda *_: same_values(user_kernel(256), numba_simulator(x[:256])),
            scale=64,
        ),
        Row(
            "`fpsim explain 0.1`",
            "`python -c 'import numpy'`",
            1 / 1.5,
            command("-m", "fpsim", "explain", "0.1"),
            command("-c", "import numpy"),
        ),
        Row(
            "float32 to bfloat16, nearest-even",
            "ml_dtypes `astype`",
            None,
            lambda: fpsim.quantize(x, arithmetic="bfloat16"),
            lambda: x.astype(ml_dtypes.bfloat16),
            same_values,
        ),
        Row(
            "exact sum of binary64",
            "xsum",
            None,
            lambda: fpsim.reduce(doubles, order="exact").value,
            lambda: xsum_total(doubles),
            same_values,
        ),
        Row(
            "1e7 binary32 values to bfloat16, as float32",
            "ml_dtypes, there and back",
            1,
            lambda: fpsim.quantize(long, arithmetic="bfloat16"),
            lambda: long.astype(ml_dtypes.bfloat16).astype(np.float32),
            same_values,
        ),
        Row(
            "exact sum of 1e7 binary64 values",
            "xsum",
            1,
            lambda: fpsim.reduce(long_doubles, order="exact").value,
            lambda: xsum_total(long_doubles),
            same_values,
        ),
    ]


def mmasim_product(a, b):
    """a @ b by MMA-Sim's H100 instruction for bfloat16, with many outputs in each call."""
    import torch
    from mmasim.nv_ptx.sim import MMA

    unit = MMA("Hopper", "m16n8k16.f32.bf16.bf16.f32")
    rows, columns = torch.broadcast_tensors(*(torch.tensor(x).bfloat16() for x in (a[:, None], b.T[None])))
    total = torch.zeros(rows.shape[:-1])
    for left, right in zip(rows.split(unit.k, -1), columns.split(unit.k, -1), strict=True):
        total = unit.dpa(left, right, total)
    return total.numpy()


@functools.cache
def distilgpt2():
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval().requires_grad_(False)
    tokens = torch.randint(1000, 20000, (1, 16), generator=torch.Generator().manual_seed(0))
    return lambda: model(tokens).logits.numpy()


def simulated_distilgpt2():
    import fpsim.torch

    forward = distilgpt2()
    with fpsim.torch.simulate(tf32=True):
        return forward()


def product_rows():
    """Compiled code is loaded at once, as it would be after the first few such products."""
    a, b = fpsim.generate("normal", (64, 768)), fpsim.generate("normal", (768, 768), seed=1)

    def matmul(**options):
        return lambda: fpsim.matmul(a, b, **options).value

    def compiled_row(work, slowdown, product):
        def as_without_numba(ours, _):
            return same_values(ours, in_context(lambda: forced(False), product)())

        ours = in_context(lambda: forced(True), product)
        return Row(work, "`np.matmul`", 1 / slowdown, ours, lambda: a @ b, as_without_numba)

    on_cores = matmul(order="tensor-core", storage="bfloat16")
    return [
        compiled_row("64 x 768 x 768 matmul, binary32, `sequential`", 10, matmul()),
        compiled_row("that matmul, `tiled`", 10, matmul(order="tiled")),
        compiled_row("that matmul on H100 tensor cores, bfloat16", 30, on_cores),
        Row(
            "that matmul on tensor cores",
            "MMA-Sim",
            70,
            in_context(lambda: forced(True), on_cores),
            lambda: mmasim_product(a[:8], b),
            lambda ours, theirs: same_values(ours[:8], theirs),
            scale=8,
            needs=("mmasim",),
        ),
        Row(
            "distilgpt2, 16 tokens, under `simulate` with tf32",
            "PyTorch",
            1 / 15,
            simulated_distilgpt2,
            lambda: distilgpt2()(),
            lambda ours, theirs: np.allclose(ours, theirs, rtol=0.01),
            needs=("torch", "transformers"),
        ),
    ]


def diagnosis_rows():
    a, b = fpsim.generate("normal", (256, 768)), fpsim.generate("normal", (768, 1024), seed=1)
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    right, wrong = a @ b, a @ b
    wrong[5, 77] += 0.01

    def row(work, got, verdict):
        return Row(
            work,
            "a float64 `np.matmul`",
            1 / 100,
            lambda: fpsim.diagnose("matmul", a, b, got=got).verdict,
            lambda: wide_a @ wide_b,
            lambda ours, _: ours == verdict,
        )

    return [
        row("`diagnose` of 256 x 768 x 1024", right, "rounding"),
        row("`diagnose` of that with one wrong element", wrong, "not-rounding"),
    ]


def cpu_seconds():
    """Those of this process and of the commands that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def best_times(*works):
    """The sides take turns, so that a slow spell of the machine falls on both."""
    rounds = []
    while len(rounds) < 3 or (len(rounds) < 30 and sum(map(sum, rounds)) < 2):
        rounds.append([timeit.timeit(work, timer=cpu_seconds, number=1) for work in works])
    return np.min(rounds, axis=0)


def ratio(speedup):
    return f"{speedup:,.{int(speedup < 100)}f}x faster" if speedup >= 1 else f"{1 / speedup:,.1f}x slower"


def main(folder, word=""):
    print("| Work | Against | fpsim, ms | Peer, ms | Result | Target |\n|---|---|---:|---:|---|---|")
    missed = False
    for row in [*rows(folder), *product_rows(), *diagnosis_rows()]:
        if word not in row.work:
            continue
        if missing := [name for name in row.needs if importlib.util.find_spec(name) is None]:
            print(f"| {row.work} | {row.peer} | | | skipped: needs {' and '.join(missing)} | |")
            continue
        results = row.ours(), row.theirs()
        assert row.agree is None or row.agree(*results), f"different bits: {row.work}"
        ours, theirs = best_times(row.ours, row.theirs) * [1000, 1000 * row.scale]
        holds = row.target is None or theirs / ours >= row.target
        target = (
            "none" if row.target is None else ratio(row.target).replace(".0x", "x") + ("" if holds else ", **missed**")
        )
        print(
            f"| {row.work} | {row.peer} | {ours:,.1f} | {theirs:,.1f} | {ratio(theirs / ours)} | {target} |", flush=True
        )
        missed |= not holds
    return int(missed)


if __name__ == "__main__":
    with forced(True), tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(scratch, *sys.argv[1:]))
