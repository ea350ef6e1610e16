"""The functions that JAX has as primitives and `fpsim.ieee` lacks, such as `erfinv` and `atan2`.

`ProgramArray.apply` takes them too. Their values come from NumPy or SciPy. Wherever the last bits of those could
matter, they come from mpmath, so that no library's version changes a simulated result.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.array.containers import Array

_ON_HOST = {
    **{name: f"numpy.{name}" for name in ("tan", "sinh", "cosh", "cbrt")},
    **{f"a{name}": f"numpy.arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: f"scipy.special.{name}" for name in ("erfc", "erfinv", "digamma")},
    "lgamma": "scipy.special.gammaln",
}
SPECIAL_FUNCTIONS = frozenset(_ON_HOST)


def special_on_host(name: str, *operands: Array) -> Array:
    module, _, function = _ON_HOST[name].rpartition(".")
    return np.asarray(getattr(importlib.import_module(module), function)(*operands))


def in_mpmath(context: Any, name: str) -> Callable[..., Any]:
    """The function, for arguments at which it is finite and real."""
    spelled_otherwise: dict[str, Callable[..., Any]] = {
        "cbrt": lambda x: context.sign(x) * context.cbrt(abs(x)),
        "lgamma": lambda x: context.re(context.loggamma(x)),
    }
    function: Callable[..., Any] = spelled_otherwise.get(name) or getattr(context, name)
    return function
