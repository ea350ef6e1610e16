"""Why one prompt's output can depend on how many others share its batch.

A library splits K further when the batch is small, to keep the GPU busy. Each kernel here is deterministic, yet
row 0 changes with the batch size, until the split count is fixed. The rule that picks the count is made up for this
example, since cuBLAS does not publish its own. `diagnose` then reads the count from a result.
"""

import numpy as np

import fpsim

FORMATS = {"storage": "bfloat16", "result_format": "bfloat16"}
rows = fpsim.generate("normal", (64, 1024), seed=0, format="bfloat16")
weights = fpsim.generate("normal", (1024, 100), seed=1, format="bfloat16")


def layer(batch, splits):
    return fpsim.matmul(rows[:batch], weights, order=f"tensor-core:splits={splits},merge=partials", **FORMATS).value


for name, choose_splits in (("splits follow the batch", lambda batch: max(16 // batch, 1)), ("fixed", lambda batch: 4)):
    alone = layer(1, choose_splits(1))[0]
    changed = {batch: int(np.sum(layer(batch, choose_splits(batch))[0] != alone)) for batch in (2, 8, 64)}
    print(f"{name}: of row 0's 100 elements, those that change, by batch size: {changed}")

(finding,) = fpsim.diagnose("matmul", rows[:2], weights, got=layer(2, 8), **FORMATS).findings
print("a batch of 2 ran as", finding.matches[0].order)
