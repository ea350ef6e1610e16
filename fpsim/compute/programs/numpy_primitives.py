"""The NumPy functions that a `ProgramArray` handles itself, by kind. The others are in numpy_composites.py."""

from fpsim.ieee.elementary import FUNCTIONS

# Ufuncs that round once, and the names that `ProgramArray.apply` has for them.
PRIMITIVES = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow"}
PRIMITIVES |= {name: name for name in ("sqrt", "fma", *FUNCTIONS) if name != "pow"}
# Powers that NumPy itself computes by a simpler operation.
POWERS = {2: "square", 0.5: "sqrt", -1: "reciprocal"}
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
TESTS = ("isnan", "isinf", "isfinite", "signbit")
STEPS = ("floor", "ceil", "trunc", "rint", "sign")
# The method that does a ufunc's `reduce`.
REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min"}

# These only move elements about, and so may run on the parts as they are.
REARRANGING = frozenset(
    "reshape ravel transpose swapaxes moveaxis squeeze expand_dims flip roll take repeat tile broadcast_to "  # noqa: SIM905
    "copy diagonal atleast_1d atleast_2d take_along_axis matrix_transpose fliplr flipud delete "
    "sliding_window_view".split()
)
JOINING = ("concatenate", "stack", "vstack", "hstack", "column_stack")
# These give integers or booleans.
INSPECTING = ("shape", "ndim", "size", "argsort", "nonzero", "count_nonzero", "any", "all")
FILLING = ("zeros_like", "ones_like", "empty_like")
METHODS = {"amax": "max", "amin": "min"}
METHODS |= {name: name for name in ("sum", "mean", "var", "std", "max", "min", "argmax", "argmin", "cumsum")}
