"""`lower`: look one call of an aten op up in the table, and bind its arguments to the rule's program.

    (part,) = lower("aten.add.Tensor", [x, y]).parts

`part.inputs` are then x and y, `part.function(0)` computes their sum from program arrays, and `part.slots` say where
PyTorch puts its own result. A call that needs no program, or has none, gets another `kind` of `Lowering`.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Any, Literal

import numpy as np
import torch

from fpsim.array.elementwise import broadcast_shape
from fpsim.array.intake.sources import Layout
from fpsim.compute.programs.double import DoubleArray
from fpsim.compute.programs.numpy_composites import product_shapes
from fpsim.errors import InputError, UnsupportedError
from fpsim.torch.lowering import unrounded
from fpsim.torch.lowering.open_answers import has_rounded_steps
from fpsim.torch.lowering.table import RULES, Named, Results, Rule, listed_overload
from fpsim.torch.schemas import (
    FOREACH,
    HALVES,
    VALUELESS,
    base_name,
    bound,
    mapped,
    signature,
    split_name,
    tensors_in,
    written_arguments,
)

Kind = Literal["program", "exact", "random", "valueless", "unknown"]
# Arguments that say how or whether a result is stored, and not what it is.
_STORAGE = frozenset(("dtype", "out_dtype", "memory_format", "half_to_float", "input_dtype", "output_mask"))
# Integers under such names choose elements, or are a kernel's own records.
_NOT_DATA = ("index", "indices", "target", "mask", "sizes", "seq", "philox", "workspace", "reserve", "state")
RENAMES = {"self": "x", "input": "x", "grad_out": "grad_output"}


@dataclass(frozen=True)
class Slot:
    """Where PyTorch puts a result: number `index` of what the op returns, or of its arguments if `argument` names one.

    If that is a list, the result is its element `item`. `value` numbers the values of the rule's function.
    """

    value: int
    index: int
    argument: str | None = None
    item: int | None = None

    def find(self, mutated: Mapping[str, Any], returned: Any) -> Any:
        """The tensor, given the arguments that the call changed, by name."""
        if self.argument is not None:
            found = mutated[self.argument]
        elif isinstance(returned, list | tuple) and (self.item is None or not torch.is_tensor(returned[self.index])):
            found = returned[self.index]
        else:
            found = returned
        return found if self.item is None else found[self.item]


@dataclass(eq=False)
class Part:
    """A rule with its arguments. A call is one part, or one for each item of the lists that a `_foreach_` op takes."""

    name: str
    rule: Rule
    arguments: dict[str, Any]
    slots: tuple[Slot, ...]

    @cached_property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        """The floating tensors, whose format is the data's.

        A wider scalar, or a float32 statistic beside 16-bit data, is a constant of the program instead.
        """
        floating = [x for x in tensors_in(list(self.arguments.values())) if x.is_floating_point()]
        arrays = [x for x in floating if x.ndim] or floating
        halves = [] if self.rule.elementwise else [x for x in arrays if x.dtype in HALVES]
        return tuple({id(x): x for x in halves or arrays}.values())

    @cached_property
    def named(self) -> Named | None:
        """The first result as one of fpsim's own operations, which have better models than a program has."""
        return self.rule.named(self.arguments) if self.rule.named and self.slots[0].index == 0 else None

    def check_fits(self, result: torch.Tensor) -> None:
        """Refuse arguments whose broadcast or product is larger than the result that a capture gives for them."""
        shape: tuple[int, ...] = ()
        if self.rule.elementwise:
            shapes = [x.shape for x in tensors_in(list(self.arguments.values()))]
            shape = result.shape if {*shapes} - {()} == {result.shape} else broadcast_shape(*map(tuple, shapes))
        elif self.named is not None and self.named.name == "matmul":
            _, shape = product_shapes(*(tuple(x.shape) for x in self.named.inputs[:2]))
        if math.prod(shape) > result.numel():
            raise InputError(f"the arguments give a result of shape {list(shape)}, and not {list(result.shape)}")

    def run(self, *arrays: Any) -> list[Any]:
        """A result for each slot, from a program array for each input."""
        with np.errstate(all="ignore"):
            return [forced(result) for result in self._results(arrays)]

    def reconciled(self, which: int, got: torch.Tensor) -> torch.Tensor:
        """`got`, with the right answer in place of each infinity or NaN that `Rule.nan_reach` excuses.

        An infinity of the wrong sign is never excused. See `infinities.py`.
        """
        reach = self.rule.nan_reach
        if reach is None or got.isfinite().all():
            return got
        with np.errstate(all="ignore"):
            array = self.function(which)(*(DoubleArray.of(x.detach().double().numpy()) for x in self.inputs))
        answer = torch.from_numpy(np.array(array.parts[0])).reshape(got.shape)
        finite_inputs = all(x.isfinite().all() for x in tensors_in(list(self.arguments.values())))
        reached = (~answer.isfinite() & (not finite_inputs)) | reach(self.arguments, self.slots[which].index)
        return torch.where(reached & (got.isnan() | (got.isinf() & ~answer.isinf())), answer.to(got.dtype), got)

    def function(self, which: int) -> Callable[..., Any]:
        """The result for one slot as a function of the inputs, such as `evaluate` and `diagnose` take."""

        def result(*arrays: Any) -> Any:
            return forced(self._results(arrays, judging=True)[which])

        result.__name__ = self.name
        return result

    def _results(self, arrays: Sequence[Any], judging: bool = False) -> list[Any]:
        lifted = {id(tensor): array for tensor, array in zip(self.inputs, arrays, strict=True)}

        def array_for(tensor: torch.Tensor) -> Any:
            if id(tensor) in lifted:
                return lifted[id(tensor)]
            if tensor.is_floating_point() or self.rule.elementwise:
                return arrays[0].lift(tensor.detach().double().numpy())
            return tensor.numpy()

        arguments = {name: mapped(array_for, value) for name, value in self.arguments.items()}
        if "judging" in arguments:
            arguments["judging"] = judging
        results = self.rule.function(**arguments)
        return [results[slot.value] for slot in self.slots] if isinstance(results, tuple) else [results]


