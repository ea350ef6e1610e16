"""Time `fpsim.jax.deterministic` against `jax.jit`, on JAX's default device.

    python -m benchmarks.jax_speed

It needs jax, flax and optax. The targets are that the actor-critic update takes at most 1.2 times as long, and that a
scatter of a few rows takes at most twice as long in a table that is a hundred times larger. A miss gives exit status 1.
The other rows show what the transform costs where scatters are more of the work.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

from fpsim.jax import deterministic, nondeterministic
from tests.jax_functions.models import actor_critic, cnn, graph_network

MOST_RATIO, MOST_GROWTH, REPEATS = 1.2, 2, 25
UPDATES = {
    "actor-critic, 128 x 32 steps": lambda: actor_critic(jnp.float32, steps=128, worlds=32, width=128, states=500),
    "graph network, 16,384 edges": lambda: graph_network(jnp.float32, nodes=2048, edges=16_384, width=64),
    "CNN, 64 images of 32 x 32": lambda: cnn(jnp.float32, batch=64, side=32),
}


def least_seconds(*functions):
    """They take turns, so that a busy moment slows them alike."""
    times = np.empty((REPEATS, len(functions)))
    for place in np.ndindex(times.shape):
        start = time.perf_counter()
        jax.block_until_ready(functions[place[1]]())
        times[place] = time.perf_counter() - start
    return times.min(axis=0)


def in_place(transform, height, count, width=64):
    """A scatter into a table that it is given to keep, so that nothing is copied."""
    rng = np.random.default_rng(0)
    rows, terms = jnp.asarray(rng.integers(0, height, count)), jnp.asarray(rng.normal(size=(count, width)), jnp.float32)
    add, held = (
        transform(lambda table, rows, terms: table.at[rows].add(terms), donate_argnums=0),
        [jnp.zeros((height, width))],
    )

    def run():
        held[0] = add(held[0], rows, terms)
        return held[0]

    return run


def row(title, plain, fixed):
    print(f"{title:44}{1000 * plain:9.3f} ms{1000 * fixed:11.3f} ms{fixed / plain:8.2f}", flush=True)
    return fixed / plain


def main():
    ratios = []
    print(f"{'on ' + jax.devices()[0].device_kind:44}{'jax.jit':>12}{'deterministic':>14}{'ratio':>8}")
    for title, made in UPDATES.items():
        function, args = made()
        assert nondeterministic(function, *args)
        args, ways = jax.device_put(args), (jax.jit(function), deterministic(function))
        ratios.append(row(title, *least_seconds(*(lambda way=way, args=args: way(*args) for way in ways))))
    fixed = []
    for height, count in ((10_000, 256), (1_000_000, 256), (1000, 100_000)):
        times = least_seconds(*(in_place(transform, height, count) for transform in (jax.jit, deterministic)))
        row(f"scatter alone, {count:,} rows into {height:,} x 64", *times)
        fixed.append(times[1])
    return int(not (ratios[0] <= MOST_RATIO and fixed[1] <= MOST_GROWTH * fixed[0]))


if __name__ == "__main__":
    sys.exit(main())
