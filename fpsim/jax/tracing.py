"""From a JAX function and its arguments to a jaxpr, and between pytrees and their leaves.

A *pytree* is a nest of dicts, tuples and the like. Its *leaves* are the arrays in it, and each is named by its path,
such as `['params']['Dense_0']['kernel']`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from fpsim.array.containers import Array
from fpsim.array.intake.foreign_arrays import as_source, integer_array
from fpsim.array.intake.sources import Source, widest
from fpsim.errors import InputError, UnsupportedError, quoted
from fpsim.ieee.formats import BINARY32, BINARY64, Format, format_of_dtype
from fpsim.jax.collisions import Scope, can_vary, is_fixed, scopes
from fpsim.jax.jaxprs import Equation, Jaxpr, every_equation, is_float, name_of, trace


def _is_list_of_numbers(node: Any) -> bool:
    return type(node) is list and bool(node) and all(isinstance(x, int | float) or _is_list_of_numbers(x) for x in node)


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def holds_jax_values(inputs: Sequence[Any]) -> bool:
    """Whether some input is one of JAX's arrays, or a pytree of arrays."""
    leaves = jax.tree.leaves_with_path(tuple(inputs))
    return any(isinstance(leaf, jax.Array) or (len(path) > 1 and hasattr(leaf, "shape")) for path, leaf in leaves)


def _as_array(leaf: Any) -> Any:
    """A leaf as JAX would take it, or None if it is no array."""
    if isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return leaf
    if not (isinstance(leaf, Source | list) or hasattr(leaf, "shape")):
        return None
    whole = None if isinstance(leaf, Source) else integer_array(leaf)
    return as_source(leaf).values if whole is None else whole


class Arguments:
    """A pytree of arguments. Its `arrays` are traced. Python's numbers, text and functions are passed as they are.

    A list of numbers counts as an array. `given` has each array as the caller gave it.
    """

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._leaves, self._structure = jax.tree.flatten(arguments, is_leaf=_is_list_of_numbers)
        arrays = [_as_array(leaf) for leaf in self._leaves]
        if all(array is None for array in arrays):
            arrays = [np.float64(leaf) if isinstance(leaf, float) else None for leaf in self._leaves]
        self._places = [place for place, array in enumerate(arrays) if array is not None]
        self.arrays = [arrays[place] for place in self._places]
        self.given = [self._leaves[place] for place in self._places]

    def trace(self, function: Callable[..., Any], title: str) -> tuple[Jaxpr, Any]:
        def of_arrays(*arrays: Any) -> Any:
            traced = dict(zip(self._places, arrays, strict=True))
            leaves = [traced.get(place, leaf) for place, leaf in enumerate(self._leaves)]
            return function(*jax.tree.unflatten(self._structure, leaves))

        return trace(of_arrays, *self.arrays, title=title)


def format_of(dtype: Any) -> Format:
    if (fmt := format_of_dtype(dtype)) is None:
        raise UnsupportedError(f"JAX's {dtype} is not modelled")
    return fmt


def plain(value: Any) -> Any:
    """Integers or booleans on the host, out of the caller's reach. Keys stay as they are."""
    return value if is_key(value) else np.array(value)


def plain_numbers(value: Any) -> Array:
    """The same, with a key as its integers."""
    return np.asarray(jax.random.key_data(value) if is_key(value) else value)


class Leaf(NamedTuple):
    """One array of a function's result. `format` is None unless it holds floats."""

    name: str
    shape: tuple[int, ...]
    format: Format | None


def _steps(path: Any) -> tuple[Any, ...]:
    """A path without the kinds of its containers, so that a dict may stand for a dataclass."""
    return tuple(str(next(getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name))) for key in path)


