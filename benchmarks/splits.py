"""How often `diagnose` names a hidden split, and what the search adds to a diagnosis that matches nothing.

OMP_NUM_THREADS=1 python -m benchmarks.splits
"""

import time
from collections import Counter
from unittest.mock import patch

import numpy as np

import fpsim
from fpsim.orders.products.split_search import reproducing
from tests.diagnosis.hidden_splits import hidden, names_it

# The tests, and the work on the search, used seeds below 16.
SEEDS = range(1000, 1064)
HALVES = {"storage": "bfloat16", "result_format": "bfloat16"}


def outcome(seed):
    inputs, formats, result = hidden(seed)
    (finding,) = fpsim.diagnose("matmul", *inputs, got=result.value, **formats).findings
    orders = {match.order for match in finding.matches}
    if names_it(finding, inputs, result):
        return finding.verdict, "named alone" if len(orders) == 1 else "named among others"
    return finding.verdict, "every output is correctly rounded" if "exact" in orders else f"missed, seed {seed}"


def cost(depth):
    """The CPU seconds of diagnosing a product that lacks its last term, and those spent in the search."""
    a = fpsim.generate("normal", (32, depth), format="bfloat16")
    b = fpsim.generate("normal", (depth, 32), seed=1, format="bfloat16")
    got = fpsim.quantize(a[:, :-1].astype(np.float64) @ b[:-1], arithmetic="bfloat16")
    searches = []

    def timed_search(*arguments):
        started = time.process_time()
        found = reproducing(*arguments)
        searches.append(time.process_time() - started)
        return found

    started = time.process_time()
    with patch("fpsim.diagnosis.known_orders.splits.reproducing", timed_search):
        fpsim.diagnose("matmul", a, b, got=got, **HALVES)
    return time.process_time() - started, sum(searches)


if __name__ == "__main__":
    cost(64)  # Imports are not timed.
    for depth in (1024, 5003, 9728):
        print("K = {}: {:.2f} s, of which the search takes {:.2f} s".format(depth, *cost(depth)), flush=True)
    print(*Counter(map(outcome, SEEDS)).most_common(), sep="\n")
