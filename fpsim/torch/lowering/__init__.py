"""PyTorch's aten ops as programs over fpsim's arrays, one family to a file. An audit and a simulation share them."""

from fpsim.torch.lowering import pointwise, products, reductions
from fpsim.torch.lowering.calls import Lowering, Part, Place, lower
from fpsim.torch.lowering.rerunning import run_exact

# Importing a family registers its ops.
FAMILIES = (pointwise, products, reductions)

__all__ = ["Lowering", "Part", "Place", "lower", "run_exact"]
