"""The lowering table: all that fpsim knows about each PyTorch op that rounds, as one `Rule` under the op's name.

    @lowers("cumsum", cuts=except_dim, accumulates_narrowly=True)
    def _cumsum(x, dim):
        return x.cumsum(dim)

The function is in NumPy style, and its parameters have the names in the op's aten schema, with `x` for `self` and
`input`, and `grad_output` for `grad_out`. Floating tensors arrive as program arrays, and other tensors as plain NumPy
arrays. A call that sets an argument which the function does not take is unsupported, so none is ignored by accident.

More parameters are filled in if the function has them. `half_data` is whether any tensor has 16 bits, and `double_data`
whether the first has 64. `judging` is true when the program is an audit's reference for a real kernel, and false when
it is simulated. `device` is the type of device that ran the call, such as "cuda", if the formula differs there.
`foreach` is the overload, such as "ScalarList", when CUDA's kernel for a whole list of tensors is simulated.

Where CUDA's kernel only rounds otherwise than the plain formula does, the function says so with `steps.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar

import torch

from fpsim.errors import UnsupportedError
from fpsim.torch import tf32
from fpsim.torch.lowering import unrounded
from fpsim.torch.lowering.cuts import Cuts, every_axis
from fpsim.torch.schemas import base_name, split_name

Arguments = Mapping[str, Any]
# Where each value of a rule's function goes. A number is a position among what the op returns, a pair of numbers an
# item of a list that it returns, and a name an argument that it overwrites. None is a value that this call drops.
Results = tuple[int | str | tuple[int, int] | None, ...]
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
    """How an op is computed, and what audits and simulations need to know of its kernels."""

    # It returns one array, or a tuple. An item may be a function of no arguments, which runs only if it is wanted.
    function: Callable[..., Any]
    # Where its values go. Any past the end of these are dropped. Like the callables below, this one sees tensors.
    results: Results | Callable[[Arguments], Results] = (0,)
    # The function's names for arguments that the schema calls otherwise.
    renames: Mapping[str, str] = field(default_factory=dict)
    # Arguments that cannot change the answer. `half_data` may be among them.
    ignores: str = ""
    # The call as one of fpsim's own operations, if it is one.
    named: Callable[[Arguments], Named | None] | None = None
    elementwise: bool = False
    # For an op that returns its own random draw: the function's name for it, and its position among the results.
    draw: tuple[str, int] | None = None

    # How a large call splits into small ones. By default only an elementwise op does.
    cuts: Cuts = lambda arguments, result, ndim: []
    # The cost of judging a call with so many results, in elements, where that is not just the largest tensor's size.
    work: Callable[[Arguments, int], float] | None = None
    # Smaller arguments with the same results, found by loading about so many elements at a time.
    shrunk: Callable[[Arguments, int], Arguments] | None = None

    # On 16-bit data, a correct kernel may round each step to that format, or even its running sums.
    rounds_intermediates: bool = False
    accumulates_narrowly: bool = False
    # On 16-bit data even its first result is float32, though the steps to it were kept in 16 bits.
    widens_results: bool = False
    # Set if kernels differ on infinite or NaN inputs. It marks the elements of a result that some make NaN.
    nan_reach: Callable[[Arguments, int], Any] | None = None
    # Written from PyTorch's source for a GPU's kernel, and never checked against a real capture of it.
    from_source: bool = False
    # The flag that lets its matrix products run in tf32 on CUDA, if any does.
    tf32_flag: tf32.Flag | None = tf32.MATMUL
    # CUDA adds with atomics, in the op or in its gradient. Other scatters, such as index_put's, sort or gather.
    atomics: bool = False
    # Its 0-d tensors are options, which the kernel reads in their own type, and not operands.
    keeps_scalars: bool = False
    # Though it is not elementwise, its kernel casts tensors of mixed types to the widest.
    promotes: bool = False
    # Only the simulation can run it, since it needs a function of CUDA's math library that has no reference here.
    only_simulated: bool = False
    # How well the function's steps are known to be CUDA's own, bit for bit: "model", "source", "compiled-code" or
    # "hardware". A simulated call has this evidence, unless a sum, a product or a function in it has less.
    evidence: str | Callable[[Arguments], str] = "model"


RULES: dict[str, Rule] = {}


def lowers(names: str, **traits: Any) -> Callable[[F], F]:
    """Register a function for these aten ops, with their overloads and their in-place and `_foreach_` forms.

    Only pure ops may be listed. `traits` are the fields of `Rule`.
    """

    if traits.get("elementwise"):
        traits["cuts"] = every_axis

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names.split(), Rule(function, **traits)))
        return function

    return register


def lowers_each(functions: Mapping[str, Callable[..., Any]], **traits: Any) -> None:
    for names, function in functions.items():
        lowers(names, **traits)(function)


def lowers_like(base: str, names: str, *, ignores: str = "", **changes: Any) -> None:
    """Register ops that have the rule of `base`, apart from these changes and more arguments to ignore."""
    rule = replace(RULES[base], ignores=f"{RULES[base].ignores} {ignores}", **changes)
    RULES.update(dict.fromkeys(names.split(), rule))


@lru_cache(2**12)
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
    return tuple(number if wanted else None for number, wanted in enumerate(arguments["output_mask"]))
