"""Looking into a jaxpr. JAX promises little about these structures, so all that depends on their layout is here."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core

from fpsim.errors import FpsimError, InputError, first_line
from fpsim.files import plain_text

Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any

# Primitives that only call the jaxpr in one of their parameters, on their own operands.
CALLS = frozenset(
    "jit pjit call closed_call core_call remat remat2 checkpoint custom_jvp_call custom_vjp_call "  # noqa: SIM905
    "custom_vjp_call_jaxpr custom_vmap_call eval_jaxpr composite xla_metadata_call fpsim_deterministic".split()
)
_INSTALLED = {"site-packages", "dist-packages"}
_NOT_THE_USERS = tuple(
    os.path.join(folder, "") for folder in (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), *jax.__path__)
)


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", "the function"))


def trace(function: Callable[..., Any], *args: Any, title: str) -> tuple[Jaxpr, Any]:
    """A function's jaxpr, and the shapes of its results. Whatever goes wrong in it becomes one line."""
    try:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    except FpsimError:
        raise
    except Exception as error:
        raise InputError(f"JAX cannot trace {title}: {type(error).__name__}: {first_line(error)}") from error
    return expanded(jaxpr), shapes


def expanded(jaxpr: Jaxpr) -> Jaxpr:
    """Newer releases keep some functions, such as `searchsorted`, whole until they compile. This writes those out."""
    if not getattr(jaxpr, "is_high", False):
        return jaxpr
    from jax._src.interpreters.partial_eval import lower_jaxpr2

    return lower_jaxpr2(jaxpr)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def opened(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr without its constants' values, and those values."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def with_equations(jaxpr: Jaxpr, equations: list[Equation]) -> Jaxpr:
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(eqns=equations)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=equations))


def inner_jaxprs(equation: Equation) -> Iterator[Jaxpr]:
    """A call's function, a loop's body and test, a condition's branches, and so on."""
    for value in equation.params.values():
        yield from map(expanded, filter(is_jaxpr, value if isinstance(value, tuple) else (value,)))


def called(equation: Equation) -> Jaxpr | None:
    """The jaxpr that an equation only calls, if it is one of `CALLS`."""
    return next(inner_jaxprs(equation)) if equation.primitive.name in CALLS else None


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def needed(jaxpr: Jaxpr) -> list[Equation]:
    """The equations that its results depend on. So a print is left out."""
    jaxpr = opened(jaxpr)[0]
    used, equations = {atom for atom in jaxpr.outvars if not is_literal(atom)}, []
    for equation in reversed(jaxpr.eqns):
        if not used.isdisjoint(equation.outvars):
            used.update(atom for atom in equation.invars if not is_literal(atom))
            equations.append(equation)
    return equations[::-1]


def every_equation(jaxpr: Jaxpr) -> Iterator[Equation]:
    """The needed equations, at any depth."""
    for equation in needed(jaxpr):
        yield equation
        for inner in inner_jaxprs(equation):
            yield from every_equation(inner)


def bind(equation: Equation, operands: Sequence[Any], **changed: Any) -> list[Any]:
    """JAX's own results for an equation on these operands."""
    results = equation.primitive.bind(*operands, **(equation.params | changed))
    return list(results) if equation.primitive.multiple_results else [results]


def scan_counts(equation: Equation) -> tuple[int, int]:
    """How many of a scan's operands are the same in each trip, and how many after those are carried."""
    if "ft_in" in equation.params:  # As in JAX 0.12
        fixed, carried, _ = equation.params["ft_in"].unpack()
        return len(fixed), len(carried)
    return equation.params["num_consts"], equation.params["num_carry"]


def source_line(equations: Sequence[Equation]) -> str:
    """The innermost line of the user's own code, for an equation that is last in a list of the calls that lead to it.

    If all the code is installed, it is the innermost line outside JAX.
    """
    tracebacks = (equation.source_info.traceback for equation in reversed(equations))
    frames = [frame for traceback in tracebacks if traceback is not None for frame in traceback.frames]
    installed = [frame for frame in frames if not _INSTALLED.isdisjoint(Path(frame.file_name).parts)]
    own = [frame for frame in frames if frame not in installed and not frame.file_name.startswith(_NOT_THE_USERS)]
    frame = next(iter(own or (each for each in installed if not each.file_name.startswith(_NOT_THE_USERS[1:]))), None)
    return "an unknown line" if frame is None else f"{plain_text(Path(frame.file_name).name)}:{frame.line_num}"
