"""A block reduction without the barrier in its loop. The race is reported, and it shows in the result."""

import warnings

import numpy as np

import fpsim


def kernel(w, x, out):
    partial, t = w.shared("partial", w.block), w.thread_id
    w.store(partial, t, w.load(x, w.global_id, mask=w.global_id < len(x)))
    w.barrier()
    stride = w.block // 2
    while stride:
        active = t < stride
        w.store(partial, t, w.load(partial, t, mask=active) + w.load(partial, t + stride, mask=active), mask=active)
        stride //= 2  # w.barrier() belongs before this line.
    w.atomic_add(out, 0, w.load(partial, 0, mask=t == 0), mask=t == 0)


if __name__ == "__main__":
    warnings.simplefilter("ignore", fpsim.RaceWarning)
    runs = fpsim.ensemble(fpsim.launch, kernel, np.ones(4096, np.float32), [0.0], grid=16, block=256, seeds=5)
    print(runs.first.stats.races[0])
    print("the sum of 4,096 ones:", *(outputs[1][0] for outputs in runs.values))
