"""The rules that the lowering table lacks, or that replace one of its own here.

A *formula* is a rule in that table's style, and runs on `DeviceArray`s. A *tensor rule* takes the op's tensors as they
are, under the same names, and returns new ones. It also gets the `Call`, if it has a parameter `call`. A
*decomposition* is called as a tensor rule is, but may use any op, since its ops come back to the mode.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fpsim.torch.lowering.cuts import every_axis
from fpsim.torch.lowering.table import F, Rule

FORMULAS: dict[str, Rule] = {}
TENSOR_RULES: dict[str, Rule] = {}
DECOMPOSITIONS: dict[str, Rule] = {}


def _registering(table: dict[str, Rule], names: str, traits: dict[str, Any]) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(names.split(), Rule(function, **traits)))
        return function

    return register


def formula(names: str, **traits: Any) -> Callable[[F], F]:
    return _registering(FORMULAS, names, traits)


def elementwise(names: str, **traits: Any) -> Callable[[F], F]:
    return formula(names, elementwise=True, cuts=every_axis, **traits)


def tensor_rule(names: str, **traits: Any) -> Callable[[F], F]:
    return _registering(TENSOR_RULES, names, traits)


def decomposition(names: str, **traits: Any) -> Callable[[F], F]:
    """A name that ends in an underscore stands for the in-place form alone."""
    return _registering(DECOMPOSITIONS, names, traits)


def require(condition: Any, message: str) -> None:
    """Bad arguments raise the error that PyTorch's own kernels do."""
    if not condition:
        raise RuntimeError(message)
