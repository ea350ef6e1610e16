"""Ops that PyTorch takes apart differently on each device, before any dispatch mode sees them.

`nn.LSTM` is one cuDNN call on CUDA and one oneDNN call on a CPU, and dropout is one op or three. Each function here
takes such an op apart in one way, into ordinary ops that autograd then follows. `autocast.py` and `optimisers.py` do
the same for the other choices that PyTorch makes by device.
"""

from collections.abc import Callable
from typing import Any

from fpsim.torch.reproducing.composites import attention, layers, recurrent

# By overload. Each function has the schema's arguments and defaults.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": attention.attention,
    **layers.COMPOSITES,
    **recurrent.COMPOSITES,
}
