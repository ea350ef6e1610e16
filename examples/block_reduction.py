"""A block reduction in shared memory, and every result that its atomics can give."""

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
        w.barrier()
        stride //= 2
    w.atomic_add(out, 0, w.load(partial, 0, mask=t == 0), mask=t == 0)


if __name__ == "__main__":
    x, out = fpsim.generate("normal", 10_000), np.zeros(1, np.float32)
    runs = fpsim.ensemble(fpsim.launch, kernel, x, out, grid=40, block=256, seeds=200)
    print(f"{runs.distinct} distinct sums under 200 schedules:", *sorted({outputs[1][0] for outputs in runs.values}))
    print(runs.first.stats)