def forced(result: Any) -> Any:
    return result() if callable(result) else result


@dataclass(frozen=True)
class Lowering:
    """What a call is. A "program" has `parts`, and an "unknown" call has the `reason`.

    An "exact" call has a `reason` only if it rounds after all, as a range of fractions does.
    """

    kind: Kind
    parts: tuple[Part, ...] = ()
    reason: str = ""


def lower(
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str = "cpu",
    returned: Sequence[Any] | None = None,
    simulating: bool = False,
) -> Lowering:
    """What a call of `op`, such as "aten.add_.Tensor", computes. Tensors are on the CPU, as they were before it.

    `device` is the type of device whose formula is wanted. Given what it `returned`, an op that returns its own random
    draw, such as `native_dropout`, is a program of that draw. `simulating` says that the program will run on the
    simulation's arrays.
    """
    try:
        return _lower(op, args, kwargs or {}, device, returned, simulating)
    except UnsupportedError as error:
        return Lowering("unknown", reason=str(error))


def _lower(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: str, returned: Any, simulating: bool
) -> Lowering:
    name = base_name(op)
    if name in RULES and RULES[name].only_simulated and not simulating:
        raise UnsupportedError(f"fpsim has no model of aten.{split_name(op)[0]}")
    if name in VALUELESS or name in unrounded.BOOKKEEPING:
        return Lowering("valueless")
    draw = RULES[name].draw if name in RULES and returned is not None else None
    if name in unrounded.RANDOM and draw is None:
        return Lowering("random")
    schema = listed_overload(op)._schema
    given = bound(schema, args, kwargs)
    if unrounded.applies_dropout(given) and draw is None:
        return Lowering("random")
    tensors = tensors_in([given[each.name] for each in signature(schema).arguments if not each.is_out])
    if any(x.is_nested or x.layout != torch.strided for x in tensors):
        raise UnsupportedError("fpsim has no model of nested or sparse tensors")
    if _is_exact(name, given, tensors):
        return Lowering("exact", reason="its last bits depend on the device" if has_rounded_steps(name, given) else "")
    if any(x.is_complex() for x in tensors) or any(isinstance(value, complex) for value in given.values()):
        raise UnsupportedError("fpsim has no model of complex arithmetic")
    if name not in RULES:
        raise UnsupportedError(f"fpsim has no model of aten.{name} with these arguments")
    supplied = {"device": device} | ({draw[0]: returned[draw[1]]} if draw else {})
    foreach = split_name(op)[0].startswith(FOREACH)
    if foreach and simulating and "foreach" in _parameters(RULES[name].function) and _suit_one_kernel(tensors):
        supplied["foreach"] = schema.overload_name.removesuffix("_out")
    parts = tuple(_parts(name, schema, _as_floats(given, tensors), supplied, foreach))
    if not all(part.inputs for part in parts):
        raise UnsupportedError("fpsim has no model of a list that mixes integer and floating tensors")
    return Lowering("program", parts)


def _suit_one_kernel(tensors: list[torch.Tensor]) -> bool:
    """Whether one CUDA kernel takes these, as they have one type and no gaps. If not, each gets the plain op."""
    dense = all(Layout(tuple(x.shape), x.stride()).contiguous for x in tensors)
    return dense and len({x.dtype for x in tensors}) == 1 and tensors[0].is_floating_point()


def _is_exact(name: str, given: dict[str, Any], tensors: list[torch.Tensor]) -> bool:
    if name in unrounded.ONLY_OF_REALS:
        return not any(x.is_complex() for x in tensors)
    if name in unrounded.EXACT or name in unrounded.DROPOUTS or given.get("rounding_mode"):
        return True
    if name in unrounded.EXACT_WITHOUT and not given.get(unrounded.EXACT_WITHOUT[name]):
        return True
    if isinstance(dtype := given.get("dtype"), torch.dtype):
        return not (dtype.is_floating_point or dtype.is_complex)
    if name in unrounded.MAKE_FLOATS or any(x.is_floating_point() or x.is_complex() for x in tensors):
        return False
    return name not in unrounded.ARITHMETIC or not any(map(_has_fraction, given.values()))


