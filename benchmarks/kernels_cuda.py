"""Time the CUDA versions of the reduction kernels against the Python ones, on 2^20 values.

    python -m benchmarks.kernels_cuda

It needs no compiler, and reads memory as Linux reports it. Each launch is measured in a process of its own. The
targets are that a CUDA kernel takes at most 3 times the CPU time of its Python version, with the same bits, in a
process of under 500 MB. The exit status is 1 if one is missed.
"""

import multiprocessing
import resource
import sys
import time
from pathlib import Path

import numpy as np

import fpsim
from fpsim.orders import gpu_kernels

PTX = Path(__file__).parents[1] / "tests/ptx/kernels/twins.ptx"
N, BLOCK, REPEATS = 2**20, 256, 5
MOST_SLOWDOWN, MOST_MEGABYTES = 3, 500
# Each kernel, and the size of its output.
KERNELS = {"warp_sum": 1, "atomic_sum": 1, "block_partials": N // BLOCK}


def measure(name, language):
    """The best time of a launch, the process's peak megabytes, and the output's bytes."""
    x, out = fpsim.generate("normal", N), np.zeros(KERNELS[name], np.float32)
    arguments = (
        (fpsim.load_kernel(PTX, name), x, N, out) if language == "cuda" else (getattr(gpu_kernels, name), x, out)
    )
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        run = fpsim.launch(*arguments, grid=N // BLOCK, block=BLOCK, seed=1)
        times.append(time.process_time() - start)
    return min(times), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, run.outputs[-1].tobytes()


def main():
    print(f"{'kernel':16}{'Python s':>10}{'CUDA s':>10}{'ratio':>8}{'Python MB':>11}{'CUDA MB':>9}  bits")
    met = True
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in KERNELS:
            python_seconds, python_memory, python_bits = pool.apply(measure, (name, "python"))
            seconds, memory, bits = pool.apply(measure, (name, "cuda"))
            ratio = seconds / python_seconds
            times = f"{python_seconds:10.3f}{seconds:10.3f}{ratio:8.2f}"
            print(f"{name:16}{times}{python_memory:11.0f}{memory:9.0f}  {'same' if bits == python_bits else 'differ'}")
            met &= ratio <= MOST_SLOWDOWN and memory < MOST_MEGABYTES and bits == python_bits
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
