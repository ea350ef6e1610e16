"""CUDA's own exp, log and rsqrt, in place of correctly rounded ones."""

from __future__ import annotations

from fpsim.array.adders.calculator import Calculator
from fpsim.array.containers import Array, container
from fpsim.gpu.devices import Device
from fpsim.ieee.arithmetic import Arithmetic

# The functions that each kernel calls.
FUNCTIONS = {
    "softmax": ("exp",),
    "log_softmax": ("exp", "log"),
    "log_softmax_backward": ("exp",),
    "layer_norm": ("rsqrt",),
    "rms_norm": ("rsqrt",),
}


class CudaCalculator(Calculator):
    """A GPU has these functions in one arithmetic for each format. In any other they are rounded as it says."""

    def __init__(self, arithmetic: Arithmetic, seed: int, device: Device) -> None:
        super().__init__(arithmetic, seed)
        self.device = device

    def apply(self, name: str, *operands: Array) -> Array:
        from fpsim.gpu import cuda_math  # It brings the PTX parser, which most processes never need.

        if name in cuda_math.FUNCTIONS and self.arithmetic == Arithmetic(self.arithmetic.format):
            return cuda_math.call(name, *operands, device=self.device)
        return super().apply(name, *operands)


def lacks_tables(kernel: str, arithmetic: Arithmetic, device: Device) -> bool:
    """Whether the kernel calls a function whose bits are not known on this device."""
    from fpsim.gpu import cuda_math

    return not all(cuda_math.is_exact(name, container(arithmetic.format), device) for name in FUNCTIONS.get(kernel, ()))
