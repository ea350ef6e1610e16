"""A program that repeats within one process, but not between processes.

Its kernel has no atomics, so every call gives the same bits. But at start-up it times several block sizes and
keeps the fastest, and timings are noisy. Here a seed stands for the noise that one process happens to see.
"""

import numpy as np

import fpsim


def kernel(w, x, out):
    """One block: each thread adds a strided share, then a tree in shared memory."""
    partial, t, total = w.shared("partial", w.block), w.thread_id, 0.0
    for start in range(0, len(x), w.block):
        total = total + w.load(x, start + t, mask=start + t < len(x))
    w.store(partial, t, total)
    for stride in (512, 256, 128, 64, 32, 16, 8, 4, 2, 1):
        w.barrier()
        active = (t < stride) & (t + stride < w.block)
        w.store(partial, t, w.load(partial, t, mask=active) + w.load(partial, t + stride, mask=active), mask=active)
    w.store(out, 0, w.load(partial, 0, mask=t == 0), mask=t == 0)


def run(x, block, seed):
    return fpsim.launch(kernel, x, np.zeros(1, np.float32), grid=1, block=block, seed=seed)


if __name__ == "__main__":
    x = fpsim.generate("cancelling", 3000)
    for process in range(6):
        block = min((768, 896, 1024), key=lambda block: run(x, block, seed=process).stats.cycles)
        sums = {f"{run(x, block, seed=100 + call).outputs[1][0]:.9g}" for call in range(5)}
        print(f"process {process} tuned to {block:4} threads, and its 5 calls gave {', '.join(sums)}")
