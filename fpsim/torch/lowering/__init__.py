"""PyTorch's aten ops as programs over fpsim's arrays, one family to a file. An audit and a simulation share them."""

from fpsim.torch.lowering import (
    activations,
    attention,
    convolutions,
    device_kernels,
    device_recurrent,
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
from fpsim.torch.lowering.calls import Lowering, Part, Slot, lower

# Importing a family registers its ops.
FAMILIES = (
    activations,
    attention,
    convolutions,
    device_kernels,
    device_recurrent,
    losses,
    normalisations,
    optimisers,
    recurrent,
    resampling,
    scatters,
    pointwise,
    products,
    reductions,
)

__all__ = ["Lowering", "Part", "Slot", "lower"]
