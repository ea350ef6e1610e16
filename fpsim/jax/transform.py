"""`deterministic`: a function whose scatters no order of a GPU's threads can change.

The gradient of `x[index]` is a scatter, and so is `dynamic_update_slice` under `vmap`. Replacing a function's scatters
at once would miss those that a later transform adds. So `deterministic` is a primitive that calls a jaxpr. Its
derivative, its transpose and its batched form are each the same primitive around another jaxpr. The scatters are
replaced only when it is compiled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from fpsim.errors import InputError, quoted
from fpsim.jax.any_order import in_any_order
from fpsim.jax.collisions import Scope, can_vary
from fpsim.jax.jaxprs import Equation, Jaxpr, expanded, is_jaxpr, opened, with_equations

_CALL = core.Primitive("fpsim_deterministic")
_CALL.multiple_results = True
# Stands for one equation, from when it is replaced until it is compiled.
_IN_ANY_ORDER = core.Primitive("fpsim_in_any_order")


def deterministic(function: Callable[..., Any], **jit_options: Any) -> Any:
    """`jax.jit(function, **jit_options)`, with scatters that give the same bits on every run.

    It covers `.at[].add`, `segment_sum`, `.set` with repeated indices, and the gradients of indexing and of pooling.
    `jit`, `vmap` and `grad` may go inside it or around it.

    Returns a function with the same arguments and results. Raises InputError if `function` cannot be called.
    """
    if not callable(function):
        raise InputError(f"deterministic takes a function, not {quoted(function)}")

    @functools.wraps(function, updated=())
    def in_one_order(*args: Any, **kwargs: Any) -> Any:
        return _call(lambda: function(*args, **kwargs))

    return jax.jit(in_one_order, **jit_options)


def _call(function: Callable[[], Any]) -> Any:
    """`function()`, as one use of the primitive. Whatever traced values it reaches become the operands."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    bare, constants = opened(jaxpr)
    traced = {place: each for place, each in enumerate(constants) if isinstance(each, jax.core.Tracer)}

    def of_operands(*operands: Any) -> Any:
        given = dict(zip(traced, operands, strict=True))
        return jax.core.eval_jaxpr(bare, [given.get(place, each) for place, each in enumerate(constants)])

    results = _CALL.bind(*traced.values(), jaxpr=jax.make_jaxpr(of_operands)(*traced.values()))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _of_some(jaxpr: Jaxpr, operands: Sequence[Any], places: list[int]) -> Callable[..., Any]:
    """A jaxpr as a function of the operands at some places. The others keep these values."""

    def function(*some: Any) -> Any:
        given = dict(zip(places, some, strict=True))
        return core.jaxpr_as_fun(jaxpr)(*(given.get(place, each) for place, each in enumerate(operands)))

    return function


def _derivative(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Jaxpr) -> tuple[Any, Any]:
    """Two calls, of which the second is linear. So JAX can run the first and transpose the second."""
    moving = [place for place, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    results, linear = _call(lambda: jax.linearize(_of_some(jaxpr, primals, moving), *(primals[i] for i in moving)))
    moved = _call(lambda: linear(*(tangents[i] for i in moving)))
    return results, [ad.Zero(jax.typeof(each)) if each.dtype == jax.dtypes.float0 else each for each in moved]


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Jaxpr) -> list[Any]:
    linear = [place for place, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    live = [place for place, each in enumerate(cotangents) if not isinstance(each, ad.Zero)]

    def live_results(*some: Any) -> list[Any]:
        results = _of_some(jaxpr, operands, linear)(*some)
        return [results[place] for place in live]

    def transposed() -> Any:
        zeros = (ad.zeros_like_aval(operands[place].aval) for place in linear)
        return jax.linear_transpose(live_results, *zeros)([cotangents[place] for place in live])

    found = dict(zip(linear, _call(transposed), strict=True))
    return [found.get(place) for place in range(len(operands))]


def _batched(axis: Any, operands: Sequence[Any], axes: Sequence[int | None], *, jaxpr: Jaxpr) -> tuple[Any, Any]:
    """A result that is the same for the whole batch stays unbatched, as it would outside."""
    found: list[int | None] = []

    def results(*given: Any) -> Any:
        each = core.jaxpr_as_fun(jaxpr)(*given)
        found[:] = (None if getattr(x, "batch_dim", None) is None else 0 for x in each)
        return [[x for x, at in zip(each, found, strict=True) if at == wanted] for wanted in (0, None)]

    options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
    batched, alone = map(iter, _call(lambda: jax.vmap(results, tuple(axes), [0, None], **options)(*operands)))
    return [next(alone if at is None else batched) for at in found], found


def _replaced(jaxpr: Jaxpr, scope: Scope) -> Jaxpr:
    """The jaxpr, with `_IN_ANY_ORDER` for each equation that can vary, at any depth."""

    def within(value: Any, caller: Equation) -> Any:
        if isinstance(value, tuple) and any(map(is_jaxpr, value)):
            parts = [within(part, caller) for part in value]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        return _replaced(value, Scope(value, scope, caller)) if is_jaxpr(value) else value

    def replacement(equation: Equation) -> Equation:
        if can_vary(equation, scope):
            return equation.replace(primitive=_IN_ANY_ORDER, params={"equation": equation})
        return equation.replace(params={key: within(value, equation) for key, value in equation.params.items()})

    return with_equations(jaxpr, [replacement(equation) for equation in scope.jaxpr.eqns])


def _compile_call(context: Any, *operands: Any, jaxpr: Jaxpr) -> Any:
    jaxpr = expanded(jaxpr)
    return mlir.lower_fun(core.jaxpr_as_fun(_replaced(jaxpr, Scope(jaxpr))), multiple_results=True)(context, *operands)


def _compile_in_any_order(context: Any, *operands: Any, equation: Equation) -> Any:
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return mlir.lower_fun(functools.partial(in_any_order, equation), multiple_results=False)(context, *operands)


def _run_now(*operands: Any, jaxpr: Jaxpr) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_CALL.bind, jaxpr=jaxpr))(*operands)


_CALL.def_impl(_run_now)
_CALL.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
_CALL.to_lojax = lambda *operands, jaxpr: _CALL.bind(*operands, jaxpr=expanded(jaxpr))
ad.primitive_jvps[_CALL] = _derivative
ad.primitive_transposes[_CALL] = _transpose
batching.fancy_primitive_batchers[_CALL] = _batched
mlir.register_lowering(_CALL, _compile_call)
_IN_ANY_ORDER.def_abstract_eval(lambda *_, equation: equation.outvars[0].aval)
mlir.register_lowering(_IN_ANY_ORDER, _compile_in_any_order)
