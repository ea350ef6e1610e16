"""A deterministic sum in one launch: whichever block finishes last adds up all the partial sums, in order."""

import numpy as np

import fpsim


def warp_total(w, value):
    for offset in (16, 8, 4, 2, 1):
        value = value + w.shfl_down(value, offset)
    return value


def kernel(w, x, out, partials, finished):
    """Blocks of one warp."""
    first = w.lane == 0
    w.store(partials, w.block_id, warp_total(w, w.load(x, w.global_id, mask=w.global_id < len(x))), mask=first)
    ticket = w.atomic_fetch_add(finished, 0, 1, mask=first)
    if w.any(first & (ticket == w.grid - 1)):
        total = 0.0
        for start in range(0, w.grid, 32):
            total = total + w.load(partials, start + w.lane, mask=start + w.lane < w.grid)
        w.store(out, 0, warp_total(w, total), mask=first)


if __name__ == "__main__":
    buffers = fpsim.generate("normal", 3200), np.zeros(1, np.float32), np.zeros(100, np.float32), np.zeros(1, np.int32)
    for seed in range(4):
        run = fpsim.launch(kernel, *buffers, grid=100, block=32, seed=seed)
        print(f"seed {seed}: block {run.schedule.block_order[-1]} came last, and the sum is {run.outputs[1][0]}")
