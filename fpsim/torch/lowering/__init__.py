"""PyTorch's aten ops as NumPy-style programs, which an audit takes as its reference and `simulate` runs.

Open `table.py` first: it says how an op is described. `calls.py` applies that description to one call, `unrounded.py`
lists the ops that need no program, and most other files hold one family of ops each.
"""

# Importing a family registers its ops.
from fpsim.torch.lowering import (  # noqa: F401
    activations,
    attention,
    convolutions,
    device_kernels,
    losses,
    normalisations,
    optimisers,
    pointwise,
    products,
    recurrent,
    reductions,
    resampling,
    scatters,
)
from fpsim.torch.lowering.calls import Lowering, Part, lower

__all__ = ["Lowering", "Part", "lower"]