def _has_fraction(value: Any) -> bool:
    """Whether a scalar, or one in a list of them, is of a type that makes floats of integers."""
    return any(map(_has_fraction, value)) if isinstance(value, list | tuple) else isinstance(value, float | complex)


def _is_integer_data(name: str, value: Any) -> bool:
    """Whether an argument is an array of integers or booleans that are numbers to compute with."""
    is_integers = isinstance(value, torch.Tensor) and value.ndim and not value.is_floating_point()
    return bool(is_integers) and not any(word in name for word in _NOT_DATA)


def _as_floats(given: dict[str, Any], tensors: list[torch.Tensor]) -> dict[str, Any]:
    """The arguments, cast as the op casts them: the first into `dtype`, or integers into the floats beside them."""
    dtype = given.get("dtype")
    if not isinstance(dtype, torch.dtype):
        if floating := [x for x in tensors if x.is_floating_point()]:
            if len(floating) == len(tensors_in(list(given.values()))):
                return given
            common = reduce(torch.promote_types, [x.dtype for x in floating if x.ndim] or [x.dtype for x in floating])
            return given | {name: x.to(common) for name, x in given.items() if _is_integer_data(name, x)}
        dtype = torch.get_default_dtype()
    first = next((name for name, value in given.items() if tensors_in(value)), None)
    if first is None:
        raise UnsupportedError("the call has no tensor among its inputs")
    return given | {first: mapped(lambda x: x.to(dtype), given[first])}


@cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _parts(name: str, schema: Any, given: dict[str, Any], supplied: dict[str, Any], foreach: bool) -> Iterator[Part]:
    """`supplied` has values, from outside the op's arguments, for the parameters that the function may have."""
    rule = RULES[name]
    renames = RENAMES | dict(rule.renames)
    if foreach:  # Its schema has other names than the plain op's, so they are matched by position.
        positional = (
            each.name for each in signature(schema).arguments if not each.kwarg_only and each.name not in _STORAGE
        )
        renames |= zip(positional, _parameters(rule.function), strict=False)
        if isinstance(given.get("scalars"), torch.Tensor):
            given = given | {"scalars": given["scalars"].tolist()}
    arguments = taken_arguments(name, rule, schema, given, renames)
    arguments |= {key: value for key, value in supplied.items() if key in arguments}
    every = {renames.get(key, key): value for key, value in given.items()} | arguments
    results = rule.results(every) if callable(rule.results) else rule.results
    # A fused optimiser takes lists as a `_foreach_` op does.
    if not foreach and not (rule.elementwise and isinstance(arguments.get("x"), list | tuple)):
        yield Part(name, rule, arguments, _slots(results, schema, None))
        return
    for item in range(max(len(value) for value in arguments.values() if isinstance(value, list | tuple))):
        own = {key: _item(value, item) for key, value in arguments.items()}
        yield Part(name, rule, own, _slots(results, schema, item))


def _item(value: Any, item: int) -> Any:
    if isinstance(value, list | tuple):
        return value[item] if item < len(value) else None
    return value


def taken_arguments(
    name: str, rule: Rule, schema: Any, given: dict[str, Any], renames: Mapping[str, str]
) -> dict[str, Any]:
    """A value for each parameter of the rule's function: the call's argument, or else the function's default."""
    parameters, ignored = _parameters(rule.function), rule.ignores.split()
    taken = {}
    for argument in signature(schema).arguments:
        key, value = renames.get(argument.name, argument.name), given[argument.name]
        if key in _STORAGE or key in ignored or argument.is_out:
            continue
        if key in parameters:
            taken[key] = value
        elif tensors_in(value) or value != argument.default_value:
            raise UnsupportedError(f"fpsim has no model of aten.{name} with its argument {argument.name}")
    if "half_data" in parameters and "half_data" not in ignored:
        taken["half_data"] = any(x.dtype in HALVES for x in tensors_in(list(taken.values())))
    if "double_data" in parameters:
        taken["double_data"] = any(x.dtype == torch.float64 for x in tensors_in(list(taken.values()))[:1])
    for key, parameter in parameters.items():
        if taken.setdefault(key, parameter.default) is parameter.empty:
            raise UnsupportedError(f"fpsim has no model of this overload of aten.{name}")
    return taken


def _slots(results: Results, schema: Any, item: int | None) -> tuple[Slot, ...]:
    names, returns = list(signature(schema).defaults), signature(schema).returns_list

    def slot(value: int, result: int | str | tuple[int, int]) -> Slot:
        if isinstance(result, tuple):
            return Slot(value, result[0], item=result[1])
        if isinstance(result, int) and returns:
            return Slot(value, result, item=item)
        name = written_arguments(schema)[result] if isinstance(result, int) else result
        return Slot(value, names.index(name), name, item)

    return tuple(slot(value, result) for value, result in enumerate(results) if result is not None)
