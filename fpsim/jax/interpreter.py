"""Run a jaxpr on simulated arrays. This file has calls, loops and types, and `rules.py` has the other primitives.

A float value is a `ProgramArray`. Integers, booleans and keys are plain, and JAX itself computes with them.

A type that is narrower than the function's widest is computed in binary32, and each result is then *kept* in that
type. XLA may skip that rounding inside a fused kernel, so a diagnosis takes it as noise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from fpsim.errors import UnsupportedError
from fpsim.ieee.formats import BINARY32, Format
from fpsim.jax import rules
from fpsim.jax.jaxprs import (
    Equation,
    Jaxpr,
    bind,
    called,
    is_float,
    is_literal,
    needed,
    opened,
    scan_counts,
    source_line,
)
from fpsim.jax.steps import Step
from fpsim.jax.tracing import Traced, format_of, plain

if TYPE_CHECKING:
    from fpsim.compute.programs.base import ProgramArray

_UNCHANGED = frozenset(
    "copy copy_p stage stop_gradient name optimization_barrier sharding_constraint layout_constraint "  # noqa: SIM905
    "reshard device_put pvary".split()
)


class _Narrow:
    """A result in a narrow type. Later steps get it as it is `kept`. If it is the function's own result, the caller
    gets it `unrounded`, and so counts that last rounding only once.
    """

    def __init__(self, unrounded: ProgramArray, keep: Callable[[], ProgramArray]) -> None:
        self.unrounded, self._keep = unrounded, keep

    @cached_property
    def kept(self) -> ProgramArray:
        return self._keep()


def _operand(value: Any) -> Any:
    return value.kept if isinstance(value, _Narrow) else value


def run(traced: Traced, arrays: Sequence[ProgramArray | None], like: ProgramArray) -> list[Any]:
    """The leaves of a function's result, from its float arguments. All arrays are of the kind of `like`."""
    arguments = [other if array is None else array for array, other in zip(arrays, traced.others, strict=False)]
    with jax.enable_x64(traced.x64):  # A result's reference is computed when it is asked for, which may be later.
        results = _Interpreter(traced, like).call(traced.jaxpr, arguments)
    return [each.unrounded if isinstance(each, _Narrow) else each for each in results]


