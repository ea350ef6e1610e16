"""When lanes of one warp take different branches, the warp runs both and keeps half of each."""

import numpy as np

import fpsim


def kernel(w, x, out, group=1):
    """Threads switch branch every `group` threads."""
    inside = w.global_id < len(out)
    left = right = w.load(x, w.global_id, mask=inside & (w.global_id < len(x)))
    for _ in range(50):
        left, right = w.fma(left, 0.5, 1.0), w.fma(right, 0.25, -1.0)
    w.store(out, w.global_id, w.where(w.thread_id // group % 2 == 0, left, right), mask=inside)


if __name__ == "__main__":
    x = fpsim.generate("normal", 4096)
    for name, group in (("by lane", 1), ("by warp", 32)):
        stats = fpsim.launch(kernel, x, np.zeros_like(x), group, grid=16, block=256).stats
        print(f"branching {name}: lane utilisation {stats.lane_utilisation:.0%}, limited by {stats.limited_by}")
