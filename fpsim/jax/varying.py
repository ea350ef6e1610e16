"""`nondeterministic`: what in a JAX function can give other bits on each run of a GPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fpsim.errors import InputError, quoted
from fpsim.jax.collisions import ADDITIONS, POOLING, PRODUCT, SET, Scope, can_vary, is_fixed, scopes
from fpsim.jax.jaxprs import Equation, name_of, source_line
from fpsim.jax.tracing import Arguments
from fpsim.printing import prints_as

_TRANSFORM = "wrap the function in fpsim.jax.deterministic"
_OR_UNIQUE = f"{_TRANSFORM}, or pass unique_indices=True if no index repeats"
_BY_ATOMICS = "terms with one index are {} by atomics, in the order in which they arrive"
_UNSEEN = "it runs code that fpsim cannot see", "check that code yourself"
# For each primitive, why it varies and what to do.
_ADVICE = {
    **dict.fromkeys(ADDITIONS, (_BY_ATOMICS.format("added"), _OR_UNIQUE)),
    PRODUCT: (_BY_ATOMICS.format("multiplied"), _OR_UNIQUE),
    SET: ("of several values for one index, the last to arrive stays", _OR_UNIQUE),
    POOLING: ("pooling's gradient is added by atomics where windows overlap", _TRANSFORM),
}
_OPAQUE = ("pure_callback", "io_callback", "buffer_callback", "ffi_call", "pallas_call", "triton_kernel_call")
# These become scatters, or call a library that has them, only when they are compiled.
_ADVICE_BY_PREFIX = {
    ("bcoo_dot", "bcoo_spdot", "bcoo_todense", "bcsr_dot", "coo_mat", "csr_mat"): (
        "a sparse operation adds by atomics",
        f"write it with segment_sum, and {_TRANSFORM}",
    ),
    ("dot_product_attention_bwd",): ("cuDNN's attention adds its gradient by atomics", 'pass implementation="xla"'),
    _OPAQUE: _UNSEEN,
}


@prints_as("jax_functions.varying_text")
@dataclass(frozen=True)
class Varying:
    """One primitive at one line, such as "train.py:12". It stands there `count` times, or comes from its gradient."""

    op: str
    line: str
    reason: str
    fix: str
    in_gradient: bool
    count: int


@prints_as("jax_functions.all_varying_text")
class AllVarying(list[Varying]):
    """A list of what can vary within one process. XLA also picks the kernels of `products` and `convolutions` by
    timing them, so those can differ between processes.
    """

    products = 0
    convolutions = 0


def _advice(equation: Equation, scope: Scope) -> tuple[str, str] | None:
    name = equation.primitive.name
    if name in _ADVICE:
        return _ADVICE[name] if not is_fixed(scope) and can_vary(equation, scope) else None
    return next((advice for prefixes, advice in _ADVICE_BY_PREFIX.items() if name.startswith(prefixes)), None)


def nondeterministic(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> AllVarying:
    """What can vary from run to run in `function(*args, **kwargs)` on a GPU: a list, each with `op`, `line` and `fix`.

    The function is traced and not run, so only the arguments' shapes and types matter. A scatter whose terms cannot
    meet is left out.

    Returns that list, which prints as a report. Raises InputError if JAX cannot trace the function.
    """
    if not callable(function):
        raise InputError(f"nondeterministic takes a function and its arguments, not {quoted(function)}")
    jaxpr, _ = Arguments((args, kwargs)).trace(lambda args, kwargs: function(*args, **kwargs), name_of(function))
    found: Counter[tuple[str, str, str, str, bool]] = Counter()
    names: Counter[str] = Counter()
    for equation, scope in scopes(Scope(jaxpr)):
        names[equation.primitive.name] += 1
        if (advice := _advice(equation, scope)) is not None:
            calls = (*scope.callers, equation)
            in_gradient = any("transpose(" in str(each.source_info.name_stack) for each in calls)
            found[equation.primitive.name, source_line(calls), *advice, in_gradient] += 1
    listed = AllVarying(Varying(*key, count) for key, count in found.items())
    listed.products, listed.convolutions = names["dot_general"], names["conv_general_dilated"]
    return listed