class _Interpreter:
    def __init__(self, traced: Traced, like: ProgramArray) -> None:
        self._traced, self._like = traced, like
        self._callers: list[Equation] = []
        self._needed: dict[int, list[Equation]] = {}

    def _constant(self, value: Any, dtype: Any) -> Any:
        if is_float(dtype):
            return self._like.constant(np.asarray(value, dtype).astype(np.float64))
        return np.asarray(value, dtype) if isinstance(dtype, np.dtype) else value

    def call(self, jaxpr: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
        bare, constants = opened(jaxpr)
        values = {var: self._constant(x, var.aval.dtype) for var, x in zip(bare.constvars, constants, strict=True)}
        values.update(zip(bare.invars, arguments, strict=True))

        def read(atom: Any) -> Any:
            return self._constant(atom.val, atom.aval.dtype) if is_literal(atom) else values[atom]

        if id(bare) not in self._needed:
            self._needed[id(bare)] = needed(bare)
        equations = self._needed[id(bare)]
        last_uses = {atom: each for each in equations for atom in each.invars if not is_literal(atom)}
        last_uses.update((atom, None) for atom in bare.outvars if not is_literal(atom))
        for equation in equations:
            self._callers.append(equation)
            values.update(zip(equation.outvars, self._run(equation, list(map(read, equation.invars))), strict=True))
            self._callers.pop()
            for atom in equation.invars:
                if not is_literal(atom) and last_uses[atom] is equation:
                    values.pop(atom, None)
        return list(map(read, bare.outvars))

    def _run(self, equation: Equation, operands: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if (inner := called(equation)) is not None:
            if params.get("name") == "signbit" and is_float(equation.invars[0].aval.dtype):  # It reads a float's bits.
                return [np.signbit(_operand(operands[0]).parts[0])]
            return self.call(inner, operands)
        if name in _UNCHANGED:
            return operands
        if name == "cond":
            return self.call(params["branches"][np.clip(operands[0], 0, len(params["branches"]) - 1)], operands[1:])
        if name == "while":
            return self._while(params, operands)
        if name == "scan":
            return self._scan(equation, operands)
        return self._primitive(equation, operands)

    def _while(self, params: dict[str, Any], operands: list[Any]) -> list[Any]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carried = operands[second:]
        while np.any(going := self.call(params["cond_jaxpr"], [*operands[:first], *carried])[0]):
            changed = self.call(params["body_jaxpr"], [*operands[first:second], *carried])
            if not np.all(going):  # Under vmap, the members that have finished keep their values.
                changed = [
                    rules.where_leading(going, *map(_operand, pair)) for pair in zip(changed, carried, strict=True)
                ]
            carried = changed
        return carried

    def _scan(self, equation: Equation, operands: list[Any]) -> list[Any]:
        (fixed, carries), params = scan_counts(equation), equation.params
        carried, rows = operands[fixed : fixed + carries], list(map(_operand, operands[fixed + carries :]))
        trips = range(params["length"])
        made: list[Any] = [None] * len(trips)
        for trip in reversed(trips) if params["reverse"] else trips:
            results = self.call(params["jaxpr"], [*operands[:fixed], *carried, *(each[trip] for each in rows)])
            carried, made[trip] = results[:carries], list(map(_operand, results[carries:]))
        if not made:
            avals = (var.aval for var in equation.outvars[carries:])
            return [*carried, *(self._constant(np.zeros(aval.shape), aval.dtype) for aval in avals)]
        return [*carried, *map(rules.stacked, zip(*made, strict=True))]

    def _refusal(self, problem: str) -> UnsupportedError:
        return UnsupportedError(f"{self._traced.name} {problem}, at {source_line(self._callers)}")

    def _narrow(self, dtype: Any) -> Format | None:
        return fmt if is_float(dtype) and (fmt := format_of(dtype)) != self._traced.wide else None

    def _primitive(self, equation: Equation, operands: list[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        if "callback" in name:
            raise self._refusal(f"calls Python through {name}, which cannot be simulated: pass its result in")
        dtypes = [getattr(atom.aval, "dtype", None) for atom in (*equation.invars, *equation.outvars)]
        if any(isinstance(dtype, np.dtype) and dtype.kind == "c" for dtype in dtypes):
            raise self._refusal(f"makes complex numbers in {name}, and they are not modelled")
        narrow = self._narrow(dtypes[-1])
        step = Step(equation, self._like, narrow, equation in self._traced.varying)
        has_floats = any(map(is_float, dtypes[: len(operands)]))
        in_jax = not has_floats and not (step.varies and isinstance(dtypes[0], np.dtype))
        if in_jax and (name in rules.FROM_INTEGERS or not any(map(is_float, dtypes))):
            results = zip(bind(equation, operands), equation.outvars, strict=True)
            return [self._constant(plain(result), var.aval.dtype) for result, var in results]
        if name == "scatter" and step["update_jaxpr"] is not None:
            raise self._refusal("uses .at[].apply, which fpsim has no model of")
        if name in rules.VIEWS and isinstance(first := operands[0], _Narrow):
            view = rules.VIEWS[name]
            return [_Narrow(view(step, first.unrounded), lambda: view(step, first.kept))]
        operands = list(map(_operand, operands))
        if (rule := rules.VIEWS.get(name) or rules.EXACT.get(name)) is not None:
            results = rule(step, *operands)
            return results if equation.primitive.multiple_results else [results]
        if (rule := rules.ROUNDING.get(name)) is None:
            raise self._refusal(f"uses the primitive {name}, which fpsim has no model of")
        if not is_float(dtypes[-1]) and name != "convert_element_type":
            raise self._refusal(f"uses {name} from floats to integers, which fpsim has no model of")
        return [self._rounded(step, rule, operands)]

    def _rounded(self, step: Step, rule: Callable[..., Any], operands: list[Any]) -> Any:
        narrow = step.narrow
        if narrow is None:
            return rule(step, *operands)
        if step.name == "convert_element_type" or self._traced.wide == BINARY32:
            result = rule(step, *operands)
        else:
            result = self._like.within(BINARY32, lambda like, *given: rule(step.on(like), *given), *operands)
            if narrow == BINARY32:
                return result
        return _Narrow(result, lambda: result.kept(narrow))
