"""The same batch gives a different gradient on 1, 2, 4 and 8 ranks.

In data-parallel training each rank adds up the gradients of its own samples, and an all-reduce adds up the ranks.
Every step is deterministic, but the number of ranks decides how the samples are grouped.
"""

import numpy as np

import fpsim

SAMPLES, WEIGHTS = 64, 1000
RANKS = (1, 2, 4, 8)

# A linear model with squared error: a sample's gradient is its inputs times its residual.
inputs = fpsim.generate("normal", (SAMPLES, WEIGHTS), seed=0)
residuals = fpsim.generate("normal", (SAMPLES, 1), seed=1)
per_sample = inputs * residuals / SAMPLES


def local_gradients(ranks):
    shards = np.split(per_sample, ranks)
    return np.array([fpsim.reduce(shard, axis=0, order="torch-cpu").value for shard in shards])


def gradient(ranks):
    return fpsim.reduce(local_gradients(ranks), axis=0, order="gloo").value


for ranks in RANKS:
    gap = np.abs(gradient(ranks) - gradient(1))
    print(f"{ranks} ranks: {np.count_nonzero(gap):3} of {WEIGHTS} elements differ from one rank's, by {gap.max():.1e}")

(finding,) = fpsim.diagnose("sum", local_gradients(8), got=gradient(8), axis=0).findings
print(f"the all-reduce of 8 is {finding.verdict}, with the same bits as: {', '.join(map(str, finding.matches))}")


def fixed_gradient(ranks):
    """The cure: cut the batch into the same 8 shards however many ranks share them, and gather the shards' sums."""
    by_rank = [np.split(share, max(RANKS) // ranks) for share in np.split(per_sample, ranks)]
    gathered = [fpsim.reduce(shard, axis=0, order="torch-cpu").value for shards in by_rank for shard in shards]
    return fpsim.reduce(np.array(gathered), axis=0, order="sequential").value


changed = {ranks: int(np.count_nonzero(fixed_gradient(ranks) != fixed_gradient(1))) for ranks in RANKS}
print(f"with fixed shards, elements that differ: {changed}")
