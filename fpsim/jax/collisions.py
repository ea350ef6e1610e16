"""Which equations can give other bits on each run of a GPU.

XLA runs a scatter with one thread for each term, and joins terms that meet by atomics, in the order of their arrival.
So an equation can vary if two terms can meet, and their order matters. This goes by the jaxpr, and so holds for all
arguments. `x.at[jnp.arange(n), actions].add(y)` cannot vary, since its first indices are known and differ.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fpsim.array.containers import Array
from fpsim.jax.jaxprs import Equation, Jaxpr, bind, called, inner_jaxprs, is_literal, needed, opened
from fpsim.jax.scatter_rows import ScatterRows

ADDITIONS = ("scatter-add", "scatter-sub")
PRODUCT, SET, POOLING = "scatter-mul", "scatter", "select_and_scatter_add"
_SAME_ELEMENTS = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "copy", "neg")
# What indices are usually made with. Anything else counts as unknown.
_ON_INDICES = frozenset(
    (*_SAME_ELEMENTS, "iota", "add", "sub", "mul", "div", "rem", "lt", "select_n", "concatenate", "slice", "rev")
)


class Scope:
    """What is known of one jaxpr's variables before it runs. `callers` are the equations that lead to it."""

    def __init__(self, jaxpr: Jaxpr, outer: Scope | None = None, caller: Equation | None = None) -> None:
        self.jaxpr, constants = opened(jaxpr)
        self.callers: tuple[Equation, ...] = () if outer is None else (*outer.callers, caller)
        self._makers = {var: equation for equation in self.jaxpr.eqns for var in equation.outvars}
        self._constants = dict(zip(self.jaxpr.constvars, constants, strict=False))
        is_call = caller is not None and called(caller) is not None
        self._passed = dict(zip(self.jaxpr.invars, caller.invars, strict=False)) if caller and is_call else {}
        self._outer = outer
        self._values: dict[Any, Array | None] = {}

    def _origin(self, atom: Any) -> tuple[Scope, Any, Equation | None]:
        """Where a value was made, which may be in a caller, and the equation that made it."""
        if is_literal(atom):
            return self, atom, None
        if self._outer is not None and atom in self._passed:
            return self._outer._origin(self._passed[atom])
        return self, atom, self._makers.get(atom)

    def value(self, atom: Any) -> Array | None:
        """Integers that are the same for all arguments."""
        scope, atom, maker = self._origin(atom)
        if not isinstance(atom.aval.dtype, np.dtype) or atom.aval.dtype.kind not in "biu":
            return None
        if maker is None:
            constant = atom.val if is_literal(atom) else scope._constants.get(atom)
            known = constant is not None and not isinstance(constant, jax.core.Tracer)
            return np.asarray(constant, atom.aval.dtype) if known else None
        if atom not in scope._values:
            scope._values[atom] = None
            operands = [scope.value(each) for each in maker.invars] if maker.primitive.name in _ON_INDICES else [None]
            if all(each is not None for each in operands):
                with jax.ensure_compile_time_eval():
                    scope._values[atom] = np.asarray(bind(maker, operands)[0])
        return scope._values[atom]

    def columns(self, indices: Any) -> list[Array | None]:
        """Each part of a scatter's indices along their last axis, where it is known."""
        if (whole := self.value(indices)) is not None:
            return list(np.moveaxis(whole, -1, 0))
        scope, _, maker = self._origin(indices)
        if maker and maker.primitive.name == "concatenate" and maker.params["dimension"] == indices.aval.ndim - 1:
            return [column for part in maker.invars for column in scope.columns(part)]
        return [None] * indices.aval.shape[-1]

    def is_uniform(self, atom: Any) -> bool:
        """Whether it is one number, repeated."""
        if math.prod(atom.aval.shape) <= 1:
            return True
        scope, _, maker = self._origin(atom)
        return maker is not None and maker.primitive.name in _SAME_ELEMENTS and scope.is_uniform(maker.invars[0])


def _terms_can_meet(equation: Equation, scope: Scope) -> bool:
    operand, indices, _ = equation.invars[:3]
    axes, windows = equation.params["dimension_numbers"], ScatterRows(equation).windows
    places = indices.aval.shape[:-1]
    batches = axes.scatter_indices_batching_dims
    if math.prod(size for axis, size in enumerate(places) if axis not in batches) <= 1:
        return False
    # Two windows are apart if they differ in their batch, or in a known index along which they are one element wide.
    keys = [np.indices(places, sparse=True)[axis] for axis in batches]
    for column, axis in zip(scope.columns(indices), axes.scatter_dims_to_operand_dims, strict=True):
        if column is not None and windows[axis] == 1:
            keys.append(np.clip(column.astype(np.int64), 0, operand.aval.shape[axis] - 1))
    if len(keys) == len(batches):
        return True
    table = np.stack([np.broadcast_to(key, places).ravel() for key in keys])
    return bool(np.unique(table, axis=1).shape[1] < table.shape[1])


def can_vary(equation: Equation, scope: Scope) -> bool:
    name, params = equation.primitive.name, equation.params
    if name == POOLING:
        return any(map(int.__gt__, params["window_dimensions"], params["window_strides"]))
    if name not in (*ADDITIONS, PRODUCT, SET) or params["unique_indices"]:
        return False
    operand, _, updates = equation.invars[:3]
    # `.apply` is a `scatter` too, which repeats one function and ignores its terms.
    order_matters = params["update_jaxpr"] is None if name == SET else jnp.issubdtype(operand.aval.dtype, jnp.inexact)
    if not order_matters or 0 in operand.aval.shape or scope.is_uniform(updates):
        return False
    return _terms_can_meet(equation, scope)


def scopes(scope: Scope) -> Iterator[tuple[Equation, Scope]]:
    """Each needed equation at any depth, with its scope."""
    for equation in needed(scope.jaxpr):
        yield equation, scope
        for inner in inner_jaxprs(equation):
            yield from scopes(Scope(inner, scope, equation))


def is_fixed(scope: Scope) -> bool:
    """Whether it is inside `deterministic`."""
    return any(caller.primitive.name == "fpsim_deterministic" for caller in scope.callers)
