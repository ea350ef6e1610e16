"""Diagnose JAX's real CPU results for four models, with and without planted bugs.

    python -m benchmarks.jax_verdicts [FIRST_SEED [SEEDS]]

It needs jax, flax and optax. The exit status is 1 unless every correct result is `rounding`, at least 90% of the bugs
are `not-rounding`, and no bug is `rounding`.
"""

import sys
import time
from collections import Counter

import jax.numpy as jnp

import fpsim
from tests.jax_functions.models import BUGS, real_result


def main(first=0, seeds=2):
    correct, planted = Counter(), Counter()
    for model, bugs in BUGS.items():
        for dtype in (jnp.float32, jnp.bfloat16):
            for seed in range(first, first + seeds):
                function, args = model(dtype, seed)
                results = [real_result(model, dtype, seed, bug) for bug in (None, *bugs)]
                start = time.process_time()
                own, *others = (each.verdict for each in fpsim.diagnose(function, *args, got=results).findings)
                correct[own] += 1
                planted.update(others)
                missed = [f"{bug}: {each}" for bug, each in zip(bugs, others, strict=True) if each != "not-rounding"]
                title = f"{model.__name__}, {dtype.__name__}, seed {seed}"
                print(f"{title:34}{time.process_time() - start:5.1f} s  {own}", *missed, sep="\n    ", flush=True)
    print(f"correct results: {dict(correct)}\nplanted bugs: {dict(planted)}")
    return int(set(correct) != {"rounding"} or planted["rounding"] or planted["not-rounding"] < 0.9 * planted.total())


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
