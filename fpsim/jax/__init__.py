"""JAX functions: what can vary in one on a GPU, a transform that fixes that, and reading one for `evaluate`.

JAX turns a function into a *jaxpr*: a list of *equations*, each of which applies one *primitive*, such as `add` or
`scatter-add`. Everything here works on that list.

- `varying.py` lists the equations that can vary, and `collisions.py` says which those are.
- `transform.py` replaces them with the forms in `any_order.py`.
- `tracing.py` gets a function's jaxpr, and `interpreter.py` runs it on simulated arrays, by the table in `rules.py`.
"""

from fpsim.errors import needing_extra

with needing_extra("jax", "JAX"):
    from fpsim.jax.transform import deterministic
    from fpsim.jax.varying import nondeterministic

__all__ = ["deterministic", "nondeterministic"]
