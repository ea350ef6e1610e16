"""The table of lowerings, and how a family of ops adds to it.

A lowering is a NumPy-style function whose parameters have the names of the aten schema's, with `x` for `self` and
`input`. Floating tensors arrive as program arrays, and other tensors as plain NumPy arrays. A call that sets an
argument which the function does not take has no lowering, so none is ever ignored by accident. A parameter
`half_data` is told whether any tensor has 16 bits. One named `judging` is true when the program is the reference
for a real kernel's result, and false when it is simulated.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fpsim.errors import UnsupportedError
from fpsim.torch.lowering import unrounded
from fpsim.torch.schemas import base_name, split_name

Arguments = Mapping[str, Any]
# Where results go: a number is a place among what the op returns, and a name is an argument that it overwrites.
# A pair of numbers is an item of a list that it returns.
Results = tuple[int | str | tuple[int, int], ...]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Named:
    """One of fpsim's own operations, on tensors. It gives an op's first result, in `shape` if that is set."""

    name: str
    inputs: tuple[Any, ...]
    options: dict[str, Any]
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Rule:
    """`function` gives one array, or a tuple with one for each of `results`.

    An item of the tuple may be a function of no arguments, which then runs only if that result is wanted.
    `results` may depend on the arguments, and `named` may find that the call is one of fpsim's own operations;
    both see tensors. `ignores` lists arguments that cannot change the answer. The two on precision are `Program`'s.
    """

    function: Callable[..., Any]
    results: Results | Callable[[Arguments], Results] = (0,)
    named: Callable[[Arguments], Named | None] | None = None
    ignores: str = ""
    elementwise: bool = False
    rounds_intermediates: bool = False
    accumulates_narrowly: bool = False
    # On 16-bit data even its first result is float32, though the steps to it were kept in 16 bits.
    widens_results: bool = False
    # Written from PyTorch's source for a GPU's kernel, and never checked against a real capture of it.
    from_source: bool = False
    # Set if kernels differ on infinite or NaN inputs. It marks the elements of a result that some make NaN.
    nan_reach: Callable[[Arguments, int], Any] | None = None


RULES: dict[str, Rule] = {}


def lowers(names: str, **traits: Any) -> Callable[[F], F]:
    """Register a function for these aten ops, with their overloads and their in-place and `_foreach_` forms.

    Only pure ops may be listed. `traits` are the fields of `Rule`.
    """

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names.split(), Rule(function, **traits)))
        return function

    return register


def lowers_each(functions: Mapping[str, Callable[..., Any]], **traits: Any) -> None:
    for names, function in functions.items():
        lowers(names, **traits)(function)


def listed_overload(op: Any) -> Any:
    """PyTorch's op of this name, if it is listed as pure. No other name is ever looked up."""
    name, overload = split_name(op)
    base = base_name(op)
    if not any(base in names for names in (RULES, unrounded.EXACT, unrounded.EXACT_WITHOUT, unrounded.DROPOUTS)):
        raise UnsupportedError(f"fpsim has no model of aten.{name}")
    packet: Any = getattr(torch.ops.aten, name, None)
    if packet is None or overload not in packet.overloads():
        raise UnsupportedError(f"PyTorch {torch.__version__} has no aten.{name}.{overload}")
    return getattr(packet, overload)


def masked_results(arguments: Arguments) -> Results:
    """The gradients that a backward op was asked for."""
    return tuple(number for number, wanted in enumerate(arguments["output_mask"]) if wanted)


def by_mask(output_mask: Any, *gradients: Any) -> tuple[Any, ...]:
    """The values for `masked_results`."""
    return tuple(gradient for gradient, wanted in zip(gradients, output_mask, strict=True) if wanted)
