"""Time `fpsim.diagnose` on matrix products, beside a float64 `np.matmul` of the same inputs.

The targets: 256 x 768 x 1024 in at most 100 times that matmul, and 512 x 768 x 3072 in seconds and under 600 MB.

    OMP_NUM_THREADS=1 python benchmarks/diagnosis_speed.py
"""

import resource
import time

import numpy as np

import fpsim
from fpsim.diagnosis.diagnosing import judge


def timed(function, *inputs, repeats=1, **options):
    """The CPU seconds of one call, and what it returns."""
    started = time.process_time()
    for _ in range(repeats):
        result = function(*inputs, **options)
    return (time.process_time() - started) / repeats, result


def matrices(rows, depth, columns):
    random = np.random.default_rng(0)
    return random.standard_normal((rows, depth), np.float32), random.standard_normal((depth, columns), np.float32)


if __name__ == "__main__":
    a, b = matrices(16, 64, 16)
    fpsim.diagnose("matmul", a, b, got=a @ b)  # Imports are not timed.
    print(f"16 x 64 x 16, verdict only: {timed(judge, 'matmul', a, b, got=a @ b, repeats=200)[0] * 1e3:.2f} ms")
    for shape in ((256, 768, 1024), (512, 768, 3072)):
        a, b = matrices(*shape)
        blas, _ = timed(np.matmul, a.astype(np.float64), b.astype(np.float64), repeats=3)
        right, wrong = a @ b, a @ b
        wrong[5, 77] += 0.01
        for name, got in (("correct", right), ("one wrong element", wrong)):
            seconds, diagnosis = timed(fpsim.diagnose, "matmul", a, b, got=got)
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
            cost = f"{seconds:.2f} s = {seconds / blas:.0f} matmuls, peak {megabytes:.0f} MB"
            print(f"{shape}, {name}: {diagnosis.verdict} at {diagnosis.findings[0].at}; {cost}", flush=True)