class Traced:
    """A function's jaxpr for some arguments.

    `sources` has its float arguments, and `others` its integers and keys, each with None in the other's places.
    `formats` are those of all its floats. `wide` is binary32, or binary64 if that is among them.
    """

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], options: dict[str, Any]) -> None:
        arguments = Arguments(tuple(inputs))
        self.name, self.x64 = name_of(function), bool(jax.config.jax_enable_x64)
        self.jaxpr, shapes = arguments.trace(lambda *given: function(*given, **options), self.name)
        self.sources: list[Source | None] = []
        self.others: list[Any] = []
        self.input_formats = [format_of(aval.dtype) for aval in self.jaxpr.in_avals if is_float(aval.dtype)]
        for given, array, aval in zip(arguments.given, arguments.arrays, self.jaxpr.in_avals, strict=True):
            simulated = is_float(aval.dtype) or np.iscomplexobj(array)
            self.sources.append(as_source(given).snapshot() if simulated else None)
            self.others.append(None if simulated else plain(array if is_key(array) else np.asarray(array, aval.dtype)))
        found, self._structure = jax.tree.flatten_with_path(shapes)
        self._paths = [_steps(path) for path, _ in found]
        self.leaves = [
            Leaf(jax.tree_util.keystr(path), x.shape, format_of(x.dtype) if is_float(x.dtype) else None)
            for path, x in found
        ]
        made = (var.aval for equation in every_equation(self.jaxpr) for var in equation.outvars)
        dtypes = {aval.dtype for aval in (*self.jaxpr.in_avals, *made) if hasattr(aval, "dtype")}
        self.formats = {format_of(dtype) for dtype in dtypes if is_float(dtype)}
        self.wide = BINARY64 if BINARY64 in self.formats else BINARY32

    @property
    def storage(self) -> Format:
        """A format that holds every float argument."""
        return widest(self.input_formats) if len(set(self.input_formats)) == 1 else self.wide

    @property
    def is_one_array(self) -> bool:
        return self._paths == [()]

    @cached_property
    def varying(self) -> set[Equation]:
        """The equations whose terms arrive in a GPU's own order."""
        return {each for each, scope in scopes(Scope(self.jaxpr)) if not is_fixed(scope) and can_vary(each, scope)}

    def pytree(self, leaves: Sequence[Any]) -> Any:
        return jax.tree.unflatten(self._structure, leaves)

    def arrays_in(self, pytree: Any) -> tuple[Array, ...]:
        return tuple(map(plain_numbers, jax.tree.leaves(pytree)))

    def results_in(self, got: Any) -> list[list[Any]]:
        """The leaves of one result that a user gives, or of each in a list."""
        try:
            return [self._leaves_of(got)]
        except InputError:
            several = type(got) is list and got and jax.tree.structure(got[0]).num_leaves == len(self.leaves)
            if not several:
                raise
        return [self._leaves_of(each) for each in got]

    def _leaves_of(self, got: Any) -> list[Any]:
        wanted = set(self._paths)
        found = jax.tree.leaves_with_path(got, is_leaf=_is_list_of_numbers)
        given = {_steps(path): (path, leaf) for path, leaf in found}
        if not wanted <= given.keys():  # A list of numbers may also be a list of leaves.
            given = {_steps(path): (path, leaf) for path, leaf in jax.tree.leaves_with_path(got)}
        for steps, leaf in zip(self._paths, self.leaves, strict=True):
            if steps not in given:
                lacked = f"has no leaf {leaf.name}" if leaf.name else "is not one array"
                raise InputError(f"got {lacked}, so it does not match the result of {self.name}")
        for steps, (path, _) in given.items():
            if steps not in wanted:
                raise InputError(f"got has a leaf {jax.tree_util.keystr(path)}, which the result of {self.name} lacks")
        return [self._checked(given[steps][1], leaf) for steps, leaf in zip(self._paths, self.leaves, strict=True)]

    def _checked(self, value: Any, leaf: Leaf) -> Any:
        if leaf.format is None and not is_key(value) and integer_array(value) is None:
            raise InputError(f"got{leaf.name} must hold integers, as in the result of {self.name}, not {quoted(value)}")
        value = value if leaf.format is None else as_source(value)
        shape = np.shape(value.values if isinstance(value, Source) else value)
        if shape != leaf.shape:
            raise InputError(f"got{leaf.name} has shape {shape}, and in the result of {self.name} it has {leaf.shape}")
        return value
