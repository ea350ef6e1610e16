"""Ops that PyTorch takes apart differently on each device, before any dispatch mode sees them.

`nn.LSTM` is one cuDNN call on CUDA and one oneDNN call on a CPU, and dropout is one op or three. Each function here
takes such an op apart in one way, into ordinary ops that autograd then follows. `autocast.py` and `optimisers.py` do
the same for the other choices that PyTorch makes by device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from fpsim.torch.reproducing.composites import attention, householder, layers, losses, recurrent
from fpsim.torch.reproducing.primitives.casts import wide
from fpsim.torch.reproducing.primitives.floats import Tensor
from fpsim.torch.schemas import mapped


def _in_float32(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """16-bit data is computed in float32, and rounded once."""
    return function(wide(x), *mapped(wide, args), **kwargs).to(x.dtype)


# By overload. Each function has the schema's arguments and defaults.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": attention.attention,
    "linalg_qr": householder.qr,
    **{name: partial(_in_float32, function) for name, function in (layers.IN_FLOAT32 | losses.IN_FLOAT32).items()},
    **layers.COMPOSITES,
    **recurrent.COMPOSITES,
}
