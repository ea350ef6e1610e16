"""Why one prompt's output can depend on how many others share its batch.

A library splits K further when the batch is small, to keep the GPU busy. Each kernel here is deterministic, yet
row 0 changes with the batch size, until the split count is fixed.
"""

import numpy as np

import fpsim

rows, weights = fpsim.generate("normal", (64, 512), seed=0), fpsim.generate("normal", (512, 32), seed=1)


def first_row(batch, splits):
    return fpsim.matmul(rows[:batch], weights, order=f"split-k:splits={splits},deterministic=true").bits[0]


for name, choose_splits in (("splits follow the batch", lambda batch: max(16 // batch, 1)), ("fixed", lambda batch: 4)):
    alone = first_row(1, choose_splits(1))
    changed = {batch: int(np.sum(first_row(batch, choose_splits(batch)) != alone)) for batch in (2, 8, 64)}
    print(f"{name}: elements of row 0 that change, by batch size: {changed}")
